import json
import re
import shlex
import subprocess
from contextlib import nullcontext
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace

import pytest

from blocks import dev, files, maxtext, prod
from seatrial.deploy.doctor import grants_script
from seatrial.flows.discover import find_suites
from seatrial.plan.build import _workdir_problems, make_plan
from seatrial.spec.workload import Workdir
from tests.cli.conftest import WATCHER
from tests.cli.helpers import finish, start
from tests.flows.facts import PYTORCH, ROOT, read_suites
from tests.programs import program

VARIABLES = {
    "$SEATRIAL_DATE": "{date}",
    "$SEATRIAL_RUN_NAME": "{run_name}",
    "$SEATRIAL_OUTPUT": "{output}",
    "$SEATRIAL_HOST_INDEX": "{host}",
    "$JAX_COORDINATOR_ADDRESS": "{first_pod}",
}


def command_in(script):
    """The program's words. What surrounds them is tested by running it."""
    (line,) = [line for line in script.splitlines() if not line.startswith(("#", "export ", "cd ", "tail "))]
    for variable, placeholder in VARIABLES.items():
        line = line.replace(variable, placeholder)
    return shlex.split(line.removesuffix(" 2>&1 | tee output.txt"))


def location_of(facts):
    return facts["zone"] if facts["kind"] in ("tpu_vm", "gke_job") else facts["zone"].rpartition("-")[0]


@pytest.fixture
def plans(monkeypatch):
    monkeypatch.chdir(ROOT)
    return {suite.name: make_plan(suite.definition, prod.site, {}) for suite in find_suites(None)}


