"""Workloads on GKE clusters, through the Kubernetes API."""
