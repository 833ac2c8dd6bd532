import asyncio
import os
import shutil
import signal
import stat
import subprocess
import sys
import time
import tracemalloc
from datetime import UTC, datetime, timedelta
from pathlib import Path
from uuid import uuid4

import psutil
import pytest

from seatrial.backends.local import backend as module
from seatrial.backends.local.backend import LocalBackend
from seatrial.engine.timeouts import Timeouts
from seatrial.spec.errors import InfraError
from seatrial.spec.events import HostExit, Interrupted, Output, Started, Tick
from seatrial.spec.masking import Masker
from seatrial.spec.options import GkeOptions
from seatrial.spec.test import Test
from tests.backends.contract import BackendContract, RestartContract, codes, follow, only, printed, until
from tests.helpers import workload_of

linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets us find what left its group")

DRIVER = """
import asyncio, pathlib, signal, sys
from seatrial.backends.local.backend import LocalBackend
from seatrial.spec.workload import Workload

signal.signal(signal.SIGINT, signal.SIG_DFL)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
signal.signal(signal.SIGHUP, signal.SIG_IGN)
workload = Workload.model_validate_json(sys.argv[1])
print("ready", flush=True)
input()
asyncio.run(LocalBackend(workload.site, pathlib.Path(sys.argv[2])).provision(workload, {}))
print("provisioned", flush=True)
input()
"""


def supervisors(workload):
    """The supervisor, then its runners."""
    # All is read in one pass, as a process may have ended by a second look.
    everyone = psutil.process_iter(["cmdline", "ppid"])
    found = {p.pid: p for p in everyone if (p.info["cmdline"] or [""])[-1].endswith(workload.name)}
    return sorted(found.values(), key=lambda process: process.info["ppid"] in found)


