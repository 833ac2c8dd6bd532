"""How long hardware stays held after a workload's end, beside a poller that watches the same workloads."""

import random
import statistics
import threading
import time
from pathlib import Path

import pytest

from seatrial import Test
from tests.backends.gke.on_cluster import IMAGE, target_on
from tests.engine.running import run_tests

RUNS, HOSTS, LINES = 8, 4, 20_000
# How many of a host's lines come in its last instant. The tests take turns.
BURSTS = (200, LINES)
POLL_SECONDS = 60  # xlml's sensor


@pytest.mark.timeout(600)
def test_the_delete_follows_the_end(cluster, prefect, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("KUBECONFIG", str(cluster.proxy.kubeconfig_file))
    cluster.add_image(IMAGE)
    cluster.add_nodes(f"v4-{8 * HOSTS}")
    ends = tmp_path / "ends"
    ends.mkdir()
    tests = []
    for n in range(RUNS):
        early = LINES - BURSTS[n % 2]
        script = f"seq {early}; sleep 3; seq {early + 1} {LINES}; echo $EPOCHREALTIME > {ends}/{n}-$SEATRIAL_HOST_INDEX"
        where = {"target": "gke", "accelerator": f"v4-{8 * HOSTS}", "image": f"{IMAGE}@sha256:{'0' * 64}"}
        tests.append(Test(name=f"bench-{n}", run=script, after=tests[-1:], **where))
    site = tmp_path / "bench_site.py"
    target = target_on(cluster).model_dump_json()
    site.write_text(
        "from seatrial import GkeCluster, Site\n"
        f"site = Site(name='bench', targets={{'gke': GkeCluster.model_validate_json({target!r})}})"
    )
    noticed, chance = {}, random.Random(0)

    def ended(n):
        times = [path.read_text() for path in ends.glob(f"{n}-*")]
        return len(times) == HOSTS and all(times) and max(map(float, times))

    def poll(n, phase):
        time.sleep(phase)
        while not ended(n):
            time.sleep(POLL_SECONDS)
        noticed[n] = time.time()

    pollers = [threading.Thread(target=poll, args=(n, chance.uniform(0, POLL_SECONDS))) for n in range(RUNS)]
    for poller in pollers:
        poller.daemon = True
        poller.start()
    night = run_tests(*tests, site=str(site))
    assert set(night.verdicts.values()) == {"passed"}, night.results
    whole = "".join(f"{n}\n" for n in range(1, LINES + 1))
    for result in night.results.values():
        assert [log.read_text() for log in Path(result.output, "logs").iterdir()] == [whole] * HOSTS
    for poller in pollers:
        poller.join()

    deletes = [request for request in cluster.proxy.requests if request.method == "DELETE"]
    ours = [next(r.at for r in deletes if f"/bench-{n}-" in r.path) - ended(n) for n in range(RUNS)]
    polled = statistics.mean(noticed[n] - ended(n) for n in range(RUNS))
    with capsys.disabled():
        print(f"\nFrom the last host's end, over {RUNS} tests of {HOSTS} hosts and {LINES:,} lines a host:")
        print(f"  a {POLL_SECONDS} s poll notices: mean {polled:.1f} s")
        for turn, burst in enumerate(BURSTS):
            mean, worst = statistics.mean(ours[turn::2]), max(ours[turn::2])
            figures = f"mean {mean:.2f} s, worst {worst:.2f} s, 1/{polled / mean:.0f} of the poll"
            print(f"  the delete request, after a last burst of {burst:,} lines: {figures}")
