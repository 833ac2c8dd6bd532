"""Values as a reader collects them, and how they become series."""

from array import array
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from seatrial.spec.series import Series

MAX_SERIES = 100_000

Dimensions = tuple[tuple[str, str], ...]
Key = tuple[str, Dimensions]  # a metric and its row's dimensions


class Malformed(Exception):
    """A file is there, but cannot be read truly. The message names the cause and the fix."""


@dataclass
class Points:
    steps: "array[int]" = field(default_factory=lambda: array("q"))
    values: "array[float]" = field(default_factory=lambda: array("d"))


class Table(dict[Key, Points]):
    """All that one writer wrote."""

    def add(self, metric: str, step: int | None, value: float, dimensions: Dimensions = ()) -> None:
        """Values with no step are numbered from 0."""
        points = self[metric, dimensions]
        points.steps.append(len(points.steps) if step is None else step)
        points.values.append(value)

    def without_needless(self, optional: set[Dimensions]) -> "Table":
        """Optional dimensions stay only where they tell the series of a metric apart."""
        series = Counter(metric for metric, _ in self)
        return Table(
            ((metric, () if series[metric] == 1 and dimensions in optional else dimensions), points)
            for (metric, dimensions), points in self.items()
        )

    def __missing__(self, key: Key) -> Points:
        if len(self) >= MAX_SERIES:
            raise Malformed(f"over {MAX_SERIES:,} series; keep steps and times out of names and dimensions")
        return self.setdefault(key, Points())


def as_step(number: float) -> int:
    if not (abs(number) < 2**63 and number == int(number)):
        raise Malformed(f"the step {number} is not a whole number of 64 bits")
    return int(number)


def quote(text: object) -> str:
    """Short, and safe on a terminal."""
    shown = repr(text)
    return shown if len(shown) <= 60 else f"{shown[:59]}…"


def series_of(writers: Mapping[str, Table], dimension: str) -> list[Series]:
    """Writers are never merged, or a good one could hide a bad one. `dimension` tells them apart."""
    written = Counter(key for table in writers.values() for key in table)
    series = []
    for writer, table in writers.items():
        for key, points in table.items():
            metric, dimensions = key[0], dict(key[1])
            if written[key] > 1:
                dimensions[f"_{dimension}" if dimension in dimensions else dimension] = writer
            steps, values = np.asarray(points.steps, np.int64), np.asarray(points.values, np.float64)
            series.append(Series(metric, steps, values, dimensions))
    return series
