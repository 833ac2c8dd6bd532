"""The public tasks. Each can be repeated, since the run's record says what is already done."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NoReturn

from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE

from seatrial import clock
from seatrial.engine import attempts, steps
from seatrial.engine.lifecycle import run_for, run_of
from seatrial.engine.monitor import monitor
from seatrial.engine.progress import live_tests, on_progress
from seatrial.engine.results import error_fields
from seatrial.engine.run import Run
from seatrial.engine.test_run import RunningSteps, running_steps
from seatrial.engine.validate import end_of_log, validate
from seatrial.history.nights import is_red
from seatrial.orchestration.signals import cancel_behind, uninterrupted
from seatrial.spec.errors import BadInput, InfraError, StepsError
from seatrial.spec.outcome import Outcome
from seatrial.spec.result import Progress, Result, TestFailed
from seatrial.spec.test import Test
from seatrial.spec.workload import Workload

uncached_task = task(cache_policy=NO_CACHE, persist_result=False, retries=0)


@uncached_task
async def provision(test: Test, site: str | None = None) -> Workload:
    """Create the test's workload, or adopt the one that this flow run has already."""
    async with _task_body(await run_for(test, site)) as run:
        workload = await attempts.start_or_resume(run, test)
        # Only within one call of the steps: after a crash, their copy of the test may well differ.
        first = running_steps.get(RunningSteps()).provisioned.setdefault(workload.name, test)
        if first is not test and not first.has_definition_of(test):
            raise BadInput(f"test {test.id!r} has one workload already; make the second a test of its own")
        if workload.name in run.workloads.live:
            run.live.set(test.id, "provisioning", workload=workload)
    get_run_logger().info("Attempt %d is %s; output in %s", workload.attempt, workload.name, workload.output)
    return workload


@uncached_task
async def run_workload(workload: Workload) -> Outcome:
    """Follow the workload to its end, storing its logs and applying its timeouts."""
    async with _task_body(run_of(workload)) as run:
        outcome = await monitor(run, workload)
    assert outcome
    return outcome


@uncached_task
async def validate_metrics(workload: Workload, outcome: Outcome, raise_on_failure: bool = True) -> Result:
    """Read the metrics, apply the checks, and record the verdict. Outside quarantine, raise if it is no pass."""
    async with _task_body(run_of(workload)) as run:
        result = await _judge_and_save(run, workload, outcome)
    if raise_on_failure and is_red(result):
        raise TestFailed(result)
    return result


@uncached_task
async def cleanup(workload: Workload) -> None:
    """Give the hardware back. A failure is a warning on the result, and never changes the verdict."""
    async with _task_body(run_of(workload)) as run:
        await uninterrupted(attempts.release(run, workload))


@uncached_task
async def wait_for_log(workload: Workload, regex: str, host: int | None = None) -> re.Match[str]:
    """Return the match once a host has printed a line that fits. The test fails if the workload ends first."""
    if not isinstance(regex, str):
        raise BadInput("wait_for_log takes a pattern as text; write its flags in it, as in (?i)")
    re.compile(regex)  # so that a mistake in it is raised as the caller's own
    async with _task_body(run_of(workload)) as run:
        match = await steps.wait_for_line(run, workload, regex, host)
        return match or await _fail_as_ended(run, workload, f"a line matched {regex}")


@uncached_task
async def interrupt(workload: Workload, host: int = 0) -> None:
    """Kill a host, once in an attempt. The workload restarts if its options allow that."""
    async with _task_body(run_of(workload)) as run:
        if not await steps.interrupt_host(run, workload, host):
            await _fail_as_ended(run, workload, f"host {host} could be interrupted")


@asynccontextmanager
async def provisioned(test: Test, site: str | None = None) -> AsyncIterator[Workload]:
    """Call `provision`, and `cleanup` after success, failure or cancel, but not if the flow pod is evicted."""
    run = await run_for(test, site)
    own_code = bool(run.test_runs[test.id].steps) or run.test_runs[test.id].retries_left is None
    # After an error the delete is no task: it must not wait for Prefect, which may be shutting down.
    async with run.workloads.connected(), attempts.abandoned_on_error(run, test, own_code):
        workload = await provision(test, site)
        yield workload
        await cleanup(workload)


async def _judge_and_save(
    run: Run, workload: Workload, outcome: Outcome, error: StepsError | None = None
) -> Result:
    id, entry = workload.test.id, await attempts.entry_of(run, workload)
    if entry.result:
        return entry.result
    on_progress.get()(Progress(id, "judging"))
    run.live.set(id, "judging", workload=workload)
    result = await validate(run, entry, outcome)
    result = run.results.failed_in_steps(result, error) if error else result
    if not result.passed and (lines := await asyncio.to_thread(end_of_log, result.log)):
        get_run_logger().error("%s\nThe end of %s:\n%s", result.headline, result.log, lines)
    if running := run.test_runs[id].steps:
        running.result = result
        return result
    return await attempts.save_judged(run, result, entry)


async def _fail_as_ended(run: Run, workload: Workload, awaited: str) -> NoReturn:
    outcome = await monitor(run, workload)
    assert outcome
    await uninterrupted(attempts.release(run, workload))
    raise TestFailed(
        await _judge_and_save(run, workload, outcome, StepsError(f"the workload ended before {awaited}"))
    )


@asynccontextmanager
async def _task_body(run: Run) -> AsyncIterator[Run]:
    """Wrap a task's body: open the backends, and turn an unexpected error into an `InfraError`."""
    current = running_steps.get(RunningSteps())
    current.tasks.append(run)
    live_tests.set(run.live)
    try:
        async with run.workloads.connected():
            yield run
    except (BadInput, InfraError, StepsError, TestFailed):
        raise
    except Exception as error:
        fields = error_fields(error)
        raise cancel_behind(error) or InfraError(
            fields["headline"], fields["cause"], fields["retry"]
        ) from error
    finally:
        current.idle_since = clock.monotonic()
        current.tasks.pop()
