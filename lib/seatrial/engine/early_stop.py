"""Follow a running test's checked metrics, to stop it early at a NaN or an infinity."""

import asyncio
import re
import time
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial

from prefect import get_run_logger

from seatrial import clock, storage
from seatrial.metrics.sources import Scan
from seatrial.spec.events import host_of
from seatrial.spec.masking import Masker
from seatrial.spec.outcome import Divergence
from seatrial.spec.series import Evidence, shown
from seatrial.spec.sources import Source
from seatrial.spec.text import one_line
from seatrial.spec.workload import Workload
from seatrial.storage.parts import GrowingFile

LOCAL_SECONDS, REMOTE_SECONDS = 2, 10  # between reads of files
# After a read that finds nothing new, the pause is this many times its CPU time, up to a minute.
REST, MAX_SECONDS = 100, 60
EARLY_FLUSH_SECONDS = 5  # each flush makes an object for every host
_SUSPECT = re.compile(rb"nan(?![a-z])|inf(?:inity)?(?![a-z])")
# Not the loop's own threads, so that slow storage holds up no log and no delete.
_THREADS = ThreadPoolExecutor(8, "early-stop")


class EarlyStop:
    """Reads the checked metrics in the background between `start` and `close`. No method blocks."""

    def __init__(self, workload: Workload, masker: Masker, stored: Mapping[str, str]) -> None:
        self._workload, self._masker = workload, masker
        self._sources = workload.sources if workload.test.metric_checks else []
        self._reads_logs = any(source.path is None for source in self._sources)
        self._tasks: list[asyncio.Task[None]] = []
        self._stored, self._flushes = stored, 1
        # Each host's present log. If a host has several stored, its next output shows which one that is.
        hosts = {log: f"host-{host_of(log)}" for log in stored if log.startswith("host-")}
        count = Counter(hosts.values())
        self._logs = {host: log for log, host in hosts.items() if count[host] == 1}
        self._suspect = False
        self._next_flush = 0.0
        self.found: Divergence | None = None

    def start(self) -> None:
        self._tasks = self._tasks or [asyncio.create_task(self._watch(each)) for each in self._sources]

    def close(self) -> None:
        while self._tasks:
            self._tasks.pop().cancel()

    def reset(self) -> None:
        """Forget the logs so far: the workload starts over, and those of a lost start are not judged."""
        self.close()
        self._logs, self.found = {}, None

    def on_output(self, log: str, output: bytes) -> None:
        """Note a host's new output."""
        if self._reads_logs:
            self._logs[f"host-{host_of(log)}"] = log
            self._suspect = self._suspect or bool(_SUSPECT.search(output.lower()))

    def needs_flush(self) -> bool:
        """Say whether the logs should be stored now, since they may hold a NaN and patterns read stored logs."""
        if not self._suspect or clock.monotonic() < self._next_flush:
            return False
        self._next_flush = clock.monotonic() + EARLY_FLUSH_SECONDS
        return True

    def on_flush(self, logs: Mapping[str, str]) -> None:
        self._stored = logs
        self._flushes += 1
        self._suspect = False

    async def _watch(self, source: Source) -> None:
        workload, loop = self._workload, asyncio.get_running_loop()
        metrics = {check.metric for check in workload.test.metric_checks}
        evidence = Evidence(workload.output, since=workload.created_at, open_log=GrowingFile)
        if not (scan := source.follow(evidence, metrics)):
            return
        path = source.path
        remote = path and any(map(storage.is_url, (path, workload.output)))
        pause, seen, rest = REMOTE_SECONDS if remote else LOCAL_SECONDS, 0, 0.0
        try:
            while not self.found:
                await asyncio.sleep(max(pause, rest))
                if path or seen < self._flushes:
                    flushes = self._flushes
                    logs = {
                        host: self._stored[log] for host, log in self._logs.items() if log in self._stored
                    }
                    # The context says whose credentials to read with.
                    read = partial(copy_context().run, self._read, source, scan, logs)
                    try:
                        found, rest = await loop.run_in_executor(_THREADS, read)
                        self.found, seen = self.found or found, flushes
                    except OSError:
                        rest = min(2 * max(pause, rest), MAX_SECONDS)
        except Exception as error:
            why = one_line(self._masker.text(str(error)))
            get_run_logger().warning("No early stop from one source of metrics: %s", why)
        finally:
            scan.closed = True

    def _read(self, source: Source, scan: Scan, logs: Mapping[str, str]) -> tuple[Divergence | None, float]:
        """Read what is new. Return a value that is not finite, if any, and the seconds to rest."""
        began = time.thread_time()
        if not scan.advance(logs):
            return None, min(REST * (time.thread_time() - began), MAX_SECONDS)
        for check in self._workload.test.metric_checks:
            for series in check.among(scan.series(check.metric, check.warm_up(source))):
                if (index := series.first_not_finite()) is not None:
                    label, step = self._masker.text(series.label), int(series.steps[index])
                    return Divergence(series=label, value=shown(series.values[index]), step=step), 0
        return None, 0
