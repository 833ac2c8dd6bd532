"""A source and a check."""

from pathlib import Path
from typing import Literal

from seatrial import Check, Source


class Properties(Source):
    """A file with lines such as `loss = 3 2 1`."""

    kind: Literal["properties"] = "properties"
    path: str

    def read(self, evidence):
        lines = (line.split("=") for line in Path(evidence.output, self.path).read_text().splitlines())
        return {name.strip(): list(enumerate(map(float, values.split()))) for name, values in lines}


class Falls(Check):
    """A metric ends lower than it began."""

    kind: Literal["fall"] = "fall"
    by: float

    uses_history = True

    @property
    def limits(self):
        return {"at least": self.by}

    def judge(self, evidence):
        fall = min(series.values[0] - series.values[-1] for series in evidence.series(self))
        return self.result(fall >= self.by, f"it fell by {fall:g} after {len(evidence.past)} nights", fall)
