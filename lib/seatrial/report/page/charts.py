"""The page's charts: a run's curve against its limit, and a metric over the nights."""

import datetime as dt
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

import numpy as np

from seatrial.history.nights import ran_to_the_end
from seatrial.judge.changes import find_changes
from seatrial.spec.result import CheckResult, Measurement, Result
from seatrial.spec.series import Series
from seatrial.spec.text import one_line

MAX_CHARTS = 3  # of each kind, for one test
BUCKETS = 40
Point = tuple[int, float]


@dataclass
class Curve:
    label: str
    points: list[Point]
    limits: dict[str, float] = field(default_factory=dict)
    reference: list[Point] = field(default_factory=list)
    note: str = ""


@dataclass
class Trend:
    label: str
    values: list[float | None]  # one for each of the page's dates
    changes: list[tuple[int, float, float]]  # the date's index, and the levels before and after
    limits: dict[str, float] = field(default_factory=dict)
    baseline: float | None = None


def points(series: Series) -> list[Point]:
    """Return a series' finite values: of a long one its ends and each stretch's extremes, so that spikes stay."""
    finite = np.isfinite(series.values)
    steps, values = series.steps[finite], series.values[finite]
    kept = set(range(min(len(values), 2 * BUCKETS)))
    if len(values) > len(kept):
        kept = {0, len(values) - 1}
        for part in np.array_split(np.arange(len(values)), BUCKETS):
            kept |= {part[values[part].argmin()], part[values[part].argmax()]}
    return [(int(steps[index]), _short(values[index])) for index in sorted(kept)]


def trends(nights: Sequence[Result], dates: Sequence[dt.date]) -> list[Trend]:
    """Return what each check judged by night, failed ones first, or any metrics if there are no checks."""
    whole = [night for night in nights if ran_to_the_end(night) and night.measurements]
    if len(whole) < 2:
        return []
    last, found = whole[-1], []
    for check in sorted(last.checks, key=lambda check: (check.passed, not check.suspect)):
        judged = {night.date: value for night in whole if (value := _judged_value(night, check)) is not None}
        if len(judged) > 1:
            label = check.metric if check.reduce == "last" else f"the {check.reduce} of {check.metric}"
            found.append(_trend(label, judged, dates, check))
            continue
        picked = [
            m for m in last.measurements if m.metric == check.metric and check.series in (None, m.label)
        ]
        drawn = check if check.series else None
        found += [
            _trend(m.label, _recorded(whole, m), dates, drawn)
            for m in picked[: max(0, MAX_CHARTS - len(found))]
        ]
    unchecked = () if last.checks else last.measurements[:MAX_CHARTS]
    return (found + [_trend(m.label, _recorded(whole, m), dates) for m in unchecked])[:MAX_CHARTS]


def _judged_value(night: Result, check: CheckResult) -> float | None:
    """Return the number that a threshold like this one judged on a night."""
    alike = [
        each
        for each in night.checks
        if check.reduce and (each.metric, each.reduce) == (check.metric, check.reduce)
    ]
    return next((each.value for each in sorted(alike, key=lambda each: each.limits != check.limits)), None)


def _recorded(nights: Sequence[Result], series: Measurement) -> dict[dt.date, float]:
    return {
        night.date: m.value
        for night in nights
        for m in night.measurements
        if m.metric == series.metric and series.dimensions.items() <= m.dimensions.items()
    }


def _trend(
    label: str, by_date: dict[dt.date, float], dates: Sequence[dt.date], check: CheckResult | None = None
) -> Trend:
    by_date = {date: value for date, value in by_date.items() if math.isfinite(value)}
    days, values = list(by_date), list(by_date.values())
    edges = [0, *find_changes(values), len(values)]
    changes = [
        (dates.index(days[at]), _short(median(values[start:at])), _short(median(values[at:end])))
        for start, at, end in zip(edges, edges[1:], edges[2:], strict=False)
    ]
    shown = [_short(by_date[date]) if date in by_date else None for date in dates]
    trend = Trend(one_line(label, 120), shown, changes)
    if check:
        trend.limits = {words: _short(limit) for words, limit in check.limits.items()}
        trend.baseline = check.baseline and _short(check.baseline)
    return trend


def _short(value: float) -> float:
    """Round a value, but never up to infinity, which a browser's JSON refuses."""
    return float(f"{min(max(value, -1e308), 1e308):.5g}")
