"""Settings, and what is rendered from them."""

import json
import re
from datetime import timedelta

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from seatrial import BadInput, GkeCluster, GkeOptions, NodePool, Test
from seatrial.backends.base import Resource
from seatrial.backends.kubernetes.manifests import labels, render
from seatrial.backends.kubernetes.manifests.container import Shape
from seatrial.spec.workload import Workload
from tests.helpers import workload_of

GKE = "cloud.google.com/"
PATHWAYS = GkeOptions(pathways=True)


def cluster_with(**settings):
    return GkeCluster(project="project", location="us-central2", name="cluster", **settings)


def workload(accelerator="v4-8", cluster=None, **fields):
    test = Test(**{"name": "sample", "run": "true", "image": "image", "accelerator": accelerator} | fields)
    return workload_of(test, "gs://bucket", target=cluster_with(**cluster or {}))


def jobs(owner):
    replicated = owner["spec"].get("replicatedJobs", [{"template": owner}])
    return [job["template"]["spec"] for job in replicated]


def pod_spec(*arguments, **fields):
    return jobs(render(workload(*arguments, **fields))[0])[-1]["template"]["spec"]


def test_options_lie_over_the_targets_field_by_field_even_after_being_stored():
    defaults = GkeOptions(priority="low", max_restarts=3, ramdisk="/local", pathways=True)
    made = workload(
        cluster={"options": defaults}, options=GkeOptions(max_restarts=0, ramdisk="", pathways=False)
    )
    stored = Workload.model_validate_json(made.model_dump_json())
    expected = GkeOptions(priority="low", max_restarts=0, ramdisk="", pathways=False)
    assert stored.target.options_for(stored.test) == expected
    assert render(stored) == render(made)


@pytest.mark.parametrize(
    ("fields", "settings", "problem"),
    [
        ({"image": None}, {}, "add image="),
        ({"accelerator": None}, {}, "add accelerator="),
        ({"accelerator": "v2-8"}, {}, "GKE has no v2"),
        ({"accelerator": "v4-768"}, {}, "several shapes"),
        ({"options": GkeOptions(topology="2x2x2")}, {}, "3 sides whose product is its 4 chips"),
        ({"accelerator": "v6e-8", "options": GkeOptions(topology="2x2x2")}, {}, "give 2 sides"),
        ({"accelerator": "l4-1", "options": GkeOptions(topology="1x1")}, {}, "topology is for TPUs"),
        ({"accelerator": "l4-1", "options": PATHWAYS}, {}, "pathways is for TPUs"),
        ({"accelerator": "l4-1"}, {"options": GkeOptions(ramdisk="/local")}, "no ramdisk"),
        ({"options": GkeOptions(ramdisk="/local", pathways=True)}, {}, "no ramdisk"),
        ({"accelerator": "h100-mega-80gb-8"}, {}, "networks="),
        ({"accelerator": "b200-8"}, {"legacy_gpu_layout": True}, "networks="),
        ({"replicas": 2}, {"jobset": False}, "more than one slice needs JobSet"),
        ({"options": PATHWAYS}, {"jobset": False}, "pathways needs JobSet"),
        ({"options": GkeOptions(max_restarts=1)}, {"jobset": False}, "max_restarts needs JobSet"),
        ({"accelerator": "v4-16"}, {"node_pool": NodePool(name="pool", size=1)}, "needs 2 nodes"),
        ({"accelerator": "v6e-256", "replicas": 1024}, {}, "65,536 nodes"),
        ({"accelerator": "gb200-4", "replicas": 2}, {"networks": ["default"]}, "need a ComputeDomain"),
    ],
)
def test_what_cannot_run_is_refused_with_its_fix(fields, settings, problem):
    made = workload(cluster=settings, **fields)
    (found,) = made.target.problems(made.test)
    assert problem in found
    with pytest.raises(BadInput, match=re.escape(found)):
        render(made)


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"credentials": "block", "in_cluster": True}, "keep one"),
        ({"billing": "reserved"}, "give both or neither"),
        ({"reservation": "ours"}, "give both or neither"),
        ({"namespace": "../other"}, "namespace: '../other' is not valid"),
        ({"networks": "default"}, "must be a list"),
        ({"options": {"topology": "4*4"}}, "as in '4x8'"),
        ({"options": {"ramdisk": "local"}}, "absolute path"),
        ({"que": None}, "did you mean 'queue'"),
    ],
)
def test_bad_settings_are_refused(settings, problem):
    with pytest.raises(BadInput, match=re.escape(problem)):
        cluster_with(**settings)


