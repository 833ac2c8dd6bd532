"""Real benchmark histories, cut into quiet stretches, and the losses that are planted in them."""

import json
from itertools import pairwise

import numpy as np

from seatrial.judge.regression import Baseline, NoRegression

# The defaults were chosen without looking at these sources.
HELD_OUT = ("reactant", "metal", "maxtext")
WARM_UP, PLANTED_AT = 11, 20
# Each loss: the most noise, the factors from the 21st night on, and how many of the last nights may catch it.
LOSSES = {
    "10% worse, caught in 3 nights": (0.015, [0.9] * 3, 3),
    "Half speed, caught that night": (0.03, [0.5], 1),
    "20% worse every other night, caught in 10": (0.03, [0.8, 1] * 5, 10),
    "A gain of 20 nights is lost, caught in 5": (0.03, [1.2] * 20 + [1] * 5, 5),
    "0.5% worse each night, caught in 40": (0.03, [0.995**night for night in range(1, 41)], 40),
}


def load(shared, held_out=None):
    """Return the labelled series: all of them, those that were held out, or the others."""
    series = map(json.loads, (shared / "data/nights/series.jsonl").read_text().splitlines())
    labelled = [one for one in series if one["changes"] is not None]
    return [one for one in labelled if held_out in (None, one["id"].startswith(HELD_OUT))]


def stretches(series):
    """Yield the values between labels, less 3 beside each, in pieces of 25 to 250."""
    for one in series:
        count = len(one["values"])
        for start, end in pairwise([0, *one["changes"], count]):
            quiet = one["values"][start + 3 * (start > 0) : max(0, end - 3 * (end < count))]
            for at in range(0, len(quiet) - 24, 250):
                yield np.array(quiet[at : at + 250]), one["better"]


def score_rule(find, series):
    """Return false red nights in 1,000, and the share of each loss that is caught, each with its count."""
    quiet = list(stretches(series))
    nights = sum(len(values) - WARM_UP for values, _ in quiet)
    false = sum(len(find(values, better=better)) for values, better in quiet)
    scores = {"False red nights in 1,000": (1000 * false / nights, nights)}
    for name, (most_noise, factors, patience) in LOSSES.items():
        end, caught = PLANTED_AT + len(factors), []
        scale = np.r_[np.ones(PLANTED_AT), factors]
        for values, better in quiet:
            middle = np.median(values)
            if len(values) >= end and 1.4826 * np.median(np.abs(values - middle)) < most_noise * middle:
                planted = values[:end] * scale if better == "higher" else values[:end] / scale
                caught.append(any(night >= end - patience for night in find(planted, better=better)))
        scores[name] = 100 * np.mean(caught), len(caught)
    return scores


def score_noisy_loss(find):
    """Return the share of lasting losses of 20% that are caught in 5 nights, after 10 good ones at 4% noise."""
    random, levels = np.random.default_rng(2027), np.repeat([1, 0.8], [10, 5])
    return 100 * np.mean(
        [bool(find(levels * random.normal(1, 0.04, 15), better="higher")) for _ in range(1000)]
    )


def score_trials(series):
    """Judge each quiet night as a trial. Return false reds in 1,000, and the share caught if it is 40% slower."""
    states = []
    for values, better in stretches(series):
        baseline = Baseline(NoRegression("values", better=better))
        for night, value in enumerate(values):
            if night >= WARM_UP:
                slower = value * 0.6 if better == "higher" else value * 1.4
                states.append(
                    [baseline.judge(each, trial=True).state == "failed" for each in (value, slower)]
                )
            baseline.add(value)
    return np.mean(states, axis=0) * [1000, 100]


def plain_rule(values, better):
    """The peer: fail a night that is worse than the median of the previous 20 by 3 robust deviations."""
    signed, red = values if better == "higher" else -values, []
    for night in range(WARM_UP, len(values)):
        recent = signed[max(0, night - 20) : night]
        middle = np.median(recent)
        if signed[night] < middle - 3 * 1.4826 * np.median(np.abs(recent - middle)):
            red.append(night)
    return red
