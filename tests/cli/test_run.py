import os
import signal
import socket
import sqlite3
import subprocess
from collections import Counter
from contextlib import closing
from xml.etree import ElementTree

import pytest

from tests.cli.helpers import finish, processes_in, start, strict_json, write_suite
from tests.helpers import wait_for
from tests.report.pages import shown_on


def task_states(folder):
    with closing(sqlite3.connect(folder / "home" / "prefect" / "prefect.db")) as database:
        query = "select state_type from task_run where name like 'validate_metrics%'"
        return Counter(state for (state,) in database.execute(query))


@pytest.mark.slow
def test_the_demo_is_green_on_a_first_start_that_it_shares_with_another_run(first_start):
    demo = first_start["demo"]
    assert demo["status"] == 0, demo
    lines = demo["out"].splitlines()
    assert [line.split()[:2] for line in lines[1:5]] == [
        [phase, f"tiny-lm-{name}"] for name in ("pinned", "stable") for phase in ("running", "passed")
    ]
    assert lines[-3] == "demo: 2 passed"
    assert lines[-2].endswith("seatrial ui")
    page = first_start["folder"] / "home" / "demo-report.html"
    assert lines[-1] == f"Report: {page.as_uri()}"
    assert "<title>No new failures; 2 passed " in page.read_text()
    assert "\x1b" not in demo["out"]
    assert all(line.startswith("Setting up") for line in demo["err"].splitlines())


def test_json_is_alone_on_stdout_though_the_suite_prints(first_start):
    sample = first_start["sample"]
    document = strict_json(sample["out"])
    assert (sample["status"], document["suite"], document["passed"]) == (1, "sample", False)
    assert [(test["id"], test["verdict"]) for test in document["tests"]] == [
        ("[red]<a>", "failed"),
        ("next", "skipped"),
        ("fine", "passed"),
    ]
    assert "noise" in sample["err"]
    assert "  | [/b] last words\n" in sample["err"]
    assert "\x1b" not in sample["err"]


def test_junit_is_written(first_start):
    suite = ElementTree.parse(first_start["folder"] / "reports" / "junit.xml").find("testsuite")
    assert [suite.get(count) for count in ("tests", "failures", "errors")] == ["3", "1", "1"]


def test_nothing_beyond_loopback_is_reached(first_start):
    assert set((first_start["folder"] / "hosts").read_text().split()) - {"::1"} == {"127.0.0.1"}


def test_the_server_keeps_the_last_task_and_is_gone_at_exit(first_start, migrated):
    assert first_start["left"] == []
    # A copy, since opening a database makes and removes files beside it, which other tests are copying.
    assert task_states(migrated) == {"COMPLETED": 4}


@pytest.mark.parametrize(
    "number",
    [signal.SIGINT, *(pytest.param(n, marks=pytest.mark.slow) for n in (signal.SIGTERM, signal.SIGHUP))],
)
def test_a_stopped_run_is_reported_and_leaves_no_process(migrated, number):
    write_suite(
        migrated,
        f"""
        yield Test(name="quick", run="true")
        yield Test(name="long", run="cd '{migrated}'; touch started; sleep 600", after=["quick"])
        yield Test(name="never", run="true", after=["long"])
        """,
    )
    process = start(migrated, "run", "sample", "--json")
    wait_for((migrated / "started").exists, "the workload")
    os.killpg(process.pid, number)
    ended = finish(process)
    assert ended["status"] == 1, ended
    assert [test["verdict"] for test in strict_json(ended["out"])["tests"]] == ["passed", *["cancelled"] * 2]
    assert "Traceback" not in ended["err"]
    assert processes_in(migrated) == []


