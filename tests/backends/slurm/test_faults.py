"""What Slurm does to a job, on a real Slurm."""

import asyncio
import re
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from uuid import uuid4

import psutil
import pytest

from seatrial import HostExit, InfraError, Interrupted, Started, Tick, Waiting
from seatrial.backends.slurm import monitor
from seatrial.backends.slurm.cluster import Job
from seatrial.site.model import Site
from tests.backends.contract import codes, follow, only, printed, until
from tests.backends.slurm.on_slurm import OnSlurm, OverSsh
from tests.backends.vms.on_vms import interruption, outcome_of
from tests.standins.vms.sshd import new_host_key

slow = pytest.mark.slow


class Helpers:
    @pytest.fixture
    async def with_target(self, target, site, describe, backend):
        """Return a backend and a workload, with other fields in the target."""
        backends = []

        def with_target(script="true", workload=(), **fields):
            changed = type(target)(**target.model_dump() | fields)
            backends.append(Site(name=site).backend(changed))
            return backends[-1], describe(script, **dict(workload)).model_copy(update={"target": changed})

        yield with_target
        await asyncio.gather(*(each.close() for each in backends))

    @pytest.fixture
    def runs(self, tmp_path):
        return tmp_path / "runs"


def node_of(target, workload, host):
    [note] = Path(target.folder).glob(f"*/{workload.name}/notes/{host}")
    return note.read_text().split()[0]


async def started(backend, workload):
    await follow(backend, workload, stop=lambda events: only(Started, events))


