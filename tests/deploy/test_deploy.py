"""`seatrial deploy`, on a real server. Each test has a site and pools of its own."""

import asyncio
import json
import os
import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import Mock, patch
from uuid import uuid4

import httpx
import pytest
import yaml
from prefect.client.schemas.actions import (
    BlockDocumentUpdate,
    DeploymentUpdate,
    WorkPoolCreate,
    WorkPoolUpdate,
)
from prefect.client.schemas.schedules import CronSchedule

from seatrial import BadInput, Site, SqliteHistory
from seatrial.cli import main
from seatrial.deploy import doctor, project, starter
from seatrial.deploy.apply import SiteBlock
from seatrial.engine.capacity import lock_name
from seatrial.site.block import load_site

SUITE = """
from seatrial import Test, suite

@suite(team="team", name="nightly", cron="0 4 1 1 *", tags=["big"])
def function(steps: int = 3):
    "What it is for."
    yield Test(name="a", run="true")
"""
SITE = """
from seatrial import Local, Site
site = Site(name="{}", production={}, targets={{"local": Local(capacity=4), "other": Local()}})
"""


class Repository:
    def __init__(self, capfd):
        self.capfd, self.site = capfd, f"s{uuid4().hex[:8]}"
        self.pool, self.nightly = f"{self.site}-pool", f"nightly/{self.site}"
        for name, text in starter.files("team", "file:///unused", "gke").items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)
        Path("flows/example/smoke.py").write_text(SUITE)
        Path("blocks/prod.py").write_text(SITE.format(self.site, True))
        Path("blocks/dev.py").write_text(SITE.format(f"{self.site}-dev", False))
        self.edit(project.POOLS, "tpu: &", f"{self.pool}: &")
        self.edit(project.POOLS, "gpu: *flow-pod", "")

    def edit(self, path, old, new):
        text = Path(path).read_text()
        assert old in text
        Path(path).write_text(text.replace(old, new))

    def command(self, *flags, site="blocks/prod.py"):
        self.capfd.readouterr()
        with patch.dict(os.environ), pytest.raises(SystemExit) as exit:
            main(["deploy", *(["--site", site] if site else []), *flags])
        return exit.value.code, *self.capfd.readouterr()

    def deploy(self, *flags, **site):
        """What is worth telling, by kind and name."""
        status, out, err = self.command("--json", *flags, **site)
        assert status == 0, err
        objects = json.loads(out)["objects"]
        return {f"{o['kind']} {o['name']}": o for o in objects if o["action"] != "none" or o["kept"]}


