"""An SSH connection to a worker, with its host key verified and requests.sh at the far end, and kept VMs' key files."""

import asyncio
import shlex
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from seatrial import storage
from seatrial.backends.remote.ssh import OPTIONS, LoadSecret, asyncssh, load_key
from seatrial.backends.remote.supervisor import with_supervisor
from seatrial.backends.vms.target import GpuVms, TpuVms

CONNECT_SECONDS, REPLY_SECONDS = 20, 120
_GREETING = b"seatrial-is-listening\n"


class Unreachable(Exception):
    """SSH to the worker failed, perhaps only for now."""


@dataclass(frozen=True)
class Machine:
    address: str
    host_keys: tuple[str, ...]  # as the provider has them: "ssh-ed25519 AAAA…"
    internal_address: str = ""  # by which other VMs reach it


class Login:
    """The user and the key with which one workload's VMs are entered.

    The key is the target's OS Login key, or else a new one, which `line` puts in the VMs' metadata.
    """

    def __init__(self, target: TpuVms | GpuVms, workload: str, load_secret: LoadSecret) -> None:
        self.user, self.port, self.workload = target.ssh_user, target.ssh_port, workload
        self.has_worked = False
        self._target, self._secret, self._load_secret = target, target.os_login_key, load_secret
        self._key, self.line = None, ""
        if not self._secret:
            self._key = asyncssh.generate_private_key("ssh-ed25519")
            self.line = f"{self.user}:{self._key.export_public_key().decode().strip()} {workload}"

    def for_workload(self, workload: str) -> "Login":
        return Login(self._target, workload, self._load_secret)

    async def key(self) -> asyncssh.SSHKey:
        if self._key is None:
            assert self._secret
            self._key = await load_key(self._secret, self._load_secret)
        return self._key


class Shell:
    def __init__(
        self, connection: asyncssh.SSHClientConnection, process: asyncssh.SSHClientProcess[bytes]
    ) -> None:
        self._connection, self._process = connection, process
        self._lock = asyncio.Lock()

    @classmethod
    async def open(cls, machine: Machine, login: Login) -> "Shell":
        connection = None
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                connection = await _connect(machine, login)
                # The code comes on stdin, so that a test's `pkill -f` matches none of its words.
                command = ["bash", "-c", 'IFS= read -rd "" code && eval "$code"', "seatrial", login.workload]
                process = await connection.create_process(f"exec {shlex.join(command)}", encoding=None)
                process.stdin.write(with_supervisor(Path(__file__).with_name("requests.sh")) + b"\0")
                while (line := await process.stdout.readline()) != _GREETING:  # a profile may print
                    if not line:
                        raise Unreachable(f"its shell ended: {await _stderr_tail(process)}")
                login.has_worked = True
                shell, connection = cls(connection, process), None
                return shell
        except asyncssh.HostKeyNotVerifiable:
            raise Unreachable("its host key is not the one in its guest attributes") from None
        except asyncssh.PermissionDenied:
            raise Unreachable(f"it does not accept the key of user {login.user}") from None
        except (OSError, asyncssh.Error) as error:
            why = str(error) or "no answer"
            raise Unreachable(f"SSH to {machine.address} port {login.port}: {why}") from None
        finally:
            if connection:
                connection.abort()

    @property
    def is_open(self) -> bool:
        return not self._connection.is_closed() and not self._process.stdin.is_closing()

    async def request(
        self, *words: object, fields: Sequence[str] = (), data: bytes = b"", length: int | None = None
    ) -> bytes:
        """Send a request, and return the reply's line or the `length` bytes after it. `fields` may be secret."""
        request = " ".join(map(str, words)) + "\n" + "".join(f"{field}\0" for field in fields)
        async with self._lock:
            answered = False
            try:
                async with asyncio.timeout(REPLY_SECONDS):
                    self._process.stdin.write(request.encode(errors="surrogateescape") + data)
                    line = await self._process.stdout.readuntil(b"\n")
                    reply = line[:-1] if length is None else await self._process.stdout.readexactly(length)
                answered = True
                return reply
            except EOFError:
                raise Unreachable(f"SSH was cut: {await _stderr_tail(self._process)}") from None
            except (OSError, asyncssh.Error) as error:
                raise Unreachable(f"SSH was cut: {str(error) or 'no answer'}") from None
            finally:
                if not answered:  # the next reply would be this request's
                    self.close()

    async def wait_for_change(self) -> None:
        """Wait until the worker's status or logs have changed, or the connection is cut."""
        with suppress(OSError, asyncssh.Error):
            async with self._lock:
                self._process.stdin.write(b"watch\n")
            await self._process.stderr.read(4096)

    def close(self) -> None:
        self._process.close()
        self._connection.abort()


async def _connect(machine: Machine, login: Login) -> asyncssh.SSHClientConnection:
    try:
        trusted = [asyncssh.import_public_key(key) for key in machine.host_keys]
    except asyncssh.KeyImportError as error:
        raise Unreachable(f"a host key in its guest attributes cannot be read: {error}") from None
    return await asyncssh.connect(
        machine.address,
        login.port,
        username=login.user,
        client_keys=[await login.key()],
        known_hosts=(trusted, [], []),
        # Nothing of this machine's own SSH set-up counts.
        config=None,
        agent_path=None,
        **OPTIONS,
    )


async def _stderr_tail(process: asyncssh.SSHClientProcess[bytes]) -> str:
    try:
        async with asyncio.timeout(1):
            detail = await process.stderr.read(4096)
    except (OSError, asyncssh.Error):
        detail = b""
    return " ".join(detail.decode(errors="replace").split())[-200:] or "the connection closed"


async def save_keys(login: Login, machines: Sequence[Machine]) -> list[str]:
    """Write a workload's key and its VMs' host keys, and return the `ssh` command for each VM."""
    folder = _key_folder(login.workload)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    key, known_hosts = folder / "key", folder / "known_hosts"
    known_hosts.write_text("".join(f"* {each}\n" for machine in machines for each in machine.host_keys))
    options = ["-o", f'UserKnownHostsFile="{known_hosts}"']
    if login.line:  # an OS Login key outlives the workload, so it stays in its secret
        key.touch(0o600)
        key.write_bytes((await login.key()).export_private_key())
        options = ["-i", str(key), "-o", "IdentitiesOnly=yes", *options]
    options += ["-p", str(login.port)] if login.port != 22 else []
    return [shlex.join(["ssh", *options, f"{login.user}@{machine.address}"]) for machine in machines]


def remove_keys(workload: str) -> None:
    with suppress(OSError, RuntimeError):  # few workloads have any, and a flow pod may have no home folder
        shutil.rmtree(_key_folder(workload))


def _key_folder(workload: str) -> Path:
    return storage.state_home() / "ssh" / workload
