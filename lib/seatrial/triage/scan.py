"""Find the lines of a log that match a triage pattern, in one pass and in bounded memory.

Each knows its place in the structures around it: tracebacks, exception chains and pytest's reports.
"""

import re
from collections import deque
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, pairwise, takewhile
from typing import Any

import re2

from seatrial.spec.rules import Rule, search_options
from seatrial.triage.patterns import (
    EXCEPTION_NAME,
    HARMLESS,
    INDEX_UNREACHABLE,
    PACKAGE_INDEX,
    PATTERNS,
    UNCAUGHT,
    WARNING,
    Pattern,
    Priority,
)

CONTEXT_BYTES = 4000

_WRITER = re.compile(rb"(?:\d{4}-\S{1,40}Z |\d{1,4}: +)?(\[[a-zA-Z_-]+ ?\d+\]|\(\w+ pid=\d+)")
# What launchers, container runtimes and loggers put before a message. Each part takes one space with it.
_PREFIX = re.compile(
    r"""(?:(?:
        \[[^\[\]]{1,80}\]:?                                     # [rank0]: or [core.py:683]
      | \(\w{1,60}\ pid=[^)]{1,80}\)                            # (Worker pid=517, ip=…)
      | (?:\d{4}-)?\d\d-\d\d[T ]\d\d:\d\d:\d\d[\d.,]{0,10}Z?:?  # a time
      | [EWIF]\d{4}\ [\d:.]{8,20}\ +\d+\ \S{1,200}\]            # absl and glog
      | (?:ERROR|WARNING|INFO|CRITICAL)(?=\ [\d\[])
      | \S{1,80}\.py:\d+\]
      | (?:[a-z][a-z\d.-]{0,60})?\d{1,4}:(?=\ )                 # srun --label, and pdsh
      | \#\d{1,4}\ \d{1,6}\.\d{1,3}(?=\ )                        # docker build
    )\ ?){0,8}""",
    re.VERBOSE,
)
_EXCEPTION = re.compile(rf"(?:{EXCEPTION_NAME}|Exception|Failed)(?::|$)|assert ")
_FRAME = re.compile(r'\s*File ".*", line \d+,? in ')
# What faulthandler prints after a crash, which may be hundreds of lines.
_DUMPED = re.compile(rb'  File ".*", line \d+ in |(Current t|T)hread 0x|Extension modules: ')
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_IGNORED = ("Exception ignored", "Error in atexit", "--- Logging error", "Error in sys.excepthook")
# pytest's source listing and local variables, rich's framed tracebacks, and commands traced by `set -x`.
_LISTING = re.compile(r">\s{3}|\w+ += |[│╭╰]|\+{1,9} (?!Timeout)")
_PYTEST_SECTION = re.compile(r"[_=-]{3,} .* [_=-]{3,}$")


def message_of(text: str) -> str:
    """Return a line without the tags, times and logger names before it. Its indentation is kept."""
    prefix = _PREFIX.match(text)
    assert prefix
    return text[prefix.end() :].rstrip()


def is_exception(message: str) -> bool:
    """Return whether a message is the first line of an exception, as Python or pytest prints it."""
    quoted_by_pytest = message.startswith("E  ")
    found = _EXCEPTION.match(message.removeprefix("E ").lstrip())
    return bool(found) and (quoted_by_pytest or not message.lstrip().startswith("assert "))


def is_traceback(message: str) -> bool:
    """Return whether a message is the first line of a traceback."""
    return "Traceback (most recent call last)" in message


