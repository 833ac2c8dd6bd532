from math import inf, isfinite, nan

import numpy as np
import pytest

from seatrial import JsonLines, Threshold
from seatrial.spec.series import NULL, Reading, Series, measure
from tests.metrics.reading import judge

REDUCED = {"last": 3, "mean": 4, "median": 3, "min": 1, "max": 8}


def series(*values, metric="loss", steps=None, **dimensions):
    steps = steps or range(0, 10 * len(values), 10)
    return Series(metric, np.array(steps, np.int64), np.array(values, float), dimensions)


def reading(*found, **fields):
    return Reading(JsonLines("m.jsonl", **fields), "/out/m.jsonl", list(found))


def check(*found, **fields):
    [result] = judge([Threshold("loss", **fields)], [reading(*found)])
    return result


@pytest.mark.parametrize(("reduce", "value"), REDUCED.items())
def test_limits_are_inclusive_and_apply_after_warm_up(reduce, value):
    loss, fields = series(nan, 1, 8, 3), {"reduce": reduce, "skip_first": 1}
    assert check(loss, at_least=value, at_most=value, **fields).passed
    assert not check(loss, at_most=value - 0.01, **fields).passed
    assert not check(loss, at_least=value + 0.01, **fields).passed
    assert [m.value for m in measure([reading(loss, **fields)])] == [value]


@pytest.mark.parametrize("reduce", REDUCED)
@pytest.mark.parametrize("bad", [nan, inf, -inf])
def test_no_reduction_hides_a_value_that_is_not_finite(reduce, bad):
    result = check(series(1, bad, 1, 1), series(99, host="b"), at_most=2, reduce=reduce)
    assert (result.passed, repr(result.value)) == (False, repr(bad))
    assert "at step 10" in result.message
    assert isfinite(measure([reading(series(1, bad, 1), reduce=reduce)])[0].value) == (reduce == "last")


@pytest.mark.parametrize(
    ("loss", "fields", "message"),
    [
        (series(1, 3.5), {}, "loss is 3.5 at step 10; it must be at most 2"),
        (series(1), {"at_least": 0}, "loss is 1 at step 0, which is at least 0 and at most 2"),
        (series(2.0000001), {}, "loss is 2.0000001 at step 0; it must be at most 2"),
        (series(1, 5, 1), {"reduce": "max"}, "the max of loss is 5 at step 10; it must be at most 2"),
        (series(1, 5), {"reduce": "mean"}, "the mean of loss is 3 over steps 0 to 10; it must be at most 2"),
        (series(nan), {}, "loss is NaN at step 0; it must be finite and at most 2"),
        (series(1, 1, 7, steps=[8, 9, 5]), {}, "loss is 7 at step 5; it must be at most 2"),
        (series(3, a="x\ny"), {}, r"loss{a=x\ny} is 3 at step 0; it must be at most 2"),
        (series(1), {"skip_first": 1}, "loss has no value after skip_first=1: it has 1"),
        (series(1, a="x"), {"where": {"a": "y"}}, "no series of loss has a=y; found loss{a=x}"),
        (series(1, metric="los"), {}, "loss is missing: looked in /out/m.jsonl; did you mean 'los'?"),
        (
            series(1, metric="learning/loss"),
            {},
            "loss is missing: looked in /out/m.jsonl; did you mean 'learning/loss'?",
        ),
    ],
)
def test_messages(loss, fields, message):
    result = check(loss, at_most=2, **fields)
    assert (result.message, result.passed) == (message, "which is" in message)


def test_a_check_holds_for_every_series_or_those_it_picks():
    found = series(1, batch="8"), series(9, batch="16"), series(3, batch="32")
    result = check(*found, at_most=2)
    assert not result.passed
    assert result.message == "loss{batch=16} is 9 at step 0; it must be at most 2 (2 of 3 series failed)"
    assert check(*found, at_most=2, where={"batch": 8}).passed
    assert not check(series(1, 1), series(1, batch="8"), at_most=2, skip_first=1).passed


def test_the_mean_of_equal_values_is_that_value():
    assert check(series(0.1, 0.1, 0.1), at_most=0.1, reduce="mean").passed


def test_a_check_with_nothing_to_read_says_why():
    checks = [Threshold("loss", at_most=2)]
    damaged = Reading(JsonLines("m"), "m", problem="m, line 3: bad")
    assert "add metrics=" in judge(checks, [])[0].message
    assert judge(checks, [damaged])[0].message == "loss could not be read: m, line 3: bad"


