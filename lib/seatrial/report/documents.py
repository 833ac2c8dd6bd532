"""Results for programs: the JSON of `--json`, and JUnit XML. Scripts depend on these fields, so remove none."""

import json
import math
from collections.abc import Sequence
from io import BytesIO
from typing import Any

from junitparser import Error, Failure, JUnitXml, Skipped, TestCase, TestSuite

from seatrial.history.nights import is_red
from seatrial.report import text
from seatrial.report.terminal import evidence
from seatrial.spec.result import Result
from seatrial.spec.text import one_line


def run_document(suite: str, results: Sequence[Result]) -> dict[str, Any]:
    return {
        "suite": suite,
        "passed": not any(map(is_red, results)),
        "tests": [_test(result) for result in results],
    }


def history_document(results: Sequence[Result]) -> list[dict[str, Any]]:
    return [json.loads(r.model_dump_json()) | _test(r) | {"seconds": seconds(r)} for r in results]


def seconds(result: Result) -> float | None:
    return None if result.duration is None else result.duration.total_seconds()


def _test(result: Result) -> dict[str, Any]:
    return {
        "id": result.id,
        "verdict": result.verdict,
        "cause": result.cause,
        "blame": result.blame,
        "headline": result.headline,
        "attempts": result.attempts,
        "flaky": result.flaky,
        "metrics": {name: number(value) for name, value in result.metrics.items()},
        "checks": [
            check.model_dump(include={"metric", "passed", "message"})
            | {"state": check.state, "value": number(check.value)}
            for check in result.checks
        ],
        "warnings": list(result.warnings),
        "output": result.output,
        "quarantine": result.quarantine,
        "trial": result.trial,
        "started_by": result.started_by,
        "commit": result.commit,
        "dirty": result.dirty,
        "reused": {id: each.model_dump(mode="json") for id, each in result.reused.items()},
        "kept_until": result.kept_until and result.kept_until.isoformat(),
        "enter": list(result.enter),
        "label": result.label,
        "against": result.against and result.against.model_dump(),
    }


def number(value: float | None) -> float | str | None:
    """Return a value for JSON, which has no NaN or infinity: those are strings, as in a result file."""
    return value if value is None or math.isfinite(value) else json.dumps(value)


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
    case = TestCase(one_line(result.id), classname=one_line(result.suite), time=seconds(result) or 0)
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
