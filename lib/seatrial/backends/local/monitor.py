"""Turn a local workload's journal and logs into events. No file stays open between polls."""

import asyncio
import os
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from seatrial.backends.local.folder import Folder, size_of
from seatrial.retry import Backoff, Pauses
from seatrial.spec.events import Event, HostExit, Interrupted, Output, Started, Tick, Waiting
from seatrial.storage.disk import DiskFull, is_disk_full

CHUNK_BYTES = 1 << 18
TICK_SECONDS = 0.5
# Polls grow rarer as a workload ages, so that a short one ends promptly and a long one costs little.
POLL = Backoff(first=0.003, longest=1, factor=1.1)
# Ticks are held back while a host is being ended, but not for ever: its supervisor may be stuck.
TICK_HOLD_SECONDS = 90


class Monitor:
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