def test_filters_shape_what_is_recorded_and_not_what_is_checked():
    found = [series(9, metric=name) for name in ("loss", "perf/a", "perf/b", "t[ms]")]
    readings = [reading(*found, include=["perf/*", "t[ms]"], exclude=["*b"])]
    assert [m.label for m in measure(readings)] == ["perf/a", "t[ms]"]
    assert judge([Threshold("loss", at_most=2)], readings)[0].value == 9
    assert measure([reading(series(1), skip_first=1)]) == []


def test_two_sources_of_one_metric_are_both_checked_and_recorded():
    readings = [reading(series(1)), reading(series(9))]
    assert {m.label: m.value for m in measure(readings)} == {"loss": 1, "loss{source=2}": 9}
    assert not judge([Threshold("loss", at_most=2)], readings)[0].passed


@pytest.mark.parametrize(
    ("found", "fields", "message"),
    [
        ([series(1, 1)], {"at_most": 2}, "loss ends at step 10; it must reach step 20"),
        ([series(1, 1, 1)], {"at_most": 2}, "loss is 1 at step 20, which is at most 2"),
        ([series(1, 1, 1)], {}, "loss is 1 at step 20"),
        ([series(1, nan)], {}, "loss is NaN at step 10; it must be finite"),
        (
            [series(2, 2, 2, host="a"), series(1, host="b")],
            {"at_most": 2},
            "loss{host=b} ends at step 0; it must reach step 20 (1 of 2 series failed)",
        ),
    ],
)
def test_every_series_must_reach_min_step(found, fields, message):
    result = check(*found, min_step=20, **fields)
    assert (result.message, result.passed) == (message, "must" not in message)


@pytest.mark.parametrize(
    ("found", "message"),
    [
        (series(2, nan, nan), "loss is NaN at step 10, and is never finite again"),
        (
            series(2, inf, NULL, metric="Train/Loss"),
            "Train/Loss is inf at step 10, and is never finite again",
        ),
        (series(2, nan, 1), None),
        (series(nan, nan), "loss is NaN at step 0, and is never finite"),
        (series(nan, metric="grad_norm"), "grad_norm is NaN at step 0, and is never finite"),
        (
            series(2, inf, inf, nan, metric="grad_norm"),
            "grad_norm is inf at step 10, and is never finite again",
        ),
        (series(inf, inf, inf, 2, inf, inf, metric="grad_norm"), None),
        (series(2, NULL), None),
        (series(2, nan, metric="grad_norm"), None),
        (series(2, nan, metric="aux_loss"), None),
    ],
)
def test_a_recorded_loss_that_diverges_fails_with_no_check(found, message):
    results = judge([], [reading(found, exclude=["aux_*"])])
    assert [(r.passed, r.message, isfinite(r.value)) for r in results] == [(False, message, False)] * bool(
        message
    )


def test_a_loss_that_a_check_leaves_out_still_may_not_diverge():
    found = series(1, run="train"), series(1, nan, run="eval")
    results = judge([Threshold("loss", at_most=2, where={"run": "train"})], [reading(*found)])
    assert [result.passed for result in results] == [True, False]
    assert len(judge([Threshold("loss", at_most=2)], [reading(*found)])) == 1


def test_a_null_that_fails_a_check_is_called_null():
    assert (
        check(series(1, NULL), at_most=2).message
        == "loss is null at step 10; it must be finite and at most 2"
    )


def test_a_limit_that_was_logged_in_32_bits_is_met():
    assert check(series(np.float32(2.7)), at_most=2.7).passed
    assert check(series(np.float32(0.9)), at_least=0.9).passed
    assert not check(series(np.nextafter(np.float32(2.7), np.float32(3))), at_most=2.7).passed


def test_a_loss_that_falls_to_0_beside_an_overflow_has_diverged():
    [result] = judge([], [reading(series(2, 0), series(1, nan, metric="grad_norm"))])
    assert result.message == "grad_norm is NaN at step 10, and is never finite again"


@pytest.mark.parametrize(
    ("steps", "mean"), [([1, 2, 3, 2, 3], 4), ([1, 1, 2, 2, 3], 2.8), ([1, 1, 3, 2, 3], 3.25)]
)
def test_once_the_step_has_gone_back_the_later_value_counts(steps, mean):
    assert check(series(1, 1, 1, 5, 6, steps=steps), at_most=9, reduce="mean").value == mean
