import json
from pathlib import Path

import pytest
from tensorboardX import SummaryWriter

from seatrial import BadInput
from seatrial.cli.metrics import metrics


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m[1].jsonl").write_text('{"a": 3, "b": NaN, "step": 5}\n{"a": 1, "b": -Infinity, "step": 6}\n')
    Path("train.log").write_text("step 7 loss 0.5\n")


def test_json_is_strict(capsys):
    assert metrics("m[1].jsonl", json=True) == 0
    assert json.loads(capsys.readouterr().out) == {"a": [[5, 3], [6, 1]], "b": [[5, "NaN"], [6, "-Infinity"]]}


def test_summary_of_a_folder(capsys):
    metrics(".", summary=True, json=True)
    summary = json.loads(capsys.readouterr().out)
    assert summary["a"] == {"count": 2, "last": 1, "mean": 2, "median": 2, "min": 1, "max": 3}
    assert (summary["b"]["last"], summary["b"]["max"]) == ("-Infinity", "NaN")


def test_events(capsys):
    with SummaryWriter("run") as writer:
        writer.add_scalar("loss", 0.5, 3)
    metrics("run", json=True)
    assert json.loads(capsys.readouterr().out) == {"loss": [[3, 0.5]]}


def test_a_log_as_a_table(capsys):
    metrics("train.log", pattern=r"step (?P<step>\d+) loss (?P<loss>\S+)")
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert rows == [["metric", "step", "value"], ["loss", "7", "0.5"]]


@pytest.mark.parametrize(
    ("path", "pattern", "cause"),
    [
        ("absent", None, "no file at absent"),
        ("train.log", None, "line 1.*add --pattern"),
        ("train.log", "(", "not a regular expression"),
        ("train.log", "loss", "no named group"),
        ("train.log", r"acc (?P<acc>\S+)", "no line matches"),
    ],
)
def test_bad_input(path, pattern, cause):
    with pytest.raises(BadInput, match=cause):
        metrics(path, pattern=pattern)