@dataclass(frozen=True)
class Line:
    """One line of a log. A line that matched a pattern also has the text before and after it."""

    offset: int
    text: bytes
    pattern: Pattern | None = None
    before: bytes = b""
    after: bytes = b""

    @cached_property
    def writer(self) -> bytes:
        """The tag of the host, rank or process that printed the line, where several share a log."""
        return _writer(self.text)

    @cached_property
    def message(self) -> str:
        return message_of(self.text.decode(errors="replace"))

    @cached_property
    def above(self) -> list[str]:
        """The messages that the same writer printed before this line, nearest first."""
        return self._messages(self.before.split(b"\n")[len(self.before) >= CONTEXT_BYTES :][::-1])

    @cached_property
    def below(self) -> list[str]:
        """The messages that the same writer printed after this line, nearest first."""
        return self._messages(self.after.split(b"\n")[:-1])

    def _messages(self, lines: list[bytes]) -> list[str]:
        own = (message_of(line.decode(errors="replace")) for line in lines if _writer(line) == self.writer)
        return [message for message in own if message.strip() not in ("", "E")]

    @property
    def is_raised(self) -> bool:
        """Whether the line starts an exception."""
        return is_exception(self.message)

    @cached_property
    def frames(self) -> list[str]:
        """The traceback above an exception, up to but without its first line."""
        return list(
            takewhile(lambda line: line.startswith((" ", "\t")) and not is_traceback(line), self.above)
        )

    @property
    def is_source_code(self) -> bool:
        """Whether the line is code or a variable that a traceback quotes, and so reports nothing itself."""
        if self.is_raised and not (self.above and _FRAME.match(self.above[0]) and self._is_indented_more):
            return False
        if _FRAME.match(self.message) or _LISTING.match(self.message):
            return True
        if self.above and _FRAME.match(self.above[0]):
            return self._is_indented_more
        # pytest lists a whole function, down to the line that it marks with ">".
        code = list(takewhile(lambda line: line.startswith(("    ", ">   ")), [self.message, *self.below]))
        return len(code) > max(len(self.below), 30) or any(line.startswith(">   ") for line in code)

    @property
    def _is_indented_more(self) -> bool:
        return _indent(self.message) > _indent(self.above[0])

    @property
    def is_ignored(self) -> bool:
        """Whether the line ends a traceback that Python printed and ignored, as it does at shutdown."""
        heading = self.above[len(self.frames) :][:2]
        return self.is_raised and any(line.startswith(_IGNORED) for line in heading)

    @property
    def is_chained(self) -> bool:
        """Whether another exception was raised while this line's exception was handled."""
        for line in self.below[:12]:
            if line.removeprefix("E ").lstrip().startswith(_CHAINED):
                return True
            if is_traceback(line) or _PYTEST_SECTION.match(line):
                break
        return False

    @cached_property
    def exception(self) -> str:
        """The first line of the exception whose message this line is part of, or an empty string."""
        if self.is_raised:
            return self.message
        by_pytest = self.message.startswith("E ")
        for line in self.above[: 60 if by_pytest else 6]:
            if is_exception(line):
                return line
            starts_a_part = is_traceback(line) or _FRAME.match(line) or _PYTEST_SECTION.match(line)
            if starts_a_part or (by_pytest and not line.startswith("E ")):
                break
        return ""


def _writer(text: bytes) -> bytes:
    return tag[1] if (tag := _WRITER.match(text)) else b""


def _indent(message: str) -> int:
    return len(message) - len(message.lstrip())


LINE_BYTES = 4000  # of a longer line, only the start and the text around a match are kept
_LEAD_IN = 200
TAIL_LINES = 200
# How many of each pattern's matches are kept.
FIRST_HITS, LAST_HITS = 4, 16
BLOCK_BYTES = 1 << 16  # smaller chunks are joined, so that a line's context is in the blocks next to it

_COLOUR = re.compile(rb"\x1b\[[0-9;]{0,20}[a-zA-Z]")


@lru_cache(maxsize=32)
def compiled(regex: str) -> Any:
    """Return a case-insensitive RE2 expression for searching bytes."""
    return re2.compile(f"(?m){regex}".encode(), search_options())


def contains(regex: str, text: bytes) -> bool:
    """Return whether a regular expression is found in a text, in any letter case."""
    return bool(compiled(regex).search(text))


