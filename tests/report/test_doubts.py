"""A check that is suspect or was not judged shows wherever its result does."""

import io
from xml.etree import ElementTree

import pytest
from rich.console import Console

from seatrial import Site
from seatrial.report.build import write_page
from seatrial.report.documents import junit_xml, run_document
from seatrial.report.terminal import print_summary, verdict_line
from seatrial.spec.result import CheckResult
from tests.report.helpers import result_of
from tests.report.pages import shown_on


@pytest.mark.parametrize(
    ("fields", "state"), [({"suspect": True}, "suspect"), ({"judged": False}, "not_judged")]
)
def test_it_shows_in_the_terminal_json_junit_and_the_report(tmp_path, fields, state):
    result = result_of("train", checks=[CheckResult(metric="speed", passed=True, message="why so", **fields)])
    words = state.replace("_", " ")
    print_summary(Console(file=(terminal := io.StringIO())), [result])
    assert f"{state}: train: why so" in terminal.getvalue()
    assert f"({words})" in verdict_line(result).plain
    document = run_document("sample", [result])
    assert (document["passed"], document["tests"][0]["checks"][0]["state"]) == (True, state)
    case = ElementTree.fromstring(junit_xml([result])).find(".//testcase")
    assert [(child.tag, child.text) for child in case] == [("system-out", f"{state}: why so")]
    write_page(Site(name="s", output=str(tmp_path)), str(tmp_path / "report.html"), [result])
    [test] = shown_on(tmp_path / "report.html")
    assert (test["section"], test["notes"]) == (f"Passing, but {words}", [f"{state}: why so"])
