"""Search logs with a user's regular expression, in time that is linear in the log."""

import re
import sys
import time
from contextlib import suppress
from itertools import chain
from operator import itemgetter

import regex

Match = re.Match[str]  # whose interface `regex` has too
SECONDS, SECONDS_PER_CHARACTER = 5, 20e-6
# A search holds the GIL for this long. To give it up for every line would cost more than the search.
_BRIEF_SECONDS = 0.02
# What may tell one line among others from a line that stands alone, without matching the break between them.
_SEES_PAST_A_LINE = re.compile(r"\(\?(?:<?[=!]|>|\w*-)|\\[AZ]|[*+?}]\+")


class TooSlow(Exception):
    """A pattern backtracks so much that it was given up."""


class TimedPattern:
    """A pattern with a budget of time, which grows with the text that it is given."""

    def __init__(self, pattern: str, as_written: str | None = None) -> None:
        self.pattern = regex.compile(pattern, regex.MULTILINE)
        self._left: float = SECONDS
        self._joins_lines = not _SEES_PAST_A_LINE.search(as_written or pattern)

    def matches_in_all(self, lines: list[str]) -> list[Match]:
        """Return each line's matches. Lines are searched as one text where that is the same, as it is faster."""
        if self._joins_lines:
            with suppress(TimeoutError):
                text = "\n".join(lines)
                found = list(self.pattern.finditer(text, concurrent=False, timeout=_BRIEF_SECONDS))
                if all(taken := list(map(itemgetter(0), found))) and "\n" not in "".join(taken):
                    return found
        return list(chain.from_iterable(map(self.matches, lines)))

    def matches(self, line: str, start: int = 0, end: int = sys.maxsize) -> list[Match]:
        self._left += SECONDS_PER_CHARACTER * (min(len(line), end) - start)
        began = time.monotonic()
        try:
            found = list(self.pattern.finditer(line, start, end, concurrent=False, timeout=_BRIEF_SECONDS))
            # The clock is cheap to read, but also runs while other threads do.
            if (took := time.monotonic() - began) < 1e-3:
                self._left -= took
                return found
        except TimeoutError:
            pass
        began = time.thread_time()
        try:
            limit = min(max(self._left, 0), 4 * SECONDS)
            return list(self.pattern.finditer(line, start, end, concurrent=True, timeout=limit))
        except TimeoutError:
            fix = "begin it with fixed text, and put no repeat inside another, as in (\\w+ ?)+"
            raise TooSlow(
                f"the pattern takes too long on a line of {len(line):,} characters; {fix}"
            ) from None
        finally:
            self._left -= time.thread_time() - began
