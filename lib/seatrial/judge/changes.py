"""Where a series moves to a new level and stays there."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from seatrial.spec.errors import BadInput

MAX_VALUES = 10_000
MIN_LEVEL = 5  # values; anything briefer is taken for outliers
_PENALTY = 4.0
_MAX_CORRELATION = 0.9
_OUTLIER = 4.0

Floats = NDArray[np.float64]


def find_changes(values: Sequence[float] | Floats) -> list[int]:
    """The index of the first value of each new level. NaN, None and infinities are passed over."""
    try:
        series = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise BadInput(f"find_changes takes a list of numbers: {error}") from None
    if series.ndim != 1:
        raise BadInput(f"find_changes takes a flat list of numbers, not one of {series.ndim} dimensions")
    if len(series) > MAX_VALUES:
        raise BadInput(f"find_changes takes up to {MAX_VALUES:,} values, not {len(series):,}; pass the last")
    places = np.flatnonzero(np.isfinite(series))
    series = series[places]
    if len(series) < 2 * MIN_LEVEL or series.min() == series.max():
        return []
    series = _without_outliers(series / np.abs(series).max())
    if series.min() == series.max():
        return []
    series = (series - series.mean()) / np.ptp(series)
    # Changes that are not yet found look like lasting noise, so start with too many and raise the price.
    penalty = _PENALTY * math.log(len(series)) * float(np.var(np.diff(series))) / 8
    changes = _partition(series, penalty)
    for _ in range(10):
        if not changes:
            break
        before, changes = changes, _partition(series, _penalty(series, changes))
        if changes == before:
            break
    return [int(places[change]) for change in _without_slopes(series, changes)]


def _without_slopes(series: Floats, changes: list[int]) -> list[int]:
    """A slope is fitted as a staircase. Drop each stair where one straight line fits as well."""
    edges = [0, *changes, len(series)]

    def gain(index: int) -> float:
        start, change, end = edges[index - 1 : index + 2]
        values = series[start:end] - series[start:end].mean()
        time = np.arange(start, end) - (start + end - 1) / 2
        step = (time >= change - (start + end - 1) / 2) - (end - change) / (end - start)
        return float((values @ step) ** 2 / (step @ step) - (values @ time) ** 2 / (time @ time))

    gains = [gain(index) for index in range(1, len(edges) - 1)]
    while gains and min(gains) <= 0:
        weakest = gains.index(min(gains))
        del gains[weakest], edges[weakest + 1]
        for neighbour in range(max(weakest - 1, 0), min(weakest + 1, len(gains))):
            gains[neighbour] = gain(neighbour + 1)
    return edges[1:-1]


def _without_outliers(series: Floats) -> Floats:
    """Values far from the running median are replaced by it, which leaves a step where it is."""
    padded = np.pad(series, MIN_LEVEL - 1, mode="reflect")
    running = np.median(sliding_window_view(padded, 2 * MIN_LEVEL - 1), axis=1)
    # A high quantile, as most differences of a rounded series are zero.
    deviation = np.quantile(np.abs(np.diff(series)), 0.75) / 1.63
    return np.where(np.abs(series - running) > _OUTLIER * deviation, running, series)


def _penalty(series: Floats, changes: list[int]) -> float:
    """What a change must explain: more where the noise is large, or lasts from one value to the next."""
    residuals = np.concatenate([level - level.mean() for level in np.split(series, changes)])
    squares = float(residuals @ residuals) + 1e-12
    freedom = len(series) - len(changes) - 1
    # Each fitted level hides some of the correlation.
    correlation = float(residuals[1:] @ residuals[:-1]) / squares
    correlation += (len(changes) + 1) * (1 + 3 * correlation) / len(series)
    correlation = min(max(correlation, 0), _MAX_CORRELATION)
    return _PENALTY * math.log(len(series)) * squares / freedom * (1 + correlation) / (1 - correlation)


def _partition(series: Floats, penalty: float) -> list[int]:
    """The changes that minimise squared error plus a penalty for each."""
    count = len(series)
    sums = np.concatenate([[0], np.cumsum(series)])
    lengths = np.arange(count, 0, -1, dtype=np.float64)
    best = np.full(count + 1, np.inf)
    best[0] = 0
    starts = [0] * (count + 1)
    for end in range(MIN_LEVEL, count + 1):
        stop = end - MIN_LEVEL + 1
        costs = best[:stop] - (sums[end] - sums[:stop]) ** 2 / lengths[count - end : count - end + stop]
        starts[end] = int(costs.argmin())
        best[end] = costs[starts[end]] + max(penalty, 1e-8)
    changes = []
    while count := starts[count]:
        changes.append(count)
    return changes[::-1]
