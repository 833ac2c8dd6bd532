"""One test, as its author describes it."""

import os
import re
from collections.abc import Collection, Iterable
from datetime import timedelta
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
)

from seatrial.spec.accelerators import Accelerator, Hardware, in_table
from seatrial.spec.base import Duration, Listed, Passable, Script, Spec
from seatrial.spec.checks import AnyCheck, Check
from seatrial.spec.functions import Function, as_steps
from seatrial.spec.names import distinct_slug, fingerprint
from seatrial.spec.options import Options
from seatrial.spec.sources import AnySource

MAX_REPLICAS = 1024
MIN_FUNCTION_TIMEOUT = timedelta(seconds=30)
# Fields that only label, order or place a test, and are no part of its definition.
LABELS = {"name", "explicit_id", "group", "owner", "dimensions", "notes", "after", "site_accelerator"}


def _variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("is not a variable's name; use letters, digits and _, and no digit first")
    if name.startswith("SEATRIAL_") or name == "GCS_OUTPUT":
        raise ValueError(f"Seatrial sets {name} and all that starts with SEATRIAL_; choose another name")
    return name


def _one_line(text: str) -> str:
    if not text.strip() or len(text) > 200 or not text.isprintable():
        raise ValueError("must be 1 to 200 printable characters on one line")
    return text


def _id_of(test: Any) -> Any:
    return test.id if isinstance(test, Test) else test


Variable = Annotated[str, AfterValidator(_variable)]
Label = Annotated[str, AfterValidator(_one_line)]
TestIds = Annotated[tuple[Annotated[str, BeforeValidator(_id_of)], ...], Listed]


