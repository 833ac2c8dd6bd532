"""Compare a metric with a reference: a golden curve, or another test's."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import PurePath
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, FiniteFloat, field_validator, model_validator

from seatrial.spec.base import given
from seatrial.spec.checks import Check, result_for
from seatrial.spec.result import CheckResult
from seatrial.spec.series import Evidence, Series, shown
from seatrial.spec.sources import Reduce

MAX_GOLDEN_POINTS = 1000  # more would make a golden file too long to review


class _Comparison(Check):
    """A value agrees if it is within `atol + rtol * abs(reference)` of its reference."""

    rtol: FiniteFloat = Field(default=0.01, ge=0)
    atol: FiniteFloat = Field(default=0, ge=0)
    skip_first: int = Field(default=0, ge=0)
    where: dict[str, str] = Field(default_factory=dict)
    reduce: Reduce | None = None  # compare one number from each, and not step by step
    share_off: float = Field(default=0, ge=0, lt=1)  # the share of steps that may disagree
    from_step: int | None = Field(default=None, ge=0)  # the first that is compared, as after a resume

    is_bounded = True

    @model_validator(mode="after")
    def _compares_in_one_way(self) -> Self:
        if self.reduce and self.share_off:
            raise ValueError("reduce= compares one number, so no share of steps can be off; keep one of them")
        return self

    def judge(self, evidence: Evidence) -> CheckResult:
        """Return the result for the first series that fails, or else for the last."""
        curves = evidence.references[self.golden_file or self.other_test or ""]
        if isinstance(curves, str):
            return result_for(self.metric, False, f"{self.metric} cannot be compared: {curves}")
        if not (reference := self.among(curves)):
            holder = f"test {self.other_test}" if self.other_test else f"file {self.golden_file}"
            why = f"{self.metric} cannot be compared: the {holder} has no such curve"
            return result_for(self.metric, False, why)
        tonight, name = evidence.series(self), self.other_test or "the golden curve"
        wanted = {series.label: series for series in reference}
        if len(wanted) == 1 and (len(tonight) == 1 or not reference[0].dimensions):
            wanted = {series.label: reference[0] for series in tonight}
        if absent := wanted.keys() - {series.label for series in tonight}:
            return result_for(self.metric, False, f"{min(absent)} is missing, and {name} has it")
        for series in tonight:
            if series.label not in wanted:
                return result_for(self.metric, False, f"{name} has no {series.label}")
            result = _compare(self, series, wanted[series.label], name)
            if not result.passed:
                break
        return result


class Golden(_Comparison):
    """A metric agrees with a checked-in curve at each of that curve's steps."""

    kind: Literal["golden"] = "golden"
    path: Annotated[
        str, Field(min_length=1), BeforeValidator(lambda p: str(p) if isinstance(p, PurePath) else p)
    ]

    _placeholders: ClassVar[dict[str, Any]] = {"metric": "?", "path": "?"}

    def __init__(self, metric: str | None = None, path: str | PurePath | None = None, **fields: Any) -> None:
        super().__init__(**given(metric=metric, path=path) | fields)

    @field_validator("path")
    @classmethod
    def _is_checked_in(cls, path: str) -> str:
        if "://" in path:
            raise ValueError("a golden curve is checked in beside its suite; give a file's path")
        return path

    @property
    def golden_file(self) -> str:
        return self.path


class SameAs(_Comparison):
    """A metric agrees with another test's in the same run: step by step, or once both are reduced."""

    kind: Literal["same_as"] = "same_as"
    test: Annotated[str, BeforeValidator(lambda test: getattr(test, "id", test))]

    _placeholders: ClassVar[dict[str, Any]] = {"metric": "?", "test": "?"}

    def __init__(self, test: object = None, metric: str | None = None, **fields: Any) -> None:
        super().__init__(**given(test=test, metric=metric) | fields)

    @property
    def other_test(self) -> str:
        return self.test

    def following(self, rename: Callable[[str], str]) -> Self:
        return self.model_copy(update={"test": rename(self.test)})


