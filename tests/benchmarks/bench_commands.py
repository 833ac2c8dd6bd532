"""The CPU time of the commands that only read, beside that of importing Prefect."""

import asyncio
import resource
import subprocess
import sys
from types import SimpleNamespace

from seatrial import Site, Test
from seatrial.records import live
from tests.engine.running import run_tests
from tests.helpers import wait_for, workload_of

TRIES = 5


def seconds(*arguments):
    """The least of several tries, and what the last one printed."""
    times = []
    for _ in range(TRIES):
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        out = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True).stdout
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        times.append(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)
    return min(times), out


def test_start_up(prefect, capsys):
    run_tests(Test(name="one", run="echo done"))
    peer, _ = seconds("-c", "import prefect.flows")
    ratios = {
        it: seconds("-m", "seatrial", *it.split())[0] / peer for it in ("status", "logs one", "history")
    }
    with capsys.disabled():
        print(
            f"\nimport prefect.flows: {peer:.2f} s;",
            *(f"{it}: {ratio:.2f} of that;" for it, ratio in ratios.items()),
        )
    assert max(ratios.values()) < 0.65


async def test_status_of_300_running_tests(capsys):
    site, tests, times = Site(name="embedded"), {}, {}
    backend = site.backend("local")
    record = SimpleNamespace(
        root=site.output_root, run_id="run", resumed=False, header=SimpleNamespace(round=1)
    )
    published = live.LiveTests(site, "sample", False, "flow", record, tests)
    published.start(print)
    try:
        for count in (3, 300):
            for id in map(str, range(len(tests), count)):
                tests[id] = Test(name=id, run="exec sleep 600")
                workload = workload_of(tests[id], site.output_root, site=site.name)
                await backend.provision(workload, {})
                published.set(id, "running", workload=workload)
            wait_for(lambda: [len(it.tests) for it in live.runs(site).list().values()] == [len(tests)], "it")
            times[count], out = seconds("-m", "seatrial", "status")
            assert out.count(" running ") == count
    finally:
        published.stop()
        await asyncio.gather(*(backend.delete(each.name) for each in await backend.owned()))
    with capsys.disabled():
        print(f"\nstatus: {times[3]:.2f} s with 3 tests, and {times[300] / times[3]:.2f} times that with 300")
    assert times[300] < 2 * times[3]
