"""Logging in, and running scripts on workers that come and go."""

import asyncio
import json
import shlex
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import pytest

from seatrial.backends.vms import monitor, ssh
from seatrial.spec.events import HostExit, Output, Started, Tick
from seatrial.spec.options import VmOptions
from tests.backends.contract import codes, follow, only, printed, until
from tests.backends.vms.on_vms import OnTpus, interruption, notes, outcome_of, waiting_for


def lookups(vms):
    return sum(request.path.endswith(":getGuestAttributes") for request in vms.tpu.requests)


class TestLoggingIn(OnTpus):
    @pytest.mark.slow
    async def test_a_key_that_lands_late(self, vms, backend, start):
        vms.keys_are_late = True
        workload = await start("echo in", hosts=2)
        vms.workers[0].land_keys()
        await waiting_for(backend, workload, "worker 1: it does not accept the key")
        assert not notes(vms, "started")
        vms.workers[1].land_keys()
        assert printed(await follow(backend, workload)) == b"in\n" * 2

    @pytest.mark.parametrize(
        ("keys", "words"), [("wrong", "host key is not the one"), ("none", "no host key")]
    )
    async def test_an_unproven_host_is_refused(self, vms, backend, start, monkeypatch, keys, words):
        vms.host_keys = keys
        workload = await start("true")
        await waiting_for(backend, workload, words)
        monkeypatch.setattr(monitor, "LOGIN_SECONDS", 0)
        events = await follow(backend, workload)
        assert interruption(events) == ("network", True) and words in events[-1].message
        assert "Accepted" not in (vms.workers[0].folder / "sshd.log").read_text()

    @pytest.mark.slow
    async def test_a_profile_that_prints_does_no_harm(self, vms, backend, start):
        vms.keys_are_late = True
        workload = await start("echo mine")
        (vms.workers[0].home / ".bashrc").write_text("printf 'welcome\\nto the VM'; echo oh >&2")
        vms.workers[0].land_keys()
        assert printed(await follow(backend, workload)) == b"mine\n"

    @pytest.mark.slow
    async def test_a_slow_re_attach_is_no_wait_in_the_queue(self, vms, backend, connect, start, gate):
        workload = await start(gate.wait, queue_timeout=timedelta(microseconds=1))
        await until(lambda: notes(vms, "started"), "the start")
        await backend.close()
        vms.keys_are_late, before, successor = True, lookups(vms), connect()
        await successor.provision(workload, {})
        await waiting_for(successor, workload, "does not accept")
        following = asyncio.create_task(outcome_of(successor, workload))
        await until(lambda: lookups(vms) > before + 2, "more tries")
        vms.workers[0].land_keys()
        gate.open()
        assert (await following)[0].succeeded

    @pytest.mark.slow
    async def test_scripts_have_no_privileges_here(self, run):
        events = await run("id -un; pwd; [ $PWD = $HOME ]; ! sudo -n true 2>/dev/null && ! [ -w /etc ]")
        assert codes(events) == {0: 0} and printed(events).startswith(b"seatrial\n")


