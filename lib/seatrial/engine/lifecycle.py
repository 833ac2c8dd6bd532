"""Open, resume, stop and close a run. A suite, a bisect and a flow of the user's all go through here."""

import asyncio
import datetime as dt
import inspect
import os
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import UUID

from prefect import Flow, State, get_client
from prefect.client.schemas.objects import FlowRun
from prefect.exceptions import Pause

from seatrial import clock
from seatrial.backends.local.backend import inherited_credentials
from seatrial.engine import attempts
from seatrial.engine.run import Run
from seatrial.history.nights import RunStart
from seatrial.orchestration import compat, restarts, subflows
from seatrial.orchestration.schedules import date_of
from seatrial.orchestration.signals import uninterrupted
from seatrial.plan import provenance, validation
from seatrial.plan.build import RunLabels, load_secrets
from seatrial.plan.definition import RunOptions
from seatrial.records import quarantine, starts
from seatrial.records.run_record import Entry, RunRecord, with_storage_retries
from seatrial.report import notify
from seatrial.site.block import load_site
from seatrial.site.model import EMBEDDED, Site
from seatrial.spec.errors import BadInput, InfraError
from seatrial.spec.names import distinct_slug, file_name
from seatrial.spec.result import Result
from seatrial.spec.test import Test
from seatrial.spec.workload import Workload
from seatrial.storage import home

# The open runs of this process, by the id of their flow run.
runs: dict[str, Run] = {}
# Tasks of a plain flow may start at once, also in other threads. One opens the run, and the others wait.
_opening: dict[UUID, Future[None]] = {}


@asynccontextmanager
async def open_run(
    site: Site,
    labels: RunLabels,
    date: dt.date | None = None,
    tests: Iterable[Test] = (),
    secrets: Mapping[str, str] | None = None,
) -> AsyncIterator[Run]:
    """Open the run of the current flow. On the way out its workloads are deleted and its team is notified."""
    run = await _open(this_flow_run(), site, labels, date, tests, secrets or {})
    async with run.workloads.connected():
        try:
            yield run
        except BaseException as error:
            await uninterrupted(_close(run, error))
            raise
        await _close(run)


async def run_for(test: Test, site: str | None) -> Run:
    """Return the run that a task belongs to, with this test in it. A flow of the user's gets one on first use."""
    this_flow_run()
    flows = compat.enclosing_flows()
    run = next((runs[str(each.id)] for _, each in flows if str(each.id) in runs), None)
    run = run or await _open_for_plain_flow(*flows[-1], site)
    current = next(each for _, each in flows if each.id == run.flow_run.id)
    if current.run_count > run.flow_run.run_count:  # Prefect retried the flow in this process
        run.flow_run = run.cancellation.flow_run = current
        run.tests.clear()
        await _end_round(run)
    known, test = run.tests.get(test.id), test.on(run.site.accelerators)
    if not (known is test or (known and known.model_dump() == test.model_dump())):
        secrets, missing = await load_secrets([test], run.site)
        if refused := [*validation.in_test(test, run.site), *missing]:
            raise BadInput(*refused)
        await add_tests(run, [test], secrets)
        # A test's own steps may provision a changed copy of it.
        if run.tests[test.id].model_dump() != test.model_dump() and not run.test_runs[test.id].steps:
            raise BadInput(f"test {test.id!r}: duplicate id in this flow run; give each test its own name")
    return run


def run_of(workload: Workload) -> Run:
    for run in list(runs.values()):
        if run.id == workload.run_id:
            return run
    raise BadInput(f"workload {workload.name} is not known here; call provision in this flow run first")


def this_flow_run() -> FlowRun:
    if not (flows := compat.enclosing_flows()):
        raise BadInput("Seatrial's tasks run inside a flow; call this from a function marked @flow")
    return flows[0][1]


async def site_for(flow_run: FlowRun, ref: str | None) -> Site:
    site = await load_site(ref)
    if site.name == EMBEDDED and flow_run.work_pool_name and "KUBERNETES_SERVICE_HOST" in os.environ:
        raise BadInput("a flow pod loses its disk, and the embedded site with it; set the parameter `site`")
    return site


