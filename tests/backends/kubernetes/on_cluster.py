"""What the tests of a cluster of no particular provider share."""

import pytest

from seatrial import KubernetesCluster
from tests.backends.gke.on_cluster import IMAGE, OnCluster


class OnAnyCluster(OnCluster):
    """Each host takes one GPU of the only node."""

    @pytest.fixture
    def target(self, cluster):
        return KubernetesCluster(namespace=cluster.namespace, **self.settings)

    def person_env(self):
        env = self.cluster.kubectl_env("unused")
        return env | {"KUBECONFIG": str(self.cluster.kubeconfig_file)}

    def fields_for(self, hosts):
        if not self.cluster.node_count:
            self.cluster.add_node({"nvidia.com/gpu": "16"})
        return {"accelerator": "h100-80gb-1", "replicas": hosts, "image": IMAGE}
