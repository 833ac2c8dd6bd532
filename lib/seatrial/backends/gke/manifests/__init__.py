"""Pure functions that render a workload's Kubernetes manifests."""

from seatrial.backends.gke.manifests.objects import kept_marker, render
from seatrial.backends.gke.manifests.shape import host_count, hosts_of

__all__ = ["host_count", "hosts_of", "kept_marker", "render"]
