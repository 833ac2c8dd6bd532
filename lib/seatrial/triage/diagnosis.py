"""Find the first failure in a workload's logs, and decide whose fault it is."""

import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, takewhile

from seatrial.spec.errors import BadInput, Blame, Cause
from seatrial.spec.outcome import ScriptEnd
from seatrial.spec.rules import Rule
from seatrial.spec.text import printable, shortened
from seatrial.triage import patterns
from seatrial.triage.matches import Matches, gather, pattern_of
from seatrial.triage.patterns import Priority
from seatrial.triage.root_cause import (
    FATAL,
    Ending,
    PassedLog,
    RootCause,
    find_root_cause,
    form_of,
    has_recovered,
    is_step,
    new_lines,
)
from seatrial.triage.scan import CONTEXT_BYTES, Line, contains, table_for

HEADLINE_CHARACTERS = 400
EXCERPT_BYTES = 1900
NEW_LINES = 10
# What an exit code says when no line explains it.
EXIT_MEANINGS = {
    124: "a command ran into its timeout",
    137: "it was killed, which may be for lack of memory",
    141: "a pipe was closed early, which is a failure under pipefail",
}
_CHUNK = 1 << 20
_NOT_FINITE = re.compile(r"\b(nan|inf)\b", re.IGNORECASE)
_STOPPED = r"SIGTERM caught|death signal, shutting down workers"
# What faulthandler prints, up to the innermost frame of the thread that crashed.
_DUMP = re.compile(
    r'.*Fatal Python error: .*\n(?:.*\n)*?Current thread .*\n  File "(?:.*/)?(.*)", line (\d+) in (.*)'
)

Log = str | bytes | Iterable[str]


@dataclass(frozen=True)
class Triage:
    """The explanation of a failure."""

    cause: Cause
    blame: Blame
    retry: bool  # whether running it again unchanged is worth the cost
    headline: str


@dataclass(frozen=True)
class Diagnosis(Triage):
    """The explanation of a failure, with where it was found."""

    excerpt: str = field(default="", repr=False)
    log: str = ""  # the name of the log that holds the headline
    priority: Priority | None = None  # None if no pattern matched, and the headline is only the best lead
    new_lines: tuple[str, ...] = ()  # near the end of that log, and not in the last passing log
    is_new: bool = False  # whether that log lacks the headline


def triage(
    log: Log, exit_code: int | None = None, reason: str | None = None, passed_log: Log | None = None
) -> Triage:
    """Explain a failure from its log, its exit code, its pod's reason and the log of the test's last pass.

    A log is its text or its lines.
    """
    for name, given in (("log", log), ("passed_log", passed_log or "")):
        if not isinstance(given, Iterable):
            raise BadInput(f"{name} is a {type(given).__name__}; give the log's text, or its lines")
    passed = None if passed_log is None else PassedLog(_chunks(passed_log))
    found = examine({"": _chunks(log)}, exit_code, reason, passed=passed)
    is_explained = found.priority is not None or (reason or "").lower() in patterns.REASONS
    headline = found.headline if is_explained else with_meaning(found.headline, exit_code)
    return Triage(found.cause, found.blame, found.retry, shortened(headline, HEADLINE_CHARACTERS))


def with_meaning(last_line: str, exit_code: int | None) -> str:
    """Return a log's last line, after what the exit code means if it has a known meaning."""
    meaning = EXIT_MEANINGS.get(exit_code or 0)
    return f"{meaning}; last line: {last_line}" if meaning and last_line else meaning or last_line


