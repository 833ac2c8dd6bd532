"""Where a test's metrics come from."""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator

from seatrial.spec.base import Listed, Regex, Spec

Reduce = Literal["last", "mean", "median", "min", "max"]


class _Source(Spec):
    # These four shape what is recorded. Only NoRegression goes by that; other checks see every value.
    reduce: Reduce = "last"
    skip_first: int = Field(default=0, ge=0)
    include: Annotated[tuple[str, ...], Listed] = ()  # globs over metric names; none means all
    exclude: Annotated[tuple[str, ...], Listed] = ()
    required: bool = True


class FileSource(_Source):
    path: str = Field(min_length=1)

    _placeholders: ClassVar[dict[str, Any]] = {"path": "."}

    @field_validator("path")
    @classmethod
    def _can_be_searched(cls, path: str) -> str:
        if "://" in path and not path.startswith(("gs://", "file://")):
            raise ValueError(f"{path} cannot be read; use a local path or gs://")
        if any("**" in part and part != "**" for part in path.split("/")):
            raise ValueError(f"in {path}, ** must stand alone, as in **/*.jsonl")
        return path


class TensorBoard(FileSource):
    """Event files: a glob of files, or of folders to search."""

    kind: Literal["tensorboard"] = "tensorboard"

    def __init__(self, path: str | None = None, **fields: Any) -> None:
        super().__init__(**fields if path is None else {"path": path, **fields})


class JsonLines(FileSource):
    """One JSON object a line: xlml's `metrics` and `dimensions`, or MaxText's flat form."""

    kind: Literal["jsonlines"] = "jsonlines"

    def __init__(self, path: str | None = None, **fields: Any) -> None:
        super().__init__(**fields if path is None else {"path": path, **fields})


class LogPattern(_Source):
    """Each named group is a metric, and the group `step` is the step."""

    kind: Literal["log"] = "log"
    regex: Regex

    _placeholders: ClassVar[dict[str, Any]] = {"regex": "(?P<value>)"}

    def __init__(self, regex: str | None = None, **fields: Any) -> None:
        super().__init__(**fields if regex is None else {"regex": regex, **fields})

    @field_validator("regex")
    @classmethod
    def _names_a_metric(cls, regex: str) -> str:
        if not re.compile(regex).groupindex.keys() - {"step"}:
            raise ValueError(r"it has no named group, so it yields no metric; write one like (?P<loss>\S+)")
        return regex


Source = Annotated[TensorBoard | JsonLines | LogPattern, Field(discriminator="kind")]
