"""No row or final value that bears on a verdict is dropped or merged."""

import csv
import io
import json
import math
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seatrial import Csv, Json, JsonLines, JUnit, LogPattern, TensorBoard, Test, Threshold
from seatrial.metrics import json_files
from seatrial.spec.series import measure
from tests.metrics.event_files import event
from tests.metrics.reading import judge, read_source

FAST = Threshold("tps", at_least=100)
ABSENT = object()


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")

    def read(source, data):
        (folder / "tfevents").write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_source(source, output=f"{folder}/")

    return read


def passes(reading, *checks):
    return not reading.problem and all(result.passed for result in judge(checks, [reading]))


def table(rows, delimiter=","):
    writer = csv.DictWriter(text := io.StringIO(), {k: 0 for row in rows for k in row}, delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def lines(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


def apart(row):
    """Return a row's names, and its value."""
    return {k: v for k, v in row.items() if k != "tps"}, {k: v for k, v in row.items() if k == "tps"}


ROW_FORMATS = {
    "csv": (Csv, table),
    "tsv": (Csv, lambda rows: table(rows, "\t")),
    "jsonl": (JsonLines, lines),
    "json": (Json, json.dumps),
    "lines in json": (Json, lambda rows: lines(rows) if len(rows) > 1 else json.dumps(rows)),
    "document": (Json, lambda rows: json.dumps({"host": "a", "results": {"all": rows}}, indent=1)),
}
NAMED_FORMATS = ROW_FORMATS | {
    "xlml": (JsonLines, lambda rows: lines({"dimensions": n, "metrics": v} for n, v in map(apart, rows))),
    "inner lists": (
        Json,
        lambda rows: json.dumps([n | {"runs": [v] if v else []} for n, v in map(apart, rows)]),
    ),
}
NAMINGS = [
    lambda n: {"model_id": f"Toy-3.1-{n}B"},
    lambda n: {"name": f"matmul/{n}/{n}/{n}"},
    lambda n: {"shape": f"{n}/{n}/2048", "date": f"2026-01-{n:02}"},
    lambda n: {"cluster": f"{n} GPUs"},
    lambda n: {"sparsity": f"{n}:16"},
    lambda n: {"model": "vit", "img_size": 32 * n},
    lambda n: {"model": n},
    lambda n: {"model": f"m{n % 2}", "batch": str(n)},
]
BAD = st.sampled_from([10, 99.5, -1, math.nan, math.inf, None, "OOM", "", "NA"])


@given(
    format=st.sampled_from(list(NAMED_FORMATS)),
    naming=st.sampled_from(NAMINGS),
    numbers=st.lists(st.integers(1, 28), min_size=2, max_size=6, unique=True),
    good=st.sampled_from([900, 900.5]),
    bad=BAD | st.just(ABSENT),
    error=st.sampled_from([{}, {"error": "out of memory"}]),
    data=st.data(),
)
@settings(max_examples=500)
def test_one_bad_named_row_is_never_passed_wherever_it_stands(
    read, format, naming, numbers, good, bad, error, data
):
    source, write = NAMED_FORMATS[format]
    rows = [naming(number) | {"tps": good + number} for number in numbers]
    assert passes(read(source("*"), write(data.draw(st.permutations(rows)))), FAST)
    rows[0] = naming(numbers[0]) | error | ({} if bad is ABSENT else {"tps": bad})
    assert not passes(read(source("*"), write(data.draw(st.permutations(rows)))), FAST)


def log_of(rows):
    return "".join(f"at {row.get('step', 0)} tps: {row['tps']} lr: 0.1\n" for row in rows)


def events(rows):
    numbers = [row["tps"] if isinstance(row["tps"], int | float) else math.nan for row in rows]
    return b"".join(event(step, tag="tps", simple_value=number) for step, number in enumerate(numbers))


CURVE_FORMATS = ROW_FORMATS | {
    "columns": (Json, lambda rows: json.dumps({key: [row[key] for row in rows] for key in rows[0]})),
    "events": (TensorBoard, events),
    "decimals": (lambda path: LogPattern(r"tps: (?P<tps>\d+\.\d+)", path=path), log_of),
    "digits": (lambda path: LogPattern(r"at (?P<step>\d+) tps: (?P<tps>[\d.]+) ", path=path), log_of),
    "words": (lambda path: LogPattern(r"tps: (?P<tps>\S+)", path=path), log_of),
}


@given(
    format=st.sampled_from(list(CURVE_FORMATS)),
    count=st.integers(1, 5),
    other=st.sampled_from([lambda n: {}, lambda n: {"step": n}, lambda n: {"at": f"12:0{n}", "lr": 0.1}]),
    bad=BAD,
)
@settings(max_examples=500)
def test_a_bad_final_value_is_never_passed(read, format, count, other, bad):
    source, write = CURVE_FORMATS[format]
    rows = [other(n) | {"tps": 10.5 if n < count - 1 else 900.5} for n in range(count)]
    assert passes(read(source("*"), write(rows)), FAST)
    assert not passes(read(source("*"), write([*rows, other(count) | {"tps": bad}])), FAST)


@given(cases=st.permutations(["<failure/>", "", "", "<skipped/>"]), bad=st.sampled_from(["failure", "error"]))
def test_one_bad_case_is_never_passed(read, cases, bad):
    text = "".join(f'<testcase name="t{n}">{case}</testcase>' for n, case in enumerate(cases))
    assert passes(read(JUnit("*"), f"<testsuite>{text.replace('<failure/>', '')}</testsuite>"))
    assert not passes(read(JUnit("*"), f"<testsuite>{text.replace('failure', bad)}</testsuite>"))


@pytest.mark.parametrize(
    ("source", "text", "message"),
    [
        (Csv("*"), "model_id,tps\nToy-3.1-8B,10\nToy-3.1-70B,900", "tps{model_id=Toy-3.1-8B} is 10 "),
        (Csv("*"), "model,img_size,tps\na,224,10\na,384,900", "tps{img_size=224,model=a} is 10 "),
        (Csv("*"), "model,tps\na,10.5\na,900.5", "tps{model=a,row=1} is 10.5 "),
        (Csv("*"), "arch,epoch,tps\na,9,10\nb,9,900", "tps{arch=a} is 10 "),
        (Csv("*", by=["size"]), "size,tps\n1,10\n2,900", "tps{size=1} is 10 "),
        (Csv("*", by=["rank"]), "step,rank,tps\n1,0,10\n1,1,900", "tps{rank=0} is 10 "),
        (Csv("*", by=[]), "model,tps\na,10\nb,900", None),
        (Csv("*"), "when,tps\n2026-01-01T10:00:00Z,10\n2026-01-02 11:00:00,900", None),
        (Csv("*"), "step,tps\n0,900\n1,\n2,", "tps is null at step 1"),
        (Csv("*"), 'tps\n900\n""\n', "tps is null at step 1"),
        (Csv("*"), "tps,lr\n900,1\n,\n", "tps is null at step 1"),
        (Csv("*"), "step,tps,lr\n0,,1\n1,900,1\n2,,1", None),
        (Csv("*"), "epoch,loss,tps\n0,1,NA\n1,1,900\n2,1,NA", None),
        (Csv("*"), '#{"t_start": 1.5, "env_id": "a"}\ntps,l,t\n10,1,1\n900,1,2', None),
        (
            Json("*"),
            '[{"on": {"batch": "8"}, "tps": 10}, {"on": {"batch": "16"}, "tps": 900}]',
            "tps{on/batch=8}",
        ),
        (Json("*"), '[{"model": "a", "tps": 900}, {"model": "b", "error": "OOM"}]', "tps{model=b} is null"),
        (Json("*"), '[{"model": "a", "tps": 900}, "b: OOM"]', "tps is missing"),
        (
            JsonLines("*"),
            lines([{"run_name": "x"}, {"run_name": "x", "step": 1, "tps": 900}, {"end": "ok"}]),
            None,
        ),
        (
            JsonLines("*"),
            lines([{"model": "a", "step": 1, "tps": 900}, {"model": "b"}]),
            "tps{model=b} is null",
        ),
        (Csv("*"), "step,rank,tps\n1,0,10\n1,1,900", "tps{rank=0} is 10 "),
        (Csv("*"), "step,rank,tps\n1,4,10\n2,8,900", None),
        (Json("*"), '[{"seed": 1, "tps": 10}, {"seed": 2, "tps": 900}]', "tps{seed=1} is 10 "),
        (Csv("*"), "seed,model,tps\n7,a,10\n8,b,900", "tps{model=a} is 10 "),
        (Csv("*"), ",tps\nllama,10\ngemma,900", "tps{index=llama} is 10 "),
        (Csv("*"), "model,epoch,tps\nb,3,\na,3,900", "tps{model=b} is null"),
        (Csv("*", by=["rank"]), "step,rank,tps\n1,1,\n1,0,900", "tps{rank=1} is null"),
        (Csv("*"), "name,step,tps,acc\ntest,1,,0.5\ntrain,1,900,", None),
        (Csv("*"), "split,step,tps,loss\nval,1,,2\ntrain,1,900,2", None),
        (Json("*"), '[{"size": 1, "tps": 900}, {"size": 2, "error": "OOM"}]', "tps{error=OOM} is null"),
        (Json("*"), '[{"model": "a", "tps": 900}, null]', "tps is null"),
        (Json("*"), '{"a": [{"tps": 900}], "b": [{"tps": "OOM"}]}', "tps{list=b} is null"),
        (Json("*"), '{"tps": "per chip", "a": [{"tps": 900}]}', None),
    ],
)
def test_rows_are_named_or_are_a_curve(read, source, text, message):
    [result] = judge([FAST], [read(source, text)])
    assert result.passed if message is None else result.message.startswith(message), result.message


@pytest.mark.parametrize(
    ("source", "other", "passed", "words"),
    [
        (Json("*"), '{"size": 8, "error": "OOM"}', False, "b has no tps, as other files do"),
        (Json("*"), '{"tps": "OOM", "seconds": 3}', False, "b has no tps"),
        (JsonLines("*"), "", False, "b has no tps"),
        (Csv("*"), "step,tps,seconds\n1,,3", False, "b has no tps"),
        (Json("*"), '{"size": 8, "accuracy": 0.5}', True, "at least 100 (not in b)"),
        (Json("*", required=False), "{}", True, "(not in b)"),
    ],
)
def test_a_file_that_lacks_the_metric_fails_or_is_named(tmp_path, source, other, passed, words):
    (tmp_path / "a").write_text((table if source.kind == "csv" else lines)([{"size": 1, "tps": 900}]))
    (tmp_path / "b").write_text(other)
    [result] = judge([FAST], [read_source(source, output=f"{tmp_path}/")])
    assert (result.passed, words in result.message) == (passed, True), result.message


@pytest.mark.parametrize(
    ("losses", "passed"), [([1, None, None], False), ([1, 1, None], True), ([None, 1, None, None], True)]
)
def test_a_loss_that_stops_fails_with_no_check(read, losses, passed):
    assert passes(read(JsonLines("*"), lines({"loss": loss} for loss in losses))) == passed


@pytest.mark.parametrize(
    "case", ['<testcase name="b" status="ERROR"/>', '<testcase time="0"><system-out/></testcase>']
)
def test_a_case_that_only_hints_at_its_failure(read, case):
    assert not passes(read(JUnit("*"), f'<testsuite><testcase name="a"/>{case}</testsuite>'))


def test_a_case_that_only_says_that_it_was_skipped(read):
    assert not passes(read(JUnit("*"), '<testsuite><testcase name="a" result="skipped"/></testsuite>'))


def test_a_tensor_after_a_label_nearly_fits(read):
    source = LogPattern(r"tps (?P<tps>\d+\.\d+)", path="*")
    assert not passes(read(source, "tps 900.5\ntps tensor(nan)\n"), FAST)


@pytest.mark.parametrize(
    ("regex", "text", "values"),
    [
        (r"tps (?P<tps>\d+)", "the tps\n7\ntps 1\n", [1]),
        (r"^(?P<tps>\d+)$", "1\n\n2\na 3\n", [1, 2]),
        (r"\Atps (?P<tps>\d+)", "tps 1\ntps 2\n", [1, 2]),
        (r"tps (?P<tps>\d)(?!\s)", "tps 1\ntps 2\n", [1, 2]),
        (r"tps (?P<tps>\d+)", "tps 1\nword\ntps 2\n", [1, 2]),
    ],
)
def test_no_line_bears_on_another(read, regex, text, values):
    assert [s.values.tolist() for s in read(LogPattern(regex, path="*"), text).series] == [values]


def test_no_check_can_change_the_readings_of_another(read):
    def meddle(evidence):
        evidence.readings[0].series[0].values[:] = 900
        return True

    checks = Test(name="a", run="true", metrics=[Csv("*")], checks=[meddle, FAST]).checks
    assert [result.passed for result in judge(checks, [read(Csv("*"), "tps\n10")])] == [True, False]


def test_a_row_without_its_nested_values_is_named(read):
    rows = [{"name": "a", "stats": {"tps": 900}}, {"name": "b", "stats": None}]
    [result] = judge([Threshold("stats/tps", at_least=100)], [read(Json("*"), json.dumps(rows))])
    assert result.message.startswith("stats/tps{name=b} is null")


def test_by_must_name_a_key(read):
    assert "did you mean 'model'?" in read(Csv("*", by=["modle"]), "model,tps\na,1").problem


def test_a_rows_unit_is_recorded_beside_its_label(read):
    rows = [{"name": "a", "unit": "ms", "value": 990}, {"name": "b", "unit": "s", "value": 5}]
    recorded = measure([read(Json("*"), json.dumps(rows))])
    assert [(m.label, m.unit) for m in recorded] == [("value{name=a}", "ms"), ("value{name=b}", "s")]


def test_a_document_is_not_held_as_objects(read):
    text = json.dumps({"runs": [{"log": [{"step": n, "loss": n / 7} for n in range(10_000)]}]})
    tracemalloc.start()
    [loss] = read(Json("*"), text).series
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(loss.values) == 10_000
    assert peak < 6 * len(text)


@pytest.mark.parametrize(("limit", "cause"), [("MAX_VALUES", "over 1 values"), ("MAX_SERIES", "over 1 keys")])
def test_a_document_past_a_limit_is_refused(read, monkeypatch, limit, cause):
    monkeypatch.setattr(json_files, limit, 1)
    assert cause in read(Json("*"), '{"a": [1, 2], "b": 3}').problem


@pytest.mark.parametrize("checks", [[], [Threshold("loss", at_most=1)]])
def test_a_real_trainer_that_logs_nan_as_0(shared, checks):
    reading = read_source(Json("hf-nan-trainer_state.json"), output=f"{shared}/data/trainers/")
    failure = judge(checks, [reading])[-1]
    assert (failure.passed, math.isnan(failure.value)) == (False, True)


def test_a_real_keras_log(shared):
    reading = read_source(Csv("keras.csv"), output=f"{shared}/data/trainers/")
    assert [s.steps.tolist() for s in reading.series if s.metric == "val_loss"] == [[1, 3]]
    assert passes(reading, Threshold("val_loss", at_most=1))


@pytest.mark.parametrize("form", ROW_FORMATS)
@pytest.mark.parametrize("settings", [(False, True), ([8, 512], [8, 1024])], ids=["switch", "shape"])
def test_rows_that_differ_only_by_a_setting_are_each_judged(read, form, settings):
    source, write = ROW_FORMATS[form]
    for first in (5.5, 150.5):
        rows = [{"setting": settings[0], "tps": first}, {"setting": settings[1], "tps": 200.5}]
        assert passes(read(source("tfevents"), write(rows)), FAST) == (first > 100)


def curve(*rows):
    return [{"step": step, **row} for step, row in enumerate(rows, 1)]


BOTH, OTHER = {"tps": 900, "lr": 0.1}, {"lr": 0.1}


@pytest.mark.parametrize("form", ROW_FORMATS)
@pytest.mark.parametrize(
    ("rows", "passed"),
    [
        (curve(BOTH, BOTH, OTHER), False),
        (curve({"tps": 900}, {"tps": 900}, {}), False),
        (curve(BOTH, BOTH, {"error": "OOM"}), False),
        (curve(BOTH, BOTH, OTHER, OTHER, {"runtime": 9}), False),
        (curve(OTHER, BOTH, OTHER, BOTH, OTHER, OTHER), False),
        ([BOTH, BOTH, OTHER], False),
        (curve(OTHER, BOTH, OTHER, BOTH, OTHER), True),
        (curve(BOTH, BOTH, {"eval": 1, "lr": 0.1}, {"runtime": 9}), True),
        ([*curve(BOTH, BOTH), {"step": 3, "tps": 900}], True),
    ],
)
def test_a_metric_that_stops_while_its_rows_go_on_fails(read, form, rows, passed):
    source, write = ROW_FORMATS[form]
    assert passes(read(source("*"), write(rows)), FAST) == passed


def test_min_step_says_how_far_a_metric_must_go(read):
    reading = read(JsonLines("*"), lines(curve(BOTH, BOTH, OTHER, OTHER)))
    assert judge([FAST], [reading])[0].message.startswith(
        "tps stops at step 2, and its rows go on to step 4;"
    )
    assert passes(reading, Threshold("tps", at_least=100, min_step=2))
    assert passes(read(JsonLines("*"), lines([*curve(BOTH, BOTH), {"step": 2, "event": "saved"}])), FAST)


@pytest.mark.parametrize("form", ROW_FORMATS)
@pytest.mark.parametrize("key", ["epoch", "step"])
def test_a_text_in_every_row_of_a_curve_may_name_the_row(read, form, key):
    source, write = ROW_FORMATS[form]

    def rows(first):
        return write([{"arch": "a", key: 9, "tps": first}, {"arch": "b", key: 12, "tps": 900}])

    [result] = judge([FAST], [reading := read(source("*"), rows(10))])
    assert result.message.startswith("tps{arch=a} is 10 at step 9")
    assert "by=['arch']" in result.message
    assert {each.label for each in measure([reading])} >= {"tps"}
    assert passes(read(source("*"), rows(200)), FAST)
    assert not passes(
        read(source("*"), write([{"arch": "a", key: 9}, {"arch": "b", key: 12, "tps": 900}])), FAST
    )
    events = [{"event": "saved", key: 1}, {"event": "train", key: 1, "tps": 900}]
    assert passes(read(source("*"), write(events)), FAST)
    assert passes(read(source("*", by=[]), rows(10)), FAST)


@pytest.mark.parametrize(
    ("regex", "text", "limit", "passed"),
    [
        (r"(?P<x>[\d.]+)it/s", "[00:01, 5.00it/s]\r[00:09, 2.50s/it]", {"at_least": 0.5}, False),
        (r"(?P<x>[\d.]+)it/s", "[00:01, 5.00it/s]\r[00:09, 2.50s/it]", {"at_least": 0.4}, True),
        (r"(?P<x>\S+)it\/s", " 9.00s/it\r 5.00it/s\r 3.00 examples/s", {"at_least": 4}, True),
        (r"(?P<x>[\d.]+)s/it", "2.00s/it\n4.00it/s", {"at_least": 1}, False),
        (r"took (?P<x>\S+) ms", "took 900 ms\ntook 1.2 s", {"at_most": 1000}, False),
        (r"took (?P<x>\S+) ms", "took 900 ms\ntook 1.2 s\ntook 9 steps", {"at_most": 1200}, True),
        (r"took (?P<x>[\d.]+)\s*s", "took 50s\ntook 2min", {"at_most": 60}, False),
        (r"mem (?P<x>[\d.]+)MiB", "mem 900MiB\nmem 1.5GiB", {"at_most": 1535}, False),
        (r"tps (?P<x>[\d.]+)k", "tps 1.5k\ntps 900", {"at_least": 1}, False),
        (r"tps (?P<x>[\d.]+)k", "tps 1.5k\ntps 1.1M", {"at_least": 1}, True),
        (r"(?P<x>[\d.]+)k", "1.5k\n0 errors", {"at_least": 1}, True),
        (r"(?P<x>[\d.]+) tokens", "900 tokens\n1.5k tokens", {"at_most": 1000}, False),
        (r"took (?P<x>[\d.]+)", "took 900ms\ntook 1.2s", {"at_most": 1000}, False),
        (r"took (?P<x>[\d.]+)", "took 50s\ntook 2m30s", {"at_most": 60}, False),
        (r"took (?P<x>[\d.]+) m?s", "took 900 ms\ntook 1.2 s", {"at_most": 1000}, False),
        (r"(?P<x>[\d.]+)(?:it/s|s/it)", "5.00it/s\n9.00s/it", {"at_least": 4}, False),
        (r"tps (?P<x>[\d.]+)k?", "tps 900 tok/s\ntps 1.5k tok/s", {"at_most": 1000}, False),
        (r"took (?P<x>[\d.]+)", "took 2 seconds\ntook 1 second", {"at_most": 1}, True),
        (r"loss (?P<x>[\d.]+)", "loss 2 k=3\nloss 2 tok/s 9\nloss 1 s/it 2", {"at_most": 1}, True),
    ],
)
def test_a_log_that_changes_its_unit(read, regex, text, limit, passed):
    assert passes(read(LogPattern(regex, path="*"), text), Threshold("x", **limit)) == passed
