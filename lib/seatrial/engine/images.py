"""Pin each image to one digest for a whole run, so that all hosts, attempts and retries run the same bytes."""

import asyncio
from datetime import timedelta

from seatrial import clock
from seatrial.backends import registry
from seatrial.engine.progress import ProgressReporter
from seatrial.judge.verdict import format_duration
from seatrial.records.run_record import RunRecord
from seatrial.retry import Backoff, poll, with_retries
from seatrial.site.model import Site
from seatrial.spec.errors import InfraError, is_retryable
from seatrial.spec.test import Test
from seatrial.spec.workload import dated

LONGEST_PAUSE_SECONDS = 60
OUTAGE_SECONDS = 30


class Images:
    def __init__(self, site: Site, record: RunRecord) -> None:
        self._site, self._record = site, record
        self._lookups: dict[tuple[asyncio.AbstractEventLoop, str], _Lookup] = {}

    async def pinned(self, test: Test) -> str | None:
        """Return the test's image, with its digest if the target pulls it. A nightly image is waited for."""
        date = self._record.header.date
        image = dated(test.image, date)
        if image is None or not self._site.targets[test.target].pulls_images:
            return image
        if image in self._record.header.images:
            return self._record.header.images[image]
        # An image of the past that is missing will not come.
        nightly = image != test.image and date >= clock.today() - timedelta(days=1)
        limit = self._site.image_timeout if nightly else timedelta(0)
        key = asyncio.get_running_loop(), image
        if key not in self._lookups or self._lookups[key].is_over:
            self._lookups[key] = _Lookup(self._site, image, limit)
        return await self._record.pin(image, await self._lookups[key].wait(ProgressReporter(test.id)))


class _Lookup:
    """Asks the registry for one image until it is there, for all the tests that wait for it."""

    def __init__(self, site: Site, image: str, limit: timedelta) -> None:
        self._site, self._image, self._limit = site, image, limit
        self._waiting: list[ProgressReporter] = []
        self._reason: str | None = None
        self._task = asyncio.create_task(self._until_pushed())

    @property
    def is_over(self) -> bool:
        return self._task.done() or bool(self._task.cancelling())

    async def wait(self, progress: ProgressReporter) -> str:
        self._waiting.append(progress)
        if self._reason:
            progress.waiting(self._reason)
        try:
            return await asyncio.shield(self._task)
        finally:
            self._waiting.remove(progress)
            if not self._waiting:
                self._task.cancel()

    async def _until_pushed(self) -> str:
        seconds = self._limit.total_seconds()
        outage = Backoff(1, LONGEST_PAUSE_SECONDS, seconds=max(OUTAGE_SECONDS, seconds))
        try:
            pinned = await poll(
                lambda: with_retries(self._ask, is_retryable, outage),
                Backoff(1, LONGEST_PAUSE_SECONDS, seconds=seconds),
            )
        except InfraError as error:
            raise InfraError(str(error), error.cause) from error  # another attempt would only wait again
        if not pinned:
            after = f" after {format_duration(self._limit)}" if self._limit else ""
            raise InfraError(
                f"the registry has no image {self._image}{after}; check its build and its tag", "image"
            )
        return pinned

    async def _ask(self) -> str | None:
        try:
            pinned = await registry.pin(self._image, self._site.google())
        except InfraError as error:
            self._report(str(error))
            raise
        if not pinned and self._limit:
            self._report(f"image {self._image} is not pushed yet")
        return pinned

    def _report(self, reason: str) -> None:
        self._reason = reason
        for progress in self._waiting:
            progress.waiting(reason)
            progress.tick()
