"""Whole stores, as commits 14e28e7 and a39acc2 wrote them in /srv/sample, still open and can be retried."""

import datetime as dt
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from prefect import states
from prefect.flow_engine import run_flow_async

from seatrial import Result, Site
from seatrial.engine.progress import on_progress
from seatrial.flows.discover import find_suites
from seatrial.history.nights import SuiteStart
from seatrial.plan.build import make_plan, prepare
from seatrial.records.hardware import Kept
from seatrial.records.run_record import Entry, Header
from seatrial.report.build import write_page
from seatrial.spec.workload import Workload
from tests.cli.conftest import seatrial  # noqa: F401
from tests.test_promises import STORED, without_additions

of_a39acc2 = pytest.mark.parametrize("store", ["store-2"], indirect=True)


@pytest.fixture
def store(request, tmp_path, monkeypatch):
    shutil.copytree(STORED / getattr(request, "param", "store-1"), tmp_path, dirs_exist_ok=True)
    for file in tmp_path.rglob("*.json"):
        file.write_text(file.read_text().replace("/srv/sample", str(tmp_path)))
    with closing(sqlite3.connect(tmp_path / "home/history.db")) as database, database:
        database.execute("UPDATE results SET result = replace(result, '/srv/sample', ?)", [str(tmp_path)])
    monkeypatch.chdir(tmp_path)


def test_its_history_logs_and_report_open(store, seatrial, tmp_path):  # noqa: F811
    site = Site(name="embedded")
    results = site.open_history().read(since=dt.date.min)
    assert len(results) == 4
    for result in results:
        then = json.loads(Path(result.output, "result.json").read_text())
        assert without_additions(result.model_dump(mode="json"), then) == then
    assert seatrial("logs", "train", "--days", "36500")[1] == "step 1 loss 3\nstep 2 loss 2\n"
    assert "no data yet" in seatrial("quarantine")[1]
    write_page(site, str(tmp_path / "report.html"), results)
    assert "ValueError: no data" in (tmp_path / "report.html").read_text()
    assert "cannot be read" not in (tmp_path / "report.html").read_text()


async def retried(prefect, tmp_path):
    """Return the state of the stored run after a Retry, and its results."""
    [suite] = find_suites("nightly")
    id, news = prefect.create_flow_run(suite).id, []
    [record] = [file.parent for file in tmp_path.glob("home/output/records/*/run.json")]
    record.rename(record.with_name(str(id)))
    outputs = {}
    for file in tmp_path.glob("home/output/records/*/tests/*.json"):
        file.write_text(file.read_text().replace(record.name, str(id)))
        entry = json.loads(file.read_text())
        outputs[entry["result"]["output"]] = Workload.model_validate(entry["workload"]).output
    for old, new in outputs.items():  # their names hold a fingerprint of the run's id
        Path(old).rename(new)
        for file in tmp_path.glob("home/output/records/*/tests/*.json"):
            file.write_text(file.read_text().replace(old, new))
    for state in (states.Running(), states.Failed(), states.AwaitingRetry()):
        prefect.set_flow_run_state(id, state, force=True)
    on_progress.set(news.append)
    state = await run_flow_async(suite, prefect.read_flow_run(id), {}, return_type="state")
    return state, {each.id: each.result for each in news if each.result}


async def test_a_retry_keeps_its_passes_and_uses_its_golden_curve_and_quarantine(store, prefect, tmp_path):
    state, results = await retried(prefect, tmp_path)
    found = {id: (result.verdict, result.attempts) for id, result in results.items()}
    assert found == {
        "train": ("passed", 1),
        "plain": ("passed", 1),
        "curve": ("passed", 2),
        "broken": ("failed", 2),
    }
    assert state.is_completed()


@of_a39acc2
async def test_all_of_a39acc2_opens_whole_with_the_same_fingerprints(store, tmp_path):
    site, [suite] = Site(name="embedded"), find_suites("nightly")
    models = {"tests": Entry, "kept": Kept, "starts": SuiteStart, "run.json": Header, "result.json": Result}
    files = [
        (file, model)
        for name, model in models.items()
        for file in tmp_path.rglob("*.json")
        if name in file.parts
    ]
    assert len(files) == 14
    for file, model in files:
        then = json.loads(file.read_text())
        assert without_additions(model.model_validate(then).model_dump(mode="json"), then) == then
    stored = {result.id: result.definition for result in site.open_history().read(since=dt.date.min)}
    assert stored == {test.id: test.fingerprint for test in make_plan(suite.definition, site, {}).tests}
    plan, _ = await prepare(suite.definition, site, {"failed": True, "only": "broken"})
    assert [test.id for test in plan.tests] == ["convert", "broken"]


@of_a39acc2
async def test_a_run_of_a39acc2_is_retried(store, prefect, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "not-a-real-token")
    monkeypatch.setenv("FIXED", "yes")
    _, results = await retried(prefect, tmp_path)
    assert {id: (result.verdict, result.attempts, result.flaky) for id, result in results.items()} == {
        "convert": ("passed", 1, False),
        "train": ("passed", 1, False),
        "table": ("passed", 1, False),
        "again": ("failed", 2, False),
        "broken": ("passed", 2, True),
    }
    assert Path(results["broken"].log).read_text() == "weights\n"
