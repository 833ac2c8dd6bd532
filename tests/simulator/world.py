"""Two sites, one suite, and what people and machines do to them."""

import asyncio
import datetime as dt
import json
import logging
import random
import sys
import traceback
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from contextvars import copy_context
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import prefect
from prefect.states import AwaitingRetry, Cancelled, Cancelling, Crashed

import seatrial
from seatrial import LogPattern, Test, Threshold, clock, storage, tasks
from seatrial.cli.run import exit_status, results_of
from seatrial.engine import lifecycle
from seatrial.flows import janitor
from seatrial.flows import suite as suites
from seatrial.flows.suite import recording_failure
from seatrial.history.sqlite import SqliteStore
from seatrial.orchestration import cancellation, compat, restarts, signals
from seatrial.plan import provenance
from seatrial.plan.build import prepare
from seatrial.plan.definition import RunOptions, parse_keep
from seatrial.records import live
from seatrial.records.hardware import Leases
from seatrial.site.model import Site
from seatrial.spec.errors import BadInput, InfraError
from tests.simulator import model
from tests.simulator.ledger import Run
from tests.simulator.processes import Killed, Loop, Process, call, current
from tests.simulator.standins import Files, Prefect, Provider, enclosing, unreachable

CAPACITY = 2
FATES = [1] * 8 + [2, 2, 2, 5, 5, "crash", "crash", "ecc", "preempted", "hang"]  # a number is a loss
this = SimpleNamespace(world=None)


async def own_steps(test):
    async with tasks.provisioned(test) as workload:
        outcome = await tasks.run_workload(workload)
    return await tasks.validate_metrics(workload, outcome, raise_on_failure=False)


@cache
def build_test(id, work, limit, needs):
    checked = {"metrics": [LogPattern(r"loss (?P<loss>\d+)")], "checks": [Threshold("loss", at_most=limit)]}
    limits = {"timeout": dt.timedelta(seconds=50), "steps": own_steps if id.startswith("c") else None}
    return Test(name=id, run="train", env={"WORK": work}, needs=needs, **checked, **limits)


@seatrial.suite(team="testing")
def nightly(size: int = 1):
    return [build_test(id, *fields) for id, fields in current.get().run.tests.items()]