def around_step(lines: Iterable[str], step: int) -> str:
    """Return the lines around the one that reports a step. If several do, one with a NaN is preferred."""
    named = re.compile(rf"(step|iter|iteration)\W{{0,4}}0*{step}\b(?!\.\d)", re.IGNORECASE)
    window, found = deque([""] * 8, maxlen=8), ""
    for text in chain(lines, [""] * 3):
        window.append(text)
        if named.search(line := window[4]) and ((is_bad := _NOT_FINITE.search(line)) or not found):
            found = "\n".join(shortened(each, EXCERPT_BYTES // 8 - 1) for each in window if each)
            if is_bad:
                break
    return found


def examine(
    logs: Mapping[str, Iterable[bytes]],
    exit_code: int | None,
    reason: str | None = None,
    *,
    timed_out: bool = False,
    rules: Sequence[Rule] = (),
    passed: PassedLog | None = None,
    scripts: Mapping[str, ScriptEnd] | None = None,
    has_backend: bool = False,
) -> Diagnosis:
    """Explain a failure from the logs of several hosts, starting with the host that failed first.

    `scripts` holds how each log's script ended. With `has_backend`, a preemption or a lost node would have
    been reported by the backend, so no line is taken for one. Reading stops at a fault of the test's own.
    """
    table = table_for(tuple(rules))
    best: RootCause | None = None
    finding = _finding(find_root_cause(Matches([], [], {}), Ending(exit_code, reason), None))
    for name, chunks in logs.items():
        script = (scripts or {}).get(name)
        evidence = gather(table, *table.scan(chunks, passed or ()), script)
        hits = [hit for hit in evidence.hits if not (has_backend and _needs_the_backend(hit))]
        if timed_out or best:
            hits = [hit for hit in hits if _is_independent(hit, evidence)]
        evidence = replace(
            evidence, hits=hits, tail=_before_sigterm(evidence.tail) if timed_out else evidence.tail
        )
        found = find_root_cause(evidence, Ending() if best else Ending(exit_code, reason, script), passed)
        if best is None or _explains_more(found, best):
            if best and best.blame == "infra" and _priority(found) != Priority.CAUSE:
                # Beside an infrastructure fault, an exception may be its consequence or a second fault.
                best = replace(best, blame="unclear", retry=False)
                finding = replace(finding, blame="unclear", retry=False)
            else:
                best = found
                finding = replace(
                    _finding(found, evidence.first_to_end),
                    log=name,
                    new_lines=_new_lines(evidence, passed),
                    is_new=passed is not None and found.line.text not in passed,
                )
        if best.blame == "test" and (best.line.pattern or not timed_out):
            break
    return finding


def _before_sigterm(tail: list[Line]) -> list[Line]:
    """Return a log's last lines, without what it printed on being ended."""
    start = max((index for index, line in enumerate(tail) if is_step(line)), default=0)
    return tail[:start] + list(takewhile(lambda line: not contains(_STOPPED, line.text), tail[start:]))


def _priority(found: RootCause) -> int:
    return found.line.pattern.priority if found.line.pattern else 0


def _explains_more(other: RootCause, best: RootCause) -> bool:
    if best.blame != "infra":
        return _priority(other) > max(_priority(best), Priority.AMBIGUOUS)
    if other.blame != "test" or not other.line.pattern:
        return False
    # When a host's hardware fails, its peers crash and raise runtime errors of every kind.
    is_bug = (
        other.line.pattern.regex == patterns.PROGRAMMING_ERROR.regex or "ValueError" in other.line.message
    )
    return best.cause not in FATAL or is_bug or _priority(other) == Priority.CAUSE


def _needs_the_backend(hit: Line) -> bool:
    pattern = pattern_of(hit)
    return pattern.cause in ("preempted", "node_lost") and pattern.blame == "infra" and not pattern.from_site


def _is_independent(hit: Line, evidence: Matches) -> bool:
    """Return whether a line can be more than the result of its host being stopped or losing a peer."""
    pattern = pattern_of(hit)
    from_outside = pattern.cause == "preempted" or (pattern.blame == "infra" and pattern.cause not in FATAL)
    follows = pattern.priority == Priority.FOLLOW_ON or pattern is patterns.CHILD_KILLED
    return not (from_outside or follows or has_recovered(hit, evidence))


def _new_lines(evidence: Matches, passed: PassedLog | None) -> tuple[str, ...]:
    lines = new_lines(evidence, passed) if passed else []
    # The frames of a traceback are new too, and would crowd out its message.
    unindented = [line for line in lines if not line.message.startswith((" ", "\t"))] or lines
    distinct = {form_of(line.text): line for line in unindented}
    return tuple(_cut(line.text, 200) for line in list(distinct.values())[:NEW_LINES])


def _finding(found: RootCause, first_to_end: str | None = None) -> Diagnosis:
    line = found.line
    # The first line of the text before, and the last of the text after, may be partial.
    before = line.before.split(b"\n")[:-1][len(line.before) >= CONTEXT_BYTES :][-12:]
    after = line.after.split(b"\n")[:-1][:5]
    above, below = [_cut(text, 200) for text in before if text], [_cut(text, 200) for text in after if text]
    headline = _cut(line.text, HEADLINE_CHARACTERS)
    while len((excerpt := "\n".join([*above, headline, *below])).encode()) > EXCERPT_BYTES:
        above, below = (above[1:], below) if len(above) > len(below) else (above, below[:-1])
    if line.is_raised and line.message.endswith(":") and line.below:  # its message starts on the next line
        headline = _cut(
            line.text.rstrip() + b" " + line.below[0].removeprefix("E ").strip().encode(), HEADLINE_CHARACTERS
        )
    priority = line.pattern.priority if line.pattern else None
    if crash := _DUMP.match(b"\n".join([line.text, line.after]).decode(errors="replace")):
        headline = shortened(f"{headline} in {crash[3]} ({crash[1]}:{crash[2]})", HEADLINE_CHARACTERS)
    is_untagged = headline and not line.writer and not re.search(r"\brank", headline, re.IGNORECASE)
    if first_to_end and is_untagged and priority in (None, Priority.FOLLOW_ON, Priority.CRASH):
        headline = shortened(f"rank {first_to_end}: {headline.strip()}", HEADLINE_CHARACTERS)
    return Diagnosis(found.cause, found.blame, found.retry, headline, excerpt, priority=priority)


def _cut(data: bytes, limit: int) -> str:
    return shortened(printable(data.decode(errors="replace")), limit)


def _chunks(log: Log) -> Iterable[bytes]:
    for piece in [log] if isinstance(log, str | bytes) else log:
        for start in range(0, len(piece), _CHUNK):
            part = piece[start : start + _CHUNK]
            yield part if isinstance(part, bytes) else part.encode(errors="replace")
        if piece[-1:] not in ("", "\n", b"", b"\n"):
            yield b"\n"
