"""Pod templates for GPUs, with what each kind of machine needs for GPUDirect."""

import json

from seatrial.backends.gke.manifests import labels
from seatrial.backends.gke.manifests.container import (
    Json,
    annotation,
    host_path,
    literal,
    mounts,
    own_container,
    shared_memory,
    variables,
)
from seatrial.backends.gke.manifests.pods import GKE, jobset_variables, placement, pod, tolerate
from seatrial.backends.gke.manifests.shape import Shape

GPU = "nvidia.com/gpu"
_ON_HOST = "/home/kubernetes/bin"
_NVIDIA = "/usr/local/nvidia"
_LIBRARY_PATH = {"LD_LIBRARY_PATH": f"{_NVIDIA}/lib64"}
_USER_WORKLOAD = {"key": "user-workload", "operator": "Equal", "value": "true", "effect": "NoSchedule"}
_ARM = {"key": "kubernetes.io/arch", "operator": "Equal", "value": "arm64", "effect": "NoSchedule"}
_KERNEL = [host_path("sys", "/sys"), host_path("proc-sys", "/proc/sys")]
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
        return _plain(shape)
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


def _plain(shape: Shape) -> Json:
    return pod(
        shape, _spec(shape, {}, {}) | {"hostNetwork": shape.cluster.jobset, "volumes": [shared_memory()]}
    )


def _rdma(shape: Shape) -> Json:
    spec = _spec(
        shape, {"USE_GPUDIRECT": "rdma", **_LIBRARY_PATH}, {"libraries": _NVIDIA, "gib": "/usr/local/gib"}
    )
    spec["volumes"] = [
        host_path("libraries", f"{_ON_HOST}/nvidia"),
        host_path("gib", f"{_ON_HOST}/gib"),
        shared_memory(),
    ]
    return _networked(shape, spec, shape.cluster.networks, {})


def _tcpx(shape: Shape) -> Json:
    libraries = {"libraries": f"{_NVIDIA}/lib64"}
    command = [*_TCPX.split(), "--uds_path", "/run/tcpx", "--setup_param", '"--verbose 128 2 0 "']
    paths = libraries | {"tcpx-socket": "/run/tcpx"} | _KERNEL_PATHS
    daemon = _daemon("tcpx-daemon", f"{_TCPX_IMAGE}:v2.0.11", command, paths)
    spec = _spec(shape, {"USE_GPUDIRECT": "tcpx", **_LIBRARY_PATH}, libraries | {"tcpx-socket": "/tmp"})
    spec["initContainers"] = [_native_sidecar(daemon, "NET_ADMIN")]
    spec["volumes"] = [
        host_path("libraries", f"{_ON_HOST}/nvidia/lib64"),
        host_path("tcpx-socket", "/run/tcpx"),
        *_KERNEL,
        shared_memory("128Gi"),
    ]
    networks = shape.cluster.networks or ("default", "vpc1", "vpc2", "vpc3", "vpc4")
    return _networked(shape, spec, networks, _devices(daemon, _DEVICES))


def _tcpxo(shape: Shape) -> Json:
    paths = {"libraries": _NVIDIA} | _KERNEL_PATHS
    daemon = _daemon("tcpxo-daemon", _TCPXO_IMAGE, ["/bin/sh", "-ec", _TCPXO], paths)
    env = {"USE_GPUDIRECT": "tcpxo", "NCCL_FASTRAK_LLCM_DEVICE_DIRECTORY": _APERTURE, **_LIBRARY_PATH}
    spec = _spec(shape, env, {"libraries": _NVIDIA, "aperture-devices": _APERTURE})
    spec["initContainers"] = [_native_sidecar(daemon, "NET_ADMIN", "NET_BIND_SERVICE")]
    spec["volumes"] = [
        host_path("libraries", f"{_ON_HOST}/nvidia"),
        host_path("aperture-devices", _APERTURE),
        *_KERNEL,
        shared_memory("128Gi"),
    ]
    return _networked(
        shape, spec, shape.cluster.networks, _devices(daemon, [*_DEVICES, "dmabuf_import_helper"])
    )


def _legacy(shape: Shape) -> Json:
    """Return xpk 0.4's pod: the host's network, and a daemon container that ends when a file appears."""
    tcpx = shape.hardware.gpu_network == "tcpx"
    paths = {"libraries": f"{_NVIDIA}/lib64", "ended": "/usr/share/workload"}
    ended = f"{paths['ended']}/workload_terminated"
    volumes = [
        host_path("libraries", f"{_ON_HOST}/nvidia/lib64"),
        {"name": "ended", "emptyDir": {}},
        shared_memory("200Gi" if tcpx else "1Gi"),
    ]
    if tcpx:
        name, image, start = (
            "tcpd-daemon",
            f"{_TCPX_IMAGE}:v2.0.9",
            f'{_TCPX} --setup_param "--verbose 128 2 0"',
        )
        paths |= {"tcpd-socket": "/tmp", "nccl-plugin": "/usr/local/tcpx"}
        volumes += [host_path("tcpd-socket", "/run/tcpx"), {"name": "nccl-plugin", "emptyDir": {}}]
    else:
        name, image, start = "fastrak-daemon", _TCPXO_IMAGE, _TCPXO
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


def _native_sidecar(daemon: Json, *capabilities: str) -> Json:
    return daemon | {
        "restartPolicy": "Always",
        "securityContext": {"capabilities": {"add": list(capabilities)}},
    }


def _devices(daemon: Json, devices: list[str]) -> Json:
    return {f"devices.gke.io/container.{daemon['name']}": "".join(f"- path: /dev/{d}\n" for d in devices)}


def _networked(shape: Shape, spec: Json, networks: tuple[str, ...], annotations: Json) -> Json:
    interfaces = [{"interfaceName": f"eth{n}", "network": network} for n, network in enumerate(networks)]
    annotations = annotations | {
        "networking.gke.io/default-interface": "eth0",
        "networking.gke.io/interfaces": json.dumps(interfaces),
    }
    return pod(shape, spec, annotations)
