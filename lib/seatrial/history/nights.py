"""What a site's results say of a test's nights. Every command, the report and the alerts go by these rules."""

import datetime as dt
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile

from seatrial.spec.result import Result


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
    return sorted(last.values(), key=lambda r: (r.date, r.ended_at, r.suite, r.id, r.run_id))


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
    ordered = sorted(results, key=lambda each: (each.date, not each.trial, was_tried(each), each.ended_at))
    return {result.date: result for result in ordered}


def nightly(results: Iterable[Result]) -> list[Result]:
    """Return the result that has each night's values: the last that ran to its end, if any did. No trials."""
    counted = [result for result in results if not result.trial]
    return list((by_date(counted) | by_date(filter(ran_to_the_end, counted))).values())


def judged(nights: Iterable[Result]) -> list[Result]:
    """Return the nights that passed or failed. An error, a skip or a cancel says nothing of the test."""
    return [night for night in nights if night.verdict in ("passed", "failed")]


def blames_the_test(result: Result) -> bool:
    return result.verdict == "failed" and result.blame != "infra"


def clean_passes(nights: Sequence[Result]) -> int:
    """Return how many of the latest nights passed in a row, with no failure before the pass."""
    return len(list(takewhile(lambda night: night.passed and not night.flaky, reversed(judged(nights)))))
