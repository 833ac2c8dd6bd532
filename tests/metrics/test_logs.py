import re
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seatrial import Evidence, LogContains, LogPattern, Threshold
from seatrial.metrics.logs import OVERLAP, PIECE, LogParser
from seatrial.spec import search
from tests.metrics.reading import judge, read_source

NAIVE = r"loss: (?P<loss>[\d.]+)"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")

    def read(regex, *texts):
        logs = {"silent": f"{folder}/absent.log"}
        for host, text in enumerate(texts):
            logs[f"host-{host}"] = f"{folder}/{host}.log"
            (folder / f"{host}.log").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_source(LogPattern(regex), output=f"{folder}/", logs=logs, since=None)

    return read


def found(reading):
    assert reading.problem is None
    return {series.label: " ".join(map(repr, series.values.tolist())) for series in reading.series}


@given(
    value=st.floats(),
    style=st.sampled_from(["{!r}", "{:.3f}", "{:.2E}"]),
    group=st.sampled_from([r"[\d.]+", r"\d+\.\d+", r"\S+", r"[-+\d.e]+", r"[0-9.]*"]),
    rest=st.sampled_from(["", ", lr"]),
)
def test_a_number_is_read_whole_whatever_the_group_takes(read, value, style, group, rest):
    text = style.format(value if not abs(value) > 1e30 or style != "{:.3f}" else float("inf"))
    assert found(read(f"loss: (?P<loss>{group}){rest}", f"loss: {text}, lr 3\n")) == {
        "loss": repr(float(text))
    }


@pytest.mark.parametrize(
    ("regex", "text", "expected"),
    [
        (NAIVE, "loss: 1.0\nloss: nan\nloss: -inf\nloss: 1.5e+10", "1.0 nan -inf 15000000000.0"),
        (NAIVE, "loss: 2.5.\nloss: information\nloss: \u22123", "2.5 -3.0"),
        (NAIVE, "loss: 3\rloss: 2\r\nloss: \x1b[1;32m1\x1b[0m", "3.0 2.0 1.0"),
        (NAIVE, b"\xff caf\xe9 loss: 3", "3.0"),
        (NAIVE, "loss: 12,345.5\nloss: 1,000,000\nloss: 1_000", "12345.5 1000000.0 1000.0"),
        (NAIVE, "loss:\u00a01\u00a0234.5", "1234.5"),
        (NAIVE, "loss: 0.5,0.7", "0.5"),
        (r"^(?P<loss>\S+)$", "\ufeff3 \r\n2\r\n", "3.0 2.0"),
        (r"loss.*?(?P<loss>[\d.]+)", "loss: NaN, lr: 0.1", "nan"),
        (r"loss.*(?P<loss>\d+)", "loss: 31.25", "31.25"),
        (r"loss-(?P<loss>\d+)", "loss-3", "3.0"),
        (r"[(](?P<loss>(\d+)(?:\.\d+)?)\)", "(1) (inf)", "1.0 inf"),
        (r"(?P<step>\d+),(?P<loss>[\d.]+)", "10,500\n11,0.5", "500.0 0.5"),
        (r"loss=(?P<loss>\S+)", "loss=76.5%, loss=3;", "76.5 3.0"),
    ],
)
def test_lines_as_programs_print_them(read, regex, text, expected):
    assert found(read(regex, text)) == {"loss": expected}


@pytest.mark.parametrize(
    ("regex", "text", "cause"),
    [
        (NAIVE, "loss: 0,5", "two ways"),
        (NAIVE + " lr", "loss: 2,5 lr", "two ways"),
        (NAIVE, "loss: 1.5k", "k is not read"),
        (NAIVE, "loss: 1.234,5", "two ways"),
        (r"loss: (?P<loss>\S+)", "loss: None", "not a number"),
        (r"loss: (?P<loss>\S+)", "loss: 1.5k", "not a number"),
        (r"(?P<step>\S+) (?P<loss>\d)", "0.5 1", "not a whole number"),
    ],
)
def test_what_cannot_be_read_truly_is_reported(read, regex, text, cause):
    problem = read(regex, f"start\n{text}").problem
    assert "0.log, line 2: " in problem
    assert cause in problem


def test_one_host_cannot_hide_another(read):
    assert found(read(NAIVE, "loss: 9", "loss: 1")) == {"loss{log=host-0}": "9.0", "loss{log=host-1}": "1.0"}
    assert found(read(NAIVE, "quiet", "loss: 1")) == {"loss": "1.0"}


def test_a_longer_name_cannot_hide_the_one_that_was_meant(read):
    assert found(read(NAIVE, "loss: 9, z_loss: 0")) == {"loss": "9.0", "loss{prefix=z_}": "0.0"}
    assert found(read(NAIVE, "train/loss: 9")) == {"loss": "9.0"}


def test_steps_and_optional_groups(read):
    loss, accuracy = read(r"(?P<step>\d+): (?P<loss>\S+)( acc (?P<acc>\S+))?", "10: 3\n20: 2 acc 0.5").series
    assert (loss.steps.tolist(), accuracy.steps.tolist()) == ([10, 20], [20])


