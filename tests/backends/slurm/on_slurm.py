import pytest

from seatrial.backends.slurm import cluster
from seatrial.site.model import Site
from tests.backends.contract import BackendFixtures


class OnSlurm(BackendFixtures):
    """The flow's machine is the login node."""

    over_ssh = False

    @pytest.fixture(autouse=True)
    def _quick_squeue(self, monkeypatch):
        monkeypatch.setattr(cluster, "SQUEUE_SECONDS", 0.5)

    @pytest.fixture
    def target(self, slurm, tmp_path):
        return slurm.target(tmp_path / "shared", self.over_ssh)

    @pytest.fixture
    def make_backend(self, target):
        return lambda site: Site(name=site).backend(target)

    @pytest.fixture
    def workload_fields(self, target):
        return {"target": target}


class OverSsh(OnSlurm):
    over_ssh = True

    @pytest.fixture(autouse=True)
    def _own_ssh(self, slurm, tmp_path):
        """A person's `ssh` has their key, and knows the host."""
        (key := tmp_path / "key").touch(0o600)
        key.write_text(slurm.key)
        (tmp_path / "known_hosts").write_text(f"* {slurm.host_key}\n")
        options = f"-F none -i {key} -o UserKnownHostsFile={tmp_path}/known_hosts -o BatchMode=yes"
        (ssh := tmp_path / "programs/ssh").write_text(f'#!/bin/sh\nexec /usr/bin/ssh {options} "$@"\n')
        ssh.chmod(0o755)
