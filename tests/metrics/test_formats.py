"""CSV, JSON and JUnit files, and the steps of rows."""

import gzip
import json
import re

import pytest

from seatrial import Csv, Json, JsonLines, JUnit, LogPattern, Threshold
from seatrial.cli.metrics import metrics
from seatrial.spec.series import measure, shown
from tests.metrics.reading import judge, read_source

TABLE = "step,loss,tps\n10,2.5,1234.5\n20,1.5,\n30,nan,99\n"


@pytest.fixture
def read(tmp_path):
    def read(kind, *texts, encoding="utf-8", **fields):
        for number, text in enumerate(texts):
            (tmp_path / f"m{number}").write_bytes(text.encode(encoding))
        return read_source(kind("m*", **fields), output=f"{tmp_path}/", logs={}, since=None)

    return read


def found(reading):
    assert reading.problem is None
    return {
        s.label: " ".join(f"{step}:{shown(value)}" for step, value in zip(s.steps, s.values, strict=True))
        for s in reading.series
    }


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (TABLE, "utf-8"),
        (TABLE.replace("\n", "\r\n\r\n"), "utf-8-sig"),
        (TABLE.replace(",", "\t"), "utf-8"),
        (TABLE.replace(",", ";"), "utf-8"),
        ("sep=;\n" + TABLE.replace(",", ";").replace(".", ",").replace("1234", "1.234"), "utf-8"),
        (TABLE.replace(",", ",   ").replace("step", " Step").strip(), "utf-8"),
        (TABLE.replace("1234.5", '"1,234.5"').replace("\n", ",\n") + ",,,\n", "utf-8"),
        ("# a comment\n" + TABLE.replace("20,", "step,loss,tps\n20,"), "utf-8"),
        (",step,loss,tps\n0,10,2.5,1234.5\n1,20,1.5,\n2,30,nan,99\n", "utf-8"),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(read, text, encoding):
    assert found(read(Csv, text, encoding=encoding)) == {
        "loss": "10:2.5 20:1.5 30:NaN",
        "tps": "10:1234.5 30:99",
    }


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        (Csv, "step,loss,lr\n1,3,9\n2,2,9\n3,,9", {"loss": "1:3 2:2 3:null", "lr": "1:9 2:9 3:9"}),
        (Csv, "step,loss,test\n1,3,\n2,2,\n2,,5", {"loss": "1:3 2:2", "test": "2:5"}),
        (Csv, "gpu,at,tps\na,12:00,1\nb,12:05,9", {"tps{gpu=a}": "0:1", "tps{gpu=b}": "0:9"}),
        (Csv, "gpu,tps\na,\nb,9", {"tps{gpu=a}": "0:null", "tps{gpu=b}": "0:9"}),
        (Csv, "step,sha,x\n1,1234567,1\n2,abc,2\n3,def,3", {"x": "1:1 2:2 3:3"}),
        (Csv, "step,split,note,x\n1,a,p,1\n1,b,q,9\n2,a,r,2", {"x{split=a}": "1:1 2:2", "x{split=b}": "1:9"}),
        (Csv, "a;b\n1,234;1\n0,5;N/A", {"a": "0:1.234 1:0.5", "b": "0:1 1:null"}),
        (Csv, "step,x\n-,-\n1,2", {"x": "1:2"}),
        (Json, '[{"model": "a", "tps": "OOM"}, {"model": "b", "tps": 9}]', {}),
        (Json, '[{"model": "b", "tps": 9}, {"model": "a", "tps": "OOM"}]', {}),
        (Json, '{"a": {"b": 1, "c": null}, "ok": true}', {"a/b": "0:1", "ok": "0:1"}),
        (Json, '[{"step": 5, "x": 1}, {"step": 6, "x": 2}]', {"x": "5:1 6:2"}),
        (Json, '{"step": 5, "x": 1}\n{"step": 6, "x": 2}', {"x": "5:1 6:2"}),
        (Json, '{"step": [5, 6], "x": [1, NaN], "y": [7]}', {"x": "5:1 6:NaN", "y": "0:7"}),
        (Json, '{"train": [{"x": 1}], "eval": [{"x": 9}]}', {"x{list=train}": "0:1", "x{list=eval}": "0:9"}),
        (Json, '{"b": [{"name": "n", "group": "g", "stats": {"min": 1}}]}', {"stats/min{name=n}": "0:1"}),
        (
            Json,
            '[{"model": "a", "runs": [{"t": 1}, {"t": 2}]}, {"model": "b", "runs": [{"t": 9}]}]',
            {"t{model=a}": "0:1 1:2", "t{model=b}": "0:9"},
        ),
        (JsonLines, '{"step": 4, "eval": {"loss": 2}, "unset": null}', {"eval/loss": "4:2"}),
        (JsonLines, '{"iter": 4, "metrics": {"a": {"b": 2}}}', {"iter": "4:4", "a/b": "4:2"}),
        (
            JsonLines,
            '{"epoch": 1, "global_step": 50, "x": 3}',
            {"epoch": "50:1", "global_step": "50:50", "x": "50:3"},
        ),
        (JsonLines, '{"epoch": 1, "x": 3}\n{"epoch": 1.5, "x": 2}', {"epoch": "0:1 1:1.5", "x": "0:3 1:2"}),
        (
            JsonLines,
            '{"iter": 9, "epoch": 1, "x": 3}\n{"epoch": 2, "y": 2}',
            {"iter": "9:9", "epoch": "1:1 2:2", "x": "9:3", "y": "2:2"},
        ),
    ],
)
def test_rows_become_series(read, kind, text, expected):
    assert found(read(kind, text)) == expected


