"""Pod templates for TPUs, CPUs, Pathways, and GPUs with what each kind of machine needs for GPUDirect.

Under Pathways the test runs once, on a CPU node, and drives workers on the TPUs through a proxy.
"""

import json

from seatrial.backends.kubernetes.manifests import labels
from seatrial.backends.kubernetes.manifests.container import (
    ENDED_FOLDER,
    PATHWAYS_HEAD,
    SLICE_JOB,
    Json,
    Shape,
    annotation,
    literal,
    own_container,
    variables,
)

GKE = "cloud.google.com/"
POOL = f"{GKE}gke-nodepool"
TPU = "google.com/tpu"
_BILLING = {"spot": f"{GKE}gke-spot", "flex_start": f"{GKE}gke-flex-start"}


def host_paths(paths: dict[str, str]) -> list[Json]:
    return [{"name": name, "hostPath": {"path": path}} for name, path in paths.items()]


def mounts(paths: dict[str, str]) -> list[Json]:
    return [{"name": volume, "mountPath": path} for volume, path in paths.items()]


def shared_memory(limit: str | None = None) -> Json:
    return {"name": "dshm", "emptyDir": {"medium": "Memory"} | ({"sizeLimit": limit} if limit else {})}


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


GPU = "nvidia.com/gpu"
_ON_HOST = "/home/kubernetes/bin"
_NVIDIA = "/usr/local/nvidia"
_LIBRARY_PATH = {"LD_LIBRARY_PATH": f"{_NVIDIA}/lib64"}
_USER_WORKLOAD = {"key": "user-workload", "operator": "Equal", "value": "true", "effect": "NoSchedule"}
_ARM = {"key": "kubernetes.io/arch", "operator": "Equal", "value": "arm64", "effect": "NoSchedule"}
_KERNEL_PATHS = {"sys": "/hostsysfs", "proc-sys": "/hostprocsysfs"}
_DEVICES = [*(f"nvidia{n}" for n in range(8)), "nvidiactl", "nvidia-uvm"]
_APERTURE = "/dev/aperture_devices"

_TCPX_IMAGE = "us-docker.pkg.dev/gce-ai-infra/gpudirect-tcpx/tcpgpudmarxd-dev"
_TCPX = "/tcpgpudmarxd/build/app/tcpgpudmarxd --gpu_nic_preset a3vm --gpu_shmem_type fd"
# It must match the nodes' NCCL plugin. This one is for v1.0.15, of January 2026.
_TCPXO_IMAGE = "us-docker.pkg.dev/gce-ai-infra/gpudirect-tcpxo/tcpgpudmarxd-dev:v1.0.21"
_TCPXO_SCRIPT = "/fts/entrypoint_rxdm_container.sh"
_TCPXO = f"chmod 755 {_TCPXO_SCRIPT}; {_TCPXO_SCRIPT} --num_hops=2"

# GPUDirect needs NCCL's variables, which the plugin's installer leaves on the node. The test's own win.
_NCCL_PROFILES = {
    "tcpxo": f"{_NVIDIA}/lib64/nccl-env-profile.sh",
    "rdma": "/usr/local/gib/scripts/set_nccl_env.sh",
}
_NCCL = """\
if [ -f {profile} ]; then
  eval "$(export NCCL_LIB_DIR={libraries}; own=$(declare -p {names}); . {profile} >&2; eval "$own"; export -p)"
else echo "seatrial: the node has no {profile}, so NCCL may not use GPUDirect"; fi
"""
# xpk 0.4 starts a GPU command through this script, which MaxText's images held until 2025. It overwrites some
# of the test's variables, which we put back, and takes exit code 127 for "still running", so that becomes 126.
_LAUNCH = """\
if [ -f gpu_multi_process_run.sh ]; then
  export SEATRIAL_SCRIPT=$2 SEATRIAL_ENV=$(declare -p {names})
  export COMMAND='eval "$SEATRIAL_ENV"; bash -euo pipefail -c -- "$SEATRIAL_SCRIPT" run || exit $(($?-($?==127)))'
  set -- "$1" 'bash gpu_multi_process_run.sh'
fi"""


