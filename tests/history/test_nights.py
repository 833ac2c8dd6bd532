"""The rules of a night, as tables."""

import datetime as dt

import pytest

from seatrial.history import nights
from seatrial.history.nights import RunStart, SuiteStart
from tests.report.helpers import result_of

NOON = dt.datetime(2030, 1, 10, 12, tzinfo=dt.UTC)
VERDICTS = {".": "passed", "F": "failed", "E": "error", "C": "cancelled", "S": "skipped"}


def result(mark, hour, id="a", **fields):
    ended = NOON + dt.timedelta(hours=hour)
    fields = {"run_id": f"run-{hour}", "date": ended.date(), "ended_at": ended, "definition": "d"} | fields
    return result_of(id, VERDICTS[mark], **fields)


def start(hour, *ids, is_whole=True):
    at = NOON + dt.timedelta(hours=hour, minutes=-1)
    return RunStart(run_id=f"run-{hour}", date=at.date(), at=at, tests=ids, is_whole=is_whole)


@pytest.mark.parametrize(
    ("marks", "verdict", "flaky"),
    [
        ("F.", "passed", True),
        ("E.", "passed", False),
        (".F", "failed", False),
        (".E", "error", False),
        ("FC", "failed", False),
    ],
)
def test_the_result_of_a_night(marks, verdict, flaky):
    [night] = nights.by_date(result(mark, hour) for hour, mark in enumerate(marks)).values()
    assert (night.verdict, night.flaky) == (verdict, flaky)


@pytest.mark.parametrize(
    ("failure", "is_flaky"),
    [
        ({}, True),
        ({"image": "other-tag@sha256:1"}, True),
        ({"image": "tag@sha256:2"}, False),
        ({"definition": "edited"}, False),
        ({"inputs": "edited"}, False),
        ({"commit": "other"}, False),
        ({"dirty": True}, False),
        ({"blame": "infra"}, False),
    ],
)
def test_flaky_takes_a_failure_of_the_test_and_nothing_changed(failure, is_flaky):
    same = {"image": "tag@sha256:1", "commit": "c"}
    assert nights.is_flaky(result("F", 0, **same | failure), result(".", 1, **same)) == is_flaky


def test_a_verdict_on_changed_checks_follows_a_later_run():
    revised = result("F", 0, revision=1, revised_at=NOON + dt.timedelta(hours=2))
    assert nights.latest([revised, result(".", 1)], [])["a"] == revised


@pytest.mark.parametrize(
    ("skipping_run", "changes", "verdict"),
    [
        (0, {}, "passed"),
        (0, {"definition": "edited"}, "skipped"),
        (0, {"commit": "later"}, "skipped"),
        (2, {}, "skipped"),  # a later run may have another image
    ],
)
def test_a_skip_that_retry_repeats_does_not_undo_a_later_runs_pass(skipping_run, changes, verdict):
    results = [
        result(".", 1, image="trainer@sha256:1"),
        result("S", 3, run_id=f"run-{skipping_run}", **changes),
    ]
    assert nights.latest(results, [start(skipping_run, "a"), start(1, "a")])["a"].verdict == verdict


def test_a_run_of_the_whole_suite_does_away_with_an_old_name():
    results = [result("F", 0, "old"), result(".", 1, "new")]
    assert nights.latest(results, [start(1, "new", is_whole=False)]).keys() == {"old", "new"}
    assert nights.latest(results, [start(1, "new")]).keys() == {"new"}


@pytest.mark.parametrize(
    ("night", "trial", "by_hand", "patched", "changed"),
    [
        (("F", 0), (".", 1), True, True, False),
        (("F", 1), (".", 0), True, True, True),
        ((".", 0), ("F", 1), True, True, True),
        ((".", 1), ("F", 0), False, True, True),
        ((".", 0), (".", 1), False, False, False),
    ],
)
def test_what_is_still_red_in_a_trial(night, trial, by_hand, patched, changed):
    latest = {"a": result(*night)}, {"a": result(*trial)}
    kinds = [(True, False), (False, False), (False, True)]
    assert [bool(nights.still_red(*latest, *kind)) for kind in kinds] == [by_hand, patched, changed]


@pytest.mark.parametrize(
    ("fields", "runs", "ran", "reason", "ids"),
    [
        ({}, [start(0, "a", "b")], "ab", None, ""),
        ({}, [start(0, "a", "b")], "a", "did not finish on 2030-01-10: 1 of its tests", "b"),
        ({"failure": "no import"}, [], "", "could not start on 2030-01-10: no import", "ab"),
        ({"failure": "no import"}, [], "ab", None, ""),
        ({"next_due": NOON, "scheduled": True}, [], "a", "no run of all its tests has started", "b"),
        ({"next_due": NOON + dt.timedelta(hours=3), "scheduled": True}, [], "", None, ""),
    ],
)
def test_why_a_suite_has_no_results(fields, runs, ran, reason, ids):
    suite = SuiteStart(suite="sample", date=NOON.date(), at=NOON, tests=["a", "b"], **fields)
    results = [result(".", 0, id) for id in ran]
    missed = nights.missed(suite, runs, results, NOON + dt.timedelta(hours=2), NOON.date())
    assert (reason in missed.reason and set(missed.ids) == set(ids)) if reason else missed is None
