"""Results in PostgreSQL. Its URL is a secret, so no message quotes it."""

import asyncio
import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

import asyncpg
from fsspec.asyn import get_loop
from sqlalchemy import (
    BigInteger,
    Column,
    Connection,
    Identity,
    Index,
    NullPool,
    Text,
    TypeDecorator,
    false,
    func,
    select,
)
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from seatrial.history.sql import BUSY_SECONDS, SqlStore, T, results_table
from seatrial.spec.errors import BadInput, InfraError

CONNECT_SECONDS = 15
WRITERS_LOCK = int.from_bytes(b"SEAT")
# A password with a bare / ? # or @ would be read as a host or a database, which errors quote.
_URL = re.compile(r"postgres(?:ql)?(?:\+\w+)?(://(?:[^\s/?#@]*@)?[^\s#@]*)", re.IGNORECASE)
# The SQLSTATEs that may pass: a lost connection, a rollback, a lack of resources, a shutdown and an ended session.
_TRANSIENT = ("08", "40", "53", "57", "25P03")


class _WithoutNul(TypeDecorator[str]):
    """Text as PostgreSQL can hold it. A result's JSON has NUL as an escape, and so keeps it."""

    impl, cache_ok = Text, True

    def process_bind_param(self, value: str | None, dialect: Any) -> str | None:
        return value and value.replace("\0", "\N{SYMBOL FOR NULL}")


_TABLE = results_table("seatrial_results", Column("rowid", BigInteger, Identity(), unique=True), _WithoutNul)
Index("seatrial_results_by_id", _TABLE.c.id)


class PostgresStore(SqlStore):
    table, json, page = _TABLE, _TABLE.c.result, 2000

    def __init__(self, secret: str, load: Callable[[str], str]) -> None:
        self._secret, self._load = secret, load
        self.place = f"PostgreSQL (secret {secret})"

    def check_writable(self) -> None:
        def write_nothing(connection: Connection) -> None:
            connection.execute(_TABLE.insert().from_select(["id"], select(_TABLE.c.id).where(false())))
            connection.execute(_TABLE.update().where(false()).values(judged=0))

        self._in_transaction(write_nothing, write=True)

    def _in_transaction(self, work: Callable[[Connection], T], write: bool) -> T | None:
        engine = self._engine

        def on_table(connection: Connection) -> T | None:
            if write:  # one that hangs loses the lock
                connection.exec_driver_sql(
                    f"SET LOCAL idle_in_transaction_session_timeout = {BUSY_SECONDS * 500}"
                )
                connection.execute(select(func.pg_advisory_xact_lock(WRITERS_LOCK)))
                _TABLE.create(connection, checkfirst=True)
            elif not engine.dialect.has_table(connection, _TABLE.name):
                return None
            return work(connection)

        async def transaction() -> T | None:
            async with engine.begin() as connection:
                return await connection.run_sync(on_table)

        # On a loop with a thread of its own, since the caller's may be running.
        pending = asyncio.run_coroutine_threadsafe(transaction(), get_loop())
        try:
            return pending.result(
                BUSY_SECONDS
            )  # not in that loop, where a rollback would wait for a silent server
        except (OSError, DBAPIError, asyncpg.PostgresError, asyncpg.InterfaceError) as error:
            cause = error.orig if isinstance(error, DBAPIError) else error
            may_pass = (getattr(cause, "sqlstate", None) or "08").startswith(_TRANSIENT)
            why = str(cause).partition("\n")[0] or "no answer"
            fix = "check that the server is up" if may_pass else "correct the URL, or that user's privileges"
            message = f"cannot use the history in {self.place}: {why}; {fix}"
            raise InfraError(message, "network" if may_pass else "config", retry=may_pass) from None
        finally:
            pending.cancel()

    @cached_property
    def _engine(self) -> AsyncEngine:
        url = _URL.fullmatch(self._load(self._secret).strip())

        async def connect() -> Any:
            try:
                if url:  # asyncpg's own parser knows libpq's parameters, such as sslmode, and SQLAlchemy's does not
                    return await asyncpg.connect(f"postgresql{url[1]}", timeout=CONNECT_SECONDS)
            except (ValueError, IndexError) as error:  # which may quote a part of it
                if isinstance(error, OSError):  # as a certificate that is refused is
                    raise
            raise BadInput(
                f"secret {self._secret} is not a URL that PostgreSQL's client can use; write "
                "postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with all signs in the password percent-encoded"
            )

        # Whatever the server's default is, a writer must see what the last one wrote.
        return create_async_engine(
            "postgresql+asyncpg://",
            async_creator=connect,
            poolclass=NullPool,
            isolation_level="READ COMMITTED",
        )
