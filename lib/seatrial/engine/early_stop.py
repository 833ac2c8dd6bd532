"""Follow a running test's checked metrics, to find a value with which it can no longer pass."""

import asyncio
import re
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from prefect import get_run_logger

from seatrial import storage
from seatrial.engine.masking import Masker
from seatrial.engine.run import one_line
from seatrial.metrics.follow import Follower
from seatrial.spec.outcome import Divergence
from seatrial.spec.sources import FileSource, LogPattern, Source
from seatrial.spec.workload import Workload

LOCAL_SECONDS, REMOTE_SECONDS = 2, 10  # between looks at files
# A look that finds nothing new is followed by this many times its CPU time in rest, up to a minute.
REST, MAX_SECONDS = 100, 60
HURRY_SECONDS = 5  # Cloud Storage takes one write a second to an object
_SUSPECT = re.compile(rb"nan(?![a-z])|inf(?:inity)?(?![a-z])")
# Not the loop's own threads, so that slow storage holds up no log and no delete.
_THREADS = ThreadPoolExecutor(8, "early-stop")


class EarlyStop:
    """Works in the background between `start` and `close`. No method blocks or raises."""

    def __init__(self, workload: Workload, masker: Masker) -> None:
        self._workload, self._masker = workload, masker
        self._sources = workload.sources if workload.test.checks else []
        self._reads_logs = any(isinstance(source, LogPattern) for source in self._sources)
        self._tasks: list[asyncio.Task[None]] = []
        self._logs: dict[str, str] = {}
        self._flushes = 0
        self._suspect = False
        self._next_hurry = 0.0
        self.found: Divergence | None = None

    def start(self) -> None:
        self._tasks = self._tasks or [asyncio.create_task(self._watch(each)) for each in self._sources]

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def heard(self, output: bytes) -> None:
        self._suspect = self._suspect or (self._reads_logs and bool(_SUSPECT.search(output.lower())))

    def wants_logs(self) -> bool:
        """Patterns are matched in the stored logs, as in judging, so a suspect line is stored early."""
        if not self._suspect or time.monotonic() < self._next_hurry:
            return False
        self._next_hurry = time.monotonic() + HURRY_SECONDS
        return True

    def stored(self, logs: Mapping[str, str]) -> None:
        self._logs = {name: url for name, url in logs.items() if name.startswith("host-")}
        self._flushes += 1
        self._suspect = False

    async def _watch(self, source: Source) -> None:
        workload, loop = self._workload, asyncio.get_running_loop()
        metrics = {check.metric for check in workload.test.checks}
        follower = Follower(source, metrics, output=workload.output, since=workload.created_at)
        path = source.path if isinstance(source, FileSource) else None
        remote = path and any(map(storage.is_url, (path, workload.output)))
        pause, seen, rest = REMOTE_SECONDS if remote else LOCAL_SECONDS, 0, 0.0
        try:
            while not self.found:
                await asyncio.sleep(max(pause, rest))
                if path or seen < self._flushes:
                    flushes = self._flushes
                    try:
                        rest = await loop.run_in_executor(_THREADS, self._look, follower, self._logs)
                        seen = flushes
                    except OSError:
                        rest = min(2 * max(pause, rest), MAX_SECONDS)
        except Exception as error:
            why = one_line(self._masker.text(str(error)))
            get_run_logger().warning("No early stop from one source of metrics: %s", why)
        finally:
            follower.closed = True

    def _look(self, follower: Follower, logs: Mapping[str, str]) -> float:
        """Gives the seconds to rest."""
        began = time.thread_time()
        if not follower.advance(logs):
            return min(REST * (time.thread_time() - began), MAX_SECONDS)
        for check in self._workload.test.checks:
            for series in follower.series(check.metric, getattr(check, "skip_first", 0)):
                index = series.first_not_finite()
                if index is not None and check.where.items() <= series.dimensions.items():
                    self.found = Divergence(
                        series=self._masker.text(series.label),
                        value=str(series.values[index]).replace("nan", "NaN"),
                        step=int(series.steps[index]),
                    )
                    return 0
        return 0
