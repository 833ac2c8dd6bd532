from dataclasses import replace

import numpy as np
import pytest

from seatrial import BadInput, Golden, JsonLines, NoRegression, SameAs
from seatrial.records.curves import read_curves, write_curves
from seatrial.spec.series import Reading, Series
from tests.metrics.reading import judge

GOLDEN = Golden("loss", "golden.json", rtol=0.1)


def curve(*values, steps=None, **dimensions):
    steps = range(len(values)) if steps is None else steps
    return Series("loss", np.array(steps, np.int64), np.array(values, float), dimensions)


def judged(tonight, reference, check=GOLDEN):
    references = {check.golden_file or check.other_test: reference}
    [result] = judge([check], [Reading(JsonLines("m"), "m", tonight)], references=references)
    return result.passed, result.message


@pytest.mark.parametrize(
    ("tonight", "passed", "message"),
    [
        (curve(4.3, 2, 1, 99), True, "all 3 steps agree"),
        (
            curve(4, 2.3, 1),
            False,
            "loss is 2.3 at step 1; it must be within 0.2 of 2, as in the golden curve (1 of 3",
        ),
        (curve(4, 2), False, "no value at step 2"),
        (curve(4, 1, steps=[0, 2]), False, "no value at step 1"),
        (curve(4, 2, 1, np.nan), False, "NaN at step 3"),
        (curve(4, 9, 2, 1, steps=[0, 1, 1, 2]), True, "agree"),
        (curve(4, 9, 1, steps=[0, 0, 0]), False, "9 at step 1"),
    ],
)
def test_against_a_golden_curve(tonight, passed, message):
    held, said = judged([tonight], [curve(4, 2, 1)])
    assert (held, message in said) == (passed, True), said


@pytest.mark.parametrize(
    ("tonight", "fields", "message"),
    [
        (curve(1, 1, 1, 9), {"share_off": 0.25}, "which is within 0.01 of 1, as in the golden curve (1 of 4"),
        (curve(1, 1, 9, 9), {"share_off": 0.25}, "2 of 4 steps are off, and 1 may be"),
        (curve(1, 1, 1), {"share_off": 0.5}, "no value at step 3"),
        (curve(1, 9, 1, 1, 9, 9, 9), {"reduce": "median"}, "the median of loss is 1, which is within"),
        (curve(1, 9, 9, 9), {"reduce": "median"}, "the median of loss is 9; it must be"),
        (curve(1), {"reduce": "median"}, "no value at step 1"),
    ],
)
def test_a_noisy_curve_against_a_golden_one(tonight, fields, message):
    held, said = judged([tonight], [curve(1, 1, 1, 1)], Golden("loss", "g", **fields))
    assert (held, message in said) == ("which is" in message, True), said


def test_a_golden_file_of_row_numbers_compares_by_row_and_a_new_one_by_step(tmp_path):
    def by_epoch(*values, first=1):
        return replace(curve(*values, steps=range(first, first + len(values))), step_key="epoch")

    assert judged([by_epoch(4, 2, 1)], [curve(4, 2, 1)])[0]
    assert not judged([by_epoch(4, 2)], [curve(4, 2, 1)])[0]
    assert judged([by_epoch(4, 2, 1)], [curve(2, 1, steps=[2, 3])])[0]
    rows = np.linspace(0, 2499, 1000).round()
    assert judged([by_epoch(*range(2500))], [curve(*rows, steps=rows)])[0]
    write_curves(file := str(tmp_path / "golden.json"), [by_epoch(4, 2, 1, first=0)])
    assert "no value at step 0" in judged([by_epoch(4, 2, 1)], read_curves(file))[1]


def test_series_are_paired_by_their_dimensions():
    small, large = curve(1, size="s"), curve(5, size="l")
    assert judged([small, large], [large, small])[0]
    assert judged([small], [large, small]) == (False, "loss{size=l} is missing, and the golden curve has it")
    assert judged([small, large], [small]) == (False, "the golden curve has no loss{size=l}")
    assert not judged([small, large], [curve(1)])[0]
    assert judged([small, large], [small], Golden("loss", "g", where={"size": "s"}))[0]


def test_same_as_reduced_and_without_the_others_values():
    check = SameAs("pinned", "loss", reduce="median", skip_first=1, rtol=0, atol=0.5)
    assert judged([curve(90, 1, 2, 3)], [curve(0, 2.4)], check)[0]
    assert not judged([curve(90, 1, 2, 3)], [curve(0, 2.6)], check)[0]
    for reference in ([], [curve(0)], [curve(0, np.inf)], "pinned did not run"):
        assert not judged([curve(1, 1)], reference, check)[0]


def test_no_regression_sees_a_nan_that_the_last_value_hides():
    [result] = judge(
        [NoRegression("loss", better="lower")], [Reading(JsonLines("m"), "m", [curve(1, np.nan, 1)])]
    )
    assert (result.passed, result.message) == (False, "loss is NaN at step 1; it must be finite")


FORMAT_1 = """{"format": 1, "curves": [
  {"metric": "loss", "dimensions": {"size": "s"}, "points": [
    [0, 0.1],
    [10, "NaN"]
  ]}
]}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_format_1_keeps_opening_as_people_save_it(tmp_path, encoding):
    file = tmp_path / "golden.json"
    file.write_text(FORMAT_1, encoding, newline="\r\n")
    write_curves(str(file), read_curves(str(file)))
    assert file.read_text() == FORMAT_1


@pytest.mark.parametrize(
    ("old", "new"), [('"format": 1', '"format": 2'), ("0.1", "0,1"), ("0.1", "true"), ("]}\n]}", "")]
)
def test_a_damaged_file_is_refused(tmp_path, old, new):
    (file := tmp_path / "golden.json").write_text(FORMAT_1.replace(old, new))
    with pytest.raises(BadInput, match="not a file of curves in format 1"):
        read_curves(str(file))


def test_a_resumed_run_is_compared_from_its_step():
    whole, check = [curve(4, 3, 2, 1)], SameAs("whole", "loss", from_step=2)
    assert judged([curve(2, 1, steps=[2, 3])], whole, check)[0]
    assert not judged([curve(2, 1, steps=[2, 3])], whole, SameAs("whole", "loss"))[0]
    assert not judged([curve(2, 9, steps=[2, 3])], whole, check)[0]
    assert not judged([curve(1, steps=[3])], whole, check)[0]
    assert "from step 9 on" in judged(whole, whole, Golden("loss", "g.json", from_step=9))[1]
