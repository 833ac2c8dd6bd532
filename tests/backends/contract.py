"""What our own backends must do, beyond the contract that we ship."""

from datetime import timedelta
from functools import partial

import pytest

from seatrial import HostExit, Interrupted, KubernetesOptions, Output
from seatrial.engine.hook import DUMP
from seatrial.engine.prelude import Reports, with_prelude
from seatrial.engine.timeouts import Timeouts
from seatrial.testing import contract
from seatrial.testing.contract import (
    BackendFixtures,
    Gate,
    InterruptContract,
    codes,
    enter,
    follow,
    only,
    printed,
    until,
)
from seatrial.triage import stacks

__all__ = [
    "BackendFixtures",
    "Gate",
    "InterruptContract",
    "codes",
    "enter",
    "follow",
    "only",
    "printed",
    "until",
]


HANGS = """\
import os, signal, time
host = os.environ["SEATRIAL_HOST_INDEX"]
signal.signal(signal.SIGTERM, lambda *_: (os.mkdir("saved-" + host), os._exit(0)))
def load_batch(): os.mkdir("in-" + host); time.sleep(300)
def all_reduce(): os.mkdir("in-" + host); time.sleep(300)
load_batch() if host == "2" else all_reduce()
"""


class BackendContract(contract.BackendContract):
    @pytest.mark.parametrize(
        "limit",
        [{"stall_timeout": 1}, pytest.param({"timeout": 20}, marks=pytest.mark.slow)],
        ids=["stall", "timeout"],
    )
    async def test_a_hang_on_one_host_of_four_is_named(self, backend, describe, tmp_path, limit):
        (tmp_path / "train.py").write_text(HANGS)
        ready = "until [ -e in-0 -a -e in-1 -a -e in-2 -a -e in-3 ]; do sleep 0.05; done; echo ready"
        script = f"cd {tmp_path}; ({ready}) & python3 train.py"
        workload = describe(script, hosts=4, **{name: timedelta(seconds=n) for name, n in limit.items()})
        await backend.provision(with_prelude(workload), {})
        timeouts, reports = Timeouts(workload.test, workload.created_at), Reports()
        events = await follow(
            backend, workload, stop=lambda seen: timeouts.observe(seen[-1]) or timeouts.is_over
        )
        take = partial(reports.take, "", mask=str)
        if timeouts.has_timed_out:
            await backend.execute(workload, DUMP, take)
            cursors = {each.log: each.cursor for each in only(Output, events)}
            events += [output async for output in backend.stop(workload, cursors)]
        log, _ = take(printed(events))
        groups = stacks.group(reports.stacks.values())
        assert stacks.describe(groups) == "host 2 is in load_batch (train.py:4); 3 hosts wait in all_reduce"
        assert b'train.py", line' not in log
        await until(lambda: len(list(tmp_path.glob("saved-*"))) == 4, "each trainer's SIGTERM")

    @pytest.mark.slow
    @pytest.mark.long
    async def test_a_leftover_that_keeps_printing_is_read_for_a_minute(self, run):
        events = await run("while echo more; do sleep 2; done &")
        [exit] = only(HostExit, events)
        assert (exit.code, "bash" in exit.killed) == (0, True)
        assert 20 <= printed(events).count(b"more") <= 32


class RestartContract(InterruptContract):
    """For the backends that have `max_restarts`."""

    RESUMES = """
        mkdir -p "$SEATRIAL_OUTPUT"; saved=$SEATRIAL_OUTPUT/$SEATRIAL_HOST_INDEX
        if [ -e "$saved" ]; then echo resumed; exit; fi
        touch "$saved"; echo saved; sleep 300
    """

    async def test_all_hosts_start_over_after_an_interrupt(self, backend, connect, start):
        workload = await start(self.RESUMES, hosts=2, options=KubernetesOptions(max_restarts=1))
        first = await follow(backend, workload, stop=lambda events: printed(events).count(b"saved") == 2)
        assert await backend.interrupt(workload, 1)
        events = await follow(connect(), workload, {each.log: each.cursor for each in only(Output, first)})
        assert not only(Interrupted, events)
        assert [(exit.code, exit.reason) for exit in only(HostExit, events)] == [(0, None)] * 2
        outputs = sorted(only(Output, first + events), key=lambda output: output.log)
        assert [word for word in printed(outputs).split() if word.endswith((b"saved", b"resumed"))] == [
            b"saved",
            b"resumed",
        ] * 2

    @pytest.mark.parametrize(("code", "starts"), [(42, 2), (1, 1)])
    async def test_only_some_exit_codes_restart_and_only_so_often(self, run, tmp_path, code, starts):
        events = await run(
            f"echo >> {tmp_path}/starts; exit {code}", options=KubernetesOptions(max_restarts=1)
        )
        assert ([exit.code for exit in only(HostExit, events)], only(Interrupted, events)) == ([code], [])
        assert (tmp_path / "starts").read_text() == "\n" * starts
