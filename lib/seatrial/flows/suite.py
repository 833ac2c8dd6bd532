"""`@suite` turns a function that yields tests into a Prefect flow that runs them, and records its starts."""

import asyncio
import datetime as dt
import inspect
import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

from cronsim import CronSim
from prefect import Flow, State, get_run_logger
from prefect.client.schemas.objects import FlowRun
from prefect.exceptions import Pause
from prefect.settings import temporary_settings
from prefect.states import Cancelled, Completed, Failed

from seatrial import clock
from seatrial.engine.lifecycle import open_run, site_for, this_flow_run
from seatrial.engine.progress import on_progress
from seatrial.engine.run import Run
from seatrial.flows.against import Comparisons
from seatrial.flows.test import run_test
from seatrial.history.nights import SuiteStart, is_red
from seatrial.judge import incidents
from seatrial.orchestration import compat
from seatrial.orchestration.artifacts import replace_artifact
from seatrial.orchestration.restarts import stable_id
from seatrial.orchestration.schedules import cancel_if_overdue, date_of, next_due
from seatrial.orchestration.signals import sigterm_cancels_this_task, uninterrupted
from seatrial.plan.build import Plan, labels_of, options_of, prepare
from seatrial.plan.definition import Definition, RunOptions
from seatrial.records import starts
from seatrial.records.run_record import RunRecord
from seatrial.report.markdown import results_artifact, summary, worst_first
from seatrial.site.model import Site
from seatrial.spec.errors import BadInput, InfraError
from seatrial.spec.names import slug
from seatrial.spec.result import Progress, Result
from seatrial.spec.test import Test
from seatrial.spec.text import one_line

# The command line sets this to the plan and the secrets that it has checked, so that they are made once.
prepared: ContextVar[tuple[Plan, dict[str, str]] | None] = ContextVar("seatrial_plan", default=None)


class Suite(Flow[..., Any]):
    @property
    def definition(self) -> Definition:
        definition: Definition = vars(self.fn)["_definition"]
        return definition


def suite(
    *,
    team: str,
    name: str | None = None,
    cron: str | None = None,
    work_pool: str | None = None,
    tags: Sequence[str] = (),
    max_parallel: int | None = None,
    owner: str | None = None,
    dataset: str | None = None,
) -> Callable[[Callable[..., Iterable[Test]]], Suite]:
    """Make a flow of a function that only describes tests. Its arguments become parameters of the flow."""

    def decorate(function: Callable[..., Iterable[Test]]) -> Suite:
        called = name or function.__name__
        if not re.fullmatch(r"\w[\w.-]{0,99}", called, re.ASCII) or called == "records":
            raise BadInput(f"{called!r} cannot name a suite's folder; use letters, digits, _, - and .")
        if isinstance(tags, str):
            raise BadInput(f"{called}: tags must be a list; write tags=[{tags!r}]")
        definition = Definition(
            function, called, team, owner or team, cron, work_pool, tuple(tags), max_parallel, dataset
        )

        async def flow(**parameters: Any) -> State[Any]:
            with sigterm_cancels_this_task():
                return await _run_suite(definition, parameters)

        parameters = definition.parameters
        vars(flow).update(_definition=definition, __signature__=inspect.Signature(list(parameters.values())))
        flow.__annotations__ = {n: p.annotation for n, p in parameters.items() if p.annotation is not p.empty}
        for attribute in ("__name__", "__qualname__", "__module__", "__doc__"):
            setattr(flow, attribute, getattr(function, attribute))
        # A Completed run with a persisted result would refuse Retry.
        return Suite(flow, name=called, persist_result=False, retries=0)

    return decorate


