import json
import os
import subprocess
from datetime import timedelta

import pytest

from seatrial import BadInput, Test, VmOptions
from seatrial.plan.validation import merged_notes

TPU = {
    "testName": "mnist-v5litepod-4-1vm",
    "timeout": 90,
    "accelerator": {"type": "tpu", "version": 5, "variant": "litepod", "size": 4, "replicas": 0.5},
    "tpuSettings": {
        "softwareVersion": "base",
        "tpuVmPytorchSetup": "mkdir a && cd a\nyes | head -n 1",
        "tpuVmExtraSetup": "echo café > here",
        "tpuVmExports": "export A=1",
        "reserved": "false",
    },
    "command": ["bash", "-c", 'cat here; echo "$A" "$0"', "$(MODEL_DIR) it's"],
    "schedule": "0 6 * * *",
    "volumeMap": {},
}
GPU = {
    "testName": "config",
    "timeout": 0,
    "accelerator": {"type": "gpu", "accelerator_type": "nvidia-tesla-a100", "count": 4, "num_hosts": 3},
    "image": "example.invalid/a",
    "imageTag": "1",
    "entrypoint": ["printf", r"%s\n"],
    "command": ["x"],
    "memory": "40Gi",
}


@pytest.fixture
def load(tmp_path):
    def load(config, **overrides):
        (tmp_path / "config").write_bytes(
            config if isinstance(config, bytes) else json.dumps(config).encode()
        )
        return Test.from_xlml(tmp_path / "config", target="there", **overrides)

    return load


def printed(script, home, **variables):
    env = {"PATH": os.environ["PATH"], "HOME": str(home)} | variables
    bash = ["bash", "-euo", "pipefail", "-c", script]
    return subprocess.run(bash, cwd=home, env=env, check=True, capture_output=True, text=True).stdout


def test_a_tpu_config(load, tmp_path):
    test = load(TPU, replicas=2, options=VmOptions(all_workers=False))
    assert (test.id, test.target, test.accelerator, test.replicas) == (
        TPU["testName"],
        "there",
        "v5litepod-4",
        2,
    )
    assert (test.timeout, test.image) == (timedelta(seconds=90), None)
    assert test.options == VmOptions(runtime_version="base", all_workers=False)
    assert printed(test.setup, tmp_path) == "y\n"
    assert printed(test.run, tmp_path) == "café\n1 $(MODEL_DIR) it's\n"


def test_a_gpu_config(load):
    test = load(GPU)
    assert (test.id, test.accelerator, test.replicas) == ("config-nvidia-tesla-a100", "a100-40gb-4", 3)
    assert (test.image, test.timeout, test.setup) == ("example.invalid/a:1", timedelta(hours=1), None)


def test_the_id_follows_another_name_or_accelerator(load):
    assert load(TPU, name="n").id == "n"
    assert load(TPU, name="n", accelerator="v4-8").id == "n-v4-8"
    assert load(GPU, name="n").id == "n-nvidia-tesla-a100"


def test_only_what_kubernetes_would_replace_is_replaced(load, tmp_path):
    words = {
        "$(JOB_NAME)-1.headless-svc:1": "job-0-1.service:1",
        "$(JOB_COMPLETION_INDEX)$(GCS_OUTPUT)": "2gs://a b/",
        "$$(JOB_NAME) $$": "$(JOB_NAME) $",
        "$(date) `date` $HOME * it's": "$(date) `date` $HOME * it's",
        "headless-svc": "headless-svc",
        "": "",
    }
    variables = {
        "JAX_COORDINATOR_ADDRESS": "job-0-0.service",
        "SEATRIAL_HOST_INDEX": "2",
        "GCS_OUTPUT": "gs://a b/",
    }
    run = load(GPU | {"command": list(words)}).run
    assert printed(run, tmp_path, **variables).splitlines() == list(words.values())


def test_all_ignored_fields_of_a_suite_make_one_line(load):
    tests = [load(TPU, name=f"t{n}") for n in range(70)] + [load(GPU | {"\x1b[2J": 1}).replace(group="g")]
    assert list(merged_notes(tests)) == [
        r"test 't0' and 70 more: fields ignored in the xlml config: '\x1b[2J', accelerator.replicas, memory, "
        "schedule, tpuSettings.reserved"
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(load, encoding):
    text = json.dumps(TPU, indent=2, ensure_ascii=False).replace("\n", "\r\n").replace("\\n", "\\r\\n")
    assert load(text.encode(encoding)) == load(TPU)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (b"", "not JSON"),
        (b"local common = import 'common.libsonnet';", "jsonnet --multi"),
        (b"[]", "one JSON object"),
        (b'{"a": "caf\xe9"}', "save it as UTF-8"),
        (b'{"timeout": 1, "timeout": 2}', "'timeout' is given 2 times"),
        (b"[" * 100_000, "nested too deeply"),
        (b" " * 1_000_001, "over 1,000,000 bytes"),
        ({"setup": "", "runTest": ""}, "accelerator.type is None"),
        (TPU | {"command": "python3 a.py"}, "command: Input should be a valid list"),
        (TPU | {"command": []}, "command: List should have at least 1"),
        (TPU | {"timeout": True}, "timeout: Input should be a valid integer"),
        (TPU | {"timeout": 10**30}, "timeout: Input should be less"),
        (TPU | {"tpuSettings": {"softwareVersion": "a"}}, "tpuSettings.tpuVmExports: Field required"),
        (GPU | {"accelerator": GPU["accelerator"] | {"count": 3}}, "unknown accelerator"),
        (GPU | {"accelerator": GPU["accelerator"] | {"accelerator_type": "l4"}}, "mean 'nvidia-l4'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_config_is_refused_by_name(load, config, message):
    with pytest.raises(BadInput, match=f"config.*{message}"):
        load(config)


def test_whole_numbers_may_have_a_point_or_quotes(load):
    assert load(TPU | {"timeout": "90", "accelerator": TPU["accelerator"] | {"size": 4.0}}) == load(TPU)


def test_a_wrong_path_is_explained(load, tmp_path):
    load(TPU)
    with pytest.raises(BadInput, match="did you mean 'config'"):
        Test.from_xlml(tmp_path / "config.json", target="there")
    with pytest.raises(BadInput, match="one config at a time"):
        Test.from_xlml(tmp_path, target="there")
