"""The pods of any cluster, and those for a site's own accelerators there and on GKE."""

import json
import re

import pytest

from seatrial import Accelerator, GkeOptions, KubernetesCluster, KubernetesOptions, Test, VmOptions
from seatrial.backends.kubernetes.manifests import render
from seatrial.backends.kubernetes.manifests.container import Shape
from tests.backends.gke.test_manifests import GKE, cluster_with, jobs
from tests.helpers import workload_of

GOOGLE = re.compile(
    r"google|gke|gcp|gcs|gcloud|gcr\.io|pkg\.dev|xpk|\btpu|multislice|slice-job", re.IGNORECASE
)
OWN = [
    Accelerator(name="mi300x-8", chips=8, resource="amd.com/gpu", node_selector={"gpu": "mi300x"}),
    Accelerator(name="l4-2", node_selector={"pool": "shared"}),
    Accelerator(name="big-memory", chips=0, node_selector={"pool": "big"}),
    Accelerator(name="v6e-16", node_selector={"pool": "ours"}),
]
ANY, QUEUED = KubernetesCluster(), KubernetesCluster(jobset=True, queue="nightly")
ON_GKE = cluster_with(networks=["default"])


def workload(target, accelerator=None, **fields):
    test = Test(**{"name": "sample", "run": "true", "image": "image", "accelerator": accelerator} | fields)
    return workload_of(test.on(OWN), "s3://bucket", target=target)


def pod_of(made):
    spec = jobs(render(made)[0])[0]["template"]["spec"]
    container = spec["containers"][-1]
    return spec, container, {each["name"]: each.get("value") for each in container["env"]}


@pytest.mark.parametrize("target", [ANY, QUEUED])
@pytest.mark.parametrize("accelerator", [None, "h100-80gb-8", "b200-8", "gb300-4", "mi300x-8", "big-memory"])
def test_nothing_is_googles_or_privileged(target, accelerator):
    made = workload(target, accelerator, replicas=2, secrets=["TOKEN"])
    assert not GOOGLE.findall(json.dumps([render(made), *target.grants(), *target.notes(made.test)]))
    spec, container, _ = pod_of(made)
    assert not spec.keys() & {"hostNetwork", "priorityClassName", "initContainers", "affinity"}
    assert (container["securityContext"], Shape.of(made).hosts) == ({"privileged": False}, 2)
    assert [each["kind"] for each in render(made)[:-1]] == (
        ["JobSet"] if target.jobset else ["Job", "Service"]
    )


def limit(count, resource="nvidia.com/gpu"):
    return {resource: count}


def tpus(label, topology):
    return {f"{GKE}gke-tpu-accelerator": label, f"{GKE}gke-tpu-topology": topology}


GB300 = {
    f"{GKE}gke-accelerator": "nvidia-gb300",
    f"{GKE}placement-policy-name": "gb300-4-1x72-placement-policy",
}


@pytest.mark.parametrize(
    ("target", "accelerator", "hosts", "limits", "selector", "has_its_node"),
    [
        (ANY, None, 1, {}, None, False),
        (ANY, "h100-80gb-1", 1, limit(1), None, False),
        (ANY, "mi300x-8", 1, limit(8, "amd.com/gpu"), {"gpu": "mi300x"}, False),
        (ANY, "big-memory", 1, {}, {"pool": "big"}, False),
        (ANY, "n2-standard-64-2", 2, {"cpu": 60}, None, False),
        (ON_GKE, "h100-80gb-1", 1, limit(1), {f"{GKE}gke-accelerator": "nvidia-h100-80gb"}, False),
        (ON_GKE, "t4-1", 1, limit(1), {f"{GKE}gke-accelerator": "nvidia-tesla-t4"}, False),
        (ON_GKE, "l4-2", 1, limit(2), {"pool": "shared"}, False),
        (ON_GKE, "mi300x-8", 1, limit(8, "amd.com/gpu"), {"gpu": "mi300x"}, False),
        (ON_GKE, "gb300-4", 1, limit(4), GB300, True),
        (ON_GKE, "big-memory", 1, {}, {"pool": "big"}, True),
        (ON_GKE, "v6e-8-1host", 1, limit(8, "google.com/tpu"), tpus("tpu-v6e-slice", "2x4"), True),
        (
            ON_GKE,
            "v5litepod-8-1host",
            1,
            limit(8, "google.com/tpu"),
            tpus("tpu-v5-lite-podslice", "2x4"),
            True,
        ),
        (
            ON_GKE,
            "v6e-16",
            4,
            limit(4, "google.com/tpu"),
            tpus("tpu-v6e-slice", "4x4") | {"pool": "ours"},
            True,
        ),
    ],
)
def test_a_pod_asks_for_its_hardware(target, accelerator, hosts, limits, selector, has_its_node):
    spec, container, _ = pod_of(made := workload(target, accelerator))
    assert (Shape.of(made).hosts, container["resources"]["limits"], spec.get("nodeSelector")) == (
        hosts,
        limits,
        selector,
    )
    tolerated = {each["key"] for each in spec.get("tolerations", [])}
    assert tolerated >= limits.keys() - {"cpu"} and "affinity" not in spec
    assert ("kubernetes.io/arch" in tolerated) == (accelerator == "gb300-4")
    # A privileged pod sees every GPU of its node.
    assert container["securityContext"]["privileged"] == has_its_node >= spec.get("hostNetwork", False)


