"""Follow one workload to its end: keep its logs, its clocks, and a person informed."""

import asyncio
from contextlib import aclosing, suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from seatrial.engine.attempts import uninterrupted
from seatrial.engine.clocks import Clocks
from seatrial.engine.early_stop import EarlyStop
from seatrial.engine.logs import LogKeeper
from seatrial.engine.narrator import Narrator
from seatrial.engine.run import Run
from seatrial.spec.errors import InfraError
from seatrial.spec.events import Interrupted, Output, Started, Tick, Waiting
from seatrial.spec.outcome import Outcome
from seatrial.spec.workload import Workload

REPLAY_TIME = timedelta(minutes=10)


async def follow(run: Run, workload: Workload) -> Outcome:
    masker = run.masker
    logs = LogKeeper(workload.output, run.record.cursors_url(workload), masker)
    cursors = await asyncio.to_thread(logs.resume)
    heard = datetime.fromtimestamp(logs.last_output, UTC) if logs.last_output else None
    clocks = Clocks(workload.test, workload.created_at, heard)
    narrator = Narrator(workload.test.id)
    early = EarlyStop(workload, masker, logs.urls)
    stopped = {}
    patience = asyncio.timeout(max(workload.expires_at - datetime.now(UTC), REPLAY_TIME).total_seconds())
    try:
        async with patience, aclosing(run.backend(workload.target).follow(workload, cursors)) as events:
            async for event in events:
                match event:
                    case Waiting():
                        event = replace(event, reason=masker.text(event.reason))
                        narrator.waiting(event.reason)
                        early.waiting()
                    case Started():
                        narrator.running()
                        early.start()
                    case Output():
                        masked = logs.add(event)
                        if event.log.startswith("host-"):
                            narrator.running(masked)
                            early.heard(event.log, masked)
                    case Interrupted():
                        event = replace(event, message=masker.text(event.message))
                    case Tick():
                        narrator.tick()
                clocks.see(event)
                if clocks.over:
                    break
                # Only on a tick, so that a replay does not stop what has long ended by itself.
                if isinstance(event, Tick) and early.found and _is_running(clocks.outcome()):
                    stopped = {"diverged": early.found, "ended_at": event.at}
                    break
                if logs.due or early.wants_logs():
                    with suppress(OSError):  # tried again at the next flush, and reported at the end
                        await uninterrupted(asyncio.to_thread(logs.flush))
                        early.stored(logs.urls)
    except InfraError as error:
        clocks.see(Interrupted(datetime.now(UTC), error.cause, masker.text(str(error)), error.retry))
    except TimeoutError:
        if not patience.expired():
            raise
        message = f"target {workload.test.target!r} did not report its end before it expired"
        clocks.see(Interrupted(datetime.now(UTC), "network", message, retry=False))
    except BaseException:
        # Not awaited, so that the delete is not held up. The interpreter waits for the thread.
        asyncio.get_running_loop().run_in_executor(None, logs.flush)
        raise
    finally:
        early.close()
    trouble = await asyncio.to_thread(logs.finish)
    return clocks.outcome().model_copy(update={"logs": logs.urls, "log_trouble": trouble} | stopped)


def _is_running(outcome: Outcome) -> bool:
    return len(outcome.exits) < outcome.hosts and not outcome.first_failure
