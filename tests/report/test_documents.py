import math

from seatrial.report.documents import run_document
from seatrial.spec.result import CheckResult, Measurement
from tests.report.helpers import result_of


def test_a_number_that_is_not_finite_is_a_string():
    measurements = [Measurement(metric="loss", value=math.nan), Measurement(metric="speed", value=2)]
    checks = [CheckResult(metric="loss", passed=False, message="no", value=math.inf)]
    [test] = run_document("sample", [result_of("t", "failed", measurements=measurements, checks=checks)])[
        "tests"
    ]
    assert (
        " ".join(test)
        == "id verdict cause blame headline attempts flaky metrics checks warnings output quarantine "
        "trial started_by commit dirty reused kept_until enter label against"
    )
    assert test["metrics"] == {"loss": "NaN", "speed": 2}
    assert test["checks"] == [
        {"metric": "loss", "passed": False, "state": "failed", "message": "no", "value": "Infinity"}
    ]
