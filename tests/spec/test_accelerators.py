import json

import pytest

from seatrial import Accelerator, Site, Test
from seatrial.spec.accelerators import parse_accelerator
from seatrial.spec.errors import BadInput

COLUMNS = {
    "kind": "kind",
    "family": "family",
    "chips": "chips",
    "hosts": "hosts_per_slice",
    "chips_per_host": "chips_per_host",
    "label": "gke_accelerator",
    "machine_type": "machine_type",
    "topology": "topology",
    "vcpus": "vcpus_per_host",
    "gpu_network": "gpudirect",
}


def test_every_row_of_the_reference_table(shared):
    rows = json.loads((shared / "data" / "accelerators.json").read_text())["accelerators"]
    assert len(rows) > 400
    wrong = []
    for row in rows:
        if row.get("topology_is_fallback"):
            row["topology"] = None  # one tool's first guess, which nobody agreed on
        found = parse_accelerator(row["name"])
        wrong += [
            (row["name"], ours, getattr(found, ours), row.get(theirs))
            for ours, theirs in COLUMNS.items()
            if getattr(found, ours) != row.get(theirs)
        ]
    assert wrong == []


@pytest.mark.parametrize(
    ("name", "chips", "hosts", "topology"),
    [
        ("v4-8", 4, 1, "2x2x1"),
        ("v5p-128", 64, 16, "4x4x4"),
        ("v6e-256", 256, 64, "16x16"),
        ("l4-2", 2, 1, None),
        ("v6e-8", 8, 2, "2x4"),
        ("v6e-8-1host", 8, 1, "2x4"),
        ("v5litepod-8-1host", 8, 1, "2x4"),
        ("gb300-4", 4, 1, "1x72"),
    ],
)
def test_shapes(name, chips, hosts, topology):
    found = parse_accelerator(name)
    assert (found.chips, found.hosts, found.topology) == (chips, hosts, topology)


@pytest.mark.parametrize(
    ("name", "nearest"),
    [("V4-8", "v4-8"), ("v4-9", "v4-8"), ("v5e-4", "v5litepod-4"), ("v6e-250", "v6e-256"), ("v4_8", "v4-8")],
)
def test_an_unknown_name_gets_the_nearest(name, nearest):
    with pytest.raises(BadInput, match=f"unknown accelerator '{name}'; did you mean '{nearest}'"):
        parse_accelerator(name)


@pytest.mark.parametrize("name", ["", "-", "quantum", "n2-standard-32-0", "v4-" + "9" * 5000], ids=range(5))
def test_nonsense_is_refused(name):
    with pytest.raises(BadInput, match="unknown accelerator"):
        parse_accelerator(name)


@pytest.mark.parametrize(
    ("name", "suggested"),
    [
        ("a100-1", ["a100-40gb-1", "a100-80gb-1"]),
        ("A100", ["a100-40gb-1", "a100-80gb-1"]),
        ("h100-4", ["h100-80gb-4", "h100-mega-80gb-4"]),
        ("a100-80gb-3", ["a100-80gb-2"]),
        ("v5litpod-16", ["v5litepod-16"]),
        ("p100-1", []),
        ("k80-1", []),
        ("v7-8", []),
    ],
)
def test_a_suggestion_is_never_other_hardware(name, suggested):
    with pytest.raises(BadInput, match="`seatrial accelerators` lists") as refused:
        parse_accelerator(name)
    assert str(refused.value).split("'")[3::2] == suggested


@pytest.mark.parametrize(
    ("name", "machine", "label", "network"),
    [
        ("h100-80gb-1", "a3-highgpu-1g", "nvidia-h100-80gb", None),
        ("b200-2", None, "nvidia-b200", None),
        ("t4-4", "n1-standard-32", "nvidia-tesla-t4", None),
        ("gb300-4", "a4x-maxgpu-4g-metal", "nvidia-gb300", "rdma"),
        ("v6e-8-1host", "ct6e-standard-8t", "tpu-v6e-slice", None),
        ("v5litepod-8-1host", "ct5lp-hightpu-8t", "tpu-v5-lite-podslice", None),
    ],
)
def test_googles_names(name, machine, label, network):
    found = parse_accelerator(name)
    assert (found.machine_type, found.label, found.gpu_network) == (machine, label, network)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (
            {"name": "mi300x-8", "chips": 8, "resource": "amd.com/gpu"},
            ("mi300x", 8, 1, "amd.com/gpu", "gpu:8"),
        ),
        ({"name": "a40", "chips": 2, "gres": "gpu:a40"}, ("a40", 2, 1, "nvidia.com/gpu", "gpu:a40:2")),
        ({"name": "rtx-4090", "chips": 1, "gres": "gpu"}, ("rtx-4090", 1, 1, "nvidia.com/gpu", "gpu:1")),
        ({"name": "a40", "chips": 2, "gres": "gpu:2,nic:1"}, ("a40", 2, 1, "nvidia.com/gpu", "gpu:2,nic:1")),
        ({"name": "b200-8", "gres": "gpu:b200:8"}, ("b200", 8, 1, "nvidia.com/gpu", "gpu:b200:8")),
        ({"name": "v6e-8", "chips": 8}, ("v6e", 8, 1, "google.com/tpu", None)),
        ({"name": "big-memory", "chips": 0}, ("big-memory", 0, 1, None, None)),
    ],
)
def test_a_site_gives_a_name_its_meaning_and_the_test_stays_the_same_test(fields, expected):
    written = Test(name="t", run="true", accelerator=fields["name"], replicas=2)
    placed = written.on([Accelerator(name="other", chips=1), Accelerator(**fields)])
    for test in (placed, placed.replace(run="true"), Test.model_validate_json(placed.model_dump_json())):
        found = test.hardware
        assert (found.family, found.chips, found.hosts, found.resource, found.gres) == expected
        assert test.size == 2 * (found.chips or 1)
        for same in ("id", "id_by_gpu_type", "fingerprint"):
            assert getattr(test, same) == getattr(written, same)
        assert test.has_definition_of(written) and test.definition() == written.definition()
    assert placed.replace(accelerator="l4-1").hardware == parse_accelerator("l4-1")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"name": "mi300x-8"}, "add chips="),
        ({"name": "v6e-8", "chips": 3}, "no host has 3"),
        ({"name": "a40", "chips": 8, "gres": "gpu:a40:4"}, "asks for 4 GPUs, and chips is 8"),
        ({"name": "a40", "chips": 8, "gres": "gpu,nic:1"}, "asks for 1 GPUs"),
        ({"name": "a40", "chips": 1, "gres": "gpu:1\n#SBATCH --exclusive"}, "gres"),
        ({"name": "a40", "chips": 1, "resource": "gpu"}, "resource"),
        ({"name": "a40", "chips": 0, "resource": "amd.com/gpu"}, "no chips"),
        ({"name": "a40", "chips": 1, "node_selector": {"gpu": "NVIDIA A40"}}, "node_selector"),
    ],
)
def test_a_bad_accelerator_is_refused(fields, message):
    with pytest.raises(BadInput, match=message):
        Accelerator(**fields)


def test_a_site_defines_a_name_once():
    with pytest.raises(ValueError, match="'a40' is defined twice"):
        Site(name="lab", accelerators=[Accelerator(name="a40", chips=n) for n in (1, 2)])
