"""Binary search for the first bad day or commit, which one wrong run does not mislead."""

from collections.abc import Sequence
from typing import Literal

Mark = Literal["good", "bad", "skipped"]
MOST_RUNS = 3  # of one point


class Search:
    """The state of a bisection over points in order. The first is to be good and the last bad, which is verified."""

    def __init__(self, points: Sequence[str]) -> None:
        self._points, self._index = points, {point: index for index, point in enumerate(points)}
        self.votes: dict[str, list[Mark]] = {}  # the mark of each run of a point
        self.noisy: set[str] = set()  # the points whose value lay near neither level

    def mark(self, point: str) -> Mark | None:
        """Return what most of a point's runs say."""
        votes = self.votes.get(point)
        lead = votes.count("bad") - votes.count("good") if votes else 0
        return "bad" if lead > 0 else "good" if lead < 0 else "skipped" if votes else None

    @property
    def wrong_end(self) -> str | None:
        """The given good or bad point whose runs had another result, if there is one."""
        expected = {self._points[-1]: "bad", self._points[0]: "good"}
        return next((end for end, mark in expected.items() if self.mark(end) not in (None, mark)), None)

    @property
    def last_good(self) -> str:
        return max(
            (p for p in self.votes if self.mark(p) == "good"),
            key=self._index.__getitem__,
            default=self._points[0],
        )

    @property
    def suspects(self) -> Sequence[str]:
        """The points that may be the first bad one. The last of them is known to be bad."""
        bad = min(
            (self._index[p] for p in self.votes if self.mark(p) == "bad"), default=len(self._points) - 1
        )
        return self._points[self._index[self.last_good] + 1 : bad + 1]

    def next_point(self) -> str | None:
        """Return the point to run next, or None when the search is over."""
        for point, votes in self.votes.items():
            is_tied = votes.count("good") == votes.count("bad") > 0
            if len(votes) < MOST_RUNS and (is_tied or (point in self.noisy and len(votes) == 1)):
                return point
        if end := self.wrong_end:
            return end if self.votes[end] in (["good"], ["bad"]) else None
        for end in (self._points[-1], self._points[0]):
            if end not in self.votes:
                return end
        suspects = self.suspects
        if untried := [(index, point) for index, point in enumerate(suspects, 1) if point not in self.votes]:
            return min(untried, key=lambda each: abs(2 * each[0] - len(suspects)))[1]
        return next((point for point in (suspects[-1], self.last_good) if len(self.votes[point]) == 1), None)
