"""A pattern over a million matching lines, beside a bare loop over the same file."""

import re
import time
from pathlib import Path

import pytest

from seatrial import LogPattern
from tests.metrics.reading import read_source

LINES = 1_000_000
CASES = {
    "short lines": ("step: {0} loss: {1:.4f}\n", r"step: (?P<step>\d+) loss: (?P<loss>\S+)"),
    "MaxText's lines": (
        "completed step: {0}, seconds: 1.204, TFLOP/s/device: 148.2, total_weights: 65536, loss: {1:.3f}\n",
        r"step: (?P<step>\d+),.* loss: (?P<loss>[\d.]+)",
    ),
}


def bare_loop(path, regex):
    search, steps, losses = re.compile(regex).search, [], []
    with Path(path).open() as file:
        for line in file:
            if match := search(line):
                steps.append(int(match["step"]))
                losses.append(float(match["loss"]))
    return losses


@pytest.mark.parametrize("name", CASES)
def test_a_million_lines(tmp_path, capsys, name):
    line, regex = CASES[name]
    (log := tmp_path / "host-0.log").write_text("".join(line.format(n, 9 - n * 7e-6) for n in range(LINES)))
    start = time.process_time()
    expected = bare_loop(log, regex)
    middle = time.process_time()
    [loss] = read_source(LogPattern(regex), output="/", logs={"host-0": str(log)}, since=None).series
    ours, peer = time.process_time() - middle, middle - start
    with capsys.disabled():
        print(f"\nA million of {name}: {ours:.1f} s of CPU, {ours / peer:.1f} times a bare loop")
    assert loss.values.tolist() == expected
    assert ours < 5 * peer
