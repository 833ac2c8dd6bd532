"""A month through the real engine: each planted event is said rightly, and once."""

import datetime as dt
import html
from pathlib import Path

import pytest

from seatrial import LogPattern, Test, Threshold, digest
from seatrial.records import quarantine
from tests.engine.running import run_flow, suite_of
from tests.engine.webhook import webhook

FLAKES, PREEMPTION, OUTAGE, REGRESSION = (4, 8, 12, 17), 6, 14, 24
LOSE_HOST = "kill -9 $PPID; sleep 600"
IDS = ("regresses", "flakes", "preempted", "steady", "stable")


def scripts(night, folder):
    planted = dict.fromkeys(IDS, LOSE_HOST if night == OUTAGE else "echo loss: 1.5")
    if night in FLAKES:
        planted["flakes"] = "echo AssertionError: unlucky seed; exit 1"
    if night == PREEMPTION:
        planted["preempted"] = f"if mkdir '{folder}/taken'; then {LOSE_HOST}; fi; echo loss: 1.5"
    if night >= REGRESSION:
        planted["regresses"] = "echo loss: 2.75"
    return planted


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.long
def test_thirty_nights(prefect, tmp_path, home):
    today = dt.datetime.now(dt.UTC).date()
    dates = [today - dt.timedelta(29 - night) for night in range(30)]
    loss = {"metrics": [LogPattern(r"loss: (?P<loss>\S+)")], "checks": [Threshold("loss", at_most=2)]}
    flow = suite_of(
        *(Test(name=id, run='. "$SCRIPT"', env={"SCRIPT": str(tmp_path / id)}, **loss) for id in IDS)
    )
    nights, told, advised = [], {}, {}
    with webhook(tmp_path, retries=1) as hook:
        for night, date in enumerate(dates):
            for id, script in scripts(night, tmp_path).items():
                (tmp_path / id).write_text(script)
            nights.append(run_flow(flow, site=hook.file, date=date))
            if messages := hook.take():
                [told[night]] = messages
            for each in quarantine.advice(hook.site, hook.site.open_history().read(since=dates[0])):
                advised.setdefault((each.kind, each.id), []).append(night)
                if each.kind == "flaky":
                    entry = quarantine.Quarantine(
                        suite="sample", glob=each.id, reason="seeds", until=dt.date.max
                    )
                    quarantine.add(hook.site, entry)
                elif each.kind == "release":
                    quarantine.remove(hook.site, *quarantine.read(hook.site))
        assert run_flow(digest, site=hook.file).state.is_completed()
        assert not hook.take()

    assert advised == {("flaky", "flakes"): [9], ("release", "flakes"): [24]}
    assert [n for n, night in enumerate(nights) if night.state.is_failed()] == [4, 8, OUTAGE, *range(24, 30)]
    assert {night: message.splitlines()[0].partition(": ")[2] for night, message in told.items()} == {
        4: "1 newly failing",
        5: "1 recovered",
        8: "1 newly failing",
        9: "1 recovered",
        OUTAGE: "4 could not run",
        OUTAGE + 1: "4 recovered",
        REGRESSION: "1 newly failing",
    }
    assert told[OUTAGE].count("\n- ") == 1
    assert "5 tests on local hit one fault" in told[OUTAGE]
    assert "5 tests on local hit one fault" in nights[OUTAGE].state.message
    assert "regresses (check, blame: test)" in told[REGRESSION]
    assert "2.75" in told[REGRESSION]
    preempted = nights[PREEMPTION].results["preempted"]
    assert (preempted.verdict, preempted.attempts, preempted.flaky) == ("passed", 2, False)

    [report] = Path(hook.site.output_root, "records/reports").rglob("*.html")
    page = html.unescape(report.read_text())
    assert nights[-1].results["regresses"].headline in page
    assert str(dates[REGRESSION]) in page
