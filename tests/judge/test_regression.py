import math

import numpy as np
import pytest

from seatrial import BadInput, NoRegression, find_regressions
from seatrial.judge.regression import AcceptedNight, check_regression
from seatrial.spec.result import Measurement
from tests.judge.nights import KINDS, live, night, noisy
from tests.judge.real_nights import load, score_rule

SPEED = NoRegression("speed", better="higher")


def speed(value, **dimensions):
    return Measurement(metric="speed", value=value, dimensions=dimensions)


def after(steady, values, check=SPEED):
    return list(live(check, [*steady, *values], []))[len(steady) :]


def test_a_drop_is_suspect_and_then_fails():
    results = after([100] * 20, [90, 90, 90, 100, 50])
    assert [result.state for result in results] == ["suspect", "suspect", "failed", "passed", "failed"]
    assert [result.message.partition(" on its baseline of 100")[2] for result in results[1:]] == [
        "; it should be at least 95, and fails on 3 such nights in a row or 4 of 10",
        "; it must be at least 95; if this level is meant, run `seatrial accept`",
        ", and within the limit (at least 95)",
        "; so large a loss fails at once; if this level is meant, run `seatrial accept`",
    ]


@pytest.mark.parametrize(
    ("fields", "level", "values", "verdicts"),
    [
        ({}, 100, [50, 100, 50, 200, 200], "F.F.."),
        ({}, 100, [95] * 4, "...."),
        ({}, 100, [80, 100] * 5, "?.?.?.F.F."),
        ({}, 100, [80, 100, 100] * 4, "?..?..?..F.."),
        ({}, 100, [120] * 7 + [100] * 3, ".......??F"),
        ({}, 100, [120] * 6 + [100] * 3, "........."),
        ({"better": "lower"}, 100, [0] * 8 + [100], "FFFFFFFF."),
        ({"better": "lower"}, 100, [10, 11, 100], "F.."),
        ({}, 100, [1000, 999, 100], "F.."),
        ({}, 100, [math.nan, 100], "F."),
        ({}, -100, [-101, -110, -110, -110], ".??F"),
        ({}, 0, [0, -1, -1, -1], ".??F"),
        ({"better": "lower"}, 100, [50, 200, 100, 110, 110, 110], ".F.??F"),
        ({"nights": 1}, 100, [90, 100], "F."),
        ({"nights": 2, "tolerance": 0.02}, 100, [96, 96], "?F"),
        ({"tolerance": 0.6}, 100, [45, 30], ".F"),
    ],
)
def test_verdicts(fields, level, values, verdicts):
    fields = {"better": "higher"} | fields
    marks = {"passed": ".", "suspect": "?", "failed": "F"}
    assert (
        "".join(marks[r.state] for r in after([level] * 20, values, NoRegression("speed", **fields)))
        == verdicts
    )
    red = [20 + night for night, mark in enumerate(verdicts) if mark == "F"]
    assert find_regressions([level] * 20 + values, **fields) == red


def test_slow_nights_teach_it_nothing():
    values = [100] * 30 + [50, 100] * 10 + [50] * 30
    assert find_regressions(values, better="higher") == [n for n, value in enumerate(values) if value == 50]


def test_a_slow_spell_with_lucky_nights_never_becomes_the_baseline():
    values = noisy("gauss", np.repeat([1, 0.94], [30, 400]), 0.01, np.random.default_rng(0))
    assert sum(night >= 330 for night in find_regressions(values, better="higher")) > 70


def test_the_baseline_does_not_follow_a_slow_creep():
    values = noisy("gauss", 0.999 ** np.arange(120), 0.003, np.random.default_rng(0))
    assert 50 < find_regressions(values, better="higher")[0] < 75


@pytest.mark.parametrize("kind", KINDS)
def test_find_regressions_is_the_check(kind):
    values = noisy(kind, np.repeat([1, 1.2, 1.1, 1.2], 20), 0.02, np.random.default_rng(1)).tolist()
    red = [night for night, result in enumerate(after([], values)) if not result.passed]
    assert find_regressions(values, better="higher") == red


def test_real_nights(shared):
    false, *caught = (score for score, _ in score_rule(find_regressions, load(shared)).values())
    assert false < 2
    assert all(share >= least for share, least in zip(caught, [98, 95, 93, 93, 85], strict=True))


@pytest.mark.parametrize("kind", KINDS)
def test_noise_passes_and_a_fifth_fails(kind):
    values = noisy(kind, np.repeat([1, 0.8], [150, 3]), 0.01, np.random.default_rng(0))
    red = find_regressions(values, better="higher")
    assert [night for night in red if values[night] > 0.55] == [152]


def test_a_rounded_metric_may_move_by_its_step():
    assert find_regressions([10] * 18 + [11, 9, 10, 9, 9, 9, 8, 8, 8], better="higher", tolerance=0.1) == [26]


def test_a_short_history_is_not_judged_but_for_a_gross_loss():
    past = [night(n, [speed(100)], verdict="failed", cause="code") for n in range(20)]
    past += [night(n, [speed(value)]) for n, value in enumerate([100, 103, 98], 20)]
    result = check_regression(SPEED, [speed(80)], past)
    assert (result.passed, result.state) == (True, "not_judged")
    assert result.message == "speed is 80; not judged, as its history is too short (3 of 10 nights)"
    assert check_regression(SPEED, [speed(50)], past).state == "failed"
    assert check_regression(SPEED, [speed(50)], past[:-1]).state == "not_judged"


