import pytest
from pydantic import TypeAdapter

from seatrial import BadInput, GkeCluster, GkeOptions, GpuVms, Test, TpuVms, VmOptions
from seatrial.spec.target import AnyTarget

WHERE = {"project": "p", "zone": "us-east5-b"}
IMAGE = "projects/p/global/images/family/cuda"
TPUS = TpuVms(**WHERE, options=VmOptions(runtime_version="base"))
GPUS = GpuVms(**WHERE, options=VmOptions(boot_image=IMAGE))
EXISTING = GpuVms(**WHERE, instance="box")


def sample(**fields):
    return Test(name="t", run="true", **fields)


@pytest.mark.parametrize(
    "subnetwork",
    [
        "default",
        "regions/us-east5/subnetworks/a",
        "projects/example.com:p/regions/us-east5/subnetworks/a",
        "https://www.googleapis.com/compute/v1/projects/p/regions/us-east5/subnetworks/a",
    ],
)
def test_a_subnetwork_may_be_a_name_or_a_path(subnetwork):
    assert TpuVms(**WHERE, subnetwork=subnetwork).subnetwork == subnetwork


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"subnetwork": "projects/p/global/networks/n/regions/us-east5/subnetworks/n"}, "regions/REGION"),
        ({"subnetwork": "projects/p/regions/us-east1/subnetworks/n"}, "is in us-east1"),
        ({"network": "projects/p/networks/n"}, "global/networks"),
        ({"zone": "us-east5"}, "give a zone"),
        ({"reservation": "ours"}, 'billing="reserved"'),
        ({"connect_by": "external", "external_ips": False}, "external_ips=True"),
        ({"ssh_user": "me:ssh-rsa"}, "ssh_user"),
        ({"options": GkeOptions()}, "VmOptions"),
    ],
)
@pytest.mark.parametrize("kind", [TpuVms, GpuVms])
def test_bad_settings_are_refused(kind, fields, message):
    with pytest.raises(BadInput, match=message):
        kind(**WHERE | fields)


@pytest.mark.parametrize(
    ("target", "fields", "message"),
    [
        (TPUS, {}, "needs hardware"),
        (TPUS, {"accelerator": "l4-1"}, "not a TPU"),
        (TPUS, {"accelerator": "v4-8", "image": "a"}, "remove image"),
        (TPUS, {"accelerator": "v4-8", "options": GkeOptions()}, "use VmOptions"),
        (TPUS, {"accelerator": "v4-8", "options": VmOptions(disk_gb=100)}, "disk_gb is for GPU VMs"),
        (TpuVms(**WHERE), {"accelerator": "v4-8"}, "runtime_version="),
        (TPUS, {"accelerator": "tpu7x-8"}, "has no tpu7x; choose a GKE cluster"),
        (GPUS.model_copy(update={"billing": "reserved"}), {"accelerator": "b200-8"}, "reservation="),
        (GPUS, {"accelerator": "v4-8"}, "not a GPU"),
        (GPUS, {"accelerator": "l4-1", "replicas": 2}, "replicas=1"),
        (GPUS, {"accelerator": "l4-1", "options": VmOptions(runtime_version="a")}, "for TPU VMs"),
        (GpuVms(**WHERE), {"accelerator": "l4-1"}, "boot_image="),
        (EXISTING, {"accelerator": "l4-1", "options": VmOptions(disk_gb=100)}, "'box' exists"),
        (
            GkeCluster(project="p", location="l", name="n"),
            {"accelerator": "v4-8", "image": "a", "options": VmOptions()},
            "use GkeOptions",
        ),
    ],
)
def test_a_test_that_cannot_run_has_its_one_problem(target, fields, message):
    (problem,) = target.problems(sample(**fields))
    assert message in problem


@pytest.mark.parametrize(("target", "accelerator"), [(TPUS, "v2-8"), (GPUS, "l4-1"), (EXISTING, "l4-1")])
def test_a_target_survives_json_and_takes_a_fitting_test(target, accelerator):
    assert TypeAdapter(AnyTarget).validate_json(target.model_dump_json()) == target
    assert not list(target.problems(sample(accelerator=accelerator)))


def test_stored_options_still_go_over_the_defaults_field_by_field():
    target = TpuVms(**WHERE, options=VmOptions(runtime_version="a", collect=["*.log"], teardown="sync"))
    stored = sample(options=VmOptions(all_workers=False, collect=[])).model_dump_json()
    assert target.options_for(Test.model_validate_json(stored)) == VmOptions(
        runtime_version="a", all_workers=False, collect=[], teardown="sync"
    )
