"""Read JUnit XML reports: their counts and times, and whether they fail the test."""

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element, fromstring

from seatrial.metrics.files import Parser, read_document
from seatrial.metrics.points import Malformed
from seatrial.spec.text import one_line

MAX_NAMED = 10  # failing cases in one message


class JUnitParser(Parser):
    def __init__(self) -> None:
        super().__init__()
        self.cases = 0
        self.failed: list[tuple[str, str]] = []  # each case's name and message
        self.not_run: list[str] = []  # each case's reason
        self.is_pytest = False

    def read(self, url: str, chunks: Iterable[bytes], final: bool) -> None:
        """Read a report and count its cases, since the totals that it states may be absent or wrong."""
        if not final:
            return
        errors, seconds = 0, 0.0
        try:
            root = fromstring(read_document(url).lstrip(b" \t\r\n"))
            if root.tag not in ("testsuites", "testsuite"):
                raise ValueError(f"its root is {root.tag}")
            self.is_pytest = any(suite.get("name") == "pytest" for suite in root.iter("testsuite"))
            # A suite whose set-up or tear-down failed counts as one more case.
            for case in (*root.iter("testcase"), *filter(_problems, root.iter("testsuite"))):
                name = one_line(case.get("name") or "unnamed", 200)
                self.cases += 1
                if problems := _problems(case):
                    self.failed.append((name, _message(problems[0])))
                    errors += problems[0].tag == "error"
                elif (reason := _skip_reason(case)) is not None:
                    self.not_run.append(reason)
                    continue
                if case.tag == "testcase" and (written := case.get("time")):
                    seconds += (time := _seconds(written))
                    label = ".".join(filter(None, [case.get("classname"), name]))
                    self.table.add("testcase/time", None, time)
                    self.table.add("time", None, time, (("case", one_line(label)),))
        except (SyntaxError, ValueError, LookupError, RecursionError) as error:
            raise Malformed(
                f"{url} is not a whole JUnit report ({one_line(str(error))}); correct it"
            ) from None
        counts = {"tests": self.cases, "failures": len(self.failed) - errors, "errors": errors}
        for name, value in (counts | {"skipped": len(self.not_run), "time": seconds}).items():
            self.table.add(f"testsuite/{name}", None, value)


def _problems(element: Element) -> list[Element]:
    return [child for child in element if child.tag in ("failure", "error")]


def _skip_reason(case: Element) -> str | None:
    """Return why a case did not run, or None if it did."""
    if (skip := case.find("skipped")) is not None:
        return None if skip.get("type") == "pytest.xfail" else _message(skip)
    # absltest, GoogleTest and CTest say so only in an attribute.
    return "" if case.get("status") in ("notrun", "disabled") else None


def _seconds(text: str) -> float:
    """Return a case's time. Maven groups its thousands with commas, and some locales write 1.234 as 1,234."""
    return float(text.replace(",", "" if "." in text else "."))


def _message(result: Element) -> str:
    return one_line((result.get("message") or result.text or "").strip().partition("\n")[0], 120)


def describe_failure(reports: Sequence[JUnitParser]) -> str | None:
    """Return why these reports fail the test, or None if they do not."""
    cases = sum(report.cases for report in reports)
    if failed := [case for report in reports for case in report.failed]:
        (first, why), rest = failed[0], [name for name, _ in failed[1:MAX_NAMED]]
        names = ", ".join([f"{first} ({why})" if why else first, *rest, *["…"] * (len(failed) > MAX_NAMED)])
        return f"{len(failed)} of {cases} cases failed: {names}"
    # Other tools write a report for each class, of which some may well be skipped whole.
    for run in [reports, *([report] for report in reports if report.is_pytest and report.cases)]:
        skipped = [reason for report in run for reason in report.not_run]
        if run and len(skipped) == sum(report.cases for report in run):
            if not skipped:
                return "no case ran: the JUnit report holds none"
            why = f" ({skipped[0]})" if skipped[0] else ""
            return f"no case ran: all {len(skipped)} were skipped{why}"
    return None
