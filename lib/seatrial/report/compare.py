"""Set two runs of a test side by side. These calls block."""

import difflib
import json
import math
from contextlib import suppress
from functools import partial
from typing import Any

from seatrial.judge.differences import all_changes
from seatrial.records import packages
from seatrial.records.run_record import RunRecord
from seatrial.report import text
from seatrial.report.documents import number, seconds
from seatrial.spec.errors import InfraError
from seatrial.spec.names import image_digest
from seatrial.spec.result import Result


def comparison(root: str, before: Result, after: Result) -> dict[str, Any]:
    """Return the JSON of `compare --json`."""
    changes = all_changes(before, after, partial(packages.load, root))
    old, new = _definition(root, before), _definition(root, after)
    for index, line in enumerate(changes):
        # A result holds only a fingerprint of a long field, and the run's record holds the text.
        if old and new and (name := line.removeprefix("definition: ")) in old.keys() | new.keys():
            differing = difflib.unified_diff(old.get(name, []), new.get(name, []), n=0, lineterm="")
            changes[index] = "\n".join([line, *(each for each in list(differing)[2:] if each[:2] != "@@")])
    return {
        "runs": [_run(before), _run(after)],
        "metrics": {
            name: [number(before.metrics.get(name)), number(after.metrics.get(name))]
            for name in _metric_names(before, after)
        },
        "changes": changes,
    }


def rows(before: Result, after: Result) -> list[dict[str, str]]:
    """Return the rows of a table with a column for each run."""
    durations = [text.duration(each.duration) for each in (before, after)]
    table = [
        ("date", *(f"{each.date}{' (trial)' if each.trial else ''}" for each in (before, after)), ""),
        ("verdict", text.verdict(before), text.verdict(after), ""),
        ("duration", *durations, _change(seconds(before), seconds(after)) * (len(set(durations)) > 1)),
        ("image", *(image_digest(each.image) for each in (before, after)), ""),
        ("commit", *((each.commit or "")[:12] + " (dirty)" * each.dirty for each in (before, after)), ""),
    ]
    old, new = before.metrics, after.metrics
    for name in _metric_names(before, after):
        values = [f"{each[name]:.6g}" if name in each else "none" for each in (old, new)]
        table.append((name, *values, _change(old.get(name), new.get(name))))
    return [dict(zip(("", "before", "after", "change"), row, strict=True)) for row in table if any(row[1:])]


def _metric_names(before: Result, after: Result) -> list[str]:
    """Return the labels of both runs' metrics, those that a check judges first."""
    checked = {check.metric for check in (*before.checks, *after.checks)}
    found = (*before.measurements, *after.measurements)
    ranked = {(checked.isdisjoint({each.metric, each.label}), each.label) for each in found}
    return [label for _, label in sorted(ranked)]


def _run(result: Result) -> dict[str, Any]:
    fields = result.model_dump(
        mode="json", include={"date", "verdict", "headline", "trial", "image", "commit"}
    )
    return fields | {"seconds": seconds(result)}


def _change(before: float | None, after: float | None) -> str:
    if not before or after is None or before == after or not math.isfinite(after - before):
        return ""
    return f"{(after - before) / abs(before):+.1%}"


def _definition(root: str, result: Result) -> dict[str, list[str]]:
    """Return the lines of each field of the test that a result is of, or nothing if its record is gone."""
    with suppress(InfraError):
        entry = RunRecord(root, result.run_id).stored_entry(result.id)
        if entry and entry.workload.attempt == result.attempts:
            return {name: _lines(value) for name, value in entry.workload.test.definition().items()}
    return {}


def _lines(value: object) -> list[str]:
    if isinstance(value, str):
        return value.splitlines()
    return [json.dumps(each, ensure_ascii=False) for each in (value if isinstance(value, list) else [value])]
