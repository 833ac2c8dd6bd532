"""What a site's results say of a test's nights. Every command, the report and the alerts go by these rules.

The starts of runs, by which a test that did not run is told from one that passed, are stored formats.
"""

import datetime as dt
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile

from pydantic import AwareDatetime, BaseModel

from seatrial.spec.names import image_digest
from seatrial.spec.result import Result


class RunStart(BaseModel):
    """A run that has begun. It is stored before any of its tests starts."""

    run_id: str
    suite: str = ""
    label: str | None = None
    date: dt.date
    at: AwareDatetime
    tests: list[str]  # the ids of those that were selected
    is_whole: bool  # whether that is all of the suite's
    pruned_on: dt.date | None = None  # when the janitor last removed the outputs that it could

    @property
    def order(self) -> tuple[dt.date, dt.datetime]:
        return self.date, self.at


class SuiteStart(BaseModel):
    """The latest run of a whole suite, which began or could not."""

    suite: str
    team: str | None = None
    date: dt.date
    at: AwareDatetime
    run_id: str | None = None
    file: str | None = None  # that defines it
    tests: list[str] = []  # the ids of the latest run that did begin
    failure: str | None = None  # why this one could not
    seen_at: AwareDatetime | None = None  # when the digest last found that failure in Prefect
    next_due: AwareDatetime | None = None
    scheduled: bool = False  # whether a schedule of Prefect's is going to start the next run


FLAKY_WINDOW = 14  # nights with a verdict on the test
GRACE = dt.timedelta(hours=1)  # for a worker to take a run, and for its pod to start
# After this a suite that never starts was most likely removed. Its tests then have no recent result.
MISSED_FOR = dt.timedelta(days=7)

# Returns the version of each Python package of a result's attempt, or nothing if they are not known.
Packages = Callable[[Result], Mapping[str, str]]

BASELINE_NIGHTS = 40  # the good nights that a metric is compared with


def is_red(result: Result) -> bool:
    return not result.passed and result.quarantine is None


def was_tried(result: Result) -> bool:
    """Say whether a result is no skip or cancel. Those never replace another result of their night."""
    return result.verdict not in ("skipped", "cancelled")


def ran_to_the_end(result: Result) -> bool:
    """Say whether a run did all its work. The values of any other cover only a part of it."""
    return result.passed or result.cause == "check"


def last_attempts(results: Iterable[Result]) -> list[Result]:
    """Return the last attempt of each test in each run, oldest first."""
    last: dict[tuple[str, str, str], Result] = {}
    for result in results:
        key = result.run_id, result.suite, result.id
        last[key] = max(
            result, last.get(key, result), key=lambda r: (r.attempts, was_tried(r), r.revision, r.ended_at)
        )
    return sorted(last.values(), key=lambda r: (r.order, r.suite, r.id, r.run_id))


def by_test(results: Sequence[Result]) -> dict[tuple[str, str], list[Result]]:
    """Group results by suite and id. xlml's rows that name no suite belong to each that has their id."""
    suites, tests = defaultdict(set), defaultdict(list)
    for result in results:
        if result.suite:
            suites[result.id].add(result.suite)
    for result in results:
        for suite in [result.suite] if result.suite else suites[result.id] or [""]:
            tests[suite, result.id].append(result)
    return tests


def by_date(results: Iterable[Result]) -> dict[dt.date, Result]:
    """Return the result that stands for each of one test's nights, oldest first. A trial hides no other."""
    nights: dict[dt.date, Result] = {}
    for result in sorted(results, key=lambda each: (each.date, not each.trial, was_tried(each), each.order)):
        before = nights.get(result.date)
        is_flake = before and not before.trial and is_flaky(before, result)
        nights[result.date] = result.model_copy(update={"flaky": True}) if is_flake else result
    return nights


def nightly(results: Iterable[Result]) -> list[Result]:
    """Return the result that has each night's values: the last that ran to its end, if any did. No trials."""
    counted = [result for result in results if not result.trial]
    return list((by_date(counted) | by_date(filter(ran_to_the_end, counted))).values())


def judged(nights: Iterable[Result]) -> list[Result]:
    """Return the nights that passed or failed. An error, a skip or a cancel says nothing of the test."""
    return [night for night in nights if night.verdict in ("passed", "failed")]


def blames_the_test(result: Result) -> bool:
    return result.verdict == "failed" and result.blame != "infra"


def is_suspect(result: Result) -> bool:
    """Say whether a result passed although a metric was slow, which is not yet a failure or a recovery."""
    return result.passed and any(check.suspect for check in result.checks)


def standing_failure(nights: Sequence[Result]) -> Result | None:
    """Return the last failure, unless a pass has followed. An error, a skip or a cancel ends none."""
    return next((night for night in judged(nights)[-1:] if not night.passed), None)


def streak(nights: Sequence[Result]) -> list[Result]:
    """Return the nights of a test's present state, oldest first: its standing failure, or else its last verdict."""
    verdict = (standing_failure(nights) or nights[-1]).verdict
    relevant = (night for night in reversed(nights) if night.verdict in ("passed", "failed", verdict))
    return list(takewhile(lambda night: night.verdict == verdict, relevant))[::-1]


def is_outdated(result: Result, was_missed: bool, tonight: dt.date, now: dt.datetime) -> bool:
    """Say whether a night has gone by since a test's last result, so that its failure is no longer new.

    Suites run on both sides of midnight, so another's later date counts only after a whole day.
    """
    if was_missed:
        return result.date < max(tonight, now.date())
    return result.date < tonight and now - result.ended_at > dt.timedelta(days=1)


