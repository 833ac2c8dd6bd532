import json
import re
import signal
import socket
import sqlite3
from contextlib import closing

import httpx
import psutil
import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route
from websockets.exceptions import WebSocketException
from websockets.sync.client import connect

from seatrial.cli import embedded
from seatrial.cli.server import RepeatWhileBusy, prune
from seatrial.spec.errors import BadInput
from tests.cli.helpers import finish, processes_in, start, write_suite
from tests.helpers import wait_for


async def post_to_busy_server(failures, status, seconds):
    bodies = []

    async def write(request):
        bodies.append(await request.body())
        if len(bodies) <= failures:
            raise RuntimeError("database is locked")
        return Response("written")

    async def pieces():
        yield b"one "
        yield b"two"

    handlers = {Exception: lambda *_: Response("no", status)}
    app = Starlette(routes=[Route("/", write, methods=["POST"])], exception_handlers=handlers)
    transport = httpx.ASGITransport(RepeatWhileBusy(app, seconds), raise_app_exceptions=False)
    async with httpx.AsyncClient(transport=transport) as client:
        response = await client.post("http://127.0.0.1/", content=pieces())
    return response.status_code, response.text, bodies


async def test_a_busy_request_is_repeated_whole():
    assert await post_to_busy_server(3, 503, seconds=200) == (200, "written", [b"one two"] * 4)


@pytest.mark.parametrize(("status", "seconds"), [(500, 200), (503, 0)])
async def test_another_error_or_a_lasting_one_reaches_the_client(status, seconds):
    assert await post_to_busy_server(3, status, seconds) == (status, "no", [b"one two"])


@pytest.mark.slow
def test_the_ui_shows_local_runs_serves_as_an_outside_server_and_dies_with_its_parent(migrated):
    process = start(migrated, "ui", "--port", "0")
    url = re.search(r"http://[\d.:]+\d", process.stdout.readline())[0]
    password = process.stdout.readline().split()[-1]
    [server] = psutil.Process(process.pid).children()
    assert {c.laddr.ip for c in server.net_connections() if c.status == "LISTEN"} == {"127.0.0.1"}

    other = migrated / "other"
    write_suite(other, 'yield Test(name="outside", run="true")')
    settings = {
        "PREFECT_API_URL": f"{url}/api",
        "PREFECT_API_AUTH_STRING": password,
        "PREFECT_HOME": str(other),
    }
    ended = finish(start(other, "run", "sample", **settings))
    assert ended["status"] == 0, ended
    assert not (other / "home" / "prefect").exists()

    with httpx.Client(base_url=url, trust_env=False, follow_redirects=True, timeout=60) as client:
        assert "<script" in client.get("/", headers={"accept": "text/html"}).text
        assert client.post("/api/flow_runs/filter").status_code == 401
        client.auth = tuple(password.split(":"))
        assert client.get("/api/admin/settings").json()["server"]["analytics_enabled"] is False
        names = {run["name"] for run in client.post("/api/flow_runs/filter").json()}
    assert {"tiny-lm-pinned", "tiny-lm-stable", "outside"} <= names

    process.send_signal(signal.SIGKILL)
    finish(process)
    wait_for(lambda: not processes_in(migrated), "the server to stop")


@pytest.mark.slow
def test_only_its_owner_can_use_the_server_of_a_run(migrated):
    folder = migrated / "home" / "prefect"
    folder.chmod(0o755)  # as it was made before
    script = "env >seen; mv seen env; until [ -e go ]; do sleep 0.1; done"
    note = 'print(os.environ["PREFECT_API_URL"], file=open("url", "w"))'
    write_suite(migrated, f'{note}\nyield Test(name="a", run="{script}")')
    process = start(migrated, "run", "sample")
    wait_for((migrated / "env").exists, "the script")
    url = (migrated / "url").read_text().strip()
    for auth in (None, ("seatrial", "")):
        assert httpx.post(f"{url}/flow_runs/filter", auth=auth, trust_env=False).status_code == 401
    for stream in ("events/out", "events/in", "logs/out"):
        address = f"ws{url.removeprefix('http')}/{stream}"
        with (
            pytest.raises(WebSocketException),
            connect(address, subprotocols=["prefect"], proxy=None) as client,
        ):
            client.send(json.dumps({"type": "auth", "token": None}))
            assert json.loads(client.recv())["type"] != "auth_success"
            client.recv()
    assert folder.stat().st_mode & 0o777 == 0o700
    assert "AUTH_STRING" not in (migrated / "env").read_text()
    (migrated / "go").touch()
    assert finish(process)["status"] == 0