@pytest.mark.parametrize(("kind", "text"), [(Csv, TABLE), (JsonLines, '{"a": 1}'), (Json, '{"a": 1}')])
def test_text_that_is_not_utf_8_is_refused(read, kind, text):
    assert "save it as UTF-8" in read(kind, text, encoding="utf-16").problem


def test_step_names_the_key(read):
    text = '{"at": {"samples": 64}, "step": 1, "x": 3}'
    assert found(read(Json, text, step="at/samples")) == {"step": "64:1", "x": "64:3"}
    assert "did you mean 'at/samples'?" in read(JsonLines, text, step="samples").problem


@pytest.mark.parametrize(
    ("kind", "text", "cause"),
    [
        (Csv, "a,b\n1,2\n3", "line 3: it has 1 cells and the header has 2"),
        (Csv, "Results,,\na,b,c\n1,2,3", "line 2: a column with values has no name"),
        (Csv, "1,2\n3,4", "add a header"),
        (Csv, "a,a\n3,4", "comes twice"),
        (Csv, "a;b\n1,234;1", "two ways"),
        (Csv, 'mesh,loss\n"2,4",1.234', "two ways"),
        (Csv, "mesh\tloss\n2,4\t1.234", "two ways"),
        (Csv, 'a,b\n0.5,1\n"0,5",1', "decimal mark"),
        (Csv, "a,b\n1,1\ntensor(9),1", "line 3: 'a' is 'tensor(9)', and a number in other rows"),
        (Csv, "a,b\n#DIV/0!,1\n2,1\n3,1", "line 2: 'a' is '#DIV/0!'"),
        (Csv, 'a,b\n1,"2', "unexpected end"),
        (Json, '{\n"a": 1,\n', "line 3: it is not JSON"),
        (Json, '{"a": {"b": 1}, "a/b": 2}', "comes twice"),
        pytest.param(Json, "[" * 100_000, "nested too deeply", id="deep"),
        (JsonLines, '{\n"a": 1\n}', "read the file with Json"),
        (JUnit, "<testsuite><testcase", "not a whole JUnit report"),
        (JUnit, "<coverage/>", "not a whole JUnit report"),
    ],
)
def test_what_cannot_be_read_is_reported(read, kind, text, cause):
    assert cause in read(kind, text).problem


@pytest.mark.parametrize(("value", "why"), [("null", "null in every row"), ("[1, 2]", "a list inside a row")])
def test_a_check_says_why_a_field_is_no_metric(read, value, why):
    [result] = judge([Threshold("x", at_most=9)], [read(JsonLines, f'{{"x": {value}}}')])
    assert not result.passed
    assert result.message.endswith(f"it is {why}")


def report(*cases, name="pytest"):
    inside = "".join(
        f'<testcase classname="m" name="t{n}" time="2">{c}</testcase>' for n, c in enumerate(cases)
    )
    return f'<testsuites><testsuite name="{name}" failures="0">{inside}</testsuite></testsuites>'


def tries(*cases):
    return re.sub(r'name="t\d"', 'name="t"', report(*cases))


XFAIL = '<skipped type="pytest.xfail"/>'
SKIP = '<skipped message="no TPU"/>'
# As absltest and GoogleTest mark a case that they skipped.
NOT_RUN = report("").replace("<testcase ", '<testcase status="notrun" result="suppressed" ')
LOOSE_CASE = '<testcase name="loose"><failure/></testcase></testsuites>'


