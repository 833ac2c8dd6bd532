"""How long a test may be silent, and how long it has been."""

import re
from datetime import datetime, timedelta

from pydantic import BaseModel

PASSES_TO_LEARN, LEARNT_FACTOR, MIN_LEARNT = 10, 5, timedelta(minutes=15)
# The start-up of a program, until its first line, gets this many times the test's `stall_timeout`.
START_UP_FACTOR, MIN_START_UP = 5, timedelta(seconds=30)
_RUN_BEGINS = b"\x1eseatrial run \n"  # the prelude's report, after `setup`
_REPORT = re.compile(rb"\x1eseatrial [^\n]*\n")


class StallLimit(BaseModel, frozen=True):
    limit: timedelta
    learnt_from: timedelta | None = None  # the longest silence of earlier passes, start-up included

    @property
    def start_up(self) -> timedelta:
        return self.limit if self.learnt_from is not None else max(START_UP_FACTOR * self.limit, MIN_START_UP)


def stall_limit(given: timedelta | None, learnt: StallLimit | None) -> StallLimit | None:
    return StallLimit(limit=given) if given else learnt


class Silence(BaseModel):
    """The gaps in the output of all hosts together. This is a stored format."""

    last_output: datetime | None = None
    last_own_output: datetime | None = None  # of the script that now runs, and not of the prelude
    longest: timedelta = timedelta(0)

    def add(self, started: datetime, at: datetime, output: bytes = b"") -> None:
        self.longest = max(self.longest, self.length(started, at))
        self.last_output = max(self.last_output or at, at)
        _, begins, output = output.rpartition(_RUN_BEGINS)
        if _REPORT.sub(b"", output).strip():
            self.last_own_output = self.last_output
        elif begins:
            self.last_own_output = None

    def length(self, started: datetime, now: datetime) -> timedelta:
        return now - max(self.last_output or started, started)

    def is_start_up(self, started: datetime) -> bool:
        return not self.last_own_output or self.last_own_output < started

    def exceeds(self, stall: StallLimit | None, started: datetime, now: datetime) -> bool:
        if not stall:
            return False
        return self.length(started, now) > (stall.start_up if self.is_start_up(started) else stall.limit)
