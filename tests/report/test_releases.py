import pytest

from seatrial import LogPattern, NoRegression, Site, Test
from seatrial.records.run_record import Entry, RunRecord
from seatrial.report.releases import compare_runs
from seatrial.spec.result import CheckResult, Measurement
from tests.helpers import workload_of
from tests.report.helpers import result_of

HANG = result_of("train", "failed", cause="hang")


def timed(value, passed=True):
    return result_of(
        "train",
        **{} if passed else {"verdict": "failed", "cause": "check"},
        measurements=[Measurement(metric="time", value=value)] if value else [],
        checks=[CheckResult(metric="time", passed=passed, message="")],
    )


@pytest.mark.parametrize(
    ("old", "new", "change"),
    [
        (timed(1, passed=False), HANG, "worse"),
        (HANG, HANG, "missing"),
        (timed(1, passed=False), timed(3), "worse"),
        (timed(1, passed=False), timed(None), "missing"),
        (timed(1, passed=False), timed(1), "better"),
        (timed(1, passed=False), timed(1, passed=False), "same"),
        (timed(3), timed(1, passed=False), "worse"),
        (HANG, timed(3), "better"),
        (HANG, timed(3, passed=False), "missing"),
    ],
)
def test_a_failing_base_excuses_neither_a_hang_nor_a_slowdown(tmp_path, old, new, change):
    site = Site(name="embedded", output=str(tmp_path / "output"))
    test = Test(
        name="train",
        run="true",
        metrics=[LogPattern(r"time (?P<time>\d+)")],
        checks=[NoRegression("time", better="lower")],
    )
    RunRecord(site.output_root, "run").entries.put(
        "train", Entry(workload=workload_of(test, tmp_path), round=1)
    )
    [row] = compare_runs(site, *({("sample", "train"): each} for each in (old, new)))
    assert row["change"] == change
