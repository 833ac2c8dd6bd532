"""The subflow of one test: the four tasks or its own `steps`, and another attempt after an infrastructure fault."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from contextvars import copy_context
from datetime import timedelta
from functools import partial
from typing import Any

from prefect import get_run_logger

from seatrial import clock
from seatrial.engine import attempts
from seatrial.engine.lifecycle import run_for, this_flow_run
from seatrial.engine.progress import on_progress
from seatrial.engine.results import CANCELLED, error_fields, will_retry
from seatrial.engine.run import Run
from seatrial.engine.test_run import RunningSteps, running_steps
from seatrial.engine.validate import validate
from seatrial.history.nights import is_red
from seatrial.judge.verdict import format_duration
from seatrial.orchestration import compat, signals
from seatrial.orchestration.signals import cancel_behind, uninterrupted
from seatrial.retry import Backoff, with_retries
from seatrial.spec.errors import BadInput, InfraError, StepsError, is_retryable
from seatrial.spec.result import Progress, Result, TestFailed
from seatrial.spec.test import Test
from seatrial.tasks import provisioned, run_workload, validate_metrics

PREFECT_OUTAGE = Backoff(factor=4, seconds=1800)
# Every workload spends some time in a provider's hands before it starts.
SHOWN_AFTER = {"queued": timedelta(seconds=3), "provisioning": timedelta(minutes=1)}


async def run_test(test: Test, site: str | None = None, raise_on_failure: bool = True) -> Result:
    """Run a test as a subflow, try it again after faults of the infrastructure, and record the result.

    A test that has passed in this flow run is not run again. One that does not pass raises `TestFailed`,
    unless it is in quarantine.
    """
    with signals.sigterm_cancels_this_task():
        run = await run_for(test, site)
        if run.test_runs[test.id].steps:
            raise BadInput(f"test {test.id!r}: its steps cannot call run_test on it; call the four tasks")
        async with run.workloads.connected():
            result = await attempts.recorded_result(run, test) or await _in_subflow(run, test)
            for workload in run.workloads.live_of(test):
                if workload.keep:  # it waited for a verdict that never came
                    await signals.uninterrupted(run.workloads.delete(workload))
    run.live.remove(test.id)
    run.test_runs[test.id].result = result
    on_progress.get()(Progress(test.id, "done", result=result))
    if raise_on_failure and is_red(result):
        raise TestFailed(result)
    return result


async def _in_subflow(run: Run, test: Test) -> Result:
    """Call the test's subflow, and wait out a restart of Prefect to do so."""
    call = partial(run.subflows.call, test.id, partial(_unless_cancelled, run, test), test.predecessors)
    try:
        return await with_retries(call, is_retryable, PREFECT_OUTAGE)
    except InfraError as error:
        await run.cancellation.read_states()  # a run that was deleted can have no subflow
        return await _without_attempt(
            run, test, **CANCELLED if run.cancellation.run_cancelled else error_fields(error)
        )


async def _unless_cancelled(run: Run, test: Test) -> Result:
    test_run = run.test_runs[test.id]
    test_run.result = None
    if run.cancellation.run_cancelled or test_run.is_cancelled:
        for workload in run.workloads.live_of(test):
            await attempts.abandon(run, workload, asyncio.CancelledError())
    else:
        run.live.set(test.id, "provisioning")
        subflow, this = this_flow_run(), asyncio.current_task()
        test_run.link = compat.ui_url(subflow)
        test_run.caller, test_run.work = this, asyncio.create_task(_skip_or_attempt(run, test))
        if test_run.is_cancelled:  # by another thread, just now
            test_run.work.cancel()
        try:
            async with run.subflows.showing_waits(subflow, partial(_long_wait, run, test)):
                with run.cancellation.watching(str(subflow.id), test.id):
                    return await test_run.work
        except asyncio.CancelledError:
            if not test_run.is_cancelled or (this and this.cancelling()):
                raise
        finally:
            test_run.caller = test_run.work = None
    return test_run.result or await _without_attempt(run, test, **CANCELLED)


def _long_wait(run: Run, test: Test) -> str | None:
    """Return what a test waits for, once it has waited for long enough to be worth two calls to Prefect."""
    live = run.live.get(test.id)
    limit = SHOWN_AFTER.get(live.state) if live else None
    return live.waiting_for if live and limit and clock.now() - live.since > limit else None


async def _skip_or_attempt(run: Run, test: Test) -> Result:
    if reason := await _reason_to_skip(run, test):
        return await _without_attempt(run, test, verdict="skipped", headline=reason)
    test_run = run.test_runs[test.id]
    test_run.retries_left = run.site.retries
    while will_retry(result := await _attempt(run, test), run.test_runs):
        test_run.retries_left -= 1
        get_run_logger().warning("Trying again, since attempt %d ended: %s", result.attempts, result.headline)
    test_run.retries_left = None
    return result


