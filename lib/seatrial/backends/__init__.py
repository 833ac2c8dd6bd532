"""Run a workload on one kind of hardware."""
