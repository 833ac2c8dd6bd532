"""Describe the changes of level in recorded metrics."""

import datetime as dt
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import median

from seatrial.history.nights import by_test, nightly, ran_to_the_end
from seatrial.judge.changes import MAX_VALUES, find_changes
from seatrial.spec.result import Result
from seatrial.spec.text import one_line


def changes_since(since: dt.date, results: Sequence[Result]) -> list[str]:
    """Return a line for the latest change of each series, if it began on that date or later."""
    tests, lines = by_test(results), []
    suites = Counter(id for _, id in tests)
    for suite, id in sorted(tests, key=lambda key: key[::-1]):
        nights = nightly(filter(ran_to_the_end, tests[suite, id]))
        name = f"{suite}/{id}" if suites[id] > 1 else id
        lines += [one_line(f"{name}: {change}") for change in _changes(nights[-MAX_VALUES:], since)]
    return lines


def _changes(nights: list[Result], since: dt.date) -> Iterator[str]:
    """Yield the changes in the latest night's checked metrics, or in all of them if it has no checks."""
    if not nights:
        return
    checked = {check.metric for check in nights[-1].checks}
    wanted = [m for m in nights[-1].measurements if not checked or m.metric in checked]
    names = {m.metric: sorted(m.dimensions) for m in wanted}

    def key(metric: str, dimensions: dict[str, str]) -> tuple[str | None, ...]:
        return metric, *map(dimensions.get, names[metric])

    found: dict[tuple[str | None, ...], dict[dt.date, float]] = defaultdict(dict)
    for night in nights:
        for m in night.measurements:
            if m.metric in names and math.isfinite(m.value):
                found[key(m.metric, m.dimensions)][night.date] = m.value
    for series in wanted:
        by_date = found[key(series.metric, series.dimensions)]
        dates, values = list(by_date), list(by_date.values())
        edges = [0, *find_changes(values)]
        if len(edges) > 1 and (day := dates[edges[-1]]) >= since:
            old, new = median(values[edges[-2] : edges[-1]]), median(values[edges[-1] :])
            if old != new:
                when = f"{day.day} {day:%B}" + (f" {day.year}" if (dates[-1] - day).days > 300 else "")
                yield f"{series.label} is {_move(old, new)} since {when} ({old:.6g} to {new:.6g})"


def _move(old: float, new: float) -> str:
    way = "up" if new > old else "down"
    if not old:
        return way
    percent = 100 * abs((new - old) / old)
    return f"{way} {percent:,.0f}%" if percent >= 1 else f"{way} {percent:.1g}%"