def test_plan_says_when_nothing_picks_the_kind_of_gpu():
    def notes(*arguments, **fields):
        made = workload(*arguments, **fields)
        return list(made.target.notes(made.test))

    [note] = notes(ANY, "h100-80gb-8")
    assert "any kind of nvidia.com/gpu" in note and "Accelerator(name='h100-80gb-8', node_selector=" in note
    placed = KubernetesOptions(pod_patch={"spec": {"nodeSelector": {"gpu": "h100"}}})
    assert not notes(ANY, "h100-80gb-8", options=placed) + notes(ANY, "mi300x-8") + notes(ANY)
    assert not notes(ON_GKE, "h100-80gb-1")


ON_THE_NODE = KubernetesOptions(pod_patch={"spec": {"hostNetwork": True}})


@pytest.mark.parametrize(
    ("target", "accelerator", "options", "first"),
    [
        (ANY, None, ON_THE_NODE, "0"),
        (QUEUED, "mi300x-8", None, "test-0-0"),
        (ON_GKE, "v5p-16", None, "slice-job-0-0"),
        (ON_GKE, "v5p-16", GkeOptions(pathways=True), "pathways-head-0-0"),
        (cluster_with(jobset=False), "l4-1", ON_THE_NODE, "0"),
    ],
)
def test_the_coordinator_is_the_first_pod_at_a_port_of_the_attempts_own(target, accelerator, options, first):
    made, ports = workload(target, accelerator, options=options), set()
    for attempt in range(1, 4):
        made = made.model_copy(update={"run_id": "one", "attempt": attempt})
        spec, _, env = pod_of(made)
        host, port = env["SEATRIAL_COORDINATOR"].split(":")
        assert (host, spec["dnsPolicy"]) == (f"{made.name}-{first}.{made.name}", "ClusterFirstWithHostNet")
        ports.add(int(port))
    assert len(ports) == 3 and all(1024 < port < 29_000 for port in ports)


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"image": None}, "add image="),
        ({"accelerator": "v5p-8"}, "is a TPU; choose a GkeCluster"),
        ({"options": KubernetesOptions(max_restarts=1)}, "max_restarts needs JobSet"),
        (
            {"options": GkeOptions(pathways=True)},
            "GkeOptions are not for a KubernetesCluster; use KubernetesOptions",
        ),
        ({"options": VmOptions()}, "VmOptions are not for"),
    ],
)
def test_what_cannot_run_is_refused_with_its_fix(fields, problem):
    [found] = ANY.problems(workload(ANY, **fields).test)
    assert problem in found


def test_the_options_of_any_cluster_lie_over_gkes():
    target = cluster_with(options=GkeOptions(ramdisk="/local", priority="low"))
    made = workload(target, "v4-8", options=KubernetesOptions(priority="high"))
    stored = type(made).model_validate_json(made.model_dump_json())
    assert target.options_for(stored.test) == GkeOptions(ramdisk="/local", priority="high")