@pytest.mark.parametrize("edge", [PIECE - OVERLAP, PIECE, 2 * PIECE])
def test_a_match_across_pieces_of_a_long_line_counts_once(read, edge):
    for offset in range(edge - 16, edge + 2):
        for after in ("", " " * PIECE):
            assert found(read(NAIVE, " " * offset + "loss: 12.5e3" + after)) == {"loss": "12500.0"}


def test_real_maxtext_diverging(read, shared):
    log = (shared / "data/maxtext/diverged.log").read_bytes()
    assert found(read(r"step: (?P<step>\d+),.* " + NAIVE, log)) == {"loss": "6.054 6.054 nan"}


def points(reading):
    assert reading.problem is None
    return [
        (step, repr(v)) for s in reading.series for step, v in zip(s.steps, s.values.tolist(), strict=True)
    ]


@given(
    step=st.sampled_from([2, 999, 1000, 1_234_567]),
    value=st.sampled_from([2.5, -2.5, 12345.5, float("nan"), float("inf")]),
    step_style=st.sampled_from(["d", "4d", "<6d", "08d", ",d", "12,d", "_d"]),
    style=st.sampled_from([".2f", "9.2f", "<9.2f", ",.2f", " .2f", "12.6e"]),
    layout=st.sampled_from(
        ["step: @ loss: @", "step=@ loss=@", "step @, loss @, lr", "[@] loss:@|", "@ took @ms"]
    ),
    blank=st.sampled_from([" ", "\t", "   "]),
    step_group=st.sampled_from([r"(?P<step>\d+)", r"(?P<step>\S+)", r"\d+", "[0-9]+"]),
    group=st.sampled_from([r"\S+", r"[\d.]+", r"\d+\.\d+"]),
)
@settings(max_examples=600)
def test_padding_and_grouping_never_decide_whether_a_line_is_read(
    step, value, step_style, style, layout, blank, step_group, group
):
    first, second, third = (re.sub(r"[\[\]|]", r"\\\g<0>", part) for part in layout.split("@"))
    reader = LogParser(f"{first}{step_group}{second}(?P<loss>{group}){third}")
    line = (
        layout.replace(" ", blank).replace("@", "{}").format(format(step, step_style), format(value, style))
    )
    reader.feed("log", line.encode(), final=True)
    [found] = reader.finish().values()
    assert (list(found.steps), repr(list(found.values))) == (
        [step if "step" in step_group else 0],
        f"[{value}]",
    )


@pytest.mark.parametrize(
    ("regex", "text", "expected"),
    [
        (r"step: (?P<step>\d+) loss: (?P<loss>\S+)", "step:1000 loss:12.00", [(1000, "12.0")]),
        (r"step: (?P<step>\d+) loss: (?P<loss>\S+)", "step: 1 000 loss: 3", [(1000, "3.0")]),
        (r"step: (?P<step>\d+),.* loss: (?P<loss>\S+)", "step: 1,000, a: 1, loss: 3", [(1000, "3.0")]),
        (r"^(?P<step>\d+),.*,(?P<loss>\S+)$", "10,500,3", [(10, "3.0")]),
        (r"norm: [\d.]+ loss: (?P<loss>\S+)", "norm:   nan loss: 9", [(0, "9.0")]),
        (r"(?<=loss: )(?P<loss>\S+)", "loss:   nan", [(0, "nan")]),
        (r"loss:\s(?P<loss>\d+\.\d+)$", "loss:  10.0", [(0, "10.0")]),
        ("(?x) loss: \\  (?P<loss>\\S+)  # a (comment", "loss:   4", [(0, "4.0")]),
        (r"loss.*?(?P<loss>\d+\.\d+)", "loss at step 1,000: 2.5", [(0, "2.5")]),
        (r"loss (?P<loss>\S+)", "loss2 9\nloss_scale 9\nloss 1", [(0, "1.0")]),
        (r"took (?P<t>[\d.]+)s", "took 3 steps\ntook 4s", [(0, "4.0")]),
        (r"rank (?P<step>0) (?P<loss>\S+)", "rank 1 9\nrank 0 1", [(0, "1.0")]),
        (r"(?P<step>\d+).*loss: (?P<loss>\S+)", "1 loss: 9 z_loss: 0\n2 z_loss: 3", [(1, "9.0"), (2, "3.0")]),
        pytest.param(
            r"a .* loss: (?P<loss>\S+)", f"a{' ' * 16_000}b\na\t\tloss: 1", [(0, "1.0")], id="blank"
        ),
        (r"tps: (?P<tps>[\d.]+)k", "tps: 1.5k", [(0, "1.5")]),
        (r"mem: (?P<mem>[\d.]+)", "mem: 1.5MiB", [(0, "1.5")]),
        (r"tps: (?P<tps>\d+)", "tps: 9,883", [(0, "9883.0")]),
        (r"avg:(?P<t>[\d.]+)", "avg:nanms\navg:nanny", [(0, "nan")]),
        (r"avg:(?P<t>[\d.]+)tok", "avg:inftok", [(0, "inf")]),
    ],
)
def test_a_widened_pattern_reads_the_lines_that_were_meant(read, regex, text, expected):
    assert points(read(regex, text)) == expected


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("step: 2 loss:   nan", (2, "nan")),
        ("step: 2 loss:  2.50", (2, "2.5")),
        ("step:    2 loss: nan", (2, "nan")),
        ("step: 2\tloss: nan", (2, "nan")),
        ("step: 1,000 loss: nan", (1000, "nan")),
    ],
)
def test_a_last_line_that_is_spaced_differently_is_not_skipped(read, line, expected):
    reading = read(r"step: (?P<step>\d+) loss: (?P<loss>\S+)", f"step: 1 loss: 2.0\n{line}\n")
    assert points(reading) == [(1, "2.0"), expected]


