"""Results in one table of a SQL database. SQLite and PostgreSQL differ only in how they connect and create it."""

import datetime as dt
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator
from itertools import groupby
from typing import Any, ClassVar, TypeVar

from sqlalchemy import (
    Column,
    ColumnElement,
    Connection,
    Double,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    select,
)

from seatrial.history.base import History, parse
from seatrial.history.nights import last_attempts, was_tried
from seatrial.spec.result import Result
from seatrial.storage.store import Damaged

T = TypeVar("T")
BUSY_SECONDS = 60
MAX_PARAMETERS = 10_000  # both databases take about 32,000 in a statement


def results_table(name: str, rowid: Column[int], key_type: Any = Text) -> Table:
    """Return the table. This is a stored format."""
    return Table(
        name,
        MetaData(),
        *(Column(key, key_type, primary_key=True) for key in ("run_id", "suite", "id")),
        Column("attempts", Integer, primary_key=True),
        Column("judged", Integer, nullable=False),
        Column("date", Text, nullable=False),
        Column("ended_at", Double, nullable=False),
        Column("result", Text, nullable=False),
        rowid,
        Index(f"{name}_by_date", "date"),
    )


class SqlStore(History):
    """Each transaction has a connection of its own, so any thread or process may make any call."""

    table: ClassVar[Table]
    json: ClassVar[ColumnElement[Any]]  # how a row's result is read
    page: ClassVar[int]  # results read in one transaction
    place: str  # for messages

    @abstractmethod
    def _in_transaction(self, work: Callable[[Connection], T], write: bool) -> T | None:
        """Do some work. A writer waits for all others, and creates the table. A reader gets None without it."""

    def record(self, result: Result, *, retried: bool = False, again: bool = False) -> None:
        table = self.table
        key = {column.name: getattr(result, column.name) for column in table.primary_key}
        row = {"judged": int(was_tried(result)), "date": result.date.isoformat()}
        row |= {"ended_at": result.ended_at.timestamp(), "result": result.model_dump_json()}

        def write(connection: Connection) -> None:
            same = [table.c[name] == value for name, value in key.items()]
            if (text := connection.scalar(select(self.json).where(*same))) is None:
                connection.execute(table.insert(), key | row)
            elif _replaces(result, parse(text, "")):
                connection.execute(table.update().where(*same), row)

        self._in_transaction(write, write=True)

    def rows(
        self, since: dt.date, suite: str | None, ids: Collection[str] | None
    ) -> Iterator[Result | Damaged]:
        column = self.table.c
        find = select(column.id, column.rowid).where(*[column.suite == suite] * (suite is not None))
        if ids is None:
            found = self._read(find.where(column.date >= since.isoformat()))
        else:
            # An index holds the ids, so other tests' rows are never read. The + "" keeps the date's index out.
            find, found = find.where(column.date + "" >= since.isoformat()), []
            for some in _batches(sorted(set(ids)), MAX_PARAMETERS):
                rowids = select(column.rowid).where(column.id.in_(some)).correlate(None)
                found += self._read(find.where(column.rowid.in_(rowids)))
        fetch = select(column.id, column.rowid, column.suite, column.date, self.json)
        for page in _batches([rowid for _, rowid in found], self.page):
            for id, _, of_suite, date, text in self._read(fetch.where(column.rowid.in_(page))):
                yield parse(text, f"the result of {of_suite}/{id} of {date} in {self.place}")

    def ids(self, *, since: dt.date) -> set[str]:
        return {id for (id,) in self._read(select(self.table.c.id).distinct())}

    def read_by_test(self, *, since: dt.date) -> Iterator[list[Result]]:
        for _, results in groupby(self.scan(since=since), lambda result: result.id):  # `_read` sorts by id
            yield last_attempts(results)

    def _read(self, query: Any) -> list[tuple[Any, ...]]:
        found = self._in_transaction(
            lambda connection: list(map(tuple, connection.execute(query))), write=False
        )
        return sorted(found or ())


def _replaces(result: Result, stored: Result | Damaged) -> bool:
    """Say which of two results of one attempt stands. A row that cannot be read may be a failure."""
    return last_attempts([stored, result])[0] is result if isinstance(stored, Result) else not result.passed


def _batches(items: list[T], size: int) -> Iterator[list[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))
