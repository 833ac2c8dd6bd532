"""The Slurm backend's decisions, with no Slurm."""

import asyncio
import subprocess
import time
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from unittest.mock import AsyncMock

import pytest

from seatrial import Accelerator, BadInput, GkeOptions, HostExit, Interrupted, Slurm, Test, Tick
from seatrial.backends import base
from seatrial.backends.slurm import monitor
from seatrial.backends.slurm.backend import container_for, partition_problem
from seatrial.backends.slurm.cluster import Job, Listing, parse_squeue
from seatrial.backends.slurm.monitor import Monitor, fault_of
from seatrial.site.model import Site
from seatrial.spec.errors import InfraError
from tests.helpers import workload_of
from tests.programs import program

DIGEST = "sha256:" + "ab" * 32
TARGET = Slurm(folder="/shared")


def workload(**fields):
    return workload_of(Test(name="t", run="true", **fields), "/out", target=TARGET)


def test_its_scripts_pass_shellcheck():
    scripts = sorted(Path(base.__file__).parent.rglob("*.sh"))
    done = subprocess.run([program("shellcheck"), *scripts], capture_output=True, text=True)
    assert (len(scripts) > 3, done.stdout) == (True, "")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"folder": "shared"}, "absolute path"),
        ({"folder": "/a b"}, "no spaces"),
        ({"folder": "/a;reboot"}, "absolute path"),
        ({"folder": "/a/%j"}, "absolute path"),
        ({"partition": "a b"}, "one name"),
        ({"login": "-oProxyCommand=x"}, "USER@HOST"),
        ({"login": "me@host:99999"}, "USER@HOST"),
        ({"ssh_key": "KEY"}, "add login"),
        ({"login": "host", "host_key": "SHA256:abc"}, "give the public key"),
        ({"sbatch": "--mem=0"}, "must be a list"),
        ({"sbatch": ["--qos high"]}, "'--name=value'"),
        ({"sbatch": ["-N2"]}, "'--name=value'"),
        *[
            ({"sbatch": [each]}, "Seatrial's to set")
            for each in ("--array=1-2", "--arr=1", "--requeue", "--gres=gpu")
        ],
    ],
)
def test_a_bad_field_is_refused(fields, words):
    with pytest.raises(BadInput, match=words):
        Slurm(**{"folder": "/shared"} | fields)


def test_a_private_key_in_place_of_a_name_is_not_repeated():
    for field in ("ssh_key", "host_key"):
        with pytest.raises(BadInput) as raised:
            Slurm(
                folder="/shared", login="host", **{field: "-----BEGIN OPENSSH PRIVATE KEY-----\nb3BlbnNzaC1r"}
            )
        assert "b3Bl" not in str(raised.value)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"image": "trainer:1"}, "runs no containers"),
        ({"accelerator": "v4-8"}, "cannot be asked for v4-8"),
        ({"options": GkeOptions(max_restarts=1)}, "GkeOptions are not for Slurm"),
    ],
)
def test_what_cannot_run_is_named(fields, words):
    [problem] = TARGET.problems(Test(name="t", run="true", **fields))
    assert words in problem


@pytest.mark.parametrize(
    ("folder", "can"), [("/shared/out/", True), ("/shared-2/", False), ("/shared/../home/", False)]
)
def test_only_its_own_folder_is_known_to_be_shared(folder, can):
    assert TARGET.can_write(Test(name="t", run="true"), folder) == can


def test_a_job_asks_for_the_sites_gpus_and_jax_takes_them_all():
    test = Test(name="t", run="true", accelerator="mi300x-2", replicas=3, timeout=timedelta(seconds=61))
    test = test.on([Accelerator(name="mi300x-2", chips=2, gres="gpu:mi300x")])
    target = Slurm(folder="/shared/", account="ml", sbatch=["--mem=0", "--gres-flags=enforce-binding"])
    [job] = Site(name="lab").backend(target).render(workload_of(test, "/out", target=target))
    assert {"--mem=0", "--account=ml", "--gres=gpu:mi300x:2", "--nodes=3", "--time=4"} < set(job["command"])
    assert (job["env"]["JAX_LOCAL_DEVICE_IDS"], list(target.notes(test))) == ("0,1", [])
    assert "any type" in next(target.notes(Test(name="t", run="true", accelerator="h100-80gb-8")))


@pytest.mark.parametrize(
    ("containers", "image", "words"),
    [
        ("pyxis", f"nvcr.io/nvidia/jax:25@{DIGEST}", f"--container-image=nvcr.io#nvidia/jax:{DIGEST} "),
        ("pyxis", f"team/jax:25@{DIGEST}", f"--container-image=team/jax:{DIGEST} --container-mounts=/s:/s"),
        ("pyxis", f"host:5000/jax@{DIGEST}", f"--container-image=host:5000#jax:{DIGEST} "),
        ("apptainer", f"a.io/jax:25@{DIGEST}", f"apptainer exec --nv --bind /s docker://a.io/jax@{DIGEST}"),
    ],
)
def test_an_image_is_named_by_its_digest(containers, image, words):
    target = Slurm(folder="/s", containers=containers)
    assert words in " ".join(container_for(workload(image=image, accelerator="l4-1"), target))


