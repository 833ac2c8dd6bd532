"""The target whose tests run as Slurm jobs."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from posixpath import normpath
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, model_validator

from seatrial.spec.base import Listed
from seatrial.spec.options import shaped
from seatrial.spec.target import Target
from seatrial.spec.test import Test, Variable

if TYPE_CHECKING:
    from seatrial.backends.base import Backend
    from seatrial.site.model import Site

LOGIN = r"(?:(?P<user>\w[\w.@-]*)@)?(?P<host>\w[\w.-]*)(?::(?P<port>[1-5]?\d{1,4}|6[0-4]\d{3}))?"
# Seatrial sets these, or they would make a job that is not one task on each node, once.
_RESERVED = (
    "account array chdir clusters error export export-file get-user-env gres help ignore-pbs job-name "
    "nodes ntasks ntasks-per-gpu ntasks-per-node output parsable partition quiet requeue signal test-only time "
    "time-min no-kill usage version wait wrap"
)


def _not_reserved(option: str) -> str:
    name = option.partition("=")[0].removeprefix("--")
    # sbatch also takes the start of a name.
    if any(each.startswith(name) for each in _RESERVED.split()):
        raise ValueError(f"--{name} is Seatrial's to set, from the target's fields and the test's; remove it")
    return option


def _public_key(text: str) -> str:
    if not re.fullmatch(r"(ssh|ecdsa)-\S+ [\w+/=]+( .*)?", text := text.strip()):
        raise ValueError("give the public key, as in 'ssh-ed25519 AAAA…'")  # it may be a private one
    return text


SharedFolder = Annotated[
    str,
    shaped(r"(/[\w.+@=-]+)+/?", "give an absolute path with no spaces, commas or colons, as in '/shared/ci'"),
    AfterValidator(normpath),
]
Name = Annotated[str, shaped(r"\w[\w.+@-]{0,99}", "give one name, as Slurm has it")]
Login = Annotated[str, shaped(LOGIN, "write HOST, USER@HOST or USER@HOST:PORT")]
HostKey = Annotated[str, AfterValidator(_public_key)]
Option = Annotated[
    str,
    shaped(r"--[a-z][a-z-]*(=[^\0\n]*)?", "write each as '--name' or '--name=value'"),
    AfterValidator(_not_reserved),
]


class Slurm(Target):
    """A Slurm cluster. See docs/own-hardware.md for each field."""

    kind: Literal["slurm"] = "slurm"
    folder: SharedFolder
    partition: Name | None = None
    account: Name | None = None
    sbatch: Annotated[tuple[Option, ...], Listed] = ()
    containers: Literal["pyxis", "apptainer"] | None = None
    login: Login | None = None
    ssh_key: Variable | None = None  # a secret's name
    host_key: HostKey | None = None

    _placeholders: ClassVar[dict[str, object]] = {"folder": "/shared"}

    def backend(self, site: "Site") -> "Backend":
        from seatrial.backends.slurm.backend import SlurmBackend

        return SlurmBackend(site.name, self, site.load_secret)

    def problems(self, test: Test) -> Iterator[str]:
        if test.options:
            yield f"{type(test.options).__name__} are not for Slurm; remove them, or choose another target"
        if test.image and not self.containers:
            yield 'its target runs no containers; give that containers="pyxis" or "apptainer", or remove image'
        if (hardware := test.hardware) and (hardware.hosts > 1 or (hardware.chips and not hardware.gres)):
            yield f"Slurm cannot be asked for {hardware.name}; describe one node in Site(accelerators=[…])"

    def notes(self, test: Test) -> Iterator[str]:
        if test.hardware and re.fullmatch(r"gpu:\d+", test.hardware.gres or ""):
            fix = f'Accelerator(name="{test.hardware.name}", gres="gpu:TYPE")'
            yield f"it takes GPUs of any type that its partition has; to choose, give the site {fix}"

    def can_write(self, test: Test, folder: str) -> bool:
        return PurePosixPath(normpath(folder)).is_relative_to(self.folder)

    @property
    def pulls_images(self) -> bool:
        return bool(self.containers)

    @property
    def secrets(self) -> tuple[str, ...]:
        return (self.ssh_key,) if self.ssh_key else ()

    @model_validator(mode="after")
    def _has_a_login_for_its_keys(self) -> Self:
        if (self.ssh_key or self.host_key) and not self.login:
            raise ValueError(
                'ssh_key and host_key are for a login node; add login="USER@HOST", or remove them'
            )
        return self
