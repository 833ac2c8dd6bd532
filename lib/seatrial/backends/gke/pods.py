"""Pod templates for TPUs, CPUs, Pathways, and GPUs with what each kind of machine needs for GPUDirect.

Under Pathways the test runs once, on a CPU node, and drives workers on the TPUs through a proxy.
"""

import json

from seatrial.backends.gke.target import RACKS, GkeCluster
from seatrial.backends.kubernetes.manifests import job, labels
from seatrial.backends.kubernetes.manifests.container import (
    ENDED_FOLDER,
    Json,
    Shape,
    annotation,
    literal,
    mounts,
    own_container,
    shared_memory,
    tolerate,
    variables,
)
from seatrial.spec.options import GkeOptions
from seatrial.spec.workload import Workload

GKE = "cloud.google.com/"
POOL = f"{GKE}gke-nodepool"
TPU = "google.com/tpu"
SLICE_JOB, PATHWAYS_HEAD = "slice-job", "pathways-head"
_BILLING = {"spot": f"{GKE}gke-spot", "flex_start": f"{GKE}gke-flex-start"}
_EXCLUSIVE = "alpha.jobset.sigs.k8s.io/exclusive-topology"


class GkeShape(Shape):
    """A workload as xpk divides it: one Job for all GPU nodes, and otherwise one for each slice."""

    cluster: GkeCluster
    options: GkeOptions

    def __init__(self, workload: Workload, cluster: GkeCluster) -> None:
        super().__init__(workload, cluster)
        assert workload.test.hardware
        self.hardware, self.env = workload.test.hardware, workload.env
        self.topology = self.options.topology or self.hardware.topology
        self.job = PATHWAYS_HEAD if self.options.pathways else SLICE_JOB
        if self.hardware.kind != "gpu":
            self.jobs, self.pods_per_job = workload.test.replicas, self.hardware.hosts
        self.privileged = cluster.takes_whole_nodes(workload.test)
        # A cluster without xpk's queue lacks its priority classes too.
        self.priority = self.priority or (cluster.queue and "medium")
        self.labels |= {labels.NODE_POOL: cluster.node_pool.name} if cluster.node_pool else {}

    @property
    def hosts(self) -> int:
        return 1 if self.options.pathways else super().hosts

    def test_pod(self) -> Json:
        by_kind = {"tpu": tpu_pod, "gpu": gpu_pod, "cpu": cpu_pod}
        return head_pod(self) if self.options.pathways else by_kind[self.hardware.kind](self)

    def adapt(self, jobset: Json) -> None:
        spec = jobset["spec"]
        if self.options.pathways:
            [head] = spec["replicatedJobs"]
            head["replicas"] = 1
            head["template"]["metadata"] = {"annotations": {_EXCLUSIVE: "kubernetes.io/hostname"}}
            head["template"]["spec"] |= {"parallelism": 1, "completions": 1}
            workers = job(self, worker_pod(self)) | {"backoffLimit": 4 * self.pods_per_job}
            template = {"metadata": {"annotations": {_EXCLUSIVE: POOL}}, "spec": workers}
            spec["replicatedJobs"].append({"name": WORKER, "replicas": self.jobs, "template": template})
            spec["startupPolicy"] = {"startupPolicyOrder": "InOrder"}
            spec["successPolicy"]["targetReplicatedJobs"] = [PATHWAYS_HEAD]
        elif self.hardware.kind != "gpu":
            jobset["metadata"]["annotations"] = {_EXCLUSIVE: POOL}


def host_paths(paths: dict[str, str]) -> list[Json]:
    return [{"name": name, "hostPath": {"path": path}} for name, path in paths.items()]


def placement(shape: GkeShape, selector: Json, *tolerations: Json) -> Json:
    """Return the hardware's node selector and tolerations, with those of the target's pool and billing."""
    cluster, selector, tolerated = shape.cluster, selector | shape.hardware.node_selector, list(tolerations)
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


def jobset_variables(shape: GkeShape, job: str = SLICE_JOB) -> Json:
    return {"JOBSET_NAME": shape.workload.name, "REPLICATED_JOB_NAME": job} if shape.cluster.jobset else {}


def tpu_placement(shape: GkeShape) -> Json:
    tpu = shape.hardware
    selector = {f"{GKE}gke-tpu-accelerator": tpu.label, f"{GKE}gke-tpu-topology": shape.topology}
    if tpu.family in ("tpu7", "tpu7x") and tpu.hosts > 1:
        selector[f"{GKE}placement-policy-name"] = f"{tpu.name}-{shape.topology}-placement-policy"
    return placement(shape, selector, tolerate(TPU))