@pytest.mark.parametrize(
    ("row", "fields", "words"),
    [
        ("Default=YES MaxNodes=UNLIMITED MaxTime=UNLIMITED TotalNodes=2", {}, None),
        ("Default=YES MaxNodes=1 MaxTime=UNLIMITED TotalNodes=9", {}, "gives 1"),
        ("Default=YES MaxNodes=2 MaxTime=01:01:00 TotalNodes=9", {}, "by 1 min"),
        ("Default=YES MaxNodes=2 MaxTime=1-00:00:00 TotalNodes=9", {}, None),
        ("Default=YES MaxNodes=1 MaxTime=00:10:00 TotalNodes=9", {"sbatch": ["--qos=long"]}, None),
        ("Default=NO MaxNodes=1 MaxTime=00:10:00 TotalNodes=9", {}, None),
    ],
)
def test_a_partitions_limits(row, fields, words):
    problem = partition_problem(workload(replicas=2), Slurm(folder="/s", **fields), f"PartitionName=p {row}")
    assert problem is None if words is None else words in problem


@pytest.mark.parametrize(
    ("line", "cause", "retry"),
    [
        ("FAILED|36608|2027-01-01T00:00:00|NonZeroExitCode", "preempted", True),
        ("COMPLETED|0|2027-01-01T00:00:00|None", "preempted", True),
        ("RUNNING|0|2027-01-01T00:00:00|None", None, None),
        ("SUSPENDED|0|N/A|None", "preempted", True),
        ("FAILED|768|N/A|NonZeroExitCode", None, None),
        ("FAILED|16896|N/A|NonZeroExitCode", "config", False),
        ("FAILED|66:0|N/A|NonZeroExitCode", "config", False),
        ("CANCELLED||N/A|None", "node_lost", True),
        ("NODE_FAIL|0|None|NodeDown", "node_lost", True),
        ("OUT_OF_MEMORY|253|N/A|OutOfMemory", "out_of_memory", False),
        ("FAILED|0|N/A|BadConstraints", "config", False),
        ("PENDING|0|N/A|QOSMaxGRESPerJob", "config", False),
        ("PENDING|0|N/A|AssocMaxWallDurationPerJobLimit", "config", False),
        ("PENDING|0|N/A|QOSMaxGRESPerUser", None, None),
        ("PENDING|0|N/A|ReqNodeNotAvail, UnavailableNodes:n[1-2]", None, None),
        ("PENDING|0|N/A|PartitionNodeLimit", None, None),  # also while nodes are down
    ],
)
def test_what_slurms_word_means(line, cause, retry):
    [job] = parse_squeue(f"squeue: a warning\n7|{line}|name  \n")["name"]
    fault = fault_of(job, has_started=False)
    assert (fault and fault.cause, fault and fault.retry) == (cause, retry)


def status(exit=None, stop=None, fetched=True, now=9):
    notes = [
        "1,boot,1000000",
        exit and "yes,8",
        exit and f"8,{exit},run,-,,8",
        None,
        None,
        stop and f"{stop},7",
    ]
    notes += [None, exit and fetched and "yes,9", None, None, None]
    return f"node {now}000000 yes {' '.join(note or '-' for note in notes)}"


class Looks:
    """A cluster that shows these notes, one look after another, and always this state of the job."""

    def __init__(self, state, *looks):
        self._jobs, self._looks = [Job("7", state, 0, False, "None")] if state else [], list(looks)

    @property
    def listing(self):
        return Listing(time.monotonic(), {"job": self._jobs})

    def job_name(self, name):
        return "job"

    def following(self, name):
        return nullcontext()

    async def next_look(self, name):
        await asyncio.sleep(0)
        notes = self._looks.pop(0) if self._looks[1:] else self._looks[0]
        return notes and {"label": "{}", "claim": "7"} | notes


PASSED, RUNS = status("0"), status()


@pytest.mark.parametrize(
    ("state", "looks", "ending"),
    [
        ("COMPLETED", [{"0": RUNS, "1": RUNS}, None, {"0": PASSED, "1": PASSED}], [0, 0]),
        (None, [{"0": PASSED, "1": status("3")}], [0, 3]),
        ("NODE_FAIL", [{"0": PASSED, "1": PASSED}], [0, 0]),
        ("NODE_FAIL", [{"0": status("1"), "1": RUNS}], [1, "node_lost"]),
        ("COMPLETED", [{"0": PASSED, "1": RUNS}], [0, "node_lost"]),
        ("COMPLETED", [{"0": PASSED}], ["node_lost"]),
        ("COMPLETED", [{"0": PASSED, "1": PASSED[:30]}], ["node_lost"]),
        (None, [{"0": PASSED, "1": status("0", stop="signalled")}], [0, "node_lost"]),
        ("PREEMPTED", [{"0": PASSED, "1": status("0", fetched=False)}], [0, "preempted"]),
    ],
)
async def test_only_every_hosts_own_exit_is_a_verdict(state, looks, ending, monkeypatch):
    monkeypatch.setattr(monitor, "SETTLE_SECONDS", 0.2 if isinstance(ending[-1], str) else 60)
    events = [each async for each in Monitor(Looks(state, *looks), workload(replicas=2), {}).events(None)]
    ends = [each for each in events if isinstance(each, HostExit | Interrupted)]
    assert [each.code if isinstance(each, HostExit) else each.cause for each in ends] == ending


async def test_time_stands_still_with_a_node_that_says_nothing():
    looks = [{"0": status(now=now), "1": RUNS} for now in (10, 500)] + [{"0": PASSED, "1": PASSED}]
    events = Monitor(Looks("RUNNING", *looks), workload(replicas=2), {}).events(None)
    assert [each.at.timestamp() async for each in events if isinstance(each, Tick)] == [9]


async def test_a_folder_that_no_node_was_free_to_check_has_not_passed():
    backend = Site(name="lab").backend(TARGET)
    backend._cluster = AsyncMock(root="/shared")
    backend._cluster.slurm.side_effect = InfraError("srun: Requested nodes are busy")
    assert "unknown, as srun: Requested nodes are busy" in (await backend._probe(workload())).problem
