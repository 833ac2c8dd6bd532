"""What every backend must do. A backend joins with a subclass of `BackendContract` in its own test file.

Only the protocol is assumed, and that scripts run on this machine, where they see `tmp_path`.
"""

import asyncio
import json
import os
import random
import shlex
import subprocess
import sys
import time
from contextlib import aclosing, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from uuid import uuid4

import psutil
import pytest

from seatrial.backends.local.backend import Local
from seatrial.engine.prelude import Reports, with_prelude
from seatrial.plan.workdir import pack
from seatrial.spec.errors import BadInput
from seatrial.spec.events import HostExit, Interrupted, Output, Started, Tick
from seatrial.spec.test import Test
from seatrial.spec.workload import Workload

PATIENCE = 120
AWKWARD = 'it\'s "quoted" $(HOME) $HOME ${HOME} $$ `id` \\n \\ %s {x} {{y}} é漢\n  second line \n'
MEETS = """\
import os, socket, time
host, port = os.environ["SEATRIAL_COORDINATOR"].rsplit(":", 1)
if os.environ["SEATRIAL_HOST_INDEX"] == "0":
    server = socket.create_server((host, int(port)))
    print(server.accept()[0].makefile().read())
else:
    while (peer := socket.socket()).connect_ex((host, int(port))):
        time.sleep(0.05)
    peer.sendall(b"host 1 was here")
"""


def workload_of(test, output_root, **fields):
    now = datetime.now(UTC)
    defaults = {"target": Local(), "site": "testing", "suite": "sample", "run_id": str(uuid4()), "attempt": 1}
    defaults |= {"date": now.date(), "created_at": now, "image": test.image}
    return Workload(test=test, output_root=f"{output_root}/", **defaults | fields)


def kill_all(processes):
    """Any of them may have ended since it was listed, if only because another was killed."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


async def until(condition, what, seconds=None):
    """Poll until the condition gives something true, and return that."""
    deadline = time.monotonic() + (seconds or PATIENCE)
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        await asyncio.sleep(0.02)
    return value


async def follow(backend, workload, cursors=None, stop=lambda events: False):
    events = []
    try:
        async with asyncio.timeout(PATIENCE), aclosing(backend.follow(workload, cursors or {})) as stream:
            async for event in stream:
                events.append(event)
                if stop(events):
                    break
    except TimeoutError:
        pytest.fail(f"the events did not end: {[e for e in events if not isinstance(e, Tick)][-9:]!r:.3000}")
    return events


def only(kind, events):
    return [event for event in events if isinstance(event, kind)]


def printed(events, host=None):
    """One host's log, or all output."""
    logs = {exit.log for exit in only(HostExit, events) if exit.host == host}
    return b"".join(output.data for output in only(Output, events) if host is None or output.log in logs)


def codes(events):
    return {exit.host: exit.code for exit in only(HostExit, events)}


