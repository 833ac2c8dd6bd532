"""The backend for Slurm. A workload is a folder that the nodes share, and the job that claims it."""

import asyncio
import math
import re
import shlex
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing, suppress
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from uuid import uuid4

from seatrial.backends.base import Backend, Finding, Request, Resource, finding_for
from seatrial.backends.remote.ssh import LoadSecret
from seatrial.backends.remote.supervisor import with_supervisor
from seatrial.backends.slurm.cluster import SHARE_IT, Cluster, Notes
from seatrial.backends.slurm.monitor import Monitor, statuses_in
from seatrial.backends.slurm.shell import login_of
from seatrial.backends.slurm.target import Slurm
from seatrial.retry import Backoff, with_retries
from seatrial.spec.errors import InfraError, is_retryable, suggest
from seatrial.spec.events import Event, Output
from seatrial.spec.names import repository, slug
from seatrial.spec.workload import Workload

HERE = Path(__file__).parent
OUTAGE = Backoff(first=2, longest=10, seconds=120)
# Slurm's time limit is only the last resort, so it leaves this much to start, and more to pull an image.
START_TIME, PULL_TIME = timedelta(minutes=2), timedelta(minutes=15)
PROBE_SECONDS = 30
_EVERY_JOB = ("--no-requeue", "--export=ALL", "--chdir=/", "--output=/dev/null")


def minutes_for(workload: Workload) -> int:
    limit = workload.test.timeout + workload.extra_time + (PULL_TIME if workload.image else START_TIME)
    return math.ceil(limit / timedelta(minutes=1))


def container_for(workload: Workload, target: Slurm) -> list[str]:
    """Return what follows srun's own options to put a task in the test's image."""
    if not (image := workload.image):
        return []
    folder = target.folder
    if digest := image.partition("@")[2]:  # Apptainer refuses a tag beside it
        image = f"{repository(image)}@{digest}"
    if target.containers == "apptainer":
        resource = workload.test.hardware and workload.test.hardware.resource
        gpus = {"nvidia.com/gpu": ["--nv"], "amd.com/gpu": ["--rocm"]}.get(resource or "", [])
        return ["apptainer", "exec", *gpus, "--bind", folder, f"docker://{image}"]
    # Both enroot 3 and 4 read REGISTRY#PATH:DIGEST.
    image = re.sub(r"^([^/]*[.:][^/]*|localhost)/", r"\1#", image.replace("@", ":"))
    return [f"--container-image={image}", f"--container-mounts={folder}:{folder}"]


def partition_problem(workload: Workload, target: Slurm, partitions: str) -> str | None:
    """Return why a job can never start in its partition, given what `scontrol show partition` prints."""
    rows = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in partitions.splitlines()]
    known = {row["PartitionName"]: row for row in rows if "PartitionName" in row}
    name = target.partition or next((name for name, row in known.items() if row["Default"] == "YES"), None)
    if not (name and known):
        return None  # they may be private, or a plug-in may choose one
    if name not in known:
        return f"Slurm has no partition {name!r}; {suggest(name, known)}"
    row, nodes = known[name], workload.test.replicas
    has_qos = any(option.startswith("--qos") for option in target.sbatch)  # which may lift the limits
    limits = [row["TotalNodes"]] if has_qos else [row["TotalNodes"], row["MaxNodes"]]
    if nodes > (most := min(int(limit) for limit in limits if limit.isdigit())):
        return f"it needs {nodes} nodes, and partition {name!r} gives {most}; lower replicas"
    if not has_qos and (limit := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):\d+", row["MaxTime"])):
        days, hours, minutes = (int(part or 0) for part in limit.groups())
        if (needed := minutes_for(workload)) > (most := (days * 24 + hours) * 60 + minutes):
            fix = f"shorten the timeout{' or --keep' * bool(workload.keep)} by {needed - most} min"
            return f"it needs {needed} min with its start, and partition {name!r} gives {most}; {fix}"
    return None


