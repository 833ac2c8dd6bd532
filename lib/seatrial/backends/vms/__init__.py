"""TPU VMs and GPU VMs: a provider makes the machines, and one SSH layer runs the test on them."""
