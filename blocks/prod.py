"""Production: the one place that says where tests run, and where their results go."""

from seatrial import GkeCluster, NodePool, Site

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
        location="australia-southeast1",
        name="a3plus-benchmark",
        legacy_gpu_layout=True,
        topology_scheduler=True,
    ),
}

site = Site(
    name="prod",
    production=True,
    output="gs://ml-auto-solutions/output",
    targets=clusters,
    secrets={"HF_TOKEN": "hf-token"},
)
