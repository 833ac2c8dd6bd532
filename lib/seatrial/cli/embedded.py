"""Choose a command's Prefect server, which is a child process unless the user names one, and open its site."""

import asyncio
import atexit
import os
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
import warnings
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from seatrial.cli import output
from seatrial.records.logs import last_lines
from seatrial.site.model import EMBEDDED, Site, chosen_site, is_block
from seatrial.spec.errors import BadInput, InfraError
from seatrial.storage import home
from seatrial.storage.disk import FULL, disk_full, is_disk_full

LOOPBACK = "127.0.0.1"
UI_PORT = 4200
STOP_SECONDS = 30
ANSWER_SECONDS = 30  # Prefect's client would wait 7 minutes for a server that is silent


def folder() -> Path:
    return home() / "prefect"


class EmbeddedServer:
    """A Prefect server in a child process. Create it before importing Prefect, whose settings it sets."""

    def __init__(self, port: int = 0) -> None:
        # Holding the port from the start means that no other program can take it.
        self._listener = socket.create_server((LOOPBACK, port))
        self.url = f"http://{LOOPBACK}:{self._listener.getsockname()[1]}"
        # Every user of this machine can reach the port, but cannot read this process's environment.
        self.password = f"seatrial:{secrets.token_urlsafe(24)}"
        self._process: subprocess.Popen[bytes] | None = None
        self._ready = False
        unproxied = ",".join(filter(None, [os.getenv("no_proxy") or os.getenv("NO_PROXY"), LOOPBACK]))
        for name in ("PREFECT_PROFILE", "PREFECT_PROFILES_PATH", "PREFECT_API_KEY"):
            os.environ.pop(name, None)
        os.environ.update(
            PREFECT_API_URL=f"{self.url}/api",
            PREFECT_API_AUTH_STRING=self.password,
            PREFECT_HOME=str(folder()),
            PREFECT_UI_URL=f"http://{LOOPBACK}:{UI_PORT}",  # for links, which outlive this server
            DO_NOT_TRACK="1",
            PREFECT_SERVER_ANALYTICS_ENABLED="false",
            PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY="false",
            PREFECT_CLIENT_CSRF_SUPPORT_ENABLED="false",
            no_proxy="*" if unproxied.startswith("*,") else unproxied,
        )
        # The folder is made when the server starts, which a command such as `plan` never asks for.
        warnings.filterwarnings("ignore", "Failed to create the Prefect home directory")
        # Handlers run last to first, so Prefect's will have sent their logs and events by then.
        atexit.register(self._stop)

    def start(self, *, ui: bool = False) -> None:
        """Launch the server's process, without waiting until it is ready."""
        if self._process:
            return
        try:
            folder().mkdir(parents=True, exist_ok=True)
            folder().chmod(0o700)
            log = (folder() / "server.log").open("ab")
        except OSError as error:
            if error.errno in FULL:
                raise InfraError(disk_full(home()), "config") from None
            raise BadInput(
                f"cannot write to {home()}: {error.strerror}; set SEATRIAL_HOME to a folder of your own"
            ) from None
        descriptor = self._listener.fileno()
        with log, self._listener:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "seatrial.cli.server", str(descriptor), "ui" if ui else "api"],
                stdin=subprocess.PIPE,  # it stops when this closes, which even kill -9 of this process does
                stdout=subprocess.PIPE,
                stderr=log,
                pass_fds=[descriptor],
                start_new_session=True,  # Ctrl-C must not reach it: cleanup still needs it
            )

    def wait_until_ready(self) -> None:
        self.start()
        if self._ready:
            return
        assert self._process and self._process.stdout
        if not (folder() / "migrated-by").exists():
            print(f"Setting up Prefect's database in {folder()}. This happens once.", file=sys.stderr)
        for line in self._process.stdout:
            if line == b"ready\n":
                self._ready = True
                return
            if line.startswith(b"damaged: "):
                raise InfraError(
                    f"Prefect's database {folder() / 'prefect.db'} is {line.decode().strip()}; "
                    f"delete {folder()}, which holds no results, history or logs",
                    "config",
                )
        raise self._failure("did not start")

    def wait_until_stopped(self) -> InfraError:
        assert self._process
        self._process.wait()
        return self._failure("stopped")

    def _failure(self, what: str) -> InfraError:
        if is_disk_full(folder()):
            return InfraError(f"Prefect's embedded server {what}: {disk_full(folder())}", "config")
        log = str(folder() / "server.log")
        return InfraError(
            f"Prefect's embedded server {what}. If its database is from a later Prefect, "
            f"delete {folder()}: results and logs are kept elsewhere. The end of {log}:\n"
            + "\n".join(last_lines(log, 5))
        )

    def _stop(self) -> None:
        self._listener.close()
        if self._process:
            try:
                self._process.communicate(timeout=STOP_SECONDS)
            except (subprocess.TimeoutExpired, KeyboardInterrupt):
                self._process.kill()


