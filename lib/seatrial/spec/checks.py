"""The bases of the checks that a test applies. Seatrial's own are in `judge/`."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BeforeValidator, Field

from seatrial.spec.base import Spec, given
from seatrial.spec.errors import suggest
from seatrial.spec.functions import as_function
from seatrial.spec.registry import Registry
from seatrial.spec.result import CheckResult, Measurement
from seatrial.spec.sources import Source
from seatrial.spec.text import one_line

if TYPE_CHECKING:
    from seatrial.spec.series import Evidence, Reading, Series

Named = TypeVar("Named", "Series", Measurement)


class BaseCheck(Spec):
    """A check of anything that an attempt left."""

    kind: str

    is_bounded: ClassVar[bool] = False  # whether it is sure to end; if not, it gets the test's time limit

    def judge(self, evidence: "Evidence") -> CheckResult:
        raise NotImplementedError

    def earned(self, evidence: "Evidence") -> CheckResult:
        """Return what `judge` says, under the rules that hold for every check of its sort."""
        if not isinstance(
            result := self.judge(evidence if self.is_bounded else evidence.copy()), CheckResult
        ):
            raise TypeError(f"judge returned {result!r}; return self.result(passed, message, value)")
        return result

    def following(self, rename: Callable[[str], str]) -> Self:
        """Return the check with a new id for each test that it names."""
        return self


class Check(BaseCheck):
    """A check of one metric. A subclass has a `kind`, under which an entry point names it, and `judge`.

    If it has the fields `where`, `skip_first` and `min_step`, they mean what they do in `Threshold`.
    """

    metric: str = Field(min_length=1)

    uses_history: ClassVar[bool] = False  # whether its evidence holds the test's earlier nights
    _placeholders: ClassVar[dict[str, Any]] = {"metric": "?"}

    def __init__(self, metric: str | None = None, **fields: Any) -> None:
        super().__init__(**given(metric=metric) | fields)

    @property
    def limits(self) -> dict[str, float]:
        """The fixed limits that its charts show, by "at least" and "at most"."""
        return {}

    @property
    def other_test(self) -> str | None:
        """The id of the test whose curves it compares with."""
        return None

    @property
    def golden_file(self) -> str | None:
        return None

    def earned(self, evidence: "Evidence") -> CheckResult:
        """A check fails if it has nothing to judge, or if a value after the warm-up is not finite."""
        named = [s for reading in evidence.readings for s in reading.series if s.metric == self.metric]
        if not named:
            return result_for(self.metric, False, _missing(self.metric, evidence.readings))
        if not self.among(named):
            return result_for(self.metric, False, none_picked(self, [series.label for series in named]))
        if not (result := super().earned(evidence)).passed and not math.isfinite(result.value or 0):
            return result
        for reading in evidence.readings:
            for series in (
                each.without_first(self.warm_up(reading.source)) for each in self.among(reading.series)
            ):
                if (index := series.first_not_finite()) is not None:
                    message = f"{series.describe(index)}; it must be finite"
                    return result_for(self.metric, False, message, float(series.values[index]))
        if not result.passed:
            return result
        return self._stopped(self.among(named)) or self._with_files_left_out(result, evidence.readings)

    def _stopped(self, picked: "list[Series]") -> CheckResult | None:
        """Return a failure if a series stops before its rows do, unless `min_step` says how far it must go."""
        for series in picked if getattr(self, "min_step", None) is None else ():
            if series.origin and (end := series.origin.overdue_at()) is not None:
                found = f"{series.label} stops at step {series.steps[-1]}, and its rows go on to step {end}"
                fix = "if that is meant, give a Threshold min_step=, or log it in rows of its own"
                return result_for(self.metric, False, f"{found}; {fix}")
        return None

    def _with_files_left_out(self, result: CheckResult, readings: "Sequence[Reading]") -> CheckResult:
        """Fail a pass if a file was meant to have the metric and lacks it. Name any other that has none."""
        left_out = []
        for reading in () if "file" in getattr(self, "where", {}) else readings:
            for name, was_meant in reading.files_without(self.metric).items():
                if was_meant and reading.source.required:
                    fix = "if it need not, narrow the source's path, or give required=False"
                    return result_for(
                        self.metric, False, f"{name} has no {self.metric}, as other files do; {fix}"
                    )
                left_out.append(name)
        more = f" and {len(left_out) - 1} more" if left_out[1:] else ""
        note = one_line(f"(not in {left_out[0]}{more})") if left_out else ""
        return result.model_copy(update={"message": f"{result.message} {note}".strip()})

    def picks(self, metric: str, dimensions: dict[str, str]) -> bool:
        return metric == self.metric and getattr(self, "where", {}).items() <= dimensions.items()

    def among(self, found: Iterable[Named]) -> list[Named]:
        return [each for each in found if self.picks(each.metric, each.dimensions)]

    def warm_up(self, *sources: Source) -> int:
        """Return how many first values of these sources' series it leaves out."""
        return getattr(self, "skip_first", 0)

    def result(self, passed: bool, message: str, value: float | None = None, **fields: Any) -> CheckResult:
        """Return a result. The report charts its value by night, as "the KIND of METRIC"."""
        fields = {"reduce": self.kind, "limits": self.limits} | fields
        return result_for(self.metric, passed, message, value, **fields)


def result_for(
    metric: str, passed: bool, message: str, value: float | None = None, **fields: Any
) -> CheckResult:
    """Return a check's result, with any odd character in a metric's name shown as its escape."""
    line = "".join(char if char.isprintable() else repr(char)[1:-1] for char in message)
    return CheckResult(metric=metric, passed=passed, message=line, value=value, **fields)


def _missing(metric: str, readings: "Sequence[Reading]") -> str:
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


AnyCheck = Annotated[BaseCheck, Registry("check"), BeforeValidator(as_function)]