@pytest.fixture
def offline(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # files change within a second
    return Repository(capfd)


@pytest.fixture
def repo(offline, prefect, prefect_url, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", prefect_url)
    return offline


def schedules(client, name):
    return [
        (s.schedule.cron, s.schedule.timezone, s.active)
        for s in client.read_deployment_by_name(name).schedules
    ]


def pause(client, name):
    deployment = client.read_deployment_by_name(name)
    client.update_deployment_schedule(deployment.id, deployment.schedules[0].id, active=False)


def edit_block(client, name, change):
    document = client.read_block_document_by_name(name, "seatrial-site")
    change(document.data)
    client.update_block_document(document.id, BlockDocumentUpdate(data=document.data))


def test_it_saves_everything_once_and_a_dry_run_nothing(repo, prefect):
    foreseen = repo.deploy("--dry-run")
    assert repo.deploy() == foreseen
    assert [change["action"] for change in foreseen.values()] == ["create"] * 10

    assert Site.load(repo.site).targets["local"].capacity == 4
    assert prefect.read_work_pool(repo.pool).type == "kubernetes"
    assert prefect.read_global_concurrency_limit_by_name(lock_name(repo.site, "local")).limit == 1
    nightly = prefect.read_deployment_by_name(repo.nightly)
    assert (nightly.entrypoint, nightly.parameters) == (
        "flows/example/smoke.py:function",
        {"site": repo.site},
    )
    assert set(nightly.parameter_openapi_schema["properties"]) >= {"steps", "only", "date", "image", "site"}
    assert (nightly.global_concurrency_limit, nightly.pull_steps) == (None, [])
    assert schedules(prefect, repo.nightly) == [("0 4 1 1 *", "UTC", True)]
    assert schedules(prefect, f"seatrial-janitor/{repo.site}") == [("*/15 * * * *", "UTC", True)]
    [automation] = prefect.read_automations_by_name(f"seatrial-{repo.site}-revive")
    revive = prefect.read_deployment_by_name(f"seatrial-revive/{repo.site}")
    assert automation.actions[0].deployment_id == revive.id
    assert project.suite_tag(repo.site) in set(nightly.tags) - set(revive.tags)

    status, out, err = repo.command()
    assert (status, out) == (0, "No changes.\n")
    assert "no real image" in err
    assert repo.deploy(site=repo.site) == {}
    assert prefect.read_deployment(nightly.id).updated == nightly.updated


@pytest.mark.slow
def test_edits_outlive_changes_beside_them_until_overwritten(repo, prefect):
    repo.deploy()
    pause(prefect, repo.nightly)
    edit_block(prefect, repo.site, lambda data: data["targets"]["other"].update(capacity=2))
    template = prefect.read_work_pool(repo.pool).base_job_template
    template["job_configuration"]["env"]["TOKEN"] = "hunter2"
    prefect.update_work_pool(repo.pool, WorkPoolUpdate(base_job_template=template))
    [automation] = prefect.read_automations_by_name(f"seatrial-{repo.site}-heartbeat")
    prefect.pause_automation(automation.id)
    repo.edit("flows/example/smoke.py", "0 4", "0 5")
    repo.edit("blocks/prod.py", "capacity=4", "capacity=8")
    repo.edit(project.JOB_VARIABLES, ":latest", ":2")
    repo.edit(project.AUTOMATIONS, "within: 600", "within: 900")

    changes = repo.deploy()
    kept = {
        f"site {repo.site}": ["targets.other.capacity"],
        f"pool {repo.pool}": ["template.job_configuration.env.TOKEN"],
        f"deployment {repo.nightly}": ["schedule.active"],
        f"automation {automation.name}": ["enabled"],
    }
    assert {name: change["kept"] for name, change in changes.items() if change["kept"]} == kept
    assert changes[f"site {repo.site}"]["changed"] == ["targets.local.capacity: 4 → 8"]
    assert changes[f"limit {lock_name(repo.site, 'other')}"]["action"] == "create"
    assert schedules(prefect, repo.nightly) == [("0 5 1 1 *", "UTC", False)]
    assert prefect.read_deployment_by_name(repo.nightly).job_variables["image"].endswith(":2")
    assert [target.capacity for target in Site.load(repo.site).targets.values()] == [8, 2]
    now = prefect.read_automation(automation.id)
    assert (now.enabled, now.trigger.within.total_seconds()) == (False, 900)
    _, out, _ = repo.command()
    assert (out.count("--overwrite"), out.splitlines()[-1]) == (4, "No changes.")

    _, overwritten, _ = repo.command("--overwrite")
    assert "schedule.active: (edited) → true" in overwritten
    assert "hunter2" not in out + overwritten
    assert schedules(prefect, repo.nightly) == [("0 5 1 1 *", "UTC", True)]
    assert [change["action"] for change in repo.deploy().values()] == ["obsolete"]  # the limit


def test_a_field_that_has_vanished_is_no_edit():
    saved = Mock(data={"name": "any", "retries": 5}, block_schema=Mock(fields=Site.model_json_schema()))
    block = SiteBlock(Mock(read_block_document_by_name=lambda *_: saved), "any")
    assert [name for name in block.read() if block.is_editable(name)] == ["name", "retries"]


@pytest.mark.slow
def test_fields_that_have_vanished_are_refused_and_then_restored(repo, prefect):
    repo.edit("blocks/prod.py", "targets=", "output='/out', former_names=['old'], targets=")
    repo.deploy()
    saved = prefect.read_block_document_by_name(repo.site, "seatrial-site")
    left = {"name": repo.site, "retries": 5}
    prefect.update_block_document(saved.id, BlockDocumentUpdate(data=left, merge_existing_data=False))
    with pytest.raises(BadInput, match=r"has lost its .*targets.*seatrial deploy"):
        asyncio.run(load_site(repo.site))
    [change] = repo.deploy().values()  # and the target's limit is not obsolete
    assert change["kept"] == ["retries"]
    assert prefect.read_block_document(saved.id).data == saved.data | left


@pytest.mark.slow
def test_a_schedule_that_a_person_added_or_deleted_stays_so(repo, prefect):
    repo.deploy()
    nightly = prefect.read_deployment_by_name(repo.nightly)
    prefect.delete_deployment_schedule(nightly.id, nightly.schedules[0].id)
    prefect.create_deployment_schedules(nightly.id, [(CronSchedule(cron="0 9 1 1 *"), True)])
    # As `prefect deploy` from another commit would leave it, which is no edit.
    prefect.update_deployment(nightly.id, DeploymentUpdate(parameter_openapi_schema={"type": "object"}))
    repo.edit("flows/example/smoke.py", "steps: int = 3", "size: int = 3")
    assert "schedule" in repo.deploy()[f"deployment {repo.nightly}"]["kept"]
    assert schedules(prefect, repo.nightly) == [("0 9 1 1 *", None, True)]
    assert "size" in prefect.read_deployment(nightly.id).parameter_openapi_schema["properties"]


@pytest.mark.slow
def test_a_development_site_schedules_only_the_janitor_and_leaves_production_alone(repo, prefect):
    repo.deploy(site="blocks/dev.py")
    repo.edit(project.POOLS, "2Gi", "3Gi")
    assert repo.deploy()[f"pool {repo.pool}"]["action"] == "update"
    before = (
        prefect.read_deployment_by_name(repo.nightly),
        prefect.read_work_pool(repo.pool).base_job_template,
    )
    repo.edit(project.POOLS, "3Gi", "4Gi")
    repo.edit(project.JOB_VARIABLES, ":latest", ":mine")
    assert repo.deploy("--overwrite", site="blocks/dev.py")[f"pool {repo.pool}"]["kept_for"] == repo.site
    assert schedules(prefect, f"{repo.nightly}-dev") == [("0 4 1 1 *", "UTC", False)]
    assert schedules(prefect, f"seatrial-janitor/{repo.site}-dev") == [("*/15 * * * *", "UTC", True)]
    assert prefect.read_deployment(before[0].id).updated == before[0].updated
    assert prefect.read_work_pool(repo.pool).base_job_template == before[1]


@pytest.mark.slow
def test_an_obsolete_deployment_is_paused_and_named_until_it_is_deleted(repo, prefect):
    repo.deploy()
    nightly = prefect.read_deployment_by_name(repo.nightly)
    prefect.create_deployment_schedules(nightly.id, [(CronSchedule(cron="0 9 1 1 *"), True)])

    def active():
        return [is_active for *_, is_active in sorted(schedules(prefect, repo.nightly))]

    repo.edit("flows/example/smoke.py", '"nightly"', '"renamed"')
    assert "would pause its schedule" in repo.command("--dry-run")[1] and active() == [True, True]
    out = repo.command()[1]
    assert f"obsolete deployment {repo.nightly}" in out and "paused its schedule" in out
    assert active() == [False, False]
    assert repo.deploy()[f"deployment {repo.nightly}"]["changed"] == []

    repo.edit("flows/example/smoke.py", '"renamed"', '"nightly"')
    assert repo.deploy()[f"deployment renamed/{repo.site}"]["action"] == "obsolete"
    assert active() == [True, False]
    prefect.delete_deployment(prefect.read_deployment_by_name(f"renamed/{repo.site}").id)
    assert repo.deploy() == {}


def mount(repository, volume, path="/shared"):
    pod, container = " " * 12, " " * 16
    volumes = json.dumps([{"name": "v"} | volume])
    repository.edit(project.POOLS, f"{pod}containers:", f"{pod}volumes: {volumes}\n{pod}containers:")
    mounts = f"volumeMounts: [{{name: v, mountPath: {path}}}]"
    repository.edit(project.POOLS, f"{container}resources:", f"{container}{mounts}\n{container}resources:")


CLAIM = {"persistentVolumeClaim": {"claimName": "results"}}


@pytest.mark.parametrize(
    ("volume", "output", "history", "lost"),
    [
        (None, None, None, ["output", "history"]),
        (None, "gs://bucket", "/shared/history.db", ["history"]),
        (CLAIM, "/shared/output", "/shared/history.db", []),
        (CLAIM, "/shared-2", "/shared/../history.db", ["output", "history"]),
        ({"emptyDir": {}}, "/shared", "/shared/history.db", ["output", "history"]),
    ],
)
def test_a_store_that_would_end_with_the_flow_pod_is_refused(offline, volume, output, history, lost):
    site = Site(name="any", output=output, history=SqliteHistory(path=history))
    project.read_project(site)  # with no image, only a process worker can run it
    offline.edit(project.JOB_VARIABLES, "REGISTRY", "registry.example")
    if volume:
        mount(offline, volume)
    with pytest.raises(BadInput) if lost else nullcontext() as raised:
        project.read_project(site)
    assert re.findall(r"keeps its (\w+) on", str(raised and raised.value)) == lost


def test_a_site_on_s3_needs_the_extra_in_its_image(offline):
    def warnings():
        return [
            each
            for each in project.read_project(Site(name="any", output="s3://bucket")).warnings
            if "s3" in each
        ]

    assert "depend on `seatrial[s3] @" in warnings()[0]
    offline.edit("pyproject.toml", "seatrial @", "seatrial[s3] @")
    assert warnings() == []


def test_flows_that_run_as_processes_need_no_image(repo, prefect):
    pools = starter.files("team", "file:///unused", "slurm")[str(project.POOLS)]
    project.POOLS.write_text(pools.replace("\nslurm:", f"\n{repo.pool}:"))
    project.JOB_VARIABLES.unlink()
    assert repo.deploy()[f"pool {repo.pool}"]["action"] == "create"
    assert (prefect.read_work_pool(repo.pool).type, repo.deploy()) == ("process", {})
    findings = asyncio.run(doctor._prefect(asyncio.run(load_site("blocks/prod.py"))))
    assert [each.fix for each in findings if each.problem] == [
        f"start one with `prefect worker start --pool {repo.pool}`"
    ]


@pytest.mark.slow
def test_a_push_for_one_site_leaves_the_image_of_another(repo, prefect, registry):
    image, stores = (
        "registry.example/flows:latest",
        "output='/shared', history=SqliteHistory(path='/shared/h')",
    )
    repo.edit(project.JOB_VARIABLES, "REGISTRY", "registry.example")
    mount(repo, CLAIM)
    for file in ("blocks/prod.py", "blocks/dev.py"):
        repo.edit(file, "Local, Site", "Local, Site, SqliteHistory")
        repo.edit(file, "targets=", f"{stores}, endpoints={registry.endpoints}, targets=")
    status, _, err = repo.command()
    assert status == 2 and "push it before you deploy" in err

    first = registry.push(image)
    repo.deploy()
    repo.command("--write-yaml")
    second = registry.push(image)
    repo.deploy(site="blocks/dev.py")
    for name, digest in {repo.nightly: first, f"{repo.nightly}-dev": second}.items():
        assert prefect.read_deployment_by_name(name).job_variables["image"] == f"{image}@{digest}"
    assert f"{image}@{first}" in Path("prefect.yaml").read_text()
    findings = asyncio.run(doctor._prefect(Site.load(repo.site)))
    assert [finding.subject for finding in findings if finding.problem] == [f"work pool {repo.pool}"]


@pytest.mark.slow
def test_it_creates_the_tables_of_the_history(repo, bigquery, tmp_path, monkeypatch):
    (key := tmp_path / "key.json").write_text(json.dumps(bigquery.tokens.key))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(key))
    history = {"kind": "bigquery", "project": "sample", "dataset": bigquery.dataset}
    settings = f"history={history}, endpoints={{'bigquery.googleapis.com': {bigquery.url!r}}}"
    repo.edit("blocks/prod.py", "targets=", f"{settings}, targets=")
    for flags in (["--dry-run"], []):
        assert repo.deploy(*flags)[f"table sample.{bigquery.dataset}.job_history"]["action"] == "create"
    assert repo.deploy() == {}


def test_a_block_that_was_broken_in_the_ui_is_named_and_can_be_overwritten(repo, prefect):
    repo.deploy()
    edit_block(prefect, repo.site, lambda data: data.update(retrys=3))
    status, _, err = repo.command()
    assert status == 2 and "retrys" in err and "--overwrite" in err
    repo.deploy("--overwrite")
    assert Site.load(repo.site).retries == 2


def test_a_pool_that_it_did_not_write_is_not_taken_over(repo, prefect):
    prefect.create_work_pool(WorkPoolCreate(name=repo.pool, type="kubernetes"))
    assert repo.deploy()[f"pool {repo.pool}"]["kept"]
    assert prefect.read_work_pool(repo.pool).base_job_template == {}


@pytest.mark.slow
def test_plain_prefect_deploy_gives_the_same_and_keeps_a_pause(repo, prefect):
    repo.deploy()
    pause(prefect, f"seatrial-janitor/{repo.site}")
    prefect.delete_deployment(prefect.read_deployment_by_name(repo.nightly).id)
    assert repo.command("--write-yaml")[0] == 0
    # As on a terminal, where a prompt would meet the end of its input and fail.
    ended = subprocess.run(
        [sys.executable, "-m", "prefect", "deploy", "--all"],
        env=os.environ | {"PREFECT_CLI_PROMPT": "true"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert {name: (change["action"], change["kept"]) for name, change in repo.deploy().items()} == {
        f"deployment seatrial-janitor/{repo.site}": ("none", ["schedule.active"])
    }
    assert "stale" not in repo.command("--dry-run")[2]
    repo.edit("flows/example/smoke.py", "0 4", "0 5")
    assert "prefect.yaml is stale" in repo.command("--dry-run")[2]


def test_the_yaml_of_a_development_site_schedules_only_the_janitor(offline):
    assert offline.command("--write-yaml", site="blocks/dev.py")[0] == 0
    deployments = yaml.safe_load(Path("prefect.yaml").read_text())["deployments"]
    assert [d["entrypoint"] for d in deployments for each in d["schedules"] if each.get("active", True)] == [
        "flows/upkeep/janitor.py:janitor"
    ]


def test_a_suite_that_needs_parameters_is_deployed_without_a_schedule(offline):
    offline.edit("flows/example/smoke.py", "steps: int = 3", "steps: int")
    assert "a schedule cannot give steps" in offline.command("--write-yaml")[2]
    offline.edit("flows/example/smoke.py", 'cron="0 4 1 1 *", ', "")
    assert offline.command("--write-yaml")[0] == 0


@pytest.mark.parametrize(
    ("path", "old", "new", "message"),
    [
        ("flows/example/smoke.py", 'run="true"', 'run="true", target="locl"', "did you mean 'local'"),
        ("flows/example/smoke.py", "tags=", 'work_pool="gpu", tags=', "has no work pool 'gpu'"),
        (project.JOB_VARIABLES, "namespace:", "namspace:", "did you mean 'namespace'"),
        (project.JOB_VARIABLES, "namespace:", "[", "job-variables.yaml is not YAML"),
        (project.AUTOMATIONS, "posture: Reactive", "posture: Calm", "automations.yaml: 0.trigger"),
        (project.POOLS, "  variables:", "  vars:", "has no variables.properties"),
    ],
)
def test_bad_input_saves_nothing(repo, prefect, path, old, new, message):
    repo.edit(path, old, new)
    status, out, err = repo.command()
    assert (status, out) == (2, "")
    assert message in err
    with pytest.raises(ValueError, match="Unable to find"):
        Site.load(repo.site)


def test_it_warns_of_what_works_only_on_a_laptop(offline):
    offline.edit("flows/example/smoke.py", 'run="true"', 'run="true", secrets=["HELD", "LOOSE"]')
    warnings = "\n".join(project.read_project(Site(name="any", secrets={"HELD": "held"})).warnings)
    assert "secret LOOSE has no block" in warnings and "HELD" not in warnings
    assert "no real image" in warnings


@pytest.mark.parametrize(
    ("path", "detail", "status", "words"),
    [
        # Prefect's client knows the first two by their words, and raises errors of its own.
        ("/work_pools/", "Your plan does not support hybrid work pools.", 1, "hybrid work pools"),
        ("/deployments/", "You have reached the maximum number of deployments.", 1, "maximum number"),
        ("/automations/", "Missing scope.", 1, "role Developer"),
        ("/health", "Invalid key.", 2, "PREFECT_API_KEY"),
    ],
)
def test_a_refusal_of_the_cloud_is_explained(repo, monkeypatch, path, detail, status, words):
    def refuse(request):
        return httpx.Response(403, json={"detail": detail})

    def transport_for(client, url):
        return httpx.MockTransport(refuse) if url.path == f"/api{path}" else client._transport

    for client in (httpx.Client, httpx.AsyncClient):
        monkeypatch.setattr(client, "_transport_for_url", transport_for)
    ended, _, err = repo.command()
    assert (ended, words in err) == (status, True), err


def test_the_embedded_site_is_refused(repo):
    assert "embedded site cannot be deployed" in repo.command(site=None)[2]


@pytest.mark.slow
def test_a_profile_names_the_server_and_without_one_there_is_none(repo, prefect_url, tmp_path, monkeypatch):
    monkeypatch.delenv("PREFECT_API_URL")
    monkeypatch.setenv("PREFECT_PROFILES_PATH", str(tmp_path / "profiles.toml"))
    status, _, err = repo.command()
    assert status == 2 and "prefect cloud login" in err
    Path("profiles.toml").write_text(f'active = "mine"\n[profiles.mine]\nPREFECT_API_URL = "{prefect_url}"\n')
    assert repo.command("--dry-run")[0] == 0


def test_the_digest_and_bisect_are_not_required(offline):
    for name in ("digest", "bisect"):
        Path(f"flows/upkeep/{name}.py").unlink()
    without = project.read_project(Site(name="any"))
    assert [entry.flow.name for entry in without.entries] == [
        "nightly",
        "seatrial-janitor",
        "seatrial-revive",
    ]
    assert sum("there is no flows/upkeep" in warning for warning in without.warnings) == 2
