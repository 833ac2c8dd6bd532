"""Translate one of xlml's compiled configs into the fields of a `Test`. No other file in `spec` does I/O."""

import json
import os
import re
import shlex
from collections import Counter
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path, PurePath
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from seatrial.spec.accelerators import parse_accelerator
from seatrial.spec.errors import BadInput, suggest
from seatrial.spec.options import VmOptions

MAX_BYTES = 1_000_000
_COMPILE = "give a file that `jsonnet --multi` wrote"


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    data = _bytes_of(Path(path))
    try:
        # Given bytes, json takes UTF-8, 16 and 32, with or without a BOM.
        config = json.loads(data, object_pairs_hook=_without_twins)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not Unicode text at byte {error.start}; save it as UTF-8") from None
    except RecursionError:
        raise BadInput(f"{path} is nested too deeply for a config; {_COMPILE}") from None
    except ValueError as error:
        raise BadInput(f"{path} is not JSON ({error}); {_COMPILE}") from None
    if not isinstance(config, dict):
        raise BadInput(f"{path} does not hold one JSON object; {_COMPILE}")
    return config


def _bytes_of(path: Path) -> bytes:
    try:
        if not path.exists():
            names = [other.name for other in path.parent.glob("*")]
            fix = suggest(path.name, names) if names else f"check the path, which is relative to {Path.cwd()}"
            raise BadInput(f"there is no file {path}; {fix}")
        if not path.is_file():
            raise BadInput(f"{path} is not a file; give one config at a time")
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}; check its path and permissions") from None
    if len(data) > MAX_BYTES:
        raise BadInput(f"{path} is over {MAX_BYTES:,} bytes, which no config is; {_COMPILE}")
    return data


