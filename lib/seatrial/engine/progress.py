"""Report progress and warnings to the terminal and to Prefect's log."""

import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextvars import ContextVar

from prefect import get_run_logger

from seatrial import clock
from seatrial.records.live import LiveTests, State
from seatrial.spec.errors import explain
from seatrial.spec.masking import Masker
from seatrial.spec.result import Progress
from seatrial.spec.text import one_line

on_progress: ContextVar[Callable[[Progress], None]] = ContextVar("seatrial_progress", default=lambda _: None)
live_tests: ContextVar[LiveTests | None] = ContextVar("seatrial_live_tests", default=None)

# Prefect Cloud limits the log lines that it takes from a whole account.
FIRST_LINE_SECONDS = 30
LINE_SECONDS = 300


class ProgressReporter:
    """Sends all progress of one test to the terminal and to `status`, and a line now and then to Prefect."""

    def __init__(self, test_id: str) -> None:
        self._id, self._live = test_id, live_tests.get()
        self._logger = get_run_logger()
        self._unlogged: str | None = None
        self._has_logged = False
        self._next_line = clock.monotonic() + FIRST_LINE_SECONDS

    def waiting(self, reason: str, state: State = "queued") -> None:
        if self._live:
            self._live.set(self._id, state, one_line(reason))
        on_progress.get()(Progress(self._id, "waiting", one_line(reason)))
        self._unlogged = f"Waiting: {one_line(reason)}"

    def queued(self, reason: str) -> None:
        self.waiting(reason)
        if not self._has_logged:  # it may be long before anything else happens
            self._next_line = 0
        self.tick()

    def running(self, output: bytes = b"") -> None:
        if self._live and not output:
            self._live.set(self._id, "running")
        if line := one_line("".join(output[-2000:].decode(errors="replace").rstrip().splitlines()[-1:])):
            self._unlogged = f"Running: {line}"
        if line or not output:
            on_progress.get()(Progress(self._id, "running", line))

    def tick(self) -> None:
        if self._unlogged and clock.monotonic() >= self._next_line:
            self._logger.info("%s", self._unlogged)
            self._has_logged = True
            self._unlogged, self._next_line = None, clock.monotonic() + LINE_SECONDS


class Warnings:
    """Collects trouble that changes no verdict, by test id, or by the suite's name for the whole run."""

    def __init__(
        self, masker: Masker, logger: logging.Logger | logging.LoggerAdapter[logging.Logger]
    ) -> None:
        self._masker, self._logger = masker, logger
        self.pending: dict[str, list[str]] = defaultdict(list)

    async def warn_on_error(self, subject: str, doing: str, work: Awaitable[object]) -> bool:
        """Await the work, and turn its error into a warning. Say whether it was done."""
        try:
            await work
        except Exception as error:
            warning = self._masker.text(f"could not {doing}: {explain(error)}")
            self.pending[subject].append(warning)
            self._logger.warning("%s: %s", subject, warning)
            return False
        return True
