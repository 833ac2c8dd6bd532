"""Start and stop one workload: request its hardware, log in and launch its scripts."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from seatrial.backends.google import GoogleError
from seatrial.backends.vms import worker
from seatrial.backends.vms.collect import collect
from seatrial.backends.vms.provider import ApiPauses, NotReady, Provider, Queued, Refused
from seatrial.backends.vms.ssh import Login, Unreachable
from seatrial.backends.vms.target import GpuVms, TpuVms
from seatrial.backends.vms.worker import Worker
from seatrial.retry import Pauses
from seatrial.spec.errors import InfraError
from seatrial.spec.events import Output
from seatrial.spec.workload import Workload

LOGIN_SECONDS, DRIVER_SECONDS = 600.0, 1200.0
# Of the 30 s that a cancelled run has left, this much may go before the delete is sent.
STOP_SECONDS = 10.0
TRAP_SECONDS = 1  # from the SIGTERM of scripts that have not ended to the request that deletes their VMs


class Job:
    def __init__(self, provider: Provider, target: TpuVms | GpuVms, workload: Workload, login: Login) -> None:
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
        await asyncio.gather(
            *(
                worker.start(shell, self.workload, self.options, secrets, host, len(shells))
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
            deleting.cancel()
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
            self._starting.cancel()
        await asyncio.gather(*filter(None, [self._starting, self._requesting]), return_exceptions=True)

    async def close(self) -> None:
        await self._cancel_start()
        for each in self.workers:
            each.close()


class _NoAnswer(NotReady):
    """The provider's API cannot be reached either, so the fault may be on our side."""