class SlurmBackend(Backend):
    def __init__(self, site: str, target: Slurm, load_secret: LoadSecret) -> None:
        self._target, self._cluster = target, Cluster(site, target, load_secret)
        self._partitions: str | None = None
        self._reading_partitions = asyncio.Lock()

    def render(self, workload: Workload) -> list[Request]:
        test = workload.test
        scripts = ({"setup": test.setup} if test.setup else {}) | {"run": test.run}
        job = {"kind": "SlurmJob", "command": self._sbatch(workload), "scripts": scripts}
        return [job | {"env": _variables(workload), "secrets": list(test.secrets)}]

    def _resources(self, workload: Workload) -> list[str]:
        target, test = self._target, workload.test
        named = {"partition": target.partition, "account": target.account}
        named |= {"gres": test.hardware.gres if test.hardware else None, "nodes": str(test.replicas)}
        options = [f"--{name}={value}" for name, value in named.items() if value]
        return [*target.sbatch, *options, "--ntasks-per-node=1"]

    def _sbatch(self, workload: Workload) -> list[str]:
        folder, minutes = f"{self._cluster.root}/{workload.name}", minutes_for(workload)
        start_by = int(workload.expires_at.timestamp()) - 60 * minutes
        options = [f"--job-name={self._cluster.job_name(workload.name)}", f"--time={minutes}", *_EVERY_JOB]
        script = f"{folder}/job.sh {folder} {workload.test.replicas} {start_by} {int(bool(workload.keep))}"
        container = container_for(workload, self._target)
        return ["sbatch", *self._resources(workload), *options, *script.split(), *container]

    async def _check_partition(self, workload: Workload) -> None:
        async with self._reading_partitions:
            if self._partitions is None:
                self._partitions = await self._cluster.slurm("scontrol", "--all", "-o", "show", "partition")
        if problem := partition_problem(workload, self._target, self._partitions):
            raise InfraError(problem, "config")

    async def provision(self, workload: Workload, secrets: Mapping[str, str]) -> None:
        if await with_retries(partial(self._write_folder, workload, secrets), is_retryable, OUTAGE):
            try:
                await self._submit(workload)
            except InfraError as error:
                if not error.retry:  # otherwise `follow` submits it again, unless Slurm has it after all
                    raise

    async def _write_folder(self, workload: Workload, secrets: Mapping[str, str]) -> bool:
        """Write all that the job needs, and say whether it is new."""
        cluster, name, test = self._cluster, workload.name, workload.test
        draft, label = f".new-{uuid4().hex}", Resource.of(workload).model_dump_json()
        create = f"mkdir -m 700 {draft} {draft}/notes && cat >{draft}/notes/label && mv -T {draft} {name}"
        create = f"[ -d {name} ] || {{ {create}; rm -rf {draft}; [ -d {name} ]; }}"
        await cluster.files(create, label.encode())
        if await cluster.files(f"[ ! -e {name}/request -a ! -e {name}/notes/claim ] || echo written"):
            return False
        if self._target.can_write(test, workload.output):
            await cluster.files(f"mkdir -p {shlex.quote(workload.output)}")
        if workload.workdir:
            archive = await asyncio.to_thread(Path(workload.workdir.archive).read_bytes)
            await cluster.write(f"{name}/workdir.tgz", archive)
        await cluster.write(f"{name}/job.sh", (HERE / "job.sh").read_bytes())
        await cluster.write(f"{name}/task.sh", with_supervisor(HERE / "task.sh"))
        # The job removes this file, which holds the secrets, as it starts.
        variables = [f"{name}={value}" for name, value in (_variables(workload) | dict(secrets)).items()]
        head = f"{test.timeout // timedelta(microseconds=1)} {test.replicas} {len(variables)} 0\n"
        fields = "".join(f"{field}\0" for field in [test.setup or "", test.run, "", *variables])
        await cluster.write(f"{name}/request", (head + fields).encode(errors="surrogateescape"))
        return True

    async def _submit(self, workload: Workload) -> None:
        """Queue a job. Repeating this is safe, since only one job can claim the folder."""
        await self._check_partition(workload)
        await self._cluster.slurm(*self._sbatch(workload))

    def follow(self, workload: Workload, cursors: Mapping[str, str]) -> AsyncGenerator[Event]:
        return Monitor(self._cluster, workload, cursors).events(partial(self._submit, workload))

    async def _running(self, workload: Workload) -> Notes:
        """Return the notes of a workload whose job has started and not ended, or else none."""
        notes = (await self._cluster.notes([f"{workload.name}/notes/*"])).get(workload.name) or {}
        return notes if notes.get("claim") and "ended" not in notes else {}

    async def execute(self, workload: Workload, script: str, on_output: Callable[[bytes], object]) -> None:
        if notes := await self._running(workload):
            exports = shlex.join(f"{name}={value}" for name, value in _variables(workload).items())
            code = f"export {exports} SEATRIAL_HOST_INDEX=$SLURM_NODEID\n{script}\0"
            # Into a file for each node, since srun would mix their long lines.
            prefix = f"{self._cluster.root}/{workload.name}/executed-{uuid4().hex}"
            step = [f"--jobid={notes['claim']}", "--overlap", f"--nodes={workload.test.replicas}"]
            step += ["--ntasks-per-node=1", "--chdir=/", f"--output={prefix}-%t"]
            run = 'IFS= read -rd "" code; (eval "$code"); true'
            await self._cluster.slurm("srun", *step, "bash", "-c", run, data=code.encode())
            for host in range(workload.test.replicas):
                on_output(await self._cluster.files(f"cat {prefix}-{host}"))

    async def keep(self, workload: Workload, until: datetime) -> list[str]:
        if not (notes := await self._running(workload)):
            return []
        await self._cluster.write(f"{workload.name}/notes/until", b"%d\n" % math.ceil(until.timestamp()))
        commands = []
        for host in sorted(statuses_in(notes)):
            folder = f"{self._cluster.root}/{workload.name}/host-{host}"
            step = [f"--jobid={notes['claim']}", "--overlap", "-N1", "-n1", "-w", notes[str(host)].split()[0]]
            step += [f"--chdir={folder}", "--pty", *container_for(workload, self._target)]
            command = shlex.join(["srun", *step, "bash"])
            if login := login_of(self._target):
                address = "@".join(filter(None, [login["user"], login["host"]]))
                port = ["-p", login["port"]] if login["port"] else []
                command = f"{shlex.join(['ssh', '-t', *port, address])} \"bash -lc '{command}'\""
            commands.append(command)
        return commands

    async def _cancel(self, name: str) -> None:
        """Cancel by name, since there may be two jobs, and a restarted controller gives out ids again."""
        await self._cluster.slurm("scancel", "--me", f"--name={self._cluster.job_name(name)}")

    async def stop(self, workload: Workload, cursors: Mapping[str, str]) -> AsyncGenerator[Output]:
        with suppress(InfraError):
            await self._cancel(workload.name)
        async with aclosing(Monitor(self._cluster, workload, cursors).last_output()) as outputs:
            async for output in outputs:
                yield output

    async def delete(self, name: str) -> None:
        if slug(name, 63) != name:
            return  # no workload has such a name, and as a path it could mean something else
        # The mark ends a running job even while the controller is away, and lets no other start.
        await self._cluster.files(f"{{ echo yes >{name}/notes/deleted; }} 2>/dev/null; rm -f {name}/request")
        await self._cancel(name)
        gone = f"mv -T {name} .gone-{uuid4().hex} || [ ! -e {name} ]"
        await self._cluster.files(f"{{ {gone}; }} && (nohup rm -rf .gone-* >/dev/null 2>&1 &)")

    async def owned(self) -> list[Resource]:
        resources = []
        for name, notes in (await self._cluster.notes(["*/notes/label", "*/notes/ended"])).items():
            if notes is None:
                raise InfraError(f"cannot read the notes in {self._cluster.root}/{name}", retry=True)
            if "label" in notes:
                resource = Resource.model_validate_json(notes["label"])
                resources.append(resource.model_copy(update={"size": 0}) if "ended" in notes else resource)
        return resources

    async def release_idle(self, dry_run: bool = False) -> list[str]:
        """Cancel the jobs of deleted workloads, which a controller that was killed may bring back."""
        await self._cluster.list_jobs()  # first, since a folder is made before its job
        listed, ours = self._cluster.listing.jobs, self._cluster.job_name("")
        live = {name for name in listed if any(job.state in ("PENDING", "RUNNING") for job in listed[name])}
        names = {name.removesuffix(ours) for name in live if name.endswith(ours)}
        names -= {each.name for each in await self.owned()}
        for name in () if dry_run else names:
            await self._cancel(name)
        return sorted(names)

    async def check(self, workloads: Sequence[Workload]) -> list[Finding]:
        subject, fix = f"folder {self._target.folder}", "check the target's login"
        if (folder := await finding_for(subject, self._cluster.files(":"), fix)).problem:
            return [folder]
        findings = [folder, await finding_for("squeue", self._cluster.list_jobs(), fix)]
        kinds = {(*self._resources(each), f"--time={minutes_for(each)}"): each for each in workloads}
        fix = "change the test, or the target's partition, account or sbatch"
        for options, each in kinds.items():
            findings.append(await finding_for(f"a job like {each.test.id}", self._try(each, options), fix))
        if workloads and not any(each.problem for each in findings):
            findings.append(await self._probe(min(workloads, key=lambda each: each.test.size)))
        return findings

    async def _try(self, workload: Workload, options: Sequence[str]) -> None:
        await self._check_partition(workload)
        await self._cluster.slurm("sbatch", *options, "--test-only", "--wrap=true")

    async def _probe(self, workload: Workload) -> Finding:
        """Have the nodes of a job of a few seconds look for a new file in the folder."""
        file, subject = f"{self._cluster.root}/.probe-{uuid4().hex}", "the nodes see the folder"
        step = [*self._resources(workload), f"--immediate={PROBE_SECONDS}", "--time=1", "--chdir=/"]
        await self._cluster.files(f"touch {file}")
        try:
            look = f"[ -e {file} ] || echo missing on $SLURMD_NODENAME"
            output = await self._cluster.slurm("srun", *step, "sh", "-c", look)
        except InfraError as error:
            return Finding(subject, f"it is unknown, as {error}", "check again when a node is free")
        finally:
            await self._cluster.files(f"rm {file}")
        nodes = ", ".join(sorted(re.findall(r"missing on (\S+)", output)))
        return Finding(subject, f"it is missing on {nodes}", SHARE_IT) if nodes else Finding(subject)

    async def close(self) -> None:
        await self._cluster.close()


def _variables(workload: Workload) -> dict[str, str]:
    defaults, hardware = {"PYTHONUNBUFFERED": "1"}, workload.test.hardware
    if hardware and hardware.kind == "gpu":  # under Slurm, JAX would take only one for each task
        defaults["JAX_LOCAL_DEVICE_IDS"] = ",".join(map(str, range(hardware.chips)))
    return defaults | workload.env | {"SEATRIAL_HOST_COUNT": str(workload.test.replicas)}
