import math

import numpy as np
import pytest

from seatrial import BadInput, NoRegression
from seatrial.judge.regression import check_regression
from seatrial.spec.result import Measurement
from tests.judge.nights import KINDS, live, night, noisy

SPEED = NoRegression("speed", better="higher")


def speed(value, **dimensions):
    return Measurement(metric="speed", value=value, dimensions=dimensions)


def after(steady, values, check=SPEED):
    return list(live(check, [*steady, *values], []))[len(steady) :]


def test_a_drop_fails_on_its_second_night():
    assert [(result.passed, result.message) for result in after([100] * 20, [90, 90, 100])] == [
        (
            True,
            "speed is 90, -10.0% on its baseline of 100; "
            "it should be at least 98, and fails after 2 such nights in a row",
        ),
        (
            False,
            "speed is 90, -10.0% on its baseline of 100; "
            "it must be at least 98; if this level is meant, run `seatrial accept`",
        ),
        (True, "speed is 100, +0.0% on its baseline of 100, and within the limit (at least 99)"),
    ]


@pytest.mark.parametrize(
    ("fields", "level", "values", "passed"),
    [
        ({}, 100, [50, 100, 50, 200, 200], [True] * 5),
        ({}, 100, [98, 98], [True, True]),
        ({}, 100, [90, 90, 98.5, 98.5, 99.5], [True, False, False, False, True]),
        ({}, -100, [-101, -110, -110], [True, True, False]),
        ({}, 0, [0, -1, -1], [True, True, False]),
        ({"better": "lower"}, 100, [50, 50, 110, 110], [True, True, True, False]),
        ({"nights": 1}, 100, [90, 100], [False, True]),
        ({"nights": 3}, 100, [90, 90, 90], [True, True, False]),
        ({"tolerance": 0.2}, 100, [85, 85, 75, 75], [True, True, True, False]),
    ],
)
def test_verdicts(fields, level, values, passed):
    check = NoRegression("speed", **{"better": "higher"} | fields)
    assert [result.passed for result in after([level] * 20, values, check)] == passed


def test_a_slow_spell_never_becomes_the_baseline():
    values = noisy("gauss", np.repeat([1, 0.94], [30, 200]), 0.01, np.random.default_rng(0))
    assert not any(result.passed for result in after(values[:32], values[32:]))


@pytest.mark.parametrize("kind", KINDS)
def test_noise_passes_and_a_tenth_fails(kind):
    values = noisy(kind, np.repeat([1, 0.9], [150, 2]), 0.01, np.random.default_rng(0))
    passed = [result.passed for result in after([], values)]
    assert all(passed[:150])
    assert not passed[-1]


def test_a_rounded_metric_may_move_by_its_step():
    assert [r.passed for r in after([20] * 18 + [21, 19, 20], [19, 19, 18, 18])] == [True, True, True, False]


def test_short_history_passes_and_says_so():
    crashed = [night(n, [speed(100)], verdict="failed", cause="code") for n in range(20)]
    result = check_regression(SPEED, [speed(1)], crashed + [night(n, [speed(100)]) for n in range(20, 24)])
    assert result.passed
    assert result.message == "speed is 1; history is too short to judge it (3 of 10 nights)"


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
