"""The tables in which readers collect values, and their conversion to series."""

from array import array
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from seatrial.spec.series import Series, is_null

MAX_SERIES = 100_000

Dimensions = tuple[tuple[str, str], ...]
Key = tuple[str, Dimensions]  # a metric and its row's dimensions


class Malformed(Exception):
    """A file is there, but cannot be read correctly. The message names the cause and the fix."""


@dataclass
class Points:
    steps: "array[int]" = field(default_factory=lambda: array("q"))
    values: "array[float]" = field(default_factory=lambda: array("d"))
    step_key: str | None = None
    unit: str | None = None


class PointTable(dict[Key, Points]):
    """The values that one process or file wrote, by metric and dimensions."""

    def add(self, metric: str, step: int | None, value: float, dimensions: Dimensions = ()) -> None:
        """Add a value. Those with no step are numbered from 0."""
        points = self[metric, dimensions]
        points.steps.append(len(points.steps) if step is None else step)
        points.values.append(value)

    def without_needless(self, optional: Iterable[str]) -> "PointTable":
        """Drop each optional dimension, in the order given, from the metrics that are distinct without it."""
        keys = list(self)
        for name in optional:
            shorter = [(metric, tuple(pair for pair in pairs if pair[0] != name)) for metric, pairs in keys]
            needed = {metric for (metric, _), count in Counter(shorter).items() if count > 1}
            keys = [key if key[0] in needed else short for key, short in zip(keys, shorter, strict=True)]
        return PointTable(zip(keys, self.values(), strict=True))

    def __missing__(self, key: Key) -> Points:
        if len(self) >= MAX_SERIES:
            raise Malformed(f"over {MAX_SERIES:,} series; keep steps and times out of names, or give by=")
        return self.setdefault(key, Points())


def as_step(number: float) -> int:
    if not (abs(number) < 2**63 and number == int(number)):
        raise Malformed(f"the step {number} is not a whole number of 64 bits")
    return int(number)


def quote(text: object) -> str:
    """Return a value's repr, shortened for a message."""
    shown = repr(text)
    return shown if len(shown) <= 60 else f"{shown[:59]}…"


def merge(writers: Mapping[str, PointTable], dimension: str) -> PointTable:
    """Join the tables of several writers. A series that several wrote gets `dimension` to tell them apart."""
    written = Counter(key for table in writers.values() for key in table)
    merged = PointTable()
    for writer, table in writers.items():
        for (metric, pairs), points in table.items():
            name = f"_{dimension}" if dimension in dict(pairs) else dimension
            merged[metric, (*pairs, (name, writer)) if written[metric, pairs] > 1 else pairs] = points
    return merged


def series_of(writers: Mapping[str, PointTable], dimension: str) -> list[Series]:
    """Return the writers' series, less each metric that is `null` everywhere.

    Writers' values are never mixed, or a good one could hide a bad one.
    """
    found = [
        Series(metric, np.asarray(p.steps), np.asarray(p.values), dict(pairs), p.step_key, p.unit)
        for (metric, pairs), p in merge(writers, dimension).items()
    ]
    unset = {s.metric for s in found if len(s.values) and is_null(s.values[0])}
    unset -= {s.metric for s in found if s.metric in unset and len(s.without_nulls().values)}
    return [series for series in found if series.metric not in unset]
