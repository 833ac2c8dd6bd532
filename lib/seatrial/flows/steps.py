"""Run a test's own `steps` in place of the four tasks, and turn the way that they end into its result."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from contextvars import copy_context
from functools import partial
from typing import Any

from seatrial import clock
from seatrial.engine import attempts
from seatrial.engine.run import Run
from seatrial.engine.test_run import RunningSteps, running_steps
from seatrial.engine.validate import validate
from seatrial.judge.verdict import format_duration
from seatrial.orchestration.signals import cancel_behind, uninterrupted
from seatrial.spec.errors import InfraError, StepsError
from seatrial.spec.result import Result
from seatrial.spec.test import Test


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
