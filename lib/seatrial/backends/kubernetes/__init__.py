"""Workloads on any Kubernetes cluster, through its API."""