@pytest.mark.parametrize(
    ("settings", "fields", "kinds"),
    [
        ({}, {"options": PATHWAYS}, ["JobSet", "Secret"]),
        ({"jobset": False, "queue": None}, {}, ["Job", "Service", "Secret"]),
    ],
)
def test_every_object_is_marked_as_ours_and_ends_without_us(settings, fields, kinds):
    settings = settings | {"namespace": "ml", "node_pool": NodePool(name="pool", size=1)}
    made = workload(cluster=settings, secrets=["TOKEN"], timeout=timedelta(hours=2), **fields)
    objects = owner, *_, secret = render(made)
    ours = {labels.SITE: "testing", labels.WORKLOAD: made.name, labels.NODE_POOL: "pool"}

    assert [o["kind"] for o in objects] == kinds
    assert {(o["metadata"]["name"], o["metadata"]["namespace"]) for o in objects} == {(made.name, "ml")}
    for marked in [*objects, *(job["template"] for job in jobs(owner))]:
        assert marked["metadata"]["labels"].items() >= ours.items()
    assert owner["metadata"]["labels"].get(labels.QUEUE) == made.target.queue
    assert Resource.model_validate_json(owner["metadata"]["annotations"][labels.RESOURCE]) == Resource.of(
        made
    )
    assert secret["stringData"] == {"TOKEN": ""}
    assert owner["spec"]["ttlSecondsAfterFinished"] == 12 * 3600
    assert {job["activeDeadlineSeconds"] for job in jobs(owner)} == {7.5 * 3600}


def test_a_plain_job_finds_its_hosts_through_its_own_service():
    made = workload("h100-80gb-8", {"jobset": False, "queue": None}, replicas=2)
    job, service = render(made)
    spec = job["spec"]["template"]["spec"]
    assert (job["spec"]["completionMode"], job["spec"]["completions"]) == ("Indexed", 2)
    assert (spec["subdomain"], service["spec"]["clusterIP"]) == (made.name, "None")
    assert service["spec"]["selector"] == {labels.WORKLOAD: made.name}
    (container,) = spec["containers"]
    assert {"name": "JAX_COORDINATOR_ADDRESS", "value": f"{made.name}-0.{made.name}"} in container["env"]
    assert not spec.keys() & {"priorityClassName", "initContainers"}


def test_nothing_is_restarted_unless_asked():
    (jobset,) = render(workload())
    (job,) = jobs(jobset)
    assert jobset["spec"]["failurePolicy"]["maxRestarts"] == job["backoffLimit"] == 0
    assert job["template"]["spec"]["restartPolicy"] == "Never"


@pytest.mark.parametrize(
    ("settings", "selector"),
    [
        ({}, {}),
        ({"billing": "spot"}, {f"{GKE}gke-spot": "true"}),
        ({"billing": "flex_start"}, {f"{GKE}gke-flex-start": "true"}),
        ({"billing": "reserved", "reservation": "ours"}, {f"{GKE}reservation-name": "ours"}),
        ({"node_pool": NodePool(name="pool", size=1)}, {f"{GKE}gke-nodepool": "pool"}),
    ],
)
def test_billing_and_the_pool_select_nodes(settings, selector):
    assert pod_spec("l4-1", settings)["nodeSelector"] == {f"{GKE}gke-accelerator": "nvidia-l4"} | selector


