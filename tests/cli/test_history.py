import datetime as dt

import pytest

from seatrial import Site, storage
from seatrial.history import sql
from seatrial.records import live
from tests.cli.helpers import strict_json
from tests.report.helpers import result_of


@pytest.fixture(autouse=True)
def recorded(home, tmp_path):
    history = Site(name="embedded").open_history()
    now = dt.datetime.now(dt.UTC)
    for days, id in [(30, "old"), (1, "[b]train"), (0, "[b]train"), (0, "eval")]:
        output = f"{tmp_path}/[out]{days}{id}/"
        for host in (0, 1):
            storage.write(f"{output}logs/host-{host}.log", b"\x1b[31mday %d host %d\r\n\xff" % (days, host))
        then = now - dt.timedelta(days)
        where = {"output": output, "log": f"{output}logs/host-1.log"}
        history.record(result_of(id, "failed", run_id=str(days), date=then.date(), ended_at=then, **where))
    history.record(result_of("later", "skipped", suite="other", date=now.date(), ended_at=now))


def test_history_is_filtered(seatrial):
    def ids(*arguments):
        return sorted(row["id"] for row in strict_json(seatrial("history", "--json", *arguments)[1]))

    assert ids() == ["[b]train", "[b]train", "eval", "later"]
    assert ids("other") == ["later"]
    assert ids("--days", "31", "-k", "o*", "-k", "eval") == ["eval", "old"]
    assert seatrial("history")[1].count("[b]train") == 2
    assert seatrial("history", "-k", "none") == (
        0,
        "No results in the last 14 days on the site 'embedded'.\n",
        "",
    )


def test_logs_prints_the_latest_run_as_text(seatrial):
    assert seatrial("logs", "[b]train") == (0, "day 0 host 1\n\ufffd", "")
    assert seatrial("logs", "*train", "--host", "0")[1] == "day 0 host 0\n\ufffd"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["history", "sampel"], "did you mean 'sample'?"),
        (["logs", "evl"], "did you mean 'eval'?"),
        (["logs", "old"], "--days"),
        (["logs", "*"], "matches 3 tests"),
        (["logs", "later"], "has no log (skipped"),
        (["logs", "eval", "--host", "7"], "choose from host-0, host-1"),
    ],
)
def test_what_is_not_there_is_explained(seatrial, arguments, message):
    status, out, err = seatrial(*arguments)
    assert (status, out) == (2, "")
    assert message in err


def test_only_the_picked_tests_are_read_from_the_store(seatrial, monkeypatch):
    parsed, parse = [], sql.parse
    monkeypatch.setattr(sql, "parse", lambda text, path: parsed.append(text) or parse(text, path))
    for arguments in (["history", "-k", "eval"], ["history", "sample", "-k", "e*"], ["logs", "eval"]):
        assert seatrial(*arguments)[0] == 0
    assert len(parsed) == 3
    assert "No results" in seatrial("history", "sample", "-k", "none")[1]


def test_the_log_of_an_earlier_run_is_not_passed_off_as_a_queued_tests(seatrial):
    now = dt.datetime.now(dt.UTC)
    tests = {"eval": live.LiveTest(state="queued", target="local", since=now)}
    run = live.LiveRun(
        suite="sample", run_id="new", round=1, trial=False, machine="other", pid=1, renewed=now, tests=tests
    )
    live.runs(Site(name="embedded")).put("new", run)
    assert f"no log yet, so this is its run of {now.date()}" in seatrial("logs", "eval")[2]
