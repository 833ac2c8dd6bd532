"""The interface of a store of results. These calls block: make them in a thread."""

import datetime as dt
import tempfile
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Protocol

from pydantic import ValidationError

from seatrial.history.nights import last_attempts
from seatrial.spec.errors import BadInput
from seatrial.spec.result import Result


class History(Protocol):
    def record(self, result: Result, *, retried: bool = False, again: bool = False) -> None:
        """Store one attempt's result. It is read back once, however often this is called.

        `retried`: another attempt follows by itself, so dashboards must not count this one.
        `again`: some or all of it may be stored already.
        """

    def scan(
        self, *, since: dt.date, suite: str | None = None, ids: Collection[str] | None = None
    ) -> Iterator[Result]:
        """Yield every attempt from that date on, in any order and perhaps twice, without holding them all.

        Results whose suite is not known have `suite=""`, and come whichever suite is asked for.
        """

    def ids(self, *, since: dt.date) -> set[str]:
        """Return the id of every test with a result from that date on, and perhaps of older ones."""

    def create_tables(self, *, dry_run: bool = False) -> list[str]:
        """Create the tables that a remote store lacks, and return their names."""
        return []

    def check_writable(self) -> None:
        """Raise if a result could not be stored now. This stores none."""

    def read_by_test(self, *, since: dt.date) -> Iterator[list[Result]]:
        """Yield what `read` returns, one test id at a time, so that a long history is never all in memory."""
        offsets: dict[str, array[int]] = defaultdict(lambda: array("q"))
        with tempfile.TemporaryFile() as spool:
            for result in self.scan(since=since):
                offsets[result.id].append(spool.tell())
                spool.write(result.model_dump_json().encode() + b"\n")
            for id in sorted(offsets):
                results = []
                for offset in offsets[id]:
                    spool.seek(offset)
                    results.append(Result.model_validate_json(spool.readline()))
                yield last_attempts(results)

    def read(
        self, *, since: dt.date, suite: str | None = None, ids: Collection[str] | None = None
    ) -> list[Result]:
        return last_attempts(self.scan(since=since, suite=suite, ids=ids))


def parse(text: str, where: object) -> Result:
    try:
        return Result.model_validate_json(text)
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"])) or "JSON"
        raise BadInput(
            f"{where} holds a result whose {field} this version cannot read; upgrade Seatrial"
        ) from error
