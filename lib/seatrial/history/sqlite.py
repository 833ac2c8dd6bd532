"""Results in one SQLite file. Each call opens its own connection, so any thread or process may make it."""

import datetime as dt
import json
import sqlite3
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

from seatrial.history.base import History, parse
from seatrial.history.nights import last_attempts, was_tried
from seatrial.spec.errors import BadInput, InfraError
from seatrial.spec.result import Result
from seatrial.storage.disk import disk_full, is_disk_full
from seatrial.storage.store import Damaged

FORMAT = 1
APPLICATION_ID = int.from_bytes(b"SEAT")
BUSY_SECONDS = 60
PAGE = 200  # results read in one transaction, which holds up writers

_CREATE = (
    """CREATE TABLE results (
        run_id TEXT NOT NULL, suite TEXT NOT NULL, id TEXT NOT NULL, attempts INTEGER NOT NULL,
        judged INTEGER NOT NULL, date TEXT NOT NULL, ended_at REAL NOT NULL, result TEXT NOT NULL,
        PRIMARY KEY (run_id, suite, id, attempts))""",
    "CREATE INDEX results_by_date ON results (date)",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)
_REVISION = "CASE WHEN json_valid({0}) THEN coalesce(json_extract({0}, '$.revision'), 0) ELSE 0 END"
# Two results of one attempt are ranked as in `last_attempts`, whichever is written first.
_RECORD = f"""
    INSERT INTO results VALUES (?, ?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (run_id, suite, id, attempts) DO UPDATE
    SET judged = excluded.judged, date = excluded.date, ended_at = excluded.ended_at, result = excluded.result
    WHERE (excluded.judged, {_REVISION.format("excluded.result")}, excluded.ended_at)
    >= (judged, {_REVISION.format("result")}, ended_at)"""
_FIND = "SELECT rowid FROM results WHERE date >= :since AND (:suite IS NULL OR suite = :suite) ORDER BY id"
# The primary key's index holds the ids, so other tests' rows are never read. The + keeps the date's index out.
_FIND_IDS = """
    SELECT rowid FROM results WHERE +date >= :since AND (:suite IS NULL OR suite = :suite)
    AND rowid IN (SELECT rowid FROM results WHERE id IN (SELECT value FROM json_each(:ids)))"""
_FETCH = """
    SELECT CAST(result AS BLOB), suite, results.id, date
    FROM json_each(?) AS wanted JOIN results ON results.rowid = value ORDER BY wanted.key"""


class SqliteStore(History):
    def __init__(self, path: Path) -> None:
        self._path = path.absolute()

    def record(self, result: Result, *, retried: bool = False, again: bool = False) -> None:
        identity = (result.run_id, result.suite, result.id, result.attempts)
        when = (result.date.isoformat(), result.ended_at.timestamp())
        with self._transaction(write=True) as database:
            self._create_if_blank(database)
            database.execute(_RECORD, (*identity, was_tried(result), *when, result.model_dump_json()))

    def check_writable(self) -> None:
        with self._transaction(write=True) as database:
            self._create_if_blank(database)
            database.execute(f"PRAGMA user_version = {FORMAT}")  # a write that changes nothing

    def _create_if_blank(self, database: sqlite3.Connection) -> None:
        if self._is_blank(database):
            for statement in _CREATE:
                database.execute(statement)

    def rows(
        self, since: dt.date, suite: str | None, ids: Collection[str] | None
    ) -> Iterator[Result | Damaged]:
        wanted = {"since": since.isoformat(), "suite": suite, "ids": json.dumps(list(ids or ()))}
        found = self._column(_FIND if ids is None else _FIND_IDS, wanted)
        for start in range(0, len(found), PAGE):
            with self._transaction(write=False) as database:
                rows = database.execute(_FETCH, [json.dumps(found[start : start + PAGE])]).fetchall()
            for text, of_suite, id, date in rows:
                yield parse(text, f"the result of {of_suite}/{id} of {date} in {self._path}")

    def ids(self, *, since: dt.date) -> set[str]:
        return set(self._column("SELECT DISTINCT id FROM results", {}))

    def read_by_test(self, *, since: dt.date) -> Iterator[list[Result]]:
        for _, results in groupby(self.scan(since=since), lambda result: result.id):  # _FIND sorts by id
            yield last_attempts(results)

    def _column(self, query: str, parameters: dict[str, Any]) -> list[Any]:
        if not self._path.exists():
            return []
        with self._transaction(write=False) as database:
            return [] if self._is_blank(database) else [row[0] for row in database.execute(query, parameters)]

    @contextmanager
    def _transaction(self, write: bool) -> Iterator[sqlite3.Connection]:
        address = f"{self._path.as_uri()}?mode={'rwc' if write else 'rw'}"
        try:
            if write:
                self._path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(address, BUSY_SECONDS, isolation_level=None, uri=True)) as database:
                database.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                yield database
                database.execute("COMMIT")
        except (OSError, sqlite3.OperationalError) as error:
            why = disk_full(self._path) if is_disk_full(self._path) else error
            raise InfraError(f"cannot use the history in {self._path}: {why}", "config") from error
        except sqlite3.DatabaseError as error:
            raise self._not_a_history(str(error)) from error

    def _is_blank(self, database: sqlite3.Connection) -> bool:
        """Return whether the file is blank. Raise if it is neither that nor a history that can be read."""
        (application,) = database.execute("PRAGMA application_id").fetchone()
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if application != APPLICATION_ID:
            if application or version or database.execute("SELECT 1 FROM sqlite_master").fetchone():
                raise self._not_a_history("it is another program's database")
            return True
        if version > FORMAT:
            raise BadInput(
                f"{self._path} has history format {version}, and this version reads up to {FORMAT}; "
                "upgrade Seatrial"
            )
        return False

    def _not_a_history(self, why: str) -> BadInput:
        return BadInput(
            f"{self._path} is not a Seatrial history ({why}); move it, or give SqliteHistory another path"
        )
