"""Decide from pairs of runs, a change and its base, whether the change is worse by more than a tolerance."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from seatrial.judge.regression import TOO_GOOD, NoRegression
from seatrial.spec.checks import result_for
from seatrial.spec.result import CheckResult, Measurement, Result
from seatrial.spec.test import Test

Standing = Literal["worse", "undecided", "same", "better"]
WORST_FIRST: tuple[Standing, ...] = ("worse", "undecided", "same", "better")

MIN_PAIRS = 2
# Two pairs say little of the noise, so it starts as that of USUAL_PAIRS pairs that differ by USUAL_NOISE.
USUAL_NOISE, USUAL_PAIRS = 0.025, 2
TRIMMED = 4  # of so many pairs, the best and the worst are left out
# Student's t for an interval of 95%, by degrees of freedom. Any more count as the last.
_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)


@dataclass(frozen=True)
class Loss:
    """The share by which a change is worse than its base, and its interval. A gain is negative."""

    estimate: float
    low: float
    high: float

    def verdict(self, tolerance: float) -> Standing:
        if self.low > tolerance:
            return "worse"
        return "undecided" if self.high > tolerance else "better" if self.high < -tolerance else "same"

    def __str__(self) -> str:
        word, (low, high) = (
            ("worse", (self.low, self.high)) if self.estimate >= 0 else ("better", (-self.high, -self.low))
        )
        return f"{abs(self.estimate):.0%} {word} ({round(100 * low)} to {round(100 * high)}%)"


def loss_of(pairs: Sequence[tuple[float, float]], better: str, tolerance: float) -> Loss | None:
    """Return the loss over pairs of a change's value and its base's, unless a measurement may be broken."""
    if not all(math.isfinite(new - old) and new * old > 0 for new, old in pairs):
        return None
    ratios = [new / old if old > 0 else old / new for new, old in pairs]
    if min(ratios) <= 1 / TOO_GOOD if better == "lower" else max(ratios) >= TOO_GOOD:
        return None
    logs = sorted(map(math.log, ratios))
    cut = len(logs) // TRIMMED
    kept = logs[cut : len(logs) - cut]
    capped = [kept[0]] * cut + kept + [kept[-1]] * cut
    freedom = len(kept) - 1 + USUAL_PAIRS
    usual = min(USUAL_NOISE, tolerance / 2)  # with more, not even equal values would fit a tight tolerance
    squares = sum((each - fmean(capped)) ** 2 for each in capped) + USUAL_PAIRS * usual**2
    margin = _T[min(freedom, len(_T)) - 1] * math.sqrt(squares / freedom / len(kept))
    sign = 1 if better == "lower" else -1
    return Loss(*(sign * math.expm1(fmean(kept) + sign * side * margin) for side in (0, -1, 1)))


def paired_checks(test: Test) -> list[NoRegression]:
    return [check for check in test.metric_checks if isinstance(check, NoRegression)]


def values(check: NoRegression, result: Result) -> dict[object, Measurement]:
    """Return the series that a check picks, by what lasts of their names from run to run."""
    return {
        (each.label if check.by is None else tuple(map(each.dimensions.get, check.by)), each.unit): each
        for each in check.among(result.measurements)
    }


def judge(check: NoRegression, pairs: Sequence[tuple[Result, Result]]) -> tuple[Standing, CheckResult]:
    """Judge a check's worst series over pairs of a change's result and its base's."""
    sides = [(values(check, change), values(check, base)) for change, base in pairs]
    found: list[tuple[Standing, float, str, Measurement]] = []
    for key, series in (sides[0][1] | sides[0][0]).items():
        if not all(key in new and key in old for new, old in sides):
            found.append(
                ("undecided", math.inf, "is not in every run of both sides, or changes its unit", series)
            )
        elif loss := loss_of(
            [(new[key].value, old[key].value) for new, old in sides], check.better, check.tolerance
        ):
            found.append(
                (loss.verdict(check.tolerance), loss.estimate, f"is {loss}, over {len(pairs)} pairs", series)
            )
        else:
            why = f"is 0, changes its sign or is {TOO_GOOD} times better, like a broken measurement"
            found.append(("undecided", math.inf, why, series))
    verdict, _, words, series = min(found, key=lambda each: (WORST_FIRST.index(each[0]), -each[1]))
    words += f"; undecided at a tolerance of {check.tolerance:.0%}" * (verdict == "undecided")
    regressed = series.label if verdict == "worse" else None
    message = f"{series.label} {words}"
    return verdict, result_for(
        check.metric, verdict in ("same", "better"), message, series.value, regressed=regressed
    )
