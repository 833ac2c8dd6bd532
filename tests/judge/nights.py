"""Seeded series in the shape of a nightly metric, and ways to score what is found in them."""

import datetime as dt

import numpy as np

from seatrial.judge.regression import check_regression
from seatrial.spec.result import Measurement
from tests.report.helpers import result_of

KINDS = ("gauss", "outliers", "correlated", "bimodal", "rounded")


def noisy(kind, levels, noise, random):
    """Levels are near 1, and the noise is a share of them."""
    count = len(levels)
    errors = random.normal(size=count)
    if kind == "correlated":
        for night in range(1, count):
            errors[night] = 0.6 * errors[night - 1] + 0.8 * errors[night]
    if kind == "bimodal":
        errors -= 4 * (random.random(count) < 0.3)
    values = levels * (1 + noise * errors)
    if kind == "outliers":
        values *= np.where(random.random(count) < 0.03, random.uniform(0.5, 0.9, count), 1)
    return np.round(values / (2 * noise)) * 2 * noise if kind == "rounded" else values


def labelled(kind, random):
    count = int(random.integers(60, 366))
    noise = np.exp(random.uniform(np.log(0.002), np.log(0.04)))
    wanted = random.choice(4, p=[0.34, 0.36, 0.2, 0.1])
    while np.diff([0, *(changes := sorted(random.integers(count, size=wanted))), count]).min() < 12:
        pass
    levels = np.ones(count)
    for change in changes:
        levels[change:] *= 1 + random.choice([-1, 1]) * np.clip(noise * random.uniform(2, 15), 0.01, 0.4)
    return {"values": noisy(kind, levels, noise, random), "changes": changes}


def score(detect, group):
    """F1, and false alarms in 1,000 points. An alarm within 5 points of a label pairs with it, once."""
    hits = alarms = 0
    for series in group:
        found = detect(series["values"])
        alarms += len(found)
        for label in series["changes"]:
            if near := [alarm for alarm in found if abs(alarm - label) <= 5]:
                found.remove(near[0])
                hits += 1
    labels, points = (sum(len(series[field]) for series in group) for field in ("changes", "values"))
    return 2 * hits / (alarms + labels), 1000 * (alarms - hits) / points


def live(check, values, past):
    """Judges each night by those before it, adds it to `past`, and yields its result."""
    for value in values:
        tonight = [Measurement(metric=check.metric, value=value)]
        result = check_regression(check, tonight, past)
        past.append(night(len(past), tonight, [result]))
        yield result


def night(number, measurements, checks=(), **fields):
    verdict = {} if all(check.passed for check in checks) else {"verdict": "failed", "cause": "check"}
    when = {"date": dt.date(2026, 1, 1) + dt.timedelta(number), "run_id": str(number)}
    return result_of(**{"id": "train"} | verdict | when | fields, measurements=measurements, checks=checks)
