"""This repository's own prefect.yaml and deployments/."""

import asyncio
import base64
import json
import os
import re
import subprocess
from dataclasses import replace
from pathlib import Path
from uuid import uuid4

import pytest
import yaml
from prefect.client.schemas.objects import FlowRun
from prefect.server.events.schemas.automations import EventTrigger
from prefect.server.events.schemas.events import ReceivedEvent

from seatrial.deploy.apply import merge
from seatrial.deploy.project import (
    PREFECT_YAML,
    read_automations,
    read_project,
    render_yaml,
    suite_tag,
)
from tests.programs import program

ROOT = Path(__file__).parents[2]


@pytest.fixture
def project(monkeypatch):
    monkeypatch.chdir(ROOT)
    from blocks.prod import site

    return read_project(site)


def test_prefect_yaml_is_current(project):
    fix = "run: seatrial deploy --site blocks/prod.py --write-yaml"
    without_digests = re.sub(r"@sha256:\w+", "", PREFECT_YAML.read_text())
    assert yaml.safe_load(without_digests) == yaml.safe_load(render_yaml(project)), fix


@pytest.mark.parametrize("pool", ["tpu", "gpu"])
def test_the_worker_makes_a_small_pod_that_comes_back(project, prefect, pool):
    from prefect_kubernetes.worker import KubernetesWorkerJobConfiguration

    values = project.job_variables | {"env": {"MINE": "1"}}
    job = asyncio.run(KubernetesWorkerJobConfiguration.from_template_and_values(project.pools[pool], values))
    job.prepare_for_flow_run(FlowRun(flow_id=uuid4(), name="run"))
    [container] = job.job_manifest["spec"]["template"]["spec"]["containers"]
    env = {each["name"]: each["value"] for each in container["env"]}
    assert env["PREFECT_FLOW_RUN_EXECUTE_SIGTERM_BEHAVIOR"] == "reschedule"
    assert (env["MINE"], env["DO_NOT_TRACK"], env["PREFECT_CLIENT_MAX_RETRIES"]) == ("1", "1", "10")
    assert container["image"] == values["image"]
    assert job.namespace == job.job_manifest["metadata"]["namespace"] == values["namespace"]
    assert container["resources"] == {
        "requests": {"cpu": "500m", "memory": "2Gi"},
        "limits": {"memory": "2Gi"},
    }


def test_a_process_worker_finds_the_flows_in_its_own_folder(project, prefect):
    from prefect.workers.process import ProcessJobConfiguration

    template, values = project.pools["tpu"], project.job_variables
    job = asyncio.run(ProcessJobConfiguration.from_template_and_values(template, values))
    assert job.working_dir.resolve() == ROOT.resolve()


@pytest.mark.parametrize(
    ("tag", "role", "covered"),
    [
        (suite_tag("prod"), "deployment", True),
        (suite_tag("prod"), "task-run", False),  # a subflow
        (suite_tag("prod-2"), "deployment", False),
        ("upkeep", "deployment", False),
    ],
)
def test_automations_cover_only_the_runs_of_the_sites_suites(monkeypatch, tag, role, covered):
    monkeypatch.chdir(ROOT)
    event = ReceivedEvent(
        id=uuid4(),
        occurred="2026-01-01T00:00:00Z",
        event="prefect.flow-run.Crashed",
        resource={"prefect.resource.id": f"prefect.flow-run.{uuid4()}"},
        related=[
            {"prefect.resource.id": f"prefect.tag.{tag}", "prefect.resource.role": "tag"},
            {"prefect.resource.id": f"prefect.{role}.{uuid4()}", "prefect.resource.role": role},
        ],
    )
    triggers = [
        EventTrigger(**each.trigger.model_dump(mode="json")) for each in read_automations("prod", uuid4())
    ]
    assert [trigger.covers(event) for trigger in triggers] == [covered, covered]


def test_the_digest_and_bisect_are_deployed(project):
    crons = {entry.flow.name: entry.cron for entry in project.entries if entry.parameters == {"site": "prod"}}
    assert (crons["seatrial-digest"], crons["seatrial-bisect"]) == ("0 14 * * *", None)


def test_plain_prefect_deploy_schedules_the_janitor_on_any_site(project):
    trial = replace(project, site=project.site.model_copy(update={"production": False}))
    deployments = yaml.safe_load(render_yaml(trial))["deployments"]
    active = [
        each["entrypoint"] for each in deployments for cron in each["schedules"] if cron.get("active", True)
    ]
    assert active == ["flows/upkeep/janitor.py:janitor"]


@pytest.mark.parametrize("end", ["", "\n", "\r\n"])
def test_the_manuals_command_keeps_a_newline_out_of_the_api_key(tmp_path, end):
    [command] = re.findall(
        r".*kubectl create secret generic prefect.*", (ROOT / "docs/deploying.md").read_text()
    )
    (tmp_path / "FILE_WITH_THE_KEY").write_bytes(f"pnu_key{end}".encode())
    env = {
        "PATH": f"{Path(program('kubectl')).parent}:{os.defpath}",
        "NAMESPACE": "any",
        "HOME": str(tmp_path),
    }
    made = subprocess.check_output(
        ["bash", "-c", f"{command} --dry-run=client -o json"], cwd=tmp_path, env=env
    )
    assert base64.b64decode(json.loads(made)["data"]["key"]) == b"pnu_key"


def test_a_token_in_place_of_a_blocks_name_is_in_no_change():
    wanted = {"secrets": {"A": "token"}, "gcp_credentials": "token", "targets.new": {"credentials": "token"}}
    changed = merge(wanted, {}, {}, overwrite=False).changed
    assert (len(changed), "token" in str(changed)) == (3, False)
