import math
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from seatrial.history.sqlite import SqliteStore
from seatrial.spec.errors import BadInput, InfraError
from tests.history.contract import DAY, NOON, HistoryContract, result

# As format 1 wrote it. Never change this: it stands for the files that users have.
FORMAT_1 = """
PRAGMA application_id = 1397047636;
PRAGMA user_version = 1;
CREATE TABLE results (
    run_id TEXT NOT NULL, suite TEXT NOT NULL, id TEXT NOT NULL, attempts INTEGER NOT NULL,
    judged INTEGER NOT NULL, date TEXT NOT NULL, ended_at REAL NOT NULL, result TEXT NOT NULL,
    PRIMARY KEY (run_id, suite, id, attempts));
CREATE INDEX results_by_date ON results (date);
INSERT INTO results VALUES ('run-0', 'nightly', 'llama-v4-8', 2, 1, '2026-03-14', 1773489600.0, '{
    "format":1,"suite":"nightly","id":"llama-v4-8","run_id":"run-0","date":"2026-03-14","verdict":"failed",
    "headline":"loss is NaN","ended_at":"2026-03-14T12:00:00Z","started_at":"2026-03-14T11:30:00Z",
    "cause":"check","blame":"test","retry":false,"exit_code":0,"attempts":2,"flaky":false,"trial":false,
    "measurements":[{"metric":"loss","value":"NaN","dimensions":{}},
                    {"metric":"step_time","value":1.5,"dimensions":{"host":"0"}}],
    "checks":[{"metric":"loss","passed":false,"message":"loss is NaN","value":"NaN"}],
    "texts":{"note":"é"},"warnings":["slow"],"output":"/out/","log":"/out/host-0.log","site":"lab",
    "target":"local","accelerator":"v4-8","replicas":1,"image":null,"group":null,"owner":"training",
    "dimensions":{"mode":"stable"}}');
"""
WRITER = """
import pathlib, sys
from seatrial.history.sqlite import SqliteStore
from seatrial.spec.result import Result

store, result = SqliteStore(pathlib.Path(sys.argv[1])), Result.model_validate_json(sys.argv[2])
print(flush=True)
sys.stdin.read()
for n in range(20):
    store.record(result.model_copy(update={"id": str(n)}))
    assert len(store.read(since=result.date)) > n
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "what? 100% #é.db"


def execute(path, script):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)


class TestSqlite(HistoryContract):
    @pytest.fixture
    def connect(self, tmp_path, path):
        return lambda: SqliteStore(tmp_path / "new" / path.name)


def test_format_1_still_opens_and_takes_more(path):
    execute(path, FORMAT_1)
    SqliteStore(path).record(result(1))
    old, new = SqliteStore(path).read(since=DAY)
    assert (old.id, old.verdict, old.attempts, old.ended_at) == ("llama-v4-8", "failed", 2, NOON)
    assert math.isnan(old.metrics["loss"]) and old.metrics["step_time{host=0}"] == 1.5
    assert (old.texts, old.owner, old.checks[0].passed, new) == ({"note": "é"}, "training", False, result(1))


def test_reading_creates_nothing(tmp_path):
    assert SqliteStore(tmp_path / "missing" / "history.db").read(since=DAY) == []
    assert list(tmp_path.iterdir()) == []


def test_an_empty_file_is_an_empty_history(path):
    path.touch()
    assert SqliteStore(path).read(since=DAY) == [] and path.stat().st_size == 0
    SqliteStore(path).record(result())
    assert SqliteStore(path).read(since=DAY) == [result()]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: execute(path, FORMAT_1 + "PRAGMA user_version = 2"), "format 2.*upgrade Seatrial"),
        (lambda path: execute(path, "CREATE TABLE results (x)"), "not a Seatrial history.*another program"),
        (lambda path: path.write_text("date,verdict\n" * 50), "not a Seatrial history.*another path"),
    ],
)
def test_a_newer_or_foreign_file_is_refused_and_untouched(path, make, message):
    make(path)
    before = path.read_bytes()
    with pytest.raises(BadInput, match=message):
        SqliteStore(path).read(since=DAY)
    with pytest.raises(BadInput, match=message):
        SqliteStore(path).record(result())
    assert path.read_bytes() == before


def test_a_result_that_cannot_be_read_is_named_and_the_rest_is_read(path):
    execute(path, FORMAT_1.replace('"cause":"check"', '"cause":"sunspots"'))
    (store := SqliteStore(path)).record(other := result(run_id="other"))
    assert store.read(since=DAY) == [other]
    [line] = store.damaged
    assert str(path) in line and "its cause is damaged or from a later version" in line


def test_a_row_that_cannot_be_read_is_replaced_by_a_failure_but_not_by_a_pass(path):
    execute(path, FORMAT_1.replace('"cause":"check"', '"cause":"sunspots"'))
    store, same = SqliteStore(path), {"run_id": "run-0", "id": "llama-v4-8", "attempts": 2}
    store.record(result(**same))
    assert store.read(since=DAY) == [] and store.damaged
    store.record(failure := result(verdict="failed", **same))
    assert store.read(since=DAY) == [failure]


def test_a_path_that_cannot_be_a_file_is_named(path):
    path.mkdir()
    with pytest.raises(InfraError, match=r"cannot use the history in .*#é\.db"):
        SqliteStore(path).record(result())


def test_processes_share_a_new_file(path):
    commands = [[sys.executable, "-c", WRITER, path, result(run_id=run).model_dump_json()] for run in "abc"]
    writers = [subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for line in commands]
    for writer in writers:
        with writer.stdout:
            writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert len(SqliteStore(path).read(since=DAY)) == 60


def test_a_long_scan_holds_up_no_writer(path, monkeypatch):
    monkeypatch.setattr("seatrial.history.sqlite.BUSY_SECONDS", 0)
    monkeypatch.setattr(SqliteStore, "page", 2)
    store = SqliteStore(path)
    for id in "abcde":
        store.record(result(id=id))
    seen = []
    for found in store.scan(since=DAY):
        store.record(result(id="late"))
        seen.append(found.id)
    assert sorted(seen) == list("abcde")
