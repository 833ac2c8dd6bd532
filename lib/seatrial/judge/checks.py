"""Apply a test's checks, and the plainest of them: `Threshold`, `LogContains` and functions. These calls block."""

import asyncio
import dis
import inspect
import math
import re
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextvars import copy_context
from dataclasses import replace
from datetime import timedelta
from itertools import islice, pairwise
from typing import Any, ClassVar, Literal, Self, TypeVar

import numpy as np
import regex
from pydantic import Field, FiniteFloat, model_validator

from seatrial.judge.verdict import format_duration
from seatrial.spec.base import Regex, given
from seatrial.spec.checks import BaseCheck, Check, result_for
from seatrial.spec.errors import InfraError
from seatrial.spec.functions import Function, unwrapped
from seatrial.spec.result import CheckResult
from seatrial.spec.search import TimedPattern, TooSlow
from seatrial.spec.series import ROW, Evidence, Reading, Series, shown
from seatrial.spec.sources import Reduce
from seatrial.spec.text import one_line, printable

JUNIT_FAILURES = "testsuite/failures"  # the metric under which a JUnit report fails a test
MAX_OVERFLOWS = 2  # gradient norms in a row that loss scaling may leave not finite
_WATCHED = re.compile(r"(?i)loss|grad(?:ient)?s?[\W_]*(?:[\d.]+_|l2_|global_)?norm|\bgnorm")
T = TypeVar("T")


def judge(check: BaseCheck, evidence: Evidence) -> CheckResult:
    """Apply a check. Where a log or a table can be read in two ways, it must hold for both."""
    result = check.earned(evidence)
    for doubt, readings in _other_readings(check, evidence):
        if (other := check.earned(replace(evidence, readings=readings))).passed != result.passed:
            failed = other if result.passed else result
            return failed.model_copy(update={"message": f"{failed.message}; {printable(doubt)}"})
    return result


def _other_readings(check: BaseCheck, evidence: Evidence) -> Iterator[tuple[str, list[Reading]]]:
    """Yield each other way to read the evidence, after why there is one and how to settle it."""
    readings = evidence.readings
    if doubt := next((reading.doubt for reading in readings if reading.doubt), None):
        yield doubt, [replace(r, series=r.otherwise) if r.otherwise else r for r in readings]
    if not isinstance(check, Check):
        return
    parts = (names for series in evidence.series(check) if series.origin for names in series.origin.parts())
    if keys := [key for key, _ in next(parts, ())]:
        fix = f"give its source by={keys} if that names them, or by=[] for one curve"
        split = [
            replace(r, series=[p for s in check.among(r.series) for p in s.split_by_texts()])
            for r in readings
        ]
        yield f"{keys[0]} differs from row to row: {fix}", split


def unasked_failures(results: Sequence[CheckResult], readings: Sequence[Reading]) -> list[CheckResult]:
    """Return a result for each failure that needs no check: a JUnit report's, and a run that diverged."""
    failures = [result_for(JUNIT_FAILURES, False, reading.failure) for reading in readings if reading.failure]
    if not any(not each.passed and not math.isfinite(each.value or 0) for each in results):
        failures += islice((failure for reading in readings for failure in _divergences(reading)), 1)
    return failures


def _divergences(reading: Reading) -> Iterator[CheckResult]:
    """Yield a failure for each recorded loss or gradient norm that ends as NaN or infinity, and stays so."""
    watched = [s for s in reading.series if _WATCHED.search(s.metric) and reading.source.records(s.metric)]
    watched = [series for series in map(_without_gaps, watched) if len(series.values)]
    losses = [series for series in watched if "loss" in series.metric.lower()]
    # Hugging Face's Trainer logs a NaN loss as 0.
    zero_at = {loss.steps[-1] for loss in losses if loss.values[-1] == 0 and loss.values.any()}
    for series in watched:
        first = int(np.flatnonzero(np.isfinite(series.values)).max(initial=-1)) + 1
        is_sure = "loss" in series.metric.lower() or not first or series.steps[-1] in zero_at
        if len(series.values) - first > (0 if is_sure else MAX_OVERFLOWS):
            message = f"{series.describe(first)}, and is never finite{' again' if first else ''}"
            yield result_for(series.metric, False, message, float(series.values[first]))


def _without_gaps(series: Series) -> Series:
    """Drop a series' nulls, unless it had none and ends in several, as pandas and JavaScript write NaN."""
    filled = series.without_nulls()
    count = len(filled.values)
    has_stopped = 0 < count < len(series.values) - 1 and not len(
        series.without_first(count).without_nulls().values
    )
    return series if has_stopped else filled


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

    is_bounded = True
    _placeholders: ClassVar[dict[str, Any]] = {"metric": "?", "at_most": 0}

    def __init__(self, metric: str | None = None, **fields: Any) -> None:
        super().__init__(**given(metric=metric) | fields)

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
        message = with_tally(worst, results)
        if not worst.passed and re.search(rf"[{{,]{ROW}=\d+[,}}]|}} is null at step 0;", message):
            message += "; every named row is judged: pick some with where=, or read one curve with by=[]"
        return self.result(worst.passed, message, worst.value, reduce=self.reduce)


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
        found = series.describe(index)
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


