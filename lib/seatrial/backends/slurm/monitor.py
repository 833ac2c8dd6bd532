"""Turn a job's notes and Slurm's word on it into events. Only the nodes' notes can give a verdict."""

import re
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import cast

from seatrial.backends.remote.supervisor import WorkerStatus, parse_status
from seatrial.backends.slurm.cluster import SHARE_IT, Cluster, Job, Notes
from seatrial.spec.errors import Cause, InfraError
from seatrial.spec.events import Event, HostExit, Interrupted, Output, Phase, Reason, Started, Tick, Waiting
from seatrial.spec.workload import Workload

CHUNK_BYTES = 1 << 20
SETTLE_SECONDS = 70.0  # NFS may hide a file for 60 s
MAX_SUBMISSIONS, TICK_SECONDS = 3, 2.0
NO_FOLDER = 66  # job.sh's exit code
# Ticks are held back while scripts are being ended, but not for ever: a process may be stuck in a driver.
TICK_HOLD = timedelta(seconds=90)
_NEVER_STARTS = re.compile(
    r"Partition(Config|TimeLimit)|BadConstraints|Invalid(Account|QOS)|(Account|QOS)NotAllowed|QOSMin.*"
    r"|DependencyNeverSatisfied|(QOS|Assoc)Max.*Per(Job|Node)(Limit)?"
)
# The states in which Slurm has ended a job: the cause, what happened, and whether a new attempt may work.
_ENDED_BY_SLURM: dict[str, tuple[Cause, str, bool]] = {
    "PREEMPTED": ("preempted", "was preempted", True),
    "SUSPENDED": ("preempted", "was suspended, while its timeout runs on", True),
    "NODE_FAIL": ("node_lost", "lost a node", True),
    "BOOT_FAIL": ("node_lost", "got a node that did not boot", True),
    "CANCELLED": ("node_lost", "was cancelled in Slurm", True),
    "TIMEOUT": ("node_lost", "reached Slurm's time limit before its own", True),
    "DEADLINE": ("capacity", "did not start before its --deadline", False),
    "OUT_OF_MEMORY": ("out_of_memory", "was killed for using more memory than it asked for", False),
}
_FINAL = {*_ENDED_BY_SLURM, "COMPLETED", "FAILED"}


def fault_of(job: Job, has_started: bool) -> InfraError | None:
    """Return why Slurm has ended a job or will never start it, if it says so."""
    # With a grace time, a preempted job ends as FAILED, or even as COMPLETED.
    if ending := _ENDED_BY_SLURM.get("PREEMPTED" if job.was_preempted and job.state in _FINAL else job.state):
        return InfraError(f"job {job.id} {ending[1]}", ending[0], ending[2])
    if not has_started and _NEVER_STARTS.fullmatch(job.reason):
        fix = "ask for less, or change the target's partition, account or sbatch"
        return InfraError(f"job {job.id} can never start: {job.reason}; {fix}", "config")
    if job.state == "FAILED" and job.code == NO_FOLDER and not has_started:
        return InfraError(f"the first node of job {job.id} does not see its folder; {SHARE_IT}", "config")
    return None


def statuses_in(notes: Notes) -> dict[int, WorkerStatus]:
    """Return the status of each host that has started. An exit counts once its task has marked it as fetched."""
    statuses = {}
    for name, line in notes.items():
        with suppress(ValueError):  # another note, or a line that a signal has cut short
            host, status = int(name), parse_status(line.partition(" ")[2])
            if status.started:
                statuses[host] = status if status.fetched else replace(status, exit=None)
    return statuses


def _is_cut_off(status: WorkerStatus) -> bool:
    return bool(status.stop and status.stop[0] != "stopped")


