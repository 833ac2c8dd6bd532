"""What every store of results must do. A store joins with a subclass of `HistoryContract`."""

import datetime as dt
import math
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations

import pytest

from seatrial.spec.result import CheckResult, Measurement, Result

DAY = dt.date(2026, 3, 14)
NOON = dt.datetime(2026, 3, 14, 12, tzinfo=dt.UTC)
AWKWARD = 'it\'s "so"; DROP TABLE results; -- %s ? :suite @suite \\ é漢🙂'


def result(minute=0, **fields):
    defaults = {"suite": "nightly", "id": "train", "run_id": "run-1", "date": DAY, "attempts": 1}
    defaults |= {"verdict": "passed", "headline": "passed", "ended_at": NOON + dt.timedelta(minutes=minute)}
    return Result(**defaults | fields)


class HistoryContract:
    @pytest.fixture
    def connect(self):
        """A function that gives a new store. All of them reach the same history, which starts empty."""
        raise NotImplementedError

    @pytest.fixture
    def kept(self, connect):
        def kept(*results, since=DAY, suite=None):
            for one in results:
                connect().record(one)
            return connect().read(since=since, suite=suite)

        return kept

    def test_an_empty_history_gives_nothing(self, kept):
        assert kept() == []

    def test_every_field_comes_back(self, kept):
        texts = ["suite", "id", "headline", "output", "log", "site", "target", "image", "group", "owner"]
        full = result(
            **dict.fromkeys(texts, AWKWARD),
            verdict="failed",
            started_at=NOON - dt.timedelta(microseconds=1),
            cause="check",
            blame="test",
            retry=True,
            exit_code=0,
            flaky=True,
            trial=True,
            measurements=[Measurement(metric=AWKWARD, value=0.1 + 0.2, dimensions={AWKWARD: AWKWARD})],
            checks=[CheckResult(metric="loss", passed=False, message=AWKWARD, value=1e-300)],
            texts={"config": "one\r\ntwo\0"},
            warnings=[AWKWARD],
            accelerator="v4-8",
            replicas=2,
            dimensions={"mode": AWKWARD},
        )
        assert kept(full, suite=AWKWARD) == [full]

    def test_values_that_are_not_finite_come_back(self, kept):
        values = {"nan": math.nan, "up": math.inf, "down": -math.inf}
        measurements = [Measurement(metric=name, value=value) for name, value in values.items()]
        checks = [CheckResult(metric="nan", passed=False, message="NaN", value=math.nan)]
        [back] = kept(result(measurements=measurements, checks=checks))
        assert repr(back.metrics) == repr(values)
        assert math.isnan(back.checks[0].value)

    def test_recording_again_adds_nothing(self, kept):
        assert kept(result(), result(), result()) == [result()]

    def test_runs_suites_and_tests_are_kept_apart(self, kept):
        results = [result(0), result(1, run_id="run-2"), result(2, suite="weekly"), result(3, id="Train")]
        assert kept(*results) == results

    def test_the_last_attempt_stands_in_any_order(self, kept):
        for run, order in enumerate(permutations([0, 2, 10])):
            kept(*(result(attempts=attempts, run_id=f"run-{run}") for attempts in order))
        assert [one.attempts for one in kept()] == [10] * 6

    @pytest.mark.parametrize("empty", ["skipped", "cancelled"])
    @pytest.mark.parametrize("real", ["passed", "failed", "error"])
    def test_a_skip_or_cancel_never_hides_a_verdict(self, kept, real, empty):
        kept(result(0, id="a", verdict=real), result(5, id="a", verdict=empty))
        kept(result(5, id="b", verdict=empty), result(0, id="b", verdict=real))
        kept(result(0, id="c", verdict=real), result(5, id="c", verdict=empty, attempts=0))
        assert [one.verdict for one in kept()] == [real] * 3

    @pytest.mark.parametrize(("early", "late"), [("skipped", "cancelled"), ("error", "passed")])
    def test_of_two_like_results_of_one_attempt_the_later_stands(self, kept, early, late):
        first, second = result(0, verdict=early), result(5, verdict=late)
        assert kept(first, second, first) == [second]

    def test_a_pass_that_is_written_late_does_not_hide_its_revision(self, kept):
        revised = result(verdict="failed", revision=1)
        assert kept(revised, result()) == [revised]

    def test_it_is_read_from_a_date_for_a_suite_oldest_first(self, kept):
        day = dt.timedelta(days=1)
        old, backfill = result(0, run_id="old", date=DAY - day), result(9, run_id="backfill")
        other, new = result(1, suite="weekly"), result(5, run_id="new", date=DAY + day)
        assert kept(new, backfill, old, other) == [other, backfill, new]
        assert kept(since=DAY - day, suite="nightly") == [old, backfill, new]
        assert kept(suite="night%") == []

    def test_it_is_read_for_some_ids(self, connect, kept):
        _, *wanted = kept(result(0), result(1, id=AWKWARD), result(2, id="eval", trial=True))
        assert connect().read(since=DAY, ids={AWKWARD, "eval", "unknown"}) == wanted
        assert connect().read(since=DAY, ids=[]) == []

    def test_it_lists_its_ids_and_is_read_test_by_test(self, connect, kept):
        assert connect().ids(since=DAY) == set()
        first, other, second = kept(
            result(0, texts={"a": "x\ny"}), result(1, id="eval", trial=True), result(2, run_id="run-2")
        )
        assert connect().ids(since=DAY) == {"train", "eval"}
        assert list(connect().read_by_test(since=DAY)) == [[other], [first, second]]

    def test_a_retried_attempt_stands_until_the_next(self, connect, kept):
        lost, second = result(verdict="error", retry=True), result(1, attempts=2)
        for again in (False, True):
            connect().record(lost, retried=True, again=again)
        assert (kept(), kept(second)) == ([lost], [second])

    def test_time_zones_do_not_change_the_order(self, kept):
        tokyo = result(id="z", ended_at=NOON.astimezone(dt.timezone(dt.timedelta(hours=9))))
        assert kept(result(1), tokyo) == [tokyo, result(1)]

    def test_threads_share_a_store(self, connect, kept):
        results = [result(n, id=f"test-{n}") for n in range(24)]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(connect().record, results * 2))
        assert kept() == results

    def test_writers_of_one_attempt_leave_its_last_revision(self, connect, kept):
        results = [result(id=id, revision=n) for id in "abc" for n in (3, 2, 1, 0)]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda each: connect().record(each), results))
        assert kept() == results[::4]

    def test_a_nul_comes_back(self, connect, kept):
        odd = result(suite="a\0b", headline="\0", excerpt="\\u0000 \ufffd \u2028")
        assert kept(odd, suite=odd.suite) == [odd]
