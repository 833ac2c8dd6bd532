"""Start, resume or abandon an attempt at a test, and decide from the record which tests Retry runs again."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from prefect.exceptions import Pause

from seatrial import clock
from seatrial.engine.results import CANCELLED, error_fields
from seatrial.engine.run import Run
from seatrial.engine.test_run import Action, Edit, change_since, next_action
from seatrial.history.nights import blames_the_test, is_unchanged
from seatrial.judge.checks import describe_exception
from seatrial.orchestration.signals import cancel_behind, signal_behind, uninterrupted
from seatrial.records.run_record import Entry
from seatrial.records.silences import learnt_limit
from seatrial.spec.errors import BadInput, InfraError, StepsError
from seatrial.spec.result import Result
from seatrial.spec.test import Test
from seatrial.spec.workload import Workload


async def recorded_result(run: Run, test: Test) -> Result | None:
    """Return the result that keeps a test from running again."""
    with suppress(InfraError):  # the attempt meets the same error, and reports it
        action, entry = await _decide(run, test, asked_again=bool(run.test_runs[test.id].result))
        return entry.result if entry and action == "done" else None
    return None


async def _decide(run: Run, test: Test, asked_again: bool) -> tuple[Action, Entry | None]:
    """Return a test's next action and its entry, which moves into this round unless a new attempt is due."""
    entry, round = await run.record.entry(test.id), run.record.header.round
    change = await _change(run, test, entry) if entry and entry.round != round else "nothing"
    action = next_action(entry, round, change, asked_again)
    if not entry or entry.round == round or action == "start":
        return action, entry
    # A workload that is adopted stays in its round until it is seen, so that its loss is not this round's.
    changes: dict[str, Any] = {"round": entry.round if action == "adopt" else round}
    if change == "checks":
        as_it_ran = test.on(filter(None, [entry.workload.test.site_accelerator]))
        changes |= {
            "workload": entry.workload.model_copy(update={"test": as_it_ran}),
            "result": None,
            "revision": entry.revision + bool(entry.result),
            "revised_at": clock.now(),
            "has_failed": entry.has_failed and test.has_definition_of(entry.test),
            "steps_passed": entry.result.passed if entry.result else entry.steps_passed,
        }
    entry = entry.model_copy(update=changes)
    await run.warnings.warn_on_error(test.id, "carry its attempt over", run.record.save(entry))
    return action, entry


async def _change(run: Run, test: Test, entry: Entry) -> Edit:
    needs, passed = None, entry.result if entry.stage == "passed" else None
    with suppress(BadInput):
        needs = tuple([await _output_of(run, test, id, even_if_pruned=True) for id in test.needs])
    references = [await run.record.entry(id) for id in test.compared_with]
    is_newer = passed and any(other and other.workload.created_at > passed.ended_at for other in references)
    return change_since(entry, test, needs, bool(is_newer))


async def start_or_resume(run: Run, test: Test) -> Workload:
    """Return the workload of the attempt that passed, or of the one that is under way, or else of a new one."""
    action, entry = await _decide(run, run.tests[test.id], asked_again=True)
    if entry and (
        action in ("done", "judge") or (action == "adopt" and await run.workloads.adopt(entry.workload))
    ):
        return entry.workload
    if entry and not entry.result:
        if action == "start":
            await run.workloads.delete(entry.workload)
        await _record_as_lost(run, entry)
    test = test.on(run.site.accelerators)
    image = await run.images.pinned(test)
    async with run.capacity.reserved(test):
        workload = await _record_new_attempt(run, test, image, entry)
        run.live.set(test.id, "provisioning", workload=workload)
        try:
            await run.workloads.create(workload)
        except BaseException as error:
            await uninterrupted(abandon(run, workload, error))
            raise
    return workload


async def _record_new_attempt(run: Run, test: Test, image: str | None, last: Entry | None) -> Workload:
    test_run = run.test_runs[test.id]
    of_targets = (name for target in run.site.targets.values() for name in target.secrets)
    workload = Workload(
        test=test,
        target=run.site.targets[test.target],
        site=run.site.name,
        suite=run.labels.suite,
        run_id=run.id,
        flow_run_id=str(run.flow_run.id),
        attempt=last.workload.attempt + 1 if last else 1,
        date=run.date,
        created_at=clock.now(),
        output_root=run.site.output_root,
        image=image,
        withheld=tuple(
            sorted({*run.site.secrets, *of_targets, *run.labels.all_secrets, *run.masker.secrets})
        ),
        scheduled=run.flow_run.auto_scheduled,
        trial=run.labels.trial or bool(test_run.extra_of),
        workdir=test_run.workdir or run.labels.workdir,
        keep=None if test_run.extra_of else run.labels.keep,
        extra_of=test_run.extra_of,
        learnt_stall=await asyncio.to_thread(learnt_limit, run.site, run.labels.suite, test),
        needs=tuple([await _output_of(run, test, id) for id in test.needs]),
    )
    written = run.tests[test.id]
    entry = Entry(workload=workload, round=run.record.header.round)
    entry.written = None if written.has_definition_of(test) else written
    if last:
        result = last.result
        # Only the same test, on the same inputs, can be flaky. A copy that steps made may differ every time.
        now = run.results.of_attempt(workload.model_copy(update={"test": last.workload.test}), "passed", "")
        unchanged = written.has_definition_of(last.test) and workload.needs == last.workload.needs
        if unchanged and (
            not result or is_unchanged(result, now.model_copy(update={"inputs": result.inputs}))
        ):
            entry.has_failed = last.has_failed or bool(result and blames_the_test(result))
        entry.earlier_outputs = [*last.earlier_outputs, last.workload.output]
        ran = result.duration.total_seconds() if result and result.duration else 0
        entry.lost_seconds = last.lost_seconds + ran
    await run.record.save(entry)
    test_run.created.add(workload.attempt)
    return workload


