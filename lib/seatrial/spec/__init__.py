"""Frozen descriptions of tests, workloads and results. No I/O, but for xlml."""
