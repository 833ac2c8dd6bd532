"""Decide from the history what a bisect looks for and between which days, and which point it runs next."""

import datetime as dt
import math
from collections.abc import Sequence
from statistics import median, median_high
from typing import Literal

from pydantic import BaseModel

from seatrial import clock
from seatrial.history.nights import blames_the_test, nightly, ran_to_the_end
from seatrial.judge.changes import find_changes
from seatrial.spec.errors import BadInput, suggest
from seatrial.spec.result import Result

Mark = Literal["good", "bad", "skipped"]
MOST_RUNS = 3  # of one point
MAX_DAYS = 366
# Where the history shows no change, ends that are closer than this share are taken for noise.
MIN_SHIFT = 0.02
# For each number of runs of an end, how many times their spread the ends must be apart. Set by simulation.
CLEAR_GAPS = {MOST_RUNS: 8.0, 5: 4.0, 7: 2.7}
GIVE_ENDS = "give the days with good and bad"


class Bisection:
    """A binary search for the first bad day or commit, which one wrong run does not mislead.

    The points are in order. The first is to be good and the last bad, which is verified.
    """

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


class Question(BaseModel):
    """What a bisect looks for, and its first and last day. This is a stored format."""

    good: dt.date
    bad: dt.date
    metric: str | None = None  # the label of one series; None for a failure
    levels: tuple[float, float] | None = None  # the metric's, before and after

    def value(self, result: Result) -> float | None:
        return _value(result, self.metric) if self.metric else None

    @property
    def days(self) -> list[str]:
        return [str(self.good + dt.timedelta(number)) for number in range((self.bad - self.good).days + 1)]

    def is_noisy(self, result: Result) -> bool:
        """Say whether a value lies in the middle half between the levels."""
        if (value := self.value(result)) is None or not self.levels:
            return False
        return 4 * abs(value - sum(self.levels) / 2) < abs(self.levels[1] - self.levels[0])

    def mark(self, result: Result) -> Mark:
        if not self.metric:
            return "good" if result.passed else "bad" if is_judged(result) else "skipped"
        if (value := self.value(result)) is None or not self.levels:
            return "skipped"
        return "bad" if _is_new(value, self.levels) else "good"


def is_judged(result: Result) -> bool:
    """Say whether the result says something about its image."""
    return result.passed or blames_the_test(result)


def is_shift(old: float, new: float) -> bool:
    return abs(new - old) > MIN_SHIFT * abs(old)


def spread(*ends: Sequence[float]) -> float:
    """Return the usual distance of a run from the median of its end, which one odd run does not raise."""
    # The nearest run of each end is the median itself, and says nothing of the noise.
    return median_high(
        distance for end in ends for distance in sorted(abs(value - median(end)) for value in end)[1:]
    )


def ask(results: Sequence[Result], metric: str | None, good: dt.date | None, bad: dt.date | None) -> Question:
    """Make the question of a bisect. Whatever is not given comes from the test's results."""
    if good and bad:
        _check_ends(good, bad)
    nights = nightly(filter(is_judged, results))
    until_bad = [night for night in nights if not bad or night.date <= bad]
    if not metric and until_bad and (not bad or until_bad[-1].date == bad):
        metric = _regressed(until_bad[-1])
    question = _of_shift(nights, metric, good, bad) if metric else _of_failure(until_bad, good, bad)
    _check_ends(question.good, question.bad)
    return question


def _check_ends(good: dt.date, bad: dt.date) -> None:
    if good >= bad:
        raise BadInput(f"the good day, {good}, must come before the bad day, {bad}")
    if bad > clock.today():
        raise BadInput(f"the bad day, {bad}, is in the future (days are in UTC); choose an earlier one")
    if (bad - good).days > MAX_DAYS:
        raise BadInput(f"{good} and {bad} are over {MAX_DAYS} days apart; choose closer days")


def _regressed(night: Result) -> str | None:
    """Return the label of the series, if the night failed only against its baseline, which a bisect lacks."""
    failed = [check.regressed for check in night.checks if not check.passed]
    return failed[0] if night.cause == "check" and failed and all(failed) else None


def _of_failure(nights: list[Result], good: dt.date | None, bad: dt.date | None) -> Question:
    broken = [night.date for night in nights if not night.passed and not _regressed(night)]
    if not (bad or broken):
        raise BadInput(f"its history holds no failure; name a metric, or {GIVE_ENDS}")
    latest = bad or broken[-1]
    sound = [night.date for night in nights if night.date < latest and night.date not in broken]
    if not (good or sound):
        raise BadInput(f"its history holds no pass before {latest}; {GIVE_ENDS}")
    good = good or sound[-1]
    since = max([good, *sound])
    return Question(good=good, bad=bad or next((day for day in broken if day > since), latest))


def _of_shift(nights: list[Result], metric: str, good: dt.date | None, bad: dt.date | None) -> Question:
    metric = _label(nights, metric)
    series = {night.date: value for night in nights if (value := _value(night, metric)) is not None}
    days, values = list(series), list(series.values())
    edges = [0, *find_changes(values), len(values)]
    # The first nights of a regression are too few to be a level, and NoRegression has found them.
    regressed = {night.date for night in nights if _regressed(night) == metric}
    recent = max((index + 1 for index, day in enumerate(days) if day not in regressed), default=0)
    if edges[-2] < recent < len(values) and (len(edges) == 2 or recent - edges[-2] >= 5):
        edges.insert(-1, recent)
    for start, change, end in reversed(list(zip(edges, edges[1:], edges[2:], strict=False))):
        levels = median(values[start:change]), median(values[change:end])
        if levels[0] == levels[1] or (good and good >= days[change]) or (bad and bad < days[change]):
            continue
        before = [day for day in days[start:change] if not _is_new(series[day], levels)]
        after = [day for day in days[change:end] if _is_new(series[day], levels)]
        return Question(good=good or before[-1], bad=bad or after[0], metric=metric, levels=levels)
    if not (good and bad):
        raise BadInput(f"its history shows no change of level in {metric}; {GIVE_ENDS}")
    return Question(good=good, bad=bad, metric=metric)


def _label(nights: list[Result], metric: str) -> str:
    known = {m.label: m.metric for night in nights for m in night.measurements}
    if not known or metric in known:
        return metric
    labels = [label for label, name in known.items() if name == metric]
    if len(labels) > 1:
        raise BadInput(f"{metric} has {len(labels)} series; {suggest('', labels)}")
    if not labels:
        raise BadInput(f"it has recorded no metric {metric!r}; {suggest(metric, known)}")
    return labels[0]


def _value(result: Result, label: str) -> float | None:
    found = [m.value for m in result.measurements if m.metric == label]
    value = result.metrics.get(label, found[0] if len(found) == 1 else math.nan)
    return value if ran_to_the_end(result) and math.isfinite(value) else None


def _is_new(value: float, levels: tuple[float, float]) -> bool:
    return abs(value - levels[1]) < abs(value - levels[0])
