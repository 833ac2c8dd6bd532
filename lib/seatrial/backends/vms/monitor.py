"""One workload on VMs: request its hardware, launch its scripts, keep the workers in step, and report their events."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from seatrial.backends.base import cancel_all
from seatrial.backends.google import GoogleError
from seatrial.backends.remote.supervisor import Exit, WorkerStatus
from seatrial.backends.vms import worker
from seatrial.backends.vms.provider import ApiPauses, NotReady, Provider, Queued, Refused, lost
from seatrial.backends.vms.ssh import Login, Unreachable
from seatrial.backends.vms.target import GpuVms, TpuVms
from seatrial.backends.vms.worker import GroupStatus, Worker, collect
from seatrial.retry import Pauses
from seatrial.spec.errors import InfraError
from seatrial.spec.events import Event, HostExit, Interrupted, Output, Phase, Reason, Started, Tick, Waiting
from seatrial.spec.stall import Silence, stall_limit
from seatrial.spec.workload import Workload

LOGIN_SECONDS, DRIVER_SECONDS = 600.0, 1200.0
# Of the 30 s that a cancelled run has left, this much may go before the delete is sent.
STOP_SECONDS = 10.0
TRAP_SECONDS = 1  # from the SIGTERM of scripts that have not ended to the request that deletes their VMs


class Launcher:
    def __init__(
        self, provider: Provider[Any], target: TpuVms | GpuVms, workload: Workload, login: Login
    ) -> None:
        self.workload, self.options = workload, target.options_for(workload.test)
        self.login = login
        self.workers: list[Worker] = []
        self.reason = ""  # why it has not started
        self.is_queued = False  # whether it is known, just now, not to have started
        self.refusal: Refused | None = None
        self.is_over = False
        self.deleted = False
        self._provider = provider
        self._secrets: Mapping[str, str] | None = None if workload.test.secrets else {}
        self._may_request = False
        self._requesting: asyncio.Task[None] | None = None
        self._starting: asyncio.Task[None] | None = None

    async def provision(self, secrets: Mapping[str, str]) -> None:
        self._secrets = secrets
        await self.login.key()  # so that a bad key takes no hardware
        if not self._may_request:
            self._may_request = True
            await self._request()
        self.starting()

    def starting(self) -> asyncio.Task[None]:
        """Return the background task that ends once all scripts have been started."""
        if not self._starting:
            self._starting = asyncio.create_task(self._start())
            self._starting.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._starting

    async def _request(self) -> None:
        # A request that was sent cannot be called back, so a delete must be able to wait for it.
        self._requesting = asyncio.create_task(self._provider.request(self.workload, self.login))
        try:
            await asyncio.shield(self._requesting)
            self.refusal = None
        except Refused as refusal:
            self.refusal = refusal

    async def _start(self) -> None:
        await self._await_hardware()
        pauses, driver = ApiPauses(), None
        while True:
            try:
                self.is_queued = False
                if await self._start_scripts():
                    return
                driver, pauses = driver or ApiPauses(), ApiPauses()  # installing it may restart the VM
                self.reason, self.is_queued = "the GPU driver is being installed", True
                if driver.waited > DRIVER_SECONDS:
                    fix = "install_driver needs a Deep Learning VM image"
                    raise InfraError(f"nvidia-smi still fails after {DRIVER_SECONDS:.0f} s; {fix}", "config")
            except (NotReady, Unreachable) as error:
                self.reason = f"logging in: {error}"
                if pauses.waited > LOGIN_SECONDS:
                    message = f"could not log in for {LOGIN_SECONDS:.0f} s: {error}"
                    raise InfraError(message, "network", retry=True) from None
                await pauses.pause()
                if not await self.provider_answers():
                    pauses.reset()
            else:
                await driver.pause()

    async def _await_hardware(self) -> None:
        pauses, refusals = ApiPauses(), Pauses(self._provider.backoff)
        deadline = self.workload.created_at + self.workload.test.queue_timeout
        while True:
            try:
                if self.refusal and datetime.now(UTC) < deadline:
                    self.reason, self.is_queued = str(self.refusal), True
                    await refusals.pause()
                    await self._provider.delete(self.workload.name, self.login)
                    await self._request()
                    continue
                if self.refusal:
                    raise self.refusal.with_traceback(None)
                return await self._find_workers()
            except NotReady:
                return None
            except Queued as queued:
                self.reason, self.is_queued = str(queued), True
                self.refusal = queued if isinstance(queued, Refused) and self._may_request else None
            except InfraError as error:
                if error.cause != "network":
                    raise
                self.reason, self.is_queued = str(error), False
            await pauses.pause()

    async def _find_workers(self) -> None:
        machines = await self._provider.machines(self.workload, self.login)
        machines = machines[:1] if self.options.all_workers is False else machines
        self.workers = self.workers or [Worker(machine, self.login) for machine in machines]
        for each, machine in zip(self.workers, machines, strict=False):
            each.machine = machine

    async def provider_answers(self) -> bool:
        """Refresh addresses and keys, and return whether the API answered. Raise if the VMs are lost."""
        try:
            await self._refresh()
        except _NoAnswer:
            return False
        except NotReady:
            pass
        return True

    async def _refresh(self) -> None:
        try:
            await self._find_workers()
        except Refused as refusal:
            raise InfraError(f"the VMs were lost: {refusal}", "node_lost", retry=True) from None
        except Queued as queued:
            raise NotReady(str(queued)) from None
        except InfraError as error:
            if error.cause == "network":
                raise _NoAnswer(str(error)) from None
            if isinstance(error, GoogleError) and self.workers:  # a 403 says nothing about the machines
                raise NotReady(str(error)) from None
            raise

    async def _start_scripts(self) -> bool:
        """Start the scripts, or return False if the GPU driver is not ready."""
        if not self.workers:
            await self._refresh()
        opened = await asyncio.gather(*(each.shell() for each in self.workers), return_exceptions=True)
        shells = []
        for host, shell in enumerate(opened):
            if isinstance(shell, BaseException):
                raise Unreachable(f"worker {host}: {shell}") if isinstance(shell, Unreachable) else shell
            shells.append(shell)
        statuses = await asyncio.gather(*map(worker.read_status, shells))
        if all(status.started for status in statuses):
            return True
        if self.options.install_driver and await shells[0].request("driver") != b"yes":
            return False
        if (secrets := self._secrets) is None:
            raise NotReady("the process that has the test's secrets has not started it")
        if workdir := self.workload.workdir:  # to all first, so that they start together
            archive = await asyncio.to_thread(Path(workdir.archive).read_bytes)
            await asyncio.gather(*(worker.unpack(shell, archive, host) for host, shell in enumerate(shells)))
        coordinator = f"{self.workers[0].machine.internal_address}:{int(await shells[0].request('port'))}"
        await asyncio.gather(
            *(
                worker.start(shell, self.workload, self.options, secrets, host, len(shells), coordinator)
                for host, shell in enumerate(shells)
            )
        )
        return True

    async def last_output(self, cursors: Mapping[str, str], is_ours: bool) -> AsyncGenerator[Output]:
        """End the scripts, and yield the rest of their logs. VMs that `is_ours` are deleted meanwhile."""
        self.deleted = True
        await self._cancel_start()
        running = dict(enumerate(self.workers if self.login.has_worked and not self.is_over else ()))
        offsets = {host: int(cursors.get(f"host-{host}", 0)) for host in running}

        async def read(host: int) -> bytes:
            with suppress(Unreachable, InfraError):
                shell = await running.pop(host).shell()
                await shell.request("note", "stop", "deleted")
                status = await worker.read_status(shell)
                unread = status.logs["host"].size - offsets[host] if "host" in status.logs else 0
                data = await worker.read(shell, "host", offsets[host], min(unread, 1 << 18))
                if len(data) < unread or (status.alive and not status.exit):
                    running[host] = self.workers[host]
                return data
            return b""

        async def delete() -> None:
            await asyncio.sleep(TRAP_SECONDS)
            if is_ours and not (self.options.collect or self.options.teardown):  # `stop` waits for those
                await self._provider.delete(self.workload.name, self.login)

        deleting = asyncio.create_task(delete())
        try:
            while hosts := list(running):
                for host, data in zip(hosts, await asyncio.gather(*map(read, hosts)), strict=True):
                    offsets[host] += len(data)
                    yield Output(datetime.now(UTC), f"host-{host}", data, str(offsets[host]))
                await asyncio.sleep(0.02)
        finally:
            await cancel_all([deleting])
            await asyncio.gather(deleting, return_exceptions=True)

    async def stop(self) -> None:
        """Prepare for a delete: start nothing more, and give `collect` and `teardown` a short while."""
        self.deleted = True
        await self._cancel_start()
        if self.login.has_worked and not self.is_over and (self.options.collect or self.options.teardown):
            with suppress(TimeoutError):
                async with asyncio.timeout(STOP_SECONDS):
                    await asyncio.gather(*map(self._stop_worker, self.workers))
        await self.close()

    async def _stop_worker(self, each: Worker) -> None:
        with suppress(Exception):  # whatever goes wrong, the delete must follow
            shell = await each.shell()
            await shell.request("note", "stop", "deleted")
            while (status := await worker.read_status(shell)).alive or status.has_files:
                if status.has_files:
                    await collect(shell, self.workload.output)
                await asyncio.sleep(0.05)

    async def _cancel_start(self) -> None:
        if self._starting:
            await cancel_all([self._starting])
        if self._requesting:
            await asyncio.gather(self._requesting, return_exceptions=True)

    async def close(self) -> None:
        await self._cancel_start()
        for each in self.workers:
            each.close()


class _NoAnswer(NotReady):
    """The provider's API cannot be reached either, so the fault may be on our side."""


