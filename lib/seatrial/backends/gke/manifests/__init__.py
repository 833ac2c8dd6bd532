"""What is sent to a cluster for a workload. All of it is pure."""

from seatrial.backends.gke.manifests.objects import render
from seatrial.backends.gke.manifests.shape import host_count, hosts_of

__all__ = ["host_count", "hosts_of", "render"]
