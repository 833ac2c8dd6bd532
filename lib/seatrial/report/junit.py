"""Results as JUnit XML, for CI systems."""

from collections.abc import Sequence
from io import BytesIO

from junitparser import Error, Failure, JUnitXml, Skipped, TestCase, TestSuite

from seatrial.history.nights import is_red
from seatrial.report import text
from seatrial.report.terminal import evidence
from seatrial.spec.result import Result
from seatrial.spec.text import one_line


def junit_xml(results: Sequence[Result]) -> bytes:
    suite = TestSuite(one_line(results[0].suite) if results else "seatrial")
    suite.add_testcases([_case(result) for result in results])
    report = JUnitXml()
    report.add_testsuite(suite)
    report.update_statistics()  # type: ignore[no-untyped-call]
    file = BytesIO()
    report.write(file)
    return file.getvalue()


def _case(result: Result) -> TestCase:
    seconds = result.duration.total_seconds() if result.duration else 0
    case = TestCase(one_line(result.id), classname=one_line(result.suite), time=seconds)
    if not result.passed:
        # CI systems show a skip as green, so a skipped or cancelled test that counts is an error.
        kind = Skipped if not is_red(result) else Failure if result.verdict == "failed" else Error
        prefix = "" if is_red(result) else f"{result.verdict} in quarantine: "
        element = kind(one_line(prefix + result.headline), result.cause or result.verdict)
        element.text = "\n".join(evidence(result))
        case.result = [element]
    if result.doubts:
        case.system_out = "\n".join(text.doubts(result))
    return case
