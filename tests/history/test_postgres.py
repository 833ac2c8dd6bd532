import asyncio
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote
from uuid import uuid4

import asyncpg
import pytest
from prefect.blocks.system import Secret

from seatrial import BadInput, InfraError, PostgresHistory, Site
from seatrial.history.postgres import WRITERS_LOCK
from tests.deployed.servers import reserved_port
from tests.helpers import wait_for
from tests.history.contract import DAY, HistoryContract, result

SITE = Site(name="lab", history=PostgresHistory(secret="HISTORY_URL"))
PASSWORD = "hunter2/hunter3@hunter4#é"


@pytest.fixture
def at(monkeypatch):
    def history(url):
        monkeypatch.setenv("HISTORY_URL", url)
        return SITE.open_history()

    return history


class TestPostgres(HistoryContract):
    @pytest.fixture
    def connect(self, postgres_server, monkeypatch):
        postgres_server.query("DROP TABLE IF EXISTS seatrial_results")
        monkeypatch.setenv("HISTORY_URL", postgres_server.url)
        return lambda: SITE._history(None)


def test_every_way_to_write_the_url_reaches_one_history(at, postgres):
    rest = postgres.partition("://")[2]
    urls = [f"postgres://{rest}\n", f"postgresql://{rest}?sslmode=disable", f"postgresql+asyncpg://{rest}"]
    for n, url in enumerate(urls):
        at(url).record(result(n, id=str(n)))
    assert [each.id for each in at(postgres).read(since=DAY)] == ["0", "1", "2"]


async def test_the_url_may_be_in_a_block_and_a_loop_may_be_running(prefect, postgres):
    await Secret(value=postgres).asave(name := f"history-{uuid4().hex}")
    site = Site(name="lab", history=SITE.history, secrets={"HISTORY_URL": name})
    site.open_history().record(result())
    await Secret.adelete(name)  # once it is loaded, Prefect need not answer
    assert postgres not in f"{site!r} {site.model_dump()}"
    assert site.connects_by_blocks and site.open_history().read(since=DAY) == [result()]


def test_a_reader_needs_only_its_password_and_the_right_to_select(at, postgres_server, postgres):
    rules = Path(postgres_server.query("SHOW hba_file")[0][0])
    rules.write_text(f"host all reader 127.0.0.1/32 scram-sha-256\n{rules.read_text()}")
    postgres_server.query("SELECT pg_reload_conf()")
    postgres_server.query(f"CREATE ROLE reader LOGIN PASSWORD '{PASSWORD}'")

    def refusal():
        try:
            at(postgres.replace("prefect@", "reader:hunter5@")).read(since=DAY)
        except InfraError as error:
            return error

    error = wait_for(refusal, "the new rules")
    assert "password authentication failed" in str(error) and "hunter" not in str(error) and not error.retry
    as_reader = postgres.replace("prefect@", f"reader:{quote(PASSWORD, safe='')}@")
    assert at(as_reader).read(since=DAY) == []
    at(postgres).check_writable()
    at(postgres).record(result())
    postgres_server.query("GRANT SELECT ON seatrial_results TO reader", postgres)
    assert at(as_reader).read(since=DAY) == [result()]
    with pytest.raises(InfraError, match="permission denied"):
        at(as_reader).check_writable()


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("postgresql://user:{password}@127.0.0.1:{port}/db", "percent-encoded"),
        ("postgresql://user:hunter2@hunter3@127.0.0.1:{port}/db", "percent-encoded"),
        ("postgresql://127.0.0.1:hunter2", "percent-encoded"),
        ("postgresql://user@127.0.0.1:{port}/db?password=hunter2&hunter3", "percent-encoded"),
        ("host=127.0.0.1 password=hunter2", "write postgresql://"),
        ("mysql://user:hunter2@127.0.0.1:{port}/db", "write postgresql://"),
        ("postgresql://user:hunter2@127.0.0.1:{port}/db", "check that the server is up"),
    ],
)
def test_no_error_holds_the_password(at, url, message):
    with reserved_port() as port, pytest.raises((BadInput, InfraError), match=message) as raised:
        at(url.format(password=PASSWORD, port=port)).record(result())
    assert "hunter" not in "".join(traceback.format_exception(raised.value))
    assert isinstance(raised.value, BadInput) or raised.value.retry


def test_a_url_in_place_of_the_secrets_name_is_not_repeated():
    with pytest.raises(BadInput, match="not a variable's name") as raised:
        PostgresHistory(secret="postgresql://user:hunter2@127.0.0.1/db")
    assert "hunter" not in str(raised.value)


def test_writers_take_turns_whatever_the_servers_isolation(at, postgres_server, postgres):
    name = postgres.rpartition("/")[2]
    postgres_server.query(f"ALTER DATABASE {name} SET default_transaction_isolation = 'repeatable read'")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(at(postgres).record, [result(revision=n) for n in reversed(range(8))]))
    assert at(postgres).read(since=DAY) == [result(revision=7)]


@pytest.mark.parametrize("fault", ["silence", "cut"])
async def test_a_write_that_is_held_up_or_cut_may_be_tried_again(
    at, postgres_server, postgres, monkeypatch, fault
):
    monkeypatch.setattr("seatrial.history.postgres.BUSY_SECONDS", 0.2 if fault == "silence" else 60)
    other = await asyncpg.connect(postgres)
    await other.execute(f"SELECT pg_advisory_lock({WRITERS_LOCK})")
    writing = asyncio.create_task(asyncio.to_thread(at(postgres).record, result()))
    cut = "SELECT pg_terminate_backend(pid) FROM pg_locks WHERE NOT granted"
    if fault == "cut":
        await asyncio.to_thread(wait_for, lambda: postgres_server.query(cut), "the writer")
    with pytest.raises(InfraError, match="check that the server is up") as raised:
        await writing
    await other.close()
    assert raised.value.retry
