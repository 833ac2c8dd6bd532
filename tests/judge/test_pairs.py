"""Pairs of runs, drawn from real series. docs/performance.md has the figures that this prints."""

from collections import Counter

import numpy as np
import pytest

from seatrial import NoRegression
from seatrial.judge.pairs import MIN_PAIRS, judge, loss_of
from seatrial.spec.result import Measurement
from tests.judge.real_nights import load, stretches
from tests.report.helpers import result_of


def compared(changes, bases, better):
    for count in range(MIN_PAIRS, 9):
        loss = loss_of(list(zip(changes[:count], bases[:count], strict=True)), better, 0.05)
        verdict = loss.verdict(0.05) if loss else "undecided"
        if verdict != "undecided":
            break
    return verdict, count


@pytest.mark.parametrize("held_out", [None, True])
def test_the_error_rates_on_real_series(shared, held_out):
    random, found, used = np.random.default_rng(2027), {1: Counter(), 0.9: Counter()}, {1: [], 0.9: []}
    for values, better in stretches(load(shared, held_out)):
        if 1.4826 * np.median(np.abs(values - np.median(values))) < 0.03 * np.median(values):
            for factor in list(found) * (200 if held_out else 20):
                changes, bases = random.choice(values, (2, 8))
                verdict, count = compared(
                    changes * factor ** (1 if better == "higher" else -1), bases, better
                )
                found[factor][verdict] += 1
                used[factor].append(count)
    print(found, {factor: np.mean(counts) for factor, counts in used.items()})
    total = found[1].total()
    assert found[1]["worse"] <= total / 200
    assert found[1]["undecided"] <= (0.04 if held_out else 0.03) * total  # those sources have more outliers
    assert found[0.9]["worse"] >= 0.95 * total and np.mean(used[0.9]) <= 4


def run_with(*values, unit=None):
    series = [
        Measurement(metric="time", value=v, dimensions={"n": str(n)}, unit=unit) for n, v in enumerate(values)
    ]
    return result_of("a", measurements=series)


@pytest.mark.parametrize(
    ("change", "base", "verdict", "words"),
    [
        (run_with(111), run_with(100), "worse", "time{n=0} is 11% worse (8 to 14%), over 3 pairs"),
        (run_with(80, 100), run_with(100, 100), "same", "time{n=1} is 0% worse"),
        (run_with(80), run_with(100), "better", "20% better"),
        (run_with(100, 120), run_with(100, 100), "worse", "time{n=1}"),
        (run_with(105), run_with(100), "undecided", "undecided at a tolerance of 5%"),
        (run_with(-80), run_with(-100), "worse", "25% worse"),
        (run_with(0), run_with(100), "undecided", "is 0"),
        (run_with(0), run_with(0), "undecided", "is 0"),
        (run_with(10), run_with(100), "undecided", "broken measurement"),
        (run_with(1000), run_with(100), "worse", "900% worse"),
        (run_with(100), run_with(100, 100), "undecided", "time{n=1} is not in every run"),
        (run_with(5, unit="s"), run_with(990, unit="ms"), "undecided", "changes its unit"),
    ],
)
def test_a_check_over_pairs(change, base, verdict, words):
    found, result = judge(NoRegression("time", better="lower"), [(change, base)] * 3)
    assert (found, result.passed) == (verdict, verdict in ("same", "better")) and words in result.message


@pytest.mark.parametrize("tolerance", [0, 0.01, 0.02])
@pytest.mark.parametrize(("value", "verdict"), [(100, "same"), (104, "worse")])
def test_a_tight_tolerance_is_decided_on_steady_values(tolerance, value, verdict):
    check = NoRegression("time", better="lower", tolerance=tolerance)
    assert judge(check, [(run_with(value), run_with(100))] * MIN_PAIRS)[0] == verdict
