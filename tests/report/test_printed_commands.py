"""Every command that is printed for a result runs as printed, in a shell that knows nothing of the site."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path
from uuid import uuid4

import httpx
import pytest
from playwright.sync_api import expect

from seatrial import Site
from seatrial.flows.digest import publish
from tests.cli.helpers import processes_in
from tests.deployed.test_retry import browser_page
from tests.engine.running import subflows
from tests.engine.webhook import webhook
from tests.helpers import kill_all
from tests.report.pages import nights

SUITE = """
from seatrial import *

SPEED = [LogPattern(r"step (?P<step>\\d+) speed (?P<speed>\\d+)")]

@suite(team="testing")
def nightly():
    run = "echo step 1 speed 40"
    yield Test(name="it's slow", run=run, metrics=SPEED, checks=[NoRegression("speed", better="higher")])
    yield Test(name="-curve", run=run, metrics=SPEED, checks=[Golden("speed", "flows/speed.json")])
"""


@pytest.mark.parametrize(
    ("id", "words"),
    [
        ("a b", "logs 'a b' --suite=-s --site prod"),
        ("-f", "logs --suite=-s --site prod -- -f"),
    ],
)
def test_no_name_is_taken_for_a_flag(id, words):
    assert Site(name="prod").command("logs", id, suite="-s", run=None) == f"seatrial {words}"


@pytest.mark.parametrize(
    ("url", "kind", "words"),
    [
        ("gs://b/a b.html", "link", "https://storage.cloud.google.com/b/a%20b.html"),
        ("s3://b/a b.html", "markdown", "\n    aws s3 cp 's3://b/a b.html' report.html\n"),
    ],
)
@pytest.mark.filterwarnings("ignore:Artifact creation outside")
async def test_the_digest_links_only_to_what_a_browser_opens(prefect, url, kind, words):
    site = Site(name=f"s{uuid4().hex[:8]}")
    await publish(site, url, "The report", "1 passed")
    [artifact] = [each for each in prefect.read_artifacts() if each.key == f"seatrial-report-{site.name}"]
    assert words in artifact.data and ("](" in artifact.data) == (kind == "link")


@pytest.fixture
def shell(tmp_path, home):
    """Runs a line in the repository that `init` writes, and returns its output."""
    (folder := tmp_path / "acme").mkdir()
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"

    def shell(line, status=0, typed=""):
        ended = subprocess.run(["sh", "-c", line], cwd=folder, capture_output=True, text=True, input=typed)
        assert ended.returncode == status, (line, ended.stdout, ended.stderr)
        return ended.stdout

    shell("seatrial init")
    shell.folder = folder
    yield shell
    kill_all(processes_in(tmp_path))


def in_the_report(page, folder):
    page.goto((folder / "report.html").as_uri())
    expect(page.locator("code").first).to_be_visible()
    return page.locator("code").all_inner_texts()


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("given_as", ["file", "block"])
def test_those_of_the_terminal_a_notification_and_the_report(prefect, prefect_url, shell, given_as):
    os.environ.update(PREFECT_API_URL=prefect_url, PREFECT_UI_URL="http://127.0.0.1:4200")
    (shell.folder / "flows" / "nightly.py").write_text(SUITE)
    with webhook(shell.folder / "blocks") as hook:
        site = os.path.relpath(hook.file, shell.folder)
        if given_as == "block":
            hook.site.save(site := hook.site.name, _sync=True)
            Path(hook.file).unlink()
        for night in nights("it's slow", "...... ", suite="nightly", site=hook.site.name):
            hook.site.open_history().record(night)
        terminal = shell(f"SEATRIAL_SITE={site} seatrial run nightly --keep 10m", status=1)
        [message] = hook.take()
    shell(f"SEATRIAL_SITE={site} seatrial report")
    with browser_page() as page:
        reported = in_the_report(page, shell.folder)
        links = [link.get_attribute("href") for link in page.get_by_role("link", name="Prefect").all()]

    [run_id] = re.findall(r"This run in Prefect's UI: .*/(\S+)", terminal)
    own = {f"http://127.0.0.1:4200/runs/flow-run/{run.id}" for run in subflows(prefect, run_id)}
    assert set(links) == own == set(re.findall(r"http://\S+", message))

    printed = set(re.findall(r"`(seatrial [^`]+)`", terminal))
    sent = set(re.findall(r"'(seatrial .+?)'`?$", message, re.MULTILINE))
    assert len(sent) == 2 and sent < printed
    for enter in re.findall(r"To enter it:\n +(.+)", terminal):
        assert "entered" in shell(enter, typed="echo entered\n")
    said = sorted((command.split()[1], shell(command)) for command in printed | set(reported))
    assert [name for name, _ in said] == ["accept", "cancel", "cancel", "golden", "logs", "logs"]
    assert "baseline of speed is now 40" in said[0][1] and said[-1][1] == "step 1 speed 40\n"
    assert json.loads(shell(f"seatrial status --json --site {site}")) == []
    assert len(list(Path(hook.site.output_root).glob("records/*/released/*.json"))) == 2
    shell(f"seatrial run nightly --site {site}")


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_those_of_a_trial_on_the_embedded_server(shell):
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", 4200))
        except OSError:
            pytest.skip("another program has the port of `seatrial ui`")
    smoke = shell.folder / "flows/example/smoke.py"
    shell("seatrial run smoke --site blocks/prod.py --record")
    smoke.write_text(smoke.read_text().replace("4 - step", "9 - step"))
    terminal = shell("seatrial run smoke --site blocks/prod.py --label rc1", status=1)
    shell("seatrial report --site blocks/prod.py --label rc1")
    with browser_page() as page:
        log, ui = in_the_report(page, shell.folder)
        assert "step 3 loss 6" in shell(log)  # and not the night's own
        assert f"UI: {ui}\n" in terminal
        with subprocess.Popen(ui.split(), cwd=shell.folder, stdout=subprocess.PIPE, text=True) as server:
            try:
                password = next(line for line in server.stdout if "password" in line).split()[-1]
                link = page.get_by_role("link", name="Prefect").get_attribute("href")
                assert page.goto(link).ok
                api = link.replace("/runs/flow-run/", "/api/flow_runs/")
                assert "loss-falls" in httpx.get(api, auth=tuple(password.split(":"))).json()["name"]
            finally:
                server.send_signal(signal.SIGINT)
