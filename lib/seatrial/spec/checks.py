"""The bases of the checks that a test applies. Seatrial's own are in `judge/`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field

from seatrial.spec.base import Spec, positional
from seatrial.spec.functions import as_function
from seatrial.spec.registry import Registry
from seatrial.spec.result import CheckResult
from seatrial.spec.sources import Source

if TYPE_CHECKING:
    from seatrial.spec.series import Evidence, Series


class BaseCheck(Spec):
    """A check of anything that an attempt left."""

    kind: str

    def judge(self, evidence: "Evidence") -> CheckResult:
        raise NotImplementedError

    def following(self, rename: Callable[[str], str]) -> Self:
        """Return the check with a new id for each test that it names."""
        return self


class Check(BaseCheck):
    """A check of one metric. A subclass has a `kind`, under which an entry point names it, and `judge`.

    If it has the fields `where` and `skip_first`, they mean what they do in `Threshold`.
    """

    metric: str = Field(min_length=1)

    uses_history: ClassVar[bool] = False  # whether its evidence holds the test's earlier nights
    __init__ = positional("metric")
    _placeholders: ClassVar[dict[str, Any]] = {"metric": "?"}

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

    def picks(self, metric: str, dimensions: dict[str, str]) -> bool:
        return metric == self.metric and getattr(self, "where", {}).items() <= dimensions.items()

    def among(self, curves: "list[Series]") -> "list[Series]":
        return [series for series in curves if self.picks(series.metric, series.dimensions)]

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


AnyCheck = Annotated[BaseCheck, Registry("check"), BeforeValidator(as_function)]
