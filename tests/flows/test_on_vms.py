"""The PyTorch/XLA suite and xlml's configs, from Prefect to sshd and pods, on production's targets."""

import re
import tempfile
from pathlib import Path

import pytest
from prefect_kubernetes.credentials import KubernetesClusterConfig, KubernetesCredentials

from blocks import files, prod
from seatrial import Test
from seatrial.flows.discover import find_suites
from seatrial.records.logs import read_log, stored_logs
from tests.engine.running import run_flow, run_tests
from tests.flows import pytorch
from tests.flows.facts import PYTORCH, ROOT, read_suites
from tests.helpers import wait_for

LLAMA2 = {"llama2_tokenizer_uri": "gs://ours/spiece.model", "llama2_2b_config_uri": "gs://ours/2B.json"}
INFER = "pt-2-7-llama2-infer-func-v4-8-1vm"


@pytest.fixture
def site(prefect, vms, cluster, registry, gcs, tmp_path):
    gcs.bucket("ml-auto-solutions")
    config = KubernetesClusterConfig(
        config=cluster.kubeconfig, context_name=cluster.kubeconfig["current-context"]
    )
    KubernetesCredentials(cluster_config=config).save("pytorch-cluster", overwrite=True)
    targets = {name: target.model_dump() | {"ssh_port": vms.ssh_port} for name, target in prod.vms.items()}
    here = {"namespace": cluster.namespace, "credentials": "pytorch-cluster"}
    targets["v100"] = prod.clusters["v100"].model_dump() | here
    endpoints = vms.endpoints | registry.endpoints | {"storage.googleapis.com": gcs.url}
    fields = {"name": "prod", "output": prod.site.output, "targets": targets, "endpoints": endpoints}
    (tmp_path / "site_file.py").write_text(f"from seatrial import Site\nsite = Site(**{fields!r}, retries=0)")
    cluster.add_nodes("v100-2", 2)
    yield str(tmp_path / "site_file.py")
    assert vms.left() == []
    assert not any(worker.running for worker in vms.workers)
    wait_for(lambda: not cluster.leftovers(), "all of ours to go")


@pytest.fixture
def facts(shared):
    return read_suites(shared)[PYTORCH]


@pytest.fixture
def run_suite(facts, site, vms, cluster, registry, monkeypatch):
    def run(latency=7.9, status=0, **parameters):
        for programs in (vms.programs, image / "bin"):
            pytorch.install(programs, facts["tests"], latency, status)
        (suite,) = find_suites(PYTORCH)
        return run_flow(suite, site=site, **parameters)

    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(files, "TORCH_INDEX", "https://index.invalid/whl/test/cpu")
    # Not under tmp_path, which a user without privileges cannot reach.
    with tempfile.TemporaryDirectory(prefix="seatrial-image-") as folder:
        (image := Path(folder)).chmod(0o755)
        pytorch.confine(image)
        (name,) = {test["image"] for test in facts["tests"]} - {None}
        registry.push(name)
        cluster.add_image(name, image)
        yield run


def logs_of(result):
    return [b"".join(read_log(url)).decode() for url in stored_logs(result.output).values()]


def assert_passed(night, ids):
    unwell = {
        id: (r.headline, [log[-600:] for log in logs_of(r)])
        for id, r in night.results.items()
        if not r.passed
    }
    assert not unwell
    assert night.verdicts == dict.fromkeys(ids, "passed")
    assert night.state.is_completed()


@pytest.mark.parametrize(
    ("only", "count"),
    [
        pytest.param([INFER, "*2-slice*", "*-mp-*", "*smoke-v4*"], 4, id="some", marks=pytest.mark.slow),
        pytest.param(None, 27, id="all", marks=[pytest.mark.slow, pytest.mark.timeout(900)]),
    ],
)
@pytest.mark.long
def test_the_suite_passes_and_leaves_nothing(run_suite, facts, only, count):
    night = run_suite(only=only, stable_diffusion_2="ours/diffusion", **LLAMA2)

    tests = [test for test in facts["tests"] if test["id"] in night.results]
    assert len(tests) == count
    assert_passed(night, [test["id"] for test in tests])
    for test in tests:
        hosts = test["slices_or_nodes"] * (4 if test["accelerator"] == "v4-32" else 1)
        logs = logs_of(night.results[test["id"]])
        trained = sorted(line for log in logs for line in re.findall("trained on .*", log))
        assert trained == [f"trained on host {n} of {hosts}" for n in range(hosts)]
        for log in logs:
            assert [mark for mark in pytorch.marks_of_setup(facts, test) if mark not in log] == []
    assert [(check.metric, check.value) for check in night.results[INFER].checks] == [("warm_latency", 7.9)]


@pytest.mark.slow
def test_llama2_fails_when_it_is_slow(run_suite):
    result = run_suite(latency=7.95, only=INFER, **LLAMA2).results[INFER]
    assert (result.verdict, result.cause, result.exit_code) == ("failed", "check", 0)


@pytest.mark.slow
def test_llama2_fails_when_its_program_does_however_quick(run_suite):
    result = run_suite(status=3, only=INFER, **LLAMA2).results[INFER]
    assert (result.verdict, result.exit_code) == ("failed", 3)


@pytest.mark.slow
def test_without_its_paths_llama2_takes_no_tpu_and_the_others_pass(run_suite, vms):
    results = dict(run_suite(only=["*llama2*", "*ci-func-v6e*"]).results)
    assert results.pop("pt-2-7-ci-func-v6e-4-1vm").verdict == "passed"
    assert [result.verdict for result in results.values()] == ["failed"] * 4
    assert all("llama2_tokenizer_uri" in result.headline for result in results.values())
    [worker] = vms.workers
    assert worker.name.startswith("pt-2-7-ci-func")


@pytest.mark.slow
def test_xlmls_configs_print_what_they_print_under_xlml(shared, site, cluster, registry):
    def config(name, target, **overrides):
        return Test.from_xlml(
            shared / "data" / "xlml-configs" / f"pt-sample-{name}", target=target, **overrides
        )

    # The sample's own image is on a host that does not exist.
    image = "gcr.io/sample/gpu:1.0"
    registry.push(image)
    cluster.add_image(image)
    night = run_tests(
        config("hello-func-v4-8-1vm", "v4-on-demand"),
        config("pod-func-v4-32-1vm", "v4-on-demand"),
        config("2-slice-func-v5p-8-1vm", "v5p-reserved", replicas=2),
        config("ranks-func-v100-x2x2", "v100", image=image),
        site=site,
    )

    job = cluster.runs[0].env["HOSTNAME"].rpartition("-")[0]
    expected = {
        "pt-sample-hello-func-v4-8-1vm": [["ready", "hello, it's a test"]],
        "pt-sample-pod-func-v4-32-1vm": [["preparing worker", "two words --logdir=$(MODEL_DIR)"]] * 4,
        "pt-sample-2-slice-func-v5p-8-1vm": [["preparing slice", "second"]] * 2,
        "pt-sample-ranks-func-v100-x2x2-nvidia-tesla-v100": [
            ["preparing pod", f"--rank={rank} --leader={job}-0.{job}:12355"] for rank in range(2)
        ],
    }
    assert_passed(night, expected)
    # Less what `set -x` adds.
    traced = re.compile(r"^\+ (bash -c '[^\n]*\n[^\n]*\n')?.*\n", re.MULTILINE)
    printed = {
        id: sorted(traced.sub("", log).splitlines() for log in logs_of(r)) for id, r in night.results.items()
    }
    assert printed == expected
