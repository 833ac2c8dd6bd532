"""What only a site with S3 and PostgreSQL has."""

import json

import pytest

from tests.deployed.installation import SITE

pytestmark = [pytest.mark.slow, pytest.mark.only_on("kubernetes")]


def test_a_test_writes_to_s3_the_digest_reports_it_and_no_secret_shows(deployed, desk):
    run = deployed.start("uploading")
    state = run.ended()
    assert state.is_completed(), state.message
    result = run.results["upload"]
    assert (result.metrics, len(desk.starts)) == ({"loss": 2.5}, 2)
    digest = deployed.start("seatrial-digest").ended()
    assert digest.is_completed() and "(s3://" in digest.message, digest.message

    log = deployed.read(result.log)
    assert "AWS_SECRET_ACCESS_KEY=" in log and "HISTORY_URL" not in log
    shown = [log, list(desk.created.values()), deployed.cluster.list("Job"), deployed.cluster.list("Pod")]
    shown += [deployed.api.post(f"/{what}/filter").json() for what in ("logs", "deployments", "work_pools")]
    for secret in (deployed.s3.env["AWS_SECRET_ACCESS_KEY"], deployed.blocks["history-url"]):
        assert secret not in json.dumps(shown)


def test_doctor_finds_all_well_and_asks_nothing_of_google(deployed, desk):
    for flow in deployed.scheduled:
        deployed.set_schedule(flow, active=flow == "seatrial-janitor")
    try:
        said = deployed.command("seatrial", "doctor", "--site", f"blocks/{SITE}.py")
    finally:
        deployed.set_schedule("seatrial-janitor", active=False)
    assert "All is well" in said and "target cluster: manifests" in said
    grants = deployed.command("seatrial", "doctor", "--grants", "--site", f"blocks/{SITE}.py")
    assert "rolebinding" in grants and "gcloud" not in grants and "ACCOUNT" not in grants
