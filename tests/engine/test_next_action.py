"""What a test needs next, from its record alone."""

from datetime import UTC, datetime

import pytest

from seatrial import Csv, Result, Test, Threshold
from seatrial.engine.test_run import change_since, next_action
from seatrial.records.run_record import Entry
from seatrial.spec.events import HostExit
from seatrial.spec.outcome import Outcome
from tests.helpers import workload_of

NOW = datetime(2030, 1, 1, tzinfo=UTC)
TEST = Test(name="a", run="true", metrics=[Csv("loss.csv")], checks=[Threshold("loss", at_most=2)])
TIGHTER = TEST.replace(checks=[Threshold("loss", at_most=1)])


def entry_at(stage, test=TEST):
    verdict, _, cause = stage.partition(" ")
    exit = HostExit(at=NOW, host=0, log="host-0", code=int(cause == "code"))
    entry = Entry(workload=workload_of(test, "/out"), round=1)
    if stage == "abandoned":
        entry.ending = {"verdict": "cancelled", "headline": "cancelled"}
    elif stage != "created":
        entry.outcome = Outcome(ended_at=NOW, hosts=1, exits=[exit])
    if verdict in ("passed", "failed", "error", "cancelled"):
        names = {"suite": "s", "id": "a", "run_id": "r", "headline": ""}
        entry.result = Result(verdict=verdict, cause=cause or None, date=NOW.date(), ended_at=NOW, **names)
    return entry


@pytest.mark.parametrize(
    ("stage", "actions"),
    [
        # After a crash; asked again; on Retry: unchanged, with other checks, with other work.
        ("created", "adopt adopt adopt adopt start"),
        ("abandoned", "start start start start start"),
        ("ended", "judge judge judge judge start"),
        ("passed", "done done done judge start"),
        ("failed check", "done start start judge start"),
        ("failed code", "done start start start start"),
        ("error", "start start start start start"),
        ("cancelled", "done start start start start"),
    ],
)
def test_the_next_action(stage, actions):
    cases = [(1, "nothing"), (1, "nothing", True), (2, "nothing"), (2, "checks"), (2, "work")]
    assert [next_action(entry_at(stage), *case) for case in cases] == actions.split()
    assert next_action(None, 1, "nothing") == "start"


def test_a_file_that_other_attempts_share_is_not_judged_again():
    entry = entry_at("passed", TEST.replace(metrics=[Csv("/data/loss.csv")]))
    assert next_action(entry, 2, "checks") == "start"


@pytest.mark.parametrize(
    ("test", "needs", "has_newer_reference", "change"),
    [
        (TEST.replace(owner="other"), (), False, "nothing"),
        (TIGHTER, (), False, "checks"),
        (TEST, (), True, "checks"),
        (TEST.replace(run="false"), (), False, "work"),
        (TEST, ("/out/newer/",), False, "work"),
        (TEST, None, False, "work"),
    ],
)
def test_what_has_changed(test, needs, has_newer_reference, change):
    assert change_since(entry_at("passed"), test, needs, has_newer_reference) == change


def test_a_copy_that_steps_made_runs_again_when_its_checks_change():
    entry = entry_at("ended", TEST.replace(env={"A": "1"})).model_copy(update={"written": TEST})
    assert change_since(entry, TIGHTER, (), False) == "work"
