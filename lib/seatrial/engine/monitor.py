"""Follow one workload to its end: store its logs, apply its timeouts, and report its progress."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import ExitStack, aclosing, suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import TypeVar

from seatrial import clock
from seatrial.engine.attempts import entry_of
from seatrial.engine.early_stop import EarlyStop
from seatrial.engine.hook import DUMP, DUMP_SECONDS
from seatrial.engine.logs import LogWriter
from seatrial.engine.progress import ProgressReporter
from seatrial.engine.run import Run
from seatrial.engine.timeouts import Timeouts
from seatrial.orchestration.signals import uninterrupted
from seatrial.records import packages, paths
from seatrial.retry import Backoff, Pauses, with_retries
from seatrial.spec.errors import InfraError
from seatrial.spec.events import Event, Interrupted, Output, Started, Tick, Waiting
from seatrial.spec.outcome import Outcome
from seatrial.spec.workload import Workload
from seatrial.triage.stacks import group

T = TypeVar("T")

# A healthy workload may be hours into its training, so it is not given up for a short outage of storage.
STORAGE_OUTAGE = Backoff(seconds=600)
LAST_FLUSH = Backoff(first=0.2, tries=4)
REPLAY_TIME = timedelta(minutes=10)


class StopCondition:
    """A condition on which `monitor` returns before the workload has ended."""

    async def in_stored_logs(self, urls: Mapping[str, str], lengths: Mapping[str, int]) -> bool:
        """Say whether the logs that are stored already meet the condition."""
        return False

    async def at(self, event: Event) -> bool:
        """Say whether this event meets the condition."""
        return False

    async def without_events(self) -> bool:
        """Say whether the condition is met. This is polled while another task gets the workload's events."""
        return False


async def monitor(run: Run, workload: Workload, until: StopCondition | None = None) -> Outcome | None:
    """Return the workload's outcome and record it, or return None as soon as `until` is met."""
    caller, pauses = object(), Pauses(Backoff(first=0.1, longest=5))
    while not (outcome := (await entry_of(run, workload)).outcome):
        # Only one task at a time may store the logs.
        if run.workloads.followers.setdefault(workload.name, caller) is caller:
            with ExitStack() as following:
                following.callback(run.workloads.followers.pop, workload.name)
                if outcome := await _follow(run, workload, until, following):
                    # This comes before cleanup: once the workload is gone, only the record says that it ran.
                    save = run.record.save(
                        (await entry_of(run, workload)).model_copy(update={"outcome": outcome})
                    )
                    await run.warnings.warn_on_error(workload.test.id, "record the outcome", save)
                return outcome
        if until and await until.without_events():
            return None
        await pauses.pause()
    return outcome


async def _follow(
    run: Run, workload: Workload, until: StopCondition | None, following: ExitStack
) -> Outcome | None:
    backend, masker = run.workloads.backend(workload.target), run.masker
    checkpoint = paths.log_cursors(workload.output_root, workload.run_id, workload.name)
    logs = LogWriter(workload.output, checkpoint, masker)
    cursors = await _with_storage_retries(logs.resume)
    # While nobody follows a workload that has not ended, its delete reads the rest of the logs.
    leave_open = partial(run.workloads.open_logs.update, {workload.name: logs})
    run.workloads.open_logs.pop(workload.name, None)
    if until and await until.in_stored_logs(logs.urls, logs.lengths):
        leave_open()
        return None
    timeouts = Timeouts(workload.test, workload.created_at, workload.learnt_stall, logs.silence)
    progress = ProgressReporter(workload.test.id)
    early = EarlyStop(workload, masker, logs.urls)
    stopped = {}
    expiry = asyncio.timeout(max(workload.expires_at - clock.now(), REPLAY_TIME).total_seconds())
    try:
        async with expiry, aclosing(backend.follow(workload, cursors)) as events:
            async for event in events:
                match event:
                    case Waiting():
                        event = replace(event, reason=masker.text(event.reason))
                        progress.waiting(event.reason, "queued" if event.queued else "provisioning")
                        early.reset()
                    case Started():
                        progress.running()
                        early.start()
                    case Output():
                        masked = logs.add(event)
                        if masked and event.log.startswith("host-"):
                            progress.running(masked)
                            early.on_output(event.log, masked)
                    case Interrupted():
                        event = replace(event, message=masker.text(event.message))
                    case Tick():
                        progress.tick()
                timeouts.observe(event)
                if timeouts.is_over:
                    break
                if until and await until.at(event):
                    await uninterrupted(_with_storage_retries(logs.flush))
                    leave_open()
                    return None
                # Only on a tick, so that a replay does not stop what has long ended by itself.
                if isinstance(event, Tick) and early.found and _is_running(timeouts.outcome()):
                    stopped = {"diverged": early.found, "ended_at": event.at}
                    break
                if logs.due or early.needs_flush():
                    with suppress(OSError):  # tried again at the next flush, and reported at the end
                        await uninterrupted(asyncio.to_thread(logs.flush, routine=True))
                        early.on_flush(logs.urls)
    except InfraError as error:
        timeouts.observe(Interrupted(clock.now(), error.cause, masker.text(str(error)), error.retry))
    except TimeoutError:
        if not expiry.expired():
            raise
        message = f"target {workload.test.target!r} did not report its end before it expired"
        timeouts.observe(Interrupted(clock.now(), "network", message, retry=False))
    except BaseException:
        # Not awaited, so that the delete is not held up. The next follower and the interpreter wait for it.
        leave_open()
        following.enter_context(suppress(OSError))  # the next follower replays what is lost
        following.callback(logs.flush)
        asyncio.get_running_loop().run_in_executor(None, following.pop_all().close)
        raise
    finally:
        early.close()
    if timeouts.has_timed_out:
        leave_open()
        with suppress(Exception):  # whatever goes wrong, the verdict and the delete must follow
            async with asyncio.timeout(DUMP_SECONDS):
                take = partial(logs.reports.take, "", mask=masker.text)
                await backend.execute(workload, DUMP, take)
    if trouble := await asyncio.to_thread(logs.finish):
        with suppress(OSError):
            await _with_storage_retries(logs.flush, LAST_FLUSH)
            trouble = await asyncio.to_thread(logs.finish)
    await asyncio.to_thread(packages.save, workload, logs.reports.packages)
    run.warnings.pending[workload.test.id] += logs.reports.warnings
    if stopped:
        leave_open()
    ended = {"logs": logs.urls, "log_trouble": trouble, "scripts": logs.reports.scripts}
    found = {"stacks": tuple(group(logs.reports.stacks.values())), "elsewhere": logs.reports.elsewhere}
    return timeouts.outcome().model_copy(update=ended | stopped | found)


async def _with_storage_retries(call: Callable[[], T], backoff: Backoff = STORAGE_OUTAGE) -> T:
    return await with_retries(
        lambda: asyncio.to_thread(call), lambda error: isinstance(error, OSError), backoff
    )


def _is_running(outcome: Outcome) -> bool:
    return len(outcome.exits) < outcome.hosts and not outcome.first_failure
