"""Format durations, counts and verdicts."""

from datetime import timedelta

from seatrial.spec.result import Result
from seatrial.spec.text import one_line


def duration(span: timedelta | None) -> str:
    if span is None:
        return ""
    minutes, seconds = divmod(max(0, round(span.total_seconds())), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def verdict(result: Result) -> str:
    word = "paused" if result.paused else result.verdict
    return f"{word} ({', '.join(marks(result))})" if marks(result) else word


def marks(result: Result) -> list[str]:
    doubts = sorted({check.state.replace("_", " ") for check in result.doubts if result.passed}, reverse=True)
    return ["flaky"] * result.flaky + ["quarantined"] * (result.quarantine is not None) + doubts


def doubts(result: Result) -> list[str]:
    """Return a line for each check that is suspect or was not judged."""
    return [one_line(f"{check.state}: {check.message}") for check in result.doubts]


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