def gpu_pod(shape: Shape) -> Json:
    network = shape.hardware.gpu_network
    if network is None or not shape.cluster.jobset:
        plain = {"hostNetwork": shape.cluster.jobset, "volumes": [shared_memory()]}
        return pod(shape, _spec(shape, {}, {}) | plain)
    if network == "rdma":
        return _rdma(shape)
    if shape.cluster.legacy_gpu_layout:
        return _legacy(shape)
    return _tcpx(shape) if network == "tcpx" else _tcpxo(shape)


def _spec(shape: Shape, env: Json, paths: dict[str, str], prelude: str = "") -> Json:
    gpus = shape.hardware
    env = {
        **jobset_variables(shape),
        "NNODES": shape.pods_per_job,
        "NODE_RANK": annotation(labels.COMPLETION_INDEX),
        "GPUS_PER_NODE": gpus.chips,
        "JAX_COORDINATOR_ADDRESS": shape.first_pod,
        "JAX_COORDINATOR_IP": shape.first_pod,  # without it, each node of MaxText's trains alone
        "JAX_COORDINATOR_PORT": 6002,
        **env,
    }
    if "USE_GPUDIRECT" in env and (profile := _NCCL_PROFILES.get(gpus.gpu_network or "")):
        names = " ".join(shape.workload.env)
        prelude = _NCCL.format(profile=profile, libraries=f"{_NVIDIA}/lib64", names=names) + prelude
    container = own_container(shape, env, {GPU: gpus.chips}, prelude=prelude)
    container["volumeMounts"] = mounts(paths | {"dshm": "/dev/shm"})
    tolerations = [tolerate(GPU), _USER_WORKLOAD] if "USE_GPUDIRECT" in env else [tolerate(GPU)]
    selector = {f"{GKE}gke-accelerator": gpus.label}
    if gpus.family == "gb200":
        selector[f"{GKE}placement-policy-name"] = f"gb200-4-{gpus.topology}-placement-policy"
        tolerations.append(_ARM)
    spec = placement(shape, selector, *tolerations) | {"containers": [container]}
    if shape.cluster.topology_scheduler:
        spec["schedulingGates"] = [{"name": f"gke.io/topology-aware-auto-{shape.workload.name}"}]
    return spec


def _rdma(shape: Shape) -> Json:
    paths = {"libraries": _NVIDIA, "gib": "/usr/local/gib"}
    spec = _spec(shape, {"USE_GPUDIRECT": "rdma", **_LIBRARY_PATH}, paths)
    on_host = host_paths({"libraries": f"{_ON_HOST}/nvidia", "gib": f"{_ON_HOST}/gib"})
    return pod(shape, spec | {"volumes": [*on_host, shared_memory()]}, _interfaces(shape))


def _tcpx(shape: Shape) -> Json:
    libraries = {"libraries": f"{_NVIDIA}/lib64"}
    command = [*_TCPX.split(), "--uds_path", "/run/tcpx", "--setup_param", '"--verbose 128 2 0 "']
    paths = libraries | {"tcpx-socket": "/run/tcpx"} | _KERNEL_PATHS
    daemon = _daemon("tcpx-daemon", f"{_TCPX_IMAGE}:v2.0.11", command, paths)
    spec = _spec(shape, {"USE_GPUDIRECT": "tcpx", **_LIBRARY_PATH}, libraries | {"tcpx-socket": "/tmp"})
    on_host = {"libraries": f"{_ON_HOST}/nvidia/lib64", "tcpx-socket": "/run/tcpx"}
    return _with_sidecar(shape, spec, daemon, on_host, ["NET_ADMIN"], _DEVICES)