def _without_twins(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise BadInput(f"{key[:80]!r} is given {count} times in one object; keep one")
    return dict(pairs)


Fields = dict[str, Any]
# 8.0 and "8" are 8, but true is not 1.
Whole = Annotated[int, BeforeValidator(lambda value: str(value) if isinstance(value, bool) else value)]
Words = Annotated[list[str], Field(min_length=1)]
Seconds = Annotated[Whole, Field(ge=0, le=30 * 24 * 3600)]

# xlml's scripts run without pipefail, and some count on that, as in `yes | install.sh`.
_AS_UNDER_XLML = "set -xue +o pipefail"
# The variables of xlml's Job. On GKE the first pod's address is JOB-0.SERVICE.
_JOB_VARIABLES = """\
first_pod=${JAX_COORDINATOR_ADDRESS:-$SEATRIAL_RUN_NAME-0.localhost}
service=${first_pod#*.}
export JOB_NAME=${first_pod%-0.*} JOB_COMPLETION_INDEX=$SEATRIAL_HOST_INDEX
export POD_NAME=$JOB_NAME-$JOB_COMPLETION_INDEX
POD_NAMESPACE=$(cat /var/run/secrets/kubernetes.io/serviceaccount/namespace 2>/dev/null || echo default)
export POD_NAMESPACE"""
# What Kubernetes replaces in a container's command, and the name of xlml's one Service.
_REPLACED = re.compile(
    r"(\$\$|\$\((?:JOB_NAME|JOB_COMPLETION_INDEX|POD_NAME|POD_NAMESPACE|GCS_OUTPUT)\)|(?<=\.)headless-svc\b(?!-))"
)


class _Part(BaseModel):
    model_config = ConfigDict(extra="allow")

    def ignored(self) -> Iterator[str]:
        """Yield the names of the fields that have a value, and that nothing here reads."""
        for name, value in (self.model_extra or {}).items():
            if value not in (None, "", [], {}):
                yield name if name.isprintable() and len(name) <= 80 else ascii(name)[:80]
        for name, part in self:
            if isinstance(part, _Part):
                yield from (f"{name}.{inner}" for inner in part.ignored())


class _Tpu(_Part):
    type: str
    version: Whole
    variant: str
    size: Whole


class _TpuSettings(_Part):
    softwareVersion: str
    tpuVmPytorchSetup: str
    tpuVmExtraSetup: str
    tpuVmExports: str


class _OnTpuVms(_Part):
    testName: str
    timeout: Seconds
    accelerator: _Tpu
    tpuSettings: _TpuSettings
    command: Words

    def fields(self, file_name: str, overrides: Fields) -> Fields:
        tpu, settings = self.accelerator, self.tpuSettings
        accelerator = f"v{tpu.version}{tpu.variant}-{tpu.size}"
        options = VmOptions(runtime_version=settings.softwareVersion)
        name, given = overrides.get("name", self.testName), overrides.get("options")
        ours = {
            "name": name,
            # The name holds the hardware's, and stays the id whatever the number of slices.
            "id": name if overrides.get("accelerator", accelerator) == accelerator else None,
            "accelerator": accelerator,
            "setup": "\n".join(
                [_AS_UNDER_XLML, settings.tpuVmPytorchSetup, "cd ~", settings.tpuVmExtraSetup]
            ),
            "run": "\n".join([_AS_UNDER_XLML, settings.tpuVmExports, shlex.join(self.command)]),
            "timeout": timedelta(seconds=self.timeout),
            "options": options,
        }
        return ours | overrides | ({"options": given.over(options)} if isinstance(given, VmOptions) else {})


class _Gpu(_Part):
    type: str
    accelerator_type: str
    count: Whole
    num_hosts: Whole


class _OnGkeGpus(_Part):
    timeout: Seconds
    accelerator: _Gpu
    image: str
    imageTag: str
    entrypoint: Words
    command: list[str]

    def fields(self, file_name: str, overrides: Fields) -> Fields:
        if self.model_extra and self.model_extra.get("testName") == file_name:
            del self.model_extra["testName"]  # not worth a note
        name = overrides.get("name", file_name)
        moved = "accelerator" in overrides
        ours = {
            "name": name,
            "id": None if moved else f"{name}-{self.accelerator.accelerator_type}",
            "accelerator": None
            if moved
            else gpu_name(self.accelerator.accelerator_type, self.accelerator.count),
            "replicas": self.accelerator.num_hosts,
            "image": f"{self.image}:{self.imageTag}",
            "run": job_script(self.entrypoint + self.command),
            "timeout": timedelta(seconds=self.timeout or 3600),
        }
        return ours | overrides


def fields(config: dict[str, Any], path: str, overrides: Fields) -> Fields:
    accelerator = config.get("accelerator")
    kind = accelerator.get("type") if isinstance(accelerator, dict) else None
    if kind not in ("tpu", "gpu"):
        raise BadInput(f"{path}: accelerator.type is {repr(kind)[:80]}; it must be 'tpu' or 'gpu'")
    try:
        parsed = _OnTpuVms.model_validate(config) if kind == "tpu" else _OnGkeGpus.model_validate(config)
        found = parsed.fields(PurePath(path).name.removesuffix(".json"), overrides)
    except ValidationError as error:
        wrong = [f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()[:10]]
        raise BadInput(
            *(f"{path}: {what}; correct the Jsonnet, and compile it again" for what in wrong)
        ) from None
    except BadInput as error:
        raise BadInput(*(f"{path}: {problem}" for problem in error.problems)) from None
    return {"notes": [f"fields ignored in the xlml config: {name}" for name in parsed.ignored()]} | found


def gpu_name(gpu_type: str, count: int) -> str:
    """Return the accelerator's name for a number of GPUs of one of Compute Engine's types."""
    family = gpu_type.removeprefix("nvidia-").removeprefix("tesla-")
    gpu = parse_accelerator(f"{'a100-40gb' if family == 'a100' else family}-{count}")
    if gpu.label != gpu_type:
        raise BadInput(f"unknown GPU type {gpu_type!r}; did you mean {gpu.label!r}?")
    return gpu.name


def job_script(command: list[str]) -> str:
    """Return a script that runs a command as the container of xlml's Job does."""
    return f"{_JOB_VARIABLES}\n{' '.join(map(_as_in_a_pod, command))}"


def _as_in_a_pod(word: str) -> str:
    """Return the shell text for one word, in which only what Kubernetes would replace is live."""
    live = {"$$": r"\$", "headless-svc": '"$service"'}
    pieces = [
        live.get(piece, f'"${piece[2:-1]}"') if index % 2 else piece and shlex.quote(piece)
        for index, piece in enumerate(_REPLACED.split(word))
    ]
    return "".join(pieces) or "''"
