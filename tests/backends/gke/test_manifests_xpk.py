"""Our manifests beside xpk's. They must be equal but for what `essence` leaves out, for the reasons given there."""

import json
import re

import pytest

from seatrial import GkeOptions
from seatrial.backends.kubernetes.manifests import render
from tests.backends.gke.test_manifests import workload

ACCOUNT = {"service_account": "xpk-sa"}


def networks(count):
    return ACCOUNT | {"networks": [f"network-{n + 1}" for n in range(count)]}


# file: accelerator, replicas, the cluster's settings
CASES = {
    "v4-8": ("v4-8", 1, {}),
    "v4-128": ("v4-128", 1, {}),
    "2x-v5p-8": ("v5p-8", 2, {}),
    "2x-v5p-8-ramdisk": ("v5p-8", 2, {"multi_tier_checkpointing": True, "options": {"ramdisk": "/local"}}),
    "pathways-2x-v5p-8": ("v5p-8", 2, {"options": {"pathways": True}}),
    "tpu7x-16": ("tpu7x-16", 1, {}),
    "n2-standard-64-1": ("n2-standard-64-1", 1, {}),
    "a100-40gb-8": ("a100-40gb-8", 1, {}),
    "h100-80gb-8-x2": ("h100-80gb-8", 2, ACCOUNT),
    "h100-mega-80gb-8-x2": ("h100-mega-80gb-8", 2, networks(8)),
    "h200-141gb-8-x2": ("h200-141gb-8", 2, networks(9)),
    "b200-8-x2": ("b200-8", 2, networks(9)),
}


def workload_for(case, **settings):
    accelerator, replicas, cluster = CASES[case]
    # With restarts, our rules for what is restarted show too.
    options = GkeOptions(max_restarts=1)
    return workload(accelerator, cluster | settings, replicas=replicas, image="USER_IMAGE", options=options)


def essence(jobset):
    spec = jobset["spec"]
    return {
        "type": (jobset["apiVersion"], jobset["kind"]),
        "queue": jobset["metadata"]["labels"]["kueue.x-k8s.io/queue-name"],
        "annotations": without(jobset["metadata"].get("annotations", {}), "seatrial.dev/resource"),
        "startup": spec.get("startupPolicy"),
        "success": spec.get("successPolicy", {"operator": "All"}),
        "jobs": [job_essence(job) for job in spec["replicatedJobs"]],
    }


def job_essence(replicated):
    job, name = replicated["template"]["spec"], replicated["name"]
    pod = job["template"]["spec"]
    annotations = job["template"].get("metadata", {}).get("annotations", {})
    # A dry run of xpk always writes this; a live one only where the cluster supports it.
    annotations = without(annotations, "kueue.x-k8s.io/podset-preferred-topology")
    if interfaces := annotations.get("networking.gke.io/interfaces"):
        annotations["networking.gke.io/interfaces"] = json.loads(interfaces.replace("NETWORK_", "network-"))
    fields = {
        "metadata.annotations['jobset.sigs.k8s.io/jobset-name']": "example",
        "metadata.annotations['jobset.sigs.k8s.io/replicatedjob-name']": name,
        "metadata.labels['jobset.sigs.k8s.io/coordinator']": "example-pathways-head-0-0.example",
        "metadata.labels['jobset.sigs.k8s.io/replicatedjob-replicas']": str(replicated["replicas"]),
        "metadata.labels['jobset.sigs.k8s.io/job-index']": "metadata.annotations['jobset.sigs.k8s.io/job-index']",
    }
    volumes = {volume["name"]: without(volume, "name") for volume in pod["volumes"]}
    defaults = {"schedulerName": "default-scheduler", "terminationGracePeriodSeconds": 30}
    return {
        "name": name,
        "replicas": replicated["replicas"],
        "job annotations": replicated["template"].get("metadata", {}).get("annotations"),
        "counts": [job[key] for key in ("parallelism", "completions", "backoffLimit")],
        "mode": job.get("completionMode", "Indexed"),
        "final exits": [
            (r["action"], r["onExitCodes"]) for r in job.get("podFailurePolicy", {}).get("rules", [])
        ],
        "annotations": annotations,
        "pod": defaults | without(pod, "containers", "initContainers", "volumes"),
        "containers": [container_essence(c, volumes, fields) for c in pod["containers"]],
        "sidecars": [container_essence(c, volumes, fields) for c in pod.get("initContainers", [])],
    }


