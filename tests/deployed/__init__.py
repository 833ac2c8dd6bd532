"""Seatrial as it is deployed: a Prefect server on PostgreSQL, a Kubernetes worker, and flow pods."""
