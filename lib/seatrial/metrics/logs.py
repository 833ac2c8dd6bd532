"""Metrics that a regular expression finds in a log."""

import re
from collections.abc import Iterator
from typing import TextIO

from seatrial.metrics.points import Dimensions, Malformed, Table, as_step, quote
from seatrial.metrics.text import open_text

# A longer line is searched in overlapping pieces.
PIECE = 16_384
OVERLAP = 2_048
_CONTEXT = 64  # more than any number's length

_DIGITS = r"(?:\d+(?:\.\d+|\.(?=[eE][-+]?\d))?|(?<![\w.])\.\d+)"
_NOT_FINITE = r"(?<![A-Za-z])(?i:nan|inf(?:inity)?)(?![A-Za-z])"
_SIGN = r"(?:(?<![\w-])[-+])?"  # not the hyphen of host-0
_NUMBER = re.compile(rf"{_SIGN}(?:{_NOT_FINITE}|{_DIGITS}(?:[eE][-+]?\d+)?)")
_GROUPED = re.compile(
    rf"{_SIGN}\d+(?:(?:\.\d{{3}})*(?:[,_'\u2019\u00a0\u202f]\d+)+(?:\.\d+)?|(?:\.\d+){{2,}})"
)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(?:(?:,\d{3})+\.\d+|(?:,\d{3}){2,}|(?:[^\d.,]\d{3})+(?:\.\d+)?)")
# What a diverging run prints, and a pattern like [\d.]+ leaves out.
_UNFORESEEN = rf"[-+]?{_NOT_FINITE}|[-+]?{_DIGITS}[eE][-+]?\d+|(?<![\w-])[-+]{_DIGITS}"
_SYNTAX = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\(\?P<(\w+)>|[()]", re.DOTALL)
_PREFIX = re.compile(r"[A-Za-z][\w/.-]*$")
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_HARD_SPACE = re.compile(r"(?<!\d)[\u00a0\u202f]|[\u00a0\u202f](?!\d)")  # between digits, it groups them
_PUNCTUATION = " \t.,;:|%()[]{}'\""


def read_log(url: str, regex: str) -> Table:
    matches = Matches(regex)
    with open_text(url) as file:
        matches.read(file, url)
    return matches.finish()


class Matches:
    """What one log printed."""

    def __init__(self, regex: str) -> None:
        self._pattern = _widened(regex)
        self.table = Table()

    def read(self, file: TextIO, url: str, first_line: int = 1) -> None:
        names = self._pattern.groupindex
        for line, match in _matches(file, self._pattern, first_line):
            try:
                found = {name: _value(match, name) for name in names if match[name] is not None}
                step = as_step(found.pop("step")) if "step" in found else None
                dimensions = _prefix(match)
                for name, value in found.items():
                    self.table.add(name, step, value, dimensions)
            except Malformed as error:
                raise Malformed(f"{url}, line {line}: {error}") from None

    def finish(self) -> Table:
        return self.table.without_needless({dimensions for _, dimensions in self.table})


def _prefix(match: re.Match[str]) -> Dimensions:
    """`loss:` also matches in `lm_loss:`, which is another series."""
    start = match.start()
    word = match[0][:1].isalpha() and _PREFIX.search(match.string, max(0, start - _CONTEXT), start)
    return (("prefix", word[0]),) if word else ()


def _widened(regex: str) -> re.Pattern[str]:
    """The pattern, with each metric's group also taking nan, inf, a sign and an exponent."""
    groups: list[str | None] = []

    def widen(token: re.Match[str]) -> str:
        if token[0].startswith("("):
            groups.append(token[1])
        elif token[0] == ")" and groups and groups.pop() not in (None, "step"):
            return f"|{_UNFORESEEN})"
        return token[0]

    try:
        return re.compile(_SYNTAX.sub(widen, regex))
    except re.error:
        raise Malformed("a metric's group cannot be in a look-behind; move it out of there") from None


def _matches(file: TextIO, pattern: re.Pattern[str], line: int) -> Iterator[tuple[int, re.Match[str]]]:
    kept, start = "", 0
    while (piece := file.readline(PIECE)) or kept:
        whole = piece.endswith("\n") or len(piece) < PIECE
        text = _plain(kept + piece.removesuffix("\n"))
        end = len(text) if whole else max(start, len(text) - OVERLAP)
        for match in pattern.finditer(text.rstrip() if whole else text, start):
            if match.start() >= end:
                break
            end = max(end, match.end())
            yield line, match
        if whole:
            line, kept, start = line + 1, "", 0
        else:
            start = min(end, _CONTEXT)
            kept = text[end - start :]


def _plain(text: str) -> str:
    """The line as it looks on a terminal."""
    text = _COLOUR.sub("", text)
    return text if text.isascii() else _HARD_SPACE.sub(" ", text).replace("\u2212", "-")


def _value(match: re.Match[str], name: str) -> float:
    """The whole number of which the group took all or part."""
    text, (start, end) = match.string, match.span(name)
    taken = match[name]
    if core := taken.strip(_PUNCTUATION):
        start += taken.index(core)
        end = start + len(core)
    # A separator that the pattern itself spells out, as in a CSV line, is not inside a number.
    low = start if text[max(match.start(), start - 1) : start] == "," else max(0, start - _CONTEXT)
    high = end if text[end : min(match.end(), end + 1)] == "," else end + _CONTEXT
    for shape in (_GROUPED, _NUMBER):
        for number in shape.finditer(text, low, high):
            if number.start() <= start < number.end() and end <= number.end():
                if shape is _NUMBER:
                    return float(number[0])
                if _THOUSANDS.fullmatch(number[0]):
                    return float(re.sub(r"[^-\d.]", "", number[0]))
                raise Malformed(
                    f"{name} is {quote(number[0])}, which can be read in two ways; print it like 1234.5, "
                    "or put a comma that separates fields in the pattern"
                )
    try:
        return float(taken)
    except ValueError:
        raise Malformed(
            f"{name} is {quote(taken)}, which is not a number; make its group match numbers only, "
            "and write (?:…) for a group that is no metric"
        ) from None
