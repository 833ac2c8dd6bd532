"""The flow that finds the first nightly image on which a test fails, or on which a metric has shifted."""

import asyncio
import datetime as dt
from collections.abc import Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import Any

from prefect import State, flow, get_run_logger
from prefect.states import Cancelled, Completed, Failed
from pydantic import BaseModel

from seatrial.engine.lifecycle import add_tests, open_run, site_for, this_flow_run
from seatrial.engine.run import Run
from seatrial.flows.discover import find_suites
from seatrial.flows.test import run_test
from seatrial.judge.bisection import Search
from seatrial.plan.bisect import MAX_DAYS, MIN_SHIFT, Question, ask, is_judged, is_shift
from seatrial.plan.build import Plan, make_plan, prepare
from seatrial.site.model import Site
from seatrial.spec.errors import BadInput, InfraError, suggest
from seatrial.spec.names import distinct_slug, file_name, fingerprint
from seatrial.spec.result import Result
from seatrial.spec.test import Test
from seatrial.spec.text import one_line
from seatrial.spec.workload import dated
from seatrial.storage.store import Store


class Day(BaseModel):
    """The result of one day, and the round that made it. This is a stored format."""

    result: Result
    round: int


class Days:
    """Runs a test with one day's image, and stores the result for every later bisection of that test."""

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


# The search gives up after this many days in a row that took hardware and could not be judged.
MAX_WASTED = 4


@dataclass(frozen=True)
class Subject:
    """The test that a bisect runs, with its suite's plan."""

    plan: Plan
    secrets: dict[str, str]
    tests: list[Test]  # the bisected one last, after those that it needs or is compared with

    def question(self, metric: str | None, good: dt.date | None, bad: dt.date | None) -> Question:
        """Return the good day, the bad day and the metric's levels, from the history. This blocks."""
        suite, test = self.plan.definition, self.tests[-1]
        since = min(good or dt.date.max, self.plan.date - dt.timedelta(MAX_DAYS))
        store = self.plan.site.open_history(suite.dataset)
        results = store.read(since=since, suite=suite.name, ids=[test.id])
        try:
            if metric and not test.metrics:
                raise BadInput(f"it reads no metrics, so it has no {metric!r}; add a source to metrics=")
            return ask(results, metric, good, bad)
        except BadInput as error:
            raise BadInput(f"test {test.id!r}: {error}") from None


async def subject_of(suite: str, test: str, site: Site) -> Subject:
    suites = find_suites(suite)
    if len(suites) > 1:
        raise BadInput(f"{suite} holds several suites; keep one suite a file")
    definition = suites[0].definition
    tests = {each.id: each for each in make_plan(definition, site, {}).tests}
    if test not in tests:
        raise BadInput(f"{definition.name} has no test {test!r}; {suggest(test, tests)}")
    if "{date}" not in (tests[test].image or ""):
        raise BadInput(
            f"test {test!r}: its image holds no {{date}}, so every day would run the same; "
            "bisect a test of a nightly image"
        )
    graph: dict[str, tuple[str, ...]] = {}
    wanted = [test]
    while wanted:
        if (id := wanted.pop()) not in graph:
            graph[id] = tests[id].needs + tests[id].compared_with
            wanted += graph[id]
    plan, secrets = await prepare(definition, site, {"only": list(graph)})
    return Subject(plan, secrets, [tests[id] for id in TopologicalSorter(graph).static_order()])


