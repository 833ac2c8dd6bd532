"""One workload's state on disk, and the events that are read from its journal and logs.

Its lock is held for as long as a process supervises the workload. No file stays open between polls.
"""

import asyncio
import fcntl
import os
import shutil
import signal
import sys
import tarfile
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from seatrial.backends.base import Resource
from seatrial.retry import Backoff, Pauses
from seatrial.spec.events import Event, HostExit, Interrupted, Output, Started, Tick, Waiting
from seatrial.storage.disk import DiskFull, is_disk_full

# In the environment of every script, to find what is left after its supervisor was killed.
MARK = "_SEATRIAL_FOLDER"


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.labels = path / "labels.json"
        self.journal = path / "journal"
        self.errors = path / "supervisor.err"
        self._lock = path / "lock"
        self._deleted = path / "deleted"
        self._kept = path / "kept-until"

    def create(self) -> None:
        self.path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.parent.mkdir(mode=0o700, exist_ok=True)
        self.path.mkdir(mode=0o700, exist_ok=True)
        self._make_pipe()

    def workdir(self, host: int) -> Path:
        return self.path / f"workdir-{host}"

    def unpack(self, archive: str, hosts: int) -> None:
        """Give each host its own copy of a tree."""
        with tarfile.open(archive) as tar:
            tar.extraction_filter = lambda member, _: member  # the archive is our own
            for host in range(hosts):
                tar.extractall(self.workdir(host))

    def keep(self, until: datetime) -> None:
        self._kept.write_text(until.isoformat())

    def is_held(self, resource: Resource) -> bool:
        """Say whether the workload takes capacity with no process, since it is kept or awaits its verdict."""
        until = self._kept.read_text() if size_of(self._kept) else None
        return resource.may_be_kept and (not until or datetime.now(UTC) < datetime.fromisoformat(until))

    def has_started(self) -> bool:
        return size_of(self.journal) > 0

    @contextmanager
    def try_lock(self) -> Iterator[int | None]:
        """Yield the lock's descriptor, or None if it is taken. A process that inherits it keeps it."""
        lock = os.open(self._lock, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            # A lock on a file that was deleted meanwhile would exclude nobody.
            yield lock if _flock(lock, fcntl.LOCK_EX) and os.fstat(lock).st_nlink else None
        finally:
            os.close(lock)

    def is_locked(self) -> bool:
        lock = os.open(self._lock, os.O_RDONLY)
        try:
            return not _flock(lock, fcntl.LOCK_SH)
        finally:
            os.close(lock)

    @contextmanager
    def requesting_stop(self) -> Iterator[None]:
        """Tell the supervisor to stop. The pipe stays open for one that is still starting."""
        self._make_pipe()
        pipe = os.open(self._deleted, os.O_RDWR | os.O_NONBLOCK)
        try:
            os.write(pipe, b"x")
            yield
        finally:
            os.close(pipe)

    def records(self) -> list[list[str]]:
        """Return the words of each whole line of the journal."""
        return (
            [line.split() for line in self.journal.read_text("utf-8").split("\n")[:-1]]
            if self.has_started()
            else []
        )

    def interrupt(self, host: int) -> bool:
        """Tell a host's runner to kill it. Return False if no runner is listening."""
        try:
            pipe = os.open(self.path / f"interrupt-{host}", os.O_WRONLY | os.O_NONBLOCK)
        except OSError:
            return False
        with suppress(BrokenPipeError), os.fdopen(pipe, "wb", buffering=0) as file:
            file.write(b"x")
        return True

    def kill_orphans(self) -> None:
        """Kill the processes of hosts whose supervisor died before they ended."""
        running = 0
        for kind, *words in self.records():
            running = int(words[-1]) if kind == "started" else running - (kind in ("exit", "gone"))
        if not running:
            return
        mark = os.fsencode(f"{MARK}={self.path}")
        for _ in range(100):  # again, for those that were forked meanwhile
            if not [process for process in Path("/proc").glob("[0-9]*") if _kill_if(process, mark)]:
                return

    def remove(self) -> None:
        # The labels outlast the logs, so that `owned` still shows a removal that was cut short.
        for file in sorted(self.path.iterdir(), key=lambda file: (file == self._lock, file == self.labels)):
            if file.is_dir():
                _remove_tree(file)
            else:
                file.unlink(missing_ok=True)
        with suppress(OSError):  # another call has just made a new lock here, and takes over
            self.path.rmdir()

    def _make_pipe(self) -> None:
        with suppress(FileExistsError):
            os.mkfifo(self._deleted, 0o600)


def _remove_tree(root: Path) -> None:
    root.chmod(0o700)
    for parent, folders, _ in os.walk(root):  # a script may have made some read-only
        for folder in (Path(parent, name) for name in folders):
            if not folder.is_symlink():
                folder.chmod(0o700)
    shutil.rmtree(root)


def size_of(file: Path) -> int:
    try:
        return file.stat().st_size
    except FileNotFoundError:
        return 0


def _flock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _kill_if(process: Path, mark: bytes) -> bool:
    if sys.platform != "linux":
        return False
    with suppress(OSError):
        # The open folder stands for this very process, whoever has its pid by the time of the signal.
        handle = os.open(process, os.O_RDONLY)
        try:
            if mark in (process / "environ").read_bytes().split(b"\0"):
                signal.pidfd_send_signal(handle, signal.SIGKILL)
                return True
        finally:
            os.close(handle)
    return False


CHUNK_BYTES = 1 << 18
TICK_SECONDS = 0.5
# Polls grow rarer as a workload ages, so that a short one ends promptly and a long one costs little.
POLL = Backoff(first=0.003, longest=1, factor=1.1)
# Ticks are held back while a host is being ended, but not for ever: its supervisor may be stuck.
TICK_HOLD_SECONDS = 90


class EventReader:
    def __init__(self, folder: Folder, cursors: Mapping[str, str], max_restarts: int) -> None:
        self._restarts_left = max_restarts
        self._folder = folder
        self._offsets = {log: int(cursor) for log, cursor in cursors.items()}
        self._journal_offset = 0
        self._epoch = _wall_epoch()  # see the supervisor's `now`; an older one goes by the wall clock
        self._started = 0.0
        self._deadline = float("inf")
        self._running: list[str] = []  # the logs of hosts whose exit is not reported yet
        self._ending: dict[str, float] = {}
        self._killed: defaultdict[str, list[str]] = defaultdict(list)
        self._held: list[HostExit] = []  # failures, until it is known that no restart follows

    async def events(self) -> AsyncGenerator[Event]:
        pauses, ticked = Pauses(POLL), time.monotonic()
        try:
            while True:
                # In this order: what is read later is then complete for what was read before.
                uptime, alive, records = time.monotonic(), self._folder.is_locked(), self._new_records()
                self._epoch = next((float(each[1]) for each in records if each[0] == "epoch"), self._epoch)
                now = self._epoch + uptime
                for event in self._events_from(records, now):
                    yield event
                    await asyncio.sleep(0)
                if self._started and not (self._running or self._ending):
                    return
                if not alive:
                    break
                if time.monotonic() - ticked >= TICK_SECONDS and self._may_tick(now):
                    ticked = time.monotonic()
                    yield Tick(_at(now))
                if records:
                    pauses.reset()
                await pauses.pause()
            await asyncio.to_thread(self._folder.kill_orphans)
            if is_disk_full(self._folder.path):  # then not even its error could be written
                raise DiskFull(self._folder.path)
            last_error = self._folder.errors.read_text(errors="replace").splitlines()[-1:]
            message = ": ".join(["the supervisor of the local processes was killed or failed", *last_error])
        except FileNotFoundError:
            message = "the workload is not on this machine: it was deleted, or started elsewhere"
        yield Interrupted(datetime.now(UTC), "node_lost", message, retry=True)

    def _new_records(self) -> list[list[Any]]:
        if size_of(self._folder.journal) == self._journal_offset:
            return []
        with self._folder.journal.open("rb") as journal:
            journal.seek(self._journal_offset)
            lines = [line for line in journal if line.endswith(b"\n")]
        self._journal_offset += sum(map(len, lines))
        return [line.decode().split() for line in lines]

    def _events_from(self, records: list[list[Any]], now: float) -> Iterator[Event]:
        for record in records:
            match record:
                case ["started", at, deadline, hosts]:
                    self._started, self._deadline = float(at), float(deadline)
                    self._running = [f"host-{host}" for host in range(int(hosts))]
                    self._ending.clear()
                    yield Started(_at(self._started), int(hosts))
                case ["ending", host]:
                    self._ending[f"host-{host}"] = now
                case ["killed", host, *words]:
                    self._killed[host].append(" ".join(words))
                case ["exit", host, at, code, phase, reason]:
                    log, killed = f"host-{host}", tuple(self._killed.pop(host, ()))
                    self._running.remove(log)
                    yield from self.output(log, finished=True)
                    reason = None if reason == "-" else reason
                    exit = HostExit(_at(float(at)), int(host), log, int(code), phase, reason, killed)
                    if self._restarts_left and (exit.code or exit.reason):
                        self._held.append(exit)
                    else:
                        del self._ending[log]
                        yield exit
                case ["restart", at, number]:
                    self._restarts_left, self._held = self._restarts_left - 1, []
                    yield Waiting(_at(float(at)), f"restart {number}: its hosts are starting over")
                case ["end"]:
                    self._ending.clear()
                    yield from self._held
                case ["unwritable", number]:
                    raise OSError(int(number), os.strerror(int(number)), str(self._folder.path))
        for log in self._running:
            yield from self.output(log, finished=False)

    def output(self, log: str, finished: bool) -> Iterator[Output]:
        file = self._folder.path / f"{log}.log"
        try:
            stat = file.stat()
        except FileNotFoundError:
            if finished:
                raise
            return
        if (offset := self._offsets.get(log, 0)) >= stat.st_size:
            return
        # If the wall clock has stepped, the file was written before that or after. The later time is no hang.
        written = max(stat.st_mtime, stat.st_mtime - _wall_epoch() + self._epoch)
        at = _at(max(min(written, self._epoch + time.monotonic()), self._started))
        with file.open("rb") as reader:
            reader.seek(offset)
            while data := reader.read(min(CHUNK_BYTES, stat.st_size - offset)):
                offset = self._offsets[log] = offset + len(data)
                yield Output(at, log, data, str(offset))

    def _may_tick(self, now: float) -> bool:
        ending_since = min([self._deadline, *self._ending.values()])
        return not ending_since <= now < ending_since + TICK_HOLD_SECONDS


def _wall_epoch() -> float:
    return time.time() - time.monotonic()


def _at(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
