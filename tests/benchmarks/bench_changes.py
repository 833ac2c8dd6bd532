"""The figures in docs/performance.md. They are the same on any machine."""

import json
import os
import subprocess

import numpy as np
import pytest

from seatrial import find_changes, find_regressions
from tests.judge.nights import KINDS, labelled, score
from tests.judge.real_nights import load, plain_rule, score_noisy_loss, score_rule, score_trials

GROUPS = {"All": None, "Held out": True}
OTAVA = """
import json, sys
from otava.analysis import compute_change_points

print(json.dumps([[int(c.index) for c in compute_change_points(values)[0]] for values in json.load(sys.stdin)]))
"""


def test_regressions_beside_the_plain_rule(shared, capsys):
    columns = {name: score_rule(find_regressions, load(shared, held)) for name, held in GROUPS.items()}
    columns["Plain rule"] = score_rule(plain_rule, load(shared))
    with capsys.disabled():
        print("\nEach with its count of nights or stretches |", " | ".join(columns))
        for row in columns["All"]:
            print(row, *("{:.1f} ({})".format(*scores[row]) for scores in columns.values()), sep=" | ")
        print(f"20% worse at 4% noise, caught in 5: {score_noisy_loss(find_regressions):.1f}")
        for name, held in GROUPS.items():
            false, caught = score_trials(load(shared, held))
            print(f"{name}: {false:.1f} false red trials in 1,000, and {caught:.1f}% of slow ones caught")
    assert columns["All"]["False red nights in 1,000"][0] < 2


def test_changes_beside_otava(shared, capsys):
    ours = {name: score(find_changes, load(shared, held)) for name, held in GROUPS.items()}
    with capsys.disabled():
        print("\nF1 / false alarms in 1,000 values")
        for name, scores in ours.items():
            print("{}: find_changes {:.3f} / {:.1f}".format(name, *scores))
        if not (python := os.environ.get("OTAVA_PYTHON")):
            pytest.skip("to compare with Otava, set OTAVA_PYTHON to an interpreter that has apache-otava")
        values = [series["values"] for series in load(shared)]
        found = json.loads(
            subprocess.check_output([python, "-c", OTAVA], input=json.dumps(values), text=True)
        )
        for name, held in GROUPS.items():
            peer = score(lambda series: list(found[values.index(series)]), load(shared, held))
            print("{}: Otava {:.3f} / {:.1f}".format(name, *peer))
            assert ours[name][0] > peer[0]


def test_changes_in_generated_series(capsys):
    random = np.random.default_rng(2026)
    f1, false_alarms = score(find_changes, [labelled(kind, random) for kind in KINDS * 200])
    with capsys.disabled():
        print(f"\n1,000 generated series: find_changes {f1:.3f} / {false_alarms:.2f}")
    assert f1 > 0.97
