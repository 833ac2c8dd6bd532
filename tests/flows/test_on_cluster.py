"""The suites, from Prefect to the pods: production's site, with each of its services replaced by a stand-in."""

import json
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import pytest
from prefect.blocks.system import Secret
from prefect_gcp import GcpCredentials
from tensorboardX import SummaryWriter

from blocks import prod
from seatrial.flows.discover import find_suites
from seatrial.records.logs import read_log, stored_logs
from tests.engine.running import logged, run_flow
from tests.flows.facts import PINNED, ROOT, read_suites
from tests.helpers import wait_for
from tests.standins.gke_api import GkeApi
from tests.standins.google_auth import TokenServer

TOKEN = "hf_$(secret)'s"
A3_POOL = prod.site.targets["a3"].node_pool.name
HOSTS = {"v4-8": 1, "v4-128": 16, "h100-80gb-8": 1, "h100-mega-80gb-8": 1}


@pytest.fixture
def gke(cluster):
    """The A3 nodes exist only while their pool is scaled up."""

    def resize(pool, size):
        missing = size - len(cluster.list("Node", f"cloud.google.com/gke-nodepool={pool}"))
        cluster.add_nodes("h100-80gb-8", missing, pool) if size else cluster.remove_nodes(pool)

    with TokenServer(lambda: cluster.token) as tokens, GkeApi(tokens, cluster.url, cluster.ca_file) as api:
        api.pools[A3_POOL], api.on_resize = 0, resize
        yield api


@pytest.fixture
def site(prefect, cluster, gke, registry, gcs, tmp_path):
    gcs.bucket("ml-auto-solutions")
    Secret(value=TOKEN).save(prod.site.secrets["HF_TOKEN"], overwrite=True)
    GcpCredentials(service_account_info=gke.tokens.key).save("stand-in", overwrite=True)
    endpoints = registry.endpoints | {"storage.googleapis.com": gcs.url, "container.googleapis.com": gke.url}
    fields = prod.site.model_dump(mode="json", include={"name", "output", "targets", "secrets"})
    fields.pop("block_type_slug", None)
    for target in fields["targets"].values():
        if target["kind"] == "gke":
            target["namespace"] = cluster.namespace
    fields |= {"endpoints": endpoints, "gcp_credentials": "stand-in", "retries": 0}
    (tmp_path / "site_file.py").write_text(f"from seatrial import Site\nsite = Site(**{fields!r})")
    return str(tmp_path / "site_file.py")


@pytest.fixture
def run_suite(shared, site, cluster, registry, gcs, tmp_path, monkeypatch):
    def run(name, loss=2.6, **parameters):
        tests, date = read_suites(shared)[name]["tests"], datetime.now(UTC).date()
        folder = tmp_path / "image"
        write_image(folder, {"tests": tests, "date": str(date), "token": TOKEN, "gcs": gcs.url}, loss)
        for image in {test["image"].replace("{date}", str(date)) for test in tests}:
            registry.push(image)
            cluster.add_image(image, folder, env={"IMAGE": image})
        # Hardware of every kind, so that a wrong selector would put a pod on the wrong one.
        nodes = {kind: cluster.add_nodes(kind, 2) for kind in ("v4-8", "v4-128", "h100-mega-80gb-8")}
        monkeypatch.chdir(ROOT)
        (suite,) = find_suites(name)
        return run_flow(suite, site=site, date=date, **parameters), tests, nodes

    return run


def write_image(folder, expected, loss):
    check = f"exec {sys.executable} -IS {Path(__file__).with_name('maxtext.py')}"
    files = {"expected.json": json.dumps(expected), "bin/pip": "#!/bin/sh"}
    files |= dict.fromkeys(["src/maxtext/configs/models/gpu", "src/maxtext/assets/tokenizer.mistral-v1"], "")
    files["bin/python3"] = f'#!/bin/sh\n{check} python3 "$@"'
    files |= {t["words"][1]: f'{check} bash "$0" "$@"' for t in expected["tests"] if t["words"][0] == "bash"}
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    with SummaryWriter(str(folder)) as writer:
        for step, value in [(0, 10.8), (10_199, loss)]:
            writer.add_scalar("learning/loss", value, step)
    next(folder.glob("events.*")).rename(folder / "events")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("maxtext_sft_trainer", marks=pytest.mark.slow),
        pytest.param("maxtext_convergence", marks=pytest.mark.slow),
        "maxtext_moe_gpu_e2e",
        pytest.param("maxtext_gpu_end_to_end", marks=[pytest.mark.slow, pytest.mark.long]),
    ],
)
def test_the_suite_passes_and_leaves_nothing(run_suite, cluster, gke, prefect, name):
    night, tests, nodes = run_suite(name)

    outcomes = {id: (result.verdict, result.headline) for id, result in night.results.items()}
    assert night.verdicts == {t["id"]: "failed" if PINNED in t["id"] else "passed" for t in tests}, outcomes
    assert all("MAXTEXT_GPU_PINNED" in why for verdict, why in outcomes.values() if verdict == "failed")
    assert not any(PINNED in run.pod for run in cluster.runs)
    tests = [test for test in tests if PINNED not in test["id"]]
    for test in tests:
        output, kind = night.results[test["id"]].output, test["accelerator"]
        hosts = HOSTS[kind] * test["slices_or_nodes"]
        runs = [run for run in cluster.runs if run.env.get("SEATRIAL_OUTPUT") == output]
        placed = {run.node for run in runs}
        # These hosts do not wait for each other, so one may end and leave its node to the next.
        assert len(runs) == len({run.pod for run in runs}) == hosts
        # A3 nodes come and go with their pool, and are the only others.
        assert placed <= set(nodes[kind]) if kind in nodes else all(map(placed.isdisjoint, nodes.values()))
        assert all("@sha256:" in run.image for run in runs)
        logs = b"".join(chunk for url in stored_logs(output).values() for chunk in read_log(url)).decode()
        token = "***" if test["secrets"] else None
        assert all(f"host {n} of {hosts}, token {token}\n" in logs for n in range(hosts)), logs
    assert not any(TOKEN in line for line in logged(prefect, night.id))
    wait_for(lambda: not cluster.leftovers(), "all of ours to go")
    assert gke.pools == {A3_POOL: 0}


@pytest.mark.slow
def test_convergence_fails_on_a_high_loss_although_its_script_passed(run_suite):
    night, _, _ = run_suite("maxtext_convergence", loss=2.8, only="*bf16*")
    (result,) = night.results.values()
    assert (result.verdict, result.cause, result.exit_code) == ("failed", "check", 0)


@pytest.mark.parametrize("command", ["python3 -m MaxText.train", "bash end_to_end/tpu/test_sft_trainer.sh"])
def test_the_stand_in_refuses_the_names_of_2025(command):
    stand_in = [sys.executable, "-IS", Path(__file__).with_name("maxtext.py"), *command.split()]
    assert "MaxText no longer has" in subprocess.run(stand_in, capture_output=True, text=True).stderr