class TestLocal(BackendContract, RestartContract):
    @pytest.fixture
    def state(self, tmp_path):
        return tmp_path / "the state"

    @pytest.fixture
    def make_backend(self, state):
        return lambda site: LocalBackend(site, state)

    async def test_no_two_live_workloads_get_one_coordinator(
        self, backend, start, gate, tmp_path, monkeypatch
    ):
        script = tmp_path / "supervisor.py"  # in which all begin their search at the same port
        script.write_text(
            module.SUPERVISOR.read_text().replace("os.getpid() + step", f"{os.getpid()} + step")
        )
        monkeypatch.setattr(module, "SUPERVISOR", script)
        workloads = [await start(f"echo $SEATRIAL_COORDINATOR; {gate.wait}", hosts=2) for _ in range(3)]
        gate.open()
        seen = [printed(await follow(backend, workload)).split() for workload in workloads]
        assert all(first == second for first, second in seen)
        assert len({first for first, _ in seen}) == 3

    @pytest.mark.parametrize("hours", [2, -2])
    async def test_a_step_of_the_wall_clock_runs_out_no_timeout(
        self, backend, start, gate, state, tmp_path, monkeypatch, hours
    ):
        stepped, real = tmp_path / "stepped", time.time
        (script := tmp_path / "supervisor.py").write_text(
            "import os, time\nreal = time.time\n"
            f"time.time = lambda: real() + {hours} * 3600 * os.path.exists({str(stepped)!r})\n"
            + module.SUPERVISOR.read_text()
        )
        monkeypatch.setattr(module, "SUPERVISOR", script)
        monkeypatch.setattr(time, "time", lambda: real() + hours * 3600 * stepped.exists())
        limits = {"timeout": timedelta(hours=1), "stall_timeout": timedelta(minutes=10)}
        workload = await start(f"echo before; {gate.wait}; echo after", **limits)
        before = await follow(backend, workload, stop=printed)
        stepped.touch()
        os.utime(next(state.rglob("host-0.log")), (time.time(), time.time()))
        during = await follow(backend, workload, stop=lambda events: only(Tick, events))
        gate.open()
        timeouts = Timeouts(workload.test, workload.created_at)
        for event in before + during + await follow(backend, workload):
            timeouts.observe(event)
            assert not timeouts.is_over
        started = only(Started, before)[0].at
        assert started < only(Output, during)[0].at < started + timedelta(minutes=10)
        outcome = timeouts.outcome()
        assert (outcome.expired, [exit.code for exit in outcome.exits]) == (None, [0])

    @pytest.fixture
    def drivers(self, state):
        """Provisions from other processes, all at once, and leaves them alive."""
        started = []

        def drivers(workload, count=1):
            command = [sys.executable, "-c", DRIVER, workload.model_dump_json(), state]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
            started.extend(subprocess.Popen(command, start_new_session=True, **pipes) for _ in range(count))
            assert [driver.stdout.readline() for driver in started] == [b"ready\n"] * count
            for driver in started:
                driver.stdin.write(b"\n")
            assert [driver.stdout.readline() for driver in started] == [b"provisioned\n"] * count
            return started

        yield drivers
        for driver in started:
            driver.kill()
            driver.communicate()

    async def test_an_interrupt_whose_sender_is_slow_spares_the_next_start(self, backend, start, state):
        workload = await start(self.RESUMES, options=GkeOptions(max_restarts=1))
        await follow(backend, workload, stop=lambda events: b"saved" in printed(events))
        [path] = state.rglob("interrupt-0")
        with path.open("wb"):  # while a sender has the pipe open, its byte stays there
            assert await backend.interrupt(workload, 0)
            events = await follow(backend, workload)
        assert [(exit.code, exit.reason) for exit in only(HostExit, events)] == [(0, None)]

    @pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
    async def test_it_outlives_its_drivers_group(self, backend, describe, drivers, gate, number):
        workload = describe(f"echo before\n{gate.wait}\necho after")
        [driver] = drivers(workload)
        os.killpg(driver.pid, number)
        assert driver.stdout.read() == b""  # nothing holds the driver's output open
        gate.open()
        events = await follow(backend, workload)
        assert (printed(events), codes(events)) == (b"before\nafter\n", {0: 0})

    async def test_racing_processes_run_it_once(self, backend, describe, drivers, tmp_path):
        workload = describe(f"echo ran >> {tmp_path}/runs")
        drivers(workload, count=3)
        assert codes(await follow(backend, workload)) == {0: 0}
        assert (tmp_path / "runs").read_text() == "ran\n"

    async def test_a_failure_stops_the_others_with_no_driver(
        self, backend, describe, drivers, gate, sleepers
    ):
        script = f'if [ "$SEATRIAL_HOST_INDEX" = 0 ]; then {gate.wait}; exit 3; fi\n{sleepers.command}'
        workload = describe(script, hosts=3)
        drivers(workload)[0].kill()
        await sleepers.reach(2)
        gate.open()
        await until(lambda: not supervisors(workload), "the supervisor to end")
        assert not sleepers.alive()
        exits = sorted((e.host, e.code, e.reason) for e in only(HostExit, await follow(backend, workload)))
        # 143: SIGTERM works although the driver ignored it.
        assert exits == [(0, 3, None), (1, 143, "stopped"), (2, 143, "stopped")]

    async def test_a_start_that_broke_off_is_made_good(self, backend, describe, monkeypatch, tmp_path):
        workload = describe("echo ran")
        with monkeypatch.context() as patch:
            patch.setattr(module.marshal, "dumps", lambda job: b"{")  # all that a dying driver got to send
            with pytest.raises(InfraError, match="did not start"):
                await backend.provision(workload, {})
        assert [resource.name for resource in await backend.owned()] == [workload.name]
        assert [type(event) for event in await follow(backend, workload)] == [Interrupted]
        await backend.provision(workload, {})
        assert printed(await follow(backend, workload)) == b"ran\n"

    async def test_a_delete_catches_a_cancelled_start(self, backend, describe, sleepers):
        workload = describe(sleepers.command)
        starting = asyncio.create_task(backend.provision(workload, {}))
        await asyncio.sleep(0)
        starting.cancel()
        await backend.delete(workload.name)
        assert not sleepers.alive() and await backend.owned() == []
        await until(lambda: not supervisors(workload), "the supervisor to end")

    async def test_it_ends_itself_at_its_deadline(self, start, backend, sleepers):
        timeout = timedelta(seconds=1.5)
        stubborn = f"if [ \"$SEATRIAL_HOST_INDEX\" = 0 ]; then trap '' TERM; {sleepers.command}; fi"
        polite = f"trap 'sleep 0.7; echo last words; exit 0' TERM\n{sleepers.command} &\nwait"
        events = await follow(backend, await start(f"{stubborn}\n{polite}", hosts=2, timeout=timeout))
        exits = sorted((exit.host, exit.code, exit.reason) for exit in only(HostExit, events))
        assert exits == [(0, 137, "deadline"), (1, 0, "deadline")]
        assert printed(events, host=1).endswith(b"last words\n")
        assert all(tick.at < events[0].at + timeout for tick in only(Tick, events))
        assert not sleepers.alive()

    @linux
    async def test_a_host_that_ends_leaves_nothing(self, backend, start, sleepers, gate):
        quiet = f"{sleepers.command} >/dev/null 2>&1"
        litter = f"{quiet} &\n(trap '' TERM; {quiet}) &\n(setsid env -i {quiet} &)\n{gate.wait}"
        workload = await start(f'if [ "$SEATRIAL_HOST_INDEX" = 1 ]; then sleep 300; fi\n{litter}', hosts=2)
        await sleepers.reach(3)
        gate.open()
        assert codes(await follow(backend, workload, stop=codes)) == {0: 0}
        assert not sleepers.alive()

    @linux
    async def test_delete_returns_when_all_is_gone(self, backend, start, sleepers, state):
        workload = await start(f"trap '' TERM\nsetsid {sleepers.command} &\n{sleepers.command}")
        await sleepers.reach(2)
        await backend.delete(workload.name)
        assert not sleepers.alive()
        assert list(state.glob("*/*")) == []

    @linux
    @pytest.mark.parametrize("victims", [slice(0, 1), slice(1, 2), slice(None)], ids=["top", "runner", "all"])
    async def test_a_killed_supervisor_is_a_lost_node(self, backend, start, sleepers, victims):
        workload = await start(
            f"echo begun\nsetsid {sleepers.command} &>/dev/null &\n{sleepers.command}", hosts=2
        )
        await sleepers.reach(4)
        await follow(backend, workload, stop=lambda events: printed(events) == b"begun\n" * 2)
        doomed = supervisors(workload)[victims]
        for number in (signal.SIGSTOP, signal.SIGKILL):  # so that they die as one
            for process in reversed(doomed):
                process.send_signal(number)
        events = await follow(backend, workload)
        assert (events[-1].cause, events[-1].retry, codes(events)) == ("node_lost", True, {})
        assert printed(events) == b"begun\n" * 2
        await sleepers.reach(0)

    async def test_deleting_the_state_folder_ends_it(self, start, sleepers, state):
        workload = await start(f"setsid {sleepers.command} &\n{sleepers.command}", hosts=2)
        await sleepers.reach(4)
        shutil.rmtree(state)
        await until(lambda: not supervisors(workload), "the supervisor to end")
        assert not sleepers.alive()

    async def test_what_setup_started_lives_through_run(self, run, tmp_path):
        events = await run(
            f"kill -0 $(cat {tmp_path}/pid)", setup=f"sleep 300 &>/dev/null &\necho $! > {tmp_path}/pid"
        )
        assert codes(events) == {0: 0}

    @pytest.mark.parametrize(
        ("script", "log"),
        [
            ("echo one; echo two > /dev/stderr; echo three", b"one\ntwo\nthree\n"),
            ("trap 'trap \"\" TERM; kill 0' EXIT; echo one", b"one\n"),
            ("(yes || echo $? >&2) | head -0", b"141\n"),
            (r"printf '\0\377\r'", b"\0\377\r"),
        ],
    )
    async def test_shell_habits_work(self, run, script, log):
        events = await run(script)
        assert (printed(events), codes(events)) == (log, {0: 0})

    async def test_it_runs_where_and_as_the_driver_does(self, run, monkeypatch, tmp_path):
        monkeypatch.chdir(tmp_path)
        for name in ("PREFECT_API_KEY", "KEPT", "REPLACED"):
            monkeypatch.setenv(name, "driver")
        script = """
            test -d "$SEATRIAL_OUTPUT"
            printf '%s\\n' "$(pwd -P)" "${PATH%%:*}" "${PREFECT_API_KEY:-none} $KEPT $REPLACED $PYTHONUNBUFFERED"
        """
        lines = printed(await run(script, env={"REPLACED": "test"})).decode().splitlines()
        assert lines == [str(tmp_path.resolve()), str(Path(sys.executable).parent), "none driver test 1"]

    async def test_the_state_is_private_and_holds_no_secret(self, run, state):
        token = uuid4().hex
        assert codes(await run('test -n "$TOKEN"', secrets={"TOKEN": token})) == {0: 0}
        assert {stat.S_IMODE(p.stat().st_mode) for p in [state, *state.rglob("*")] if p.is_dir()} == {0o700}
        assert not [p for p in state.rglob("*") if p.is_file() and token.encode() in p.read_bytes()]

    async def test_damaged_labels_hide_no_other_workload(self, backend, start, state):
        damaged, whole = await start("true"), await start("true")
        next(state.rglob(f"{damaged.name}/labels.json")).write_bytes(b"")
        assert [resource.name for resource in await backend.owned()] == [whole.name]
        await backend.delete(damaged.name)

    async def test_replayed_output_keeps_its_time(self, backend, start):
        workload = await start("echo early")
        await follow(backend, workload)
        before_replay = datetime.now(UTC)
        events = await follow(backend, workload)
        assert only(Started, events)[0].at <= only(Output, events)[0].at < before_replay

    async def test_a_big_log_flows_in_bounded_memory_and_shares_the_loop(self, backend, start):
        workload = await start("head -c 50000000 /dev/zero")
        await until(lambda: not supervisors(workload), "the script to end")
        total = chunks = 0
        turns = []
        tracemalloc.start()
        try:
            async for event in backend.follow(workload, {}):
                if isinstance(event, Output):
                    assert len(turns) == chunks
                    asyncio.get_running_loop().call_soon(turns.append, None)
                    total, chunks = total + len(event.data), chunks + 1
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert total == 50_000_000 and peak < 5_000_000

    async def test_a_value_that_no_process_takes_fails_in_words(self, run):
        events = await run("true", secrets={"TOKEN": "hush\0"})
        assert codes(events) == {0: 126}
        assert b"cannot start bash" in printed(events) and b"hush" not in printed(events)

    async def test_an_unusable_machine_is_explained(self, backend, describe, monkeypatch, tmp_path):
        (tmp_path / "output").touch()
        with pytest.raises(InfraError, match=r"cannot start .*output") as raised:
            await backend.provision(describe("true"), {})
        assert (raised.value.cause, raised.value.retry) == ("config", False)
        monkeypatch.setenv("PATH", str(tmp_path))
        with pytest.raises(InfraError, match="put it on PATH"):
            await backend.provision(describe("true"), {})

    @pytest.mark.parametrize("name", ["", ".", "..", "../../output"])
    async def test_delete_takes_a_name_and_no_path(self, backend, start, tmp_path, name):
        await follow(backend, await start('touch "$SEATRIAL_OUTPUT/kept"'))
        before = sorted(tmp_path.rglob("*"))
        await backend.delete(name)
        assert sorted(tmp_path.rglob("*")) == before


