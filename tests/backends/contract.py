"""What our own backends must do, beyond the contract that we ship."""

import pytest

from seatrial import GkeOptions, HostExit, Interrupted, Output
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


class BackendContract(contract.BackendContract):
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
        workload = await start(self.RESUMES, hosts=2, options=GkeOptions(max_restarts=1))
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
        events = await run(f"echo >> {tmp_path}/starts; exit {code}", options=GkeOptions(max_restarts=1))
        assert ([exit.code for exit in only(HostExit, events)], only(Interrupted, events)) == ([code], [])
        assert (tmp_path / "starts").read_text() == "\n" * starts
