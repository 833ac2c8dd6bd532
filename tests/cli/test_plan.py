from datetime import timedelta

import pytest

from seatrial import Local, Site, Test
from seatrial.records.silences import add_pass
from seatrial.testing.contract import workload_of
from tests.cli.helpers import finish, start, strict_json, write_suite
from tests.report.pages import nights

CHAIN = """
first = Test(name="[b]first", run="true", image="image:{date}", env={"N": str(steps), "D": "{date}"})
yield first
yield first.replace(name="second", needs=[first], secrets=["NOT_SET"])
yield Test(name="third", run="true")
"""


def test_json_lists_the_selected_tests_as_written(seatrial, tmp_path, home):
    write_suite(tmp_path, CHAIN, arguments="steps: int = 1")
    status, out, _ = seatrial("plan", "sample", "-k", "sec*", "-p", "steps=7", "--json")
    first, second = strict_json(out)
    assert (status, first["id"]) == (0, "[b]first")
    assert second == {
        "suite": "sample",
        "team": "team",
        "cron": None,
        "id": "second",
        "target": "local",
        "accelerator": None,
        "replicas": 1,
        "image": "image:{date}",
        "timeout_minutes": 60,
        "after": [],
        "needs": ["[b]first"],
        "env": {"N": "7", "D": "{date}"},
        "secrets": ["NOT_SET"],
        "run": "true",
    }
    assert not home.exists()


def test_the_table_lists_every_suite(seatrial, tmp_path):
    write_suite(tmp_path, CHAIN, arguments="steps: int = 1")
    write_suite(tmp_path, 'yield Test(name="lone", run="echo {date}")', name="other")
    status, out, err = seatrial("plan")
    assert status == 0
    assert "other: 1 test, team team, no schedule" in out
    assert ["second", "local", "1", "1h00m", "[b]first"] in [line.split() for line in out.splitlines()]
    assert "SEATRIAL_DATE" in err


def test_manifests_are_filled_in(seatrial, tmp_path):
    write_suite(tmp_path, CHAIN, arguments="steps: int = 1")
    _, out, _ = seatrial(
        "plan", "sample", "--manifests", "-k", "third", "-k", "*first", "-p", "date=2026-01-02"
    )
    assert list(strict_json(out)) == ["[b]first", "third"]
    assert '"D": "2026-01-02"' in out


def test_the_problems_of_all_suites_come_at_once(seatrial, tmp_path):
    write_suite(tmp_path, 'yield Test(name="a", run="true", timeout=5)', name="one")
    write_suite(tmp_path, 'yield Test(name="b", run="if")', name="two")
    status, out, err = seatrial("plan", "--json")
    assert (status, out) == (2, "")
    assert "error: one: test 'a'" in err
    assert "error: two: test 'b'" in err


@pytest.mark.slow
def test_a_saved_site_is_found_on_the_server_of_a_profile(tmp_path, prefect, prefect_url):
    Site(name="by-profile", targets={"there": Local()}).save("by-profile", overwrite=True)
    write_suite(tmp_path, 'yield Test(name="a", run="true", target="there")')
    (tmp_path / "profiles.toml").write_text(
        f'active = "a"\n[profiles.a]\nPREFECT_API_URL = "{prefect_url}"\n'
    )
    ended = finish(start(tmp_path, "plan", "--site", "by-profile", PREFECT_HOME=str(tmp_path)))
    assert ended["status"] == 0, ended
    assert not (tmp_path / "home").exists()


def test_a_first_plan_says_nothing_of_prefects_folder(tmp_path):
    write_suite(tmp_path, 'yield Test(name="a", run="true")')
    assert finish(start(tmp_path, "plan"))["err"].split() == ["noise", "noise"]


def test_a_bare_plan_runs_no_script_and_passes_over_a_suite_that_needs_parameters(seatrial, tmp_path):
    write_suite(tmp_path, 'yield Test(name="a", run="true")', name="needy", arguments="model: str")
    (tmp_path / "flows/team/train.py").write_text("import helpers\nopen('trained', 'w')\nimport jax")
    (tmp_path / "flows/team/old.py").write_text("print 'Python 2'")
    (tmp_path / "helpers.py").write_text("import helpers")
    shared = (
        "import seatrial as s\nnightly = s.suite(team='t')\ndef make(): return s.Test(name='b', run='true')"
    )
    (tmp_path / "shared_by_teams.py").write_text(shared)
    (tmp_path / "flows/team/wrapped.py").write_text(
        "from shared_by_teams import *\n@nightly\ndef wrapped(): yield make()"
    )
    status, out, err = seatrial("plan", "--json")
    assert (status, [test["suite"] for test in strict_json(out)]) == (0, ["wrapped"])
    assert "seatrial plan needy --site embedded -p model=" in err
    assert not (tmp_path / "trained").exists()
    assert seatrial("plan", "needy")[0] == 2


def test_chip_hours_go_by_timeouts_and_by_recent_passes(seatrial, tmp_path):
    suite = """
        yield Test(name="a", id="known", run="true", accelerator="v4-16", replicas=2, timeout="PT4H")
        yield Test(name="b", run="true", accelerator="v4-8")
        yield Test(name="c", run="true", accelerator="l4-2")
    """
    write_suite(tmp_path, suite)
    for result in nights("known", "..F", suite="sample"):  # an hour each
        Site(name="embedded").open_history().record(result)
    out = seatrial("plan")[1]
    assert "l4 chip-hours with no retry: at most 2.0\n" in out
    assert "v4 chip-hours with no retry: at most 68.0, and about 20.0 as history suggests" in out


def test_a_learnt_stall_limit_is_shown(seatrial, tmp_path):
    write_suite(tmp_path, 'yield Test(name="a", run="true")')
    for _ in range(10):
        add_pass(
            Site(name="embedded"), workload_of(Test(name="a", run="true"), tmp_path), timedelta(minutes=4)
        )
    assert "20m00s, learnt" in seatrial("plan")[1]
    assert strict_json(seatrial("plan", "--json")[1])[0]["stall_timeout_minutes"] == 20
