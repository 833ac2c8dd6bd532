"""A real Prefect server on SQLite, shared by the tests of one process."""

import os
import socket
import subprocess
import sys

import pytest


@pytest.fixture(scope="session")
def prefect_url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefect")
    with socket.create_server(("127.0.0.1", 0)) as listener, (folder / "server.log").open("wb") as log:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
        server = subprocess.Popen(
            [sys.executable, "-m", "seatrial.cli.server", str(listener.fileno()), "api"],
            env=os.environ | {"PREFECT_HOME": str(folder), "PREFECT_API_URL": url},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            pass_fds=[listener.fileno()],
        )
    with server:
        assert b"ready\n" in iter(server.stdout.readline, b""), (folder / "server.log").read_text()
        yield url
        from prefect.events.worker import EventsWorker
        from prefect.logging.handlers import APILogWorker

        APILogWorker.drain_all()
        EventsWorker.drain_all()


@pytest.fixture
def prefect(prefect_url):
    """A client. Flows that the test calls use the same server."""
    from prefect import get_client
    from prefect.settings import temporary_settings

    with temporary_settings({"api.url": prefect_url}), get_client(sync_client=True) as client:
        yield client
