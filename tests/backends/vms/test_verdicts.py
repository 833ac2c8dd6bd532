"""What befalls a VM, or the flow, must neither become the test's verdict nor undo it."""

import asyncio
import shutil
from datetime import UTC, datetime, timedelta

import pytest

from seatrial.backends.vms import monitor, ssh, worker
from seatrial.spec.events import Output, Started, Tick
from seatrial.spec.options import VmOptions
from tests.backends.contract import codes, follow, only, printed, until
from tests.backends.vms.on_vms import OnTpus, interruption, notes, outcome_of


class TestTheLog(OnTpus):
    async def test_writing_to_dev_stderr_does_not_empty_it(self, run):
        script = "echo 1; echo 2 > /dev/stderr; echo 3 | tee /dev/stdout"
        events = await run(script, options=VmOptions(teardown=script))
        assert printed(events, host=0) == b"1\n2\n3\n3\n"
        assert printed(events) == b"1\n2\n3\n3\n" * 2

    async def test_one_that_fills_the_disk_fails(self, vms, run):
        vms.disk_bytes = 1 << 20
        events = await run("head -c 2M /dev/zero > big 2> /dev/null || true; seq 9999 || true")
        assert codes(events) == {0: 74}
        assert f"the disk is full at {vms.workers[0].home} on worker".encode() in printed(events)

    async def test_nothing_starts_on_a_disk_that_is_full(self, vms, run):
        vms.disk_bytes = 4096
        events = await run("true")
        assert interruption(events) == ("config", False)
        assert events[-1].message.startswith(f"the disk is full at {vms.workers[0].home} on worker 0")

    async def test_a_vm_that_was_wiped_is_not_read_from_the_old_place(self, vms, backend, connect, start):
        workload = await start("[ -e again ] && echo short || echo the first time; touch again")
        [*_, last] = only(Output, await follow(backend, workload))
        await backend.close()
        shutil.rmtree(vms.workers[0].home / ".seatrial")
        assert interruption(await follow(connect(), workload, {last.log: last.cursor})) == ("node_lost", True)


class TestAPassStands(OnTpus):
    @pytest.mark.slow
    async def test_after_a_restart_in_teardown(self, vms, backend, connect, start):
        workload = await start("echo ran", options=VmOptions(teardown="touch tearing; sleep 300"))
        await until(lambda: vms.workers and (vms.workers[0].home / "tearing").exists(), "teardown")
        await backend.close()
        vms.workers[0].stop()
        vms.workers[0].boot()
        assert (await outcome_of(connect(), workload))[0].succeeded

    async def test_when_a_worker_that_has_finished_goes_out_of_reach(
        self, vms, backend, start, gate, monkeypatch
    ):
        monkeypatch.setattr(monitor, "UNREACHABLE_SECONDS", 0)
        workload = await start(f'[ "$SEATRIAL_HOST_INDEX" = 1 ] || {gate.wait}', hosts=2)

        def cut_and_go_on(events):
            if codes(events) and isinstance(events[-1], Tick) and not gate.path.exists():
                vms.workers[1].cut()
                gate.open()

        assert codes(await follow(backend, workload, stop=cut_and_go_on)) == {0: 0, 1: 0}

    async def test_and_so_does_a_failure_when_google_will_not_say(self, vms, backend, start, gate):
        workload = await start(f"{gate.wait}; exit 3")
        await follow(backend, workload, stop=lambda events: only(Started, events))
        vms.tpu.fail(403, "Permission denied")
        gate.open()
        assert codes((await follow(backend, workload))[-1:]) == {0: 3}


class TestWhileNoFlowIsThere(OnTpus):
    @pytest.fixture(autouse=True)
    def any_delay_counts(self, monkeypatch):
        monkeypatch.setattr(worker, "PROMPT", timedelta(0))

    @pytest.mark.slow
    async def test_waiting_after_set_up_is_no_stall(self, vms, backend, start):
        limit = timedelta(seconds=4)
        workload = await start("sleep 1.5", setup="true", hosts=2, stall_timeout=limit)
        await until(lambda: len(notes(vms, "ready")) == 2, "set-up")
        silent = datetime.now(UTC) + limit
        await until(lambda: datetime.now(UTC) > silent, "the silence")
        assert (await outcome_of(backend, workload))[0].succeeded

    @pytest.mark.slow
    @pytest.mark.parametrize("request_", ["start", "note"])
    async def test_a_worker_that_fails_for_want_of_the_others(self, vms, run, monkeypatch, request_):
        ask, links = ssh.Shell.request, []

        async def hold_up_the_second(link, *words, **rest):
            if words[0] == request_:
                links.append(link)
                if link is not links[0]:
                    await until(lambda: notes(vms, "exit"), "the first to give up")
            return await ask(link, *words, **rest)

        monkeypatch.setattr(ssh.Shell, "request", hold_up_the_second)
        events = await run("exit 1", hosts=2, setup="true" if request_ == "note" else None)
        assert interruption(events) == ("network", True) and "apart" in events[-1].message


class TestQuiet(OnTpus):
    @pytest.mark.parametrize("last", ["true", pytest.param("echo more; sleep 300", marks=pytest.mark.slow)])
    async def test_a_worker_is_not_asked_until_it_has_news(self, backend, start, gate, monkeypatch, last):
        monkeypatch.setattr(monitor.Monitor, "_pause", lambda _: 3600)
        workload, seen = await start(f"{gate.wait}; {last}"), []
        following = asyncio.create_task(
            follow(backend, workload, stop=lambda events: seen.append(events[-1]) or printed(events))
        )
        await until(lambda: only(Started, seen), "the first look")
        gate.open()
        events = await following
        assert (codes(events), printed(events)) == (({0: 0}, b"") if last == "true" else ({}, b"more\n"))


class TestNothingHoldsUpADelete(OnTpus):
    async def test_not_even_a_worker_that_talks_nonsense(self, vms, backend, start, monkeypatch):
        async def nonsense(link):
            raise ValueError

        workload = await start("sleep 300", options=VmOptions(teardown="true"))
        await follow(backend, workload, stop=lambda events: only(Started, events))
        monkeypatch.setattr(worker, "read_status", nonsense)
        await backend.delete(workload.name)
        assert vms.left() == []
