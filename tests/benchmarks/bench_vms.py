"""What TPU VM tests cost us in delay, memory and CPU time, each beside a peer or a floor."""

import filecmp
import os
import random
import resource
import shutil
import statistics
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest

from seatrial import Test
from tests.backends.vms.on_vms import site_file
from tests.benchmarks.memory import peak_megabytes
from tests.engine.running import run_tests
from tests.helpers import wait_for
from tests.standins.vms.sshd import new_host_key

RUNS, HOSTS, LINES = 6, 4, 20_000
QUEUED_SECONDS = 45  # long enough for our own looks to have become as rare as they get
POLL_SECONDS = 60  # xlml's sensors
LIMIT_SECONDS = 10

MB = 10**6
GIGABYTE = "seq 115000000"  # 1.04 GB
QUIET_VMS, NIGHT = 30, 300
SETTLE_SECONDS, WINDOW_SECONDS = 40, 40  # until looks are as rare as they get, and then two of them
FLOW = """
import asyncio, sys
from pathlib import Path
from seatrial import Test, suite

@suite(team="testing")
def measured():
    return {tests}

asyncio.run(measured(site=sys.argv[1]))
print(Path("/proc/self/status").read_text())
"""
# Without Prefect, which would take minutes to start as many subflows.
QUEUED = """
import asyncio, sys
from seatrial import Test
from seatrial.site.block import load_site
from tests.helpers import workload_of

async def main():
    site = await load_site(sys.argv[1])
    backend, turn = site.backend("tpu"), asyncio.Lock()

    async def follow(test):
        workload = workload_of(test, "/nowhere", target=site.targets["tpu"])
        async with turn:
            await backend.provision(workload, {{}})
        async for _ in backend.follow(workload, {{}}):
            pass

    await asyncio.gather(*map(follow, {tests}))

asyncio.run(main())
"""


@contextmanager
def flow_process(tests, site, prefect_url, folder, program=FLOW):
    """`tests` is source code."""
    folder.mkdir()
    (file := folder / "flow.py").write_text(program.format(tests=tests))
    env = os.environ | {"PREFECT_API_URL": prefect_url, "TOKEN": "a-secret-to-look-for"}
    env["PYTHONPATH"] = str(Path(__file__).parents[2])
    with (
        (folder / "log").open("wb") as log,
        psutil.Popen([sys.executable, file, site], env=env, stdout=subprocess.PIPE, stderr=log) as process,
    ):
        try:
            yield process
        finally:
            if process.poll() is None:
                process.kill()


def cpu_of(process):
    return sum(process.cpu_times()[:2])


