"""The backend for TPU VMs and GPU VMs."""

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from datetime import datetime
from typing import Any

from seatrial.backends.base import Finding, Request, Resource, finding_for
from seatrial.backends.google import Google
from seatrial.backends.vms import ssh
from seatrial.backends.vms.gpu import ExistingVm, Gpus
from seatrial.backends.vms.monitor import Launcher, Monitor
from seatrial.backends.vms.provider import NotReady, Provider, Queued
from seatrial.backends.vms.ssh import LoadSecret, Login
from seatrial.backends.vms.target import GpuVms, TpuVms
from seatrial.backends.vms.tpu import Tpus
from seatrial.spec.errors import BadInput, InfraError
from seatrial.spec.events import Event, Output
from seatrial.spec.names import slug
from seatrial.spec.workload import Workload


class VmBackend:
    def __init__(self, site: str, target: TpuVms | GpuVms, google: Google, load_secret: LoadSecret) -> None:
        self._target, self._google, self._load_secret = target, google, load_secret
        self._provider = _provider_for(site, target, google)
        self._jobs: dict[str, Launcher] = {}

    def render(self, workload: Workload) -> list[Request]:
        key = f"{self._target.ssh_user}:ssh-ed25519 (a new key) {workload.name}"
        return [self._provider.render(workload, "" if self._target.os_login_key else key)]

    async def provision(self, workload: Workload, secrets: Mapping[str, str]) -> None:
        await self._job(workload).provision(secrets)

    def follow(self, workload: Workload, cursors: Mapping[str, str]) -> AsyncGenerator[Event]:
        return Monitor(self._job(workload), cursors).events()

    async def interrupt(self, workload: Workload, host: int) -> bool:
        test, fix = workload.test, "run it on a GKE cluster or the local target"
        raise BadInput(f"test {test.id!r}: a host cannot be interrupted on the VMs of {test.target!r}; {fix}")

    async def keep(self, workload: Workload, until: datetime) -> list[str]:
        """Neither API can set a time limit on a running VM, so the janitor ends it."""
        job = self._job(workload)
        await job.stop()
        try:
            return await ssh.save(job.login, await self._provider.machines(workload, job.login))
        except (NotReady, Queued) as error:
            raise InfraError(f"its VMs are not ready: {error}") from None

    def _job(self, workload: Workload) -> Launcher:
        if workload.name not in self._jobs:
            self._jobs[workload.name] = Launcher(
                self._provider, self._target, workload, self._login(workload.name)
            )
        return self._jobs[workload.name]

    def _login(self, name: str) -> Login:
        return Login(self._target, name, self._load_secret)

    def stop(self, workload: Workload, cursors: Mapping[str, str]) -> AsyncGenerator[Output]:
        return self._job(workload).last_output(cursors, is_ours=not getattr(self._target, "instance", None))

    async def delete(self, name: str) -> None:
        if slug(name, 63) != name:
            return  # no workload has such a name, and as a path it could mean something else
        if job := self._jobs.pop(name, None):
            await job.stop()
        await self._provider.delete(name, job.login if job else self._login(name))
        ssh.remove(name)

    async def owned(self) -> list[Resource]:
        # One that was refused will ask again, so it keeps its share of the target's capacity.
        waiting = {name: Resource.of(job.workload) for name, job in self._jobs.items() if job.refusal}
        return list((waiting | {each.name: each for each in await self._provider.owned()}).values())

    async def release_idle(self, dry_run: bool = False) -> list[str]:
        return []  # workloads share nothing

    async def check(self, workloads: Sequence[Workload]) -> list[Finding]:
        findings = await self._provider.check(workloads)
        if secret := self._target.os_login_key:
            findings.append(await finding_for(f"OS Login key {secret}", self._login("").key(), "correct it"))
        return findings

    async def close(self) -> None:
        jobs, self._jobs = self._jobs, {}
        await asyncio.gather(*(job.close() for job in jobs.values()))
        await self._google.close()


def _provider_for(site: str, target: TpuVms | GpuVms, google: Google) -> Provider[Any]:
    if isinstance(target, TpuVms):
        return Tpus(site, target, google)
    return ExistingVm(site, target, google) if target.instance else Gpus(site, target, google)