FILLS_THE_DISK = """
import asyncio, pathlib, sys
from seatrial.backends.local.backend import LocalBackend
from seatrial.records.run_record import RunRecord
from seatrial.spec.errors import InfraError
from seatrial.spec.workload import Workload

async def run(workload):
    await backend.provision(workload, {})
    print([event async for event in backend.follow(workload, {})][-1])

workload, disk = Workload.model_validate_json(sys.argv[1]), sys.argv[2]
backend = LocalBackend(workload.site, pathlib.Path(disk))
another = workload.model_copy(update={"attempt": 2})
for work in (run(workload), run(another), RunRecord(f"{disk}/", "run").begin(workload.date)):
    try:
        asyncio.run(work)
    except InfraError as error:
        print(error.cause, error.retry, error)
"""


@linux
def test_a_full_disk_is_named_while_running_at_the_start_and_in_the_output(tmp_path):
    (disk := tmp_path / "small").mkdir()
    workload = workload_of(Test(name="loud", run="head -c 9M /dev/zero"), tmp_path / "output")
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=2M tmpfs "$0" && exec "$@"', disk]
    command = [*mounted, sys.executable, "-c", FILLS_THE_DISK, workload.model_dump_json(), disk]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert [line.partition(",")[0] for line in lines] == [f"config False the disk is full at {disk}"] * 3


