"""Metrics as they were read, and the evidence that sources and checks are given."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from seatrial.spec.checks import Check
from seatrial.spec.result import Measurement, Result
from seatrial.spec.sources import Reduce, Source

# A JSON null is kept as a NaN with bits of its own. It fails a check as any NaN does, and can be named.
_NULL_BITS = 0x7FF8_0000_6E75_6C6C
NULL = float(np.int64(_NULL_BITS).view(np.float64))
ROW = "row"  # the dimension of named rows that only their place tells apart


def is_null(value: float) -> bool:
    return bool(np.float64(value).view(np.int64) == _NULL_BITS)


def shown(value: float) -> str:
    if math.isnan(value):
        return "null" if is_null(value) else "NaN"
    return f"{value:.6g}"


class Origin(Protocol):
    """The rows among which a series was found. They are searched only for a metric that is checked."""

    def overdue_at(self) -> int | None:
        """Return the step to which they go on without it, if it has stopped."""

    def parts(self) -> Mapping[tuple[tuple[str, str], ...], list[int]]:
        """Return the indexes of its values by the texts that might name their rows, if there are such texts."""


@dataclass(frozen=True)
class Series:
    """One metric with one set of dimensions, in the order in which it was written."""

    metric: str
    steps: NDArray[np.int64]
    values: NDArray[np.float64]
    dimensions: dict[str, str] = field(default_factory=dict)
    step_key: str | None = None  # the key that gave the steps, if it was not `step`
    unit: str | None = None
    origin: Origin | None = field(default=None, compare=False)  # of a whole series from a file of rows

    @property
    def label(self) -> str:
        return Measurement(metric=self.metric, value=0, dimensions=self.dimensions).label

    def describe(self, index: int) -> str:
        return f"{self.label} is {shown(self.values[index])} at step {self.steps[index]}"

    def from_step(self, first: int | None) -> "Series":
        kept = slice(None) if first is None else self.steps >= first
        return replace(self, steps=self.steps[kept], values=self.values[kept])

    def without_first(self, count: int) -> "Series":
        return replace(self, steps=self.steps[count:], values=self.values[count:])

    def without_nulls(self) -> "Series":
        kept = self.values.view(np.int64) != _NULL_BITS
        return replace(self, steps=self.steps[kept], values=self.values[kept])

    def split_by_texts(self) -> list["Series"]:
        """Return the series that it would be if every text named its row. A name with no value gets a null."""
        return [
            Series(self.metric, self.steps[own], self.values[own], self.dimensions | dict(names))
            if own
            else Series(self.metric, np.zeros(1, np.int64), np.array([NULL]), self.dimensions | dict(names))
            for names, own in (self.origin.parts() if self.origin else {}).items()
        ] or [self]

    def numbered(self) -> "Series":
        """Number the values by position if all have one step, as PyTorch/XLA writes them."""
        if len(self.steps) > 1 and (self.steps == self.steps[0]).all():
            return replace(self, steps=np.arange(len(self.steps), dtype=np.int64))
        return self

    def by_step(self) -> "Series":
        """Sort the values by step. Where a restart repeats one, the later value counts."""
        steps, latest = np.unique(self.steps[::-1], return_index=True)
        return replace(self, steps=steps, values=self.values[::-1][latest])

    def first_not_finite(self) -> int | None:
        finite = np.isfinite(self.values)
        return None if finite.all() else int(finite.argmin())

    def reduced(self, how: Reduce) -> float:
        """Reduce the values to one. Every reduction but `last` returns a value that is not finite, if any is."""
        if how == "last":
            return float(self.values[-1])
        if (index := self.first_not_finite()) is not None:
            return float(self.values[index])
        values = self.values
        if how in ("mean", "median") and (back := np.diff(self.steps) < 0).any():
            # After a restart, a step's later values replace its earlier ones.
            starts, (_, step) = np.r_[0, np.cumsum(back)], np.unique(self.steps, return_inverse=True)
            np.maximum.at(latest := np.zeros(len(step), np.int64), step, starts)
            values = values[starts == latest[step]]
        with np.errstate(over="ignore", invalid="ignore"):
            value = getattr(np, how)(values)
        # Rounding can put the mean of equal values just past them, and so past a limit.
        return float(np.clip(value, values.min(), values.max()) if np.isfinite(value) else value)


@dataclass(frozen=True)
class Reading:
    """The series, texts and problems that were read from one source."""

    source: Source
    looked_in: str  # for a person: where, and what was passed over as stale
    series: list[Series] = field(default_factory=list)
    texts: dict[str, str] = field(default_factory=dict)  # TensorBoard's text summaries
    problem: str | None = None  # a file that is there but damaged or malformed
    skipped: dict[str, str] = field(default_factory=dict)  # why each other field is not a metric
    failure: str | None = None  # what a JUnit report says went wrong
    doubt: str | None = None  # lines that can be read in two ways, with one of them and how to settle it
    otherwise: list[Series] | None = None  # the series, if those lines are read
    # Of several files of rows, each one's keys, and whether each is a metric there.
    files: Mapping[str, Mapping[str, bool]] = field(default_factory=dict)

    def files_without(self, metric: str) -> dict[str, bool]:
        """Return the files that lack a metric which others have, and whether each was meant to have it."""
        metrics = {name: set(filter(keys.get, keys)) for name, keys in self.files.items()}
        shared = shared_metrics(metric, metrics.values())
        return {
            name: metric in self.files[name] or own <= shared
            for name, own in metrics.items()
            if shared and metric not in own
        }


def shared_metrics(metric: str, writers: Iterable[set[str]]) -> set[str]:
    """Return what all the files or rows with a metric have. One with nothing but these has failed to give it."""
    having = [metrics for metrics in writers if metric in metrics]
    return set.intersection(*having) if having else set()


def measure(readings: Sequence[Reading]) -> list[Measurement]:
    """Return one number for each series. One that an earlier source also has gets the dimension `source`."""
    measured: dict[str, Measurement] = {}
    for number, reading in enumerate(readings, 1):
        source = reading.source
        for whole in reading.series:
            series = whole.without_first(source.skip_first)
            if len(series.without_nulls().values) and source.records(series.metric):
                dimensions = series.dimensions | ({"source": str(number)} if series.label in measured else {})
                value = series.reduced(source.reduce)
                measurement = Measurement(
                    metric=series.metric, value=value, dimensions=dimensions, unit=series.unit
                )
                measured[measurement.label] = measurement
    return list(measured.values())


class Stream(Protocol):
    """A file or a stored log that may still be growing."""

    def chunks(self, size: int) -> Iterator[bytes]:
        """Yield the bytes that no earlier call yielded. After an OSError, this can be called again."""


@dataclass(frozen=True)
class Evidence:
    """What a source or a check is given: the output folder, the metrics and the logs."""

    output: str = ""
    hosts: int = 1
    run_name: str = ""  # the attempt's $SEATRIAL_RUN_NAME
    trial: bool = False
    readings: Sequence[Reading] = ()
    past: Sequence[Result] | None = ()  # one result a night, oldest first; None if the history cannot be read
    # By a golden file or another test's id: its curves, or why there are none.
    references: Mapping[str, list[Series] | str] = field(default_factory=dict)
    since: datetime | None = None  # files last written before it are stale
    logs: Mapping[str, str] = field(default_factory=dict)  # each host's, to be read only through `open_log`
    open_log: Callable[[str], Stream] | None = None
    read_log: Callable[[int], Iterator[str]] = lambda _: iter(())

    def copy(self) -> "Evidence":
        """Return evidence that a user's code may change as it likes."""
        readings = [replace(each, series=deepcopy(each.series)) for each in self.readings]
        past = self.past and list(self.past)
        return replace(self, readings=readings, past=past, references=deepcopy(self.references))

    def series(self, check: Check) -> list[Series]:
        """Return each series that a check picks, with its warm-up."""
        return [series for reading in self.readings for series in check.among(reading.series)]

    @cached_property
    def metrics(self) -> dict[str, list[tuple[int, float]]]:
        """The steps and values of each metric. A series with dimensions is also there under its own label."""
        points: dict[str, list[tuple[int, float]]] = defaultdict(list)
        for series in (series for reading in self.readings for series in reading.series):
            for name in {series.metric, series.label}:
                points[name] += zip(series.steps.tolist(), series.values.tolist(), strict=True)
        return dict(points)

    def log(self, host: int = 0) -> Iterator[str]:
        """Yield a host's lines without their ends, from all its starts in order."""
        if host not in range(self.hosts):
            raise IndexError(f"there is no host {host}; the hosts are 0 to {self.hosts - 1}")
        return self.read_log(host)
