"""Node objects as GKE makes them. The figures are stated here, so that they check the product's own."""

import re

GKE = "cloud.google.com/gke-"
POOL = f"{GKE}nodepool"
# family: (cores in a chip, label, machine type)
TPUS = {
    "v4": (2, "tpu-v4-podslice", "ct4p-hightpu"),
    "v5p": (2, "tpu-v5p-slice", "ct5p-hightpu"),
    "tpu7": (2, "tpu7", "tpu7-standard"),
    "tpu7x": (2, "tpu7x", "tpu7x-standard"),
    "v5litepod": (1, "tpu-v5-lite-podslice", "ct5lp-hightpu"),
    "v6e": (1, "tpu-v6e-slice", "ct6e-standard"),
}
FLAT = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
CUBES = {1: "1x1x1", 4: "2x2x1", 8: "2x2x2", 16: "2x2x4", 32: "2x4x4", 64: "4x4x4", 128: "4x4x8"}
CUBES |= {192: "4x4x12", 256: "4x8x8", 512: "8x8x8"}
GPUS = {
    "v100": "nvidia-tesla-v100",
    "l4": "nvidia-l4",
    "a100-40gb": "nvidia-tesla-a100",
    "a100-80gb": "nvidia-a100-80gb",
    "h100-80gb": "nvidia-h100-80gb",
    "h100-mega-80gb": "nvidia-h100-mega-80gb",
    "h200-141gb": "nvidia-h200-141gb",
    "b200": "nvidia-b200",
}


def hardware(accelerator, topology=None):
    """The hosts in one slice or group, their labels, and their resources."""
    family, size = re.fullmatch(r"(.+)-(\d+)", accelerator).groups()
    if family in GPUS:
        return 1, {f"{GKE}accelerator": GPUS[family]}, {"cpu": "208", "nvidia.com/gpu": size}
    if family not in TPUS:
        return int(size), {"node.kubernetes.io/instance-type": family}, {"cpu": family.rpartition("-")[2]}
    cores, label, machine = TPUS[family]
    chips = int(size) // cores
    topology = topology or (FLAT if cores == 1 else CUBES)[chips]
    labels = {f"{GKE}tpu-accelerator": label, f"{GKE}tpu-topology": topology}
    labels["node.kubernetes.io/instance-type"] = f"{machine}-{min(chips, 4)}t"
    if family.startswith("tpu7") and chips > 4:
        labels["cloud.google.com/placement-policy-name"] = f"{accelerator}-{topology}-placement-policy"
    return max(1, chips // 4), labels, {"cpu": "208", "google.com/tpu": str(min(chips, 4))}


def node(name, labels, resources, port):
    taints = [{"key": key, "value": "present", "effect": "NoSchedule"} for key in resources if "/" in key]
    capacity = {"memory": "1800Gi", "ephemeral-storage": "1Ti", "pods": "110"} | resources
    return {
        "kind": "Node",
        "metadata": {
            "name": name,
            "labels": {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux"} | labels,
        },
        "spec": {"taints": taints},
        "status": {
            "capacity": capacity,
            "allocatable": capacity,
            "conditions": [{"type": "Ready", "status": "True", "reason": "KubeletReady"}],
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": port}},
        },
    }