def _tcpxo(shape: Shape) -> Json:
    paths = {"libraries": _NVIDIA} | _KERNEL_PATHS
    daemon = _daemon("tcpxo-daemon", _TCPXO_IMAGE, ["/bin/sh", "-ec", _TCPXO], paths)
    env = {"USE_GPUDIRECT": "tcpxo", "NCCL_FASTRAK_LLCM_DEVICE_DIRECTORY": _APERTURE, **_LIBRARY_PATH}
    spec = _spec(shape, env, {"libraries": _NVIDIA, "aperture-devices": _APERTURE})
    on_host = {"libraries": f"{_ON_HOST}/nvidia", "aperture-devices": _APERTURE}
    rights, devices = ["NET_ADMIN", "NET_BIND_SERVICE"], [*_DEVICES, "dmabuf_import_helper"]
    return _with_sidecar(shape, spec, daemon, on_host, rights, devices)


def _legacy(shape: Shape) -> Json:
    """Return xpk 0.4's pod: the host's network, and a daemon container that ends when a file appears."""
    tcpx = shape.hardware.gpu_network == "tcpx"
    paths = {"libraries": f"{_NVIDIA}/lib64", "ended": "/usr/share/workload"}
    ended = f"{paths['ended']}/workload_terminated"
    volumes = [*host_paths({"libraries": f"{_ON_HOST}/nvidia/lib64"}), {"name": "ended", "emptyDir": {}}]
    volumes.append(shared_memory("200Gi" if tcpx else "1Gi"))
    name, image, start = "fastrak-daemon", _TCPXO_IMAGE, _TCPXO
    if tcpx:
        name, image = "tcpd-daemon", f"{_TCPX_IMAGE}:v2.0.9"
        start = f'{_TCPX} --setup_param "--verbose 128 2 0"'
        paths |= {"tcpd-socket": "/tmp", "nccl-plugin": "/usr/local/tcpx"}
        volumes += [*host_paths({"tcpd-socket": "/run/tcpx"}), {"name": "nccl-plugin", "emptyDir": {}}]
    script = f"{start} &\nuntil [ -e {ended} ]; do sleep 1; done"
    daemon = _daemon(name, image, ["bash", "-c", script], paths) | {"securityContext": {"privileged": True}}
    env = {"USE_GPUDIRECT": "tcpx" if tcpx else "fastrak", **_LIBRARY_PATH}
    launch = _LAUNCH.format(names=" ".join(shape.workload.env))
    spec = _spec(shape, env, paths, f"trap '{{ : >{ended}; }} 2>/dev/null' EXIT\n{launch}")
    spec["containers"].insert(0, daemon)
    return pod(shape, spec | {"hostNetwork": True, "volumes": volumes})


def _daemon(name: str, image: str, command: list[str], paths: dict[str, str]) -> Json:
    return {
        "name": name,
        "image": image,
        "imagePullPolicy": "Always",
        "command": [literal(word) for word in command],
        "env": variables(_LIBRARY_PATH),
        "volumeMounts": mounts(paths),
    }


def _with_sidecar(
    shape: Shape, spec: Json, daemon: Json, on_host: dict[str, str], rights: list[str], devices: list[str]
) -> Json:
    sidecar = daemon | {"restartPolicy": "Always", "securityContext": {"capabilities": {"add": rights}}}
    volumes = [*host_paths(on_host | {"sys": "/sys", "proc-sys": "/proc/sys"}), shared_memory("128Gi")]
    given = {f"devices.gke.io/container.{daemon['name']}": "".join(f"- path: /dev/{d}\n" for d in devices)}
    return pod(shape, spec | {"initContainers": [sidecar], "volumes": volumes}, given | _interfaces(shape))


def _interfaces(shape: Shape) -> Json:
    networks = shape.cluster.networks or ("default", "vpc1", "vpc2", "vpc3", "vpc4")  # only A3 may name none
    interfaces = [{"interfaceName": f"eth{n}", "network": network} for n, network in enumerate(networks)]
    return {
        "networking.gke.io/default-interface": "eth0",
        "networking.gke.io/interfaces": json.dumps(interfaces),
    }
