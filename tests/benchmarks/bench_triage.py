"""Triage of 1 GB of logs from 64 hosts, beside one plain regular expression over the same bytes."""

import re
import time

import psutil
import pytest

from seatrial.judge.triage import examine

HOSTS, MEGABYTES = 64, 16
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
    for _ in range(MEGABYTES):
        re.search(rb"(?i)error|out of memory|timed out", megabyte)
    peer, grew = (time.process_time() - start) * HOSTS, (max(sizes) - before) / 1e6
    with capsys.disabled():
        print(f"\n{ours:.1f} s of CPU, {ours / peer:.2f} of a search for three phrases; {grew:.0f} MB more")
    assert (found.log, found.cause) == (f"host-{HOSTS - 1}", "out_of_memory")
    assert ours < peer
    assert grew < 100