def clean_passes(nights: Sequence[Result]) -> int:
    """Return how many of the latest nights passed in a row, with no failure before the pass."""
    return len(list(takewhile(lambda night: night.passed and not night.flaky, reversed(judged(nights)))))


def is_unchanged(before: Result, after: Result) -> bool:
    """Say whether two results are known to be of the same definition, image, references and clean commit."""
    old, new = ((image_digest(each.image), each.references) for each in (before, after))
    return old == new and _is_written_alike(before, after)


def _is_written_alike(before: Result, after: Result) -> bool:
    old, new = (
        (each.definition, each.inputs, each.target, each.workdir, each.commit) for each in (before, after)
    )
    return old == new and before.definition is not None and not (before.dirty or after.dirty)


def is_flaky(before: Result, after: Result) -> bool:
    """Say whether a test failed, by no fault of the infrastructure, and then passed with nothing changed."""
    return blames_the_test(before) and after.passed and is_unchanged(before, after)


def flaky_dates(nights: Iterable[Result], packages: Packages) -> set[dt.date]:
    """Return the recent nights on which a test was flaky, after a failure of that night or of the one before."""
    recent = judged(nights)[-FLAKY_WINDOW:]
    overnight = {
        new.date for old, new in pairwise(recent) if is_flaky(old, new) and packages(old) == packages(new)
    }
    return overnight | {night.date for night in recent if night.flaky}


def latest(results: Iterable[Result], runs: Sequence[RunStart]) -> dict[str, Result | RunStart]:
    """Return each test's latest result in a suite's runs, or else a later run that has no result for it.

    A run of the whole suite ends the story of any test that it no longer has.
    """
    results = last_attempts(results)
    ended = {(result.run_id, result.id) for result in results}
    events: list[tuple[str, Result | RunStart]] = [(result.id, result) for result in results]
    events += [(id, run) for run in runs for id in run.tests if (run.run_id, id) not in ended]
    found: dict[str, Result | RunStart] = {}
    began = {run.run_id: run.order for run in runs}
    for id, event in sorted(events, key=lambda event: event[1].order):
        if not _is_skipped_since_passing(found.get(id), event, began):
            found[id] = event
    if whole := max((run for run in runs if run.is_whole), key=lambda run: run.order, default=None):
        ids = set(whole.tests)
        return {id: each for id, each in found.items() if id in ids or each.order > whole.order}
    return found


def _is_skipped_since_passing(
    before: Result | RunStart | None,
    after: Result | RunStart,
    began: Mapping[str, tuple[dt.date, dt.datetime]],
) -> bool:
    """Say whether the Retry of a run skipped a test that a later run had passed, which adds nothing."""
    if not (isinstance(before, Result) and isinstance(after, Result) and after.verdict == "skipped"):
        return False
    is_later = began.get(before.run_id, before.order) > began.get(after.run_id, after.order)
    return before.passed and is_later and _is_written_alike(before, after)


def still_red(
    night: Mapping[str, Result | RunStart],
    trial: Mapping[str, Result | RunStart],
    is_as_the_night: bool,
    is_fixed: bool,
) -> dict[str, dt.date]:
    """Return the date of each test whose `latest` is no pass, on the night or in a trial.

    The night's pass answers for a trial that `is_as_the_night`. A trial's pass answers for the night only if
    what it changes `is_fixed`, as parameters are and the next patch is not.
    """

    def passed_since(other: Result | RunStart | None, red: Result | RunStart) -> bool:
        return isinstance(other, Result) and other.passed and other.order >= red.order

    def red(
        own: Mapping[str, Result | RunStart], other: Mapping[str, Result | RunStart]
    ) -> dict[str, dt.date]:
        return {
            id: each.date
            for id, each in own.items()
            if not (passed_since(each, each) or passed_since(other.get(id), each))
        }

    return red(trial, night if is_as_the_night else {}) | red(night, trial if is_fixed else {})


@dataclass(frozen=True)
class Missed:
    """A suite that did not run, or did not finish."""

    reason: str
    ids: Collection[str]  # of the tests that this left with no result


def missed(
    start: SuiteStart,
    runs: Sequence[RunStart],
    results: Sequence[Result],
    now: dt.datetime,
    tonight: dt.date,
) -> Missed | None:
    """Say why some of a suite's tests have no result. `runs` are those whose process has ended."""
    due = start.next_due and start.next_due.astimezone(dt.UTC)
    if start.failure and now - (start.seen_at or start.at) < MISSED_FOR:
        since, reason = start.at, f"could not start on {start.date}: {start.failure}"
    # A suite that is run by hand is missed only on a night when others ran.
    elif due and GRACE < now - due < MISSED_FOR and (start.scheduled or due.date() <= tonight):
        since, reason = due, f"was due at {due:%Y-%m-%d %H:%M} UTC, and no run of all its tests has started"
    else:
        recent = [run for run in runs if now - run.at < MISSED_FOR]
        unfinished = {
            id: each.date for id, each in latest(results, recent).items() if isinstance(each, RunStart)
        }
        reason = f"did not finish on {max(unfinished.values(), default=None)}"
        return (
            Missed(f"{reason}: {len(unfinished)} of its tests got no verdict", unfinished)
            if unfinished
            else None
        )
    ran = {result.id for result in results if result.ended_at >= since}
    lacking = set(start.tests) - ran
    return Missed(reason, lacking) if lacking or not ran else None
