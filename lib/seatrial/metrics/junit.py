"""Read JUnit XML reports: their counts and times, and whether they fail the test."""

from collections.abc import Iterable, Iterator, Sequence
from xml.etree.ElementTree import Element, fromstring

from seatrial.metrics.files import Malformed, Parser, read_document
from seatrial.spec.text import one_line

MAX_NAMED = 10  # failing cases in one message
_PROBLEMS = ("failure", "error")


class JUnitParser(Parser):
    def __init__(self) -> None:
        super().__init__()
        self.cases = self.passed = 0
        self.failed: list[tuple[str, str]] = []  # each case's name and message
        self.not_run: list[str] = []  # each case's reason
        self.is_pytest = False

    def read(self, url: str, chunks: Iterable[bytes], final: bool) -> None:
        """Read a report and count its cases, since the totals that it states may be absent or too low."""
        if not final:
            return
        errors, seconds = 0, 0.0
        try:
            root = fromstring(read_document(url).lstrip(b" \t\r\n"))
            if root.tag not in ("testsuites", "testsuite"):
                raise ValueError(f"its root is {root.tag}")
            self.is_pytest = any(suite.get("name") == "pytest" for suite in root.iter("testsuite"))
            for case in _cases(root):
                name = one_line(case.get("name") or "unnamed", 200)
                self.cases += 1
                if failure := _failure(case):
                    self.failed.append((name, failure[1]))
                    errors += failure[0] == "error"
                elif (reason := _skip_reason(case)) is not None:
                    self.not_run.append(reason)
                    continue
                elif case.find("skipped") is None:  # an expected failure is no pass
                    self.passed += 1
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


def _cases(root: Element) -> Iterator[Element]:
    """Yield each case by its failure or else its last try, then each suite that failed outside its cases."""
    for suite in root.iter():
        tries: dict[object, Element] = {}
        for case in suite.findall("testcase"):
            key = (case.get("classname"), case.get("name"), case.get("file"))
            if key not in tries or not _failure(tries[key]):
                tries[key] = case
        yield from tries.values()
        if suite.tag in ("testsuite", "testsuites") and _failure(suite):
            inside = (
                each for tag in ("testcase", "testsuite") for each in suite.iter(tag) if each is not suite
            )
            if any(each.tag in _PROBLEMS for each in suite) or not any(map(_failure, inside)):
                yield suite


def _failure(element: Element) -> tuple[str, str] | None:
    """Return whether a case or a suite has a `failure` or an `error`, or says that it has, with its message."""
    if problem := next(((each.tag, _message(each)) for each in element if each.tag in _PROBLEMS), None):
        return problem
    if element.tag != "testcase":
        stated = (key for key in ("failures", "errors") if int(element.get(key) or 0))
        return next((("failure", f'it says {key}="{element.get(key)}"') for key in stated), None)
    if not element.get("name") and element.find("skipped") is None:  # as `pytest.exit` leaves
        return "error", "the run ended in the middle of it"
    return ("failure", "") if _says(element, "fail", "failed", "error") else None


def _skip_reason(case: Element) -> str | None:
    """Return why a case did not run, or None if it did."""
    if (skip := case.find("skipped")) is not None:
        has_run = skip.get("type") == "pytest.xfail" and "[NOTRUN]" not in _message(skip)
        return None if has_run else _message(skip)
    # absltest, GoogleTest and CTest say so only in an attribute.
    return "" if _says(case, "notrun", "disabled", "skipped", "suppressed") else None


def _says(case: Element, *words: str) -> bool:
    return any(case.get(key, "").lower() in words for key in ("status", "result"))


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
        if run and not any(report.passed for report in run):
            if expected := sum(report.cases for report in run) - len(skipped):
                return f"no case passed: {expected} failed as expected, and {len(skipped)} were skipped"
            if not skipped:
                return "no case ran: the JUnit report holds none"
            why = f" ({skipped[0]})" if skipped[0] else ""
            return f"no case ran: all {len(skipped)} were skipped{why}"
    return None
