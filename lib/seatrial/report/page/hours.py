"""Accelerator-hours: one chip or GPU, for one hour of running."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from statistics import median

from seatrial.report.page.rows import NO_TEAM
from seatrial.spec.accelerators import family_of, in_table
from seatrial.spec.result import Result
from seatrial.spec.test import Test


@dataclass
class Hours:
    """Accelerator-hours. The three losses are parts of `used`, and do not overlap."""

    used: float = 0
    retries: float = 0
    hangs: float = 0
    quarantine: float = 0


def add_hours(totals: dict[tuple[str, str], Hours], results: Sequence[Result]) -> None:
    """Add these results' hours to the totals of each team and kind of chip. Kinds are never summed."""
    for result in results:
        chip, count = chips_of(result)
        if not (rate := count * result.replicas / 3600):
            continue
        hours = totals.setdefault((result.team or NO_TEAM, chip), Hours())
        last = rate * max(0, result.duration.total_seconds()) if result.duration else 0
        hours.used += last + rate * (result.lost_seconds + result.extra_seconds)
        hours.retries += rate * result.lost_seconds
        if result.cause == "hang":
            hours.hangs += last
        elif result.quarantine is not None and not result.passed:
            hours.quarantine += last


def by_chip(totals: Mapping[tuple[str, str], Hours]) -> dict[str, Hours]:
    """Return the hours of all teams together, for each kind of chip."""
    parts = defaultdict(list)
    for (_, chip), hours in totals.items():
        parts[chip].append(astuple(hours))
    return {chip: Hours(*map(sum, zip(*each, strict=True))) for chip, each in sorted(parts.items())}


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
