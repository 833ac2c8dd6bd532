"""Pathways: the test runs once, on a CPU node, and drives workers on the TPUs through a proxy."""

from seatrial.backends.gke.manifests import labels
from seatrial.backends.gke.manifests.container import (
    Json,
    annotation,
    literal,
    mounts,
    own_container,
    variables,
)
from seatrial.backends.gke.manifests.pods import POOL, TPU, jobset_variables, pod, tpu_placement
from seatrial.backends.gke.manifests.shape import PATHWAYS_HEAD, Shape

WORKER = "worker"
_IMAGES = "us-docker.pkg.dev/cloud-tpu-v2-images/pathways"
_INSTANCES = {"v4": "tpuv4", "v5litepod": "tpuv5e", "v5p": "tpuv5", "v6e": "tpuv6e"}
_PROXY_PORT, _MANAGER_PORT, _WORKER_PORT = 29000, 29001, 29005
_TMP = {"name": "shared-tmp", "hostPath": {"path": "/tmp", "type": "DirectoryOrCreate"}}


def head_pod(shape: Shape) -> Json:
    head, family = shape.first_pod, shape.hardware.family
    proxy = _server(
        shape,
        "pathways-proxy",
        image="proxy_server",
        ports=[_PROXY_PORT],
        flags={"resource_manager_address": f"{head}:{_MANAGER_PORT}"},
        env={"PATHWAYS_HEAD": head},
        limits={"cpu": "16", "memory": "100G"},
    )
    manager = _server(
        shape,
        "pathways-rm",
        ports=[_MANAGER_PORT, 29002],
        flags={
            "node_type": "resource_manager",
            "instance_count": shape.jobs,
            "instance_type": f"{_INSTANCES.get(family, family)}:{shape.topology}",
        },
        env=jobset_variables(shape, PATHWAYS_HEAD) | {"HOST_ADDRESS": head, "TPU_SKIP_MDS_QUERY": "true"},
        limits={"cpu": "8", "memory": "32G"},
    )
    env = {
        "PATHWAYS_HEAD": head,
        "JAX_PLATFORMS": "proxy",
        "XCLOUD_ENVIRONMENT": "GCP",
        "JAX_BACKEND_TARGET": f"grpc://{head}:{_PROXY_PORT}",
    }
    own = own_container(shape, env, {"cpu": "24", "memory": "100G"})
    spec = {
        "nodeSelector": {POOL: "cpu-np"},
        "initContainers": [sidecar | {"restartPolicy": "Always"} for sidecar in (proxy, manager)],
    }
    return _pod(shape, spec, own)


def worker_pod(shape: Shape) -> Json:
    head = shape.first_pod
    worker = _server(
        shape,
        "pathways-worker",
        ports=[_WORKER_PORT, 29006, 8471, 8080],
        flags={"resource_manager_address": f"{head}:{_MANAGER_PORT}"},
        env=jobset_variables(shape, WORKER)
        | {
            "TPU_MIN_LOG_LEVEL": 0,
            "TF_CPP_MIN_LOG_LEVEL": 0,
            "XCLOUD_ENVIRONMENT": "GCP",
            "MEGASCALE_GRPC_ENABLE_XOR_TRACER": "false",
            "MEGASCALE_NUM_SLICES": shape.jobs,
            "MEGASCALE_SLICE_ID": annotation(labels.JOB_INDEX),
            "MEGASCALE_COORDINATOR_ADDRESS": head,
            "PATHWAYS_HEAD": head,
        },
        limits={TPU: shape.hardware.chips_per_host},
    )
    return _pod(shape, tpu_placement(shape) | {"restartPolicy": "OnFailure"}, worker)


def _pod(shape: Shape, spec: Json, container: Json) -> Json:
    container = container | {"volumeMounts": mounts({"shared-tmp": "/tmp"})}
    return pod(shape, spec | {"hostNetwork": True, "containers": [container], "volumes": [_TMP]})


def _server(
    shape: Shape, name: str, *, image: str = "server", ports: list[int], flags: Json, env: Json, limits: Json
) -> Json:
    flags = {"server_port": ports[0], "gcs_scratch_location": f"{shape.workload.output}pathways"} | flags
    return {
        "name": name,
        "image": f"{_IMAGES}/{image}:latest",
        "imagePullPolicy": "Always",
        "args": [literal(f"--{flag}={value}") for flag, value in flags.items()],
        "env": variables(env),
        "ports": [{"containerPort": port, "protocol": "TCP"} for port in ports],
        "resources": {"limits": limits},
    }
