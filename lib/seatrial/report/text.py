"""Users' text and our figures, made fit to show."""

import re
from datetime import timedelta

from seatrial.spec.result import Result

# Colours and cursor moves, then titles and links.
_ESCAPE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)")
# What a terminal acts on or XML refuses, and what reorders the text around it.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Without escape sequences or control characters, but for tabs and newlines."""
    return _CONTROL.sub("\ufffd", re.sub(r"\r\n?", "\n", _ESCAPE.sub("", text)))


def one_line(text: str, limit: int = 500) -> str:
    line = " ".join(printable(text).split())
    return line if len(line) <= limit else f"{line[: limit - 1]}…"


def duration(span: timedelta | None) -> str:
    if span is None:
        return ""
    minutes, seconds = divmod(max(0, round(span.total_seconds())), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def verdict(result: Result) -> str:
    return f"{result.verdict} ({', '.join(marks(result))})" if marks(result) else result.verdict


def marks(result: Result) -> list[str]:
    return ["flaky"] * result.flaky + ["quarantined"] * (result.quarantine is not None)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