@pytest.mark.parametrize(
    ("variable", "stored"),
    [
        ("AWS_SECRET_ACCESS_KEY=/made+up/Value", "***"),
        ("AWS_SESSION_TOKEN=made-up-value", "***"),
        ("WANDB_API_KEY=made-up-value", "***"),
        ("OPENAI_KEY=made-up-9", "***"),
        ("PGPASSWORD=made up!", "***"),
        ("npm.authToken=made-up-value", "***"),
        ("SLACK_WEBHOOK_URL=https://localhost/made/up", "***"),
        ('GOOGLE_CREDENTIALS_JSON={"private_key": "made-up-value"}', "***"),
        ("DATABASE_URL=postgresql://team:made@up@localhost/db", "postgresql://***@localhost/db"),
        (
            "INDEXES=http://a:made-up@localhost http://made-up-long-value@localhost",
            "http://***@localhost http://***@localhost",
        ),
        ("DATABASE_URL=postgresql://postgres@localhost:5432/db", None),
        ("GOOGLE_APPLICATION_CREDENTIALS=/dev/null", None),
        ("HF_TOKEN_PATH=/missing/token", None),
        ("TOKENIZERS_PARALLELISM=disabled", None),
        ("MAX_TOKENS=100000000", None),
        ("USE_AUTH_TOKEN=true", None),
        ("METRIC_KEY=eval/total_loss", None),
        ("OLDPWD=/missing/folder", None),
    ],
)
def test_inherited_credentials_are_masked_and_settings_are_not(variable, stored, monkeypatch):
    name, _, value = variable.partition("=")
    monkeypatch.setattr(os, "environ", {name: value})
    assert Masker(module.inherited_credentials(withheld=())).text(value) == (stored or value)