def _compare(check: _Comparison, whole: Series, reference: Series, name: str) -> CheckResult:
    is_old = check.golden_file and whole.step_key and _holds_row_numbers(reference)
    if is_old and (reference.steps[-1] < len(whole.steps) or not np.isin(reference.steps, whole.steps).all()):
        whole = replace(whole, steps=np.arange(len(whole.steps), dtype=np.int64))
    ours, theirs = (
        each.numbered().from_step(check.from_step).without_first(check.skip_first)
        for each in (whole, reference)
    )
    if not len(ours.values) or not len(theirs.values):
        who, first = name if len(ours.values) else whole.label, check.from_step
        where = f"after skip_first={check.skip_first}" + (f" from step {first} on" if first else "")
        return result_for(check.metric, False, f"{who} has no value {where}")
    if (index := theirs.first_not_finite()) is not None:
        return result_for(
            check.metric,
            False,
            f"{whole.label} cannot be compared: in {name} it is not finite at step {theirs.steps[index]}",
        )
    if check.other_test and check.reduce:
        return _compare_reduced(check, check.reduce, ours, theirs, name)
    ours, theirs = ours.by_step(), theirs.by_step()
    if len(missing := np.setdiff1d(theirs.steps, ours.steps)):
        count = f"{len(missing)} of {len(theirs.steps)} steps are missing"
        return result_for(
            check.metric, False, f"{whole.label} has no value at step {missing[0]}, and {name} has ({count})"
        )
    # Only at the reference's steps, since a golden file holds a sample of a long curve.
    ours = replace(ours, steps=theirs.steps, values=ours.values[np.searchsorted(ours.steps, theirs.steps)])
    if check.reduce:
        return _compare_reduced(check, check.reduce, ours, theirs, name)
    off = np.abs(ours.values - theirs.values) > _allowed(check, theirs.values)
    may_be_off = min(int(check.share_off * len(off) + 1e-9), len(off) - 1)
    at = int(off.argmax()) if off.sum() > may_be_off else int(np.flatnonzero(~off)[-1])
    value, wanted = float(ours.values[at]), float(theirs.values[at])
    result = _within(check, whole.label, value, wanted, f" at step {theirs.steps[at]}", name)
    count = f"{off.sum()} of {len(off)} steps are off" if off.any() else f"all {len(off)} steps agree"
    count += f", and {may_be_off} may be" if check.share_off and off.any() else ""
    return result.model_copy(update={"message": f"{result.message} ({count})"})


def _compare_reduced(check: _Comparison, how: Reduce, ours: Series, theirs: Series, name: str) -> CheckResult:
    return _within(check, f"the {how} of {ours.label}", ours.reduced(how), theirs.reduced(how), "", name)


def _holds_row_numbers(golden: Series) -> bool:
    """Return whether a golden curve was recorded with its rows numbered from 0, whole or sampled."""
    gaps = np.diff(golden.steps)
    is_sampled = len(golden.steps) >= MAX_GOLDEN_POINTS and np.ptp(gaps[1 - MAX_GOLDEN_POINTS :]) <= 1
    return golden.step_key is None and golden.steps[0] == 0 and bool(is_sampled or (gaps == 1).all())


def _allowed(check: _Comparison, reference: float | NDArray[np.float64]) -> Any:
    return check.atol + check.rtol * np.abs(reference)


def _within(
    check: _Comparison, subject: str, value: float, reference: float, when: str, name: str
) -> CheckResult:
    allowed = _allowed(check, reference)
    passed = bool(abs(value - reference) <= allowed)
    # With a tight tolerance, six digits would show two equal numbers.
    show = repr if not passed and shown(value) == shown(reference) else shown
    limit = f"{', which is' if passed else '; it must be'} within {allowed:.3g} of {show(reference)}, as in {name}"
    message = f"{subject} is {show(value)}{when}{limit}"
    return result_for(check.metric, passed, message, value if np.isfinite(value) else None)