def container_essence(container, volumes, fields):
    # xpk's CPU pods refer to this one without defining it.
    env = {"JOBSET_NAME": "example"}

    def expand(text):
        return re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], text)

    for variable in container.get("env", []):
        path = variable.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
        env[variable["name"]] = fields.get(path, path) if path else expand(variable["value"])
    found = without(container, "terminationMessagePath")
    found["args"] = {expand(argument) for argument in found.get("args", []) if argument.startswith("--")}
    found["env"] = without(
        env, "COMMAND", "GCS_OUTPUT", *(name for name in env if name.startswith("SEATRIAL_"))
    )
    found["resources"] = {name: str(n) for name, n in found.get("resources", {}).get("limits", {}).items()}
    found["volumeMounts"] = {m["mountPath"]: volumes[m["name"]] for m in container.get("volumeMounts", [])}
    if container["image"] == "USER_IMAGE":
        return without(found, "command", "imagePullPolicy")  # our wrapper, and a policy that suits a digest
    return without(found, "command") if container["name"] == "tcpxo-daemon" else found  # not in xpk's file


def without(mapping, *keys):
    return {key: value for key, value in mapping.items() if key not in keys}


def improve(case, xpk):
    """Where we differ on purpose."""
    first = xpk["jobs"][0]
    if "nvidia.com/gpu" in first["containers"][0]["resources"]:
        # By the GPU's type, and not by a pool's name or by Kueue's flavor alone.
        first["pod"].pop("affinity", None)
        model = {"a100-40gb-8": "tesla-a100", "b200-8-x2": "b200"}.get(case, case.removesuffix("-8-x2"))
        first["pod"]["nodeSelector"] = {"cloud.google.com/gke-accelerator": f"nvidia-{model}"}
        env = first["containers"][0]["env"]
        env["JAX_COORDINATOR_IP"] = env[
            "JAX_COORDINATOR_ADDRESS"
        ]  # which xpk leaves to a launcher that is gone
    if "mega" in case:
        first["sidecars"][0]["image"] = first["sidecars"][0]["image"].replace("v1.0.12", "v1.0.21")
    if case == "tpu7x-16":
        for container in first["containers"]:
            container["volumeMounts"]["/seatrial/ended"] = {"emptyDir": {}}
    if case == "a100-40gb-8":
        # xpk declares this volume and does not mount it, and names a network that an A100 lacks.
        first["containers"][0]["volumeMounts"]["/dev/shm"] = {"emptyDir": {"medium": "Memory"}}
        del first["containers"][0]["env"]["USE_GPUDIRECT"]
    if case.startswith("pathways"):
        # The head is restarted by the same rules as any test, and is preempted no sooner than its workers.
        codes = {"containerName": "jax-tpu", "operator": "NotIn", "values": [42, *range(127, 256)]}
        first["final exits"] = [("FailJob", codes)]
        first["pod"]["priorityClassName"] = "medium"
    return xpk


def test_there_is_a_case_for_every_file(shared):
    assert {path.stem for path in (shared / "data" / "manifests").glob("*.json")} == CASES.keys()


@pytest.mark.parametrize("case", CASES)
def test_we_agree_with_xpk(shared, case):
    made = workload_for(case)
    (ours,) = render(made)
    text = json.dumps(ours).replace(f"{made.output}pathways", "gs://cloud-pathways-staging/tmp")
    theirs = json.loads((shared / "data" / "manifests" / f"{case}.json").read_text())
    assert essence(json.loads(text.replace(made.name, "example"))) == improve(case, essence(theirs))


def test_all_pass_a_strict_dry_run_against_the_published_crd(shared, cluster):
    assert cluster.published_crds
    others = [
        workload("h100-80gb-8", {"legacy_gpu_layout": True}, secrets=["TOKEN"]),
        workload("h100-mega-80gb-8", {"legacy_gpu_layout": True, "topology_scheduler": True}),
        workload("gb200-4", {"networks": ["default"], "billing": "spot"}),
        *(workload(name, {"jobset": False}) for name in ("l4-1", "v4-16", "n2-standard-4-2")),
    ]
    for made in [*map(workload_for, CASES), *others]:
        for request in render(made):
            request["metadata"]["namespace"] = cluster.namespace
            assert cluster.create(request, dry_run=True)["metadata"]["name"] == made.name
            # The CRD checks a Job's fields, but only a Job checks that they make sense together.
            for job in request.get("spec", {}).get("replicatedJobs", []):
                body = {"apiVersion": "batch/v1", "kind": "Job", "metadata": request["metadata"]}
                cluster.create(body | {"spec": job["template"]["spec"]}, dry_run=True)