async def _run_suite(definition: Definition, parameters: dict[str, Any]) -> State[Any]:
    flow_run, logger = this_flow_run(), get_run_logger()
    if overdue := await cancel_if_overdue(flow_run):
        return overdue
    run = None
    try:
        plan, secrets = prepared.get() or await _prepare(flow_run, definition, parameters)
        prepared.set(None)  # a suite that a test's steps call has its own plan
        for warning in plan.warnings[:10]:
            logger.warning("%s", warning)
        if plan.notes:
            logger.info("%s", "\n".join(plan.notes[:100]))
        if not plan.tests:
            if plan.left_red:
                return _final_state(plan, plan.left_red, [])
            return Completed(message="No selected test is red", data=[])
        date = plan.date if plan.options.failed else parameters.get("date")
        async with open_run(plan.site, plan.labels, date, plan.tests, secrets) as run:
            if not (plan.trial or run.record.resumed) and len(plan.tests) == len(plan.labels.all_ids):
                start = record_start(
                    definition, plan.site, run.date, flow_run, run_id=run.id, tests=list(run.tests)
                )
                await run.warnings.warn_on_error(definition.name, "record its start for the report", start)
            # The run's own heartbeat has begun, and is enough. Each subflow's would take a thread.
            with temporary_settings({"flows.heartbeat_frequency": None}):
                Comparisons(run)
                await _run_tests(run, definition.max_parallel)
    except (BadInput, InfraError) as error:
        logger.error("No test was started:\n%s", error)
        return Failed(message=one_line(str(error), 1000))
    except BaseException:
        compat.drop_stale_ending()
        if run:
            await uninterrupted(_publish_as_stopped(run))
        raise
    results = [*run.latest.values(), *plan.left_red]
    await _publish(run, results)
    if run.cancellation.run_cancelled:
        return Cancelled(message=summary(results))
    return _final_state(plan, results, run.warnings.pending[definition.name])


async def _prepare(
    flow_run: FlowRun, definition: Definition, parameters: dict[str, Any]
) -> tuple[Plan, dict[str, str]]:
    site, resumed = await site_for(flow_run, parameters.get("site")), None
    options = options_of(definition, parameters, RunOptions(deployed=compat.is_deployed()))
    if options.reuse or flow_run.run_count > 1:
        resumed = await RunRecord(site.output_root, await stable_id(flow_run)).stored_header()
    planning = prepare(definition, site, parameters, options, resumed)
    # A run that had begun keeps its results, whatever stops it now.
    return await (
        planning if resumed else recording_failure(planning, definition, site, parameters, options, flow_run)
    )


async def _publish(run: Run, results: list[Result]) -> None:
    page = replace_artifact(run.flow_run, slug(run.labels.suite, 100), *results_artifact(run.site, results))
    await run.warnings.warn_on_error(run.labels.suite, "publish the results", page)


async def _publish_as_stopped(run: Run) -> None:
    """Publish the results of a run that was cancelled or failed. Prefect sets its state, with a message of its own."""
    with suppress(TimeoutError):
        async with asyncio.timeout(10):
            if not await run.cancellation.is_evicted():
                latest = run.latest
                results = [
                    latest.get(id) or run.results.of_test(test, **run.results.stopped)
                    for id, test in run.tests.items()
                    if not run.test_runs[id].extra_of
                ]
                get_run_logger().warning(
                    "The run was %s: %s",
                    "paused" if run.cancellation.run_paused else "stopped",
                    summary(results),
                )
                await _publish(run, results)


async def _run_tests(run: Run, max_parallel: int | None) -> None:
    slots: AbstractAsyncContextManager[Any] = (
        asyncio.Semaphore(max_parallel) if max_parallel else nullcontext()
    )
    finished = {id: asyncio.Event() for id in run.tests}
    # Workloads that an earlier process left running are followed again at once. After a Retry they wait
    # like any other, since a test that they need may run again.
    entries = [await run.record.entry(workload.test.id) for workload in list(run.workloads.live.values())]
    resumed = {each.workload.test.id for each in entries if each and each.round == run.record.header.round}

    async def run_when_ready(test: Test) -> None:
        def queue(reason: str) -> None:
            if not run.test_runs[test.id].is_cancelled:
                run.live.set(test.id, "queued", reason)

        for id in test.predecessors if test.id not in resumed else ():
            if id in finished:  # else its output is reused
                queue(f"test {id}")
                await finished[id].wait()
        queue(
            f"its turn, as the suite runs {max_parallel} at once" if max_parallel else "its subflow to start"
        )
        async with slots:
            await run_test(test, raise_on_failure=False)
        finished[test.id].set()

    ordered = sorted(run.tests.values(), key=lambda test: test.id not in resumed)
    tasks = [asyncio.create_task(run_when_ready(test)) for test in ordered]
    try:
        await asyncio.gather(*tasks)
    except BaseException as error:
        run.cancellation.run_paused |= isinstance(error, Pause)
        # Each test deletes its own workload. They must all finish before Prefect closes the client.
        for task in tasks:
            task.cancel()
        await uninterrupted(asyncio.wait(tasks))
        raise


