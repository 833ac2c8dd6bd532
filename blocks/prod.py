"""Production: the one place that says where tests run, and where their results go."""

from seatrial import BigQueryHistory, GkeCluster, NodePool, Site, TpuVms, VmOptions

clusters = {
    "v4-8": GkeCluster(project="tpu-prod-env-multipod", location="us-central2", name="v4-8-maxtext"),
    "v4-128": GkeCluster(
        project="cloud-tpu-multipod-dev",
        location="us-central2",
        name="v4-128-bodaborg-us-central2-b",
    ),
    "a3": GkeCluster(
        project="supercomputer-testing",
        location="us-east5",
        name="maxtext-a3",
        legacy_gpu_layout=True,
        node_pool=NodePool(name="maxtext-a3-np-0", size=10),
    ),
    "a3plus": GkeCluster(
        project="supercomputer-testing",
        location="us-east5",
        name="a3plus-benchmark",
        legacy_gpu_layout=True,
        topology_scheduler=True,
    ),
    "v100": GkeCluster(
        project="cloud-ml-auto-solutions", location="us-central1", name="gpu-uc1", jobset=False, queue=None
    ),
}

UBUNTU = VmOptions(runtime_version="tpu-ubuntu2204-base")
ML_AUTO = {"project": "cloud-ml-auto-solutions", "subnetwork": "default", "options": UBUNTU}

vms = {
    "v2-on-demand": TpuVms(zone="us-central1-c", **ML_AUTO),
    "v2-reserved": TpuVms(zone="us-central1-c", billing="reserved", **ML_AUTO),
    "v3-reserved": TpuVms(zone="us-east1-d", billing="reserved", **ML_AUTO),
    "v4-on-demand": TpuVms(zone="us-central2-b", **ML_AUTO),
    "v5e-reserved": TpuVms(
        project="tpu-prod-env-automated",
        zone="us-east1-c",
        billing="reserved",
        network="projects/tpu-prod-env-automated/global/networks/mas-test",
        subnetwork="projects/tpu-prod-env-automated/regions/us-east1/subnetworks/mas-test",
        options=UBUNTU,
    ),
    "v5p-reserved": TpuVms(
        project="tpu-prod-env-automated",
        zone="us-east5-a",
        billing="reserved",
        network="projects/tpu-prod-env-automated/global/networks/mas-test",
        subnetwork="projects/tpu-prod-env-automated/regions/us-east5/subnetworks/mas-test",
        options=VmOptions(runtime_version="v2-alpha-tpuv5"),
    ),
    "v6e-on-demand": TpuVms(
        project="cloud-ml-benchmarking",
        zone="us-east5-b",
        network="projects/cloud-ml-benchmarking/global/networks/mas-test",
        subnetwork="projects/cloud-ml-benchmarking/regions/us-east5/subnetworks/mas-test",
        options=VmOptions(runtime_version="v2-alpha-tpuv6e"),
    ),
}

site = Site(
    name="prod",
    production=True,
    output="gs://ml-auto-solutions/output",
    history=BigQueryHistory(project="cloud-ml-auto-solutions", dataset="xlml_dataset"),
    targets={**clusters, **vms},
    secrets={"HF_TOKEN": "hf-token"},
)
