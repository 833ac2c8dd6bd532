"""Find metrics in a log with a regular expression."""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from itertools import combinations
from operator import itemgetter

import numpy as np

from seatrial.metrics.files import Dimensions, Malformed, Parser, PointTable, as_step, quote, text_decoder
from seatrial.metrics.patterns import DIGITS, DOUBT, GROUPING, NOT_FINITE, widen, without_doubt
from seatrial.metrics.units import convert, unit_at
from seatrial.spec.search import Match, TimedPattern, TooSlow
from seatrial.spec.series import NULL

# A longer line is searched in overlapping pieces.
PIECE = 16_384
OVERLAP = 2_048
_CONTEXT = 64  # more than any number's length

_SIGN = r"(?:(?<![\w-])[-+])?"  # not the hyphen of host-0
_NUMBER = re.compile(rf"{_SIGN}(?:{NOT_FINITE}|{DIGITS}(?:[eE][-+]?\d+)?)")
_GROUPED = re.compile(rf"{_SIGN}\d+(?:(?:\.\d{{3}})*(?:{GROUPING}\d+)+(?:\.\d+)?|(?:\.\d+){{2,}})")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(?:(?:,\d\d)*(?:,\d{3})+|(?:[^\d.,]\d{3})+)(?:\.\d+)?")
_WELL_GROUPED = re.compile(r"(?:(?:[^,\n]*|[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?)\n)*+")  # one number a line
_NOT_IN_NUMBER = re.compile(r"[^-\d.]")
# What may continue a number, in the one character before it and in the two after it.
_JOINS_BEFORE = re.compile(rf"[-+.\deE]|{GROUPING}")
_JOINS_AFTER = re.compile(rf"\d|(?:\.|{GROUPING})\d|\.[eE]|[eE][-+\d]")
_MAGNITUDE = re.compile(r"[kKM](?![A-Za-z])")
_PREFIX = re.compile(r"[A-Za-z][\w/.-]*\Z")
_IN_PREFIX = re.compile(r"[\w/.-]")
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_HARD_SPACE = re.compile(r"(?<!\d)[\u00a0\u202f]|[\u00a0\u202f](?!\d)")  # between digits, it groups them
_PUNCTUATION = " \t.,;:|%()[]{}'\""


