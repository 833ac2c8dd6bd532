import json
import shlex
from datetime import timedelta

import pytest

from blocks import dev, prod
from seatrial.engine.discover import find_suites
from seatrial.engine.plan import make_plan
from tests.cli.conftest import WATCHER
from tests.cli.helpers import finish, start
from tests.flows.facts import ROOT, read_suites


@pytest.fixture
def plans(monkeypatch):
    monkeypatch.chdir(ROOT)
    return {suite.name: make_plan(suite.definition, prod.site, {}) for suite in find_suites(None)}


def test_the_plan_has_the_41_tests_and_needs_no_network_or_credentials(shared, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WATCHER)
    seen = tmp_path / "hosts"
    seen.touch()
    variables = {"HOME": tmp_path, "SEATRIAL_HOME": tmp_path, "PYTHONPATH": tmp_path, "HOSTS_SEEN": seen}
    done = finish(start(ROOT, "plan", "--site", "blocks/prod.py", "--json", **variables))
    assert (done["status"], done["err"]) == (0, "")
    assert set(seen.read_text().split()) <= {"127.0.0.1"}

    facts = read_suites(shared)
    ours = sorted((t for t in json.loads(done["out"]) if t["suite"] in facts), key=lambda t: t["suite"])
    for test in ours:
        run = test["run"].replace("$SEATRIAL_DATE", "{date}").replace("$SEATRIAL_RUN_NAME", "{run_name}")
        test["run"] = shlex.split(run)
        cluster = prod.site.targets[test["target"]]
        test["target"] = (cluster.project, cluster.location, cluster.name)
    same = ("id", "accelerator", "image", "timeout_minutes", "after", "env", "secrets")
    assert len(ours) == 41
    assert ours == [
        {key: suite[key] for key in ("suite", "team", "cron")}
        | {key: test[key] for key in same}
        | {"replicas": test["slices_or_nodes"], "run": test["words"], "needs": []}
        | {"target": (test["project"], test["zone"].rpartition("-")[0], test["cluster"])}
        for suite in facts.values()
        for test in suite["tests"]
    ]


def test_what_the_plan_does_not_print_is_kept_too(shared, plans):
    for name, suite in read_suites(shared).items():
        plan = plans[name]
        assert list(plan.definition.tags) == suite["tags"]
        assert plan.definition.max_parallel == suite["max_parallel"]
        for test, facts in zip(plan.tests, suite["tests"], strict=True):
            assert test.queue_timeout == timedelta(minutes=facts["provision_timeout_minutes"])
            assert [source.path for source in test.metrics] == list(
                filter(None, [facts["metrics"].get("file")])
            )
            assert prod.site.targets[test.target].topology_scheduler == ("scheduler" in facts)
            assert test.setup is None
        if resize := suite.get("before_suite"):
            pool = prod.site.targets["a3"].node_pool
            assert (pool.name, pool.size) == (resize["node_pool"], resize["nodes"])


def test_convergence_checks_its_own_loss(plans):
    for test in plans["maxtext_convergence"].tests:
        assert [(check.metric, check.at_most) for check in test.checks] == [("learning/loss", 2.7)]


def test_dev_runs_the_same_tests_apart_from_production(plans):
    for plan in plans.values():
        assert make_plan(plan.definition, dev.site, {}).tests == plan.tests
    assert not dev.site.production
    assert dev.site.output != prod.site.output
    assert {(c.options.priority, c.node_pool) for c in dev.site.targets.values()} == {("low", None)}