ROUND_BYTES, MIN_CHUNK_BYTES = 1 << 20, 64 << 10
# The shortest and the longest time between ticks. A worker reports a change sooner.
TICK_SECONDS, QUIET_SECONDS = 0.5, 20.0
UNREACHABLE_SECONDS = 600.0
# Ticks are held back while scripts are being ended, but not for ever: a process may be stuck in a driver.
TICK_HOLD = timedelta(seconds=90)


@dataclass
class _Snapshot:
    status: WorkerStatus
    data: dict[str, bytes]  # the next bytes of each of its logs


class Monitor:
    def __init__(self, job: Launcher, cursors: Mapping[str, str]) -> None:
        self._job, self._test = job, job.workload.test
        self._offsets = {log: int(cursor) for log, cursor in cursors.items()}
        self._started: datetime | None = None
        self._ticked = datetime.fromtimestamp(0, UTC)
        self._stall = stall_limit(self._test.stall_timeout, job.workload.learnt_stall)
        self._silence = Silence()
        self._exits: dict[int, Exit] = {}  # those that have been reported
        self._statuses: dict[int, WorkerStatus] = {}  # the latest
        self._must_collect = bool(job.options.collect)
        self._changed = self._printed = time.monotonic()

    async def events(self) -> AsyncGenerator[Event]:
        try:
            for part in (self._wait, self._run):
                async with aclosing(part()) as events:
                    async for event in events:
                        yield event
        except InfraError as error:
            # A VM that is lost during teardown takes nothing from a pass.
            if self._must_collect or not self._has_passed:
                yield Interrupted(datetime.now(UTC), error.cause, str(error), error.retry)
        self._job.is_over = True

    @property
    def _has_passed(self) -> bool:
        return 0 < sum(not exit.failed for exit in self._exits.values()) == len(self._job.workers)

    async def _wait(self) -> AsyncGenerator[Event]:
        job, reported = self._job, ""
        starting = job.starting()
        while not starting.done():
            if job.reason != reported:
                yield Waiting(
                    job.workload.created_at, reported := job.reason, job.is_queued and not job.workers
                )
            if job.is_queued:
                yield Tick(datetime.now(UTC))
            waited = time.monotonic() - self._changed
            await asyncio.wait([starting], timeout=min(max(TICK_SECONDS, waited / 10), QUIET_SECONDS / 2))
        if starting.cancelled():
            raise lost(job.workload.name)
        starting.result()

    async def _run(self) -> AsyncGenerator[Event]:
        job, down, ticked = self._job, None, 0.0
        self._changed = time.monotonic()
        while True:
            if job.deleted:
                raise lost(job.workload.name)
            try:
                polls = map(self._snapshot, range(len(job.workers)))
                snapshots = await asyncio.gather(*polls, return_exceptions=True)
                seen = {
                    host: snapshot
                    for host, snapshot in enumerate(snapshots)
                    if isinstance(snapshot, _Snapshot)
                }
                group = GroupStatus([snapshot.status for snapshot in seen.values()])
                if error := next((each for each in snapshots if isinstance(each, BaseException)), None):
                    for output in self._outputs(seen, group) if self._started else ():
                        yield output
                    raise error
                down, reported = None, len(self._exits)
                for event in self._events_from(seen, group):
                    yield event
                for event in await self._collect(group.statuses[0]):
                    yield event
                acted = await self._coordinate(group)
            except Unreachable as error:
                await self._wait_out(error, down := down or ApiPauses())
                continue
            if any(self._is_behind(host, snapshot.status) for host, snapshot in seen.items()):
                continue
            ending = group.ending_since(self._test.timeout)
            stuck = ending and group.now - ending > TICK_HOLD
            has_failed = any(exit.failed for exit in self._exits.values())
            if all(status.done for status in group.statuses) or (stuck and has_failed):
                break
            if acted or len(self._exits) > reported:
                self._changed = time.monotonic()
            elif (not ending or stuck) and time.monotonic() - ticked >= TICK_SECONDS:
                self._ticked, ticked = group.now, time.monotonic()
                yield Tick(group.now)
            await self._wait_for_change()
        if not self._has_passed:
            await job.provider_answers()  # scripts fail as their VM, or another slice, is taken away
        if infra_reason := group.infra_reason(bool(self._test.setup)):
            raise InfraError(infra_reason, retry=True)
        if group.stalled_at:
            yield Tick(group.stalled_at)

    def _pause(self) -> float:
        """Return the seconds until the next poll, which grow while nothing happens."""
        now, stall = time.monotonic(), self._stall
        longest = min(QUIET_SECONDS, stall.limit.total_seconds() / 10) if stall else QUIET_SECONDS
        return min(longest, 0.02 + (now - self._changed) / 2, max(1, now - self._printed))

    async def _wait_for_change(self) -> None:
        workers = [each for host, each in enumerate(self._job.workers) if not self._is_finished(host)]
        shells = [shell for each in workers if (shell := each.open_shell)]
        watches = [asyncio.create_task(shell.wait_for_change()) for shell in shells]
        try:
            if watches:  # else the next poll finds out why there are none
                await asyncio.wait(watches, timeout=self._pause(), return_when=asyncio.FIRST_COMPLETED)
        finally:
            for watch in watches:
                watch.cancel()

    async def _snapshot(self, host: int) -> _Snapshot:
        if self._is_finished(host):
            return _Snapshot(self._statuses[host], {})
        try:
            shell = await self._job.workers[host].shell()
            status = self._checked(host, await worker.read_status(shell))
            chunk, data = max(MIN_CHUNK_BYTES, ROUND_BYTES // len(self._job.workers)), {}
            for name, log in status.logs.items():
                offset = self._offsets.get(f"{name}-{host}", 0)
                data[name] = await worker.read(shell, name, offset, min(chunk, log.size - offset))
        except Unreachable as error:
            if host in self._exits and len(self._exits) < len(self._job.workers):  # the others go on
                return _Snapshot(replace(self._statuses[host], logs={}), {})
            raise Unreachable(f"worker {host}: {error}") from None
        self._statuses[host] = status
        return _Snapshot(status, data)

    def _is_finished(self, host: int) -> bool:
        status = self._statuses.get(host)
        return bool(status and status.done and not self._is_behind(host, status))

    def _checked(self, host: int, status: WorkerStatus) -> WorkerStatus:
        """Return the worker's status, or raise `InfraError` if it shows that the worker is lost."""
        if not status.started or (status.stop and status.stop[0] == "deleted"):
            raise lost(self._job.workload.name)
        for name in ("host", "teardown"):
            if self._offsets.get(f"{name}-{host}", 0) > (log.size if (log := status.logs.get(name)) else 0):
                raise InfraError(f"worker {host} has lost its log: it was wiped", "node_lost", retry=True)
        passed = status.exit and not status.exit.failed
        if status.exit and passed and status.exit.phase != "run":
            raise InfraError(f"worker {host} ended without starting the run", "node_lost", retry=True)
        if status.alive or status.done:
            return status
        if passed and (status.aside or host or not self._must_collect):
            return replace(status, done=True)  # only teardown was cut short
        message = f"worker {host} restarted, or the process that watches its scripts was killed"
        raise InfraError(message, "node_lost", retry=True)

    def _events_from(self, seen: dict[int, _Snapshot], group: GroupStatus) -> Iterator[Event]:
        if not self._started:
            self._started = group.started
            yield Started(self._started, len(seen))
        yield from self._outputs(seen, group)
        if (
            self._stall
            and self._silence.length(self._started, group.resumed) > timedelta(0)
            and not self._exits
        ):
            # Waiting for the flow is no silence of the test's.
            self._silence.add(self._started, group.resumed)
            yield Output(group.resumed, "host-0", b"", str(self._offsets.get("host-0", 0)))
        for host, status in enumerate(group.statuses):
            exit, log = status.exit, f"host-{host}"
            unread = "host" in status.logs and self._offsets.get(log, 0) < status.logs["host"].size
            # A stalled exit is not reported, since the engine checks no timeout once all hosts have exited.
            if not exit or host in self._exits or unread or exit.reason == "stalled":
                continue
            self._exits[host] = exit
            reason: Reason | None = "deadline" if exit.reason == "deadline" else "stopped"
            phase: Phase = "run" if exit.phase == "run" else "setup"
            yield HostExit(exit.at, host, log, exit.code, phase, reason if exit.reason else None, exit.killed)

    def _outputs(self, seen: dict[int, _Snapshot], group: GroupStatus) -> Iterator[Output]:
        assert self._started
        stalled = group.stalled_at
        for host, snapshot in seen.items():
            for name, data in snapshot.data.items():
                log, at = f"{name}-{host}", max(snapshot.status.logs[name].written, self._started)
                if data:
                    # Output while stopping, or from teardown, does not undo a stall.
                    at = self._started if stalled else max(at, self._ticked)
                    self._offsets[log] = self._offsets.get(log, 0) + len(data)
                    self._printed = time.monotonic()
                    yield Output(at, log, data, str(self._offsets[log]))
                self._silence.add(self._started, at, data if name == "host" else b"")

    def _is_behind(self, host: int, status: WorkerStatus) -> bool:
        return any(self._offsets.get(f"{name}-{host}", 0) < log.size for name, log in status.logs.items())

    async def _coordinate(self, group: GroupStatus) -> bool:
        """Stop the workers, or release them from set-up. Return whether any was sent a request."""
        running = [host for host, status in enumerate(group.statuses) if not (status.exit or status.stop)]
        is_stalled = self._silence.exceeds(self._stall, group.started, group.now)
        if group.failed_at:
            order = ("stop", "stalled" if group.stalled_at else "stopped")
        elif group.awaits_release:
            order = ("go", "yes")
        elif is_stalled and not group.ending_since(self._test.timeout):
            order = ("stop", "stalled")
        else:
            return False
        for host in running:
            await (await self._job.workers[host].shell()).request("note", *order)
        return bool(running)

    async def _collect(self, status: WorkerStatus) -> list[Output]:
        notes = []
        if status.has_files and self._must_collect:
            try:
                await collect(await self._job.workers[0].shell(), self._job.workload.output)
            except OSError as error:
                message = f"could not store what collect found: {error}"
                reads_files = any(source.path for source in self._test.metrics)
                if reads_files and status.exit and not status.exit.failed:  # it would fail for want of them
                    raise InfraError(message) from error
                if not self._offsets.get("collect"):
                    notes.append(Output(self._started or status.now, "collect", f"{message}\n".encode(), "1"))
        self._must_collect &= not (status.aside or status.done)
        return notes

    async def _wait_out(self, error: Unreachable, down: ApiPauses) -> None:
        if not await self._job.provider_answers():
            down.reset()
        if down.waited > UNREACHABLE_SECONDS:
            message = f"no contact for {UNREACHABLE_SECONDS:.0f} s with {error}"
            raise InfraError(message, "node_lost", retry=True)
        await down.pause()
