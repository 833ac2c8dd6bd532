import datetime as dt
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from seatrial import NoRegression, Site, Test
from seatrial.history.sqlite import SqliteStore
from seatrial.judge.regression import check_regression
from seatrial.records import baselines
from seatrial.spec.errors import InfraError
from seatrial.spec.result import Measurement
from tests.judge.nights import live, night

CHECKS = (NoRegression("speed", better="higher"),)


def run_on(date, *ids):
    tests = {id: Test(name=id, run="true").model_copy(update={"checks": CHECKS}) for id in ids}
    record, site = SimpleNamespace(run_id="this", header=SimpleNamespace(date=date)), Site(name="embedded")
    return SimpleNamespace(
        site=site, tests=tests, baselines=baselines.Baselines(site, "sample", None, record, tests)
    )


def pasts(run):
    with ThreadPoolExecutor() as threads:
        return list(threads.map(run.baselines.past, run.tests.values()))


def record(*results):
    for result in results:
        Site(name="embedded").open_history().record(result)


def test_one_read_gives_each_test_one_result_for_each_earlier_night(monkeypatch):
    late = dt.datetime(2027, 1, 1, tzinfo=dt.UTC)
    record(
        night(0, []),
        night(0, [], run_id="again", ended_at=late),
        night(1, []),
        night(1, [], run_id="crashed", ended_at=late, verdict="failed", cause="code"),
        night(1, [], id="eval"),
        night(2, [], trial=True),
        night(3, [], suite="other"),
        night(4, [], run_id="this"),
        night(5, []),
    )
    reads, read = [], SqliteStore.scan
    monkeypatch.setattr(SqliteStore, "scan", lambda self, **query: reads.append(1) or read(self, **query))
    found = pasts(run_on(night(4, []).date, "train", "eval", "new"))
    assert [[result.run_id for result in past] for past in found] == [["again", "1"], ["1"], []]
    assert len(reads) == 2  # the second looks further back, as so few nights passed


def test_a_baseline_outlasts_a_year_of_failures():
    record(night(0, []), night(400, [], verdict="failed", cause="check"))
    assert [result.passed for result in pasts(run_on(night(401, []).date, "train"))[0]] == [True, False]


def test_a_failed_read_is_an_infra_error_and_is_tried_again(home):
    home.mkdir()
    (home / "history.db").write_text("not a database" * 20)
    run = run_on(night(1, []).date, "train")
    with pytest.raises(InfraError, match="not a Seatrial history"):
        pasts(run)
    (home / "history.db").unlink()
    record(night(0, []))
    assert len(pasts(run)[0]) == 1


def test_damaged_acceptances_are_named():
    run = run_on(night(1, []).date, "train")
    Path(baselines.accept(run.site, "sample", "train", [])).write_text("[{")
    with pytest.raises(InfraError, match=r"train.*json is damaged"):
        pasts(run)


def test_a_weekly_test_that_stays_slow_never_passes_for_want_of_history():
    history = []
    list(live(CHECKS[0], [100] * 20 + [70] * 8, history))
    record(*(each.model_copy(update={"date": night(7 * n, []).date}) for n, each in enumerate(history)))
    [past] = pasts(run_on(night(7 * 28, []).date, "train"))
    assert not check_regression(CHECKS[0], [Measurement(metric="speed", value=70)], past).passed


def test_a_test_that_runs_every_two_weeks_is_judged():
    record(*(night(14 * n, [Measurement(metric="speed", value=100)]) for n in range(12)))
    [past] = pasts(run_on(night(14 * 12, []).date, "train"))
    assert check_regression(CHECKS[0], [Measurement(metric="speed", value=80)], past).state == "suspect"


def test_only_what_judging_needs_is_held():
    measured = [Measurement(metric=name, value=1) for name in ("speed", "other")]
    for id in ("train", "plain"):
        record(*(night(n, measured, id=id, texts={"config": "long"}) for n in range(3)))
        record(night(3, [], id=id, verdict="failed", cause="code", excerpt="long"))
    run = run_on(night(4, []).date, "train")
    run.tests["plain"] = Test(name="plain", run="true")
    train, plain = pasts(run)
    assert [list(each.metrics) for each in train] == [["speed"]] * 3 + [[]]
    assert [each.run_id for each in plain] == ["1", "2"]
    assert "long" not in repr(train + plain)


def test_an_acceptance_holds_only_for_its_own_site():
    record(night(0, []))
    level = baselines.Acceptance(metric="speed", first=dt.date.min, last=dt.date.max)
    for name, is_accepted in (("other", False), ("embedded", True)):
        baselines.accept(Site(name=name), "sample", "train", [level])
        assert hasattr(pasts(run_on(night(1, []).date, "train"))[0][0], "accepted") == is_accepted
