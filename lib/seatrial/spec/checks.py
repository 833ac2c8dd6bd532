"""What must be true of a test's metrics."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, FiniteFloat, model_validator

from seatrial.spec.base import Spec
from seatrial.spec.sources import Reduce


class Threshold(Spec):
    """A metric, reduced to one number, lies within fixed limits."""

    kind: Literal["threshold"] = "threshold"
    metric: str = Field(min_length=1)
    at_most: FiniteFloat | None = None
    at_least: FiniteFloat | None = None
    reduce: Reduce = "last"
    skip_first: int = Field(default=0, ge=0)  # warm-up values to leave out
    where: dict[str, str] = Field(default_factory=dict)  # only series with these dimensions

    _placeholders: ClassVar[dict[str, Any]] = {"metric": "?", "at_most": 0}

    def __init__(self, metric: str | None = None, **fields: Any) -> None:
        super().__init__(**fields if metric is None else {"metric": metric, **fields})

    @model_validator(mode="after")
    def _can_hold_and_can_fail(self) -> Self:
        if self.at_most is None and self.at_least is None:
            raise ValueError(f"{self.metric!r} has no limit; give at_most= or at_least=")
        if self.at_most is not None and self.at_least is not None and self.at_least > self.at_most:
            raise ValueError(f"no value is at least {self.at_least} and at most {self.at_most}; swap them")
        return self


Check = Threshold