class LogParser(Parser):
    """Reads what one log printed. It takes bytes, and knows nothing of where they are stored."""

    def __init__(self, regex: str) -> None:
        super().__init__()
        widened, self._written_units = widen(regex)
        self._pattern, self._sure = TimedPattern(widened, regex), TimedPattern(without_doubt(widened))
        self._names = list(re.compile(regex).groupindex)
        self._units: dict[tuple[str, Dimensions], set[str]] = defaultdict(set)  # seen in each series
        self.doubts, self.doubtful_line = 0, ""  # how many lines nearly fit, and the last of them
        self._otherwise: PointTable | None = None  # the table with those lines, once there are any
        self._takes_magnitude = bool(re.search(r"\)[(?:\[|]*[kKM]", regex))
        self._decoder = text_decoder()
        self._line = 1  # the number of the line that has not ended
        self._held = ""  # what is kept of that line
        self._searched = 0  # how much of `_held` needs no more search

    def feed(self, url: str, chunk: bytes, final: bool = False) -> None:
        text = _as_displayed(self._held + self._decoder.decode(chunk, final))
        *lines, self._held = (f"{text}\n" if final else text).split("\n")
        lines = list(map(str.rstrip, lines))
        try:
            if self._searched or max(map(len, lines), default=0) > PIECE or not self._add_at_once(lines):
                for line in lines:
                    self._add_each(self._search(line, len(line)))
                    self._line, self._searched = self._line + 1, 0
            if len(self._held) > 2 * PIECE:
                self._add_each(self._search(self._held, len(self._held) - OVERLAP))
                self._held, self._searched = self._held[self._searched - _CONTEXT :], _CONTEXT
        except (Malformed, TooSlow) as error:
            raise Malformed(f"{url}, line {self._line}: {error}") from None

    def finish(self, growing: bool = False) -> PointTable:
        return self.table.without_needless(["prefix"])

    def otherwise(self) -> PointTable:
        """Return the values if the lines that nearly fit are read too."""
        return (self._otherwise or self.table).without_needless(["prefix"])

    def _search(self, line: str, stop: int) -> Iterator[Match]:
        """Yield the matches that start before `stop`, piece by piece, so that time stays linear."""
        while (start := self._searched) < stop:
            self._searched = stop if start + PIECE >= len(line) else min(stop, start + PIECE - OVERLAP)
            for match in self._pattern.matches(line, start, start + PIECE):
                if match.start() >= self._searched:
                    break
                self._searched = max(self._searched, match.end())
                yield match

    def _add_each(self, matches: Iterator[Match]) -> None:
        for match in matches:
            if match.groupdict().get(DOUBT) is not None:
                # What the pattern takes as it is written comes first.
                sure = self._sure.matches(match.string, match.start(), match.start() + PIECE)
                if sure := [each for each in sure if each.start() < match.end()]:
                    self._add_each(iter(sure))
                else:
                    self._add_doubtful(match)
                continue
            found = {name: _value(match, name) for name in self._names if match[name] is not None}
            for name in () if self._takes_magnitude else found:
                if unit := _MAGNITUDE.match(match.string, match.end(name)):
                    raise Malformed(
                        f"{name} is {quote(match[name] + unit[0])}, and {unit[0]} is not read; print the "
                        "number in full, or put the letter after its group if every line has it"
                    )
            step = as_step(found.pop("step")) if "step" in found else None
            for name, value in found.items():
                self._require_one_unit([match], name)
                for table in (self.table,) if self._otherwise is None else (self.table, self._otherwise):
                    table.add(name, step, value, _prefix(match))

    def _require_one_unit(self, matches: list[Match], name: str) -> None:
        """Refuse numbers in units of different sizes, which no one limit fits."""
        seen = self._units[name, _prefix(matches[0])]
        following = {
            match.string[(end := match.end(name)) : end + 16].partition("\n")[0] for match in matches
        }
        seen.update(unit_at(text, 0) for text in following)
        for one, other in combinations(sorted(seen), 2):
            if convert(2, one, other) not in (None, 2):
                raise Malformed(
                    f"{name} is printed with {one or 'no unit'} and with {other}; "
                    "put just one of them after its group, and checks hold for the other lines too"
                )

    def _add_doubtful(self, match: Match) -> None:
        """Add a line that nearly fits to the other reading. A word is a `null` there, once the values have begun."""
        self.doubts, self.doubtful_line = self.doubts + 1, match.string[max(0, match.start() - OVERLAP) :]
        table = self._otherwise = deepcopy(self.table) if self._otherwise is None else self._otherwise
        found, dimensions = {name: NULL for name in self._names if match[name] is not None}, _prefix(match)
        for name in found:
            with suppress(Malformed):
                found[name] = _value(match, name)
                if wanted := self._written_units.get(name):
                    converted = convert(found[name], unit_at(match.string, match.end(name)), wanted)
                    found[name] = found[name] if converted is None else converted
        step = found.pop("step", NULL)
        for name, value in found.items():
            if value is not NULL or (name, dimensions) in table:
                table.add(name, as_step(step) if step.is_integer() else None, value, dimensions)

    def _add_at_once(self, lines: list[str]) -> bool:
        """Add many lines column by column, which is faster. Return False if they need `_add_each`."""
        matches = self._pattern.matches_in_all(list(filter(None, lines)))
        if DOUBT in self._pattern.pattern.groupindex and any(match[DOUBT] is not None for match in matches):
            return False
        by_prefix: dict[Dimensions, list[Match]] = {(): matches} if matches else {}
        if _IN_PREFIX.search("".join({m.string[start - 1] for m in matches if (start := m.start())})):
            by_prefix = {}
            for match in matches:
                by_prefix.setdefault(_prefix(match), []).append(match)
        try:
            found = {
                dimensions: {name: _column(alike, name) for name in self._names}
                for dimensions, alike in by_prefix.items()
            }
            steps = {key: _steps(columns.pop("step")) for key, columns in found.items() if "step" in columns}
            for dimensions, columns in found.items():
                for name in columns:
                    self._require_one_unit(by_prefix[dimensions], name)
        except (Malformed, TypeError):  # the latter for an optional group that is absent
            return False
        for dimensions, columns in found.items():
            for name, values in columns.items():
                for table in (self.table,) if self._otherwise is None else (self.table, self._otherwise):
                    points = table[name, dimensions]
                    count = len(points.steps)
                    points.steps.extend(steps.get(dimensions) or range(count, count + len(values)))
                    points.values.extend(values)
        self._line += len(lines)
        return True