class Monitor:
    def __init__(self, cluster: Cluster, workload: Workload, cursors: Mapping[str, str]) -> None:
        self._cluster, self._workload, self._hosts = cluster, workload, workload.test.replicas
        self._offsets = {log: int(cursor) for log, cursor in cursors.items()}
        self._notes: Notes = {}
        self._statuses: dict[int, WorkerStatus] = {}
        self._started: datetime | None = None
        self._ticked = datetime.fromtimestamp(0, UTC)
        self._exited: set[int] = set()
        self._reason = ""
        self._submissions = 0
        self._submitted = self._changed = self._waited = time.monotonic()

    async def events(self, submit: Callable[[], Awaitable[None]]) -> AsyncGenerator[Event]:
        with self._cluster.following(self._workload.name):
            while True:
                listing = self._cluster.listing  # before the notes, which are then complete for it
                try:
                    if not await self._look():
                        continue
                    if not self._started and len(self._statuses) == self._hosts:
                        self._started = min(each.started for each in self._statuses.values() if each.started)
                        yield Started(self._started, self._hosts)
                    if self._started:
                        async for output in self._outputs():
                            yield output
                except InfraError:  # an outage of the login node or of its disk, which is waited out
                    self._changed = time.monotonic()
                    continue
                for exit in self._exits():
                    yield exit
                if len(self._exited) == self._hosts:
                    return
                name = self._cluster.job_name(self._workload.name)
                jobs = listing.jobs.get(name, []) if listing.began > self._submitted else None
                try:
                    self._raise_if_over(jobs)
                    events = self._ticks() if self._started else await self._wait(jobs, submit)
                except InfraError as error:
                    yield Interrupted(datetime.now(UTC), error.cause, str(error), error.retry)
                    return
                for event in events:
                    yield event

    async def last_output(self) -> AsyncGenerator[Output]:
        """Yield the rest of the logs, until the scripts have ended."""
        with self._cluster.following(self._workload.name):
            while True:
                await self._look()
                async for output in self._outputs():
                    yield output
                if "ended" in self._notes or all(each.exit for each in self._statuses.values()):
                    return

    async def _look(self) -> bool:
        if (notes := await self._cluster.next_look(self._workload.name)) is None:
            return False
        if notes != self._notes:
            self._notes, self._changed = notes, time.monotonic()
            self._statuses |= statuses_in(notes)
        return True

    def _unread(self, host: int) -> int:
        log = self._statuses[host].logs.get("host")
        return max(0, log.size - self._offsets.get(f"host-{host}", 0)) if log else 0

    async def _outputs(self) -> AsyncGenerator[Output]:
        for host, status in self._statuses.items():
            log, file = f"host-{host}", f"{self._workload.name}/host-{host}.log"
            while count := min(self._unread(host), CHUNK_BYTES):
                offset = self._offsets.get(log, 0)
                read = f"dd if={file} iflag=skip_bytes,count_bytes skip={offset} count={count} bs=1M"
                if not (data := await self._cluster.files(f"{read} 2>/dev/null || :")):
                    break  # the shared folder does not show it yet
                self._offsets[log] = offset + len(data)
                at = min(status.logs["host"].written, status.now)  # the file server has its own clock
                yield Output(max(at, self._ticked, self._started or at), log, data, str(self._offsets[log]))

    def _exits(self) -> Iterator[HostExit]:
        for host, status in self._statuses.items() if self._started else ():
            is_due = not (host in self._exited or self._unread(host) or _is_cut_off(status))
            if is_due and (exit := status.exit):
                self._exited.add(host)
                phase: Phase = "run" if exit.phase == "run" else "setup"
                reason = cast("Reason | None", exit.reason)
                yield HostExit(exit.at, host, f"host-{host}", exit.code, phase, reason, exit.killed)

    def _raise_if_over(self, jobs: list[Job] | None) -> None:
        """Raise why the hosts will not all exit. `jobs` is None until Slurm has been asked."""
        name, claim, ended = self._workload.name, self._notes.get("claim"), self._notes.get("ended", "-")
        if "label" not in self._notes or "deleted" in self._notes:
            raise InfraError(f"{name} is gone: it was deleted, or never made", "node_lost", retry=True)
        cause, _, problem = ended.partition(" ")
        if cause in ("config", "capacity"):
            raise InfraError(f"job {claim}: {problem}", cast("Cause", cause))
        its = [job for job in jobs or () if job.id == claim or not claim]
        live = [job for job in its if job.state not in _FINAL]
        if faults := [fault for job in live or its if (fault := fault_of(job, bool(claim)))]:
            raise faults[0]
        if any(map(_is_cut_off, self._statuses.values())):
            problem = "it was sent SIGTERM, or suspended"
        has_left_slurm = jobs is not None and not live and bool(claim or its)
        if not (problem or has_left_slurm):
            self._changed = time.monotonic()
        # Slurm's word is awaited for the cause, but a controller that was killed may list a lost job for good.
        if (problem and has_left_slurm) or time.monotonic() - self._changed > SETTLE_SECONDS:
            problem = problem or "it is over, and not all its hosts were seen to end"
            raise InfraError(f"job {claim or its[0].id}: {problem}", "node_lost", retry=True)

    async def _wait(self, jobs: list[Job] | None, submit: Callable[[], Awaitable[None]]) -> list[Event]:
        reason, is_queued = self._reason or "submitted to Slurm", "claim" not in self._notes
        if not is_queued:
            reason = f"job {self._notes['claim']} is starting on its nodes"
        elif jobs:
            reason = f"job {jobs[0].id} is {jobs[0].state.lower()}: {jobs[0].reason}".removesuffix(": None")
        elif jobs == []:  # sbatch failed, or a controller that was killed has lost the job
            if self._submissions == MAX_SUBMISSIONS:
                raise InfraError(f"Slurm lost the job {MAX_SUBMISSIONS} times", "node_lost", retry=True)
            try:
                await submit()
                self._submissions += 1
            except InfraError as error:
                if not error.retry:
                    raise
                reason = str(error)
            self._submitted = time.monotonic()
        waiting = Waiting(self._workload.created_at, reason, is_queued)
        events: list[Event] = [waiting] if reason != self._reason else []
        self._reason = reason
        if time.monotonic() - self._waited > TICK_SECONDS:
            self._waited = time.monotonic()
            events.append(Tick(datetime.now(UTC)))
        return events

    def _ticks(self) -> list[Event]:
        """Time is what the slowest running node last wrote, so a node that is lost runs out no timeout."""
        assert self._started
        statuses, deadline = self._statuses.values(), self._started + self._workload.test.timeout
        if any(map(self._unread, self._statuses)) or any(map(_is_cut_off, statuses)):
            return []
        now = min(each.now for each in statuses if not each.exit)
        ending = [each.ended or (each.stop and each.stop[1]) for each in statuses if not each.exit]
        if timedelta(0) <= now - min([deadline, *filter(None, ending)]) < TICK_HOLD:
            return []
        ticks: list[Event] = [Tick(now)] if now > self._ticked else []
        self._ticked = max(self._ticked, now)
        return ticks