@pytest.mark.parametrize(
    ("accelerator", "daemon", "mode", "memory"),
    [
        ("h100-80gb-8", "tcpd-daemon", "tcpx", "200Gi"),
        ("h100-mega-80gb-8", "fastrak-daemon", "fastrak", "1Gi"),
    ],
)
def test_the_legacy_gpu_layout(accelerator, daemon, mode, memory):
    spec = pod_spec(accelerator, {"legacy_gpu_layout": True})
    assert [container["name"] for container in spec["containers"]] == [daemon, "gpu-image"]
    assert {"name": "USE_GPUDIRECT", "value": mode} in spec["containers"][1]["env"]
    assert {"name": "dshm", "emptyDir": {"medium": "Memory", "sizeLimit": memory}} in spec["volumes"]
    assert spec["hostNetwork"]
    assert not spec.keys() & {"initContainers", "schedulingGates"}


def test_flex_start_tolerates_a_queued_pool():
    tolerations = pod_spec("v5p-8", {"billing": "flex_start"})["tolerations"]
    assert {"key": f"{GKE}gke-queued", "operator": "Exists"} in tolerations


@pytest.mark.parametrize("settings", [{}, {"legacy_gpu_layout": True}, {"jobset": False}])
@pytest.mark.parametrize(
    "accelerator", ["v5p-8", "n2-standard-4-1", "l4-1", "h100-80gb-8", "h100-mega-80gb-8", "b200-8"]
)
def test_every_gpu_pod_has_a_coordinator_and_each_that_acts_as_its_node_says_so(accelerator, settings):
    settings = settings | {"networks": ["default"]}
    made = workload(accelerator, settings | {"service_account": "ours"})
    spec = jobs(render(made)[0])[0]["template"]["spec"]
    assert len(list(made.target.notes(made.test))) == spec.get("hostNetwork", False)
    assert not list(cluster_with(**settings).notes(made.test))
    if made.test.hardware.kind == "gpu":
        env = {each["name"]: each.get("value") for each in spec["containers"][-1]["env"]}
        assert env["JAX_COORDINATOR_IP"] == env["JAX_COORDINATOR_ADDRESS"]


@pytest.mark.parametrize(
    ("legacy", "field", "name"),
    [(False, "initContainers", "tcpxo-daemon"), (True, "containers", "fastrak-daemon")],
)
def test_the_a3_mega_daemon_is_todays_unless_a_patch_names_another(legacy, field, name):
    settings = {"legacy_gpu_layout": legacy, "networks": ["default"]}
    assert pod_spec("h100-mega-80gb-8", settings)[field][0]["image"].endswith(":v1.0.21")
    settings["options"] = GkeOptions(pod_patch={"spec": {field: [{"name": name, "image": "older"}]}})
    daemon = pod_spec("h100-mega-80gb-8", settings)[field][0]
    assert (daemon["image"], "command" in daemon) == ("older", True)


def test_only_a_cluster_with_the_topology_scheduler_gets_its_gate():
    made = workload("h100-mega-80gb-8", {"legacy_gpu_layout": True, "topology_scheduler": True})
    gates = jobs(render(made)[0])[0]["template"]["spec"]["schedulingGates"]
    assert gates == [{"name": f"gke.io/topology-aware-auto-{made.name}"}]


def test_under_pathways_only_the_head_is_a_host():
    made = workload("tpu7x-16", replicas=2, options=PATHWAYS)

    def pod(job):
        return {"metadata": {"labels": {labels.REPLICATED_JOB: job, labels.COMPLETION_INDEX: "0"}}}

    assert Shape.of(made).hosts == 1
    assert Shape.of(made).hosts_in(pod("pathways-head")) == {"jax-tpu": 0}
    assert Shape.of(made).hosts_in(pod("worker")) == {}


