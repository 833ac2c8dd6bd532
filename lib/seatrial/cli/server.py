"""The embedded server's process. It serves Prefect on an inherited socket until its stdin closes."""

import asyncio
import fcntl
import gc
import os
import socket
import sqlite3
import sys
import threading
import time
import traceback
from contextlib import closing, suppress
from importlib.metadata import version
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from seatrial.retry import Backoff, poll

BUSY_SECONDS = 45  # under the 60 for which Prefect's client waits
SETTINGS = {
    # Registering blocks imports every integration. A block registers its own type when it is saved.
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "false",
    "PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED": "false",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "100",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
    "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": "",  # no web page from elsewhere may read it
    "PREFECT_SERVER_UI_API_URL": "/api",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "WARNING",
}
# Prefect's own service for this does not run in a server that lives as briefly as ours.
PRUNE = """
PRAGMA foreign_keys = ON;
-- A run with no end was killed, or is still going.
DELETE FROM flow_run WHERE coalesce(end_time, datetime(updated, '+60 days')) < datetime('now', '-30 days');
DELETE FROM log WHERE timestamp < datetime('now', '-30 days');
DELETE FROM artifact WHERE updated < datetime('now', '-30 days');
DELETE FROM artifact_collection WHERE updated < datetime('now', '-30 days');
DELETE FROM events WHERE occurred < datetime('now', '-30 days');
DELETE FROM event_resources WHERE occurred < datetime('now', '-30 days');
"""


class RepeatWhileBusy:
    """Repeats a request that got 503, which SQLite gives at once when two writers meet.

    Prefect's client would repeat it too, but after 2, 4, 8… seconds, and only five times.
    """

    def __init__(self, app: ASGIApp, seconds: float = BUSY_SECONDS) -> None:
        self._app = app
        self._seconds = seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request = [await receive()]
        while request[-1].get("more_body"):
            request.append(await receive())
        deadline = time.monotonic() + self._seconds
        await poll(
            lambda: self._answer(scope, list(request), receive, send, last=time.monotonic() >= deadline),
            Backoff(first=0.02, longest=0.5, jitter=True),
        )

    async def _answer(
        self, scope: Scope, request: list[Message], receive: Receive, send: Send, last: bool
    ) -> bool:
        busy = False

        async def replay() -> Message:
            return request.pop(0) if request else await receive()

        async def answer(message: Message) -> None:
            nonlocal busy
            busy = busy or (message.get("status") == 503 and not last)
            if not busy:
                await send(message)

        try:
            await self._app(dict(scope), replay, answer)
        except Exception:
            if not busy:  # Starlette raises the error again after it has answered
                raise
        return not busy


def _migrate(database: Path) -> None:
    """Migrate the database once for each version of Prefect, and prune it, in one process at a time."""
    from seatrial.orchestration.compat import migrate_server_database

    stamp = database.with_name("migrated-by")
    unfinished = database.with_name("first-start")
    with database.with_name("migration.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if unfinished.exists() or not database.exists():
            # A first start may have been stopped halfway. It holds no run yet, so begin again.
            unfinished.touch()
            for part in [stamp, *database.parent.glob(f"{database.name}*")]:
                part.unlink(missing_ok=True)
        _check(database, is_migrated=stamp.exists())
        if not stamp.exists() or stamp.read_text() != version("prefect"):
            asyncio.run(migrate_server_database())
            unfinished.unlink(missing_ok=True)
            stamp.write_text(version("prefect"))
        prune(database)


def prune(database: Path) -> None:
    """Delete what is older than 30 days. If the database is busy or the disk is full, a later start does."""
    with closing(sqlite3.connect(database)) as connection, suppress(sqlite3.OperationalError):
        connection.executescript(PRUNE)
        free, pages = (connection.execute(f"PRAGMA {n}_count").fetchone()[0] for n in ("freelist", "page"))
        if free > pages / 2:
            connection.execute("VACUUM")


def _check(database: Path, is_migrated: bool) -> None:
    """Raise if the file is damaged, which would otherwise show only as failing requests in mid-run."""
    with closing(sqlite3.connect(database, timeout=BUSY_SECONDS)) as connection:
        if (verdict := connection.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(verdict)
        if is_migrated and not connection.execute("PRAGMA table_info(flow_run)").fetchone():
            raise sqlite3.DatabaseError("its tables are gone")


class _Server(uvicorn.Server):
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if self.started:
            print("ready", flush=True)


def serve(listener: socket.socket, ui: bool) -> None:
    folder = Path(os.environ["PREFECT_HOME"])
    database = folder / "prefect.db"
    server: _Server | None = None

    def stop_with_parent() -> None:
        while os.read(0, 1):
            pass
        if server and server.started:
            server.should_exit = True
            time.sleep(20)
        os._exit(0)

    threading.Thread(target=stop_with_parent, daemon=True).start()
    # Settings meant for another server, such as its database, are not for this one.
    for name in [name for name in os.environ if name.startswith(("PREFECT_SERVER_", "PREFECT_API_DATABASE"))]:
        del os.environ[name]
    # The database is named from the working folder, since a path in a URL would need escapes.
    os.environ.update(
        SETTINGS,
        PREFECT_SERVER_ANALYTICS_ENABLED="false",
        PREFECT_SERVER_DATABASE_CONNECTION_URL=f"sqlite+aiosqlite:///{database.name}",
        PREFECT_SERVER_UI_STATIC_DIRECTORY=str(folder / "ui"),
    )
    if password := os.environ.get("PREFECT_API_AUTH_STRING"):
        os.environ["PREFECT_SERVER_API_AUTH_STRING"] = password
    os.chdir(folder)  # away from any .env or prefect.toml
    gc.disable()  # all that is built from here to the first request lives for ever
    from seatrial.orchestration.compat import create_server_app

    try:
        _migrate(database)
    except sqlite3.DatabaseError as error:
        if isinstance(error, sqlite3.OperationalError):  # such as a full disk
            raise
        print(f"damaged: {' '.join(str(error).split())}", flush=True)
        return
    app = RepeatWhileBusy(create_server_app(ui))
    server = _Server(uvicorn.Config(app, log_level="warning", lifespan="on", timeout_graceful_shutdown=2))
    gc.freeze()
    gc.enable()
    server.run([listener])


if __name__ == "__main__":
    try:
        serve(socket.socket(fileno=int(sys.argv[1])), ui=sys.argv[2] == "ui")
    except BaseException:
        try:
            traceback.print_exc()
        finally:
            os._exit(1)  # the thread of a database connection that is left open would keep it alive
