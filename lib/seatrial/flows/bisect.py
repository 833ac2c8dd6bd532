"""The flow that finds the first nightly image or commit on which a test fails, or on which a metric has shifted."""

import asyncio
import datetime as dt
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter
from pathlib import Path
from statistics import median
from typing import Any

from prefect import State, flow, get_run_logger
from prefect.states import Cancelled, Completed, Failed
from pydantic import BaseModel

from seatrial.engine.lifecycle import add_tests, open_run, site_for, this_flow_run
from seatrial.engine.run import Run
from seatrial.flows.discover import find_suites
from seatrial.flows.test import run_test
from seatrial.plan.bisect import (
    CLEAR_GAPS,
    MAX_DAYS,
    MIN_SHIFT,
    Bisection,
    Mark,
    Question,
    ask,
    is_judged,
    is_shift,
    spread,
)
from seatrial.plan.build import Plan, make_plan, prepare
from seatrial.plan.workdir import commit_subject, commits_between, pack_commit
from seatrial.site.model import Site
from seatrial.spec.errors import BadInput, InfraError, suggest
from seatrial.spec.names import file_name, fingerprint
from seatrial.spec.result import Result
from seatrial.spec.test import Test
from seatrial.spec.text import one_line
from seatrial.spec.workload import dated
from seatrial.storage.store import Store


class Step(BaseModel):
    """The result of one run of a day or a commit, and the round that made it. This is a stored format."""

    result: Result
    round: int


class Steps:
    """Runs a test with one day's image or one commit's tree, and stores the result for every later bisection."""

    def __init__(self, run: Run, tests: Sequence[Test], repository: Path | None, scratch: Path) -> None:
        """`tests` are in the order in which they run, and the last is the bisected one."""
        self._run, self._tests, self.repository, self._scratch = run, tests, repository, scratch
        described = [
            each.model_dump_json() for test in tests for each in (test, run.site.targets[test.target])
        ]
        # A commit runs on today's image.
        unique = fingerprint(run.site.name, *described, *[run.date, repository] * bool(repository), length=12)
        folder = f"{run.labels.suite}/{file_name(tests[-1].id)}-{unique}"
        self.store = Store(f"{run.record.root}records/bisections/{folder}/", Step)

    async def result(self, point: str, number: int) -> Result:
        run, round = self._run, self._run.record.header.round
        name = point[:12] + f"-{number}" * (number > 1)
        if kept := await asyncio.to_thread(self.store.get, name):
            # After an eviction an error is reused too, so that the search comes straight to its live workload.
            this_round = (kept.result.run_id, kept.round) == (run.id, round)
            if this_round or is_judged(kept.result):
                return kept.result
        # Under ids of their own, they have their own workloads and entries, and no baseline.
        tests = [test.tagged(name, [each.id for each in self._tests]) for test in self._tests]
        if self.repository:
            workdir = await asyncio.to_thread(
                pack_commit, self.repository, point, self._scratch / "tree.tar.gz"
            )
            for test in tests:
                run.test_runs[test.id].workdir = workdir
        else:
            run.record.header.date = dt.date.fromisoformat(point)
        await add_tests(run, tests, {})
        for test in tests:
            result = await run_test(test, raise_on_failure=False)
            if result.verdict == "cancelled" or not is_judged(result):
                break
        await asyncio.to_thread(self.store.put, name, Step(result=result, round=round))
        return result


# The search gives up after this many steps in a row that took hardware and could not be judged.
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


async def subject_of(suite: str, test: str, site: Site, by_commit: bool = False) -> Subject:
    suites = find_suites(suite)
    if len(suites) > 1:
        raise BadInput(f"{suite} holds several suites; keep one suite a file")
    definition = suites[0].definition
    tests = {each.id: each for each in make_plan(definition, site, {}).tests}
    if test not in tests:
        raise BadInput(f"{definition.name} has no test {test!r}; {suggest(test, tests)}")
    if not by_commit and "{date}" not in (tests[test].image or ""):
        raise BadInput(
            f"test {test!r}: its image holds no {{date}}, so every day would run the same; "
            "bisect a test of a nightly image, or its commits with --workdir"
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
    workdir: str | None = None,
    commits: tuple[str, str] | None = None,
) -> State[Any]:
    """Find the first nightly image on which a test fails, or on which a metric has shifted.

    The good day and the bad day come from the history, unless they are given. With `workdir`, a git
    repository on the flow's machine, it finds the first bad commit between the good and the bad one in `commits`.
    """
    try:
        if bool(workdir) != bool(commits):
            raise BadInput("workdir and commits go together; give both or neither")
        repository = Path(workdir).expanduser().resolve() if workdir else None
        points = (
            await asyncio.to_thread(commits_between, repository, *commits) if repository and commits else []
        )
        subject = await subject_of(suite, test, await site_for(this_flow_run(), site), bool(repository))
        no_waiting = subject.plan.site.model_copy(update={"image_timeout": dt.timedelta(0)})
        labels = subject.plan.labels.model_copy(
            update={"trial": True, "unrecorded": False, "variant": "bisect"}
        )
        async with open_run(no_waiting, labels, secrets=subject.secrets) as run:
            # Tonight's results must not move the ends of a search that is under way.
            stored = Store(f"{run.record.root}records/{run.id}/", Question)
            if repository:
                question: Question | None = Question(good=run.date, bad=run.date, metric=metric)
            elif not (question := await asyncio.to_thread(stored.get, "bisect")):
                question = await asyncio.to_thread(subject.question, metric, good, bad)
                await asyncio.to_thread(stored.put, "bisect", question)
            assert question
            tests = subject.tests
            if question.metric:  # a check could stop the run early, and leave a part of the value
                tests = [*tests[:-1], tests[-1].model_copy(update={"checks": ()})]
            with tempfile.TemporaryDirectory(prefix="seatrial-") as scratch:
                steps = Steps(run, tests, repository, Path(scratch))
                state = await _search(question, points or question.days, steps, tests[-1])
    except (BadInput, InfraError) as error:
        state = Failed(message=one_line(str(error), 1000))
    get_run_logger().info("%s", state.message)
    return state


