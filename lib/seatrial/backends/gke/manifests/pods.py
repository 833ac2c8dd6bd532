"""Pod templates: what all have in common, and those for TPUs and CPUs."""

from seatrial.backends.gke.manifests import labels
from seatrial.backends.gke.manifests.container import (
    ENDED_FOLDER,
    Json,
    annotation,
    mounts,
    own_container,
    shared_memory,
)
from seatrial.backends.gke.manifests.shape import SLICE_JOB, Shape

GKE = "cloud.google.com/"
POOL = f"{GKE}gke-nodepool"
TPU = "google.com/tpu"
_BILLING = {"spot": f"{GKE}gke-spot", "flex_start": f"{GKE}gke-flex-start"}


def our_labels(shape: Shape) -> dict[str, str]:
    ours = {labels.SITE: shape.workload.site, labels.WORKLOAD: shape.workload.name}
    return ours | ({labels.NODE_POOL: shape.cluster.node_pool.name} if shape.cluster.node_pool else {})


def pod(shape: Shape, spec: Json, annotations: Json | None = None) -> Json:
    cluster = shape.cluster
    common: Json = {"restartPolicy": "Never", "terminationGracePeriodSeconds": 30}
    if cluster.jobset:
        common["dnsPolicy"] = "ClusterFirstWithHostNet"
    else:
        common["subdomain"] = shape.workload.name
    # A cluster without xpk's queue lacks its priority classes too.
    if priority := shape.options.priority or (cluster.queue and "medium"):
        common["priorityClassName"] = priority
    account = {"serviceAccountName": cluster.service_account} if cluster.service_account else {}
    metadata = {"labels": our_labels(shape)} | ({"annotations": annotations} if annotations else {})
    return {"metadata": metadata, "spec": common | spec | account}


def placement(shape: Shape, selector: Json, *tolerations: Json) -> Json:
    """Return the hardware's node selector and tolerations, with those of the target's pool and billing."""
    cluster, selector, tolerated = shape.cluster, dict(selector), list(tolerations)
    if cluster.node_pool:
        selector[POOL] = cluster.node_pool.name
    if cluster.reservation:
        selector[f"{GKE}reservation-name"] = cluster.reservation
    if key := _BILLING.get(cluster.billing):
        selector[key] = "true"
        tolerated.append(tolerate(key))
    if cluster.billing == "flex_start":
        tolerated.append(tolerate(f"{GKE}gke-queued"))  # a queued pool has this taint, and no such label
    return {name: value for name, value in (("nodeSelector", selector), ("tolerations", tolerated)) if value}


def tolerate(key: str) -> Json:
    return {"key": key, "operator": "Exists"}


def jobset_variables(shape: Shape, job: str = SLICE_JOB) -> Json:
    return {"JOBSET_NAME": shape.workload.name, "REPLICATED_JOB_NAME": job} if shape.cluster.jobset else {}


def tpu_placement(shape: Shape) -> Json:
    tpu = shape.hardware
    selector = {f"{GKE}gke-tpu-accelerator": tpu.label, f"{GKE}gke-tpu-topology": shape.topology}
    if tpu.family in ("tpu7", "tpu7x") and tpu.hosts > 1:
        selector[f"{GKE}placement-policy-name"] = f"{tpu.name}-{shape.topology}-placement-policy"
    return placement(shape, selector, tolerate(TPU))


def tpu_pod(shape: Shape) -> Json:
    count = len(shape.containers)
    limits = {TPU: shape.hardware.chips_per_host // count}
    return _slice_pod(
        shape, tpu_placement(shape), [own_container(shape, {}, limits, n) for n in range(count)]
    )


def cpu_pod(shape: Shape) -> Json:
    env = jobset_variables(shape) | {
        "JOB_INDEX": annotation(labels.JOB_INDEX) if shape.cluster.jobset else 0,
        "JOB_COMPLETION_INDEX": annotation(labels.COMPLETION_INDEX),
        "PROCESSES_IN_JOB": shape.pods_per_job,
        "JAX_PROCESS_COUNT": shape.hosts,
        "JAX_COORDINATOR_ADDRESS": shape.first_pod,
    }
    # The rest is left for the node's own pods.
    container = own_container(shape, env, {"cpu": (shape.hardware.vcpus or 0) * 95 // 100 or "500m"})
    where = placement(shape, {})
    if not shape.cluster.node_pool:
        term = {"matchExpressions": [{"key": POOL, "operator": "NotIn", "values": ["default-pool"]}]}
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
        where["affinity"] = {"nodeAffinity": required}
    return _slice_pod(shape, where, [container])


def _slice_pod(shape: Shape, where: Json, containers: list[Json]) -> Json:
    volumes, paths = [shared_memory()], {"dshm": "/dev/shm"}
    if shape.options.ramdisk:
        driver = "multitier" if shape.cluster.multi_tier_checkpointing else "phase1"
        volumes.append({"name": "cache", "csi": {"driver": f"{driver}-checkpoint.csi.storage.gke.io"}})
        paths["cache"] = shape.options.ramdisk
    if len(containers) > 1:
        volumes.append({"name": "seatrial-ended", "emptyDir": {}})
        paths["seatrial-ended"] = ENDED_FOLDER
    containers = [container | {"volumeMounts": mounts(paths)} for container in containers]
    return pod(
        shape, where | {"hostNetwork": shape.cluster.jobset, "containers": containers, "volumes": volumes}
    )
