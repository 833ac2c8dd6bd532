"""A run with a base and a label, struck at each of its calls in turn, and retried to its end."""

import asyncio
import datetime as dt
from collections import Counter

import pytest

from seatrial import LogPattern, NoRegression, Test
from tests.helpers import pretend_to_pull_images
from tests.simulator import world as worlds
from tests.simulator.model import Model

TIMED = {"metrics": [LogPattern(r"loss (?P<loss>\d+)")], "checks": [NoRegression("loss", better="lower")]}


class Ledger(Model):
    """The model knows nothing of extra runs, so this only takes notes."""

    def created(self, new):
        self.attempts.append(new)

    def recorded(self, *_):
        pass

    exited = recorded


class World(worlds.World):
    def fate_of(self, id):
        return 100 if "@base" in id else 120, 1

    async def compare(self, fault):
        self.model, self.tests = Ledger(self.model.capacity), {"a": ("0", 0, ())}
        await self.start("prod", True, [], 0, fault)
        [run] = self.model.runs.values()
        run.options |= {"against": "gcr.io/p/image:old", "label": "rc1"}
        for _ in range(2):
            await asyncio.sleep(60)
            await self.retry(0, None)
        await asyncio.sleep(60)
        await self.janitor("prod")  # which records what the history missed
        self.results = self.sites["prod"].open_history().read(since=dt.date.min)


@pytest.mark.parametrize("fault", ["kill before", "kill after", "lost reply", "evict", "cancel"])
@pytest.mark.parametrize("stride", [9, pytest.param(1, marks=pytest.mark.slow)])
def test_no_finished_run_is_repeated_or_left_or_counted_as_a_night(tmp_path, monkeypatch, fault, stride):
    test = Test(name="a", run="train", image="gcr.io/p/image:new", env={"WORK": "0"}, **TIMED)
    monkeypatch.setattr(worlds, "build_test", lambda *_: test)
    pretend_to_pull_images(monkeypatch)
    with worlds.installed(tmp_path):
        for number in range(1, 130, stride):
            world = World(0, tmp_path)
            assert not world.play([("compare", (number, fault))])
            assert all(result.trial and result.label == "rc1" for result in world.results)
            [own] = [result for result in world.results if not result.extra_of]
            assert (own.verdict, own.against.verdict, own.against.pairs) == ("failed", "worse", 2), number
            finished = Counter(attempt.test for attempt in world.model.attempts if attempt.ended)
            # A cancel may come between a script's end and the moment at which that is seen.
            assert len(finished) == 4 and finished.total() <= 4 + (fault == "cancel"), (number, finished)
        assert world.processes[0].calls_left > 0  # the last fault came too late, so every call was covered