async def _reason_to_skip(run: Run, test: Test) -> str | None:
    for need in run.results.unmet_needs(test):
        return f"needs {need.id}, which did not pass"
    # Nights do not pile up on the same hardware. A trial neither waits for one nor holds one up.
    if not (run.labels.trial or run.workloads.live_of(test)):
        with suppress(InfraError):  # the attempt meets the same error, and reports it
            for other in await run.workloads.of_other_runs(test, run.labels.suite, str(run.flow_run.id)):
                if other.date < run.date or (other.scheduled and run.flow_run.auto_scheduled):
                    return f"its run of {other.date} is still live, as {other.name}"
    return None


async def _attempt(run: Run, test: Test) -> Result:
    run.test_runs[test.id].result = None
    try:
        entry = await run.record.entry(test.id)
        is_under_way = entry and entry.round == run.record.header.round and not entry.result
        if test.steps and not (entry and is_under_way and entry.steps_passed):
            return await run_steps(run, test)
        async with provisioned(test) as workload:
            outcome = await run_workload(workload)
        return await validate_metrics(workload, outcome, raise_on_failure=False)
    except Exception as error:
        if stop := signals.cancel_behind(error):
            raise stop from None
        return run.test_runs[test.id].result or await _without_attempt(run, test, **error_fields(error))


async def _without_attempt(run: Run, test: Test, **fields: Any) -> Result:
    """Save a result that leaves the run's record as it is."""
    with suppress(InfraError):
        entry = await run.record.entry(test.id)
        if entry and entry.stage == "passed" and entry.round != run.record.header.round:
            # That pass no longer holds, and the history goes by the last attempt of a run.
            fields["attempts"] = entry.workload.attempt + 1
    return await run.results.save(run.results.of_test(test, **fields))


async def run_steps(run: Run, test: Test) -> Result:
    """Return the saved result. If the workload has no outcome, raise the reason why."""
    failure: InfraError | StepsError | None = None
    steps = run.test_runs[test.id].steps = RunningSteps()
    try:
        async with attempts.abandoned_on_error(run, test, own_code=True):
            await _call(run, test, steps)
    except BaseException as error:
        if not attempts.is_raised_by_steps(run, test, error):
            raise cancel_behind(error) or error from None
        failure = attempts.as_steps_error(error)
    finally:
        run.test_runs[test.id].steps = None
    for workload in run.workloads.live_of(test):  # the steps may have left out `cleanup`
        await uninterrupted(attempts.release(run, workload))
    entry = await run.record.entry(test.id)
    if isinstance(failure, InfraError) or not (entry and entry.outcome) or entry.result:
        raise failure or StepsError("its workload was not followed to its end; call run_workload")
    result = steps.result or await validate(run, entry, entry.outcome)
    return await attempts.save_judged(
        run, run.results.failed_in_steps(result, failure) if failure else result, entry
    )


async def _call(run: Run, test: Test, steps: RunningSteps) -> None:
    assert test.steps and test.steps.call
    loop = asyncio.get_running_loop()
    if getattr(factory := loop.get_task_factory(), "func", None) is not _create_task:
        loop.set_task_factory(partial(_create_task, factory))
    async with _time_limit(run, test, steps):
        returned = await test.steps.call(test)
    if not (isinstance(returned, Result) and returned == steps.result):
        if isinstance(returned, Result) and not returned.passed:
            raise StepsError(returned.headline)
        raise StepsError(f"{test.steps.name} did not return the result of validate_metrics")


def _create_task(
    factory: Any, loop: asyncio.AbstractEventLoop, work: Any, **options: Any
) -> asyncio.Task[Any]:
    """Create a task. In one that steps create, `sys.exit` is an error: asyncio would end the process with it."""
    create = partial(factory, loop) if factory else partial(asyncio.Task, loop=loop)
    if running_steps not in (options.get("context") or copy_context()):
        return create(work, **options)
    task = create(_exit_as_error(work), **options)
    task.add_done_callback(lambda _: work.close())  # it never began if the task was cancelled at once
    return task


async def _exit_as_error(work: Coroutine[Any, Any, Any]) -> Any:
    try:
        return await work
    except SystemExit as error:
        raise attempts.as_steps_error(error) from error


@asynccontextmanager
async def _time_limit(run: Run, test: Test, steps: RunningSteps) -> AsyncIterator[None]:
    """Fail the test if its steps stay outside Seatrial's tasks, which have their own timeouts, for too long."""
    seconds = test.function_timeout.total_seconds()
    hung = StepsError(f"they called none of Seatrial's tasks for {format_duration(test.function_timeout)}")
    token = running_steps.set(steps)

    async def watch() -> None:
        while (left := seconds if steps.tasks else steps.idle_since + seconds - clock.monotonic()) > 0:
            await asyncio.sleep(left)
        for workload in run.workloads.live_of(test):  # first, or the attempt would be recorded as cancelled
            await uninterrupted(attempts.abandon(run, workload, hung))
        limit.reschedule(0)

    limit = asyncio.timeout(None)
    watching = asyncio.create_task(watch())
    try:
        async with limit:
            yield
    except TimeoutError:
        if limit.expired():
            raise hung from None
        raise
    finally:
        watching.cancel()
        running_steps.reset(token)
