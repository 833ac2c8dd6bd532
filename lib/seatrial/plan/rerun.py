"""Decide from earlier runs what `failed` runs again, and which outputs `reuse` takes."""

import asyncio
import datetime as dt
import glob
import re
import tarfile
from collections.abc import Awaitable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from graphlib import TopologicalSorter
from pathlib import PurePosixPath

from seatrial import clock, storage
from seatrial.backends import registry
from seatrial.history import nights
from seatrial.history.nights import RunStart
from seatrial.plan.definition import Definition
from seatrial.records import live, starts
from seatrial.records.history_writer import read_with_unrecorded
from seatrial.records.run_record import Entry, RunRecord, output_files
from seatrial.site.model import Site
from seatrial.spec.errors import BadInput, InfraError, suggest
from seatrial.spec.names import file_name, image_digest
from seatrial.spec.result import Result, Reused
from seatrial.spec.test import Test
from seatrial.spec.workload import Workdir, dated
from seatrial.storage.store import Damaged

SPANS = (3, 31, 366)  # in days; most suites run every night
_NAMES_ITS_FOLDER = re.compile(r"SEATRIAL_WORKDIR|PWD|[*?]|(?<![\w.])\.(?![\w.])")
_COMMAND = re.compile(r"(?:^|[;&|(`\n])\s*([^\s;&|()]+)")
# These read no file that their arguments do not name.
_COPYING = {
    "aws", "cat", "cp", "curl", "date", "echo", "exit", "gcloud", "gsutil", "hf", "huggingface-cli", "mkdir", "mv",
    "printf", "sleep", "tar", "test", "touch", "true", "wget",
}  # fmt: skip


@dataclass(frozen=True)
class Failures:
    """The tests that are still red."""

    red: Mapping[str, dt.date]  # each with its night
    latest: dt.date  # the night of the latest run
    blocked: Mapping[str, str] = field(default_factory=dict)  # why some of them cannot be run
    # Other tests, each with the live run that has it.
    unfinished: Mapping[str, str] = field(default_factory=dict)
    damaged: Sequence[str] = ()  # what could not be read

    def date_of(self, ids: Collection[str]) -> dt.date:
        return max((date for id, date in self.red.items() if id in ids), default=self.latest)

    def left_red(self, picked: Collection[str], all_ids: Collection[str]) -> dict[str, str]:
        """Say why some of the picked tests are not green, and cannot be run."""
        reasons = dict(self.blocked)
        for id in self.red.keys() - set(all_ids):
            fix = f"if it was renamed, run it with only (-k), or the whole suite: {suggest(id, all_ids)}"
            reasons[id] = f"it is red since {self.red[id]}, but the suite no longer has it; {fix}"
        # Running nothing shows nothing, and that run may have just died.
        if self.red.keys().isdisjoint(picked):
            reasons |= self.unfinished
        return {id: reasons[id] for id in sorted(picked) if id in reasons}