def test_every_accelerator_that_xpk_knows(shared):
    table = json.loads((shared / "data" / "accelerators.json").read_text())["accelerators"]
    rows = [row for row in table if row["source"] == "xpk"]
    assert len(rows) == 386
    for row in rows:
        name, kind, options = row["name"], row["kind"], None
        if row.get("topology_is_fallback"):
            with pytest.raises(BadInput, match=r"GkeOptions\(topology="):
                render(workload(name))
            options = GkeOptions(topology=row["topology"])
        made = workload(name, {"networks": ["default"]}, options=options)
        (job,) = jobs(render(made)[0])
        spec, count = job["template"]["spec"], row.get("containers_per_host", 1)
        selector = dict(spec.get("nodeSelector", {}))
        policy = selector.pop(f"{GKE}placement-policy-name", None)
        if kind == "tpu":
            nodes = {
                f"{GKE}gke-tpu-accelerator": row["gke_accelerator"],
                f"{GKE}gke-tpu-topology": row["topology"],
            }
            limits = {"google.com/tpu": row["chips_per_host"] // count}
        elif kind == "gpu":
            nodes, limits = (
                {f"{GKE}gke-accelerator": row["gke_accelerator"]},
                {"nvidia.com/gpu": row["chips"]},
            )
        else:
            nodes, limits = {}, {"cpu": int(0.95 * row["vcpus_per_host"])}
        assert selector == nodes, name
        assert bool(policy) == row.get("placement_policy", row["family"] == "gb200"), name
        assert [c["resources"]["limits"] for c in spec["containers"]] == [limits] * count, name
        assert job["completions"] == job["parallelism"] == row["hosts_per_slice"], name
        assert Shape.of(made).hosts == row["hosts_per_slice"] * count, name


NAMES = st.text(min_size=1, max_size=150).filter(lambda name: name.isprintable() and name.strip())
SHAPES = [("v4-8", 1), ("v6e-256", 100), ("v6e-128", 1024), ("v5p-17920", 29), ("n2-standard-4-9999", 6)]


@given(st.sets(NAMES, min_size=2, max_size=3), st.sampled_from(SHAPES), st.booleans(), st.integers(1, 999))
@example({"x" * 69 + "1", "x" * 69 + "2"}, ("v6e-256", 100), True, 999)
@example({"Llama_2" * 9, "llama-2" * 9, "LLAMA_2" * 9}, ("v6e-128", 1024), False, 999)
def test_names_are_valid_and_distinct(names, shape, pathways, attempt):
    accelerator, replicas = shape
    options = GkeOptions(pathways=pathways and accelerator.startswith("v"))
    seen = set()
    for name in names:
        made = workload(accelerator, name=name, replicas=replicas, options=options)
        (jobset,) = render(made.model_copy(update={"run_id": "one", "attempt": attempt}))
        seen.add(ours := jobset["metadata"]["name"])
        for job in jobset["spec"]["replicatedJobs"]:
            last_pod = job["template"]["spec"]["completions"] - 1
            longest = f"{ours}-{job['name']}-{job['replicas'] - 1}-{last_pod}-abcde"
            assert re.fullmatch(r"[a-z][a-z0-9-]{0,62}", longest)
        assert all(
            re.fullmatch(r"[a-z][a-z0-9-]{0,61}[a-z0-9]", v) for v in jobset["metadata"]["labels"].values()
        )
        # JobSet would put the coordinator's whole address in a label, where it does not fit.
        assert "coordinator" not in jobset["spec"]
    assert len(seen) == len(names)


def test_the_clusters_own_deadline_allows_for_keep():
    plain = workload()
    kept = plain.model_copy(update={"keep": timedelta(hours=1)})
    before, after = (jobs(render(each)[0])[0]["activeDeadlineSeconds"] for each in (plain, kept))
    assert after - before == 3600