def plain_ssh(vms, command, file):
    """The seconds, and CPU seconds, that OpenSSH's client takes to store a command's output."""
    (private, public), identity, hosts = new_host_key(), *map(file.with_suffix, (".id", ".hosts"))
    identity.touch(0o600)
    identity.write_bytes(private)
    [peer] = vms.boot("peer", 1, {"ssh-keys": f"peer:{' '.join(public)}"})
    hosts.write_text(f"[{peer.internal}]:{vms.ssh_port} {' '.join(peer.host_key)}\n")
    options = ["-F", "none", "-i", identity, "-o", f"UserKnownHostsFile={hosts}", "-o", "IdentityAgent=none"]
    began, before = time.monotonic(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    with file.open("wb") as output:
        login = ["-n", "-p", str(vms.ssh_port), f"peer@{peer.internal}"]
        subprocess.run(["ssh", *options, *login, command], stdout=output, check=True)
    return time.monotonic() - began, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


@pytest.mark.timeout(900)
def test_a_gigabyte_of_output(vms, prefect_url, tmp_path, capsys):
    gates, copy = vms.folder("gates"), tmp_path / "plain.log"
    script = f"touch {gates}/up; until [ -e {gates}/go ]; do sleep 0.1; done; {GIGABYTE}"
    tests = f"[Test(name='loud', target='tpu', accelerator='v4-8', secrets=['TOKEN'], run={script!r})]"
    site = site_file(vms, tmp_path)
    try:
        with flow_process(tests, site, prefect_url, tmp_path / "flow") as flow:
            wait_for((gates / "up").exists, "the script")
            before, cpu, began = flow.memory_info().rss, cpu_of(flow), time.time()
            (gates / "go").touch()
            wait_for(lambda: vms.tpu.deleted_at, "the delete", 600)
            ours = (time.time() - began, cpu_of(flow) - cpu)
            status = flow.stdout.read().decode()
            assert flow.wait() == 0
        rise = peak_megabytes(status) * MB - before
        theirs = plain_ssh(vms, GIGABYTE, copy)
        [log] = (tmp_path / "output").glob("*/*.logs/*")
        size, is_whole = log.stat().st_size, filecmp.cmp(log, copy, shallow=False)
    finally:
        copy.unlink(missing_ok=True)
        for folder in (tmp_path / "output", *(worker.home for worker in vms.workers)):
            shutil.rmtree(folder, ignore_errors=True)
    with capsys.disabled():
        print(f"\nA script prints {size / MB:,.0f} MB, which are searched for a secret and stored:")
        print(f"  the flow's peak memory is {rise / MB:.0f} MB above the {before / MB:.0f} MB from before")
        for what, mine, plain in zip(("time", "CPU time"), ours, theirs, strict=True):
            print(
                f"  {what} {mine:.1f} s, {mine / plain:.1f} times the {plain:.1f} s of plain ssh into a file"
            )
    assert size > 1000 * MB and is_whole
    assert rise < 50 * MB


@pytest.mark.timeout(900)
@pytest.mark.long
def test_quiet_vms(vms, prefect_url, tmp_path, capsys):
    """Three processes at once. A night's VMs do not fit on one machine, but a night's requests do."""
    up, site = vms.folder("up"), site_file(vms, tmp_path)
    script = f"echo up; touch {up}/$SEATRIAL_RUN_NAME; sleep 3000"
    counts = {"floor": 1, "running": QUIET_VMS, "queued": NIGHT}
    answer = vms.tpu.answer

    def queue_some(request):
        is_queued = request.query.get("queuedResourceId", "").startswith("queued")
        vms.tpu.first_state = "WAITING_FOR_RESOURCES" if is_queued else "ACTIVE"
        return answer(request)

    vms.tpu.answer = queue_some
    with ExitStack() as stack:
        flows = {}
        for name, count in counts.items():
            test = f"Test(name=f'{name}-{{n}}', target='tpu', accelerator='v4-8', run={script!r})"
            tests = f"[{test} for n in range({count})]"
            program = QUEUED if name == "queued" else FLOW
            flows[name] = stack.enter_context(
                flow_process(tests, site, prefect_url, tmp_path / name, program)
            )
        wait_for(lambda: len(vms.tpu.created) == sum(counts.values()), "the requests", 600)
        wait_for(lambda: len(list(up.iterdir())) == 1 + QUIET_VMS, "the scripts")
        time.sleep(SETTLE_SECONDS)
        before, asked = {name: cpu_of(flow) for name, flow in flows.items()}, len(vms.tpu.requests)
        time.sleep(WINDOW_SECONDS)
        cores = {name: (cpu_of(flow) - before[name]) / WINDOW_SECONDS for name, flow in flows.items()}
        memory = {name: flow.memory_info().rss / MB for name, flow in flows.items()}
        requests = vms.tpu.requests[asked:]
    assert not vms.tpu.deleted_at
    for figures in (cores, memory):
        each = (figures["running"] - figures["floor"]) / (QUIET_VMS - 1)
        figures["projected"] = figures["floor"] + each * (NIGHT - 1)
    rows = {
        "floor": "1 VM, the floor",
        "running": f"{QUIET_VMS} VMs",
        "projected": f"{NIGHT} VMs, by the line through those two",
        "queued": f"{NIGHT} queued requests, the backend alone",
    }
    with capsys.disabled():
        print(f"\nOne flow process over {WINDOW_SECONDS} quiet seconds, with one worker a test:")
        for name, row in rows.items():
            print(f"  {row:40} {cores[name]:.3f} of a core, {memory[name]:.0f} MB")
        print(f"  calls to Google: {len(requests) / WINDOW_SECONDS:.1f} a second, all for queued requests")
    assert all("/queued-" in request.path for request in requests)
    assert max(cores.values()) < 0.1 and max(memory.values()) < 500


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
        assert [log.read_text() for log in Path(result.log).parent.iterdir()] == [whole] * HOSTS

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
