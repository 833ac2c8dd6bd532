"""The importer on xlml itself. XLML_CHECKOUTS names a folder that holds 7eda193b/ and 212f663d/."""

import os
from datetime import timedelta
from pathlib import Path

import pytest

from tests.flows.facts import read_suites
from tests.xlml.importing import assert_ruff_passes, dry_run, import_xlml, plans_in

CHECKOUTS = os.environ.get("XLML_CHECKOUTS")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.long,
    pytest.mark.timeout(1200),
    pytest.mark.skipif(not CHECKOUTS, reason="XLML_CHECKOUTS is not set"),
]


def test_nearly_all_tests_of_the_latest_commit_plan(tmp_path, cluster):
    summary, _ = import_xlml(Path(CHECKOUTS, "7eda193b"), folder := tmp_path / "team")
    plans, migration = plans_in(folder), (folder / "MIGRATION.md").read_text()
    assert sum(len(plan.tests) for plan in plans.values()) == summary["tests"] >= 680
    left_out = [entry["test"] for entry in summary["left_out"] if "test" in entry]
    assert summary["tests"] + len(left_out) >= 727
    assert all(f"`{id}`" in migration for id in left_out)
    assert_ruff_passes(folder)
    assert dry_run(plans, cluster) > 250


def test_the_ported_suites_agree_with_their_records(tmp_path, shared, cluster):
    import_xlml(Path(CHECKOUTS, "212f663d"), folder := tmp_path / "team")
    plans = plans_in(folder)
    suites = [
        facts
        for facts in read_suites(shared, follow_maxtext=False).values()
        if facts["source"]["commit"] == "212f663d"
    ]
    assert len(suites) == 4  # the fifth was recorded at a later commit, which halved it
    for facts in suites:
        name = facts["suite"]
        suite, tests = plans[name].definition, {test.id: test for test in plans[name].tests}
        assert (suite.team, suite.cron, suite.max_parallel) == (
            facts["team"],
            facts["cron"],
            facts["max_parallel"],
        )
        assert tests.keys() == {each["id"] for each in facts["tests"]}
        for each in facts["tests"]:
            test = tests[each["id"]]
            assert (test.accelerator, test.replicas) == (each["accelerator"], each["slices_or_nodes"])
            assert (test.image, sorted(test.predecessors)) == (each["image"], sorted(each["after"]))
            assert test.timeout == timedelta(minutes=each["timeout_minutes"])
            assert test.queue_timeout == timedelta(minutes=each["provision_timeout_minutes"])
            assert plans[name].site.targets[test.target].project == each["project"]
    assert dry_run(plans, cluster) > 400
