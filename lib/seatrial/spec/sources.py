"""The base of the sources from which a test's metrics are read. Seatrial's own are in `metrics/`."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from seatrial.spec.base import Listed, Spec
from seatrial.spec.functions import as_function
from seatrial.spec.registry import Registry

if TYPE_CHECKING:
    from seatrial.spec.series import Evidence, Reading

Reduce = Literal["last", "mean", "median", "min", "max"]


def _searchable(path: str) -> str:
    if "://" in path and not path.startswith(("gs://", "s3://", "file://")):
        raise ValueError(f"{path} cannot be read; use a local path, gs:// or s3://")
    if any("**" in part and part != "**" for part in path.split("/")):
        raise ValueError(f"in {path}, ** must stand alone, as in **/*.jsonl")
    return path


Glob = Annotated[str, Field(min_length=1), AfterValidator(_searchable)]


class Source(Spec):
    """Where metrics come from. A subclass has a `kind`, under which an entry point names it, and `read`."""

    kind: str
    # These four shape what is recorded. Only NoRegression goes by that; other checks see every value.
    reduce: Reduce = "last"
    skip_first: int = Field(default=0, ge=0)
    include: Annotated[tuple[str, ...], Listed] = ()  # globs over metric names; none means all
    exclude: Annotated[tuple[str, ...], Listed] = ()
    required: bool = True
    path: Glob | None = None  # with none, it is taken to read the test's logs

    is_bounded: ClassVar[bool] = False  # whether it is sure to end; if not, it gets the test's time limit

    def read(self, evidence: "Evidence") -> "Mapping[str, Any] | Reading":
        """Return each metric's number, or its list of `(step, value)`. An exception fails the test."""
        raise NotImplementedError

    def follow(self, evidence: "Evidence", metrics: Collection[str]) -> Any:
        """Return a `Scan` of these metrics while they are written, or None if they are read only at the end."""

    def records(self, metric: str) -> bool:
        def matches(globs: Collection[str]) -> bool:
            return any(metric == glob or fnmatchcase(metric, glob) for glob in globs)

        return matches(self.include or ["*"]) and not matches(self.exclude)


AnySource = Annotated[Source, Registry("source"), BeforeValidator(as_function)]
