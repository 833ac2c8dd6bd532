"""`seatrial import-xlml`, on a small DAG repository of our own."""

import json
import os
import re
import shlex
import shutil
import subprocess
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest import mock

import pytest

from seatrial import JsonLines, LogContains, Site, cli
from seatrial.flows.discover import find_suites
from seatrial.records import quarantine
from seatrial.spec.errors import BadInput
from seatrial.xlml import environment, repository
from tests.engine.running import run_flow
from tests.standins.gke_api import GkeApi
from tests.standins.google_auth import TokenServer
from tests.standins.vms.sshd import new_host_key
from tests.xlml.importing import assert_ruff_passes, dry_run, import_xlml, inside, plans_in

CHECKOUT = Path(__file__).with_name("checkout")
pytestmark = pytest.mark.timeout(600)  # the first import installs Airflow


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("import") / "team"
    summary, errors = import_xlml(CHECKOUT, folder)
    assert "executing the DAG files" in errors
    return folder, summary, plans_in(folder)


def test_suites_keep_their_settings_order_and_limits(imported):
    folder, summary, plans = imported
    assert (summary["suites"], summary["tests"]) == (4, 42)
    assert_ruff_passes(folder)
    suite = plans["on-gke"].definition
    assert (suite.team, suite.cron, suite.tags) == ("training", "0 4 * * *", ("nightly",))
    assert (suite.max_parallel, suite.dataset) == (3, "nightly")
    assert [plans[name].definition.cron for name in ("on_vms", "sweep")] == ["0 0 * * *", None]
    tests = {test.id: test for plan in plans.values() for test in plan.tests}
    read, pipe, train = tests["read-v4-8"], tests["pipe-v4-8"], tests["train-v4-8"]
    assert (read.needs, read.metrics) == (("write-v4-8",), (JsonLines("{shared}pair/m.jsonl"),))
    assert (read.timeout, read.queue_timeout) == (timedelta(minutes=7), timedelta(minutes=20))
    assert (read.options.priority, pipe.options.priority) == ("very-high", "high")
    assert (pipe.after, pipe.needs, pipe.checks) == (("read-v4-8",), (), (LogContains("(?i:restored)"),))
    assert (pipe.image, pipe.secrets) == ("gcr.io/sample/trainer:{date}", ("HF_TOKEN",))
    assert pipe.run.startswith("set -ue +o pipefail\nA=1\nfalse | true\ntest ${HF_TOKEN} =")
    assert "echo compiled" in train.run
    assert "echo on ${SEATRIAL_TPU_NAME}" in train.run
    assert plans["on_vms"].site.targets[train.target].os_login_key in plans["on_vms"].site.secrets
    assert tests["serve-nvidia-l4"].after == ("train-v4-8",)
    assert tests["last-v4-8"].after == ("first-v4-8",)  # through a test that is left out
    assert {"small-twice-v4-8", "large-twice-v4-8", "ranks-nvidia-tesla-v100"} < tests.keys()
    assert tests["restart-v4-8"].steps


def test_a_sweep_is_one_loop_that_gives_each_script(imported):
    folder, _, plans = imported
    assert (folder / "flows/training/sweep.py").read_text().count("yield Test(") == 1
    for size, test in enumerate(plans["sweep"].tests):
        line = f'train --size={size} --name="{{x}} \\\\ {size % 2}" s{size}-${{SEATRIAL_RUN_ID}}'
        assert (test.run, test.image) == (f"set -xue +o pipefail\n{line}", "gcr.io/sample/trainer:stable")


def test_nothing_is_dropped_in_silence(imported):
    folder, summary, _ = imported
    reasons = {entry.get("test", entry["file"]): entry["reason"] for entry in summary["left_out"]}
    expected = {
        "judged-v4-8": "validate_bucket may decide its verdict",
        "random-v4-8": "by chance",
        "some-days-v4-8": "by the clock",
        "by-variable-v4-8": "it needs <Variable image> outside a script",
        "dependent-v4-8": "it needs random-v4-8",
        "dags/training/starts_a_command.py": "starts a command",
    }
    assert reasons.keys() == expected.keys()
    migration = (folder / "MIGRATION.md").read_text()
    for name, reason in expected.items():
        assert reason in reasons[name]
        assert f"`{name}`" in migration
    for words in ("scale_up", "it has no cron"):
        assert words in migration
    assert "needs an answer" not in migration
    assert migration.partition("`pipefail` is worth")[2].count("  - `") == 1


def test_the_commands_that_copy_the_quarantine_work(imported, home, tmp_path):
    folder, _, plans = imported
    [commands] = re.findall(r"(?s)```sh\n(.*?)```", (folder / "MIGRATION.md").read_text())
    tests = [{"suite": name, "id": test.id} for name, plan in plans.items() for test in plan.tests]
    (tmp_path / "plan.json").write_text(json.dumps(tests))
    # The imported site is on Google Cloud, so the calls are noted, and then made on the embedded site.
    stand_ins = r"""
        airflow() { printf 'SIZE-1-*\r\n\npipe-*'; }
        seatrial() { if [ "$1" = plan ]; then cat plan.json; else echo "${@@Q}"; fi; }
    """
    calls = subprocess.check_output(["bash", "-ec", stand_ins + commands], cwd=tmp_path, text=True)
    for *words, flag, site in map(shlex.split, calls.splitlines()):
        assert (flag, site) == ("--site", "blocks/prod.py")
        with mock.patch.dict(os.environ):
            cli.app(words)
    found = {(each.suite, each.glob) for each in quarantine.read(Site(name="embedded"))}
    assert found == {("sweep", "size-1-v4-8"), ("on-gke", "pipe-v4-8"), ("steps", "flaky-v4-8")}