@pytest.mark.parametrize(
    ("before", "tonight", "message"),
    [
        (
            [speed(1)],
            [speed(1, log="0"), speed(1, log="1")],
            "speed{log=0} has no history: on 2026-01-01 the",
        ),
        ([speed(1, log="0"), speed(2, log="1")], [speed(1)], "speed has no history"),
        ([speed(1, m="a"), speed(1, m="b")], [speed(1, m="a")], "speed{m=b} is missing, and was there on"),
        ([speed(1, m="a", sha="1")], [speed(1, m="a", sha="2")], "name those that last with by=['m']"),
    ],
)
def test_a_series_that_is_gone_fails_until_that_is_accepted(before, tonight, message):
    past = [night(0, before)]
    for number in (1, 2):
        result = check_regression(SPEED, tonight, past)
        assert (result.state, message in result.message) == ("failed", True), result.message
        past.append(night(number, tonight, [result]))
    past[-1] = AcceptedNight(**dict(past[-1]), accepted={"speed": past[-1].date})
    assert check_regression(SPEED, tonight, past).state == "not_judged"


def test_a_new_series_beside_the_old_is_not_judged():
    past = [night(n, [speed(1, m="a")]) for n in range(12)]
    result = check_regression(SPEED, [speed(1, m="a"), speed(1, m="b")], past)
    assert (result.state, result.message.endswith("(1 of 2 series)")) == ("not_judged", True)


@pytest.mark.parametrize(
    ("fields", "tonight", "message"),
    [
        ({}, [Measurement(metric="perf/speed", value=1)], "did you mean 'perf/speed'?"),
        ({}, [speed(1, run="a"), speed(math.nan, run="b\n")], "speed{run=b\\n} is NaN; it must be finite"),
        ({}, [speed(math.inf)], "must be finite"),
        ({"where": {"run": "b"}}, [speed(1, run="a")], "has run=b; found speed{run=a}"),
        ({"by": ["modle"]}, [speed(1, model="a")], "did you mean 'model'?"),
        ({"by": []}, [speed(1, model="a"), speed(1, model="b")], "by= does not tell"),
    ],
)
def test_what_cannot_be_judged_fails(fields, tonight, message):
    result = check_regression(NoRegression("speed", better="higher", **fields), tonight, [])
    assert not result.passed
    assert message in result.message


def test_series_are_matched_across_nights():
    past = [night(n, [speed(100, model="a", sha=str(n)), speed(9, model="b", sha=str(n))]) for n in range(12)]

    def judged(tonight, **fields):
        return check_regression(NoRegression("speed", better="higher", nights=1, **fields), tonight, past)

    tonight = [speed(100, model="a", sha="new"), speed(8, model="b", sha="new")]
    assert "name those that last with by=" in judged(tonight).message
    assert judged(tonight, by=["model"]).message.endswith("(1 of 2 series failed)")
    assert judged(tonight, by=["model"]).value == 8
    assert "within the limit" in judged(tonight, by=["model"], where={"model": "a"}).message
    assert not judged([speed(8, model="b")]).passed


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "better is required"),
        ({"better": "lower", "tolerance": 5}, "write 0.05 for 5%"),
        ({"better": "lower", "tolerance": math.nan}, "tolerance"),
        ({"better": "lower", "by": "model"}, "must be a list"),
    ],
)
def test_bad_fields(fields, message):
    with pytest.raises(BadInput, match=message):
        NoRegression("speed", **fields)


def test_a_lasting_loss_within_wide_noise_fails_on_its_fifth_night_and_stays_red():
    good = [1839.6, 1818.3, 1713, 1817.4, 1786.9, 1716.3, 1656.3, 1808.8, 1666.4, 1650.6]
    results = after(good, [1339, 1436.4, 1412.7, 1389.9, 1410.2] * 5 + [1750])
    assert [result.passed for result in results] == [True] * 4 + [False] * 21 + [True]
    assert "its last nights are all worse than the earlier ones" in results[4].message


@pytest.mark.parametrize("usual", [[100, 100, 100, 83, 100, 100, 100, 100, 100, 100], [83, 100, 83, 100]])
def test_a_metric_with_two_levels_fails_only_below_the_slower(usual):
    steady = (usual * 10)[:40]
    assert find_regressions([*steady, *[83, 100] * 6, *[100] * 8, 83, 83, 100], better="higher") == []
    assert find_regressions([*steady, *[70] * 5], better="higher")[-1:] == [44]


def test_a_second_level_is_learnt_from_nights_that_were_only_suspect():
    earlier = [100] * 12 + [83, 100, 100, 100, 100, 100] * 5
    assert find_regressions([*earlier, *[83, 100] * 4, 100, 100], better="higher") == []


@pytest.mark.parametrize(
    ("value", "state"), [(96, "passed"), (91, "suspect"), (89, "failed"), (60, "failed")]
)
def test_a_trial_fails_at_twice_the_limits_distance(value, state):
    past = [night(n, [speed(100)]) for n in range(12)]
    assert check_regression(SPEED, [speed(value)], past, trial=True).state == state


def test_a_changed_unit_fails_until_it_is_accepted_and_then_starts_anew():
    def timed(value, unit):
        return [Measurement(metric="time", value=value, unit=unit)]

    check, past = NoRegression("time", better="lower"), [night(n, timed(990, "ms")) for n in range(10)]
    result = check_regression(check, timed(900, "s"), past)
    assert (result.passed, result.message.partition(";")[0]) == (False, "time is in s, and was in ms")
    failed = night(10, timed(900, "s"), [result])
    past.append(AcceptedNight(**dict(failed), accepted={"time": failed.date}))
    assert "(1 of 10 nights)" in check_regression(check, timed(900, "s"), past).message
    unknown = [night(n, timed(990, None)) for n in range(10)]
    assert check_regression(check, timed(990, "ms"), unknown).state == "passed"
