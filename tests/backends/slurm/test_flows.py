"""Suites and commands, through the real engine, on a real Slurm."""

import os
import shutil
from datetime import timedelta

import pytest

from seatrial import Test
from tests.cli.helpers import finish, start, write_suite
from tests.engine.running import run_tests
from tests.helpers import wait_for
from tests.programs import program
from tests.trainers.suite import BIN, PROGRAMS, recipe

pytestmark = pytest.mark.slow


@pytest.fixture
def site_file(slurm, tmp_path):
    def site_file(over_ssh=True, **fields):
        target = slurm.target(tmp_path / "shared", over_ssh, **fields).model_dump(mode="json")
        site = {"name": "lab", "output": f"{tmp_path}/shared/output", "targets": {"slurm": target}}
        (file := tmp_path / "lab.py").write_text(f"from seatrial import Site\nsite = Site(**{site!r})\n")
        return str(file)

    umask = os.umask(0)  # the flow may be root, and its jobs are not
    yield site_file
    os.umask(umask)


def test_torchrun_on_two_nodes_passes_on_its_loss_and_a_hung_rank_is_named(prefect, site_file, tmp_path):
    program(str(BIN / "torchrun"))
    healthy = recipe("torchrun", tmp_path / "job", FAULT="none").replace(name="healthy", target="slurm")
    shutil.copy(PROGRAMS / "inject.py", tmp_path / "job")
    # It is silent only from the moment that rank 1 hangs, however slowly PyTorch loads.
    talk = 'until [ -e "$SEATRIAL_OUTPUT/injected" ]; do echo training; sleep 1; done &\n'
    run = talk + healthy.run.replace("train.py", "inject.py sleep 1 20 train")
    hung = healthy.replace(name="hung", run=run, stall_timeout=timedelta(seconds=6))
    night = run_tests(healthy, hung, site=site_file(), max_parallel=1)
    healthy, hung = night.results["healthy"], night.results["hung"]
    assert (healthy.verdict, "loss" in healthy.headline) == ("passed", True), healthy.headline
    assert (hung.verdict, hung.cause) == ("failed", "hang"), hung.headline
    assert "rank 1 is in sleep (inject.py:" in hung.headline


def test_capacity_holds_and_a_preempted_test_is_tried_again(prefect, slurm, site_file, tmp_path):
    preempt = 'sbatch -p urgent -w "$SLURMD_NODENAME" -c 64 -o /dev/null --wrap true; sleep 300'
    preempt = f'if mkdir {tmp_path}/once; then env -i PATH="$PATH" {preempt}; fi'
    alone = f"mkdir {tmp_path}/alone; sleep 1; rmdir {tmp_path}/alone"
    tests = [Test(name=f"t{n}", target="slurm", run=f"{alone}; {preempt}") for n in range(3)]
    night = run_tests(*tests, site=site_file(over_ssh=False, capacity=1))
    assert set(night.verdicts.values()) == {"passed"}
    assert sorted(result.attempts for result in night.results.values()) == [1, 1, 2]
    assert not list(tmp_path.glob("shared/seatrial-lab/t*"))


def test_doctor_run_and_the_janitor(slurm, site_file, tmp_path):
    def seatrial(*words, **fields):
        return start(tmp_path, *words, "--site", site_file(**fields))

    write_suite(tmp_path, f"yield Test(name='long', target='slurm', run='touch {tmp_path}/up; sleep 300')")
    for command in (["doctor"], ["run", "sample"]):
        done = finish(seatrial(*command, partition="bacth"))
        assert done["status"] and "no partition 'bacth'" in done["out"] + done["err"], done
    assert finish(seatrial("doctor"))["status"] == 0
    run = seatrial("run", "sample")
    wait_for((tmp_path / "up").exists, "the script")
    run.kill()
    finish(run)
    assert slurm.jobs()
    done = finish(seatrial("janitor"))
    assert (done["status"], "long-" in done["out"]) == (0, True), done
    wait_for(lambda: not slurm.jobs(), "the job's end")
