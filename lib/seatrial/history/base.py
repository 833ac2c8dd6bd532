"""What every store of results does. These calls block: make them in a thread."""

import datetime as dt
from collections.abc import Collection
from typing import Protocol

from pydantic import ValidationError

from seatrial.spec.errors import BadInput
from seatrial.spec.result import Result


class History(Protocol):
    def record(self, result: Result, *, retried: bool = False, again: bool = False) -> None:
        """Keep one attempt's result. It is read back once, however often this is called.

        `retried`: another attempt follows by itself, so this one is no news for a dashboard.
        `again`: some or all of it may be stored already.
        """

    def read(
        self, *, since: dt.date, suite: str | None = None, ids: Collection[str] | None = None
    ) -> list[Result]:
        """The last attempt of each test in each run from that date on, oldest first.

        Results whose suite is not known have `suite=""`, and come whichever suite is asked for.
        """


def parse(text: str, where: object) -> Result:
    try:
        return Result.model_validate_json(text)
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"])) or "JSON"
        raise BadInput(
            f"{where} holds a result whose {field} this version cannot read; upgrade Seatrial"
        ) from error


def oldest_first(result: Result) -> tuple[dt.date, dt.datetime, str, str, str]:
    return result.date, result.ended_at, result.suite, result.id, result.run_id


def is_judged(result: Result) -> bool:
    """Of two results of one attempt, a real verdict beats a skip or a cancel."""
    return result.verdict not in ("skipped", "cancelled")