class TestFaults(Helpers, OnSlurm):
    @pytest.mark.parametrize("partition", [pytest.param("batch", marks=slow), "gentle"])
    @pytest.mark.parametrize("on_sigterm", ["exit 0", pytest.param("exit 143", marks=slow)])
    async def test_preemption_is_no_verdict(
        self, slurm, target, with_target, sleepers, partition, on_sigterm
    ):
        script = f"trap '{on_sigterm}' TERM\n{sleepers.command} &\nwait"
        backend, workload = with_target(script, {"hosts": 2}, partition=partition)
        await backend.provision(workload, {})
        await sleepers.reach(2)
        await started(backend, workload)
        slurm.preempt(node_of(target, workload, 1))
        events = await follow(backend, workload)
        assert (interruption(events), codes(events)) == (("preempted", True), {})
        await sleepers.reach(0)

    async def test_how_a_script_ends_after_slurms_sigcont_is_no_verdict(self, backend, start, sleepers):
        workload = await start(f"{sleepers.command} || exit 0")
        await sleepers.reach(1)
        [sleeper] = sleepers.alive()
        for parent in sleeper.parents()[:3]:  # the script, its supervisor and the task
            parent.resume()
        sleeper.terminate()
        events = await follow(backend, workload)
        assert (interruption(events), codes(events)) == (("node_lost", True), {})

    @slow
    async def test_a_preemption_that_reaches_the_task_late_is_no_verdict(self, backend, start, sleepers):
        workload = await start(f"{sleepers.command} || exit 0")
        await sleepers.reach(1)
        [sleeper] = sleepers.alive()
        _, supervisor, task = sleeper.parents()[:3]
        sleeper.terminate()
        await until(lambda: not supervisor.is_running(), "the script's end")
        await asyncio.sleep(0.4)  # the fault: a busy node holds up Slurm between two signals
        with suppress(psutil.NoSuchProcess):
            task.terminate()
        events = await follow(backend, workload)
        assert (interruption(events), codes(events)) == (("node_lost", True), {})

    @slow
    async def test_a_job_that_was_suspended_with_no_flow_is_no_timeout(self, slurm, backend, start, sleepers):
        workload = await start(sleepers.command, timeout=timedelta(seconds=8))
        await sleepers.reach(1)
        [sleeper], [job] = sleepers.alive(), slurm.jobs().values()
        deadline = time.time() + 8
        slurm.run("scontrol", "suspend", job)
        await until(lambda: sleeper.status() == "stopped" and time.time() > deadline, "its timeout")
        slurm.run("scontrol", "resume", job)
        await until(lambda: not slurm.jobs(), "its end")
        events = await follow(backend, workload)
        assert (interruption(events), codes(events)) == (("node_lost", True), {})

    @slow
    @pytest.mark.parametrize("host", [0, 1])
    async def test_a_node_that_is_set_down_is_no_verdict(self, slurm, target, backend, start, sleepers, host):
        workload = await start(sleepers.command, hosts=2)
        await started(backend, workload)
        slurm.set_down(node_of(target, workload, host))
        assert interruption(await follow(backend, workload)) == ("node_lost", True)
        await sleepers.reach(0)
        await backend.delete(workload.name)
        slurm.await_idle()

    @slow
    @pytest.mark.parametrize("peer", ["sleep 300", "exit 1"])
    async def test_a_node_that_dies_is_no_hang_and_no_failure(
        self, slurm, target, backend, start, gate, peer
    ):
        second = timedelta(seconds=8)
        workload = await start(f"echo up; {gate.wait}; {peer}", hosts=2, stall_timeout=second)
        await follow(backend, workload, stop=lambda events: printed(events) == b"up\nup\n")
        slurm.kill(node := node_of(target, workload, 1))
        try:
            gate.open()
            outcome, _ = await outcome_of(backend, workload)
            assert (outcome.interrupted.cause, outcome.expired) == ("node_lost", None)
        finally:
            slurm.start_node(node)
            await backend.delete(workload.name)
            slurm.await_idle()

    @slow
    async def test_a_persons_scancel_is_no_verdict(self, slurm, backend, start, sleepers):
        workload = await start(f"trap 'exit 0' TERM\n{sleepers.command} &\nwait")
        await sleepers.reach(1)
        slurm.run("scancel", *slurm.jobs().values())
        events = await follow(backend, workload)
        assert (interruption(events), codes(events)) == (("node_lost", True), {})
        await sleepers.reach(0)

    @slow
    @pytest.mark.parametrize("victim", ["$PPID", "$(ps -o ppid= $PPID)"], ids=["supervisor", "task"])
    async def test_a_script_whose_watcher_is_killed_does_not_pass(self, run, sleepers, victim):
        events = await run(
            f'[ "$SEATRIAL_HOST_INDEX" = 1 ] || kill -KILL {victim}; {sleepers.command}', hosts=2
        )
        assert interruption(events) == ("node_lost", True)
        await sleepers.reach(0)

    @slow
    async def test_a_script_whose_log_is_removed_does_not_pass(self, run):
        events = await run("rm ../host-0.log; echo 'loss: nan'")
        assert (interruption(events), codes(events)) == (("node_lost", True), {})

    @slow
    async def test_a_delete_also_ends_what_slurm_does_not_track(self, slurm, backend, start, sleepers):
        workload = await start(sleepers.command, setup=f"setsid {sleepers.command} >/dev/null 2>&1 &")
        await sleepers.reach(2)
        state = Path(sleepers.alive()[0].environ()["_SEATRIAL_FOLDER"])
        await backend.delete(workload.name)
        await until(lambda: not (sleepers.alive() or state.exists()), "its end", 15)

    @slow
    async def test_an_sbatch_that_timed_out_runs_once(self, slurm, backend, describe, runs):
        first = describe("true")
        await backend.provision(first, {})  # so that the partitions are known
        workload = describe(f"echo ran >> {runs}")
        with slurm.frozen_controller():
            await backend.provision(workload, {})
        assert codes(await follow(backend, workload)) == {0: 0}
        await until(lambda: not slurm.jobs(), "every job's end")
        assert runs.read_text() == "ran\n"

    async def test_a_job_that_is_queued_twice_runs_once(self, slurm, backend, describe, runs):
        workload = describe(f"echo ran >> {runs}")
        await backend.provision(workload, {})
        slurm.run(*backend.render(workload)[0]["command"])
        assert codes(await follow(backend, workload)) == {0: 0}
        await until(lambda: not slurm.jobs(), "both jobs' end")
        assert runs.read_text() == "ran\n"

    @slow
    async def test_with_the_controller_dead_jobs_end_and_new_ones_wait(
        self, slurm, backend, start, gate, runs
    ):
        running = await start(f"echo ran >> {runs}; {gate.wait}; echo last; exit 3", hosts=2)
        await started(backend, running)
        slurm.kill("slurmctld")
        try:
            gate.open()
            assert (await outcome_of(backend, running))[0].first_failure.code == 3
            with pytest.raises(InfraError, match="scancel says") as raised:
                await backend.delete(running.name)
            assert raised.value.retry and len(await backend.owned()) == 1
            new = await start(f"echo new >> {runs}")
        finally:
            slurm.start_controller()
        assert codes(await follow(backend, new)) == {0: 0}
        assert runs.read_text() == "ran\nran\nnew\n"
        await backend.delete(running.name)

    async def test_a_job_that_slurm_has_forgotten_keeps_its_verdict(
        self, slurm, connect, start, runs, monkeypatch
    ):
        workload = await start(f"echo ran >> {runs}; exit 4")
        await until(lambda: runs.exists() and not slurm.jobs(), "its end, with no flow")
        monkeypatch.setattr("seatrial.backends.slurm.cluster.parse_squeue", lambda text: {})
        later = connect()
        await later.provision(workload, {})
        assert codes(await follow(later, workload)) == {0: 4}
        assert (runs.read_text(), [each.size for each in await later.owned()]) == ("ran\n", [0])

    @slow
    async def test_a_lost_job_that_slurm_lists_as_running_is_not_waited_for(
        self, slurm, backend, start, sleepers, monkeypatch
    ):
        """A controller that is killed forgets the last seconds."""
        workload = await start(sleepers.command)
        await sleepers.reach(1)
        [(name, id)] = slurm.jobs().items()
        running = {name: [Job(id, "RUNNING", 0, False, "None")]}
        monkeypatch.setattr("seatrial.backends.slurm.cluster.parse_squeue", lambda text: running)
        monkeypatch.setattr(monitor, "SETTLE_SECONDS", 2)
        slurm.run("scancel", id)
        async with asyncio.timeout(20):
            assert interruption(await follow(backend, workload)) == ("node_lost", True)

    @slow
    async def test_with_no_flow_a_job_ends_itself(self, slurm, backend, start, sleepers):
        timed = await start(f"trap '' TERM; {sleepers.command}", hosts=2, timeout=timedelta(seconds=1))
        await start(f'[ "$SEATRIAL_HOST_INDEX" = 1 ] || exit 3; {sleepers.command}', hosts=2, setup="true")
        await backend.close()
        await until(lambda: not slurm.jobs(), "their end")
        assert not sleepers.alive()
        assert [exit.reason for exit in only(HostExit, await follow(backend, timed))] == ["deadline"] * 2

    @slow
    async def test_a_job_whose_folder_is_removed_ends_itself(self, slurm, target, start, sleepers):
        await start(sleepers.command, hosts=2)
        await sleepers.reach(2)
        slurm.run("bash", "-c", f"rm -rf {target.folder}/*/*/notes/label")
        await until(lambda: not slurm.jobs(), "its end")
        assert not sleepers.alive()

    @slow
    async def test_a_kept_job_ends_when_its_time_is_up(self, slurm, backend, describe):
        workload = describe("exit 1").model_copy(update={"keep": timedelta(minutes=5)})
        await backend.provision(workload, {})
        await follow(backend, workload)
        assert slurm.jobs()
        assert await backend.keep(workload, workload.created_at)
        await until(lambda: not slurm.jobs(), "its end")

    @slow
    async def test_a_job_that_would_outlive_its_workload_does_not_run(self, backend, describe, runs):
        workload = describe(f"touch {runs}")
        workload = workload.model_copy(update={"created_at": workload.created_at - timedelta(hours=6)})
        await backend.provision(workload, {})
        assert (interruption(await follow(backend, workload)), runs.exists()) == (("capacity", False), False)

    async def test_the_queue_is_not_running_and_the_controller_has_no_secret(
        self, slurm, target, with_target, monkeypatch, tmp_path
    ):
        token, seen = uuid4().hex, tmp_path / "seen"
        monkeypatch.setenv("OF_THE_FLOW", token)
        monkeypatch.setenv("SBATCH_PARTITION", "missing")
        fields = {"secrets": ["TOKEN"], "timeout": timedelta(seconds=1)}
        backend, workload = with_target(
            f'echo "$TOKEN ${{OF_THE_FLOW:-}}" > {seen}', fields, sbatch=["--hold"]
        )
        await backend.provision(workload, {"TOKEN": token})
        events = await follow(backend, workload, stop=lambda events: only(Tick, events))
        assert [type(event) for event in events][-2:] == [Waiting, Tick] and not only(Started, events)
        assert (events[-2].reason.endswith("is pending: JobHeldUser"), events[-2].queued) == (True, True)

        def holders(*folders):
            files = [path for folder in folders for path in Path(folder).rglob("*") if path.is_file()]
            return [
                (path.name, path.stat().st_mode & 0o777)
                for path in files
                if token.encode() in path.read_bytes()
            ]

        assert list(slurm.folder.glob("state/hash.*/job.*/environment"))
        assert holders(slurm.folder / "state", target.folder) == [("request", 0o600)]
        slurm.run("scontrol", "release", *slurm.jobs().values())
        assert codes(await follow(backend, workload)) == {0: 0}
        assert (seen.read_text(), holders(target.folder)) == (f"{token} \n", [])

    @slow
    async def test_each_task_starts_through_the_container_runtime(self, slurm, with_target):
        slurm.program("apptainer", 'IMAGE=$4 exec "${@:5}"')  # only a stand-in
        backend, workload = with_target(
            'echo "$IMAGE"', {"image": "a.io/b:1", "hosts": 2}, containers="apptainer"
        )
        await backend.provision(workload, {})
        assert printed(await follow(backend, workload)) == b"docker://a.io/b:1\n" * 2
        slurm.program("apptainer", "echo 'FATAL: no such image' >&2; exit 255")
        backend, workload = with_target("true", {"image": "a.io/b:1"}, containers="apptainer")
        await backend.provision(workload, {})
        assert "did not start on all nodes: " in (message := (await follow(backend, workload))[-1].message)
        assert "no such image" in message

    async def test_the_janitor_cancels_only_a_job_with_no_workload(self, slurm, target, with_target):
        elsewhere = {"folder": f"{target.folder}/other"}
        (ours, gone), (_, live), (other, theirs) = (
            with_target(sbatch=["--hold"], **fields) for fields in ({}, {}, elsewhere)
        )
        for backend, workload in ((ours, gone), (ours, live), (other, theirs)):
            await backend.provision(workload, {})
        slurm.run("bash", "-c", f"rm -r {target.folder}/*/{gone.name}")
        assert (await ours.release_idle(dry_run=True), len(slurm.jobs())) == ([gone.name], 3)
        assert await ours.release_idle() == [gone.name]
        assert {name.partition(".")[0] for name in slurm.jobs()} == {live.name, theirs.name}
        await other.delete(theirs.name)

    async def test_each_node_gets_its_gpus(self, run):
        events = await run('echo "$CUDA_VISIBLE_DEVICES"', hosts=2, accelerator="h100-80gb-2")
        assert printed(events) == b"0,1\n0,1\n"

    @pytest.mark.parametrize(
        ("fields", "test", "words"),
        [
            ({"partition": "bacth"}, {}, "no partition 'bacth'; did you mean 'batch'"),
            ({}, {"hosts": 5}, "needs 5 nodes, and partition 'batch' gives 4"),
            (
                {},
                {"timeout": timedelta(hours=10)},
                "needs 602 min .* gives 600; shorten the timeout by 2 min",
            ),
            ({}, {"accelerator": "h100-80gb-8"}, "Requested node configuration is not available"),
            ({"sbatch": ["--colour"]}, {}, "unrecognized option '--colour'"),
            ({"folder": "/usr/seatrial"}, {}, "cannot use /usr/seatrial/.*: No such file or directory; give"),
        ],
    )
    async def test_a_bad_setting_is_named_before_a_job_is_queued(
        self, slurm, with_target, fields, test, words
    ):
        backend, workload = with_target("true", test, **fields)
        with pytest.raises(InfraError, match=words) as raised:
            await backend.provision(workload, {})
        assert (raised.value.cause, raised.value.retry, slurm.jobs()) == ("config", False, {})
        [finding] = [each for each in await backend.check([workload]) if each.problem]
        assert re.search(words, finding.problem)

    @slow
    async def test_a_job_that_can_never_start_says_so(self, with_target):
        backend, workload = with_target("true", {"timeout": timedelta(hours=11)}, sbatch=["--qos=long"])
        await backend.provision(workload, {})
        events = await follow(backend, workload)
        assert (interruption(events), "can never start" in events[-1].message) == (("config", False), True)

    @slow
    @pytest.mark.parametrize("node", ["n1", "n2"])
    async def test_a_folder_that_a_node_lacks_is_named(self, slurm, target, with_target, node):
        backend, workload = with_target("true", {"hosts": 2}, sbatch=["--nodelist=n1,n2"])
        assert [each.problem for each in await backend.check([workload])] == [None] * 4
        await until(lambda: not slurm.jobs(), "the probe's end")
        slurm.kill(node)
        slurm.start_node(node, hidden=target.folder)
        try:
            slurm.await_idle()
            assert (await backend.check([workload]))[-1].problem == f"it is missing on {node}"
            await backend.provision(workload, {})
            events = await follow(backend, workload)
            assert interruption(events) == ("config", False)
            assert "that all nodes share" in events[-1].message
            await until(lambda: not slurm.jobs(), "its end")
        finally:
            slurm.kill(node)
            slurm.start_node(node)
            slurm.await_idle()

    @slow
    async def test_a_job_that_is_gone_with_no_word_is_lost(self, slurm, target, backend, start, monkeypatch):
        monkeypatch.setattr(monitor, "SETTLE_SECONDS", 1)
        monkeypatch.setattr("seatrial.backends.slurm.cluster.parse_squeue", lambda text: {})
        workload = await start("true")
        await until(lambda: not slurm.jobs(), "its end")
        [status] = Path(target.folder).glob("*/*/notes/0")
        status.unlink()
        assert interruption(await follow(backend, workload)) == ("node_lost", True)


