"""JUnit, JSON, the exit status and Prefect's state say the same of every run."""

from collections import defaultdict
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from prefect.states import Cancelled, Crashed

from seatrial.cli.run import _red_unless_completed, _status
from seatrial.flows.suite import _final_state
from seatrial.report.documents import junit_xml, run_document
from seatrial.spec.errors import InfraError
from tests.report.helpers import result_of

RUN = SimpleNamespace(
    labels=SimpleNamespace(trial=False, suite="sample"), warnings=SimpleNamespace(pending=defaultdict(list))
)
VERDICTS = st.sampled_from(["passed", "failed", "error", "skipped", "cancelled"])
TESTS = st.lists(st.tuples(VERDICTS, st.sampled_from([None, "known"])), min_size=1, max_size=4)


def results_of(tests):
    return [result_of(f"t{n}", verdict, quarantine=reason) for n, (verdict, reason) in enumerate(tests)]


def greens(results):
    report = ElementTree.fromstring(junit_xml(results))
    return {
        "JUnit's totals": report.get("failures") == report.get("errors") == "0",
        "JUnit's cases": not report.findall(".//failure") + report.findall(".//error"),
        "JSON": run_document("sample", results)["passed"],
        "exit status": _status(results) == 0,
    }


@given(TESTS)
@example([("passed", None), ("skipped", None)])
def test_a_run_that_ends_by_itself(tests):
    state = _final_state(RUN, results := results_of(tests))
    expected = all(verdict == "passed" or reason for verdict, reason in tests)
    assert {state.is_completed(), *greens(_red_unless_completed(state, results)).values()} == {expected}


@given(TESTS, st.sampled_from([None, Cancelled(), Crashed()]))
@example([("cancelled", "known")], None)
@example([("passed", None)], Cancelled())
def test_a_run_that_is_stopped_is_never_green(tests, state):
    if all(verdict == "passed" or (reason and verdict != "cancelled") for verdict, reason in tests):
        with pytest.raises(InfraError, match="did not complete"):
            _red_unless_completed(state, results_of(tests))
    else:
        assert not any(greens(_red_unless_completed(state, results_of(tests))).values())
