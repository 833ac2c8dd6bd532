"""Pure functions that render a workload's Kubernetes manifests."""

from seatrial.backends.kubernetes.manifests.container import host_count, hosts_of
from seatrial.backends.kubernetes.manifests.objects import kept_marker, render

__all__ = ["host_count", "hosts_of", "kept_marker", "render"]