def _steps(values: "array[float]") -> "array[int]":
    numbers = np.asarray(values)
    if not ((np.abs(numbers) < 2**63) & (numbers == np.round(numbers))).all():
        raise Malformed("a step is not whole")
    return array("q", numbers.astype(np.int64).tobytes())


def _column(matches: list[Match], name: str) -> "array[float]":
    """Return one group's numbers. Most groups take a whole number, and then `float` is all that it needs."""
    group = matches[0].re.groupindex[name]
    texts = list(map(itemgetter(group), matches))
    before = {m.string[start - 1] for m in matches if (start := m.start(group)) > 0}
    after = {m.string[(end := m.end(group)) : end + 2] for m in matches}
    if any(map(_MAGNITUDE.match, after)):
        raise Malformed("a number has a magnitude")
    joined = "\n".join(texts) + "\n"
    if "," in joined:  # `\S+` also takes a comma after the number, and those between its thousands
        joined = joined.replace(",\n", "\n")
        texts = (joined.replace(",", "") if _WELL_GROUPED.fullmatch(joined) else joined).split("\n")[:-1]
    if not (any(map(_JOINS_BEFORE.match, before)) or any(map(_JOINS_AFTER.match, after)) or ".\n" in joined):
        with suppress(ValueError):
            return array("d", map(float, texts))
    return array("d", [_value(match, name) for match in matches])


def _prefix(match: Match) -> Dimensions:
    """Return the start of the word in which a match begins: `loss:` also matches in `lm_loss:`."""
    start = match.start()
    word = match[0][:1].isalpha() and _PREFIX.search(match.string, max(0, start - _CONTEXT), start)
    return (("prefix", word[0]),) if word else ()


def _as_displayed(text: str) -> str:
    """Return text as it looks on a terminal."""
    text = _COLOUR.sub("", text)
    return text if text.isascii() else _HARD_SPACE.sub(" ", text).replace("\u2212", "-")


def _value(match: Match, name: str) -> float:
    """Return the whole number of which a group took all or part."""
    text, (start, end) = match.string, match.span(name)
    taken = match[name]
    if core := taken.strip(_PUNCTUATION):
        start += taken.index(core)
        end = start + len(core)
    if " " in core and _THOUSANDS.fullmatch(core):
        return float(core.replace(" ", ""))
    # A comma that the pattern itself spells out, as in a CSV line, is not inside a number.
    if text[max(match.start(), start - 1) : start] == ",":
        low = start
    else:
        low = max(text.rfind(" ", max(0, start - _CONTEXT), start), start - _CONTEXT, 0)
    high = end if text[end : min(match.end(), end + 1)] == "," else end + _CONTEXT
    high = high if (space := text.find(" ", end, high)) < 0 else space
    for shape in (_GROUPED, _NUMBER):
        for number in shape.finditer(text, low, high):
            if number.start() <= start < number.end() and end <= number.end():
                if shape is _NUMBER:
                    return float(number[0])
                if _THOUSANDS.fullmatch(number[0]):
                    return float(_NOT_IN_NUMBER.sub("", number[0]))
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
