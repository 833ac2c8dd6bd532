import datetime as dt
from pathlib import Path

import pytest

from seatrial import Site, Test
from seatrial.records import quarantine
from seatrial.report.documents import junit_xml, run_document
from tests.engine.running import run_flow, run_tests, subflows, suite_of
from tests.judge.nights import night

SITE = Site(name="embedded")
NIGHTS = {
    ".": {},
    "F": {"verdict": "failed"},
    "E": {"verdict": "error"},
    "r": {"flaky": True},
    "T": {"verdict": "failed", "trial": True},
}


def add(glob, until=dt.date.max, suite="sample"):
    quarantine.add(SITE, quarantine.Quarantine(suite=suite, glob=glob, reason="known", until=until))


def test_a_quarantined_failure_and_what_it_skips_leave_the_suite_green(prefect):
    add("bro*")
    run = run_tests(
        Test(name="broken", run="exit 1"),
        Test(name="needy", run="true", needs=["broken"]),
        Test(name="needier", run="true", needs=["needy"]),
    )
    assert (run.state.is_completed(), run.state.message) == (True, "3 quarantined")
    assert [each.state_name for each in subflows(prefect, run.id)] == ["Failed", "Skipped", "Skipped"]
    results = SITE.open_history().read(since=dt.date.min)
    assert [result.quarantine for result in results] == ["known"] * 3
    assert run_document("sample", results)["passed"]
    assert b"<failure" not in junit_xml(results)


def test_it_excuses_nothing_else(prefect):
    add("known")
    add("ended", dt.date(2020, 1, 1))
    add("*", suite="other")
    run = run_tests(
        Test(name="known", run="exit 1"),
        Test(name="ended", run="exit 1"),
        Test(name="both", run="true", needs=["known", "ended"]),
    )
    assert run.state.is_failed()
    assert run.state.message.startswith("1 failed, 1 skipped, 1 quarantined. ended: ")
    assert not run_document("sample", list(run.results.values()))["passed"]


def test_a_damaged_quarantine_stops_no_test_and_is_named(prefect):
    add("fine")
    [file] = Path(SITE.output_root).rglob("*.json")
    file.write_text("{")
    state = run_tests(Test(name="fine", run="true")).state
    assert state.is_completed()
    assert "fine.embedded.json is damaged" in state.message


@pytest.mark.parametrize(
    ("story", "until", "kinds"),
    [
        ("..FFFF..", None, []),
        (".E.E.T.T.", None, []),
        (".Fr.", None, []),
        (".F..F.", None, ["flaky"]),
        (".r.r", None, ["flaky"]),
        (".F.F.......", None, []),
        (".F.F......", dt.date.max, []),
        (".F.F...E....", dt.date.max, ["release"]),
        ("....r....", dt.date.max, []),
        (".F.F.", dt.date(2020, 1, 1), ["expired"]),
    ],
)
def test_advice(story, until, kinds):
    if until:
        add("tr*", until)
    results = [
        night(number, [], suite="sample", definition="a", **NIGHTS[mark]) for number, mark in enumerate(story)
    ]
    assert [advice.kind for advice in quarantine.advice(SITE, results)] == kinds


def test_a_quarantine_holds_only_for_its_own_site():
    add("known")
    assert [each.glob for each in quarantine.read(Site(name="new", former_names=["embedded"]))] == ["known"]
    assert not quarantine.read(Site(name="prod"))


def test_an_exact_id_covers_only_itself(prefect):
    add("mm[bf16]")
    suite = suite_of(Test(name="mm[bf16]", run="false"), Test(name="mmb", run="false"))
    reasons = {id: result.quarantine for id, result in run_flow(suite).results.items()}
    assert reasons == {"mm[bf16]": "known", "mmb": None}
    assert run_flow(suite, only="mmb").state.is_failed()
