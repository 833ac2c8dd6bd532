"""Results in one SQLite file."""

import sqlite3
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from sqlalchemy import Column, Connection, Engine, Integer, LargeBinary, NullPool, cast, create_engine
from sqlalchemy.exc import DatabaseError, OperationalError

from seatrial.history.sql import BUSY_SECONDS, SqlStore, T, results_table
from seatrial.spec.errors import BadInput, InfraError
from seatrial.storage.disk import disk_full, is_disk_full

FORMAT = 1
APPLICATION_ID = int.from_bytes(b"SEAT")


@lru_cache(16)  # an engine keeps the statements that it has compiled
def _engine(address: str) -> Engine:
    def connect() -> sqlite3.Connection:
        return sqlite3.connect(address, BUSY_SECONDS, isolation_level=None, uri=True)

    return create_engine("sqlite://", creator=connect, poolclass=NullPool)


class SqliteStore(SqlStore):
    table = results_table("results", Column("rowid", Integer, system=True))
    json = cast(table.c.result, LargeBinary)  # a damaged one may be no text
    page = 200  # a reader holds up writers

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self.place = str(self._path)

    def check_writable(self) -> None:
        statement = f"PRAGMA user_version = {FORMAT}"  # a write that changes nothing, but reaches the disk
        self._in_transaction(lambda connection: connection.exec_driver_sql(statement), write=True)

    def _in_transaction(self, work: Callable[[Connection], T], write: bool) -> T | None:
        try:
            if write:
                self._path.parent.mkdir(parents=True, exist_ok=True)
            elif not self._path.exists():
                return None
            with _engine(f"{self._path.as_uri()}?mode={'rwc' if write else 'rw'}").begin() as connection:
                connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
                if self._is_blank(connection):
                    if not write:
                        return None
                    self.table.create(connection)
                    connection.exec_driver_sql(f"PRAGMA application_id = {APPLICATION_ID}")
                    connection.exec_driver_sql(f"PRAGMA user_version = {FORMAT}")
                return work(connection)
        except (OSError, OperationalError) as error:
            why = disk_full(self._path) if is_disk_full(self._path) else getattr(error, "orig", error)
            raise InfraError(f"cannot use the history in {self._path}: {why}", "config") from error
        except DatabaseError as error:
            raise self._not_a_history(str(error.orig)) from error

    def _is_blank(self, connection: Connection) -> bool:
        """Return whether the file is blank. Raise if it is neither that nor a history that can be read."""
        application = connection.exec_driver_sql("PRAGMA application_id").scalar_one()
        version = connection.exec_driver_sql("PRAGMA user_version").scalar_one()
        if application != APPLICATION_ID:
            if application or version or connection.exec_driver_sql("SELECT 1 FROM sqlite_master").first():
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
