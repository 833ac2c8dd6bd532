"""What following costs on GKE. The flow has a process of its own, so the stand-ins are not counted."""

import fcntl
import json
import os
import random
import re
import statistics
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from seatrial.backends.kubernetes.logs import LONG_QUIET_SECONDS
from tests.backends.gke.on_cluster import IMAGE, target_on
from tests.helpers import wait_for

pytestmark = pytest.mark.timeout(1800)

SCALE = float(os.environ.get("BENCH_SCALE", 1))  # less than 1 for a quick look
MB = 10**6
POLL_SECONDS = 60  # xlml's sensor

SUITE = """
from seatrial import Test, suite

@suite(team="testing")
def bench():
    tests = []
    for n, script in enumerate({scripts!r}):
        tests.append(Test(name=f"bench-{{n}}", run=script, after=tests[-1:] * {in_turn}, **{where!r}))
    return tests
"""
# The floor: a stream from each pod to a file, with no times, no resuming, no watch and no Prefect.
BARE = """
import asyncio, sys
from kubernetes_asyncio import client, config

async def keep(api, pod):
    reply = await api.read_namespaced_pod_log(
        pod, sys.argv[1], follow=True, _preload_content=False, _request_timeout=900
    )
    with open(f"{pod}.bare", "wb", buffering=0) as file:
        async for data in reply.content.iter_any():
            file.write(data)

async def main():
    settings = client.Configuration()
    await config.load_kube_config(client_configuration=settings)
    settings.connection_pool_maxsize = 0
    async with client.ApiClient(settings) as connection:
        api = client.CoreV1Api(connection)
        await asyncio.gather(*(keep(api, pod) for pod in sys.argv[2:]))

asyncio.run(main())
"""


class Bench:
    def __init__(self, cluster, prefect_url, folder):
        self.cluster, self.folder, self.processes = cluster, folder, []
        self.env = os.environ | {"PREFECT_API_URL": prefect_url, "KUBECONFIG": str(cluster.kubeconfig_file)}
        self.wait = f"flock --shared {folder}/gate true"

    def spawn(self, *arguments, **options):
        process = psutil.Popen([sys.executable, *arguments], cwd=self.folder, env=self.env, **options)
        self.processes.append(process)
        return process

    def flow(self, scripts, hosts=1, in_turn=False):
        where = {"target": "gke", "accelerator": f"v4-{8 * hosts}", "image": f"{IMAGE}@sha256:{'0' * 64}"}
        self.cluster.add_image(IMAGE)
        self.cluster.add_nodes(where["accelerator"], 1 if in_turn else len(scripts))
        (self.folder / "bench.py").write_text(SUITE.format(scripts=scripts, in_turn=in_turn, where=where))
        target = target_on(self.cluster).model_dump_json()
        (self.folder / "bench_site.py").write_text(
            "from seatrial import GkeCluster, Site\n"
            f"site = Site(name='bench', targets={{'gke': GkeCluster.model_validate_json({target!r})}})"
        )
        command = [Path(sys.executable).with_name("seatrial"), "run", "bench.py", "--site", "bench_site.py"]
        with (self.folder / "out").open("wb") as out, (self.folder / "err").open("wb") as err:
            return self.spawn(*command, "--json", stdin=subprocess.DEVNULL, stdout=out, stderr=err)

    def bare(self, flow, count):
        """Starts the floor once the flow has stored a line from each pod, and waits for it to do the same."""

        def has(pattern):
            assert flow.poll() is None, (self.folder / "err").read_text()[-4000:]
            time.sleep(0.5)
            return sum(path.stat().st_size > 0 for path in self.folder.glob(pattern)) == count

        wait_for(lambda: has("home/**/*.logs/*.log"), "our logs", 900)
        pods = [pod["metadata"]["name"] for pod in self.cluster.list("Pod")]
        process = self.spawn("-c", BARE, self.cluster.namespace, *pods)
        wait_for(lambda: has("*.bare"), "the bare streams")
        return process

    @contextmanager
    def gate_shut(self):
        with (self.folder / "gate").open("w") as gate:
            fcntl.flock(gate, fcntl.LOCK_EX)
            yield

    def logs(self, flow):
        """Each test's, once all have passed."""
        assert flow.wait() == 0, (self.folder / "err").read_text()[-4000:]
        tests = json.loads((self.folder / "out").read_text())["tests"]
        return [sorted(Path(test["output"][:-1] + ".logs").iterdir()) for test in tests]


@pytest.fixture
def bench(cluster, prefect_url, tmp_path):
    yield (bench := Bench(cluster, prefect_url, tmp_path))
    for process in bench.processes:
        if process.poll() is None:
            process.kill()
            process.wait()


def cpu(process):
    return sum(process.cpu_times()[:2])


