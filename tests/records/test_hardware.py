"""The leases by which the janitor knows this machine's dead runs."""

import pytest

from seatrial import KubernetesCluster, Site, Slurm
from seatrial.records.hardware import Leases, dead_runs


@pytest.mark.parametrize(
    ("used", "moved"),
    [
        (Slurm(folder="/a"), Slurm(folder="/b")),
        (Slurm(folder="/a", login="one"), Slurm(folder="/a", login="two")),
        (KubernetesCluster(context="one"), KubernetesCluster(context="two")),
    ],
)
def test_a_sweep_of_another_place_does_not_take_a_dead_runs_lease(used, moved, tmp_path, monkeypatch):
    def dead_on(target):
        with dead_runs(Site(name="lab", targets={"gpus": target}), "gpus") as dead:
            return dead.flow_run_ids

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    leases = Leases(Site(name="lab", targets={"gpus": used}), "run", "flow-run")
    leases.take(["gpus"])
    leases.release(still_in_use=["gpus"])
    assert (dead_on(moved), dead_on(used.model_copy(update={"capacity": 8}))) == (set(), {"flow-run"})