async def _search(question: Question, points: list[str], steps: Steps, test: Test) -> State[Any]:
    search, wasted, results = Bisection(points), 0, dict[tuple[str, Mark], Result]()
    if question.metric and not question.levels:
        ends: dict[str, list[Result]] = {points[-1]: [], points[0]: []}
        if isinstance(levels := await _measure_levels(question, ends, steps), State):
            return levels
        question = question.model_copy(update={"levels": levels})
        for name, runs in ends.items():
            search.votes[name] = [question.mark(each) for each in runs]
            results |= {(name, question.mark(each)): each for each in runs}
    while wasted < MAX_WASTED and (point := search.next_point()):
        votes = search.votes.setdefault(point, [])
        result = await steps.result(point, len(votes) + 1)
        if result.verdict == "cancelled":
            return Cancelled(message=f"Cancelled at {point[:12]}.")
        votes.append(mark := question.mark(result))
        results[point, mark] = result
        search.noisy |= {point} if question.is_noisy(result) else set()
        wasted = wasted + (not _has_no_image(result)) if mark == "skipped" else 0
        get_run_logger().info("%s is %s: %s", point[:12], mark, _describe(question, result))
    shown = {
        point: result for (point, mark), result in results.items() if search.mark(point) in (mark, "skipped")
    }
    if end := search.wrong_end:
        if search.mark(end) == "skipped":
            return _end_not_judged(question, end, shown[end])
        cause = "in the commits, or name a metric" if steps.repository else "in the image"
        return Failed(
            message=f"It does not reproduce: {end[:12]} is {search.mark(end)} now "
            f"({_describe(question, shown[end])}), so the cause may not be {cause}. {_again(steps)}"
        )
    return await asyncio.to_thread(_conclusion, question, search, shown, test, steps.repository)


async def _measure_levels(
    question: Question, ends: dict[str, list[Result]], steps: Steps
) -> tuple[float, float] | State[Any]:
    """Return the medians of the two ends once they are clearly apart, or else the state to end in.

    `ends` has the bad end first, and is filled with their runs. They take turns, so that a drift moves both.
    """
    bad, good = ends
    values: dict[str, list[float]] = {bad: [], good: []}
    for count, clear_gap in CLEAR_GAPS.items():
        while len(values[end := min(values, key=lambda each: len(values[each]))]) < count:
            ends[end].append(result := await steps.result(end, len(ends[end]) + 1))
            if result.verdict == "cancelled":
                return Cancelled(message=f"Cancelled at {end[:12]}.")
            get_run_logger().info("%s is an end: %s", end[:12], _describe(question, result))
            if (value := question.value(result)) is not None:
                values[end].append(value)
            elif len(ends[end]) > 2 * len(values[end]):  # most of its runs have no value
                return _end_not_judged(question, end, result)
        old, new, noise = median(values[good]), median(values[bad]), spread(*values.values())
        if not is_shift(old, new):
            why = f"within {MIN_SHIFT:.0%} of each other"
            break
        if abs(new - old) > clear_gap * noise:
            return old, new
        why = f"too close for {count} runs of each that vary by {noise:.2g}"
    return Failed(
        message=f"It does not reproduce: {question.metric} is {old:.6g} on {good[:12]} and "
        f"{new:.6g} on {bad[:12]}, {why}. {_again(steps)}"
    )


def _again(steps: Steps) -> str:
    return f"To run the same steps again, delete {steps.store.folder}"


def _conclusion(
    question: Question, search: Bisection, results: dict[str, Result], test: Test, repository: Path | None
) -> State[Any]:
    *unknown, last = search.suspects
    result, good = results[last], search.last_good
    what = commit_subject(repository, last) if repository else result.image or dated(test.image, result.date)
    noun, unit = ("commit", "commit") if repository else ("image", "day")
    evidence = f"{one_line(what or '')}: {_describe(question, result)}. The last good {unit} is {good[:12]}."
    skipped = {point: results[point] for point in unknown if point in results}
    if len(skipped) == len(unknown) and all(
        not repository and _has_no_image(each) for each in skipped.values()
    ):
        gap = " The days between have no image that can be pulled." if unknown else ""
        message = f"The first bad {noun} is {'of ' * (not repository)}{last[:12]}, {evidence}{gap}"
        return Completed(message=message, data={"first_bad": last, "last_good": good})
    why = next(
        (f" {p[:12]}: {_describe(question, r)}." for p, r in skipped.items() if not _has_no_image(r)), ""
    )
    return Failed(
        message=f"The first bad {noun} is one of {unknown[0][:12]} to {last[:12]}. Known to be bad is {evidence} "
        f"The {unit}s between could not be judged.{why} Run this again to try them."
    )


def _has_no_image(result: Result) -> bool:
    """Say whether the day has no image. One that runs and lacks a library has the same cause, and an exit code."""
    return result.cause == "image" and result.exit_code is None


def _end_not_judged(question: Question, point: str, end: Result) -> State[Any]:
    return Failed(
        message=f"The end {point[:12]} could not be judged: {_describe(question, end)}. "
        "Run this again, or choose another."
    )


def _describe(question: Question, result: Result) -> str:
    if (value := question.value(result)) is not None:
        return one_line(f"{question.metric} is {value:.6g}")
    if question.metric and result.passed:
        return one_line(f"{question.metric} has no single finite value; {suggest('', result.metrics)}")
    return result.headline
