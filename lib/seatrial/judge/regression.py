"""`NoRegression`: match tonight's series with earlier nights', and say which nights are slow and which fail.

A `Baseline` replays the nights in order. Slow nights never join it or its noise, so it cannot learn from them.
"""

import datetime as dt
import math
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import dropwhile, pairwise
from statistics import median
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator

from seatrial.history.nights import BASELINE_NIGHTS, ran_to_the_end
from seatrial.judge.checks import with_tally
from seatrial.spec.base import Listed, given
from seatrial.spec.checks import Check, none_picked, result_for, suggest_metric
from seatrial.spec.errors import BadInput, suggest
from seatrial.spec.result import CheckResult, Measurement, Result
from seatrial.spec.series import Evidence, measure, shown
from seatrial.spec.sources import Source

MIN_NIGHTS = 10  # in the baseline, before a night can be called slow
GROSS_NIGHTS = 3  # in the baseline, before a gross loss fails
GROSS = 0.55  # a gross loss leaves less than this share of the baseline's speed
GAIN_NIGHTS = 7  # better nights in a row that become the baseline
TOO_GOOD = 10  # times the baseline's speed, which is more likely a broken measurement than a gain
# So many nights that are worse than all before, and by this share, fail whatever the noise.
SHIFT_NIGHTS, SHIFT = 5, 0.1
SECOND_SHARE = 0.055  # of the good nights, above which a slower level is a usual one
CHANCE = 0.002  # of a spell at such a level, below which it is a regression
HELD_NIGHTS = 90  # for which the baseline does not follow a creep down
_BEST_FIRST = ("passed", "not_judged", "suspect", "failed")
_WHY = {
    "slow": "; it must be {}",
    "gross": "; so large a loss fails at once",
    "trial": "; it must be {}, and a trial fails at twice that distance",
    "shift": "; its last nights are all worse than the earlier ones",
    "too_good": "; so large a gain is taken for a broken measurement",
}

Key = tuple[str | None, ...]  # the values of the dimensions that identify a series across nights
ByKey = dict[Key, list[Measurement]]


class NoRegression(Check):
    """A metric's recorded value is no worse than on the test's earlier nights."""

    kind: Literal["no_regression"] = "no_regression"
    better: Literal["higher", "lower"]
    tolerance: float = Field(default=0.05, ge=0)  # a share of the baseline that never fails
    nights: int = Field(default=3, ge=1, le=10)  # slow nights in a row that fail
    by: Annotated[tuple[str, ...], Listed] | None = None  # the dimensions that last across nights
    where: dict[str, str] = Field(default_factory=dict)  # only series with these dimensions
    confirm: bool = False  # whether a slow night is settled at once, against the last good night's image

    is_bounded = uses_history = True
    _placeholders: ClassVar[dict[str, Any]] = {"metric": "?", "better": "higher"}

    def __init__(self, metric: str | None = None, **fields: Any) -> None:
        super().__init__(**given(metric=metric) | fields)

    @property
    def of_nights(self) -> tuple[int, int]:
        """The N and M for which N slow nights among the latest M fail, even if they are not in a row."""
        return self.nights + 1, 2 * (self.nights + 2)

    @field_validator("tolerance")
    @classmethod
    def _is_a_share(cls, tolerance: float) -> float:
        if tolerance >= 1:
            raise ValueError("must be a share under 1; write 0.05 for 5%")
        return tolerance

    def warm_up(self, *sources: Source) -> int:
        return max((source.skip_first for source in sources), default=0)

    def judge(self, evidence: Evidence) -> CheckResult:
        return check_regression(self, measure(evidence.readings), evidence.past, evidence.trial)


@dataclass(frozen=True)
class Judgement:
    state: Literal["passed", "suspect", "failed", "not_judged"]
    nights: int  # in the baseline
    baseline: float = math.nan
    limit: float = math.nan
    why: Literal["slow", "gross", "trial", "shift", "too_good"] = "slow"  # of a failure


