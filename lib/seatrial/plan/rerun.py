"""Decide from earlier runs what `failed` runs again, and which outputs `reuse` takes."""

import asyncio
import datetime as dt
import glob
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from seatrial import clock, storage
from seatrial.backends import registry
from seatrial.history.nights import last_attempts
from seatrial.plan.definition import Definition
from seatrial.records import live
from seatrial.records.history_writer import unrecorded
from seatrial.records.run_record import Entry, RunRecord, output_bytes
from seatrial.site.model import Site
from seatrial.spec.errors import BadInput, InfraError
from seatrial.spec.names import image_digest
from seatrial.spec.result import Result, Reused
from seatrial.spec.test import Test
from seatrial.spec.workload import Workdir, dated

SPANS = (3, 31, 366)  # in days; most suites run every night


@dataclass(frozen=True)
class Failures:
    """The tests that did not pass in a suite's latest run."""

    date: dt.date
    ids: Collection[str]
    earlier: Collection[str] = ()  # those that it left out, and that another run of its date did not pass


async def latest_failures(site: Site, suite: Definition) -> Failures:
    results: list[Result] = []
    for days in SPANS:
        results = results or [each for each in await _history(site, suite, days) if not each.trial]
    if not results:
        raise BadInput(
            f"{suite.name}: it has no run on site {site.name!r} but for trials, so nothing has failed; "
            "select tests with only (-k)"
        )
    last = results[-1]
    ended = {each.id: each.passed for each in results if each.run_id == last.run_id}
    header = await RunRecord(site.output_root, last.run_id).stored_header()
    # A run that was stopped has no result for the tests that it did not reach.
    selected = {*ended, *(header.tests if header else ())}
    with suppress(InfraError):
        for run in (await asyncio.to_thread(live.runs(site).list)).values():
            selected -= run.tests.keys() if run.run_id == last.run_id and run.is_alive else set()
    others = {each.id: each.passed for each in results if each.date == last.date and each.id not in selected}
    return Failures(
        last.date, {id for id in selected if not ended.get(id)}, [id for id in others if not others[id]]
    )


async def _history(
    site: Site, suite: Definition, days: int, ids: Collection[str] | None = None
) -> list[Result]:
    since = clock.today() - dt.timedelta(days)
    store = site.open_history(suite.dataset)
    # In this order, since the janitor may be moving them.
    results = [each.result for each in (await asyncio.to_thread(unrecorded(site).list)).values()]
    results += await asyncio.to_thread(store.read, since=since, suite=suite.name, ids=ids)
    # xlml's rows name no suite, and have no record.
    return last_attempts(each for each in results if each.suite == suite.name and each.date >= since)


class Reuse:
    """Finds the needed tests that an earlier pass can stand in for."""

    def __init__(
        self, site: Site, tests: Sequence[Test], date: dt.date, trial: bool, workdir: Workdir | None
    ) -> None:
        self._site, self._date, self._trial = site, date, trial
        self._tests = {test.id: test for test in tests}
        self._workdir = workdir and workdir.digest
        self._images: dict[str, str | None] = {}
        self._records: dict[str, RunRecord] = {}
        self.refused: dict[str, str] = {}  # why each needed test runs after all

    async def choose(
        self, suite: Definition, wanted: Collection[str], settled: Mapping[str, Reused] | None
    ) -> tuple[set[str], dict[str, Reused]]:
        """Return the ids of the tests to run, and the passes to reuse. `settled` is a resumed run's choice."""
        others = self._tests.keys() - set(wanted)
        history = await _history(self._site, suite, SPANS[-1], others) if others and settled is None else []
        passes = sorted(
            (each for each in history if each.passed), key=lambda each: each.ended_at, reverse=True
        )
        to_run, reused, pending = set(wanted), {}, [id for each in wanted for id in self._tests[each].needs]
        while pending:
            if (id := pending.pop()) in to_run or id in reused:
                continue
            if changing := self._ancestors(id) & set(wanted):
                found: Reused | str = f"it needs {min(changing)}, which runs"
            elif settled is None:
                found = await self._find(self._tests[id], [each for each in passes if each.id == id])
            elif id in settled:
                found = await self._difference(self._tests[id], settled[id].run_id, False) or settled[id]
            else:
                found = "it was not reused when this run began"
            if isinstance(found, Reused):
                reused[id] = found
            else:
                self.refused[id] = found
                to_run.add(id)
                pending += self._tests[id].needs
        return to_run, reused

    def _ancestors(self, id: str) -> set[str]:
        found, pending = set(), list(self._tests[id].needs)
        while pending:
            if (need := pending.pop()) not in found:
                found.add(need)
                pending += self._tests[need].needs
        return found

    async def _find(self, test: Test, passes: list[Result]) -> Reused | str:
        """Return a test's latest pass if it can be reused, or else the reason. A trial's never hides a night's."""
        latest = passes[:1] if self._trial and passes and passes[0].trial else []
        why = "it has no earlier pass" + ("" if self._trial else " outside a trial")
        for result in latest + [each for each in passes if not each.trial][:1]:
            entry = await self._entry(result.run_id, test.id)
            why = await self._difference(test, result.run_id, True) or ""
            if entry and not (why := why or await asyncio.to_thread(_missing_output, entry)):
                return Reused(
                    run_id=result.run_id, date=result.date, output=entry.workload.output, trial=result.trial
                )
        return why

    async def _difference(self, test: Test, run_id: str, with_image: bool) -> str | None:
        """Say how a test, or one that it needs, differs from what passed in a run."""
        entry = await self._entry(run_id, test.id)
        if not (entry and entry.result and entry.result.passed):
            return f"the record of the latest pass of {test.id} is gone"
        if not test.has_definition_of(entry.test):
            return f"the definition of {test.id} has changed"
        if entry.result.workdir not in (None, self._workdir):
            return f"{test.id} last passed with another workdir"
        if with_image and image_digest(entry.workload.image) != image_digest(await self._image(test)):
            return f"the image of {test.id} has changed"
        for id in test.needs:
            origin = entry.result.reused[id].run_id if id in entry.result.reused else run_id
            if why := await self._difference(self._tests[id], origin, with_image):
                return why
        return None

    async def _entry(self, run_id: str, test_id: str) -> Entry | None:
        return await self._records.setdefault(run_id, RunRecord(self._site.output_root, run_id)).entry(
            test_id
        )

    async def _image(self, test: Test) -> str | None:
        image = dated(test.image, self._date)
        if image is None or not self._site.targets[test.target].pulls_images:
            return image
        if image not in self._images:
            google = self._site.google()
            try:
                self._images[image] = await registry.pin(image, google)
            finally:
                await google.close()
        return self._images[image]


def _missing_output(entry: Entry) -> str:
    output = entry.workload.output
    try:
        if not storage.size(f"{output}result.json") or output_bytes(output) < entry.output_bytes:
            return f"some or all of its output is gone from {output}"
        # A new run has another id and another shared folder, where nothing would find what this one left.
        test = entry.workload.test
        uses_run_id = re.search(
            r"\{run_id\}|SEATRIAL_RUN_ID", " ".join([*test.templates, test.setup or "", test.run])
        )
        if uses_run_id or storage.find(glob.escape(entry.workload.shared)):
            return "its output may lie in its run's shared folder, or under its run's id"
    except OSError as error:
        raise InfraError(f"cannot read {output}: {error}; check the site's output") from error
    return ""
