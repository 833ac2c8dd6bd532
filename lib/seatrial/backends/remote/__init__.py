"""What the backends for VMs and Slurm share: the supervisor of a host's scripts, and SSH."""