def enter(command, typed, env=None):
    """Run a command that opens a shell, type into it, and return what it printed."""
    done = subprocess.run(command, shell=True, input=typed, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done
    return done.stdout


class Sleepers:
    """Processes that can be told from all others on the machine."""

    def __init__(self):
        self.name = f"sleeper-{uuid4().hex}"
        self.command = f"bash -c 'exec -a {self.name} sleep 300'"

    def alive(self):
        return [p for p in psutil.process_iter(["cmdline"]) if (p.info["cmdline"] or [""])[0] == self.name]

    async def reach(self, count):
        await until(lambda: len(self.alive()) == count, f"{count} sleepers")


class Gate:
    """Holds a script until the test opens it."""

    def __init__(self, path):
        self.path, self.open = path, path.touch
        self.wait = f"until [ -e {shlex.quote(str(path))} ]; do sleep 0.02; done"


class BackendFixtures:
    """For a backend's own tests, too."""

    @pytest.fixture
    def make_backend(self):
        """A function from a site's name to a new backend. All of them reach the same provider."""
        raise NotImplementedError

    def fields_for(self, hosts):
        """The fields of a `Test` that give it this many hosts here: 1, 2 or 4."""
        return {"replicas": hosts}

    def person_env(self):
        """The environment in which the commands of `keep` work."""

    @pytest.fixture
    def workload_fields(self):
        """The fields of a `Workload` that this backend needs, such as `target`."""
        return {}

    @pytest.fixture
    def real_ticks(self):
        """Undo whatever makes this backend's ticks quicker in tests."""

    @pytest.fixture
    def site(self):
        return f"site-{uuid4().hex[:8]}"

    @pytest.fixture
    async def connect(self, make_backend, site):
        backends = []

        def connect(name=site):
            backends.append(make_backend(name))
            return backends[-1]

        yield connect
        for backend in backends:
            await asyncio.gather(*(backend.delete(resource.name) for resource in await backend.owned()))
            await backend.close()

    @pytest.fixture
    def backend(self, connect):
        return connect()

    @pytest.fixture
    def describe(self, site, workload_fields, tmp_path):
        def describe(run, hosts=1, site=site, **fields):
            test = Test(name="contract", run=run, **self.fields_for(hosts) | fields)
            return workload_of(test, tmp_path / "output", site=site, **workload_fields)

        return describe

    @pytest.fixture
    def start(self, backend, describe):
        async def start(run, secrets=None, **fields):
            workload = describe(run, secrets=list(secrets or {}), **fields)
            await backend.provision(workload, secrets or {})
            return workload

        return start

    @pytest.fixture
    def run(self, backend, start):
        async def run(script, **fields):
            return await follow(backend, await start(script, **fields))

        return run

    @pytest.fixture
    def sleepers(self):
        sleepers = Sleepers()
        yield sleepers
        kill_all(sleepers.alive())

    @pytest.fixture
    def gate(self, tmp_path):
        return Gate(tmp_path / "gate")


class BackendContract(BackendFixtures):
    async def test_a_kept_workload_ends_as_usual_and_has_its_workdir(
        self, backend, connect, describe, tmp_path
    ):
        (tree := tmp_path / "tree").mkdir()
        (tree / "a b.sh").write_text('echo patched; printf "no newline"; echo left > trace; exit 3')
        (tree / "noise").write_bytes(random.Random(0).randbytes(1_200_000))  # it takes two parts
        script = f'[ "$PWD" = "$SEATRIAL_WORKDIR" ]; cmp noise {tree}/noise; pwd >&2; bash "a b.sh"'
        extras = {"workdir": pack(tree, tmp_path / "tree.tgz"), "keep": timedelta(minutes=5)}
        workload = describe(script, setup="test -f noise").model_copy(update=extras)
        await backend.provision(workload, {})
        events = await follow(backend, workload)
        folder, _, rest = printed(events).decode().partition("\n")
        assert (codes(events), rest) == ({0: 3}, "patched\nno newline")
        cursors = {output.log: output.cursor for output in only(Output, events)}
        other = connect()
        events = await follow(other, workload, cursors)
        assert (codes(events), printed(events)) == ({0: 3}, b"")

        [command] = await other.keep(workload, datetime.now(UTC) + timedelta(minutes=5))
        typed = f"cat {shlex.quote(folder)}/trace"
        assert (await asyncio.to_thread(enter, command, typed, self.person_env())).endswith("left\n")
        assert [(each.size, each.may_be_kept) for each in await backend.owned()] == [
            (workload.test.size, True)
        ]
        await other.delete(workload.name)
        assert await backend.owned() == []

    async def test_the_prelude_reports_packages_and_the_failed_command(self, backend, describe):
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        workload = describe(
            "python3 -c 'print(\"checking\")'\ntest -e /missing", setup="echo ready", env={"PATH": path}
        )
        await backend.provision(with_prelude(workload), {})
        reports = Reports()
        output, _ = reports.take("log", printed(await follow(backend, workload)), str)
        assert output == b"ready\nchecking\n"
        assert (reports.scripts["log"].command, reports.scripts["log"].line) == ("test -e /missing", 2)
        assert reports.packages["python"].startswith("3.")

    async def test_a_pass_is_told_in_order(self, run):
        events = await run("echo out; echo err >&2; printf unfinished")
        [started], [exit] = only(Started, events), only(HostExit, events)
        assert (started.hosts, exit.host, exit.code, exit.phase, exit.reason) == (1, 0, 0, "run", None)
        assert printed(events, host=0) == b"out\nerr\nunfinished"
        assert all(events.index(started) < events.index(o) < events.index(exit) for o in only(Output, events))
        assert started.at <= exit.at and exit.at.utcoffset() == timedelta(0)
        assert not only(Interrupted, events)

    @pytest.mark.parametrize(
        ("script", "code"),
        [
            ("false\ntrue", 1),
            ("(exit 7) | tee /dev/null", 7),
            ("echo $NEVER_SET_ANYWHERE", 1),
            ("no-such-command-anywhere", 127),
            ("bash -c 'kill -KILL $$'; true", 137),
        ],
    )
    async def test_a_failure_keeps_its_exit_code(self, run, script, code):
        assert codes(await run(f"true\n{script}\necho reached")) == {0: code}

    async def test_setup_comes_first_in_a_shell_of_its_own(self, run):
        events = await run('echo "run ${LEAK:-clean}"', setup="export LEAK=1; echo setup; exit 0")
        assert (printed(events), codes(events)) == (b"setup\nrun clean\n", {0: 0})

    async def test_a_failed_setup_is_named_and_nothing_follows(self, run):
        events = await run("echo reached", setup="(exit 5) | cat\ntrue")
        assert [(exit.phase, exit.code) for exit in only(HostExit, events)] == [("setup", 5)]
        assert b"reached" not in printed(events)

    async def test_output_through_a_slow_filter_is_read_to_its_end(self, run):
        events = await run('echo "loss: 1"; exec > >(sleep 1; cat); echo "loss: 9"')
        assert printed(events, host=0) == b"loss: 1\nloss: 9\n"
        assert [(exit.code, exit.killed) for exit in only(HostExit, events)] == [(0, ())]

    async def test_a_quiet_leftover_is_named_and_runs_out_no_clock(self, run, sleepers, real_ticks):
        limit, server = timedelta(seconds=4), f"(exec -a {sleepers.name} tail -f /dev/null x/serve.py 2>&-)"
        events = await run(f"{server} &\necho done", timeout=limit, stall_timeout=limit)
        [started], [exit] = only(Started, events), only(HostExit, events)
        assert (exit.code, exit.reason, exit.killed) == (0, None, ("tail serve.py",))
        before_exit = only(Tick, events[: events.index(exit)])
        assert max(event.at for event in [exit, *before_exit]) <= started.at + limit
        await sleepers.reach(0)

    async def test_reading_stdin_neither_hangs_nor_eats_the_script(self, run):
        assert printed(await run("cat\necho after")) == b"after\n"

    async def test_each_host_knows_its_place(self, run):
        events = await run('echo "$SEATRIAL_HOST_INDEX of $SEATRIAL_HOST_COUNT"', hosts=4)
        assert only(Started, events)[-1].hosts == 4
        assert codes(events) == dict.fromkeys(range(4), 0)
        assert [printed(events, host) for host in range(4)] == [b"%d of 4\n" % host for host in range(4)]

    async def test_hosts_meet_at_the_coordinator(self, run):
        events = await run(f"python3 - <<'END'\n{MEETS}END", hosts=2)
        assert (codes(events), printed(events)) == ({0: 0, 1: 0}, b"host 1 was here\n")

    async def test_one_host_of_four_fails_the_workload(self, backend, start, sleepers, gate):
        failing = f'if [ "$SEATRIAL_HOST_INDEX" = 2 ]; then {gate.wait}; echo why; exit 3; fi'
        workload = await start(f"{failing}\n{sleepers.command}", hosts=4)
        await sleepers.reach(3)
        gate.open()
        events = await follow(backend, workload)
        assert [(e.host, e.code) for e in only(HostExit, events) if e.reason != "stopped"] == [(2, 3)]
        assert printed(events, host=2) == b"why\n"
        await backend.delete(workload.name)
        await sleepers.reach(0)

    async def test_a_host_that_passes_early_stops_no_other(self, backend, start, gate):
        workload = await start(f'[ "$SEATRIAL_HOST_INDEX" = 0 ] || {gate.wait}', hosts=2)
        await follow(backend, workload, stop=lambda events: codes(events) and isinstance(events[-1], Tick))
        gate.open()
        assert codes(await follow(backend, workload)) == {0: 0, 1: 0}

    async def test_a_timeout_shows_and_delete_ends_what_ignores_sigterm(self, backend, start, sleepers):
        timeout = timedelta(seconds=1)
        workload = await start(f"trap '' TERM\n{sleepers.command} &\nwait", timeout=timeout)

        def is_late(events):
            started, last = only(Started, events), events[-1]
            return started and isinstance(last, Tick) and last.at >= started[-1].at + timeout

        events = await follow(backend, workload, stop=is_late)
        assert is_late(events) or [exit.reason for exit in only(HostExit, events)] == ["deadline"]
        await backend.delete(workload.name)
        await sleepers.reach(0)

    async def test_scripts_and_values_arrive_unchanged(self, run):
        literal = AWKWARD + "{date} {output}\n"
        script = f"cat <<'END'\n{literal}END\nprintf '%s|%s|' \"$VALUE\" \"$EMPTY\""
        events = await run(script, setup=script, env={"VALUE": AWKWARD, "EMPTY": ""})
        assert printed(events).decode() == f"{literal}{AWKWARD}||" * 2

    async def test_the_workloads_variables_are_set(self, backend, start):
        workload = await start('echo "$SEATRIAL_OUTPUT $SEATRIAL_RUN_NAME $DAY"', env={"DAY": "{date}"})
        expected = f"{workload.output} {workload.run_name} {workload.date}\n"
        assert printed(await follow(backend, workload)).decode() == expected

    async def test_a_secret_reaches_the_script_and_no_request_or_command_line(
        self, backend, start, sleepers, tmp_path
    ):
        token, seen = uuid4().hex, tmp_path / "seen"
        script = f'printf %s "$TOKEN" > {shlex.quote(str(seen))}\n{sleepers.command}\ntrue'
        workload = await start(script, secrets={"TOKEN": token + AWKWARD})
        await sleepers.reach(1)
        assert seen.read_text() == token + AWKWARD
        assert token not in json.dumps(backend.render(workload))
        assert not [p for p in psutil.process_iter(["cmdline"]) if token in " ".join(p.info["cmdline"] or [])]

    async def test_render_is_repeatable_and_creates_nothing(self, backend, connect, describe):
        workload = describe("true")
        assert backend.render(workload) == connect().render(workload) != []
        assert await backend.owned() == []

    async def test_provision_adopts_before_during_and_after(self, backend, connect, describe, gate, tmp_path):
        runs = tmp_path / "runs"
        workload = describe(f"echo ran >> {shlex.quote(str(runs))}\n{gate.wait}")
        await asyncio.gather(backend.provision(workload, {}), connect().provision(workload, {}))
        await until(runs.exists, "the script to start")
        await connect().provision(workload, {})
        gate.open()
        assert codes(await follow(backend, workload)) == {0: 0}
        await connect().provision(workload, {})
        assert codes(await follow(backend, workload)) == {0: 0}
        assert runs.read_text() == "ran\n"

    async def test_a_re_attach_loses_and_doubles_no_byte(self, backend, connect, start, gate):
        workload = await start(f"seq 5000\n{gate.wait}\nseq 5001 60000\nprintf end", hosts=2)
        first = await follow(backend, workload, stop=lambda events: only(Output, events))
        await backend.close()
        gate.open()
        outputs = only(Output, first)
        for stop in (lambda events: only(Output, events), lambda events: False):
            events = await follow(
                connect(), workload, {output.log: output.cursor for output in outputs}, stop
            )
            assert only(Started, events)[-1].at == only(Started, first)[-1].at
            outputs += only(Output, events)
        whole = "".join(f"{n}\n" for n in range(1, 60001)).encode() + b"end"
        assert [printed(outputs + only(HostExit, events), host) for host in (0, 1)] == [whole, whole]

    async def test_a_finished_workload_can_be_followed_again(self, backend, connect, start):
        workload = await start("echo once; exit 4")
        first = await follow(backend, workload)
        again = await follow(connect(), workload)
        assert (printed(again), only(HostExit, again)) == (b"once\n", only(HostExit, first))
        cursors = {output.log: output.cursor for output in only(Output, first)}
        resumed = await follow(connect(), workload, cursors)
        assert (printed(resumed), codes(resumed)) == (b"", {0: 4})

    async def test_a_tick_comes_after_all_that_preceded_it(self, backend, start, sleepers):
        workload = await start(f"echo early\n{sleepers.command}")
        await sleepers.reach(1)
        events = await follow(backend, workload, stop=lambda events: len(only(Tick, events)) == 2)
        first, second = only(Tick, events)
        assert first.at <= second.at
        assert printed(events) == b"early\n"
        assert all(o.at >= first.at for o in only(Output, events[events.index(first) :]))

    async def test_a_site_owns_only_its_own(self, backend, connect, describe, start, site):
        neighbour, theirs = connect(f"{site}-2"), describe("true", site=f"{site}-2")
        await neighbour.provision(theirs, {})
        ours = await start("true")
        [resource] = await connect().owned()
        assert (resource.name, resource.run_id) == (ours.name, ours.run_id)
        assert abs(resource.expires_at - ours.expires_at) <= timedelta(seconds=1)
        assert [resource.name for resource in await neighbour.owned()] == [theirs.name]

    async def test_delete_can_be_repeated_from_anywhere(self, backend, connect, start, sleepers):
        workload = await start(f"{sleepers.command} &\n{sleepers.command}", hosts=2)
        await sleepers.reach(4)
        await asyncio.gather(connect().delete(workload.name), connect().delete(workload.name))
        await backend.delete(workload.name)
        await backend.delete("never-existed")
        await sleepers.reach(0)
        assert await backend.owned() == []

    async def test_stop_gives_the_rest_of_the_log_with_what_the_trap_prints(
        self, backend, start, sleepers, gate
    ):
        trap = "trap 'echo saving; sleep 0.2; printf saved; exit 0' TERM"
        workload = await start(f"{trap}\necho first\n{gate.wait}\necho unread\n{sleepers.command} &\nwait")
        events = await follow(backend, workload, stop=printed)
        gate.open()
        await sleepers.reach(1)
        async with asyncio.timeout(PATIENCE):
            cursors = {output.log: output.cursor for output in only(Output, events)}
            events += [output async for output in backend.stop(workload, cursors)]
        assert printed(events).split() == [b"first", b"unread", b"saving", b"saved"]
        await sleepers.reach(0)
        await backend.delete(workload.name)
        assert await backend.owned() == []

    async def test_a_missing_workload_is_interrupted(self, backend, describe):
        events = await follow(backend, describe("true"))
        assert only(Interrupted, events) == [events[-1]]
        assert not only(Started | HostExit, events)

    async def test_a_delete_under_a_follower_is_no_verdict(self, backend, connect, start, sleepers):
        workload = await start(f"trap 'exit 0' TERM\n{sleepers.command} &\nwait")
        await sleepers.reach(1)
        seen = []
        following = asyncio.create_task(
            follow(backend, workload, stop=lambda events: seen.append(events[-1]))
        )
        await until(lambda: only(Started, seen), "the follower")
        await connect().delete(workload.name)
        assert isinstance((await following)[-1], Interrupted)


class InterruptContract(BackendFixtures):
    """For the backends that can kill a host."""

    async def test_a_host_that_is_interrupted_is_the_tests_own_exit(self, backend, connect, start, sleepers):
        workload = await start(f"echo up; trap 'exit 0' TERM\n{sleepers.command} &\nwait", hosts=2)
        seen = []
        following = asyncio.create_task(follow(backend, workload, stop=lambda e: seen.append(e[-1])))
        await until(lambda: printed(seen) == b"up\nup\n", "both hosts")
        with pytest.raises(BadInput, match="no host 2; choose one from 0 to 1"):
            await backend.interrupt(workload, 2)
        assert await connect().interrupt(workload, 1)
        first = await following
        await sleepers.reach(0)
        cursors = {output.log: output.cursor for output in only(Output, first)}
        for events in (first, await follow(connect(), workload, cursors)):
            [exit] = [exit for exit in only(HostExit, events) if exit.reason != "stopped"]
            assert (exit.host, exit.code, exit.reason, exit.log in cursors) == (1, 137, "interrupted", True)
            assert only(Started, events) and not only(Interrupted, events)
        assert not await backend.interrupt(workload, 0)

    async def test_a_host_that_is_not_running_is_not_interrupted(self, backend, describe, start):
        assert not await backend.interrupt(describe("true"), 0)
        workload = await start("exit 3")
        await follow(backend, workload)
        assert not await backend.interrupt(workload, 0)
        assert [(e.code, e.reason) for e in only(HostExit, await follow(backend, workload))] == [(3, None)]
