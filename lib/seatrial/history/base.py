"""The interface of a store of results. These calls block: make them in a thread."""

import datetime as dt
import tempfile
from abc import ABC, abstractmethod
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Self

from pydantic import ValidationError

from seatrial.history.nights import last_attempts
from seatrial.spec.result import Result
from seatrial.storage.store import Damaged


class History(ABC):
    """A store of results. Several sites may share one, and each reads only its own."""

    _sites: Collection[str] | None = None

    def of_site(self, *names: str) -> Self:
        """Limit reads to a site's names, and to the rows that have no site, as xlml's are."""
        self._sites = {"", *names}
        return self

    @cached_property
    def damaged(self) -> set[str]:
        """A line for each row that a read has left out, since it holds no result."""
        return set()

    @cached_property
    def other_sites(self) -> dict[str, set[str]]:
        """The other sites whose results a read has left out, by test id."""
        return defaultdict(set)

    def only_elsewhere(self, ids: Collection[str] | None = None) -> str | None:
        """Say which other sites have results for these tests, after a read that found none of this site's."""
        names = {name for id, each in self.other_sites.items() if ids is None or id in ids for name in each}
        if not names:
            return None
        return (
            f"the history has results only of {' and '.join(f'site {name!r}' for name in sorted(names))}; "
            "choose that with --site or, if this site was renamed, add the name to its former_names"
        )

    def left_out(self, found_any: bool) -> list[str]:
        """Return a line for each damaged row and, if a read found nothing, for the other sites' results."""
        return list(filter(None, [*sorted(self.damaged), None if found_any else self.only_elsewhere()]))

    @abstractmethod
    def record(self, result: Result, *, retried: bool = False, again: bool = False) -> None:
        """Store one attempt's result. It is read back once, however often this is called.

        `retried`: another attempt follows by itself, so dashboards must not count this one.
        `again`: some or all of it may be stored already.
        """

    @abstractmethod
    def rows(
        self, since: dt.date, suite: str | None, ids: Collection[str] | None
    ) -> Iterator[Result | Damaged]:
        """Yield every attempt from that date on, in any order and perhaps twice, without holding them all.

        Results whose suite is not known have `suite=""`, and come whichever suite is asked for.
        """

    @abstractmethod
    def ids(self, *, since: dt.date) -> set[str]:
        """Return the id of every test with a result from that date on, and perhaps of older ones."""

    def create_tables(self, *, dry_run: bool = False) -> list[str]:
        """Create the tables that a remote store lacks, and return their names."""
        return []

    @abstractmethod
    def check_writable(self) -> None:
        """Raise if a result could not be stored now. This stores none."""

    def scan(
        self, *, since: dt.date, suite: str | None = None, ids: Collection[str] | None = None
    ) -> Iterator[Result]:
        """Yield those of `rows` that are this site's."""
        for row in self.rows(since, suite, ids):
            if isinstance(row, Damaged):
                self.damaged.add(str(row))
            elif self._sites is None or row.site in self._sites:
                yield row
            else:
                self.other_sites[row.id].add(row.site)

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


def parse(text: str | bytes, row: str) -> Result | Damaged:
    try:
        return Result.model_validate_json(text)
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"])) or "JSON"
        return Damaged(f"{row} is left out, since its {field} is damaged or from a later version of Seatrial")
