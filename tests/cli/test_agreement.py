"""JUnit, JSON, the exit status and Prefect's state say the same of every run."""

from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from prefect.states import Cancelled, Crashed

from seatrial.cli import run
from seatrial.flows.suite import _final_state
from seatrial.report.documents import junit_xml, run_document
from seatrial.spec.errors import InfraError
from tests.report.helpers import result_of

VERDICTS = st.sampled_from(["passed", "failed", "error", "skipped", "cancelled"])
TESTS = st.lists(st.tuples(VERDICTS, st.sampled_from([None, "known"])), min_size=1, max_size=4)


def results_of(tests):
    return [result_of(f"t{n}", verdict, quarantine=reason) for n, (verdict, reason) in enumerate(tests)]


def as_the_command_ends(state, results):
    return run.results_of(
        SimpleNamespace(tests=results, left_red=[]), state, {each.id: each for each in results}
    )


def greens(results):
    report = ElementTree.fromstring(junit_xml(results))
    return {
        "JUnit's totals": report.get("failures") == report.get("errors") == "0",
        "JUnit's cases": not report.findall(".//failure") + report.findall(".//error"),
        "JSON": run_document("sample", results)["passed"],
        "exit status": run.exit_status(results) == 0,
    }


@given(TESTS)
@example([("passed", None), ("skipped", None)])
def test_a_run_that_ends_by_itself(tests):
    state = _final_state(SimpleNamespace(trial=False), results := results_of(tests), [])
    expected = all(verdict == "passed" or reason for verdict, reason in tests)
    assert {state.is_completed(), *greens(as_the_command_ends(state, results)).values()} == {expected}


@given(TESTS, st.sampled_from([None, Cancelled(), Crashed()]))
@example([("cancelled", "known")], None)
@example([("passed", None)], Cancelled())
def test_a_run_that_is_stopped_is_never_green(tests, state):
    if all(verdict == "passed" or (reason and verdict != "cancelled") for verdict, reason in tests):
        with pytest.raises(InfraError, match="did not complete"):
            as_the_command_ends(state, results_of(tests))
    else:
        assert not any(greens(as_the_command_ends(state, results_of(tests))).values())
