"""Triage of 1 GB of logs from 64 hosts, beside a plain regular expression and a bare pass over the same bytes."""

import re
import time

import psutil
import pytest

from seatrial.engine.prelude import Reports
from seatrial.triage import stacks
from seatrial.triage.diagnosis import examine
from seatrial.triage.root_cause import PassedLog

HOSTS, MEGABYTES = 64, 16
PHRASES = re.compile(rb"(?i)error|out of memory|timed out")
STEP = b"I1225 10:46:12.677564 metric_logger.py:318] completed step: %d, seconds: 0.008, TFLOP/s: 0.010, loss: 0.020\n"


@pytest.mark.timeout(600)
def test_a_gigabyte_in_bounded_memory(capsys):
    megabyte = b"".join(STEP % n for n in range(10_000))[: 1 << 20].rpartition(b"\n")[0] + b"\n"
    process, sizes = psutil.Process(), []

    def log(host):
        yield from [megabyte] * MEGABYTES
        sizes.append(process.memory_info().rss)
        if host == HOSTS - 1:
            yield from [b"x" * (1 << 20)] * 10
            yield b"\nRESOURCE_EXHAUSTED: Out of memory\n"
        else:
            yield b"UNAVAILABLE: Socket closed\n"

    before, start = process.memory_info().rss, time.process_time()
    found = examine({f"host-{host}": log(host) for host in range(HOSTS)}, 1)
    ours, start = time.process_time() - start, time.process_time()
    passed = PassedLog(megabyte for _ in range(HOSTS * MEGABYTES))
    compared = examine({f"host-{host}": log(host) for host in range(HOSTS)}, 1, passed=passed)
    with_pass, start = time.process_time() - start, time.process_time()
    for _ in range(MEGABYTES):
        PHRASES.search(megabyte)
    peer, grew = (time.process_time() - start) * HOSTS, (max(sizes) - before) / 1e6
    start = time.process_time()
    for _ in range(HOSTS * MEGABYTES):
        megabyte.splitlines()
    floor = time.process_time() - start
    with capsys.disabled():
        print(f"\nTriage of 1 GB: {ours:.1f} s of CPU, and {grew:.0f} MB more memory")
        print(f"With a passing log of 1 GB: {with_pass:.1f} s, {with_pass / ours:.1f} times as long")
        print(f"A search for three phrases takes {peer:.1f} s, and splitting it into lines {floor:.1f} s")
    assert (found.log, found.cause) == (f"host-{HOSTS - 1}", "out_of_memory")
    assert compared.new_lines[-1] == "RESOURCE_EXHAUSTED: Out of memory"
    assert ours < peer
    assert with_pass < 3 * ours
    assert grew < 100


def test_a_log_in_which_every_line_fits_a_rule(capsys):
    """The worst case, beside the same search line by line."""
    megabyte = b"".join(b"I1225 worker.py:%d] UNAVAILABLE: Socket closed\n" % n for n in range(20_000))
    lines, seconds = megabyte.splitlines(), {}
    examine({"host-0": lines[:1]}, 1)  # compiles the rules
    for size in (1, 8):
        start = time.process_time()
        examine({"host-0": [megabyte] * size}, 1)
        seconds[size] = (time.process_time() - start) / size
    start = time.process_time()
    for line in lines:
        PHRASES.search(line)
    ratio, growth = seconds[8] / (time.process_time() - start), seconds[8] / seconds[1]
    with capsys.disabled():
        print(
            f"\nEvery line fits: {1e6 * seconds[8] / len(lines):.0f} µs a line, {ratio:.0f} times that search"
        )
        print(f"A line of a log 8 times as long costs {growth:.2f} times as much")
    assert growth < 1.5


def test_grouping_1024_stacks(capsys):
    """From the hosts' reports to the headline, when no two stacks are alike. It is beside a plain sort of them."""
    frames = "".join(f'\t"site-packages/torch/nn/module.py", line {n} in forward' for n in range(60))
    lines = [
        f'\x1eseatrial stack {n // 8} {n} {n} \t"/app/a.py", line {n} in f{frames}\n' for n in range(1024)
    ]
    start, reports = time.process_time(), Reports()
    reports.take("host-0", "".join(lines).encode(), str)
    headline = stacks.describe(stacks.group(reports.stacks.values()))
    ours, start = time.process_time() - start, time.process_time()
    sorted(line.split("\t") for line in lines)
    with capsys.disabled():
        print(
            f"\nGrouping 1,024 stacks: {ours:.2f} s, {ours / (time.process_time() - start):.0f} times that sort"
        )
    assert (len(reports.stacks), headline[:23]) == (1024, "rank 0 is in f (a.py:0)")
    assert ours < 1
