"""The search for the first bad day between a good one and a bad one."""

import datetime as dt
from dataclasses import dataclass, field
from typing import Literal

Mark = Literal["good", "bad", "skipped"]


@dataclass
class Search:
    """The ends are claims, so they are tried first."""

    good: dt.date
    bad: dt.date
    marks: dict[dt.date, Mark] = field(default_factory=dict)

    @property
    def wrong_end(self) -> dt.date | None:
        """An end that was tried, and is not what it was said to be."""
        claims = {self.bad: "bad", self.good: "good"}
        return next((day for day, claim in claims.items() if self.marks.get(day, claim) != claim), None)

    @property
    def last_good(self) -> dt.date:
        return max((day for day, mark in self.marks.items() if mark == "good"), default=self.good)

    @property
    def suspects(self) -> list[dt.date]:
        """The days that may be the first bad one. The last of them is known to be bad."""
        bad = min((day for day, mark in self.marks.items() if mark == "bad"), default=self.bad)
        good = self.last_good
        return [good + dt.timedelta(days) for days in range(1, (bad - good).days + 1)]

    def next_day(self) -> dt.date | None:
        if self.wrong_end:
            return None
        for end in (self.bad, self.good):
            if end not in self.marks:
                return end
        suspects = self.suspects
        untried = [(index, day) for index, day in enumerate(suspects, 1) if day not in self.marks]
        return min(untried, key=lambda each: abs(2 * each[0] - len(suspects)))[1] if untried else None