class TestSsh(Helpers, OverSsh):
    @pytest.mark.parametrize("host_key", [" ".join(new_host_key()[1]), None], ids=["wrong", "unknown"])
    async def test_a_host_key_is_verified(self, slurm, with_target, host_key, monkeypatch, tmp_path):
        monkeypatch.setenv("HOME", str(tmp_path))
        backend, workload = with_target(host_key=host_key)
        with pytest.raises(InfraError, match=r"the host key of .* is not a known one") as raised:
            await backend.provision(workload, {})
        assert not raised.value.retry

    async def test_a_persons_own_ssh_files_serve(self, slurm, with_target, monkeypatch, tmp_path):
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
        (own := tmp_path / ".ssh").mkdir()
        (own / "config").write_text(f"Host big\n HostName 127.0.0.1\n Port {slurm.port}\n User trainer\n")
        (own / "known_hosts").write_text(f"[127.0.0.1]:{slurm.port} {slurm.host_key}\n")
        (own / "id_ed25519").write_text(slurm.key)
        backend, _ = with_target(login="big", ssh_key=None, host_key=None)
        assert await backend.owned() == []

    async def test_a_wrong_key_is_named(self, with_target, monkeypatch, slurm):
        monkeypatch.setenv("OTHER", new_host_key()[0].decode())
        backend, workload = with_target(ssh_key="OTHER")
        [finding] = await backend.check([workload])
        assert "accepts none of our SSH keys" in finding.problem

    async def test_a_connection_that_was_cut_while_idle_costs_no_call(self, slurm, backend):
        await backend.owned()
        slurm.cut()
        slurm.is_reachable = True
        await until(lambda: backend._cluster._files._process.stdin.is_closing(), "the cut")
        assert await backend.owned() == []

    @slow
    async def test_an_outage_of_the_login_node_is_waited_out(self, slurm, backend, start, gate, monkeypatch):
        monkeypatch.setattr("seatrial.backends.slurm.shell.RECONNECT_SECONDS", 0)
        workload = await start(f"echo first; {gate.wait}; echo second", stall_timeout=timedelta(seconds=30))
        seen = []
        following = asyncio.create_task(
            follow(backend, workload, stop=lambda events: seen.append(events[-1]))
        )
        await until(lambda: printed(seen), "its first line")
        slurm.cut()
        gate.open()
        await until(lambda: not slurm.jobs(), "its end")
        assert not following.done()
        slurm.is_reachable = True
        events = await following
        assert (printed(events), codes(events), only(Interrupted, events)) == (b"first\nsecond\n", {0: 0}, [])
