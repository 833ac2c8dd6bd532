"""Search logs with a user's regular expression, in time that is linear in the log."""

import re
import sys
import time

import regex

Match = re.Match[str]  # whose interface `regex` has too
SECONDS, SECONDS_PER_CHARACTER = 5, 20e-6
# A search holds the GIL for this long. To give it up for every line would cost more than the search.
_BRIEF_SECONDS = 0.02


class TooSlow(Exception):
    """A pattern backtracks so much that it was given up."""


class TimedPattern:
    """A pattern with a budget of time, which grows with the text that it is given."""

    def __init__(self, pattern: str) -> None:
        self.pattern = regex.compile(pattern)
        self._left: float = SECONDS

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