def latest_failures(site: Site, suite: Definition, series: str, until: dt.date) -> Failures:
    """Return what is red on the latest night up to a date, and in the trials of a series. This blocks."""
    alive = {id: run for id, run in live.runs(site).list().items() if run.is_alive}
    history, damaged = site.open_history(suite.dataset), list[str]()
    runs = starts.recent(site, suite.name, starts.NIGHT, set(alive), until, damaged)
    trials = (
        [] if series == starts.NIGHT else starts.recent(site, suite.name, series, set(alive), until, damaged)
    )
    with suppress(Damaged):
        start = starts.of_suites(site).get(file_name(suite.name))
        # A run that could not start has no other record, nor has one of format 1.
        if start and start.tests and start.date <= until and (start.failure or not start.run_id):
            runs.append(RunStart(run_id="", date=start.date, at=start.at, tests=start.tests, is_whole=True))

    def read(since: dt.date) -> list[Result]:
        return [each for each in read_with_unrecorded(site, history, since, suite.name) if each.date <= until]

    ended = [run for run in runs if run.run_id not in alive]
    night: list[Result] = []
    if ended:
        since = min(run.date for run in ended) - starts.LOOK_BACK * (not any(run.is_whole for run in ended))
        night = [each for each in read(since) if not each.trial]
    else:  # the history alone knows the latest night
        for days in SPANS:
            night = night or [r for r in read(min(until, clock.today()) - dt.timedelta(days)) if not r.trial]
        last = max((each.date for each in night), default=None)
        night = [each for each in night if each.date == last]
    if series == starts.TRIAL:  # with no parameter changed, a later night has overtaken it
        trials = [run for run in trials if all(run.date >= each.date for each in ended if each.is_whole)]
    trial_ids = {run.run_id for run in trials}
    tried = (
        [each for each in read(trials[0].date) if each.run_id in trial_ids and not each.extra_of]
        if trials
        else []
    )
    on_night = nights.latest(night, ended)
    in_trial = nights.latest(tried, [run for run in trials if run.run_id not in alive])
    if not (on_night or in_trial):
        why = history.only_elsewhere() or "select tests with only (-k)"
        raise BadInput(f"{suite.name}: it has no run on site {site.name!r} but for other trials; {why}")
    red = nights.still_red(
        on_night, in_trial, series == starts.TRIAL, series not in (starts.TRIAL, starts.PATCH)
    )
    judged = {(each.run_id, each.id) for each in night + tried}
    taken = {
        id: f"run {run.run_id[:8]} has it now; see `{site.command('status')}`"
        for run in runs + trials
        if run.run_id in alive
        for id in run.tests
        if (run.run_id, id) not in judged or id in alive[run.run_id].tests
    }
    blocked = {id: f"it is red since {red[id]}, and {why}" for id, why in taken.items() if id in red}
    unfinished = {id: f"it has no verdict yet, and {why}" for id, why in taken.items() if id not in red}
    latest = max(each.date for each in (on_night or in_trial).values())
    return Failures(red, latest, blocked, unfinished, [*damaged, *sorted(history.damaged)])