def _final_state(plan: Plan, results: list[Result], troubles: list[str]) -> State[Any]:
    message = f"{'Trial: ' if plan.trial else ''}{summary(results)}"
    if warned := sum(bool(result.warnings) for result in results):
        message += f" ({warned} with warnings)"
    red = [result for result in results if is_red(result)]
    in_incidents = {result.id for incident in incidents.find(results) for result in incident}
    others = [
        r
        for r in worst_first(red)
        if r.id not in in_incidents and not (in_incidents and r.verdict == "skipped")
    ]
    warnings = [f"Warning: {one_line(warning)}" for warning in troubles]
    first = [f"{result.id}: {result.headline}" for result in others[:1]]
    message = ". ".join([message, *incidents.describe(results), *first, *warnings])
    return Failed(message=message) if red else Completed(message=message, data=results)


async def launch(
    suite: Suite,
    plan: Plan,
    secrets: dict[str, str],
    parameters: dict[str, Any],
    show: Callable[[Progress], None],
) -> State[Any]:
    """Run a plan as its suite's flow, for the command line. The parameters are what Prefect shows."""
    ended: set[str] = set()

    def watch(update: Progress) -> None:
        if update.result:
            ended.add(update.id)
        show(update)

    on_progress.set(watch)
    prepared.set((plan, secrets))
    typed, _ = suite.definition.bind(parameters)
    state: State[Any] = await suite(**typed, return_state=True)  # type: ignore[misc]
    if any(test.id not in ended for test in plan.tests):
        raise InfraError(f"the run ended early: {state.message}")
    return state


T = TypeVar("T")


async def recording_failure(
    planning: Awaitable[T],
    suite: Definition,
    site: Site,
    parameters: dict[str, Any],
    options: RunOptions,
    flow_run: FlowRun | None = None,
) -> T:
    """Await a suite's plan. If that fails for a run of the whole suite that is no trial, record why."""
    try:
        return await planning
    except BadInput as error:
        with suppress(Exception):  # the error that matters is raised below
            (values, problems), options = suite.bind(parameters), options_of(suite, parameters, options)
            is_mistyped = set(problems) - set(suite.bind({})[1])
            if not (
                is_mistyped
                or values["only"]
                or options.where
                or options.failed
                or labels_of(suite, site, parameters, options).trial
            ):
                tonight = await date_of(flow_run) if flow_run else clock.today()
                date = min(values["date"] or tonight, tonight)
                await record_start(suite, site, date, flow_run, failure=one_line(str(error)))
        raise


def record_import_failure(ref: str, site: Site, error: BadInput) -> None:
    """Record why the suite with this name or file cannot be loaded, if it has run before. This blocks."""
    with suppress(InfraError):
        for start in starts.of_suites(site).list().values():
            if ref == start.suite or str(Path(ref).resolve()) == start.file:
                failure = {"date": clock.today(), "at": clock.now(), "failure": one_line(str(error))}
                starts.save_suite(site, start.model_copy(update=failure | {"run_id": None, "seen_at": None}))


async def record_start(
    suite: Definition, site: Site, date: dt.date, flow_run: FlowRun | None, **fields: Any
) -> None:
    now = clock.now()
    due = scheduled = flow_run and await next_due(flow_run, now)
    if suite.cron and not (scheduled or "failure" in fields):
        due = next(CronSim(suite.cron, dt.datetime.combine(date, dt.time.max, dt.UTC)), None)
    fields |= {"date": date, "at": now, "next_due": due, "scheduled": bool(scheduled)}
    start = SuiteStart(suite=suite.name, team=suite.team, file=str(suite.file.resolve()), **fields)
    await asyncio.to_thread(starts.save_suite, site, start)
