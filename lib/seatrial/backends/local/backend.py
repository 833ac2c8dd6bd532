"""The local backend. Each host is a process group, under a supervisor that outlives the flow."""

import asyncio
import json
import marshal
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import AsyncGenerator, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal

from seatrial import storage
from seatrial.backends.base import Backend, Finding, Request, Resource, check_host
from seatrial.backends.local.folder import MARK, EventReader, Folder
from seatrial.retry import Backoff, Pauses
from seatrial.spec.errors import InfraError
from seatrial.spec.events import Event, Output
from seatrial.spec.names import distinct_slug
from seatrial.spec.options import RESTART_CODES, GkeOptions, KubernetesOptions
from seatrial.spec.target import Target
from seatrial.spec.workload import Workload
from seatrial.storage.disk import FULL, DiskFull, disk_full, is_disk_full

if TYPE_CHECKING:
    from seatrial.site.model import Site

SUPERVISOR = Path(__file__).with_name("supervisor.py")
# Far more than either takes, unless a supervisor is frozen.
START_SECONDS, DELETE_SECONDS = 120, 30
POLL = Backoff(first=0.003, longest=0.2, factor=1.1)
# How the name of a variable that holds a credential ends.
_CREDENTIAL = re.compile(
    r"(SECRETS?|PASS(WORD|WD|PHRASE)|TOKEN|CREDENTIALS?|WEBHOOK|CONNECTION_STRING|_(AUTH|PASS|PAT|PWD)"
    r"|(API|ACCESS|PRIVATE|SECRET)_?KEY|(?P<any_key>_KEY))(_(JSON|BASE64|B64|URL|CONFIG|STRING|\d+))?$"
)
_LOGIN_IN_URL = re.compile(r"(?<=://)([^/\s:]*:[^/\s]+|[^/\s:]{16,})(?=@)")
MIN_CREDENTIAL_LENGTH = 8  # a shorter value is likely to be a setting, and a common word in logs


class Local(Target):
    """Processes on the machine that runs the flow. An image and an accelerator are only labels here."""

    kind: Literal["local"] = "local"
    is_local: ClassVar[bool] = True

    def backend(self, site: "Site") -> Backend:
        return LocalBackend(site.name, storage.home() / "local")


