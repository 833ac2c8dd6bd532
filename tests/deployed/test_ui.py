"""Both of Prefect's UIs in Chromium, on the repository that `init` writes and a process worker."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

from seatrial import Site
from tests.deployed.servers import PREFECT, DeadEnd, PrefectServer, Process, serving
from tests.deployed.test_retry import browser_page
from tests.helpers import wait_for

pytestmark = pytest.mark.slow
both_uis = pytest.mark.parametrize("ui", ["", "/v2"], ids=["older", "newer"])

HEADLINE = (
    "ValueError: <b>*one*</b> `a|b` of __init__ in /usr/lib/python3/jax/_src/pxla.py, " + "and more " * 8
)
SITE = """
from seatrial import Local, Site
site = Site(name="team", retries=0, targets={"local": Local(), "one": Local(capacity=1)})
"""
SUITES = f"""
from seatrial import Test, suite

@suite(team="team")
def red():
    yield Test(name="maxtext-llama2-7b-int8-convergence-v5p-128", run="echo '{HEADLINE}'; exit 1")
    yield Test(name="fine", run="true")
    yield Test(name="left-out", run="true")

@suite(team="team")
def queue():
    for name in "abc":
        yield Test(name=name, run="sleep 600", target="one")
"""


class Team:
    def __init__(self, folder, env, url, api):
        self.folder, self.env, self.url, self.api = folder, env, url, api

    def seatrial(self, *arguments):
        command = [sys.executable, "-m", "seatrial", *arguments]
        ended = subprocess.run(command, cwd=self.folder, env=self.env, capture_output=True, text=True)
        return ended.stdout + ended.stderr

    def post(self, path, **body):
        return self.api.post(path, json=body).raise_for_status().json()

    def block(self):
        return self.api.get("/block_types/slug/seatrial-site/block_documents/name/team").json()

    def deployment(self, suite):
        return self.api.get(f"/deployments/name/{suite}/team").json()["id"]

    def start(self, suite, **parameters):
        return self.post(f"/deployments/{self.deployment(suite)}/create_flow_run", parameters=parameters)[
            "id"
        ]

    def set_state(self, id, type, name=None):
        self.post(f"/flow_runs/{id}/set_state", state={"type": type, "name": name})

    def wait(self, id, type, tries=1):
        def has_ended():
            run = self.api.get(f"/flow_runs/{id}").json()
            return (run["state_type"], run["run_count"]) == (type, tries)

        wait_for(has_ended, f"try {tries} to be {type}", 240)


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    home = tmp_path_factory.mktemp("ui")
    (folder := home / "team").mkdir()
    with serving(DeadEnd()) as dead_end:
        env = dead_end.env | {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "HOME": str(home)}
        with PrefectServer(home, env) as server, httpx.Client(base_url=server.url, timeout=60) as api:
            env = env | {"PREFECT_API_URL": server.url, "PREFECT_WORKER_QUERY_SECONDS": "1"}
            team = Team(folder, env, server.ui_url, api)
            team.seatrial("init")
            (folder / "blocks/prod.py").write_text(SITE)
            (folder / "flows/example/smoke.py").write_text(SUITES)
            server.wait_until_ready()
            assert "created site team" in team.seatrial("deploy", "--site", "blocks/prod.py")
            worker = Process(
                [*PREFECT, "worker", "start", "--pool", "local"], env, folder, home / "worker.log"
            )
            server.callback(worker.terminate)
            yield team


@pytest.fixture
def page():
    with browser_page() as page:
        yield page


def open_form(team, page, ui):
    page.goto(f"{team.url}{ui}/blocks/block/{team.block()['id']}/edit")
    expect(page.get_by_text("How long the janitor spares a workload")).to_be_visible()


def save(page):
    page.get_by_role("button", name="Save").click()
    page.wait_for_url(lambda url: not url.endswith("/edit"))


@both_uis
def test_the_form_takes_30m_and_loses_nothing_else(team, page, ui):
    before = Site.model_validate(team.block()["data"])
    open_form(team, page, ui)
    page.locator("textarea").nth(-1 if ui else -2).fill("30m")
    save(page)
    assert Site.model_validate(team.block()["data"]).model_dump() == before.model_dump() | {
        "janitor_grace": timedelta(minutes=30)
    }
    assert "red: 3 tests" in team.seatrial("plan", "red", "--site", "team")
    assert "janitor_grace" in team.seatrial("deploy", "--site", "blocks/prod.py", "--overwrite")


def test_what_a_stray_comma_deletes_is_refused_and_restored(team, page):
    before = team.block()["data"]
    open_form(team, page, "/v2")  # the older form refuses to save it
    expect(editors := page.locator(".cm-content")).to_have_count(4)  # they load late
    for editor in editors.all():
        editor.click()
        page.keyboard.press("Control+End")
        page.keyboard.type(",")
    save(page)
    refusal = team.seatrial("plan", "red", "--site", "team")
    assert "has lost its" in refusal and "targets" in refusal and "notify" in refusal
    said = team.seatrial("deploy", "--site", "blocks/prod.py")
    assert "kept" not in said and "obsolete" not in said
    assert team.block()["data"] == before


@both_uis
def test_the_help_for_only_keeps_its_asterisks(team, page, ui):
    page.goto(f"{team.url}{ui}/deployments/deployment/{team.deployment('red')}/run")
    expect(page.get_by_text("*int8*, *grain*").first).to_be_visible()


def test_two_retries_leave_one_list_of_results_that_fits(team, page, tmp_path):
    id = team.start("red", only="maxtext*, fine\n", keep="5m")
    for tries in (1, 2, 3):
        team.wait(id, "FAILED", tries)
        if tries < 3:
            team.set_state(id, "SCHEDULED", "AwaitingRetry")
    [artifact] = team.post("/artifacts/filter", flow_runs={"id": {"any_": [id]}})
    assert artifact["description"] == "1 failed, 1 passed; hardware is kept for 1 test"
    for ui in ("", "/v2"):
        page.goto(f"{team.url}{ui}/artifacts/artifact/{artifact['id']}")
        row = page.get_by_role("listitem").filter(has_text="ValueError")
        expect(row).to_contain_text(f"128: exited 1: {HEADLINE.strip()}")
        expect(row).to_contain_text("Its hardware is kept until")
        page.screenshot(path=tmp_path / f"results{ui[1:]}.png")
        assert row.evaluate("row => row.scrollWidth <= row.clientWidth")
        assert row.evaluate("row => row.getBoundingClientRect().right <= innerWidth")


def test_a_queued_message_is_refreshed_and_a_cancel_ends_the_log_with_no_error(team):
    id = team.start("queue")

    def states():
        found = team.post("/flow_runs/filter", flow_runs={"parent_flow_run_id": {"any_": [id]}})
        return {
            run["name"]: run["state"]["message"] if run["state_name"] == "Queued" else "" for run in found
        }

    def with_message(text):
        return [name for name, message in states().items() if text in message]

    [second] = wait_for(lambda: with_message("held by"), "a test to wait for room", 240)
    [third] = wait_for(lambda: with_message("behind other tests"), "a test to wait behind it")
    [first] = states().keys() - {second, third}
    team.seatrial("cancel", first, "--site", "team")
    wait_for(lambda: with_message(f"held by queue/{second}") == [third], "the message to change", 120)

    team.set_state(id, "CANCELLING")
    team.wait(id, "CANCELLED")
    logs = team.post("/logs/filter", logs={"flow_run_id": {"any_": [id]}})
    assert any("The run was stopped" in log["message"] for log in logs)
    assert [log["message"] for log in logs if log["level"] >= 40] == []
