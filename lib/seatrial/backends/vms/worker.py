"""The requests that requests.sh answers: start scripts, read the workers' status, and copy the files of `collect`."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from tempfile import NamedTemporaryFile

from seatrial import storage
from seatrial.backends.remote.supervisor import WorkerStatus, parse_status
from seatrial.backends.vms.ssh import Login, Machine, Shell
from seatrial.spec.errors import InfraError
from seatrial.spec.options import VmOptions
from seatrial.spec.workload import Workload

UPLOAD_BYTES = 1 << 20  # in one request, which has a time limit


class Worker:
    """One VM. Its shell is opened on first use, and again after a disconnection."""

    def __init__(self, machine: Machine, login: Login) -> None:
        self.machine, self._login = machine, login
        self._shell: Shell | None = None
        self._opening = asyncio.Lock()

    async def shell(self) -> Shell:
        async with self._opening:
            if not (shell := self.open_shell):
                self.close()
                shell = self._shell = await Shell.open(self.machine, self._login)
            return shell

    @property
    def open_shell(self) -> Shell | None:
        return self._shell if self._shell and self._shell.is_open else None

    def close(self) -> None:
        shell, self._shell = self._shell, None
        if shell:
            shell.close()


async def read_status(shell: Shell) -> WorkerStatus:
    return parse_status((await shell.request("look")).decode())


async def start(
    shell: Shell,
    workload: Workload,
    options: VmOptions,
    secrets: Mapping[str, str],
    host: int,
    hosts: int,
    coordinator: str,
) -> None:
    """Start the scripts on a worker, unless they have been started."""
    test = workload.test
    place = {"SEATRIAL_HOST_INDEX": str(host), "SEATRIAL_HOST_COUNT": str(hosts)}
    place["SEATRIAL_COORDINATOR"] = coordinator
    if test.hardware and test.hardware.kind == "tpu":
        node = f"-{host * test.replicas // hosts}" if test.replicas > 1 else ""
        place["SEATRIAL_TPU_NAME"] = workload.name + node
    env = {"PYTHONUNBUFFERED": "1"} | workload.env | place | dict(secrets)
    patterns = (options.collect or ()) if host == 0 else ()
    scripts = [test.setup or "", test.run, options.teardown or ""]
    fields = [*scripts, *(f"{name}={value}" for name, value in env.items()), *patterns]
    timeout = test.timeout // timedelta(microseconds=1)
    if reply := await shell.request("start", timeout, hosts, len(env), len(patterns), fields=fields):
        mount = reply.decode(errors="replace").removeprefix("full ")
        raise InfraError(f"the disk is full at {mount} on worker {host}; free some space there", "config")


async def unpack(shell: Shell, archive: bytes, host: int) -> None:
    """Upload a workdir and unpack it, unless the scripts have been started."""
    for offset in range(0, len(archive), UPLOAD_BYTES):
        data = archive[offset : offset + UPLOAD_BYTES]
        await shell.request("upload", offset, len(data), data=data)
    if reply := await shell.request("unpack"):
        why = reply.decode(errors="replace")
        raise InfraError(f"the workdir cannot be unpacked on worker {host}: {why}", "config")


async def read(shell: Shell, file: str, offset: int, length: int) -> bytes:
    return await shell.request("read", file, offset, length, length=length) if length else b""


# A running, connected flow reaches all workers within this time.
PROMPT = timedelta(seconds=30)


@dataclass(frozen=True)
class GroupStatus:
    statuses: list[WorkerStatus]

    @property
    def now(self) -> datetime:
        """The time up to which all running workers have been read. An ended worker's status may be old."""
        running = (status.now for status in self.statuses if not status.exit)
        return min(running, default=max(status.now for status in self.statuses))

    @property
    def _starts(self) -> list[datetime]:
        return [status.started for status in self.statuses if status.started]

    @property
    def _releases(self) -> list[datetime]:
        return [status.released for status in self.statuses if status.released]

    @property
    def started(self) -> datetime:
        return min(self._starts)

    @property
    def resumed(self) -> datetime:
        """The last time at which a worker stopped waiting for the flow."""
        return max(self._starts + self._releases)

    @property
    def failed_at(self) -> datetime | None:
        return min((each.exit.at for each in self.statuses if each.exit and each.exit.failed), default=None)

    @property
    def awaits_release(self) -> bool:
        return all(status.ready for status in self.statuses) and len(self._releases) < len(self.statuses)

    @property
    def stalled_at(self) -> datetime | None:
        stops = [each.stop for each in self.statuses if not each.exit or each.exit.reason == "stalled"]
        return max((stop[1] for stop in stops if stop and stop[0] == "stalled"), default=None)

    def ending_since(self, timeout: timedelta) -> datetime | None:
        """Return when scripts began to be stopped. A tick after that could cut `collect` short."""
        deadline = self.started + timeout
        times = [status.stop[1] for status in self.statuses if status.stop and not status.exit]
        times += [status.ended for status in self.statuses if status.ended and not status.exit]
        times += [deadline for status in self.statuses if not status.exit and status.now >= deadline]
        if not times and self.stalled_at:
            return self.now  # teardown has a limit of its own
        return min(times, default=None)

    def infra_reason(self, has_setup: bool) -> str | None:
        """Return why a failure is not the test's fault: the flow was absent when workers needed it."""
        if not (failed := self.failed_at):
            return None
        if runs := self._releases if has_setup else self._starts:
            last = max(runs) if len(runs) == len(self.statuses) else failed
            if (apart := min(last, failed) - min(runs)) > PROMPT:
                return f"the workers began the run at least {apart.total_seconds():.0f} s apart"
        if not any(each.exit and each.exit.reason == "deadline" for each in self.statuses):
            return None
        idle = max(self._starts) - self.started
        ready = [status.ready for status in self.statuses if status.ready]
        if len(ready) == len(self.statuses):
            if not self._releases:
                return "set-up ended, and no flow was there to start the run"
            idle += min(self._releases) - max(ready)
        return (
            f"{idle.total_seconds():.0f} s of the timeout went on waiting for the flow"
            if idle > PROMPT
            else None
        )


CHUNK_BYTES = 16 << 20
MAX_MANIFEST_BYTES = 16 << 20


def place_of(path: str) -> str:
    """Return a safe path in the output folder for a file that the VM has named."""
    inside = "/".join(part for part in path.split("/") if part not in ("", ".", "..")) or "unnamed"
    return "".join(char if char.isprintable() else "_" for char in inside)


async def collect(shell: Shell, output: str) -> None:
    """Download the files. It is idempotent, and raises OSError if the output cannot be written."""
    length = min(int(await shell.request("size", "manifest")), MAX_MANIFEST_BYTES)
    paths = (await read(shell, "manifest", 0, length)).decode(errors="replace").split("\0")[:-1]
    for place, number in {place_of(path): number for number, path in enumerate(paths)}.items():
        file = f"files/{number}"
        size = int(await shell.request("size", file))
        with NamedTemporaryFile() as copy:
            for offset in range(0, size, CHUNK_BYTES):
                data = await read(shell, file, offset, min(CHUNK_BYTES, size - offset))
                await asyncio.to_thread(storage.append, copy.name, data)
            await asyncio.to_thread(storage.upload, copy.name, output + place)
    await shell.request("note", "fetched", "yes")