class OutsideServer:
    def __init__(self, url: str) -> None:
        self.url = url

    def start(self) -> None:
        """Do nothing, since the server is already running."""

    def wait_until_ready(self) -> None:
        import httpx

        error = asyncio.run(self._check_health())
        if isinstance(error, httpx.HTTPStatusError) and error.response.status_code in (401, 403):
            raise BadInput(
                f"Prefect's server at {self.url} refuses these credentials; run `prefect cloud login`, "
                "or set PREFECT_API_KEY, or for a server of your own PREFECT_API_AUTH_STRING"
            )
        if error:
            raise BadInput(
                f"no Prefect server answers at PREFECT_API_URL={self.url} ({error}); "
                "start it, or correct or unset that setting"
            )

    async def _check_health(self) -> Exception | None:
        from prefect import get_client

        async with get_client() as client:
            try:
                return await asyncio.wait_for(client.api_healthcheck(), ANSWER_SECONDS)
            except TimeoutError:
                return TimeoutError(f"it said nothing in {ANSWER_SECONDS} s")


Server = EmbeddedServer | OutsideServer


def choose_server(site: str | None, *, by_profile: bool = False) -> Server:
    """Return the server that Prefect's settings name, or else the embedded one.

    A Prefect profile counts only with `by_profile`, or if the site is a saved block.
    """
    # Prefect's lines still reach its UI. The console is for progress and verdicts.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    if url := os.environ.get("PREFECT_API_URL"):
        return OutsideServer(url)
    if not (by_profile or is_block(site)):
        return EmbeddedServer()
    # In another process: importing Prefect here would fix its settings before an embedded server could.
    ask = "from prefect.settings import get_current_settings; print(get_current_settings().api.url or '')"
    answer = subprocess.run([sys.executable, "-P", "-c", ask], capture_output=True, text=True)
    if answer.returncode:
        why = answer.stderr.strip().rpartition("\n")[2]
        raise BadInput(f"Prefect cannot read its settings ({why}); see `prefect config view`")
    return OutsideServer(url) if (url := answer.stdout.strip()) else EmbeddedServer()


def open_site(ref: str | None, server: Server, *, to_use: bool = True) -> Site:
    """Load a site. The embedded server is started only if the site needs blocks from it."""
    from seatrial.site.block import load_site

    if is_block(ref):
        server.wait_until_ready()
    with output.stdout_reserved():
        site = asyncio.run(load_site(ref))
    if to_use and site.names_blocks and isinstance(server, EmbeddedServer):
        server.wait_until_ready()
    return site


def site_of(ref: str | None) -> Site:
    """Return the site for a command that runs nothing. It does without Prefect wherever it can."""
    server = choose_server(ref)
    if (chosen := chosen_site(ref)) is None:
        return Site(name=EMBEDDED)
    if is_block(ref) and (file := Path("blocks", f"{chosen}.py")).is_file():
        try:
            server.wait_until_ready()
        except BadInput:
            output.warn(f"Prefect's server does not answer, so the site is read from {file}")
            ref = str(file)
    site = open_site(ref, server, to_use=False)
    if site.connects_by_blocks and isinstance(server, EmbeddedServer):
        server.wait_until_ready()
    return site


def ui(*, port: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))] = UI_PORT) -> None:
    """Serve Prefect's UI on this folder's local runs, until Ctrl-C.

    Parameters
    ----------
    port
        The port on 127.0.0.1, or 0 for any that is free. Default: 4200.
    """
    try:
        server = EmbeddedServer(port)
    except OSError as error:
        raise BadInput(
            f"cannot listen on port {port}: {error.strerror}; choose another with --port"
        ) from None
    server.start(ui=True)
    server.wait_until_ready()
    print(f"Prefect's UI is at {server.url}. Press Ctrl-C to stop it.")
    print(f"Its password, until then, is {server.password}", flush=True)
    try:
        raise server.wait_until_stopped()
    except KeyboardInterrupt:
        return


def own_command() -> str:
    """Return how this user can call Seatrial, whether or not its environment is active."""
    script = Path(sys.executable).with_name("seatrial")
    if shutil.which("seatrial"):
        return "seatrial"
    if not script.exists():
        return f"{shlex.quote(sys.executable)} -m seatrial"
    return shlex.quote(str(script.relative_to(Path.cwd()) if script.is_relative_to(Path.cwd()) else script))
