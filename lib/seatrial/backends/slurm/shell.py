"""A bash on the flow's machine or on the login node, which runs one command after another."""

import asyncio
import re
import shlex
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING
from uuid import uuid4

from seatrial.backends.remote.ssh import OPTIONS, LoadSecret, asyncssh, load_key
from seatrial.backends.slurm.target import LOGIN, Slurm
from seatrial.spec.errors import InfraError, explain

if TYPE_CHECKING:
    Process = asyncio.subprocess.Process | asyncssh.SSHClientProcess[bytes]

CONNECT_SECONDS, REPLY_SECONDS, RECONNECT_SECONDS = 30, 180, 2
# Slurm's controller stores a job's environment, and SBATCH_* or SLURM_* would change the job. So only these stay.
_KEPT = ("PATH", "HOME", "USER", "LOGNAME", "LANG", "LD_LIBRARY_PATH", "SLURM_CONF", "SLURM_CONF_SERVER")
_LOOP = """while IFS= read -rd '' command; do eval "$command" 2>&1; printf '\\n%s %d\\n' "$1" $?; done"""
_KNOWN_HOSTS = ("~/.ssh/known_hosts", "/etc/ssh/ssh_known_hosts")


def login_of(target: Slurm) -> dict[str, str | None]:
    """Return the user, host and port of a target's login node."""
    match = re.fullmatch(LOGIN, target.login or "")
    return match.groupdict() if match else {}


class Shell:
    """It starts on first use, and again after it was cut."""

    def __init__(self, target: Slurm, load_secret: LoadSecret) -> None:
        self._target, self._load_secret = target, load_secret
        self._end = uuid4().hex  # of each reply
        self._process: Process | None = None
        self._opened, self._lock = AsyncExitStack(), asyncio.Lock()
        self._refusal: tuple[float, InfraError] | None = None

    async def run(self, command: str, data: bytes = b"") -> tuple[int, bytes]:
        """Return a command's exit code and all its output. `data`, its stdin, may be secret."""
        source = f"head -c {len(data)} | {{ ({command}); code=$?; cat >/dev/null; exit $code; }}"
        request = (source if data else f"{{ {command}; }} </dev/null").encode() + b"\0" + data
        await self._lock.acquire()
        # A command that was sent cannot be called back, so the next one waits for it even after a cancel.
        exchange = asyncio.create_task(self._exchange(request))
        exchange.add_done_callback(lambda task: task.cancelled() or task.exception())
        exchange.add_done_callback(lambda _: self._lock.release())
        return await asyncio.shield(exchange)

    async def _exchange(self, request: bytes) -> tuple[int, bytes]:
        now = asyncio.get_running_loop().time
        if self._refusal and now() < self._refusal[0]:  # so that 300 tests do not each try to log in
            raise self._refusal[1].with_traceback(None)
        was_open = bool(self._process)
        try:
            if not was_open:
                async with asyncio.timeout(CONNECT_SECONDS):
                    await self._open()
            async with asyncio.timeout(REPLY_SECONDS):
                return await self._send(request)
        except (OSError, EOFError, ValueError, asyncssh.Error, InfraError) as error:
            await self.close()
            if was_open and isinstance(error, BrokenPipeError):  # it was cut while idle, and nothing was sent
                return await self._exchange(request)
            self._refusal = now() + RECONNECT_SECONDS, self._explained(error)
            raise self._refusal[1] from None

    def _explained(self, error: Exception) -> InfraError:
        login = self._target.login
        match error:
            case InfraError():
                return error
            case asyncssh.HostKeyNotVerifiable():
                fix = "check it, and put it in the target's host_key or in ~/.ssh/known_hosts"
                return InfraError(f"the host key of {login} is not a known one; {fix}", "config")
            case asyncssh.PermissionDenied():
                fix = "correct the user in login, or name the secret with the private key in ssh_key"
                return InfraError(f"{login} accepts none of our SSH keys; {fix}", "config")
            case ValueError():
                return InfraError(f"SSH to {login}: {error}; correct host_key, or ~/.ssh", "config")
        return InfraError(
            f"{f'SSH to {login}' if login else 'the local shell'}: {explain(error)}", retry=True
        )

    async def _send(self, request: bytes) -> tuple[int, bytes]:
        assert self._process and self._process.stdin and self._process.stdout
        self._process.stdin.write(request)
        reply, last_line = bytearray(), re.compile(rb"\n%s (\d+)\n$" % self._end.encode())
        while not (end := last_line.search(reply, max(0, len(reply) - 50))):
            if not (more := await self._process.stdout.read(1 << 18)):
                raise EOFError(f"its shell ended {reply[-200:].decode(errors='replace')}".strip())
            reply += more
        return int(end[1]), bytes(reply[: end.start()])

    async def _open(self) -> None:
        start = ['IFS= read -rd "" code && eval "$code"', "seatrial-slurm"]
        if self._target.login:
            connection = await self._connect()
            self._opened.callback(connection.abort)
            # A login shell, since that is where most clusters put Slurm on the PATH.
            command = shlex.join(["exec", "bash", "-lc", *start])
            self._process = await connection.create_process(command, encoding=None, stderr=asyncssh.STDOUT)
        else:
            pipe = asyncio.subprocess.PIPE
            self._process = process = await asyncio.create_subprocess_exec(
                "bash", "-c", *start, stdin=pipe, stdout=pipe, cwd="/", start_new_session=True
            )  # in a session of its own, Ctrl-C leaves it to delete the jobs
            self._opened.push_async_callback(_end, process)
        kept = " ".join(f'${{{name}+"{name}=${name}"}}' for name in _KEPT)
        await self._send(f"exec env -i {kept} bash -c {shlex.quote(_LOOP)} - {self._end}\0:\0".encode())

    async def _connect(self) -> asyncssh.SSHClientConnection:
        target, login = self._target, login_of(self._target)
        files = [str(path) for name in _KNOWN_HOSTS if (path := Path(name).expanduser()).is_file()]
        trusted = f"* {target.host_key}" if target.host_key else None
        options = {"port": login["port"] and int(login["port"]), "username": login["user"]}
        given: dict[str, object] = {name: value for name, value in options.items() if value}
        if target.ssh_key:
            given |= {"client_keys": [await load_key(target.ssh_key, self._load_secret)], "agent_path": None}
        known = asyncssh.import_known_hosts(trusted) if trusted else asyncssh.read_known_hosts(files)
        return await asyncssh.connect(
            login["host"], known_hosts=known, agent_forwarding=False, **OPTIONS | given
        )

    async def close(self) -> None:
        self._process = None
        await self._opened.aclose()


async def _end(process: asyncio.subprocess.Process) -> None:
    assert process.stdin
    process.stdin.close()
    with suppress(TimeoutError):  # it ends after its command
        await asyncio.wait_for(process.wait(), 1)
