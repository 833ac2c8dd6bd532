"""What every store of results does. These calls block: make them in a thread."""

import datetime as dt
from collections.abc import Collection
from typing import Protocol

from seatrial.spec.result import Result


class History(Protocol):
    def record(self, result: Result) -> None:
        """Keep one attempt's result, once, however often this is called."""

    def read(
        self, *, since: dt.date, suite: str | None = None, ids: Collection[str] | None = None
    ) -> list[Result]:
        """The last attempt of each test in each run from that date on, oldest first."""
