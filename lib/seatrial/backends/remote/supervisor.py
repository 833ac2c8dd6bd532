"""The code of supervisor.sh, and the status that it gives."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path


@cache
def with_supervisor(script: Path) -> bytes:
    """Return the supervisor's code, and then that of a script which calls it."""
    return Path(__file__).with_name("supervisor.sh").read_bytes() + script.read_bytes()


@dataclass(frozen=True)
class Exit:
    at: datetime
    code: int
    phase: str  # setup, barrier or run
    reason: str | None  # deadline, or what the stop said
    killed: tuple[str, ...]

    @property
    def failed(self) -> bool:
        return bool(self.code or self.reason)


@dataclass(frozen=True)
class LogFile:
    size: int
    written: datetime


@dataclass(frozen=True)
class WorkerStatus:
    """The state of one worker, at `now` by its own clock."""

    now: datetime
    started: datetime | None
    alive: bool  # its supervisor
    ready: datetime | None  # when set-up passed
    released: datetime | None  # when it was told that all workers are ready
    stop: tuple[str, datetime] | None  # stopped, stalled or deleted, and since when
    ended: datetime | None  # since when its script has ended, if more output is being waited for
    exit: Exit | None
    done: bool  # teardown is over too
    aside: bool  # collect has set its files aside
    fetched: bool
    logs: dict[str, LogFile]  # host and teardown

    @property
    def has_files(self) -> bool:
        return self.aside and not self.fetched


def parse_status(line: str) -> WorkerStatus:
    words = [None if word == "-" else word.split(",") for word in line.split()]
    now, alive, started, done, exit, ready, go, stop, aside, fetched, ended, *logs = words
    if not now:
        raise ValueError(line)
    return WorkerStatus(
        now=_time(now[0]),
        started=_time(started[-1]) if started else None,
        alive=bool(alive),
        ready=_time(ready[-1]) if ready else None,
        released=_time(go[-1]) if go else None,
        stop=(stop[0], _time(stop[1])) if stop else None,
        ended=_time(ended[-1]) if ended else None,
        exit=_exit(*exit[:-1]) if exit else None,
        done=bool(done),
        aside=bool(aside),
        fetched=bool(fetched),
        logs={
            name: LogFile(int(log[0]), _time(log[1].replace(".", "")))
            for name, log in zip(("host", "teardown"), logs, strict=True)
            if log
        },
    )


def _exit(at: str, code: str, phase: str, reason: str, killed: str = "") -> Exit:
    names = killed.replace("+", " ").split("/")[1:]
    return Exit(_time(at), int(code), phase, reason.strip("-") or None, tuple(names))


def _time(microseconds: str) -> datetime:
    return datetime.fromtimestamp(0, UTC) + timedelta(microseconds=int(microseconds))
