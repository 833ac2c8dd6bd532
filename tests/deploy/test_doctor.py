import asyncio
import re
import shutil
import subprocess
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import yaml
from prefect.blocks.notifications import SlackWebhook
from prefect.blocks.system import Secret

from seatrial import BigQueryHistory, GkeOptions, NodePool, Site, SqliteHistory, Test, TpuVms
from seatrial.cli import main
from seatrial.deploy.apply import apply
from seatrial.deploy.doctor import examine, grants_script
from seatrial.deploy.project import read_project
from seatrial.plan.build import make_plan
from tests.backends.gke.on_cluster import target_on
from tests.engine.running import suite_of
from tests.helpers import wait_for

ROOT = Path(__file__).parents[2]
NIGHTLY = "registry.example/trainer:{date}"


async def problems(site, *tests, has_server=False):
    findings = await examine(site, [make_plan(suite_of(*tests).definition, site, {})], has_server)
    assert all(bool(finding.problem) == bool(finding.fix) for finding in findings)
    return {finding.subject: f"{finding.problem}; {finding.fix}" for finding in findings if finding.problem}


@pytest.fixture
def as_account(cluster, tmp_path, monkeypatch):
    """Connects as a new service account with these roles."""

    def connect(roles):
        cluster.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "flow"}})
        for role in roles:
            role["metadata"]["name"] += f"-{cluster.namespace}"
            cluster.create(role)
            cluster.create(
                {
                    "apiVersion": role["apiVersion"],
                    "kind": f"{role['kind']}Binding",
                    "metadata": role["metadata"],
                    "roleRef": {"kind": role["kind"], "name": role["metadata"]["name"]},
                    "subjects": [{"kind": "ServiceAccount", "name": "flow", "namespace": cluster.namespace}],
                }
            )
        config = cluster.kubeconfig
        users = [{"name": config["users"][0]["name"], "user": {"token": cluster.token_for("flow")}}]
        (tmp_path / "kubeconfig").write_text(yaml.safe_dump(config | {"users": users}))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))

    return connect


def shipped_roles():
    return list(yaml.safe_load_all((ROOT / "deployments/rbac/target.yaml").read_text()))


def on(target, **fields):
    return Test(name=target, run="true", target=target, accelerator="v4-8", **{"image": NIGHTLY} | fields)


async def test_each_thing_that_is_missing_is_named_with_its_fix(cluster, registry, as_account, tmp_path):
    as_account(shipped_roles())
    targets = {
        "well": target_on(cluster),
        "queueless": target_on(cluster, queue="absent"),
        "humble": target_on(cluster, options=GkeOptions(priority="absent")),
        "foreign": target_on(cluster, namespace="default"),
    }
    site = Site(name="checked", targets=targets, endpoints=registry.endpoints)
    yesterday = datetime.now(UTC).date() - timedelta(days=1)
    for date in (yesterday, yesterday + timedelta(days=2)):  # the second, in case midnight passes
        registry.push(NIGHTLY.format(date=date))
    assert await problems(site, on("well")) == {}
    assert not cluster.list("JobSet")

    (tmp_path / "file").touch()
    site.output = str(tmp_path / "file")
    tests = [on("queueless"), on("humble", secrets=["NO_SUCH"]), on("foreign", image="registry.example/typo")]
    found = await problems(site, *tests)
    expected = {
        "output": "change the site's output",
        "secret NO_SUCH": "export it",
        "image registry.example/typo": "check its build",
        "target queueless: queue absent": "create the LocalQueue",
        "target humble: priority class absent": "create it",
        "target foreign: permissions": "create jobsets",
        "target foreign: queue multislice-queue": "deployments/rbac/target.yaml",
    }
    assert found.keys() == expected.keys()
    assert all(words in found[subject] for subject, words in expected.items()), found