class PatternTable:
    """A site's rules and the built-in patterns, compiled to be searched at once."""

    def __init__(self, rules: tuple[Rule, ...]) -> None:
        own = [Pattern(r.cause, r.blame, r.retry, Priority.CAUSE, r.pattern, from_site=True) for r in rules]
        self._patterns = [*own, *PATTERNS]
        self._any = compiled("|".join(f"(?:{pattern.regex})" for pattern in self._patterns))
        self._each = re2.Set.SearchSet(search_options())
        for regex in [*(pattern.regex for pattern in self._patterns), HARMLESS, WARNING, UNCAUGHT]:
            self._each.Add(regex.encode())
        self._each.Compile()

    def all_matches(self, line: bytes) -> list[Pattern]:
        """Return every pattern that matches a line."""
        return [
            self._patterns[index] for index in self._each.Match(line) or () if index < len(self._patterns)
        ]

    def match(self, line: bytes) -> Pattern | None:
        """Return the first pattern that matches a line, unless the line is harmless or only a warning."""
        found = self._each.Match(line) or ()
        harmless, warning, uncaught = range(len(self._patterns), len(self._patterns) + 3)
        if (first := min(found, default=harmless)) >= harmless:
            return None
        pattern = self._patterns[first]
        if uncaught in found or pattern.from_site or pattern is INDEX_UNREACHABLE:
            return pattern
        return None if harmless in found or (warning in found and not pattern.in_warnings) else pattern

    def scan(self, chunks: Iterable[bytes], known: Container[bytes] = ()) -> tuple[list[Line], list[Line]]:
        """Return a log's hits and its last lines. A line in `known` is no hit, but for pip's list of indexes."""
        first: dict[Pattern, list[Line]] = {}
        latest: dict[Pattern, deque[Line]] = {}
        tail: deque[Line] = deque(maxlen=TAIL_LINES)
        offset, previous = 0, b""
        for block, following in pairwise(chain(blocks(chunks), [b""])):
            end = 0
            while end < len(block) and (match := self._any.search(block, end)):
                start = block.rfind(b"\n", 0, match.start() + 1) + 1
                end = block.find(b"\n", start) + 1 or len(block)
                text = block[start : min(end - 1, start + LINE_BYTES)]
                if start + LINE_BYTES < match.end() < end:  # the start says who logged it, and at what level
                    around = block[match.end() - _LEAD_IN : min(end - 1, match.end() + _LEAD_IN)]
                    text = text[:80] + b" ... " + around
                if (pattern := self.match(text)) and (pattern is PACKAGE_INDEX or text not in known):
                    before = block[max(0, start - CONTEXT_BYTES) : start]
                    after = block[end : end + CONTEXT_BYTES]
                    before = previous + before if start < CONTEXT_BYTES else before
                    after += following[: CONTEXT_BYTES - len(after)]
                    hit = Line(offset + start, text, pattern, before, after)
                    if len(first.setdefault(pattern, [])) < FIRST_HITS:
                        first[pattern].append(hit)
                    else:
                        latest.setdefault(pattern, deque(maxlen=LAST_HITS)).append(hit)
            tail.extend(_last_lines(block, offset))
            offset, previous = offset + len(block), block[-CONTEXT_BYTES:]
        hits = chain(*first.values(), *latest.values())
        return sorted(hits, key=lambda hit: hit.offset), list(tail)


table_for = lru_cache(maxsize=4)(PatternTable)


def blocks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield a log in blocks of whole lines, without colours. A carriage return also ends a line."""
    rest = b""
    for chunk in _joined(chunks):
        data = rest + chunk
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        cut = data.rfind(b"\n") + 1
        rest = data[cut:]
        if len(rest) > BLOCK_BYTES:  # a huge line is read in pieces that overlap
            yield _plain(data + b"\n")
            rest = rest[-_LEAD_IN:]
        elif cut:
            yield _plain(data[:cut])
    if rest:
        yield _plain(rest + b"\n")


def _joined(chunks: Iterable[bytes]) -> Iterator[bytes]:
    pending: list[bytes] = []
    size = 0
    for chunk in chunks:
        pending.append(chunk)
        size += len(chunk)
        if size >= BLOCK_BYTES:
            yield b"".join(pending)
            pending, size = [], 0
    yield b"".join(pending)


def _plain(block: bytes) -> bytes:
    return (_COLOUR.sub(b"", block) if b"\x1b" in block else block).removeprefix(b"\xef\xbb\xbf")


def _last_lines(block: bytes, offset: int) -> list[Line]:
    lines: list[Line] = []
    end = len(block.rstrip())
    while end > 0 and len(lines) < TAIL_LINES:
        start = block.rfind(b"\n", 0, end) + 1
        if (text := block[start : min(end, start + LINE_BYTES)]).strip() and not _DUMPED.match(text):
            lines.append(Line(offset + start, text))
        end = start - 1
    return lines[::-1]