async def add_tests(run: Run, tests: Sequence[Test], secrets: Mapping[str, str]) -> None:
    """Add tests to a run, and take over the workloads that an earlier process left running for them."""
    added = {test.id: test for test in tests if test.id not in run.tests}
    run.masker.add(secrets)
    if any(run.site.targets[test.target].is_local for test in tests):
        run.masker.add(inherited_credentials(withheld=run.masker.secrets))
    if run.leases:
        taking = asyncio.to_thread(run.leases.take, [test.target for test in tests])
        await run.warnings.warn_on_error(run.labels.suite, "note the run for the janitor", taking)
    run.tests |= added
    if run.record.resumed:
        run.workloads.live |= {workload.name: workload for workload in await _unfinished(run, added)}


async def _open(
    flow_run: FlowRun,
    site: Site,
    labels: RunLabels,
    date: dt.date | None,
    tests: Iterable[Test],
    secrets: Mapping[str, str],
) -> Run:
    tests = list(tests)
    run = await _create(flow_run, site, labels, date, [test.id for test in tests])
    try:
        await _start(run, tests, secrets)
    except BaseException as error:
        await uninterrupted(_close(run, error))
        raise
    runs[str(flow_run.id)] = run
    return run


async def _create(
    flow_run: FlowRun, site: Site, labels: RunLabels, date: dt.date | None, ids: list[str]
) -> Run:
    record = RunRecord(site.output_root, await restarts.stable_id(flow_run))
    if not await record.resume():
        # Logs cannot be kept in a bucket that refuses a listing, and this finds that before hardware is taken.
        await with_storage_retries(record.entries.files)
        date, is_whole = date or await date_of(flow_run), bool(ids) and len(ids) == len(labels.all_ids)
        start = RunStart(
            run_id=record.run_id,
            suite=labels.suite,
            label=labels.label,
            date=date,
            at=clock.now(),
            tests=ids,
            is_whole=is_whole,
        )
        await with_storage_retries(starts.save_run, site, labels.suite, labels.series, start)
        await record.begin(
            date, tests=ids, reused=labels.reused, left_red=labels.left_red, server=restarts.server()
        )
    commit, dirty = await asyncio.to_thread(provenance.commit_of, labels.file)
    started = {"started_by": provenance.started_by(flow_run), "commit": commit, "dirty": dirty}
    embedded = os.environ.get("PREFECT_HOME") == str(home() / "prefect")
    labels = labels.model_copy(update={"link": compat.ui_url(flow_run), "embedded": embedded, **started})
    return Run(flow_run, site, labels, record)


async def _start(run: Run, tests: Sequence[Test], secrets: Mapping[str, str]) -> None:
    async def read_quarantines() -> None:
        damaged: list[str] = []
        run.results.quarantines = await asyncio.to_thread(
            quarantine.read, run.site, run.labels.suite, damaged
        )
        if damaged:
            raise InfraError("; ".join(damaged))

    await run.warnings.warn_on_error(run.labels.suite, "read the quarantine", read_quarantines())
    await add_tests(run, tests, secrets)
    if run.record.resumed:
        await run.warnings.warn_on_error(run.labels.suite, "list its attempts", _take_over_others(run))
    if run.record.resumed and await _resume(run) > restarts.MAX_RESTARTS:
        lost = f"the flow's process was lost {restarts.MAX_RESTARTS + 1} times"
        error = InfraError(f"Gave up, since {lost}. Find out why, then Retry.", "node_lost")
        if not run.labels.trial:
            lines = {f"gave-up-{run.id}-{run.record.header.round}": str(error)}
            message = notify.once(run.site, run.labels.team, f"{run.labels.suite} did not finish", lines)
            await run.warnings.warn_on_error(run.labels.suite, "notify the team", message)
        raise error

    await asyncio.to_thread(run.live.start, run.cancel_test)


async def _take_over_others(run: Run) -> None:
    """Take over the workloads of tests that the run may never come to again, so that its end deletes them."""
    names = (await asyncio.to_thread(run.record.entries.files)).keys() - set(map(file_name, run.tests))
    for name in names:
        if (entry := await asyncio.to_thread(run.record.entries.get, name)) and not entry.result:
            run.workloads.live[entry.workload.name] = entry.workload


async def _resume(run: Run) -> int:
    """Take over from an earlier process. Return how often the run has restarted since a person started it."""
    count: int | None = None

    async def read_states() -> None:
        nonlocal count
        async with get_client() as client:
            states = await client.read_flow_run_states(run.flow_run.id)
            count = restarts.count(states)
            await run.record.begin_round(restarts.last_retry(states))
            # A cancel that the last process never saw still counts, but not after a Retry.
            for subflow in await subflows.unfinished_subflows(client, run.flow_run.id) if count else []:
                if subflow.state and subflow.state.is_cancelling():
                    run.cancel_test(subflow.name)

    await run.warnings.warn_on_error(run.labels.suite, "find out why the run began again", read_states())
    if count is None:
        await _end_round(run)  # it may be a Retry, after which an edited test must not keep its pass
    await _close_subflows(run)
    return count or 0