@pytest.mark.parametrize(("days", "is_kept"), [(29, True), (31, False)])
def test_the_database_keeps_30_days(migrated, days, is_kept):
    database = migrated / "home" / "prefect" / "prefect.db"
    tables = ("flow_run", "flow_run_state", "task_run", "task_run_state", "log", "artifact", "events")

    def counts():
        return [connection.execute(f"SELECT count(*) FROM {table}").fetchone()[0] for table in tables]

    with closing(sqlite3.connect(database, isolation_level=None)) as connection:
        for table in tables:
            for _, column, kind, *_ in connection.execute(f"PRAGMA table_info({table})").fetchall():
                if kind == "DATETIME":  # only the day changes, since some times are unique
                    moved = f"date({column}, '-{days} days') || substr({column}, 11)"
                    connection.execute(f"UPDATE {table} SET {column} = {moved}")
        before = counts()
        prune(database)
        assert all(before) and counts() == (before if is_kept else [0] * len(tables))


def test_a_taken_port_is_refused(seatrial):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, err = seatrial("ui", "--port", str(taken.getsockname()[1]))
    assert status == 2
    assert "choose another with --port" in err


def test_an_outside_server_that_is_down_is_named(tmp_path):
    write_suite(tmp_path, 'yield Test(name="a", run="true")')
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/api"
        ended = finish(start(tmp_path, "run", "sample", PREFECT_API_URL=url, PREFECT_HOME=str(tmp_path)))
    assert ended["status"] == 2
    assert f"no Prefect server answers at PREFECT_API_URL={url}" in ended["err"]


@pytest.mark.timeout(50)  # Prefect's client alone would wait for 7 minutes
def test_an_outside_server_that_never_answers_is_given_up(monkeypatch):
    from prefect.settings import temporary_settings

    monkeypatch.setattr(embedded, "ANSWER_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/api"
        with temporary_settings({"api.url": url}), pytest.raises(BadInput, match=r"nothing in 0\.2 s"):
            embedded.OutsideServer(url).wait_until_ready()


@pytest.mark.slow
def test_a_first_start_that_was_killed_halfway_does_no_harm(tmp_path):
    write_suite(tmp_path, 'yield Test(name="a", run="true")')
    process = start(tmp_path, "run", "sample")
    journal = tmp_path / "home" / "prefect" / "prefect.db-wal"
    wait_for(lambda: journal.exists() and journal.stat().st_size > 100_000, "the migrations")
    process.kill()
    finish(process)
    wait_for(lambda: not processes_in(tmp_path), "the server to stop")
    assert finish(start(tmp_path, "run", "sample"))["status"] == 0


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda data: b"not a database" * 999, id="other"),
        pytest.param(lambda data: data[: len(data) // 2], id="cut", marks=pytest.mark.slow),
        pytest.param(lambda data: data[:-9999] + b"x" * 9999, id="overwritten", marks=pytest.mark.slow),
        pytest.param(lambda data: b"", id="empty", marks=pytest.mark.slow),
    ],
)
def test_a_damaged_database_is_named_with_what_to_delete(migrated, damage):
    database = migrated / "home" / "prefect" / "prefect.db"
    with closing(sqlite3.connect(database)) as connection:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    database.write_bytes(damage(database.read_bytes()))
    write_suite(migrated, 'yield Test(name="a", run="true")')
    ended = finish(start(migrated, "run", "sample"))
    assert ended["status"] == 1
    assert f"{database} is damaged" in ended["err"] and f"delete {database.parent}," in ended["err"]
