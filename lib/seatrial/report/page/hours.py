"""Accelerator-hours: one chip or GPU, for one hour of running."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from seatrial.report.page.rows import NO_TEAM
from seatrial.spec.accelerators import family_of, in_table
from seatrial.spec.result import Result
from seatrial.spec.test import Test

# Retries, hangs and quarantine are parts of `used`, and do not overlap. The total is used, trials and kept.
COLUMNS = ("total", "used", "trials", "kept", "retries", "hangs", "quarantine")
_BISECTED = r"@(\d{4}-\d\d-\d\d|[0-9a-f]{12}).*"  # the day or commit in the id of a run of `bisect`


@dataclass
class Hours:
    """The hours of each team, suite, test and kind of chip. Kinds are never summed."""

    kept_seconds: Callable[[Result], float]
    spent: dict[tuple[str, ...], dict[str, float]] = field(default_factory=dict)

    def add(self, results: Iterable[Result]) -> None:
        for result in results:
            chip, count = chips_of(result)
            if not (rate := count * result.replicas / 3600):
                continue
            last = max(0, result.duration.total_seconds()) if result.duration else 0
            # The result of the test that an extra run was for has its time.
            ran = 0 if result.extra_of else last + result.lost_seconds + result.extra_seconds
            seconds = {"trials" if result.trial else "used": ran, "kept": self.kept_seconds(result)}
            seconds["total"] = sum(seconds.values())
            if not result.trial:
                seconds["retries"] = result.lost_seconds
                if result.cause == "hang" or (result.quarantine is not None and not result.passed):
                    seconds["hangs" if result.cause == "hang" else "quarantine"] = last
            id = result.extra_of or (re.sub(_BISECTED, "", result.id) if result.trial else result.id)
            key = result.team or NO_TEAM, result.suite, id, chip
            hours = self.spent.setdefault(key, dict.fromkeys(COLUMNS, 0))
            hours |= {name: hours[name] + rate * value for name, value in seconds.items()}

    def document(self) -> dict[str, Any]:
        """Return the hours by team, by kind of chip, and by test with the costliest first."""
        by_team: dict[str, dict[str, dict[str, float]]] = defaultdict(dict)
        by_chip: dict[str, dict[str, float]] = {}
        by_test: list[dict[str, Any]] = []
        for (team, suite, id, chip), hours in sorted(self.spent.items()):
            by_test.append({"suite": suite, "id": id, "team": team, "chip": chip} | hours)
            for totals in (by_team[team], by_chip):
                totals[chip] = {name: totals.get(chip, {}).get(name, 0) + hours[name] for name in COLUMNS}
        by_test.sort(key=lambda each: -each["total"])
        return {"by_team": by_team, "by_chip": by_chip, "by_test": by_test}


def planned_hours(tests: Sequence[Test], history: Sequence[Result]) -> dict[str, tuple[float, float]]:
    """Return, for each kind of chip, the hours of one attempt of each test: at most, and as history suggests.

    History suggests the median of a test's passes or, if it has none, its timeout.
    """
    durations = defaultdict(list)
    for result in history:
        if result.passed and result.duration is not None and not result.trial:
            durations[result.id].append(result.duration.total_seconds())
    totals: dict[str, tuple[float, float]] = {}
    for test in tests:
        chip, count = chips_of(test)
        if rate := count * test.replicas / 3600:
            limit, (most, usual) = test.timeout.total_seconds(), totals.get(chip, (0, 0))
            totals[chip] = (
                most + rate * limit,
                usual + rate * min(limit, median(durations[test.id] or [limit])),
            )
    return dict(sorted(totals.items()))


def chips_of(of: Test | Result) -> tuple[str, int]:
    """Return the kind and the number of one replica's chips. xlml's rows may name hardware that is unknown here."""
    if isinstance(of, Result) and of.accelerator and of.chips is not None:
        return family_of(of.accelerator), of.chips
    hardware = of.hardware if isinstance(of, Test) else in_table(of.accelerator or "")
    return (hardware.family, hardware.chips) if hardware else ("", 0)
