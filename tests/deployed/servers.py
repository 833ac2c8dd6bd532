"""PostgreSQL, and a Prefect server on it with all its services and its UI."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import httpx

from tests.helpers import wait_for
from tests.programs import program
from tests.standins.cluster.init import launch

PREFECT = [sys.executable, "-m", "prefect"]


class Process:
    """It ends, with all that it started, on `kill` or when the tests die."""

    def __init__(self, argv, env, folder, log):
        self.log = log
        command, order = launch(argv, env, folder)
        with log.open("ab") as out:
            self._init = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=out, stderr=out, bufsize=0, start_new_session=True
            )
        self._init.stdin.write(order)

    def wait_until(self, condition, what):
        def holds():
            assert self._init.poll() is None, self.log.read_text()[-4000:]
            return condition()

        wait_for(holds, what, seconds=240)

    def terminate(self):
        with suppress(BrokenPipeError, subprocess.TimeoutExpired):
            self._init.stdin.write(b"\n")
            self._init.wait(20)
        self.kill()

    def kill(self):
        self._init.stdin.close()
        self._init.wait()


@contextmanager
def reserved_port():
    """A socket that is bound but does not listen keeps others away, also while its server restarts."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@contextmanager
def postgresql(log):
    # It refuses to run as root, and no other user can enter pytest's folders.
    user = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"] if os.geteuid() == 0 else []
    with tempfile.TemporaryDirectory(prefix="seatrial-postgresql-") as folder, reserved_port() as port:
        if user:
            shutil.chown(folder, "nobody")
        create = [
            program("initdb"),
            "--no-sync",
            "--auth=trust",
            "-U",
            "prefect",
            "-E",
            "UTF8",
            "--no-locale",
        ]
        subprocess.run([*user, *create, "data"], cwd=folder, check=True, stdout=subprocess.DEVNULL)
        settings = ["--fsync=off", "--synchronous_commit=off", "--jit=off", "--unix_socket_directories="]
        argv = [*user, program("postgres"), "-D", "data", "-h", "127.0.0.1", "-p", port, *settings]
        process = Process(argv, {"PATH": os.defpath, "LC_ALL": "C"}, folder, log)
        try:
            process.wait_until(lambda: "ready to accept connections" in log.read_text(), "PostgreSQL")
            yield f"postgresql+asyncpg://prefect@127.0.0.1:{port}/postgres"
        finally:
            process.terminate()


class DeadEnd(ThreadingHTTPServer):
    """The HTTP proxy of every process here. It forwards nothing, and notes what was asked for."""

    def __init__(self):
        asked = self.asked = []

        class Handler(BaseHTTPRequestHandler):
            def refuse(self):
                asked.append(self.path)
                self.send_error(403)

            do_CONNECT = do_GET = do_POST = refuse

            def log_message(self, *_):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        url = f"http://127.0.0.1:{self.server_port}"
        self.env = {"http_proxy": url, "https_proxy": url, "no_proxy": "127.0.0.1,localhost"}
        self.env |= {"DO_NOT_TRACK": "1", "NO_GCE_CHECK": "true", "PREFECT_SERVER_ANALYTICS_ENABLED": "false"}


@contextmanager
def serving(server):
    with server:
        Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
        yield server
        server.shutdown()


class PrefectServer(ExitStack):
    """`start` returns at once, so that other things can start meanwhile."""

    def __init__(self, folder: Path, env):
        super().__init__()
        self._folder, self._env = folder, env

    def __enter__(self):
        self._database = self.enter_context(postgresql(self._folder / "postgresql.log"))
        self._port = self.enter_context(reserved_port())
        self.ui_url = f"http://127.0.0.1:{self._port}"
        self.url = f"{self.ui_url}/api"
        self.start()
        self.callback(self.kill)
        return self

    def start(self):
        env = self._env | {
            "PREFECT_HOME": str(self._folder / "server"),
            "PREFECT_API_URL": self.url,
            "PREFECT_SERVER_DATABASE_CONNECTION_URL": self._database,
            "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",  # it imports every integration
            "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "5",
            "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(self._folder / "ui"),
            "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        }
        argv = [*PREFECT, "--no-prompt", "server", "start", "--host", "127.0.0.1", "--port", self._port]
        self._process = Process(argv, env, self._folder, self._folder / "server.log")

    def wait_until_ready(self):
        with httpx.Client(trust_env=False) as client:

            def ready():
                with suppress(httpx.TransportError):
                    return client.get(f"{self.url}/ready").is_success

            self._process.wait_until(ready, "the Prefect server")

    def kill(self):
        self._process.kill()