def test_the_plan_has_the_68_tests_and_needs_no_network_or_credentials(shared, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WATCHER)
    seen = tmp_path / "hosts"
    seen.touch()
    variables = {"HOME": tmp_path, "SEATRIAL_HOME": tmp_path, "PYTHONPATH": tmp_path, "HOSTS_SEEN": seen}
    done = finish(start(ROOT, "plan", "--site", "blocks/prod.py", "--json", **variables))
    assert done["status"] == 0
    assert [line.rpartition(": ")[2] for line in done["err"].splitlines()] == [
        "llama2_2b_config_uri, llama2_tokenizer_uri, stable_diffusion_2",
        "MAXTEXT_GPU_PINNED",
    ]
    assert set(seen.read_text().split()) <= {"127.0.0.1"}

    facts = read_suites(shared)
    ours = sorted((t for t in json.loads(done["out"]) if t["suite"] in facts), key=lambda t: t["suite"])
    for test in ours:
        test["run"] = command_in(test["run"].replace("path=''", "path=ours/diffusion"))
        target = prod.site.targets[test["target"]]
        place = (target.location, target.name) if target.kind == "gke" else (target.zone, None)
        test["target"] = (target.project, *place)
    same = ("id", "accelerator", "image", "timeout_minutes", "after", "env", "secrets")
    assert len(ours) == 68
    assert ours == [
        {key: suite[key] for key in ("suite", "team", "cron")}
        | {key: test[key] for key in same}
        | {"replicas": test["slices_or_nodes"], "run": test["words"], "needs": []}
        | {"target": (test["project"], location_of(test), test["cluster"])}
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
            paths = [source.path for source in test.metrics if source.kind != "log"]
            assert paths == list(filter(None, [facts["metrics"].get("file")]))
            assert bool(test.setup) == bool(facts.get("setup"))
            target = prod.site.targets[test.target]
            if facts["kind"] == "tpu_vm":
                options = target.options_for(test)
                assert (target.network, target.subnetwork) == (facts["network"], facts["subnetwork"])
                assert target.billing == ("reserved" if facts["reserved"] else "on_demand")
                assert options.runtime_version == facts["runtime_version"]
                assert (options.all_workers is not False) == facts["all_workers"]
            else:
                assert target.topology_scheduler == ("scheduler" in facts)
                assert target.jobset == (facts["kind"] != "gke_job")
            if name == PYTORCH:
                assert (test.name, test.group) == (facts["name"], facts["group"])
                limits = [facts["check"]["fails_if_greater_than"]] if "check" in facts else []
                assert [check.at_most for check in test.checks if check.kind == "threshold"] == limits
        if resize := suite.get("before_suite"):
            pool = prod.site.targets["a3"].node_pool
            assert (pool.name, pool.size) == (resize["node_pool"], resize["nodes"])


def test_convergence_checks_its_own_loss(plans):
    for test in plans["maxtext_convergence"].tests:
        assert [(c.metric, c.at_most, c.min_step) for c in test.checks[:1]] == [
            ("learning/loss", 2.7, 10_199)
        ]


def test_no_two_convergence_tests_are_the_same(plans):
    tests = plans["maxtext_convergence"].tests
    assert len({(test.run.split()[-1], *test.env) for test in tests}) == 5


@pytest.mark.parametrize(
    ("hosts", "problem"),
    [
        (["0:9 4:8 0:9 4:7"], None),
        (["0:9 4:8"], "did not reach step 4"),
        (["4:8 0:9 3:7"], "completed step 3 last"),
        (["4:8 0:nan 4:7"], "the loss is nan at step 0"),
        (["4:8 4:7 5:inf"], "the loss is inf at step 5"),
        (["4:8 4:7", ""], "host 1 completed no step"),
    ],
)
def test_each_training_must_reach_its_last_step_with_a_finite_loss(hosts, problem):
    line = "completed step: {}, seconds: 0.3, loss: {}, lm_loss: 1.0"
    logs = [[line.format(*pair.split(":")) for pair in host.split()] for host in hosts]
    with pytest.raises(AssertionError, match=problem) if problem else nullcontext():
        maxtext.trains_to(4, 4)(SimpleNamespace(hosts=len(logs), log=logs.__getitem__))


def test_a_diffusion_training_must_reach_its_last_step(plans):
    tests = [test for test in plans[PYTORCH].tests if "stable-diffusion" in test.id]
    assert [len(test.checks) for test in tests] == [1, 1, 1]
    for test in tests:
        assert re.search(test.checks[0].regex, "Average step time: 0.52")
        assert not re.search(test.checks[0].regex, "dataloader exception happen, skip result")


def test_dev_runs_the_same_tests_apart_from_production(plans):
    for plan in plans.values():
        assert make_plan(plan.definition, dev.site, {}).tests == plan.tests
    assert not dev.site.production
    assert dev.site.output != prod.site.output
    clusters = [target for target in dev.site.targets.values() if target.kind == "gke"]
    assert {(c.jobset, c.options.priority) for c in clusters} == {(True, "low"), (False, None)}


def test_the_llama2_paths_touch_only_their_own_tests(plans):
    without = plans[PYTORCH]
    paths = {"llama2_tokenizer_uri": "gs://b/it's $(here)", "llama2_2b_config_uri": "gs://b/2B.json"}
    given = make_plan(without.definition, prod.site, paths)
    changed = [new for old, new in zip(without.tests, given.tests, strict=True) if old != new]
    assert [test.id.split("-")[3] for test in changed] == ["llama2"] * 4
    assert shlex.split(changed[0].setup)[:4] == ["gsutil", "cp", "gs://b/it's $(here)", "~/spiece.model"]
    assert (without.trial, given.trial, len(given.warnings)) == (False, True, 1)


def test_paths_that_the_installation_sets_make_no_trial(monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(files, "LLAMA2_TOKENIZER", "gs://b/spiece.model")
    monkeypatch.setattr(files, "LLAMA2_2B_CONFIG", "gs://b/2B.json")
    monkeypatch.setattr(files, "STABLE_DIFFUSION_2", "ours/diffusion")
    (suite,) = find_suites(PYTORCH)
    plan = make_plan(suite.definition, prod.site, {})
    assert (plan.trial, plan.warnings) == (False, [])
    assert sum("gs://b/2B.json" in test.setup for test in plan.tests) == 2


def test_every_script_passes_shellcheck():
    scripts = sorted((ROOT / "flows").rglob("*.sh"))
    assert scripts
    done = subprocess.run([program("shellcheck"), *scripts], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


def test_the_grants_change_no_project_that_only_publishes_an_image(plans):
    *first, ours, public = grants_script(prod.site, list(plans.values())).splitlines()
    assert not any("artifactregistry" in line for line in first)
    assert ours.startswith("gcloud projects add-iam-policy-binding tpu-prod-env-multipod ")
    assert public.startswith("# gcloud projects add-iam-policy-binding tpu-pytorch-releases ")


@pytest.mark.parametrize(("mib", "problems"), [(6, 0), (7, 1)])
def test_a_runs_workdirs_take_at_most_200_mib_of_a_cluster(plans, mib, problems):
    plan = plans["maxtext_gpu_end_to_end"]  # of 30 tests
    options = replace(plan.options, workdir=Workdir(archive="any", size=mib << 20, digest="any"))
    assert len(_workdir_problems(replace(plan, options=options))) == problems