def test_a_log_is_read_through_the_function_that_is_given():
    log = SimpleNamespace(chunks=lambda size: [b"loss: 2.1", b"234"])
    reading = read_source(
        LogPattern(NAIVE), output="/", logs={"a": "x"}, since=None, open_log=lambda url: log
    )
    assert found(reading) == {"loss": "2.1234"}


def test_an_error_far_into_a_log_names_its_line(read):
    assert "line 20001:" in read(NAIVE, "loss: 1.5\n" * 20_000 + "loss: 0,5\n").problem


DECIMAL = r"loss:? (?P<loss>\d+\.\d+)"
LABELLED = r"loss: (?P<loss>\d+\.\d+)"


@pytest.mark.parametrize(
    ("regex", "lines", "passed"),
    [
        (DECIMAL, ["loss 9.5", "loss 1 of 3 shards written"], False),
        (DECIMAL, ["loss 9.5", "loss -1"], False),
        (DECIMAL, ["loss 1 of 3 shards written"], False),
        (DECIMAL, ["loss 1.5", "loss 9"], False),
        (DECIMAL, ["loss 1.5", "loss None"], False),
        (DECIMAL, ["loss 1.5", "loss 1"], True),
        (DECIMAL, ["loss 1.5", "loss curve saved"], True),
        (LABELLED, ["loss: 1.5", "loss: tensor(9.)"], False),
        (LABELLED, ["loss: 1.5", "loss: "], False),
        (LABELLED, ["loss: 1.5", "z_loss: 0.1 loss: 9"], False),
        (LABELLED, ["loss: cross_entropy", "loss: 1.5"], True),
        (r"loss: (?P<loss>0\.\d+)", ["loss: 0.5", "loss: 9.5"], False),
        (r"loss.*?(?P<loss>\d+\.\d+)", ["loss is 1.5", "loss is 9"], False),
        (r"loss.*?(?P<loss>\d+\.\d+)", ["loss at step 9 is 1.5"], True),
        (r"(?P<loss>\d+\.\d+) nats", ["1.5 nats", "9 nats"], False),
        (r"at \d+.*loss: (?P<loss>\d+\.\d+)", ["at 1 loss: 1.5", "at 2 loss: 9.5 best loss: 1"], False),
        (r"(['\"])loss\1: (?P<loss>\d+\.\d+) (a)\3", ["'loss': 1.5 aa", "'loss\": 9.5 aa"], True),
    ],
)
def test_a_pass_holds_with_and_without_the_lines_that_nearly_fit(read, regex, lines, passed):
    [result] = judge([Threshold("loss", at_most=2)], [read(regex, "\n".join(lines))])
    assert result.passed is passed, result.message


def test_a_line_that_decides_is_shown_with_how_to_settle_it(read):
    reading = read(r"accuracy (?P<acc>\d+\.\d+)", "accuracy 0.12\naccuracy 3 of 3 shards written\n")
    [result] = judge([Threshold("acc", at_least=0.9)], [reading])
    assert result.message.startswith(
        "acc is 0.12 at step 0; it must be at least 0.9; 1 line of the log nearly"
    )
    assert result.message.endswith("add more text): accuracy 3 of 3 shards written")


def test_a_line_of_numbers_is_read_as_the_pattern_is_written(read, monkeypatch):
    monkeypatch.setattr(search, "SECONDS", 0.5)
    ids = " ".join(map(str, range(100, 400)))
    reading = read(r"(?P<step>\d+) (?P<tokens>\d+) (?P<time>[\d.]+) ms", f"{ids}\n" * 20 + f"{ids} 2.5 ms")
    assert points(reading) == [(398, "399.0"), (398, "2.5")]


def test_a_pattern_that_backtracks_fails_its_own_test(read, monkeypatch):
    monkeypatch.setattr(search, "SECONDS", 0.05)
    sentence = "the quick brown fox jumps over the lazy dog and says, loss=3"
    assert read(r"(?:\w+ ?)+loss=(?P<loss>\S+)", sentence).series == []
    line = "a" * 80 + "b"
    assert "line 1: the pattern takes too long" in read(r"(a|aa)+$(?P<loss>\S*)", line).problem
    result = LogContains("(a|aa)+$", absent=True).judge(Evidence(read_log=lambda _: iter([line])))
    assert (result.passed, "takes too long" in result.message) == (False, True)
