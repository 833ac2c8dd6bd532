"""Results as the JSON of `--json`. Scripts depend on these fields, so remove none."""

import json
import math
from collections.abc import Sequence
from typing import Any

from seatrial.history.nights import is_red
from seatrial.spec.result import Result


def run_document(results: Sequence[Result]) -> dict[str, Any]:
    return {
        "suite": results[0].suite,
        "passed": not any(map(is_red, results)),
        "tests": [_test(result) for result in results],
    }


def history_document(results: Sequence[Result]) -> list[dict[str, Any]]:
    return [{"suite": result.suite, "date": result.date.isoformat()} | _test(result) for result in results]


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
            {
                "metric": c.metric,
                "passed": c.passed,
                "state": c.state,
                "message": c.message,
                "value": number(c.value),
            }
            for c in result.checks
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
    }


def number(value: float | None) -> float | str | None:
    """Return a value for JSON, which has no NaN or infinity: those are strings, as in result.json."""
    return value if value is None or math.isfinite(value) else json.dumps(value)