class Test(Spec):
    """One test: a script, its hardware and its checks. docs/tests.md describes each field."""

    __test__ = False  # not for pytest to collect
    model_config = ConfigDict(serialize_by_alias=True)

    name: Label
    explicit_id: Label | None = Field(default=None, alias="id")
    run: Script
    setup: Script | None = None
    target: str = "local"
    accelerator: Label | None = None
    replicas: int = Field(default=1, ge=1, le=MAX_REPLICAS)
    image: Label | None = None
    env: dict[Variable, Passable] = Field(default_factory=dict)
    secrets: Annotated[tuple[Variable, ...], Listed] = ()
    timeout: Duration = timedelta(hours=1)
    queue_timeout: Duration = timedelta(hours=5)
    stall_timeout: Duration | None = None
    learn_stall_timeout: bool = True
    after: TestIds = ()
    needs: TestIds = ()
    metrics: Annotated[tuple[AnySource, ...], Listed] = ()
    checks: Annotated[tuple[AnyCheck, ...], Listed] = ()
    steps: Annotated[Function | None, BeforeValidator(as_steps)] = None
    group: Label | None = None
    owner: Label | None = None
    dimensions: dict[str, str] = Field(default_factory=dict)
    options: Options | None = None
    notes: Annotated[tuple[Label, ...], Listed] = ()
    # Set by `on`, and stored with a workload, which so keeps its shape when the site changes.
    site_accelerator: Accelerator | None = Field(default=None, exclude_if=lambda own: own is None, repr=False)

    _placeholders: ClassVar[dict[str, Any]] = {"name": "unnamed", "run": "false"}

    @property
    def id(self) -> str:
        """The test's id. The default is xlml's name for it, so that its history continues."""
        if self.explicit_id:
            return self.explicit_id
        if self.accelerator is None:
            return self.name
        known = in_table(self.accelerator)  # an id is the same on every site
        slices = f"{self.replicas}x" if known and known.kind == "tpu" and self.replicas > 1 else ""
        return f"{self.name}-{slices}{self.accelerator}"

    @property
    def id_by_gpu_type(self) -> str:
        """The id on VMs and plain Jobs, where xlml ends a GPU test's name with the GPU's type."""
        known = in_table(self.accelerator or "")
        return (
            f"{self.name}-{known.label}"
            if known and known.kind == "gpu" and not self.explicit_id
            else self.id
        )

    @property
    def hardware(self) -> Hardware | None:
        """What `accelerator` means on the test's site. A name that means nothing there is refused by `plan`."""
        return self.site_accelerator.hardware if self.site_accelerator else in_table(self.accelerator or "")

    def on(self, accelerators: Iterable[Accelerator]) -> Self:
        """Return the test as it runs on a site with these accelerators of its own."""
        own = next((each for each in accelerators if each.name == self.accelerator), None)
        return self if own == self.site_accelerator else self.model_copy(update={"site_accelerator": own})

    @property
    def size(self) -> int:
        """The share of a target's capacity that the test takes: its chips, or else its hosts."""
        return self.replicas * ((self.hardware.chips or self.hardware.hosts) if self.hardware else 1)

    @property
    def metric_checks(self) -> list[Check]:
        return [check for check in self.checks if isinstance(check, Check)]

    @property
    def is_judged_by_logs(self) -> bool:
        """Whether a log that is not whole could give a false verdict."""
        return len(self.metric_checks) < len(self.checks) or any(each.path is None for each in self.metrics)

    @property
    def function_timeout(self) -> timedelta:
        """The time limit of a check function, and of the test's steps between two of Seatrial's tasks."""
        return max(self.timeout, MIN_FUNCTION_TIMEOUT)

    @property
    def compared_with(self) -> tuple[str, ...]:
        return tuple(check.other_test for check in self.metric_checks if check.other_test)

    @property
    def predecessors(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.needs + self.after + self.compared_with))

    @property
    def templates(self) -> list[str]:
        """All the text in which {date} and its like are filled in."""
        paths = [source.path for source in self.metrics if source.path]
        return [self.image or "", *self.env.values(), *paths]

    def definition(self) -> dict[str, Any]:
        """Return the JSON of each field that is set and is no label, with one entry for each variable."""
        fields = self.model_dump(mode="json", exclude=LABELS, exclude_defaults=True)
        return fields | {f"env.{name}": value for name, value in fields.pop("env", {}).items()}

    @property
    def fingerprint(self) -> str:
        """The stored fingerprint of the definition. Results hold the image's digest and the target beside it."""
        left_out = LABELS - {"name", "explicit_id"} | {"image", "target"}
        return fingerprint(self.model_dump_json(exclude=left_out, exclude_defaults=True))

    def has_definition_of(self, other: "Test", *, ignoring_checks: bool = False) -> bool:
        """Say whether two tests, as they are written, run the same workload and judge it in the same way."""
        ignored = LABELS | {"checks"} if ignoring_checks else LABELS
        return self.model_dump(exclude=ignored) == other.model_dump(exclude=ignored)

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy. An explicit id is dropped when what it stood for changes."""
        fields = {name: getattr(self, name) for name in type(self).model_fields if name != "explicit_id"}
        renamed = any(
            changes.get(key, fields[key]) != fields[key] for key in ("name", "accelerator", "replicas")
        )
        copy = type(self)(**fields | {"id": None if renamed else self.explicit_id} | changes)
        return copy.on(filter(None, [self.site_accelerator]))

    def tagged(self, tag: str, others: Collection[str]) -> Self:
        """Return a copy under the id ID@TAG, which has its own attempts. It follows the copies of `others`."""

        def named(id: str) -> str:
            # An id has up to 200 characters.
            return f"{id if len(id) < 170 else distinct_slug(id, 170)}@{tag}"

        def followed(id: str) -> str:
            return named(id) if id in others else id

        checks = tuple(check.following(followed) for check in self.checks)
        changes = {"needs": tuple(map(followed, self.needs)), "after": (), "checks": checks}
        return self.model_copy(update=changes | {"explicit_id": named(self.id)})

    @classmethod
    def from_xlml(cls, path: str | os.PathLike[str], *, target: str, **overrides: Any) -> Self:
        """Return the test in one of xlml's compiled Jsonnet configs. See docs/from-xlml.md."""
        from seatrial.spec import xlml

        return cls(**xlml.fields(xlml.read(path), os.fspath(path), {"target": target, **overrides}))

    @classmethod
    def _owner(cls, fields: dict[str, Any]) -> str:
        return f"test {fields['name']!r}" if "name" in fields else "a test with no name"

    @field_validator("run")
    @classmethod
    def _does_something(cls, run: str) -> str:
        if not run.strip():
            raise ValueError("is empty, so the test could never fail; give it a command")
        return run

    @field_validator("env")
    @classmethod
    def _is_literal(cls, env: dict[str, str]) -> dict[str, str]:
        for name, value in env.items():
            if value.startswith("~") or re.search(rf"\$[{{(]?{name}\b", value):
                raise ValueError(f"no shell expands {name}={value!r}; put `export {name}=…` in the script")
        return env

    @field_validator("secrets")
    @classmethod
    def _are_not_in_env(cls, secrets: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        if both := info.data.get("env", {}).keys() & set(secrets):
            raise ValueError(f"{min(both)} is in both env and secrets; keep one")
        return secrets