class World:
    def __init__(self, seed, folder):
        self.seed, self.loop, self.model = seed, Loop(), model.Model(CAPACITY)
        self.now, self.jobs, self.processes = self.loop.now, {}, []
        self.files, self.prefect, self._drawn = Files(self.now, self._written), Prefect(self.now), Counter()
        (history := Path(folder, "history.db")).unlink(missing_ok=True)
        for lease in Path(folder).glob("seatrial/leases/*"):
            lease.unlink()
        shared = {"output": "/output", "history": seatrial.SqliteHistory(path=str(history)), "retries": 1}
        shared |= {"targets": {"local": seatrial.Local(capacity=CAPACITY)}, "janitor_grace": model.GRACE / 2}
        shared |= {"output_retention": model.RETENTION}
        self.sites = {name: Site(name=name, production=name == "prod", **shared) for name in ("prod", "dev")}
        draw, self.tests = random.Random(seed), {}
        for id in "abc"[: draw.randint(2, 3)]:
            self.tests[id] = ("0", 3, tuple(other for other in self.tests if draw.random() < 0.4))

    def fate_of(self, id):
        """A fate depends only on the seed and on how often its test has run, so that a failure can shrink."""
        self._drawn[id] += 1
        draw = random.Random(f"{self.seed} {id} {self._drawn[id]}")
        return draw.choice(FATES), draw.choice([1, 1, 2, 2, 3, 3, 3, 20])

    def play(self, steps):
        """Take the steps, and return the first violations."""

        async def play():
            clock.current.set(clock.Clock(self.now, self.loop.time))
            ending = [("wait", 400), ("janitor", "prod"), ("janitor", "dev")] * 2
            for name, *arguments in steps:
                await getattr(self, name)(*arguments)
                await asyncio.sleep(0.001)
                if self.model.violations:
                    break
            for process in self._alive():
                self._fault(process, "cancel")
            for name, *arguments in ending:
                await getattr(self, name)(*arguments)
            self.model.require(not self._alive(), "leaks", "a process does not end")
            self.model.require(not self.jobs, "leaks", f"{sorted(self.jobs)} are left in the end")
            for process in self.processes:
                process.die()
            await asyncio.sleep(1)

        this.world = self
        self.loop.set_exception_handler(self._unhandled)
        try:
            self.loop.run_until_complete(play())
        finally:
            self.loop.close()
        return self.model.violations

    def _unhandled(self, loop, context):
        error = context.get("exception")
        if error and not isinstance(error, asyncio.CancelledError):
            self.model.require(False, "errors", "".join(traceback.format_exception(error)))

    # The steps.

    async def wait(self, seconds):
        await asyncio.sleep(seconds)

    async def next_day(self):
        if not self._alive():
            await asyncio.sleep(86_400)

    async def start(self, site, deployed, flags, which, fault):
        """Start a run by `prefect deployment run`, or by `seatrial run`."""
        if len(self._alive()) > 1:
            return
        only = _nth(list(self.tests), which) if "only" in flags else None
        parameters = (
            {"site": site} | ({"only": only} if only else {}) | ({"size": 2} if "trial" in flags else {})
        )
        options = {
            "failed": "failed" in flags,
            "reuse": "reuse" in flags,
            "keep": "30s" * ("keep" in flags) or None,
        }
        options["record"] = "record" in flags and "trial" not in flags
        counts = deployed or site == "dev" or options["record"]
        series = "size=2" if "trial" in flags else "night" if counts else "trial"
        tests = {id: (work + "+" * ("trial" in flags), *rest) for id, (work, *rest) in self.tests.items()}
        needed = {need for _, _, needs in tests.values() for need in needs} if options["reuse"] else set()
        selected = None if options["failed"] else {only} if only else tests.keys() - needed
        flow_run, now = self.prefect.create(deployed=deployed), self.now()
        run = Run(str(flow_run.id), site, now.date(), series, deployed, now, tests, selected, only)
        self.model.started(run, now)
        run.is_disturbed = any(each.run.site == site for each in self._alive()) or bool(self.jobs)
        run.flow_run, run.parameters, run.options = flow_run, parameters, options
        self._launch(run, fault)

    async def retry(self, which, fault):
        """Press Retry on a deployed run that has ended, or start one again that has crashed."""
        runs = [
            run
            for run in self.model.runs.values()
            if run.deployed and run.ended and not run.is_final and run.id in self.prefect.runs
        ]
        if not (run := _nth(runs, which)) or len(self._alive()) > 1:
            return
        if not run.flow_run.state.is_crashed():
            mark = "+" * (run.series == "size=2")
            if self.tests.keys() == run.tests.keys():
                run.tests = {id: (work + mark, *rest) for id, (work, *rest) in self.tests.items()}
        self.prefect.set_state(run.flow_run, AwaitingRetry())
        self.model.started(run, self.now())
        self._launch(run, fault)

    async def strike(self, which, fault):
        if process := _nth(self._alive(), which):
            self._fault(process, fault)

    async def cancel_test(self, which):
        runs = [run for site in self.sites.values() for run in live.runs(site).list().values()]
        if chosen := _nth([(run, id) for run in runs for id in run.tests], which):
            self.model.runs[chosen[0].run_id].is_disturbed = True
            live.request_cancel("/output/", *chosen)

    async def edit(self, which, what):
        id = _nth(list(self.tests), which)
        work, limit, needs = self.tests[id]
        if what == "rename":
            renamed = {id: f"{id}x"}
            self.tests = {
                renamed.get(old, old): (*fields, tuple(renamed.get(need, need) for need in needs))
                for old, (*fields, needs) in self.tests.items()
            }
        else:
            self.tests[id] = (
                (str(int(work) + 1), limit, needs) if what == "work" else (work, 4 - limit, needs)
            )

    async def replace_a_file(self, which):
        """Put another file of the same size in an output that no live run may read."""
        urls = [url for url in self.files.files if url.endswith("/ckpt")]
        if not self._alive() and (url := _nth(urls[::-1], which)):
            self.files.write(url, self.files.read(url).upper())
            for run in self.model.runs.values():
                run.is_final = True  # Retry trusts the outputs that its run has been given

    async def janitor(self, site):
        began, before = self.now(), [job.attempt for job in self.jobs.values()]
        idle = not self._alive()
        report = await janitor.sweep(self.sites[site], dry_run=False)
        self.model.require(not report.problems, "leaks", f"the janitor says {report.problems}")
        for attempt in before:
            if not idle and attempt.name in {each.name for each in report.removed}:
                self.model.removed_by_janitor(attempt, self.now())
        self.model.swept(site, began)

    # Processes.

    def _alive(self):
        return [process for process in self.processes if not process.run.ended and not process.is_dead]

    def _launch(self, run, fault):
        process = Process(len(self.processes) + 1, run.deployed)
        process.run, process.stopped_by, run.ended, run.since = run, None, None, self.now()
        if fault:
            process.calls_left, kind = fault
            process.fault = kind if " " in kind else partial(self._fault, process, kind)
        self.processes.append(process)
        (context := copy_context()).run(current.set, process)
        process.main = self.loop.create_task(
            (self._deployed if run.deployed else self._command)(run), context=context
        )
        process.main.add_done_callback(lambda _: self._ended(process), context=copy_context())

    def _fault(self, process, kind):
        run = process.run
        if kind == "kill":
            return process.die()
        if process.stopped_by or not run.flow_run.states:
            return None
        process.stopped_by = kind if run.deployed else "cancel"
        process.stopped_early = run.id not in lifecycle.runs  # what it has not taken over is the janitor's
        if process.stopped_by == "delete":
            del self.prefect.runs[run.id]
            return self.prefect.announce(run.flow_run)
        if process.stopped_by == "cancel" and run.deployed:
            self.prefect.set_state(run.flow_run, Cancelling())
        return process.main.cancel()

    def _ended(self, process):
        run, was_killed, main = process.run, process.is_dead, process.main
        process.die()
        run.ended = self.now()
        lifecycle.runs.pop(run.id, None)  # its memory is gone, and so are its locks
        for leases in process.leases:
            leases.unlock()
        run.is_disturbed |= bool(was_killed or process.stopped_by or process.lost_a_reply)
        is_green = not main.cancelled() and main.result()
        if run.deployed and not (run.flow_run.states and run.flow_run.state.is_final()):
            self.prefect.set_state(run.flow_run, Cancelled() if process.stopped_by == "cancel" else Crashed())
        is_clean = not (was_killed or process.lost_a_reply or process.stopped_by == "evict")
        is_clean &= not process.stopped_early
        self.model.exited(run, is_green, is_clean)

    async def _deployed(self, run):
        state = await self.prefect.run(run.flow_run, partial(nightly.fn, **run.parameters, **run.options))
        return state.is_completed()

    async def _command(self, run):
        """Do what `seatrial run` does, and say whether it exits 0."""
        site, given, ended, state = self.sites[run.site], run.options, {}, None
        options = RunOptions(**given | {"keep": given["keep"] and parse_keep(given["keep"])})
        with suppress(BadInput, InfraError):
            planning = prepare(nightly.definition, site, run.parameters, options)
            plan, _ = await recording_failure(planning, nightly.definition, site, run.parameters, options)
            if not plan.tests:
                return exit_status(plan.left_red) == 0
            await janitor.sweep_dead_runs(site)
            with suppress(asyncio.CancelledError):
                state = await suites.launch(
                    nightly, plan, {}, run.parameters, lambda p: ended.update({p.id: p.result})
                )
            return exit_status(results_of(plan, state, ended)) == 0
        return False

    def _written(self, url, data):
        if "/unrecorded/" in url:  # every reader counts it as a row of the history
            self._add_row(seatrial.Result.model_validate(json.loads(data)["result"]), again=True)

    def _add_row(self, result, again):
        """The model gets the rows of a store that only appends, as BigQuery does."""
        run, key = self.model.runs[result.run_id], (result.attempts, result.revision)
        run.date = result.date
        rows = [(r.run, r.test, r.key, r.verdict) for r in self.model.rows] if again else []
        if (run, result.id, key, result.verdict) not in rows:
            self.model.recorded(run, result.id, key, result.verdict, result.flaky, self.now())
        elif not result.attempts:
            self.model.repeated(run, result.id, self.now())

    def record(self, real, store, result, retried=False, again=False):
        def record():
            real(store, result, retried=retried, again=again)
            self._add_row(result, again)

        call(record, unreachable)