def test_bad_input_is_refused_without_waiting_for_the_server(tmp_path):
    write_suite(tmp_path, 'yield Test(name="a", run="true", secrets=["ABSENT"], target="locl")')
    (tmp_path / "home" / "prefect").mkdir(parents=True)
    os.mkfifo(tmp_path / "home" / "prefect" / "migration.lock")  # so this server never gets ready
    ended = finish(start(tmp_path, "run", "sample", "--json"))
    assert (ended["status"], ended["out"]) == (2, "")
    assert "ABSENT" in ended["err"]
    assert "did you mean 'local'?" in ended["err"] and "--site blocks/prod.py" in ended["err"]
    assert processes_in(tmp_path) == []


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.long
def test_a_hundred_tests_pass_five_times_running(tmp_path):
    write_suite(tmp_path, 'yield from (Test(name=f"t{n}", run="true") for n in range(100))')
    for _ in range(5):
        ended = finish(start(tmp_path, "run", "sample", "--json"))
        assert ended["status"] == 0, ended["err"]
        assert [test["attempts"] for test in strict_json(ended["out"])["tests"]] == [1] * 100
        assert "warning" not in ended["err"]
    assert task_states(tmp_path) == {"COMPLETED": 500}


@pytest.mark.slow
def test_the_demo_really_diverges_when_asked(migrated):
    ended = finish(start(migrated, "demo", "--diverge", "--json", SEATRIAL_SITE="never-loaded"))
    pinned, stable = strict_json(ended["out"])["tests"]
    assert (ended["status"], pinned["verdict"], stable["verdict"]) == (1, "passed", "failed")
    assert 1 < pinned["metrics"]["learning/loss"] < 2.2
    assert (stable["cause"], stable["metrics"]["learning/loss"]) == ("numerics", "NaN")
    shown = shown_on(migrated / "home" / "demo-report.html")[0]
    assert (shown["id"], shown["curves"][0]["limits"]) == ("tiny-lm-stable", {"at most": 2.2})
    assert shown["commands"][-1][1] == "seatrial ui"


@pytest.mark.slow
def test_a_second_ctrl_c_does_not_cut_the_cleanup_short(migrated):
    script = f"cd '{migrated}'; trap 'touch stopping' TERM; touch started; while :; do sleep 0.05 || :; done"
    write_suite(migrated, f'yield Test(name="stubborn", run={script!r})')
    process = start(migrated, "run", "sample", "--json")
    wait_for((migrated / "started").exists, "the workload")
    os.killpg(process.pid, signal.SIGINT)
    wait_for((migrated / "stopping").exists, "the delete to begin")
    for _ in range(3):
        os.killpg(process.pid, signal.SIGINT)
        assert "Still deleting" in next(line for line in process.stderr if "Still" in line or "Trace" in line)
    ended = finish(process)
    assert (ended["status"], strict_json(ended["out"])["tests"][0]["verdict"]) == (1, "cancelled")
    assert len(list(migrated.glob("home/output/sample/*.result.json"))) == 1
    assert processes_in(migrated) == []


@pytest.mark.slow
def test_a_run_by_hand_on_a_production_site_is_a_trial_unless_recorded(tmp_path, prefect_url):
    write_suite(tmp_path, 'yield Test(name="a", run="true")')
    (tmp_path / "prod.py").write_text("from seatrial import Site\nsite = Site(name='prod', production=True)")

    def git(*arguments):
        command = ["git", "-c", "user.name=team", "-c", "user.email=team@example.com", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, text=True).strip()

    def run(*flags):
        arguments = ("run", "sample", "--site", "prod.py", "--json", *flags)
        [test] = strict_json(finish(start(tmp_path, *arguments, PREFECT_API_URL=prefect_url))["out"])["tests"]
        assert test["started_by"].endswith(f"@{socket.gethostname()}")
        return test["trial"], test["commit"], test["dirty"]

    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "Add a suite")
    assert run("--record") == (False, git("rev-parse", "HEAD"), False)
    write_suite(tmp_path, 'yield Test(name="a", run="echo edited")')
    assert run() == (True, git("rev-parse", "HEAD"), True)