def test_a_huge_log(bench, capsys):
    half = int(500 * MB * SCALE)
    lines, one_line = f"seq -f %099.0f {half // 100}", f"head -c {half} /dev/zero | tr '\\0' x"
    with bench.gate_shut():
        flow = bench.flow([f"echo up; {bench.wait}; {lines}; {one_line}; echo"])
        both = flow, bench.bare(flow, 1)
        before = {process: (process.memory_info().rss, cpu(process)) for process in both}
    most = dict(before)
    while running := [process for process in both if process.poll() is None]:
        for process in running:
            most[process] = max(most[process][0], process.memory_info().rss), cpu(process)
        time.sleep(0.02)
    [[log]], [copy] = bench.logs(flow), bench.folder.glob("*.bare")
    assert log.stat().st_size == 2 * half + 4
    # The bare stream begins with Seatrial's own lines, which are not stored.
    skip = copy.stat().st_size - log.stat().st_size
    with copy.open("rb") as stream:
        assert re.fullmatch(rb"(\x1e?seatrial[: ].*\n)+", stream.read(skip))
    subprocess.run(["cmp", f"--ignore-initial=0:{skip}", log, copy], check=True)
    log.unlink(), copy.unlink()
    rise, used = ([most[process][n] - before[process][n] for process in both] for n in (0, 1))
    with capsys.disabled():
        print(f"\nA pod prints {2 * half / MB:,.0f} MB, half in lines of 100 bytes and half in one line:")
        for n, who in enumerate(["the flow", "a bare log stream"]):
            print(f"  {who}: memory rises {rise[n] / MB:.0f} MB, {used[n]:.1f} s of CPU")
    assert rise[0] < 50 * MB


def test_the_delete_follows_the_end(bench, cluster, capsys):
    runs, hosts, lines = 8, 4, 20_000
    bursts = (200, lines)  # how many of a host's lines come in its last instant; the tests take turns
    bench.env["KUBECONFIG"] = str(cluster.proxy.kubeconfig_file)
    (ends := bench.folder / "ends").mkdir()
    scripts = []
    for n in range(runs):
        early, note = lines - bursts[n % 2], f"echo $EPOCHREALTIME > {ends}/{n}-$SEATRIAL_HOST_INDEX"
        scripts.append(f"seq {early}; sleep 3; seq {early + 1} {lines}; {note}")
    noticed, chance = {}, random.Random(0)

    def ended(n):
        times = [path.read_text() for path in ends.glob(f"{n}-*")]
        return len(times) == hosts and all(times) and max(map(float, times))

    def poll(n, phase):
        time.sleep(phase)
        while not ended(n):
            time.sleep(POLL_SECONDS)
        noticed[n] = time.time()

    pollers = [threading.Thread(target=poll, args=(n, chance.uniform(0, POLL_SECONDS))) for n in range(runs)]
    for poller in pollers:
        poller.daemon = True
        poller.start()
    whole = "".join(f"{n}\n" for n in range(1, lines + 1))
    for logs in bench.logs(bench.flow(scripts, hosts, in_turn=True)):
        assert [log.read_text() for log in logs] == [whole] * hosts
    for poller in pollers:
        poller.join()

    deletes = [request for request in cluster.proxy.requests if request.method == "DELETE"]
    ours = [next(r.at for r in deletes if f"/bench-{n}-" in r.path) - ended(n) for n in range(runs)]
    polled = statistics.mean(noticed[n] - ended(n) for n in range(runs))
    with capsys.disabled():
        print(f"\nFrom the last host's end, over {runs} tests of {hosts} hosts and {lines:,} lines a host:")
        print(f"  a {POLL_SECONDS} s poll notices: mean {polled:.1f} s")
        for turn, burst in enumerate(bursts):
            mean, worst = statistics.mean(ours[turn::2]), max(ours[turn::2])
            figures = f"mean {mean:.2f} s, worst {worst:.2f} s, 1/{polled / mean:.0f} of the poll"
            print(f"  the delete request, after a last burst of {burst:,} lines: {figures}")


# Last, since the control plane is long busy removing what it leaves.
@pytest.mark.long
def test_many_quiet_workloads(bench, capsys):
    count, seconds = int(300 * SCALE), LONG_QUIET_SECONDS  # in which each log is opened again once
    flow = bench.flow(["echo up; sleep 1800"] * count)
    both = flow, bench.bare(flow, count)
    before = [cpu(process) for process in both]
    time.sleep(seconds)
    cores = [(cpu(process) - used) / seconds for process, used in zip(both, before, strict=True)]
    memory, files = [p.memory_info().rss / MB for p in both], [p.num_fds() for p in both]
    with capsys.disabled():
        print(f"\n{count} live quiet workloads of one host, over {seconds:.0f} s:")
        for n, who in enumerate(["the flow", "bare log streams"]):
            print(f"  {who}: {memory[n]:.0f} MB, {cores[n]:.3f} of a core, {files[n]} open files")
    assert len(bench.cluster.wait_for_pods(count)) == len(bench.cluster.runs) == count
    assert files[0] > count and memory[0] < 500 and cores[0] < 0.1