def tpu_pod(shape: GkeShape) -> Json:
    containers = [own_container(shape, {}, shape.limits, n) for n in range(len(shape.containers))]
    return _slice_pod(shape, tpu_placement(shape), containers)


def cpu_pod(shape: GkeShape) -> Json:
    env = jobset_variables(shape) | {
        "JOB_INDEX": annotation(labels.JOB_INDEX) if shape.cluster.jobset else 0,
        "JOB_COMPLETION_INDEX": annotation(labels.COMPLETION_INDEX),
        "PROCESSES_IN_JOB": shape.pods_per_job,
        "JAX_PROCESS_COUNT": shape.hosts,
        "JAX_COORDINATOR_ADDRESS": shape.first_pod,
    }
    where = placement(shape, {})
    if not (shape.cluster.node_pool or shape.hardware.node_selector):
        term = {"matchExpressions": [{"key": POOL, "operator": "NotIn", "values": ["default-pool"]}]}
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
        where["affinity"] = {"nodeAffinity": required}
    return _slice_pod(shape, where, [own_container(shape, env, shape.limits)])


def _slice_pod(shape: GkeShape, where: Json, containers: list[Json]) -> Json:
    volumes, paths = [shared_memory()], {"dshm": "/dev/shm"}
    if shape.options.ramdisk:
        driver = "multitier" if shape.cluster.multi_tier_checkpointing else "phase1"
        volumes.append({"name": "cache", "csi": {"driver": f"{driver}-checkpoint.csi.storage.gke.io"}})
        paths["cache"] = shape.options.ramdisk
    if len(containers) > 1:
        volumes.append({"name": "seatrial-ended", "emptyDir": {}})
        paths["seatrial-ended"] = ENDED_FOLDER
    containers = [container | {"volumeMounts": mounts(paths)} for container in containers]
    return shape.pod(
        where | {"hostNetwork": shape.cluster.jobset, "containers": containers, "volumes": volumes}
    )


WORKER = "worker"
_IMAGES = "us-docker.pkg.dev/cloud-tpu-v2-images/pathways"
_INSTANCES = {"v4": "tpuv4", "v5litepod": "tpuv5e", "v5p": "tpuv5", "v6e": "tpuv6e"}
_PROXY_PORT, _MANAGER_PORT, _WORKER_PORT = 29000, 29001, 29005
_TMP = {"name": "shared-tmp", "hostPath": {"path": "/tmp", "type": "DirectoryOrCreate"}}


def head_pod(shape: GkeShape) -> Json:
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


def worker_pod(shape: GkeShape) -> Json:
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
        limits=shape.limits,
    )
    return _pod(shape, tpu_placement(shape) | {"restartPolicy": "OnFailure"}, worker)


def _pod(shape: GkeShape, spec: Json, container: Json) -> Json:
    container = container | {"volumeMounts": mounts({"shared-tmp": "/tmp"})}
    return shape.pod(spec | {"hostNetwork": True, "containers": [container], "volumes": [_TMP]})


