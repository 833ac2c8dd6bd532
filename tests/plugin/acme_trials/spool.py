"""A target in the manner of a batch system: each job is a folder in a spool, and job.py runs it."""

import asyncio
import json
import shlex
import shutil
import socket
import sys
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal
from uuid import uuid4

from seatrial import Backend, HostExit, Interrupted, Output, Resource, Started, Target, Tick

JOB = Path(__file__).with_name("job.py")


class Spool(Target):
    kind: Literal["spool"] = "spool"
    folder: str
    nodes: int = 4

    def problems(self, test):
        if test.replicas > self.nodes:
            yield f"the spool has {self.nodes} nodes; lower replicas"

    def grants(self):
        yield f'setfacl -m "u:$ACCOUNT:rwx" {shlex.quote(self.folder)}'

    def backend(self, site):
        return SpoolBackend(Path(self.folder, site.name))


class SpoolBackend(Backend):
    def __init__(self, root):
        self.root = root

    def render(self, workload):
        test = workload.test
        scripts = {phase: script for phase, script in (("setup", test.setup), ("run", test.run)) if script}
        timeout = test.timeout.total_seconds()
        return [{"hosts": test.replicas, "scripts": scripts, "env": workload.env, "timeout": timeout}]

    async def provision(self, workload, secrets):
        job, draft = self.root / workload.name, self.root / f".{uuid4()}"
        draft.mkdir(parents=True)
        (draft / "labels").write_text(Resource.of(workload).model_dump_json())
        (draft / "running").touch()
        try:
            draft.rename(job)
        except OSError:  # it exists
            shutil.rmtree(draft)
            return
        [request] = self.render(workload)
        with socket.create_server(("127.0.0.1", 0)) as free:
            request["env"] |= secrets | {"SEATRIAL_COORDINATOR": f"127.0.0.1:{free.getsockname()[1]}"}
        request["archive"] = workload.workdir and workload.workdir.archive
        Path(workload.output).mkdir(parents=True, exist_ok=True)
        process = await asyncio.create_subprocess_exec(
            sys.executable, JOB, job, stdin=asyncio.subprocess.PIPE, start_new_session=True
        )
        await process.communicate(json.dumps(request).encode())

    async def follow(self, workload, cursors):
        job, hosts = self.root / workload.name, workload.test.replicas
        offsets, running = {log: int(cursor) for log, cursor in cursors.items()}, set(range(hosts))
        with suppress(FileNotFoundError):
            while not (job / "started").exists() and (job / "labels").stat():
                await asyncio.sleep(0.02)
            yield Started(modified(job / "started"), hosts)
            while running:
                now = datetime.now(UTC)
                for host in sorted(running):
                    log, exit = f"host-{host}", job / f"exit-{host}"
                    has_exited = exit.exists()
                    with (job / log).open("rb") as file:
                        file.seek(offsets.get(log, 0))
                        while data := file.read(1 << 16):
                            offsets[log] = file.tell()
                            yield Output(modified(job / log), log, data, str(file.tell()))
                    if has_exited:
                        running.remove(host)
                        code, phase, reason, killed = json.loads(exit.read_text())
                        at = modified(job / f"ended-{host}")
                        yield HostExit(at, host, log, code, phase, reason, tuple(killed))
                if running and not any((job / f"ended-{host}").exists() for host in running):
                    yield Tick(now)
                await asyncio.sleep(0.05)
            return
        yield Interrupted(datetime.now(UTC), "node_lost", "the job is not in the spool", retry=True)

    async def keep(self, workload, until):
        return [shlex.join(["env", "-C", str(self.root / workload.name), "bash"])]

    async def stop(self, workload, cursors):
        job = self.root / workload.name
        await self._end(job)
        for log in job.glob("host-*"):
            data = log.read_bytes()
            yield Output(modified(log), log.name, data[int(cursors.get(log.name, 0)) :], str(len(data)))

    async def delete(self, name):
        await self._end(self.root / name)
        shutil.rmtree(self.root / name, ignore_errors=True)

    async def _end(self, job):
        with suppress(FileNotFoundError):
            (job / "deleted").touch()
        while (job / "running").exists():
            await asyncio.sleep(0.02)

    async def owned(self):
        return [Resource.model_validate_json(each.read_text()) for each in self.root.glob("[!.]*/labels")]


def modified(path):
    return datetime.fromtimestamp(path.stat().st_mtime, UTC)
