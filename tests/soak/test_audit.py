"""The audit on nights that are written down, and the plans."""

import json
from collections import Counter
from datetime import UTC, datetime

import pytest

from seatrial.history.tables import rows_of
from seatrial.spec.names import workload_name
from seatrial.spec.result import Measurement, Result
from tests.soak import plan as plans
from tests.soak.audit import STATES, Audit
from tests.soak.ledger import Ledger
from tests.soak.told import TABLES, Told


class Written:
    """A night of one test on two hosts."""

    def __init__(self, folder):
        self.plan = plans.Plan(0)
        self.plan.add(plans.Suite("red", False, 1), [["local", "one host"]])
        self.ledger = Ledger(folder / "ledger", self.plan)
        self.ledger.note("process", at=1, suite="red")
        self.tables, self.files, self.states = {table: [] for table in TABLES}, {}, []

    def ran(self, attempt, at, codes=(0, 0), loss=2.0):
        for host, code in enumerate(codes):
            where = {"test": "t000", "name": f"t000-{attempt}", "host": host}
            self.ledger.note("start", at=at, **where)
            if code is not None:
                self.ledger.note("end", at=at + 1, code=code, loss=None if host else loss, **where)

    def told(self, attempt, at, verdict, loss=2.0, **fields):
        ended = datetime.fromtimestamp(at, UTC)
        fields |= {"suite": "red", "id": "t000", "run_id": "run", "date": ended.date(), "ended_at": ended}
        fields |= {
            "output": f"/red/t000-{attempt}/",
            "measurements": [Measurement(metric="loss", value=loss)],
        }
        result = Result(verdict=verdict, headline="", attempts=attempt, **fields)
        for table, rows in rows_of(result, retried=False).items():
            self.tables[table] += rows
        self.files[f"t000-{attempt}"] = json.loads(result.model_dump_json())
        self.states.append(STATES[verdict])

    @property
    def broken(self):
        self.ledger.catch_up()
        told = Told(self.tables, self.files, {"t000": self.states}, {"first": 5, "second": 21})
        return {violation.promise for violation in Audit(self.plan, self.ledger, told, []).violations}


@pytest.fixture
def night(tmp_path):
    return Written(tmp_path)


@pytest.mark.parametrize(
    ("ran", "verdict", "fields", "true"),
    [
        ({}, "passed", {}, True),
        ({"codes": (0, 4)}, "failed", {"exit_code": 4}, True),
        ({"loss": 3.0}, "failed", {"cause": "check"}, True),
        ({"codes": (0, 4)}, "passed", {}, False),
        ({"codes": (0, None)}, "passed", {}, False),
        ({"loss": 3.0}, "passed", {"loss": 3.0}, False),
        ({"loss": 2.1}, "passed", {}, False),
        ({}, "failed", {"cause": "check"}, False),
        ({"codes": (0, 4)}, "error", {"cause": "preempted"}, False),
        ({"codes": (None, None)}, "cancelled", {}, False),
        ({"codes": (None, None)}, "skipped", {}, False),
    ],
)
def test_a_verdict_needs_its_cause(night, ran, verdict, fields, true):
    night.ran(1, 10, **ran)
    night.told(1, 12, verdict, **fields)
    assert night.broken == (set() if true else {"verdicts"})


def test_a_green_suite_needs_passes(night):
    night.ran(1, 10, codes=(0, 4))
    night.told(1, 12, "failed", exit_code=4)
    night.ledger.note("ended", at=13, suite="red", state="COMPLETED", message="")
    assert night.broken == {"verdicts"}


@pytest.mark.parametrize(("judged_by", "broken"), [("first", {"verdicts"}), ("second", set())])
def test_retry_must_run_a_known_failure_again(night, judged_by, broken):
    night.ran(1, 10, codes=(0, 4))
    night.told(1, 12, "failed", exit_code=4, subflow_link=f"http://prefect/runs/flow-run/{judged_by}")
    night.ledger.note("fault", at=20, kind="retry", suite="red")
    assert night.broken == broken


@pytest.mark.parametrize(("cancelled_at", "broken"), [(12, set()), (40, {"reruns"})])
def test_only_a_cancel_at_its_very_end_excuses_a_rerun(night, cancelled_at, broken):
    night.ran(1, 10)
    night.ledger.note("fault", at=cancelled_at, kind="cancel run", suite="red")
    night.told(1, 41, "cancelled")
    night.ledger.note("fault", at=50, kind="retry", suite="red")
    night.ran(2, 60)
    night.told(2, 62, "passed")
    assert night.broken == broken


@pytest.mark.parametrize(
    ("kept_until", "gone_at", "broken"), [(30, 31, set()), (30, 20, {"leaks"}), (None, 13, {"leaks"})]
)
def test_with_keep_a_failure_stays_until_its_expiry(night, kept_until, gone_at, broken):
    night.plan.suites["red"].keeps = True
    night.ran(1, 10, codes=(0, 4))
    night.told(1, 12, "failed", exit_code=4, kept_until=kept_until)
    night.ledger.note("gone", at=gone_at, test="t000", workload=workload_name("run", "t000", 1))
    assert night.broken == broken


@pytest.mark.parametrize("table", TABLES[:3])
@pytest.mark.parametrize("times", [0, 2])
def test_each_row_is_there_once(night, table, times):
    night.ran(1, 10)
    night.told(1, 12, "passed")
    night.tables[table][:1] *= times
    assert night.broken == {"rows"}


@pytest.mark.parametrize("seed", range(1, 11))
def test_a_seed_gives_one_night_over_all_backends(seed):
    plan = plans.full(seed)
    assert (plan.cases, plan.faults) == (plans.full(seed).cases, plans.full(seed).faults)
    targets = Counter(case.target for case in plan.cases.values() if case.suite != "teal")
    assert (targets.total(), targets.keys()) == (300, plans.HARDWARE.keys())
    assert min(targets.values()) >= 20