def _server(
    shape: GkeShape,
    name: str,
    *,
    image: str = "server",
    ports: list[int],
    flags: Json,
    env: Json,
    limits: Json,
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


def gpu_pod(shape: GkeShape) -> Json:
    network = shape.hardware.gpu_network
    if network is None or not shape.cluster.jobset:
        plain = {"hostNetwork": shape.privileged, "volumes": [shared_memory()]}
        return shape.pod(_spec(shape, {}, {}) | plain)
    if network == "rdma":
        return _rdma(shape)
    if shape.cluster.legacy_gpu_layout:
        return _legacy(shape)
    return _tcpx(shape) if network == "tcpx" else _tcpxo(shape)


def _spec(shape: GkeShape, env: Json, paths: dict[str, str], prelude: str = "") -> Json:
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
        names = " ".join(shape.env)
        prelude = _NCCL.format(profile=profile, libraries=f"{_NVIDIA}/lib64", names=names) + prelude
    container = own_container(shape, env, shape.limits, prelude=prelude)
    container["volumeMounts"] = mounts(paths | {"dshm": "/dev/shm"})
    tolerations = [tolerate(key) for key in shape.limits]
    if "USE_GPUDIRECT" in env or (shape.cluster.jobset and not shape.privileged):
        tolerations.append(_USER_WORKLOAD)
    if gpus.family in RACKS:
        tolerations.append(_ARM)
    policy = gpus.topology and f"{gpus.family}-4-{gpus.topology}-placement-policy"
    selector = {f"{GKE}gke-accelerator": gpus.label, f"{GKE}placement-policy-name": policy}
    selector = {key: value for key, value in selector.items() if value and not gpus.node_selector}
    spec = placement(shape, selector, *tolerations) | {"containers": [container]}
    if shape.cluster.topology_scheduler:
        spec["schedulingGates"] = [{"name": f"gke.io/topology-aware-auto-{shape.workload.name}"}]
    return spec


def _rdma(shape: GkeShape) -> Json:
    paths = {"libraries": _NVIDIA, "gib": "/usr/local/gib"}
    spec = _spec(shape, {"USE_GPUDIRECT": "rdma", **_LIBRARY_PATH}, paths)
    on_host = host_paths({"libraries": f"{_ON_HOST}/nvidia", "gib": f"{_ON_HOST}/gib"})
    return shape.pod(spec | {"volumes": [*on_host, shared_memory()]}, _interfaces(shape))


def _tcpx(shape: GkeShape) -> Json:
    libraries = {"libraries": f"{_NVIDIA}/lib64"}
    command = [*_TCPX.split(), "--uds_path", "/run/tcpx", "--setup_param", '"--verbose 128 2 0 "']
    paths = libraries | {"tcpx-socket": "/run/tcpx"} | _KERNEL_PATHS
    daemon = _daemon("tcpx-daemon", f"{_TCPX_IMAGE}:v2.0.11", command, paths)
    spec = _spec(shape, {"USE_GPUDIRECT": "tcpx", **_LIBRARY_PATH}, libraries | {"tcpx-socket": "/tmp"})
    on_host = {"libraries": f"{_ON_HOST}/nvidia/lib64", "tcpx-socket": "/run/tcpx"}
    return _with_sidecar(shape, spec, daemon, on_host, ["NET_ADMIN"], _DEVICES)


def _tcpxo(shape: GkeShape) -> Json:
    paths = {"libraries": _NVIDIA} | _KERNEL_PATHS
    daemon = _daemon("tcpxo-daemon", _TCPXO_IMAGE, ["/bin/sh", "-ec", _TCPXO], paths)
    env = {"USE_GPUDIRECT": "tcpxo", "NCCL_FASTRAK_LLCM_DEVICE_DIRECTORY": _APERTURE, **_LIBRARY_PATH}
    spec = _spec(shape, env, {"libraries": _NVIDIA, "aperture-devices": _APERTURE})
    on_host = {"libraries": f"{_ON_HOST}/nvidia", "aperture-devices": _APERTURE}
    rights, devices = ["NET_ADMIN", "NET_BIND_SERVICE"], [*_DEVICES, "dmabuf_import_helper"]
    return _with_sidecar(shape, spec, daemon, on_host, rights, devices)


def _legacy(shape: GkeShape) -> Json:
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
    launch = _LAUNCH.format(names=" ".join(shape.env))
    spec = _spec(shape, env, paths, f"trap '{{ : >{ended}; }} 2>/dev/null' EXIT\n{launch}")
    spec["containers"].insert(0, daemon)
    return shape.pod(spec | {"hostNetwork": True, "volumes": volumes})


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
    shape: GkeShape, spec: Json, daemon: Json, on_host: dict[str, str], rights: list[str], devices: list[str]
) -> Json:
    sidecar = daemon | {"restartPolicy": "Always", "securityContext": {"capabilities": {"add": rights}}}
    volumes = [*host_paths(on_host | {"sys": "/sys", "proc-sys": "/proc/sys"}), shared_memory("128Gi")]
    given = {f"devices.gke.io/container.{daemon['name']}": "".join(f"- path: /dev/{d}\n" for d in devices)}
    return shape.pod(spec | {"initContainers": [sidecar], "volumes": volumes}, given | _interfaces(shape))


def _interfaces(shape: GkeShape) -> Json:
    networks = shape.cluster.networks or ("default", "vpc1", "vpc2", "vpc3", "vpc4")  # only A3 may name none
    interfaces = [{"interfaceName": f"eth{n}", "network": network} for n, network in enumerate(networks)]
    return {
        "networking.gke.io/default-interface": "eth0",
        "networking.gke.io/interfaces": json.dumps(interfaces),
    }
