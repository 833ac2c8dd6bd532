"""Suites share hardware, and an account's rate limits."""

import re
import time

import httpx
import pytest

from flows.multipod.maxtext_gpu_end_to_end import maxtext_gpu_end_to_end
from tests.deployed.runs import PATIENCE
from tests.deployed.test_interruptions import evict
from tests.engine.running import logged
from tests.helpers import wait_for
from tests.standins.cloud_limits import CloudLimits

pytestmark = pytest.mark.slow


@pytest.mark.long
def test_three_suites_share_two_slices_through_a_restart_and_an_eviction(deployed, desk):
    runs = {family: deployed.start(family) for family in ("gpt", "qwen", "t5")}
    models = [f"{family}-{size}" for family in runs for size in "sml"]

    wait_for(lambda: len(desk.ran) == 2, "the first two", PATIENCE)
    for run in runs.values():
        wait_for(lambda run=run: any("held by" in line for line in logged(deployed.client, run.id)), "a wait")

    deployed.server.kill()
    desk.finish({desk.ran[0]: 1.0})
    wait_for(lambda: desk.deleted, "a test to end while Prefect is away", PATIENCE)
    deployed.server.start()
    deployed.server.wait_until_ready()
    wait_for(lambda: len(desk.ran) == 3, "the next in line", PATIENCE)

    holder = runs[desk.ran[-1].partition("-")[0]]
    evict(deployed, holder.pods[0])
    desk.finish({desk.ran[1]: 1.0})
    wait_for(lambda: len(desk.ran) == 4, "the next in line", PATIENCE)
    desk.finish(dict.fromkeys(models, 1.0))

    states = [run.ended(tries=2 if run is holder else 1) for run in runs.values()]
    assert [state.message for state in states] == ["3 passed"] * 3
    assert (sorted(desk.ran), len(desk.created), desk.most_at_once) == (sorted(models), 9, 2)


NOISE = """#!/bin/bash
seq -f 'Config param %g: None' 1200
echo "Num_devices: $((8 * SEATRIAL_HOST_COUNT)), shape (1,)"
for step in $(seq 40); do seq -f "completed step: $step, layer %g, loss: 10.8" 50; sleep 1; done
echo 'Input `I love to` -> ` read`'
"""


@pytest.fixture
def cloud(deployed):
    cloud = CloudLimits(deployed.server.url)
    deployed.cluster.background.run(cloud.start())
    with deployed.worker("gpu", cloud.url, hurried=False):
        yield cloud
    deployed.cluster.background.run(cloud.stop())


def use_up_the_requests(cloud):
    """As another team on the same account may."""
    with httpx.Client(trust_env=False) as client:
        while client.get(f"{cloud.url}/health").status_code != 429:
            pass


@pytest.mark.only_on("gke")
@pytest.mark.parametrize("account", ["ours alone", "shared"])
@pytest.mark.long
def test_thirty_noisy_tests_pass_within_clouds_smallest_limits(deployed, desk, cloud, tmp_path, account):
    tests, _ = maxtext_gpu_end_to_end.definition.collect({})
    scripts = {"bin/python3", *(path for test in tests for path in re.findall(r"bash (\S+)", test.run))}
    for name, text in (dict.fromkeys(scripts, NOISE) | {"gpu_multi_process_run.sh": "eval $COMMAND"}).items():
        (file := tmp_path / "image" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        file.chmod(0o755)
    (tmp_path / "image/src/maxtext/configs/models/gpu").mkdir(parents=True)
    deployed.push_image(image := tests[0].image.partition(":")[0])
    deployed.cluster.add_image(image, tmp_path / "image")
    for kind in {test.accelerator for test in tests}:
        deployed.cluster.add_nodes(kind, 16)

    began = time.monotonic()
    run = deployed.start("maxtext_gpu_end_to_end")
    if account == "shared":
        wait_for(lambda: desk.deleted, "the first test to end", PATIENCE)
        use_up_the_requests(cloud)
    state = run.ended(seconds=840)
    print(f"in {time.monotonic() - began:.0f} s")
    for name, limit in (("API requests", cloud.requests), ("log lines", cloud.log_lines)):
        print(f"{name}: {len(limit.taken)}, at most {limit.busiest_minute} a minute, {limit.refused} refused")

    assert (state.type, state.message) == ("COMPLETED", "30 passed")
    assert [sub.state_name for sub in run.subflows] == ["Completed"] * 30
    assert (len(run.pods), len(desk.created), cloud.log_lines.refused) == (1, 30, 0)
    assert len(cloud.requests.taken) > 30 * 4, "the flow pod must go through the proxy"
    assert account != "shared" or cloud.requests.refused > 1, "the flow pod must meet a 429"
    assert all(deployed.read(result.log).count("\n") >= 3200 for result in run.results.values())
