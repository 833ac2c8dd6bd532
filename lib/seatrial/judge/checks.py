"""Apply a test's checks to its metrics, and `Threshold`, the plainest of them."""

import math
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, FiniteFloat, model_validator

from seatrial.spec.base import positional
from seatrial.spec.checks import Check, result_for
from seatrial.spec.errors import suggest
from seatrial.spec.result import CheckResult
from seatrial.spec.series import Evidence, Reading, Series, shown
from seatrial.spec.sources import Reduce

JUNIT_FAILURES = "testsuite/failures"  # the metric under which a JUnit report fails a test


def check_all(checks: Sequence[Check], evidence: Evidence) -> list[CheckResult]:
    """Return one result for each check, then one for each failure that needs no check."""
    results, readings = [_check(check, evidence) for check in checks], evidence.readings
    results += [
        CheckResult(metric=JUNIT_FAILURES, passed=False, message=reading.failure)
        for reading in readings
        if reading.failure
    ]
    return results + list(islice(_diverged_losses(checks, readings), 1))


def _diverged_losses(checks: Sequence[Check], readings: Sequence[Reading]) -> Iterator[CheckResult]:
    """Yield a failure for each recorded, unchecked loss that was finite and ends as NaN or infinity."""
    for reading in readings:
        for whole in reading.series:
            if "loss" not in whole.metric.lower() or not reading.source.records(whole.metric):
                continue
            series = whole.without_nulls()
            finite = np.flatnonzero(np.isfinite(series.values))
            if (
                len(finite)
                and finite[-1] + 1 < len(series.values)
                and not any(check.among([whole]) for check in checks)
            ):
                value, step = float(series.values[finite[-1] + 1]), series.steps[finite[-1] + 1]
                message = f"{series.label} is {shown(value)} at step {step}, and is never finite again"
                yield result_for(series.metric, False, message, value)


def _check(check: Check, evidence: Evidence) -> CheckResult:
    named = [s for reading in evidence.readings for s in reading.series if s.metric == check.metric]
    if not named:
        return result_for(check.metric, False, _missing(check.metric, evidence.readings))
    if not check.among(named):
        return result_for(check.metric, False, none_picked(check, [series.label for series in named]))
    return check.judge(evidence)


def _missing(metric: str, readings: Sequence[Reading]) -> str:
    if not readings:
        return f"{metric} is missing: the test has no source of metrics; add metrics=[…]"
    if problem := next((reading.problem for reading in readings if reading.problem), None):
        return f"{metric} could not be read: {problem}"
    for reading in readings:
        if metric in reading.skipped:
            return f"{metric} is not a number: in {reading.looked_in} it is {reading.skipped[metric]}"
    places = " and ".join(reading.looked_in for reading in readings)
    names = {series.metric for reading in readings for series in reading.series}
    hint = suggest_metric(metric, names)
    return f"{metric} is missing: looked in {places}" + (f"; {hint}" if names else "")


def suggest_metric(metric: str, names: Collection[str]) -> str:
    # To a person, "loss" is nearest to "learning/loss", however few letters they share.
    same_end = [name for name in names if name.split("/")[-1].lower() == metric.split("/")[-1].lower()]
    return f"did you mean {min(same_end)!r}?" if same_end else suggest(metric, names)


def none_picked(check: Check, labels: Sequence[str]) -> str:
    wanted = ", ".join(f"{name}={value}" for name, value in getattr(check, "where", {}).items())
    there = ", ".join(labels[:5]) + (", …" if len(labels) > 5 else "")
    return f"no series of {check.metric} has {wanted}; found {there}"


def with_tally(worst: CheckResult, results: Sequence[CheckResult]) -> str:
    """Return the message of the worst series and, if there are several, how the others did."""
    if len(results) == 1:
        return worst.message
    if worst.passed and worst.state != "passed":
        return f"{worst.message} ({sum(r.state == worst.state for r in results)} of {len(results)} series)"
    count = "all" if worst.passed else f"{sum(not result.passed for result in results)} of"
    return f"{worst.message} ({count} {len(results)} series {'passed' if worst.passed else 'failed'})"