@pytest.mark.parametrize(
    ("reports", "failure"),
    [
        ([report("", SKIP)], None),
        ([report("", XFAIL)], None),
        ([report(XFAIL)], "no case passed: 1 failed as expected, and 0 were skipped"),
        (
            [report(XFAIL.replace("/>", ' message="[NOTRUN] a"/>'), SKIP)],
            "no case ran: all 2 were skipped ([NOTRUN] a)",
        ),
        ([tries("", SKIP)], "no case ran: all 1 were skipped (no TPU)"),
        ([tries("", "", "")], None),
        ([tries("", "", "<failure/>")], "1 of 1 cases failed: t"),
        ([tries("<failure/>", "")], "1 of 1 cases failed: t"),
        (
            [report("").replace("</testsuite>", '<testcase time="0.000"/></testsuite>')],
            "1 of 2 cases failed: unnamed (the run ended in the middle of it)",
        ),
        (
            [report("").replace('failures="0"', 'failures="2"')],
            '1 of 2 cases failed: pytest (it says failures="2")',
        ),
        ([report("<failure/>").replace('failures="0"', 'failures="1"')], "1 of 1 cases failed: t0"),
        ([report("", name="a"), report(SKIP, name="b")], None),
        ([report("", '<failure message="1 != 2"/>', "<error/>")], "2 of 3 cases failed: t1 (1 != 2), t2"),
        ([report(SKIP, SKIP)], "no case ran: all 2 were skipped (no TPU)"),
        ([report(""), report(SKIP)], "no case ran: all 1 were skipped (no TPU)"),
        ([report()], "no case ran: the JUnit report holds none"),
        ([NOT_RUN], "no case ran: all 1 were skipped"),
        ([report("").replace("</testsuites>", LOOSE_CASE)], "1 of 2 cases failed: loose"),
        (
            [report("", name="a").replace("</testsuite>", '<error message="tear-down"/></testsuite>')],
            "1 of 2 cases failed: a (tear-down)",
        ),
    ],
)
def test_a_junit_report_fails_with_no_check(read, reports, failure):
    results = judge([], [read(JUnit, *reports)])
    assert [(result.passed, result.message) for result in results] == [(False, failure)] * bool(failure)


def test_junit_records_its_totals_and_checks_see_each_case(read):
    reading = read(JUnit, report("", "<error/>", SKIP))
    totals = {m.metric.removeprefix("testsuite/"): m.value for m in measure([reading])}
    assert totals == {"tests": 3, "failures": 0, "errors": 1, "skipped": 1, "time": 4}
    assert found(reading)["time{case=m.t1}"] == "0:2"


@pytest.mark.parametrize(("written", "seconds"), [("1,234.5", "0:1234.5"), ("0,125", "0:0.125")])
def test_a_cases_time_is_read_in_any_locale(read, written, seconds):
    assert found(read(JUnit, report("").replace('"2"', f'"{written}"')))["testcase/time"] == seconds


def test_a_pattern_reads_a_gzipped_file(tmp_path):
    (tmp_path / "train.log.gz").write_bytes(gzip.compress(b"loss 3\nloss 2"))
    source = LogPattern(r"loss (?P<loss>\S+)", path="train.log")
    assert found(read_source(source, output=f"{tmp_path}/", logs={}, since=None)) == {"loss": "0:3 1:2"}


MLLOG = r'"{}"(?:, "value")?: (?P<value>[\d.]+).*"samples_count": (?P<step>\d+)'
PATTERNS = {
    "torchtitan.log": r"step: (?P<step>\d+) .*\b{}: (?P<value>\S+)",
    "megatron-deepspeed.log": r"iteration (?P<step>\d+)/\d+ .*{}: (?P<value>[\d.]+)",
    "mlperf.log": MLLOG,
    "nanogpt.log": r"step:(?P<step>\d+)/.* {}:(?P<value>[\d.]+)",
    "nemo-dllogger.json": r'"step": (?P<step>\d+), .*"{}": (?P<value>[\d.]+)',
}


def test_files_that_real_programs_wrote(shared, capsys):
    folder = shared / "data/metric-files"
    for file, expected in json.loads((folder / "expected.json").read_text()).items():
        for name, wanted in expected["metrics"].items():
            pattern = PATTERNS[file].format(re.escape(name)) if file in PATTERNS else None
            metrics(str(folder / file), pattern=pattern, json=True)
            series = {label.partition("{")[0]: p for label, p in json.loads(capsys.readouterr().out).items()}
            points = series["value" if pattern else name.replace(".", "/")]
            assert {"count": len(points), "first": points[0], "last": points[-1]} == wanted, (file, name)