@pytest.mark.slow
async def test_what_is_not_deployed_and_a_pool_with_no_worker(prefect, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "deployments", tmp_path / "deployments")
    shutil.copytree(ROOT / "flows/upkeep", tmp_path / "flows/upkeep")
    source = "from seatrial import *\n@suite(team='t')\ndef checked(): yield Test(name='t', run='true')"
    (tmp_path / "flows/checked.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    site, test = Site(name="doctored"), Test(name="t", run="true")
    found = await problems(site, test, has_server=True)
    assert "run `seatrial deploy --site " in found["Prefect: deployment checked/doctored"]

    await asyncio.to_thread(apply, read_project(site), dry_run=False, overwrite=True)
    found = await problems(site, test, has_server=True)
    assert list(found) == ["Prefect: work pool tpu"]
    assert "no live worker" in found["Prefect: work pool tpu"]
    prefect.send_worker_heartbeat("tpu", "worker")
    assert await problems(site, test, has_server=True) == {}

    prefect.pause_automation(prefect.read_automations_by_name("seatrial-doctored-revive")[0].id)
    for flow in ("janitor", "digest"):
        saved = prefect.read_deployment_by_name(f"seatrial-{flow}/doctored")
        prefect.update_deployment_schedule(saved.id, saved.schedules[0].id, active=False)
    assert (await problems(site, test, has_server=True)).keys() == {
        "Prefect: deployment seatrial-janitor/doctored",
        "Prefect: automation seatrial-doctored-revive",
    }

    shutil.rmtree("deployments")  # as in the flow image
    assert await problems(site, test, has_server=True) == {}
    assert "has no deployment" in (await problems(Site(name="other"), test, has_server=True))["Prefect"]


async def test_a_history_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    site = Site(name="any", history=SqliteHistory(path=str(tmp_path / "file/history.db")))
    assert list(await problems(site, Test(name="t", run="true"))) == ["history"]


def test_the_grants_run_and_give_what_a_cluster_asks_for(cluster, tmp_path, capfd, monkeypatch):
    """kubectl is real. gcloud and bq only print their arguments."""
    shared = "projects/hosting/global/networks/n"
    targets = {
        "gke": target_on(cluster, in_cluster=False, node_pool=NodePool(name="pool", size=1)),
        "tpu": TpuVms(project="tpus", zone="us-east5-a", network=shared, service_account="vm@example.com"),
    }
    history = BigQueryHistory(project="sample", dataset="results", prefix="dev_")
    site = {
        "name": "any",
        "output": "gs://bucket/out",
        "gcp_credentials": "key",
        "history": history.model_dump(),
    }
    site["targets"] = {name: target.model_dump(mode="json") for name, target in targets.items()}
    (tmp_path / "granted.py").write_text(f"from seatrial import Site\nsite = Site(**{site!r})")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="0"):
        main(["doctor", "--grants", "--site", "granted.py"])
    script = 'gcloud() { echo "$*"; }; bq() { echo "$*"; }\n' + capfd.readouterr().out
    cluster.global_objects += [(f"ClusterRole{kind}", "seatrial-cluster-reader") for kind in ("", "Binding")]
    for account in ("prod@example.com", "dev@example.com"):
        env = cluster.kubectl_env("gke_sample_us-central2_sample") | {"ACCOUNT": account}
        ran = subprocess.check_output(["bash", "-c", script], cwd=ROOT, env=env, text=True)
    assert set(re.findall(r"policy-binding (\S+) .*dev@example.com --role roles/(\S+)", ran)) == {
        ("gs://bucket", "storage.objectUser"),
        *(
            ("sample", role)
            for role in ("bigquery.jobUser", "container.clusterViewer", "container.clusterAdmin")
        ),
        *(("tpus", role) for role in ("tpu.admin", "compute.viewer")),
        ("vm@example.com", "iam.serviceAccountUser"),
        ("hosting", "compute.networkUser"),
    }
    assert re.search(
        r"binding hosting .*service-.*@gcp-sa-tpu.iam.gserviceaccount.com --role roles/tpu.xpnAgent", ran
    )
    assert "ON SCHEMA `sample.dev_results` TO 'serviceAccount:dev@example.com'" in ran
    for account in ("prod@example.com", "dev@example.com"):
        for asked in ("create jobsets", "get clusterqueues"):
            can = f"kubectl --context gke_sample_us-central2_sample auth can-i {asked} --as {account}"
            wait_for(lambda can=can: not subprocess.run(can.split(), env=env).returncode, can)


def test_the_os_login_user_may_act_as_the_vms():
    login = {"ssh_user": "sa_1", "os_login_key": "KEY", "service_account": "vm@example.com"}
    site = Site(name="any", targets={"tpu": TpuVms(project="tpus", zone="us-east5-a", **login)})
    granted = re.findall(
        r"binding (\S+) --member ..{OS_LOGIN_MEMBER.* --role roles/(\S+)", grants_script(site, [])
    )
    assert granted == [("tpus", "compute.osAdminLogin"), ("vm@example.com", "iam.serviceAccountUser")]


async def test_a_notification_block_that_cannot_send_is_named(prefect):
    await Secret(value="no webhook").save("doctored", overwrite=True)
    await SlackWebhook(url="http://127.0.0.1/unused").save("doctored", overwrite=True)
    notify = {"a": "slack-webhook/doctored", "b": "slack-webhook/absent", "c": "secret/doctored"}
    found = await problems(Site(name="any", notify=notify), Test(name="t", run="true"))
    assert found.keys() == {"notifications slack-webhook/absent", "notifications secret/doctored"}
    assert "create it" in found["notifications slack-webhook/absent"]
    assert "not a notification block" in found["notifications secret/doctored"]


async def test_production_needs_a_server():
    found = await problems(Site(name="prod", production=True), Test(name="t", run="true"))
    assert "prefect cloud login" in found["Prefect"]