@flow(name="seatrial-bisect", persist_result=False)
async def bisect(
    suite: str,
    test: str,
    metric: str | None = None,
    good: dt.date | None = None,
    bad: dt.date | None = None,
    site: str | None = None,
) -> State[Any]:
    """Find the first nightly image on which a test fails, or on which a metric has shifted.

    The good day and the bad day come from the history, unless they are given.
    """
    try:
        subject = await subject_of(suite, test, await site_for(this_flow_run(), site))
        no_waiting = subject.plan.site.model_copy(update={"image_timeout": dt.timedelta(0)})
        labels = subject.plan.labels.model_copy(
            update={"trial": True, "unrecorded": False, "variant": "bisect"}
        )
        async with open_run(no_waiting, labels, secrets=subject.secrets) as run:
            # Tonight's results must not move the ends of a search that is under way.
            stored = Store(f"{run.record.root}records/{run.id}/", Question)
            if not (question := await asyncio.to_thread(stored.get, "bisect")):
                question = await asyncio.to_thread(subject.question, metric, good, bad)
                await asyncio.to_thread(stored.put, "bisect", question)
            tests = subject.tests
            if question.metric:  # a check could stop the run early, and leave a part of the value
                tests = [*tests[:-1], tests[-1].model_copy(update={"checks": ()})]
            state = await _search(question, Days(run, tests), tests[-1])
    except (BadInput, InfraError) as error:
        state = Failed(message=one_line(str(error), 1000))
    get_run_logger().info("%s", state.message)
    return state


async def _search(question: Question, days: Days, test: Test) -> State[Any]:
    search, wasted = Search(question.good, question.bad), 0
    results: dict[dt.date, Result] = {}
    again = f"To run the same days again, delete {days.store.folder}"
    while wasted < MAX_WASTED and (day := search.next_day()):
        result = results[day] = await days.result(day)
        if result.verdict == "cancelled":
            return Cancelled(message=f"Cancelled at {day}.")
        if (new := question.value(result)) is not None and not question.levels:
            results[question.good] = await days.result(question.good)
            if (old := question.value(results[question.good])) is None:
                return _end_not_judged(question, results[question.good])
            if not is_shift(old, new):
                return Failed(
                    message=f"It does not reproduce: {question.metric} is {old:.6g} on {question.good} and "
                    f"{new:.6g} on {day}, within {MIN_SHIFT:.0%} of each other. {again}"
                )
            question = question.model_copy(update={"levels": (old, new)})
        mark = search.marks[day] = question.mark(result)
        wasted = wasted + (not _has_no_image(result)) if mark == "skipped" else 0
        get_run_logger().info("%s is %s: %s", day, mark, _describe(question, result))
    if end := search.wrong_end:
        if search.marks[end] == "skipped":
            return _end_not_judged(question, results[end])
        return Failed(
            message=f"It does not reproduce: {end} is {search.marks[end]} now "
            f"({_describe(question, results[end])}), so the cause may not be in the image. {again}"
        )
    return _conclusion(question, search, results, test)


def _conclusion(question: Question, search: Search, results: dict[dt.date, Result], test: Test) -> State[Any]:
    *unknown, last = search.suspects
    image = results[last].image or dated(test.image, last)
    evidence = f"{image}: {_describe(question, results[last])}. The last good day is {search.last_good}."
    skipped = [results[day] for day in unknown if day in results]
    if len(skipped) == len(unknown) and all(map(_has_no_image, skipped)):
        gap = " The days between have no image that can be pulled." if unknown else ""
        return Completed(message=f"The first bad image is of {last}, {evidence}{gap}")
    why = next((f" {r.date}: {_describe(question, r)}." for r in skipped if not _has_no_image(r)), "")
    return Failed(
        message=f"The first bad image is one of {unknown[0]} to {last}. Known to be bad is {evidence} "
        f"The days between could not be judged.{why} Run this again to try them."
    )


def _has_no_image(result: Result) -> bool:
    """Say whether the day has no image. One that runs and lacks a library has the same cause, and an exit code."""
    return result.cause == "image" and result.exit_code is None


def _end_not_judged(question: Question, end: Result) -> State[Any]:
    return Failed(
        message=f"The end {end.date} could not be judged: {_describe(question, end)}. "
        "Run this again, or choose another day."
    )


def _describe(question: Question, result: Result) -> str:
    if (value := question.value(result)) is not None:
        return one_line(f"{question.metric} is {value:.6g}")
    if question.metric and result.passed:
        return one_line(f"{question.metric} has no single finite value; {suggest('', result.metrics)}")
    return result.headline