def _nth(items, number):
    return items[number % len(items)] if items else None


def _publish_on_the_loop(self, cancel):
    def repeat():
        with suppress(Killed):
            if not self._stopping.is_set():
                self.publish()
                self._read_cancel_requests(cancel)
                this.world.loop.call_later(2, repeat)

    repeat()


def _stop_publishing(self):
    self._stopping.set()
    with suppress(Killed, InfraError):
        self._store.remove(self._record.run_id)


def _signal(pid, _):
    if this.world.processes[pid - 1].is_dead:
        raise ProcessLookupError


@contextmanager
def installed(folder):
    """Put the stand-ins in the place of all that lies outside the engine."""
    take, release, record, logger = (
        Leases.take,
        Leases.release,
        SqliteStore.record,
        logging.Logger("silent", logging.CRITICAL),
    )

    async def nothing(*_):
        pass

    async def load_site(name):
        return this.world.sites[name]

    def run_suite(suite, return_state, **parameters):
        return this.world.prefect.run(current.get().run.flow_run, partial(suite.fn, **parameters))

    def take_for_the_process(self, targets):
        self.unlock = lambda: release(self, list(self._files))
        current.get().leases.append(self)
        call(lambda: take(self, targets))

    def release_unless_dead(self, still_in_use):
        if not current.get().is_dead:
            release(self, still_in_use)

    everywhere = {
        id(prefect.get_client): lambda: this.world.prefect.client(),
        id(prefect.get_run_logger): lambda: logger,
        id(signals.sigterm_cancels_this_task): nullcontext,
    } | {id(task): task.fn for task in vars(tasks).values() if isinstance(task, prefect.Task)}
    places = [
        (module, name, everywhere[id(value)])
        for module in [each for name, each in sys.modules.items() if name.startswith("seatrial.")]
        for name, value in vars(module).items()
        if id(value) in everywhere
    ]
    places += [
        (storage, name, partial(lambda name, *arguments: getattr(this.world.files, name)(*arguments), name))
        for name in ("read", "write", "append", "remove", "remove_folder", "size", "open_file", "find")
    ]
    places += [
        (Site, "backend", lambda site, _: Provider(this.world, site.name)),
        (
            SqliteStore,
            "record",
            lambda *arguments, **options: this.world.record(record, *arguments, **options),
        ),
        (Leases, "take", take_for_the_process),
        (Leases, "release", release_unless_dead),
        (live.LiveTests, "start", _publish_on_the_loop),
        (live.LiveTests, "stop", _stop_publishing),
        (live, "_machine", lambda: f"pod {p.pid}" if (p := current.get()) and p.deployed else "laptop"),
        (live, "os", SimpleNamespace(getpid=lambda: current.get().pid, kill=_signal)),
        (lifecycle, "load_site", load_site),
        (provenance, "commit_of", lambda _: (None, False)),
        (restarts, "server", lambda: "simulated"),
        (cancellation, "get_events_subscriber", lambda *_, **__: this.world.prefect.subscriber()),
        (compat, "enclosing_flows", lambda: list(enclosing.get())),
        (compat, "unmatched_flow", lambda *arguments: this.world.prefect.subflow(*arguments)),
        (compat, "link_to_subflow", lambda _: None),
        (compat, "ui_url", lambda _: None),
        (compat, "is_rescheduled_on_sigterm", lambda: current.get().deployed),
        (suites, "replace_artifact", nothing),
        (suites, "temporary_settings", nullcontext),
        (suites.Suite, "__call__", run_suite),
    ]
    with ExitStack() as stack:
        stack.enter_context(patch.dict("os.environ", XDG_STATE_HOME=str(folder)))
        for place in places:
            stack.enter_context(patch.object(*place))
        yield
