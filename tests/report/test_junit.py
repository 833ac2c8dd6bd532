from xml.etree import ElementTree

from hypothesis import example, given
from hypothesis import strategies as st

from seatrial.report.documents import junit_xml
from tests.report.helpers import result_of


def test_each_verdict_has_its_element(tmp_path):
    (log := tmp_path / "host-0.log").write_bytes(b"\x00\x1b[1m]]> <the end> \xff")
    verdicts = ["passed", "failed", "error", "skipped", "cancelled"]
    report = ElementTree.fromstring(junit_xml([result_of(v, v, log=str(log)) for v in verdicts]))
    cases = [[child.tag for child in case] for case in report.iter("testcase")]
    assert cases == [[], ["failure"], ["error"], ["error"], ["error"]]
    assert "]]> <the end>" in report.find(".//failure").text


@given(st.text())
@example("\x00\x0b\uffff<&\"'")
def test_any_text_gives_valid_xml(words):
    result = result_of(words, "failed", suite=words, headline=words, output=words)
    assert ElementTree.fromstring(junit_xml([result])).get("failures") == "1"