async def _close(run: Run, stopped_by: BaseException | None = None) -> None:
    try:
        async with run.workloads.connected():
            await (_stop(run, stopped_by) if stopped_by else _finish(run))
    finally:
        runs.pop(str(run.flow_run.id), None)
        run.live.stop()
        if run.leases:
            run.leases.release(still_in_use=[each.test.target for each in run.workloads.live.values()])


async def _finish(run: Run) -> None:
    # What is still live here had a delete that failed, or a test that did not get as far as re-attaching.
    await asyncio.gather(*map(run.workloads.delete, list(run.workloads.live.values())))
    await _close_subflows(run)
    # Prefect's own retries, of this flow or its parent, cannot be told from a crash later, so end it now.
    if run.flow_run.empirical_policy.retries or run.flow_run.parent_task_run_id:
        await _end_round(run)
    message = notify.of_suite(run.site, run.labels.team, list(run.latest.values()), list(run.workloads.live))
    await run.warnings.warn_on_error(run.labels.suite, "notify the team", message)


async def _stop(run: Run, reason: BaseException) -> None:
    run.cancellation.run_paused |= isinstance(reason, Pause)
    await asyncio.gather(*(attempts.abandon(run, each, reason) for each in list(run.workloads.live.values())))
    if isinstance(reason, Exception) or not await run.cancellation.is_evicted():
        # A signal may have come between an attempt's delete and its result.
        await asyncio.gather(
            *(attempts.abandon(run, each, reason) for each in await _unfinished(run, run.tests))
        )
        # Prefect may call this a crash, yet a Retry must run what was cancelled.
        await _end_round(run)
        with suppress(TimeoutError):
            async with asyncio.timeout(10):
                await _close_subflows(run)


async def _unfinished(run: Run, test_ids: Iterable[str]) -> list[Workload]:
    entries = await asyncio.gather(*map(run.record.entry, test_ids), return_exceptions=True)
    return [entry.workload for entry in entries if isinstance(entry, Entry) and not entry.result]


async def _end_round(run: Run) -> None:
    await run.warnings.warn_on_error(run.labels.suite, "record the end of the run", run.record.end_round())


async def _close_subflows(run: Run) -> None:
    async def result_of(test_id: str) -> Result | None:
        result = run.test_runs[test_id].result or await run.record.current_result(test_id)
        is_paused = run.cancellation.run_paused and test_id in run.tests
        return result or (
            run.results.of_test(run.tests[test_id], **run.results.stopped) if is_paused else None
        )

    closing = subflows.close_leftovers(run.flow_run, result_of)
    await run.warnings.warn_on_error(run.labels.suite, "close the subflows that were left open", closing)


async def _open_for_plain_flow(flow: Flow[..., Any], flow_run: FlowRun, site: str | None) -> Run:
    """Open a run that a state hook closes, since no code of ours surrounds a flow of the user's."""
    done: Future[None] = Future()
    while (first := _opening.setdefault(flow_run.id, done)) is not done:
        await asyncio.shield(asyncio.wrap_future(first))
    try:
        if close_seatrial_run not in flow.on_completion_hooks:
            for register in (flow.on_completion, flow.on_failure, flow.on_crashed, flow.on_cancellation):
                register(close_seatrial_run)
        if opened := runs.get(str(flow_run.id)):
            return opened
        chosen = await site_for(flow_run, site)
        labels = RunLabels(suite=distinct_slug(flow.name), file=Path(inspect.getfile(flow.fn)))
        return await _open(
            flow_run, chosen, labels.under(chosen, RunOptions(deployed=compat.is_deployed())), None, (), {}
        )
    finally:
        _opening.pop(flow_run.id).set_result(None)


async def close_seatrial_run(flow: Flow[..., Any], flow_run: FlowRun, state: State[Any]) -> None:
    if run := runs.get(str(flow_run.id)):
        has_ended = state.is_completed() or state.is_failed()
        await uninterrupted(_close(run, None if has_ended else asyncio.CancelledError()))
