"""Run a test with one day's image, and store the result for every later bisection of that test."""

import asyncio
import datetime as dt
from collections.abc import Sequence

from pydantic import BaseModel

from seatrial.engine.lifecycle import add_tests
from seatrial.engine.run import Run
from seatrial.flows.test import run_test
from seatrial.plan.bisect import is_judged
from seatrial.spec.names import distinct_slug, file_name, fingerprint
from seatrial.spec.result import Result
from seatrial.spec.test import Test
from seatrial.storage.store import Store


class Day(BaseModel):
    """The result of one day, and the round that made it. This is a stored format."""

    result: Result
    round: int


class Days:
    def __init__(self, run: Run, tests: Sequence[Test]) -> None:
        """`tests` are in the order in which they run, and the last is the bisected one."""
        self._run, self._tests = run, tests
        described = [
            each.model_dump_json() for test in tests for each in (test, run.site.targets[test.target])
        ]
        unique = fingerprint(run.site.name, *described, length=12)
        folder = f"{run.labels.suite}/{file_name(tests[-1].id)}-{unique}"
        self.store = Store(f"{run.record.root}records/bisections/{folder}/", Day)

    async def result(self, day: dt.date) -> Result:
        round = self._run.record.header.round
        if kept := await asyncio.to_thread(self.store.get, str(day)):
            # After an eviction an error is reused too, so that the search comes straight to its live workload.
            this_round = (kept.result.run_id, kept.round) == (self._run.id, round)
            if this_round or is_judged(kept.result):
                return kept.result
        tests = [_for_day(day, test) for test in self._tests]
        self._run.record.header.date = day
        await add_tests(self._run, tests, {})
        for test in tests:
            result = await run_test(test, raise_on_failure=False)
            if result.verdict == "cancelled" or not is_judged(result):
                break
        await asyncio.to_thread(self.store.put, str(day), Day(result=result, round=round))
        return result


def _for_day(day: dt.date, test: Test) -> Test:
    """Return the test under an id for that day, so that it has its own workload and entry, and no baseline."""

    def named(id: str) -> str:
        return f"{id if len(id) < 180 else distinct_slug(id, 180)}@{day}"  # an id has up to 200 characters

    checks = [check.following(named) for check in test.checks]
    needs = tuple(map(named, test.needs))
    changes = {"explicit_id": named(test.id), "needs": needs, "after": (), "checks": tuple(checks)}
    return test.model_copy(update=changes)
