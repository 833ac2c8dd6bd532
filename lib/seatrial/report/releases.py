"""Compare all tests of two runs, each named by its label or its date. These calls block."""

import datetime as dt
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal, get_args

from seatrial import clock
from seatrial.history import nights
from seatrial.judge.pairs import paired_checks, values
from seatrial.records import starts
from seatrial.records.history_writer import read_with_unrecorded
from seatrial.records.run_record import RunRecord
from seatrial.report import text
from seatrial.site.model import Site
from seatrial.spec.errors import BadInput, InfraError, suggest
from seatrial.spec.result import Result

Movement = Literal["worse", "missing", "new", "better", "same"]
LABEL_DAYS = 366
Tests = dict[tuple[str, str], Result | None]  # by suite and id; None for one that its run never judged


def read_runs(site: Site, name: str) -> Tests:
    """Return each test's latest result under a label, or on a night."""
    date = None
    with suppress(ValueError):
        date = dt.date.fromisoformat(name) if "-" in name else None
    history, labels, by_suite = site.open_history(), set(), defaultdict(list)
    for result in read_with_unrecorded(site, history, date or clock.today() - dt.timedelta(LABEL_DAYS)):
        labels.add(result.label)
        if (
            (result.date == date and not result.trial)
            if date
            else result.label == name and not result.extra_of
        ):
            by_suite[result.suite].append(result)
    if history.damaged:
        raise InfraError(f"cannot tell whether {name} is whole: {min(history.damaged)}", "config")
    if not by_suite:
        fix = history.only_elsewhere() or (
            f"see `{site.command('history')}`" if date else suggest(name, filter(None, labels))
        )
        raise BadInput(f"site {site.name!r} has no results of {name!r}; {fix}")
    begun = defaultdict(list)
    for day in {result.date for results in by_suite.values() for result in results}:
        for run in starts.of_runs(site).list(f"*/{day}-{starts.NIGHT if date else '*'}-*").values():
            if date or run.label == name:
                begun[run.suite].append(run)
    return {
        (suite, id): each if isinstance(each, Result) else None
        for suite in by_suite.keys() | begun.keys()
        for id, each in nights.latest(by_suite[suite], begun[suite]).items()
    }


def compare_runs(site: Site, base: Tests, head: Tests) -> list[dict[str, str]]:
    """Return a row for each test of either, the worst first."""
    rows = []
    for suite, id in base.keys() | head.keys():
        old, new = base.get((suite, id)), head.get((suite, id))
        change, details = _change(site, old, new)
        before, after = (text.verdict(each) if each else "none" for each in (old, new))
        rows.append(
            {"suite": suite, "id": id, "change": change, "base": before, "head": after, "details": details}
        )
    return sorted(rows, key=lambda row: (get_args(Movement).index(row["change"]), row["suite"], row["id"]))


def _change(site: Site, old: Result | None, new: Result | None) -> tuple[Movement, str]:
    if not (new and nights.judged([new])):
        return "missing", new.headline if new else "it has no result"
    if not (old and nights.judged([old])):
        return "new" if new.passed else "worse", new.headline
    if not nights.ran_to_the_end(old):  # so it has no values to compare with
        return "better" if new.passed else "missing", new.headline
    if not nights.ran_to_the_end(new) or (old.passed and not new.passed):
        return "worse", new.headline
    found = list(_of_metrics(site, old, new))
    worst: Movement = min((change for change, _ in found), key=get_args(Movement).index, default="same")
    if new.passed and not old.passed and worst not in ("worse", "missing"):
        return "better", new.headline
    return worst, "; ".join(words for change, words in found if change == worst)


def _of_metrics(site: Site, old: Result, new: Result) -> Iterator[tuple[Movement, str]]:
    """Yield how each checked metric has moved. Only a `NoRegression` says which way is worse, and from where."""
    entry = RunRecord(site.output_root, new.run_id).stored_entry(new.id) if new.checks else None
    if new.checks and not entry:
        yield "missing", "its record, which has its checks, is gone"
    checks = paired_checks(entry.test) if entry else []
    for check in checks:
        before, after = values(check, old), values(check, new)
        for key, series in before.items():
            if key not in after or not math.isfinite(after[key].value - series.value):
                yield "missing", f"{series.label} has no value to compare"
                continue
            gain = (after[key].value - series.value) * (1 if check.better == "higher" else -1)
            is_past = abs(gain) > check.tolerance * abs(series.value) * (1 + 1e-9)
            yield (
                "same" if not is_past else "better" if gain > 0 else "worse",
                _moved(series.label, series.value, after[key].value),
            )
    earlier = {each.metric: each.value for each in old.checks}
    for each in new.checks:
        was = earlier.get(each.metric)
        if (
            was is not None
            and each.value is not None
            and all(check.metric != each.metric for check in checks)
        ):
            yield "same", _moved(each.metric, was, each.value)


def _moved(name: str, old: float, new: float) -> str:
    return f"{name} {old:.6g} → {new:.6g}" + (f" ({(new - old) / abs(old):+.1%})" if old else "")