class LocalBackend(Backend):
    def __init__(self, site: str, state_dir: Path) -> None:
        self._root = state_dir.resolve() / distinct_slug(site)

    def render(self, workload: Workload) -> list[Request]:
        test = workload.test
        return [
            {
                "kind": "LocalProcesses",
                "name": workload.name,
                "hosts": test.replicas,
                "timeout": test.timeout.total_seconds(),
                "max_restarts": _max_restarts(workload),
                "scripts": ({"setup": test.setup} if test.setup else {}) | {"run": test.run},
                "env": workload.env | {"SEATRIAL_HOST_COUNT": str(test.replicas)},
                "secrets": list(test.secrets),
            }
        ]

    async def provision(self, workload: Workload, secrets: Mapping[str, str]) -> None:
        folder = Folder(self._root / workload.name)
        pauses = Pauses(POLL)
        launched: subprocess.Popen[bytes] | None = None
        with _as_infra_errors(f"start {workload.name}", self._root):
            if workload.workdir and not folder.has_started():
                self._label(workload, folder)
                await asyncio.to_thread(folder.unpack, workload.workdir.archive, workload.test.replicas)
            # Nothing is awaited between taking the lock and handing it on, so a cancel cannot come between.
            while not launched and not folder.has_started():
                folder.create()
                with folder.try_lock() as lock:
                    if lock is not None and not folder.has_started():
                        launched = self._launch(workload, secrets, folder, lock)
                await _pause(pauses, START_SECONDS)
            while launched and launched.poll() is None:
                await _pause(pauses, START_SECONDS)
            if launched and launched.returncode:
                if is_disk_full(folder.path):
                    raise DiskFull(folder.path)
                why = folder.errors.read_text(errors="replace").splitlines() or ["it was killed"]
                raise InfraError(f"the local supervisor did not start: {why[-1]}", "node_lost", retry=True)

    async def follow(self, workload: Workload, cursors: Mapping[str, str]) -> AsyncGenerator[Event]:
        with _as_infra_errors(f"follow {workload.name}", self._root):
            reader = EventReader(Folder(self._root / workload.name), cursors, _max_restarts(workload))
            async with aclosing(reader.events()) as events:
                async for event in events:
                    yield event

    async def interrupt(self, workload: Workload, host: int) -> bool:
        check_host(workload, host, workload.test.replicas)
        folder, pauses, name = Folder(self._root / workload.name), Pauses(POLL), str(host)
        with _as_infra_errors(f"interrupt {workload.name}", self._root), suppress(FileNotFoundError):
            before, sent = folder.records(), False
            start = max((n for n, record in enumerate(before) if record[0] == "started"), default=0)
            if not before or ["ending", name] in before[start:]:
                return False
            while True:
                alive = folder.is_locked()
                if exits := [record for record in folder.records()[start:] if record[:2] == ["exit", name]]:
                    return exits[0][-1] == "interrupted"
                if not alive:
                    break
                sent = sent or folder.interrupt(host)
                await _pause(pauses, START_SECONDS)
        return False

    async def execute(self, workload: Workload, script: str, on_output: Callable[[bytes], object]) -> None:
        async def on_host(host: int) -> None:
            env = _inherited_env(workload.withheld) | workload.env | {"SEATRIAL_HOST_INDEX": str(host)}
            process = await asyncio.create_subprocess_exec(
                "bash", "-c", script, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, env=env
            )
            on_output((await process.communicate())[0])

        await asyncio.gather(*map(on_host, range(workload.test.replicas)))

    async def keep(self, workload: Workload, until: datetime) -> list[str]:
        folder = Folder(self._root / workload.name)
        if not await self._stop(workload.name, lambda: folder.keep(until)):
            return []
        hosts = range(workload.test.replicas)
        places = [folder.workdir(host) for host in hosts] if workload.workdir else [Path.cwd()]
        return [
            shlex.join(["env", "-C", str(place), f"SEATRIAL_OUTPUT={workload.output}", "bash"])
            for place in places
        ]

    async def stop(self, workload: Workload, cursors: Mapping[str, str]) -> AsyncGenerator[Output]:
        if await self._stop(workload.name, lambda: None):
            reader = EventReader(Folder(self._root / workload.name), cursors, 0)
            for host in range(workload.test.replicas):
                for output in reader.output(f"host-{host}", finished=False):
                    yield output

    async def delete(self, name: str) -> None:
        if name in ("", "..") or Path(name).name != name:
            return  # no workload has such a name, and as a path it would lead out of the state folder
        await self._stop(name, Folder(self._root / name).remove)

    async def _stop(self, name: str, then: Callable[[], None]) -> bool:
        """End a workload's processes, and call `then` with its lock held. Return False if it does not exist."""
        folder = Folder(self._root / name)
        pauses = Pauses(POLL)
        with (
            _as_infra_errors(f"delete {name}", self._root),
            suppress(FileNotFoundError),
            folder.requesting_stop(),
        ):
            while True:
                with folder.try_lock() as lock:
                    if lock is not None:
                        await asyncio.to_thread(folder.kill_orphans)
                        then()
                        return True
                await _pause(pauses, DELETE_SECONDS)
        return False

    async def owned(self) -> list[Resource]:
        resources = []
        with _as_infra_errors("list workloads", self._root):
            for path in sorted(self._root.glob("*")):
                with suppress(FileNotFoundError, NotADirectoryError):
                    folder = Folder(path)
                    if not (resource := Resource.stored_in(folder.labels.read_bytes())):
                        continue  # as after a power cut
                    resources.append(resource)
                    if folder.has_started() and not (folder.is_locked() or folder.is_held(resource)):
                        resource.size = 0
        return resources

    async def check(self, workloads: Sequence[Workload]) -> list[Finding]:
        return [
            Finding("bash") if shutil.which("bash") else Finding("bash", "it is not on PATH", "install it")
        ]

    def _label(self, workload: Workload, folder: Folder) -> None:
        folder.create()
        storage.write(str(folder.labels), json.dumps(Resource.of(workload).model_dump(mode="json")).encode())

    def _launch(
        self, workload: Workload, secrets: Mapping[str, str], folder: Folder, lock: int
    ) -> subprocess.Popen[bytes]:
        if not (bash := shutil.which("bash")):
            raise InfraError("the local target runs scripts with bash; put it on PATH", "config")
        self._label(workload, folder)
        if not storage.is_url(workload.output):
            for output in (workload.output, workload.shared):
                Path(output).mkdir(parents=True, exist_ok=True)
        inherited = _inherited_env(workload.withheld)
        [job] = self.render(workload)
        env = inherited | job["env"] | dict(secrets) | {MARK: str(folder.path)}
        job |= {"folder": str(folder.path), "bash": bash, "env": env, "restart_codes": RESTART_CODES}
        job["has_workdir"] = bool(workload.workdir)
        with folder.errors.open("wb") as errors:
            process = subprocess.Popen(
                [sys.executable, "-I", "-S", SUPERVISOR, folder.path],  # the folder is only for `ps` to show
                stdin=subprocess.PIPE,
                stdout=lock,
                stderr=errors,
                env=inherited,
                start_new_session=True,
            )
        assert process.stdin
        with suppress(BrokenPipeError), process.stdin:
            process.stdin.write(marshal.dumps(job))
        return process


def _max_restarts(workload: Workload) -> int:
    options = workload.test.options
    return (options.max_restarts or 0) if isinstance(options, KubernetesOptions | GkeOptions) else 0


def inherited_credentials(withheld: Collection[str]) -> dict[str, str]:
    """Return the credentials among the variables that scripts inherit, under names apart from secrets'."""
    found = {}
    for name, value in _inherited_env(withheld).items():
        named = _CREDENTIAL.search(name.upper())
        # METRIC_KEY=eval_loss, or the path of a key's file, is no credential.
        if not named or (named["any_key"] and re.fullmatch(r"[a-z_/.-]+", value)) or os.path.exists(value):  # noqa: PTH110
            value = "\n".join(_LOGIN_IN_URL.findall(value))
        if len(value) >= MIN_CREDENTIAL_LENGTH:
            found[re.sub(r"\W", "_", f"inherited_{name}")] = value
    return found


def _inherited_env(withheld: Collection[str]) -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if name and not name.startswith("PREFECT_")}
    env = {name: value for name, value in env.items() if name not in withheld}
    path = os.pathsep.join([str(Path(sys.executable).parent), env.get("PATH") or os.defpath])
    return env | {"PATH": path, "PYTHONUNBUFFERED": "1"}


async def _pause(pauses: Pauses, limit: float) -> None:
    if pauses.waited > limit:
        raise TimeoutError("its supervisor does not answer; look for supervisor.py in `ps`")
    await pauses.pause()


@contextmanager
def _as_infra_errors(action: str, state: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, DiskFull) or error.errno in FULL:
            message = str(error) if isinstance(error, DiskFull) else disk_full(error.filename or state)
            raise InfraError(message, "config") from error
        transient = isinstance(error, TimeoutError | BlockingIOError)
        message = f"cannot {action} on this machine: {error}"
        raise InfraError(message, "node_lost" if transient else "config", retry=transient) from error