class LogContains(BaseCheck):
    """A line of the log matches a regular expression, or with `absent` no line does."""

    kind: Literal["log_contains"] = "log_contains"
    regex: Regex = Field(min_length=1)
    absent: bool = False
    hosts: Literal["any", "all"] = "any"

    _placeholders: ClassVar[dict[str, Any]] = {"regex": "."}
    is_bounded = True

    def __init__(self, regex: str | re.Pattern[str] | None = None, **fields: Any) -> None:
        super().__init__(**given(regex=regex) | fields)

    @model_validator(mode="after")
    def _is_unambiguous(self) -> Self:
        if self.absent and self.hosts == "all":
            raise ValueError("absent=True already means that no host prints it; leave out hosts=")
        return self

    def judge(self, evidence: Evidence) -> CheckResult:
        search, wanted = TimedPattern(self.regex).matches, f"matches {self.regex}"

        def result(passed: bool, message: str) -> CheckResult:
            return CheckResult(metric="log", passed=passed, message=one_line(message))

        for host in range(evidence.hosts):
            try:
                line = next(filter(search, evidence.log(host)), None)
            except TooSlow as error:
                return result(False, f"{self.regex} cannot be judged: {error}")
            if line is not None and self.absent:
                return result(False, f"no line may match {self.regex}, and host {host} printed: {line}")
            if line is not None and self.hosts == "any":
                return result(True, f"a line of host {host} {wanted}")
            if line is None and self.hosts == "all":
                return result(False, f"no line of host {host} {wanted}")
        if self.hosts == "all":
            return result(True, f"a line of every host {wanted}")
        return result(self.absent, f"no line of the log {wanted}")


class CheckFunction(Function, BaseCheck):
    """A function of the user's in a test's `checks`."""

    def judge(self, evidence: Evidence) -> CheckResult:
        returned = self.called(evidence)
        if _is_true(returned) or (returned is None and _only_asserts(self.call)):
            return CheckResult(metric=self.name, passed=True, message=f"{self.name} holds")
        fix = "" if returned is False else ", which is no pass; `assert` what must hold, or return True"
        message = f"{self.name}: it returned {one_line(repr(returned), 200)}{fix}"
        return CheckResult(metric=self.name, passed=False, message=one_line(message))


def _is_true(value: Any) -> bool:
    """Return whether a value is True, a match, or a collection or any library's array of them, and not empty."""
    if hasattr(value, "__array__"):
        value = np.asarray(value).tolist()
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return set(map(_is_true, value.values() if isinstance(value, Mapping) else value)) == {True}
    return value is True or isinstance(value, re.Match | regex.Match)


def _only_asserts(function: Any) -> bool:
    """Return whether a function can return nothing but None and False. Any other's None may be a failed search."""
    inner = unwrapped(function)
    if not (code := getattr(inner if inspect.isroutine(inner) else type(inner).__call__, "__code__", None)):
        return False
    for before, step in pairwise(dis.get_instructions(code)):
        if step.opname in ("RETURN_VALUE", "RETURN_CONST"):
            load = step if step.opname == "RETURN_CONST" else before
            is_constant = load is step or (load.opname == "LOAD_CONST" and not step.is_jump_target)
            if not is_constant or not (load.argval is None or load.argval is False):
                return False
    return True


async def guarded(call: Callable[[], T], limit: timedelta) -> T | str:
    """Return what a user's code returns, or why it did not. Its thread is left behind after the limit."""
    done: Future[T | str] = Future()
    done.set_running_or_notify_cancel()

    def run() -> None:
        try:
            done.set_result(call())
        except InfraError as error:
            done.set_exception(error)
        except BaseException as error:  # sys.exit and pytest.fail too
            done.set_result(describe_exception(error))

    threading.Thread(target=copy_context().run, args=[run], daemon=True).start()
    try:
        return await asyncio.wait_for(asyncio.wrap_future(done), limit.total_seconds())
    except TimeoutError:
        return f"it did not return within {format_duration(limit)}"


def describe_exception(error: BaseException) -> str:
    """Describe an exception of the user's code. A bare `assert` is shown by its line."""
    if isinstance(error, AssertionError):
        frames = traceback.extract_tb(error.__traceback__)
        return str(error) or (frames and frames[-1].line) or "an assertion failed"
    return f"{type(error).__name__}: {error}".removesuffix(": ")