class Baseline:
    """A series' baseline, which judges its next night. Inside, values are signed so that higher is better."""

    def __init__(self, check: NoRegression) -> None:
        self._check = check
        self._sign = 1 if check.better == "higher" else -1
        self._levels: list[list[float]] = [[]]  # the good nights, split wherever the level moved
        self._medians: deque[float] = deque(maxlen=HELD_NIGHTS)  # of the present level, night by night
        self._recent: deque[str] = deque(maxlen=check.of_nights[1] - 1)  # the states of the last nights
        self._gains = 0
        # The last nights' values, and whether each was learnt.
        self._last: deque[tuple[float, bool]] = deque(maxlen=max(SHIFT_NIGHTS, check.nights) - 1)
        self._has_shifted = False
        self._spell: list[bool] = []  # whether each was, for the last nights in a row past the limit
        # Night by night, the value of one that was suspect and led to no failure, or else None.
        self._let_off: deque[float | None] = deque(maxlen=BASELINE_NIGHTS + check.of_nights[1])

    def judge(self, value: float, trial: bool = False) -> Judgement:
        count = min(sum(map(len, self._levels)), BASELINE_NIGHTS)
        if not math.isfinite(value):
            return Judgement("failed", count)
        if count < GROSS_NIGHTS:
            return Judgement("not_judged", count)
        value *= self._sign
        level = max([median(self._levels[-1][-BASELINE_NIGHTS:]), *self._medians])
        deviation, noise = self._noise(level)
        margin = max(noise, (self._check.tolerance + 1e-12) * abs(level))
        gross = (1 - GROSS if self._sign > 0 else 1 / GROSS - 1) * abs(level)
        gross = max(gross, margin, 6 * deviation if count < MIN_NIGHTS else 2 * noise)
        found: dict[str, Any] = {"baseline": self._sign * level, "limit": self._sign * (level - margin)}
        good = [each for values in self._levels for each in values][-BASELINE_NIGHTS:]
        if level and value < level - gross:  # no loss is a share of 0
            return Judgement("failed", count, why="gross", **found)
        if level and value == 0 and 0 not in good:
            return Judgement("failed", count, why="gross" if level > 0 else "too_good", **found)
        if level * self._sign > 0 and value >= level * TOO_GOOD**self._sign and value > max(good):
            return Judgement("failed", count, why="too_good", **found)
        if count < MIN_NIGHTS:
            return Judgement("not_judged", count, **found)
        is_within = value >= level - margin or self._is_second_level(value, good, level - margin, margin)
        if self._is_shift(value) and not (trial and is_within):
            return Judgement("failed", count, why="shift" if is_within else "slow", **found)
        if is_within:
            return Judgement("passed", count, **found)
        if trial and value < level - 2 * margin:
            return Judgement("failed", count, why="trial", **found)
        slow = [*(state in ("suspect", "failed") for state in self._recent), True]
        in_a_row = len(slow) >= self._check.nights and all(slow[-self._check.nights :])
        is_enough = in_a_row or sum(slow) >= self._check.of_nights[0]
        return Judgement("failed" if is_enough else "suspect", count, **found)

    def _shifted_from(self, value: float) -> list[float]:
        """Return the good nights before the last ones, if the median of the last ones is worse by much."""
        level = self._levels[-1]
        earlier = level[: max(0, len(level) - sum(learnt for _, learnt in self._last))][-BASELINE_NIGHTS:]
        if len(earlier) < MIN_NIGHTS or len(self._last) != self._last.maxlen:
            return []
        middle, now = median(earlier), median([*(each for each, _ in self._last), value])
        return earlier if middle and middle - now > max(SHIFT, self._check.tolerance) * abs(middle) else []

    def _is_shift(self, value: float) -> bool:
        """Return whether the last nights are all worse than every earlier one. One lucky night does not end that."""
        if not (earlier := self._shifted_from(value)):
            return False
        if self._has_shifted:
            return value < median(earlier) - self._check.tolerance * abs(median(earlier))
        return max(value, *(each for each, _ in self._last)) < min(earlier)

    def _is_second_level(self, value: float, good: list[float], limit: float, margin: float) -> bool:
        """Return whether good nights have come and gone at this level, as on a slower kind of machine."""
        good = good[: max(0, len(good) - sum(self._spell))]
        if all(each < limit for each in good[:4]):  # a level that a gain left behind
            good = list(dropwhile(lambda each: each < limit, good))
        # Not the latest, which may be the start of a regression that comes and goes.
        good += [each for each in list(self._let_off)[: -self._check.of_nights[1]] if each is not None]
        near = sum(each < limit and abs(each - value) <= 0.6 * margin for each in good)
        chance = ((near + 1) / (len(good) + 1)) ** (len(self._spell) + 1)
        return near > SECOND_SHARE * len(good) and chance > CHANCE

    def add(self, value: float, trusted: bool = True) -> Judgement:
        """Judge the next night, and learn from it if it is `trusted` and not slow."""
        judged, signed = self.judge(value), self._sign * value if math.isfinite(value) else -math.inf
        if judged.state == "failed" and math.isfinite(value) and self._is_shift(signed):
            # Its first nights were taken for good, and have widened the limit.
            self._has_shifted, level = True, self._levels[-1]
            del level[len(level) - sum(learnt for _, learnt in self._last) :]
            self._last.extend([(each, False) for each, _ in self._last])
        self._has_shifted = self._has_shifted and bool(self._shifted_from(signed))
        gain, margin = self._sign * (value - judged.baseline), abs(judged.baseline - judged.limit)
        # A slow spell has lucky nights just inside the limit, which would widen the noise until it passed.
        is_lucky = self._recent.count("failed") > len(self._recent) / 2 and gain < -margin / 2
        self._recent.append(judged.state)
        if judged.state == "failed":
            self._let_off.clear()
        self._let_off.append(signed if trusted and judged.state == "suspect" else None)
        is_good = trusted and judged.state in ("passed", "not_judged") and not (is_lucky or self._has_shifted)
        self._last.extend([(signed, is_good)] * math.isfinite(value))
        self._spell = [*self._spell, is_good][-BASELINE_NIGHTS:] if gain < -margin else []
        self._gains = self._gains + 1 if is_good and gain > margin else 0
        if is_good:
            level = self._levels[-1]
            level.append(self._sign * value)
            if self._gains == GAIN_NIGHTS:
                self._levels[-1] = level[:-GAIN_NIGHTS]
                self._start_level(level[-GAIN_NIGHTS:])
            elif len(level) >= BASELINE_NIGHTS // 2:
                self._medians.append(median(level[-BASELINE_NIGHTS:]))
        return judged

    def accept(self, value: float, is_first: bool) -> None:
        """Add a night that a person accepted. The first of them starts a new level."""
        if is_first:
            self._start_level([])
        self._levels[-1].append(self._sign * value)
        self._recent.clear()

    def _start_level(self, values: list[float]) -> None:
        self._levels = [*filter(None, self._levels[-BASELINE_NIGHTS:]), values]
        self._medians.clear()
        self._last.clear()
        self._has_shifted, self._spell, self._gains = False, [], 0

    def _noise(self, level: float) -> tuple[float, float]:
        """Return the noise's standard deviation, and how far under the level noise alone may reach."""
        residuals: list[float] = []
        for values in reversed(self._levels):  # a new level borrows the noise of those before it
            if room := BASELINE_NIGHTS - len(residuals):
                middle = median(values[-room:])
                scale = level / middle if level * middle > 0 else 1
                residuals += [(value - middle) * scale for value in values[-room:]]
        # A creep spreads the values, but hardly widens the moves from one night to the next.
        moves = 1.048 * median(abs(after - before) for before, after in pairwise(residuals))
        deviation = min(1.4826 * median(map(abs, residuals)), 1.3 * moves)
        # The second term allows for a slower machine that takes a share of the runs.
        margin = max(3.5 * deviation, 1.5 * deviation - sorted(residuals)[len(residuals) // 12])
        # A coarsely rounded metric has no deviation, but moves by the same step both up and down.
        steps = set() if deviation else {float(f"{residual:.6g}") for residual in residuals}
        step = min((each for each in steps if each > 0 and -each in steps), default=0)
        # The margin is wider while the baseline is short.
        return deviation, max(margin, step) * (1 + 4 / max(len(residuals), MIN_NIGHTS))


def find_regressions(values: Iterable[float | None], better: str, **fields: Any) -> list[int]:
    """Return the indexes of the nights that `NoRegression` would fail, judging each by those before it.

    `fields` are the check's, such as `tolerance`. NaN, None and infinities fail, as in the check.
    """
    baseline = Baseline(NoRegression("values", better=better, **fields))
    try:
        numbers = [math.nan if value is None else float(value) for value in values]
    except (TypeError, ValueError, OverflowError) as error:
        raise BadInput(f"find_regressions takes a flat list of numbers: {error}") from None
    return [night for night, value in enumerate(numbers) if baseline.add(value).state == "failed"]


class AcceptedNight(Result):
    """A night whose values a person has accepted, whatever its verdict."""

    accepted: dict[str, dt.date]  # each metric, and the first night of its new level


def check_regression(
    check: NoRegression, tonight: Sequence[Measurement], past: Sequence[Result] | None, trial: bool = False
) -> CheckResult:
    """Return the result of the worst series. `past` is one result a night, oldest first, or None if unread."""
    picked = check.among(tonight)
    if problem := _problem(check, tonight, picked):
        return result_for(check.metric, False, problem)
    if past is None:
        message = f"{picked[0].label} is {shown(picked[0].value)}; not judged, as the history cannot be read"
        return result_for(check.metric, True, message, picked[0].value, judged=False)
    # Dimensions that only earlier nights have are ignored, as xlml adds its own.
    names = sorted({name for m in picked for name in m.dimensions}) if check.by is None else check.by
    past = [night for night in past if ran_to_the_end(night)]
    last = _last_good(check, past)
    before = _by_key(check, names, last) if last else {}
    if change := _changed_unit(names, picked, before):
        return result_for(check.metric, False, change)
    baselines = _replay(check, names, {_key(series, names): series.unit for series in picked}, past)
    judged = [(series, baselines[_key(series, names)].judge(series.value, trial)) for series in picked]
    results = [(_severity(series, each), _describe(check, series, each)) for series, each in judged]
    _, worst = max(results, key=lambda pair: pair[0])
    if worst.passed and last and (change := _changed_series(names, picked, before, last.date)):
        return result_for(check.metric, False, change, worst.value)
    return worst.model_copy(update={"message": with_tally(worst, [result for _, result in results])})


def _problem(check: NoRegression, tonight: Sequence[Measurement], picked: list[Measurement]) -> str | None:
    named = [m for m in tonight if m.metric == check.metric]
    if not named:
        hint = suggest_metric(check.metric, {m.metric for m in tonight})
        return f"{check.metric} is missing from the recorded metrics; {hint}"
    if not picked:
        return none_picked(check, [m.label for m in named])
    dimensions = {name for m in picked for name in m.dimensions}
    if unknown := [name for name in check.by or () if name not in dimensions]:
        return f"{check.metric} has no dimension {unknown[0]!r} for by=; {suggest(unknown[0], dimensions)}"
    seen: dict[Key, Measurement] = {}
    for series in picked if check.by is not None else ():
        if (twin := seen.setdefault(_key(series, check.by or ()), series)) is not series:
            return f"by= does not tell {twin.label} from {series.label}; add a dimension to it, or use where="
    return None


def _key(series: Measurement, names: Sequence[str]) -> Key:
    return tuple(map(series.dimensions.get, names))


def _by_key(check: NoRegression, names: Sequence[str], night: Result) -> ByKey:
    found = defaultdict(list)
    for series in check.among(night.measurements):
        found[_key(series, names)].append(series)
    return found


def _accepted(check: NoRegression, night: Result) -> dt.date | None:
    return night.accepted.get(check.metric) if isinstance(night, AcceptedNight) else None


def _replay(
    check: NoRegression, names: Sequence[str], units: dict[Key, str | None], past: Sequence[Result]
) -> dict[Key, Baseline]:
    """Return the baseline of each wanted series, after all its earlier nights in tonight's unit."""
    baselines = {key: Baseline(check) for key in units}
    levels: dict[Key, dt.date] = {}
    for night in past:
        # What was slow against nights that are now too old to be read must not become the baseline.
        suspects = {result.regressed for result in night.checks}
        for key, (series, *others) in _by_key(check, names, night).items():
            if (
                key not in units
                or series.unit not in (None, units[key])
                or not math.isfinite(series.value)
                or any(m.value != series.value for m in others)
            ):
                continue
            if first := _accepted(check, night):
                baselines[key].accept(series.value, is_first=levels.get(key) != first)
                levels[key] = first
            else:
                baselines[key].add(series.value, trusted=night.passed and series.label not in suspects)
    return baselines


def _last_good(check: NoRegression, past: Sequence[Result]) -> Result | None:
    good = (night for night in reversed(past) if night.passed or _accepted(check, night))
    return next((night for night in good if check.among(night.measurements)), None)


def _changed_unit(names: Sequence[str], picked: list[Measurement], before: ByKey) -> str | None:
    for series in picked:
        for earlier in before.get(_key(series, names), ()):
            if earlier.unit not in (None, series.unit):
                found = f"{series.label} is in {series.unit or 'no unit'}, and was in {earlier.unit}"
                return f"{found}; write that unit again, or run `seatrial accept` to start anew"
    return None


def _changed_series(
    names: Sequence[str], picked: list[Measurement], before: ByKey, date: dt.date
) -> str | None:
    """Return a message if a series of the last good night is gone, since its successor has no history."""
    keys = {_key(series, names) for series in picked}
    gone = [found[0] for key, found in before.items() if key not in keys or len({m.value for m in found}) > 1]
    if not gone:
        return None
    accept = "if that is meant, run `seatrial accept`"
    if not (new := [m for m in picked if _key(m, names) not in before or len(before[_key(m, names)]) > 1]):
        return f"{gone[0].label} is missing, and was there on {date}; {accept}"
    message = f"{new[0].label} has no history: on {date} the series was {gone[0].label}; {accept}"
    lasting = [name for at, name in enumerate(names) if {k[at] for k in keys} & {k[at] for k in before}]
    if len(lasting) < len(names) and len({_key(series, lasting) for series in picked}) == len(picked):
        message += f", or, if a dimension is new each night, name those that last with by={lasting}"
    return message


def _severity(series: Measurement, judged: Judgement) -> tuple[int, float]:
    """Return a key that sorts series by state, then by the share of the allowed margin that they use."""
    used = (judged.baseline - series.value) / ((judged.baseline - judged.limit) or 1e-300)
    return _BEST_FIRST.index(judged.state), used if math.isfinite(used) else math.inf


def _describe(check: NoRegression, series: Measurement, judged: Judgement) -> CheckResult:
    value, baseline, limit = series.value, judged.baseline, judged.limit
    if not math.isfinite(value):
        return result_for(check.metric, False, f"{series.label} is {shown(value)}; it must be finite", value)
    if judged.state == "not_judged":
        short = f"not judged, as its history is too short ({judged.nights} of {MIN_NIGHTS} nights)"
        return result_for(check.metric, True, f"{series.label} is {value:.6g}; {short}", value, judged=False)
    digits = next((n for n in range(6, 17) if f"{value:.{n}g}" != f"{limit:.{n}g}"), 6)
    bound = "at least" if check.better == "higher" else "at most"
    wanted = f"{bound} {limit:.{digits}g}"
    drawn = {"series": series.label, "baseline": baseline, "limits": {bound: limit}}
    change = f", {(value - baseline) / abs(baseline):+.1%} on" if baseline else " against"
    message = f"{series.label} is {value:.{digits}g}{change} its baseline of {baseline:.6g}"
    if judged.state == "passed":
        is_past = value < limit if check.better == "higher" else value > limit
        why = "as on some of its good nights" if is_past else f"and within the limit ({wanted})"
        return result_for(check.metric, True, f"{message}, {why}", value, **drawn)
    if suspect := judged.state == "suspect":
        slow, among = check.of_nights
        message += (
            f"; it should be {wanted}, and fails on {check.nights} such nights in a row or {slow} of {among}"
        )
    else:
        message += _WHY[judged.why].format(wanted)
        message += "; if this level is meant, run `seatrial accept`"
    return result_for(check.metric, suspect, message, value, regressed=series.label, suspect=suspect, **drawn)