class Reuse:
    """Finds the needed tests that an earlier pass can stand in for."""

    def __init__(
        self,
        site: Site,
        tests: Sequence[Test],
        date: dt.date,
        trial: bool,
        workdir: Workdir | None,
        suite: Definition,
    ) -> None:
        self._site, self._date, self._trial, self._suite = site, date, trial, suite
        self._tests = {test.id: test for test in tests}
        self._workdir = workdir
        self._images: dict[str, str | None] = {}
        self._records: dict[str, RunRecord] = {}
        self._differences: dict[tuple[str, str], Awaitable[str | None]] = {}  # by test id and run id
        self.refused: dict[str, str] = {}  # why each needed test runs after all

    async def choose(
        self, wanted: Collection[str], settled: Mapping[str, Reused] | None
    ) -> tuple[set[str], dict[str, Reused]]:
        """Return the ids of the tests to run, and the passes to reuse. `settled` is a resumed run's choice."""
        others = self._tests.keys() - set(wanted)
        passes = await asyncio.to_thread(self._latest_passes, others) if settled is None else {}
        changing = {id: id for id in wanted}  # for each test, one that it builds on and that runs
        for id in TopologicalSorter({id: test.needs for id, test in self._tests.items()}).static_order():
            if upstream := [changing[need] for need in self._tests[id].needs if need in changing]:
                changing.setdefault(id, min(upstream))
        to_run, reused, pending = set(wanted), {}, [id for each in wanted for id in self._tests[each].needs]
        while pending:
            if (id := pending.pop()) in to_run or id in reused:
                continue
            if id in changing:
                found: Reused | str = f"it needs {changing[id]}, which runs"
            elif settled is None:
                found = await self._find(self._tests[id], passes.get((id, False)), passes.get((id, True)))
            elif id in settled:
                found = await self._difference(id, settled[id].run_id, False) or settled[id]
            else:
                found = "it was not reused when this run began"
            if isinstance(found, Reused):
                reused[id] = found
            else:
                self.refused[id] = found
                to_run.add(id)
                pending += self._tests[id].needs
        return to_run, reused

    def _latest_passes(self, ids: set[str]) -> dict[tuple[str, bool], Result]:
        """Return each test's latest pass outside a trial, and its latest in one. This blocks."""
        history, passes = self._site.open_history(self._suite.dataset), dict[tuple[str, bool], Result]()
        for days in SPANS:
            if not (lacking := {id for id in ids if (id, False) not in passes}):
                break
            since = clock.today() - dt.timedelta(days)
            for result in read_with_unrecorded(self._site, history, since, self._suite.name, lacking):
                key = result.id, result.trial
                if result.passed and result.ended_at >= passes.get(key, result).ended_at:
                    passes[key] = result
        return passes

    async def _find(self, test: Test, night: Result | None, trial: Result | None) -> Reused | str:
        """Return a test's latest pass if it can be reused, or else the reason. A trial's never hides a night's."""
        is_later = self._trial and trial and not (night and night.ended_at > trial.ended_at)
        why = "it has no earlier pass" + ("" if self._trial else " outside a trial")
        for result in filter(None, [trial if is_later else None, night]):
            why = await self._difference(test.id, result.run_id, True) or ""
            entry = None if why else await self._entry(result.run_id, test.id)
            if entry and not (why := await asyncio.to_thread(_changed_output, entry)):
                return Reused(
                    run_id=result.run_id, date=result.date, output=entry.workload.output, trial=result.trial
                )
        return why

    def _difference(self, id: str, run_id: str, with_image: bool) -> Awaitable[str | None]:
        """Say how a test, or one that it needs, differs from what passed in a run. Each is compared once."""
        if (id, run_id) not in self._differences:
            self._differences[id, run_id] = asyncio.create_task(
                self._compare(self._tests[id], run_id, with_image)
            )
        return self._differences[id, run_id]

    async def _compare(self, test: Test, run_id: str, with_image: bool) -> str | None:
        try:
            entry = await self._entry(run_id, test.id)
        except Damaged as error:
            return str(error).partition("; ")[0]
        if not (entry and entry.result and entry.result.passed):
            return f"the record of the latest pass of {test.id} is gone"
        if not test.has_definition_of(entry.test):
            return f"the definition of {test.id} has changed"
        if entry.result.workdir not in (None, self._workdir and self._workdir.digest):
            return f"{test.id} last passed with another workdir"
        if self._workdir and not entry.result.workdir and may_read_workdir(test, self._workdir_names):
            return f"{test.id} last passed with no workdir, and this one may change its output"
        if with_image and image_digest(entry.workload.image) != image_digest(await self._image(test)):
            return f"the image of {test.id} has changed"
        for id in test.needs:
            origin = entry.result.reused[id].run_id if id in entry.result.reused else run_id
            if why := await self._difference(id, origin, with_image):
                return why
        return None

    @cached_property
    def _workdir_names(self) -> set[str]:
        assert self._workdir
        with tarfile.open(self._workdir.archive) as archive:
            return {name for each in archive.getnames() for name in PurePosixPath(each).parts[:1]}

    async def _entry(self, run_id: str, test_id: str) -> Entry | None:
        return await self._records.setdefault(run_id, RunRecord(self._site.output_root, run_id)).entry(
            test_id
        )

    async def _image(self, test: Test) -> str | None:
        image = dated(test.image, self._date)
        if image is None or not self._site.targets[test.target].pulls_images:
            return image
        if image not in self._images:
            self._images[image] = await registry.pin(image, self._site.google())
        return self._images[image]


def may_read_workdir(test: Test, names: Collection[str]) -> bool:
    """Say whether a test could use a tree with these top-level names, which is true unless it plainly cannot."""
    scripts = f"{test.setup or ''}\n{test.run}"
    text = " ".join([scripts, *test.env.values()])
    only_copies = not test.steps and set(_COMMAND.findall(scripts)) <= _COPYING
    return not only_copies or bool(_NAMES_ITS_FOLDER.search(text)) or any(name in text for name in names)


def _changed_output(entry: Entry) -> str:
    output = entry.workload.output
    try:
        if not entry.output_files:
            return "the files of its output were not recorded"
        if entry.is_pruned or output_files(output) != entry.output_files:
            return f"its output in {output} has changed, or is gone"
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
