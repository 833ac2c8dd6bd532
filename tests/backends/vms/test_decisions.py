"""The VM backend's pure decisions, as tables."""

from datetime import UTC, datetime, timedelta

import pytest

from seatrial.backends.remote.supervisor import Exit, WorkerStatus
from seatrial.backends.vms.provider import Refused, failure
from seatrial.backends.vms.worker import GroupStatus
from tests.standins.vms import compute_api, tpu_api


def at(second):
    return None if second is None else datetime(2026, 3, 14, tzinfo=UTC) + timedelta(seconds=second)


def worker(started=0, ready=None, released=None, failed=100, reason=None):
    exit = failed and Exit(at(failed), 1, "run", reason, ())
    return WorkerStatus(
        at(200), at(started), True, at(ready), at(released), None, None, exit, False, False, False, {}
    )


@pytest.mark.parametrize(
    ("workers", "has_setup", "reason"),
    [
        ([worker(), worker(started=5)], False, None),
        ([worker(), worker(started=60)], False, "began the run at least 60 s apart"),
        ([worker(failed=10), worker(started=60)], False, None),  # it failed before it could miss the other
        ([worker(failed=None), worker(started=60, failed=None)], False, None),
        ([worker(0, 5, 10), worker(0, 5, 50)], True, "began the run at least 40 s apart"),
        ([worker(0, 5, 10), worker(0, 5)], True, "began the run at least 90 s apart"),
        ([worker(0, 5, reason="deadline")] * 2, True, "no flow was there to start the run"),
        ([worker(0, 5, 65, reason="deadline")] * 2, True, "60 s of the timeout went on waiting for the flow"),
        ([worker(0, 5, 6, reason="deadline")] * 2, True, None),
    ],
)
def test_a_failure_is_not_the_tests_if_its_workers_waited_for_the_flow(workers, has_setup, reason):
    found = GroupStatus(workers).infra_reason(has_setup)
    assert found.endswith(reason) if reason else found is None


@pytest.mark.parametrize(
    ("error", "meaning"),
    [
        (compute_api.STOCK_OUT, "stock-out"),
        (compute_api.quota(8), "out of quota"),
        (compute_api.quota(0), ("config", False)),
        (tpu_api.STOCK_OUT, "stock-out"),
        ({"code": 8, "message": tpu_api.quota(32)}, "out of quota"),
        ({"code": 8, "message": tpu_api.quota(0)}, ("config", False)),
        ({"code": 13, "message": "an internal error"}, ("hardware", True)),
        ({"code": 3, "message": "no such runtime"}, ("config", False)),
    ],
)
def test_only_scarcity_is_waited_out(error, meaning):
    found = failure(error)
    assert (
        str(found).partition(":")[0] if isinstance(found, Refused) else (found.cause, found.retry)
    ) == meaning