class TestRunning(OnTpus):
    async def test_ssh_is_cut_in_mid_run(self, vms, backend, start, gate, tmp_path):
        workload = await start(f"echo before; {gate.wait}; echo after; touch {tmp_path}/ended", hosts=2)
        seen = []
        following = asyncio.create_task(
            follow(backend, workload, stop=lambda events: seen.append(events[-1]))
        )
        await until(lambda: len(only(Output, seen)) == 2, "output")
        vms.workers[1].cut()
        cut, before = datetime.now(UTC), lookups(vms)
        gate.open()
        await until(
            lambda: datetime.now(UTC) > cut + timedelta(seconds=0.7) and lookups(vms) > before, "tries"
        )
        assert all(tick.at < cut for tick in only(Tick, seen))
        vms.workers[1].mend()
        events = await following
        assert [printed(events, host) for host in (0, 1)] == [b"before\nafter\n"] * 2
        assert codes(events) == {0: 0, 1: 0}

    async def test_a_start_whose_reply_is_lost_is_not_made_twice(self, run, monkeypatch, gate):
        ask, starts = ssh.Shell.request, []

        async def lose_the_first(link, *words, **rest):
            if words[0] == "start":
                starts.append(words)
                if len(starts) == 1:
                    raise ssh.Unreachable("cut before it was sent")
                if len(starts) == 4:
                    await ask(link, *words, **rest)
                    return gate.open()
            return await ask(link, *words, **rest)

        monkeypatch.setattr(ssh.Shell, "request", lose_the_first)
        assert printed(await run(f"echo ran; {gate.wait}", hosts=2)) == b"ran\n" * 2

    async def test_a_worker_that_stays_out_of_reach_is_lost(self, vms, backend, start, sleepers, monkeypatch):
        monkeypatch.setattr(monitor, "UNREACHABLE_SECONDS", 0)
        workload = await start(sleepers.command)
        await follow(backend, workload, stop=lambda events: only(Started, events))
        vms.workers[0].cut()
        assert interruption(await follow(backend, workload)) == ("node_lost", True)

    async def test_a_worker_that_restarts_is_lost_and_runs_nothing_again(self, vms, connect, start, sleepers):
        workload = await start(f"echo ran >> runs; {sleepers.command}")
        await sleepers.reach(1)
        vms.workers[0].stop()
        vms.workers[0].boot()
        assert interruption(await follow(connect(), workload)) == ("node_lost", True)
        assert (vms.workers[0].home / "runs").read_text() == "ran\n"

    async def test_no_run_starts_before_all_set_ups_end(self, vms, backend, start, gate, tmp_path):
        done = shlex.quote(str(tmp_path / "set-up"))
        setup = f'[ "$SEATRIAL_HOST_INDEX" = 0 ] || {{ {gate.wait}; touch {done}; }}'
        workload = await start(f"[ -e {done} ]; echo ran", setup=setup, hosts=2)
        await until(lambda: notes(vms, "ready"), "the first set-up")
        await follow(backend, workload, stop=lambda events: only(Tick, events))
        gate.open()
        events = await follow(backend, workload)
        assert (codes(events), printed(events)) == ({0: 0, 1: 0}, b"ran\n" * 2)

    async def test_one_failed_set_up_of_four_stops_the_others(self, run, vms):
        events = await run("touch ran", setup='[ "$SEATRIAL_HOST_INDEX" != 3 ]', hosts=4)
        exits = sorted((exit.host, exit.phase, exit.reason) for exit in only(HostExit, events))
        assert exits == [*((host, "setup", "stopped") for host in range(3)), (3, "setup", None)]
        assert not any((worker.home / "ran").exists() for worker in vms.workers)

    @pytest.mark.slow
    async def test_a_timeout_spent_waiting_for_a_flow_is_not_the_tests(self, vms, backend, start):
        workload = await start("true", setup="true", hosts=2, timeout=timedelta(seconds=3))
        await until(lambda: len(notes(vms, "done")) == 2, "the deadline")
        assert interruption(await follow(backend, workload)) == ("network", True)

    async def test_the_vm_ends_a_script_with_nobody_following(self, vms, backend, connect, start, sleepers):
        workload = await start(sleepers.command, timeout=timedelta(seconds=0.5))
        await until(lambda: notes(vms, "started"), "the start")
        await backend.close()
        await until(lambda: notes(vms, "done"), "the deadline")
        assert not sleepers.alive()
        assert (await outcome_of(connect(), workload))[0].expired == "timeout"

    @pytest.mark.slow
    async def test_only_worker_0(self, vms, run):
        events = await run("echo $SEATRIAL_HOST_COUNT", hosts=2, options=VmOptions(all_workers=False))
        assert (only(Started, events)[0].hosts, printed(events), len(notes(vms, "started"))) == (1, b"1\n", 1)

    async def test_a_secret_is_in_no_file_or_request(self, vms, run, tmp_path):
        token = uuid4().hex
        events = await run('echo "${#TOKEN}"', secrets={"TOKEN": token}, options=VmOptions(teardown="true"))
        assert printed(events) == b"32\n"
        assert not [f for f in tmp_path.rglob("*") if f.is_file() and token.encode() in f.read_bytes()]
        assert token not in json.dumps([request.body.decode() for request in vms.tpu.requests])

    @pytest.mark.slow
    async def test_a_tests_variables_cannot_derail_ours(self, run):
        ours = ["state", "PATH", "script", "mark", "timeout", "groups", "scripts", "variables", "request"]
        script = "echo " + "".join(f"${name} " for name in ours) + "${#TOKEN}"
        events = await run(script, env=dict.fromkeys(ours, "0"), secrets={"TOKEN": "not-utf-8-\udce9"})
        assert printed(events) == b"0 " * len(ours) + b"11\n"

    @pytest.mark.slow
    async def test_a_log_of_many_rounds_is_whole(self, run):
        events = await run("seq 1500000")
        assert printed(events) == "".join(f"{n}\n" for n in range(1, 1_500_001)).encode()

    @pytest.mark.slow
    async def test_what_a_script_leaves_behind_ends_with_the_run(self, run, sleepers):
        setup = f"env -i {sleepers.command} & echo $! > helper"
        events = await run(f'kill -0 "$(cat helper)"; setsid {sleepers.command} &', setup=setup)
        assert codes(events) == {0: 0}
        await sleepers.reach(0)

    @pytest.mark.slow
    async def test_a_script_can_be_interrupted_as_in_a_terminal(self, run):
        assert codes(await run("sh -c 'kill -INT $$; exit 0' || [ $? = 130 ] && sh -c 'kill -QUIT $$'")) == {
            0: 131
        }