async def _output_of(run: Run, test: Test, needed: str, even_if_pruned: bool = False) -> str:
    if reused := run.labels.reused.get(needed):
        return reused.output
    entry = await run.record.entry(needed)
    if not (entry and entry.result and entry.result.passed):
        raise BadInput(
            f"test {test.id!r}: it needs {needed!r}, which has not passed in this run; run that first"
        )
    if entry.is_pruned and not even_if_pruned:
        raise InfraError(f"the janitor has removed the output of {needed!r}; start a new run", "config")
    return entry.workload.output


async def _record_as_lost(run: Run, entry: Entry) -> None:
    """Save a result for an attempt whose workload is missing when the run resumes."""
    lost = InfraError("its workload was not there when the run came back", "node_lost", retry=True)
    ending = error_fields(lost) if entry.round == run.record.header.round else CANCELLED
    await run.results.save(await _record_ending(run, entry, ending), entry, replaced=True)


async def _record_ending(run: Run, entry: Entry, ending: dict[str, Any]) -> Result:
    """Record why an attempt ended early. The first reason is final, so a crash cannot give it two results."""
    if not entry.ending:
        ending = ending | {"headline": run.masker.text(ending["headline"])}
        save = run.record.save(entry.model_copy(update={"ending": ending}))
        await run.warnings.warn_on_error(entry.workload.test.id, "record why it ended", save)
    return run.results.of_attempt(entry.workload, **entry.ending or ending)


async def save_judged(run: Run, result: Result, entry: Entry) -> Result:
    """Save the result of an attempt that was judged. Until its comparison has ended too, the record has none."""
    if settle := run.test_runs[result.id].settle:
        result = await settle(result)
    return await uninterrupted(run.results.save(result, entry))


async def entry_of(run: Run, workload: Workload) -> Entry:
    entry = await run.record.entry(workload.test.id)
    if not entry or entry.workload.attempt != workload.attempt:
        raise BadInput(f"workload {workload.name} is not its test's latest; use the one that provision gave")
    return entry


@asynccontextmanager
async def abandoned_on_error(run: Run, test: Test, own_code: bool) -> AsyncIterator[None]:
    """Abandon the test's workloads if the block raises. With `own_code`, an exception there fails the test."""
    try:
        yield
    except BaseException as error:
        reason = cancel_behind(error) or error
        if own_code and isinstance(reason, Exception):
            reason = as_steps_error(reason)
        for workload in run.workloads.live_of(test):
            await uninterrupted(abandon(run, workload, reason))
        raise


def as_steps_error(error: BaseException) -> InfraError | StepsError:
    return error if isinstance(error, InfraError | StepsError) else StepsError(describe_exception(error))


def is_raised_by_steps(run: Run, test: Test, error: BaseException) -> bool:
    """Say whether an exception, even a cancel or an exit, comes from a test's running steps and is no shutdown."""
    test_run = run.test_runs[test.id]
    return bool(test_run.steps) and not (
        signal_behind(error) or test_run.is_stopping or isinstance(error, Pause)
    )


async def release(run: Run, workload: Workload) -> None:
    """Delete a workload that has ended. One that may be kept stays until its result is saved."""
    entry = await run.record.entry(workload.test.id) if workload.keep else None
    if not (entry and (entry.result.kept_until if entry.result else entry.outcome)):
        await run.workloads.delete(workload)


async def abandon(run: Run, workload: Workload, reason: BaseException) -> None:
    """Delete a workload and record why, after an error or a stop. After an eviction it is left running."""
    run.cancellation.run_paused |= isinstance(reason, Pause)
    if not isinstance(reason, Exception) and is_raised_by_steps(run, workload.test, reason):
        reason = as_steps_error(reason)
    for_good = isinstance(reason, Exception) or run.test_runs[workload.test.id].is_cancelled
    if not for_good and await run.cancellation.is_evicted():
        return
    may_be_kept = workload.keep and isinstance(reason, StepsError)  # decided when its result is saved
    # The delete must not wait for storage.
    deletion = asyncio.create_task(asyncio.sleep(0) if may_be_kept else run.workloads.delete(workload))
    try:
        entry = await run.record.entry(workload.test.id)
        # With an outcome on record, a retry judges that and does not run the test again.
        if not entry or entry.workload.attempt != workload.attempt or entry.result or entry.outcome:
            return
        ending = error_fields(reason) if isinstance(reason, Exception) else run.results.stopped
        result = await _record_ending(run, entry, ending)
    finally:
        await deletion
    await run.results.save(result, entry)