def test_a_second_import_updates_only_what_nobody_edited(tmp_path):
    repository.write(tmp_path, dict.fromkeys(["plain", "edited", "deleted", "same"], "1"))
    for name in ("edited", "same", "own"):
        (tmp_path / name).write_text("mine")
    (tmp_path / "deleted").unlink()
    second = dict.fromkeys(["plain", "edited", "deleted", "own"], "2") | {"same": "1"}
    assert repository.write(tmp_path, second) == ["edited", "deleted", "own", "same"]
    (tmp_path / "own.new").write_text("half merged")
    repository.write(tmp_path, second | {"edited": "3", "own": "3"})
    assert {path.name: path.read_text() for path in tmp_path.glob("[!.]*")} == {
        **dict.fromkeys(["edited", "same", "own"], "mine"),
        **{"plain": "2", "edited.new": "3", "deleted.new": "2", "own.new": "half merged"},
    }


@pytest.mark.parametrize(
    "assigned", [' = "gs://b/out"', "='gs://b/out'", ': str = (\r\n    "gs://b/out"\r\n)']
)
def test_a_constant_is_read_however_it_is_laid_out(tmp_path, assigned):
    (tmp_path / "dags").mkdir()
    source = f'# BASE_OUTPUT_DIR = "gs://old"\nBASE_OUTPUT_DIR{assigned}'
    (tmp_path / "dags/gcs_bucket.py").write_text(source, "utf-8-sig")
    assert environment.output_of(tmp_path) == "gs://b/out"


def test_another_kind_of_folder_is_refused(tmp_path):
    with pytest.raises(BadInput, match="give the root of an xlml checkout"):
        environment.prepare(tmp_path)


def run_imported(imported, name, tmp_path, changes, **fields):
    """Run a suite on its own site, whose targets lead to the stand-ins."""
    folder, _, plans = imported
    targets = {key: each.model_dump(mode="json") for key, each in plans[name].site.targets.items()}
    fields["targets"] = {key: each | changes for key, each in targets.items() if changes.keys() < each.keys()}
    fields |= {"name": "imported", "output": str(tmp_path / "output"), "retries": 0}
    (site := tmp_path / "site_file.py").write_text(f"from seatrial import Site\nsite = Site(**{fields!r})")
    with inside(shutil.copytree(folder, tmp_path / "repository")):
        [suite] = find_suites(name)
        results = run_flow(suite, site=str(site)).results
    assert all(result.passed for result in results.values()), [r.headline for r in results.values()]
    return results


@pytest.mark.slow
@pytest.mark.parametrize("name", ["on-gke", "steps"])
def test_gke_suites_run_to_their_end(imported, prefect, cluster, registry, tmp_path, monkeypatch, name):
    monkeypatch.setenv("HF_TOKEN", "long-token1")
    assert dry_run(imported[2], cluster) == 40
    registry.push(image := f"gcr.io/sample/trainer:{datetime.now(UTC).date()}")
    cluster.add_image(image, tmp_path)
    cluster.add_nodes("v4-8", 3), cluster.add_nodes("v100-2", 2)
    with TokenServer(lambda: cluster.token) as tokens, GkeApi(tokens, cluster.url, cluster.ca_file) as api:
        (key := tmp_path / "key.json").write_text(json.dumps(tokens.key))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(key))
        endpoints = registry.endpoints | {"container.googleapis.com": api.url}
        pod = {
            "containers": [{"volumeMounts": [{"name": "out", "mountPath": str(tmp_path)}]}],
            "volumes": [{"name": "out", "hostPath": {"path": str(tmp_path)}}],
        }
        changes = {"namespace": cluster.namespace, "options": {"pod_patch": {"spec": pod}}}
        results = run_imported(imported, name, tmp_path, changes, endpoints=endpoints)
    if name == "steps":
        assert sum("restart" in run.pod for run in cluster.runs) == 2
    else:
        assert results["read-v4-8"].metrics == {"loss": 2}


@pytest.mark.slow
def test_a_vm_suite_runs_to_its_end(imported, prefect, vms, tmp_path, monkeypatch):
    private, public = new_host_key()
    vms.os_login = f"your_os_login_user:{' '.join(public)}"
    monkeypatch.setenv("OS_LOGIN_SSH_PRIVATE_KEY", private.decode())
    monkeypatch.setenv("HF_TOKEN", "long-token1")
    results = run_imported(imported, "on_vms", tmp_path, {"ssh_port": vms.ssh_port}, endpoints=vms.endpoints)
    tpu = vms.workers[0]
    assert f"y\ncompiled\n21\non {tpu.name} {tpu.home}/cache\n" in Path(results["train-v4-8"].log).read_text()
    assert "cloud-ml-auto-solutions" in Path(results["serve-nvidia-l4"].log).read_text()
    assert not vms.left()
