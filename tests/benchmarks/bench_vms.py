"""Our own delay for a TPU VM test, beside pollers that watch the same tests."""

import random
import statistics
import threading
import time
from pathlib import Path

import pytest

from seatrial import Test
from tests.backends.vms.on_vms import site_file
from tests.engine.running import run_tests

RUNS, HOSTS, LINES = 6, 4, 20_000
QUEUED_SECONDS = 45  # long enough for our own looks to have become as rare as they get
POLL_SECONDS = 60  # xlml's sensors
LIMIT_SECONDS = 10


@pytest.mark.timeout(600)
def test_little_time_is_ours(vms, prefect, tmp_path, capsys):
    times, chance = vms.folder("times"), random.Random(0)
    vms.tpu.first_state = "WAITING_FOR_RESOURCES"
    tests = []
    for n in range(RUNS):
        note = f"echo $EPOCHREALTIME >> {times}/{n}-$SEATRIAL_HOST_INDEX"
        scripts = {"setup": f"{note}; sleep 12; {note}", "run": f"{note}; sleep 12; seq {LINES}; {note}"}
        tests.append(Test(name=f"bench-{n}", target="tpu", accelerator=f"v4-{8 * HOSTS}", **scripts))
    ready, polled = {}, {}

    def name_of(n):
        return next((name for name in list(vms.tpu.created) if name.startswith(f"bench-{n}-")), None)

    def give_hardware(n, after):
        while not name_of(n):
            time.sleep(0.1)
        time.sleep(after)
        with vms.tpu.lock:
            vms.tpu.become(name_of(n), "ACTIVE")
            ready[n] = vms.tpu.queued[name_of(n)].active_at

    def poll(n, phase):
        time.sleep(phase)
        while n not in ready:
            time.sleep(POLL_SECONDS)
        polled[n] = time.time() - ready[n]

    threads = [
        threading.Thread(target=target, args=(n, seconds), daemon=True)
        for n in range(RUNS)
        for target, seconds in [
            (give_hardware, QUEUED_SECONDS + chance.uniform(5, 25)),
            (poll, chance.uniform(0, POLL_SECONDS)),
        ]
    ]
    for thread in threads:
        thread.start()
    night = run_tests(*tests, site=site_file(vms, tmp_path))
    for thread in threads:
        thread.join()
    assert set(night.verdicts.values()) == {"passed"}, night.results
    whole = "".join(f"{n}\n" for n in range(1, LINES + 1))
    for result in night.results.values():
        assert [log.read_text() for log in Path(result.output, "logs").iterdir()] == [whole] * HOSTS

    delays = []
    for n in range(RUNS):
        hosts = [map(float, file.read_text().split()) for file in times.glob(f"{n}-*")]
        setup, set_up, run, ran = map(max, zip(*hosts, strict=True))
        delays.append((setup - ready[n], run - set_up, vms.tpu.deleted_at[name_of(n)] - ran))
    totals, theirs = [sum(delay) for delay in delays], statistics.mean(polled.values())
    rows = ["ready to set-up", "set-up to run", "end to delete", "in all"]
    with capsys.disabled():
        print(f"\nOur delay, over {RUNS} tests at once of {HOSTS} workers and {LINES:,} lines a worker:")
        for row, values in zip(rows, [*zip(*delays, strict=True), totals], strict=True):
            print(f"  {row:16} mean {statistics.mean(values):.2f} s, worst {max(values):.2f} s")
        ratio = theirs / statistics.mean(totals)
        print(f"  one {POLL_SECONDS} s poll for ready alone: mean {theirs:.1f} s, {ratio:.1f} times as long")
    assert max(totals) < LIMIT_SECONDS
