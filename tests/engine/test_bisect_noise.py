"""The search for a shift over 30 commits, with simulated runs."""

import datetime as dt
import logging
import random
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest

from seatrial import Test
from seatrial.flows.bisect import _search
from seatrial.plan.bisect import Question
from seatrial.spec.result import Measurement
from tests.report.helpers import result_of

TEST = Test(name="train", run="true")
QUESTION = Question(good=dt.date(2026, 1, 1), bad=dt.date(2026, 1, 1), metric="time")


@pytest.fixture(autouse=True)
def outside_prefect_and_git(monkeypatch):
    monkeypatch.setitem(_search.__globals__, "get_run_logger", lambda: logging.getLogger("quiet"))
    monkeypatch.setitem(_search.__globals__, "commit_subject", lambda *_: "subject")


async def searched(time_of):
    """`time_of` takes a commit and the number of its run, and gives a value, or the verdict of a run with none."""

    @cache
    def run(point, number):
        if isinstance(value := time_of(int(point), number), str):
            return result_of("train", value)
        return result_of("train", measurements=[Measurement(metric="time", value=value)])

    async def result(point, number):
        return run(point, number)

    steps = SimpleNamespace(result=result, repository=Path(), store=SimpleNamespace(folder="steps"))
    return await _search(QUESTION, [str(number) for number in range(30)], steps, TEST)


def blames(state, commit):
    return state.message.startswith(f"The first bad commit is {commit},")


@pytest.mark.parametrize("noise", [0.01, 0.02, 0.03])
async def test_noise_alone_blames_hardly_any_commit(noise):
    draw = random.Random(0).gauss
    assert sum([(await searched(lambda *_: draw(1, noise))).is_completed() for _ in range(200)]) <= 6


async def test_a_shift_is_found_through_noise():
    draw = random.Random(0).gauss
    states = [await searched(lambda commit, _: draw(1.15 if commit >= 11 else 1, 0.03)) for _ in range(200)]
    assert sum(blames(state, 11) for state in states) >= 190


@pytest.mark.parametrize("end", [0, 29])
@pytest.mark.parametrize(
    ("run", "odd"), [*((run, odd) for run in (1, 2, 3) for odd in (1, 1.15, 3)), (2, "error"), (3, "failed")]
)
async def test_one_odd_run_of_an_end_does_not_hide_a_shift(end, run, odd):
    state = await searched(lambda *step: odd if step == (end, run) else 1.15 if step[0] >= 11 else 1)
    assert blames(state, 11), state.message


@pytest.mark.parametrize(
    ("verdict", "words"), [("error", "The end 0 could not"), ("cancelled", "Cancelled at 0")]
)
async def test_an_end_that_stops_giving_values_ends_the_search(verdict, words):
    state = await searched(lambda commit, run: 2 if commit else verdict if run > 1 else 1)
    assert state.message.startswith(words)
