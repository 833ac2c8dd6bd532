from datetime import UTC, date, datetime, timedelta

import pytest

from seatrial import LogPattern, TensorBoard
from seatrial.spec.events import HostExit, Interrupted
from seatrial.spec.outcome import Outcome
from seatrial.spec.test import Test
from seatrial.spec.workload import Workload
from tests.helpers import workload_of

NOON = datetime(2026, 3, 14, 12, tzinfo=UTC)


def workload(test=None, **fields):
    defaults = {"run_id": "run", "date": date(2026, 3, 13), "created_at": NOON}
    return workload_of(test or Test(name="train", run="true"), "/out", **defaults | fields)


def test_placeholders_are_filled_in_env_and_paths_and_not_in_scripts():
    sources = [TensorBoard("{output}tb"), LogPattern("(?P<x>{date})")]
    env = {"A": "{date} {run_name} {output} {needs}"}
    one = workload(Test(name="train", run="echo {date}", env=env, metrics=sources), needs=("/a/", "/b/"))
    assert one.env["A"] == f"2026-03-13 {one.run_name} /out/sample/{one.run_name}/ /a/"
    assert one.env["SEATRIAL_NEEDS"] == "/a/\n/b/"
    assert one.env["GCS_OUTPUT"] == one.env["SEATRIAL_OUTPUT"] == one.output
    assert one.sources == [TensorBoard(f"{one.output}tb"), sources[1]]
    assert one.test.run == "echo {date}"


@pytest.mark.parametrize("text", ["${date}", "{other}", '{"a": {"b": 1}}', "{", "{}", "{DATE}"])
def test_other_braces_stay(text):
    assert workload().fill(text) == text


def test_what_is_filled_in_is_not_read_again():
    assert workload(needs=(r"/{date}\1/",)).fill("{needs}") == r"/{date}\1/"


def test_each_attempt_of_each_run_has_its_own_name_and_folder():
    all_ = [workload(), workload(attempt=2), workload(run_id="other")]
    assert len({one.name for one in all_}) == len({one.output for one in all_}) == 3


def test_a_name_cannot_lead_out_of_the_output_folder():
    assert workload(Test(name="../../x", run="true")).output.startswith("/out/sample/x-")


def test_it_expires_after_both_clocks_and_survives_json():
    one = workload()
    assert one.expires_at > NOON + one.test.timeout + one.test.queue_timeout
    assert Workload.model_validate_json(one.model_dump_json()) == one


def ended(host, code, reason=None, second=0):
    return HostExit(NOON + timedelta(seconds=second), host, f"host-{host}", code, reason=reason)


@pytest.mark.parametrize(
    ("fields", "succeeded"),
    [
        ({}, True),
        ({"hosts": 0, "exits": []}, False),
        ({"hosts": 3}, False),
        ({"exits": [ended(0, 0), ended(0, 0)]}, False),
        ({"exits": [ended(0, 0), ended(1, 3)]}, False),
        ({"exits": [ended(0, 0), ended(1, 0, "deadline")]}, False),
        ({"expired": "timeout"}, False),
        ({"interrupted": Interrupted(NOON, "preempted", "gone", True)}, False),
    ],
)
def test_only_a_clean_exit_of_every_host_succeeds(fields, succeeded):
    defaults = {"ended_at": NOON, "hosts": 2, "exits": [ended(0, 0), ended(1, 0)]}
    assert Outcome(**defaults | fields).succeeded == succeeded


def test_the_first_failure_is_not_a_host_that_was_stopped():
    exits = [ended(0, 143, "stopped"), ended(1, 1, second=2), ended(2, 3, second=1)]
    assert Outcome(ended_at=NOON, hosts=3, exits=exits).first_failure.host == 2


def test_the_shared_folder_is_one_for_all_tests_and_attempts_of_a_run():
    one = workload(Test(name="a", run="true", env={"A": "{shared}x {run_id}"}))
    assert one.env["A"] == f"{one.env['SEATRIAL_SHARED']}x {one.env['SEATRIAL_RUN_ID']}"
    assert one.shared.startswith("/out/sample/shared-2026-03-13-")
    assert one.shared == workload(attempt=2, created_at=NOON + timedelta(days=1)).shared
    assert one.shared != workload(run_id="another").shared