class Threshold(Check):
    """A metric, reduced to one number, lies within fixed limits."""

    kind: Literal["threshold"] = "threshold"
    at_most: FiniteFloat | None = None
    at_least: FiniteFloat | None = None
    reduce: Reduce = "last"
    skip_first: int = Field(default=0, ge=0)  # warm-up values to leave out
    where: dict[str, str] = Field(default_factory=dict)  # only series with these dimensions
    min_step: int | None = Field(default=None, ge=0)  # the series must have reached this step

    __init__ = positional("metric")
    _placeholders: ClassVar[dict[str, Any]] = {"metric": "?", "at_most": 0}

    @property
    def limits(self) -> dict[str, float]:
        given = {"at least": self.at_least, "at most": self.at_most}
        return {words: limit for words, limit in given.items() if limit is not None}

    @model_validator(mode="after")
    def _can_hold_and_can_fail(self) -> Self:
        if self.at_most is None and self.at_least is None and self.min_step is None:
            raise ValueError(f"{self.metric!r} has no limit; give at_most=, at_least= or min_step=")
        if self.at_most is not None and self.at_least is not None and self.at_least > self.at_most:
            raise ValueError(f"no value is at least {self.at_least} and at most {self.at_most}; swap them")
        return self

    def judge(self, evidence: Evidence) -> CheckResult:
        results = [_threshold(self, series) for series in evidence.series(self)]
        worst = max(results, key=lambda result: (not result.passed, _excess(self, result.value)))
        return self.result(worst.passed, with_tally(worst, results), worst.value, reduce=self.reduce)


def _excess(check: Threshold, value: float | None) -> tuple[bool, float]:
    """Return a key for how far past a limit a value is. Not finite is worst, then absent."""
    if value is None or not math.isfinite(value):
        return value is not None, math.inf
    over = -math.inf if check.at_most is None else _above(value, check.at_most)
    under = -math.inf if check.at_least is None else -_above(value, check.at_least)
    return False, max(over, under)


def _above(value: float, limit: float) -> float:
    """Return how far a value is above a limit. TensorBoard stores 32 bits, and its 2.7 must equal 2.7."""
    is_rounded = abs(limit) < 2**24 and value == float(np.float32(limit))
    return 0 if is_rounded else value - limit


def _threshold(check: Threshold, whole: Series) -> CheckResult:
    series = whole.without_first(check.skip_first)
    if not len(series.values):
        message = (
            f"{whole.label} has no value after skip_first={check.skip_first}: it has {len(whole.values)}"
        )
        return result_for(check.metric, False, message)
    wanted = " and ".join(f"{words} {limit:.15g}" for words, limit in check.limits.items())
    if (index := series.first_not_finite()) is not None:
        value = float(series.values[index])
        found = f"{series.label} is {_show(value, check)} at step {series.steps[index]}"
        return result_for(
            check.metric, False, f"{found}; it must be finite{wanted and ' and '}{wanted}", value
        )
    value = series.reduced(check.reduce)
    if check.min_step is not None and (reached := whole.steps.max()) < check.min_step:
        message = f"{series.label} ends at step {reached}; it must reach step {check.min_step}"
        return result_for(check.metric, False, message, value)
    if check.reduce in ("mean", "median"):
        when = f"over steps {series.steps.min()} to {series.steps.max()}"
    else:
        index = -1 if check.reduce == "last" else int((series.values == value).argmax())
        when = f"at step {series.steps[index]}"
    subject = series.label if check.reduce == "last" else f"the {check.reduce} of {series.label}"
    passed = _holds(check, value)
    limit = "" if not wanted else f", which is {wanted}" if passed else f"; it must be {wanted}"
    return result_for(check.metric, passed, f"{subject} is {_show(value, check)} {when}{limit}", value)


def _holds(check: Threshold, value: float) -> bool:
    return _excess(check, value)[1] <= 0


def _show(value: float, check: Threshold) -> str:
    """Format a value briefly, but never round it to the other side of a limit."""
    short = shown(value)
    return (
        short
        if not math.isfinite(value) or _holds(check, float(short)) == _holds(check, value)
        else repr(value)
    )
