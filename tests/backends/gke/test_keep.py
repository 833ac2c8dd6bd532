import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from seatrial.backends.kubernetes.logs import EndReport
from seatrial.plan.workdir import pack
from seatrial.spec.events import HostExit, Output, Started
from seatrial.spec.options import GkeOptions
from tests.backends.contract import codes, follow, only, until
from tests.backends.gke.on_cluster import OnCluster, verdict

KEEP = {"keep": timedelta(minutes=5)}


def test_the_report_is_found_wherever_the_log_is_cut():
    log = b"a\x1eb\nlast\x1eseatrial ended 7 setup\tkilled tee\nlater"
    for cut in range(1, len(log) - len("later")):
        end, now = EndReport(""), datetime.now(UTC)
        output = end.take(log[:cut], str(cut), now)
        first, cursors = len(output), [end.cursor]
        output += end.take(log[cut:], "all", now)
        assert (output, end.terminated["exitCode"]) == (b"a\x1eb\nlast", 7)
        assert end.terminated["message"] == "setup\nkilled tee"
        for cursor, rest in zip([*cursors, end.cursor], [output[first:], b""], strict=True):
            later = EndReport(cursor)
            offsets = range(int(later.place or 0), log.index(b"later"))
            assert b"".join(later.take(log[at : at + 1], str(at + 1), now) for at in offsets) == rest
            assert later.terminated == end.terminated


class TestKeep(OnCluster):
    @pytest.mark.slow
    async def test_the_cluster_ends_all_hosts_at_the_expiry_and_not_before(self, backend, describe, sleepers):
        script = f"[ $SEATRIAL_HOST_INDEX = 1 ] || {sleepers.command}; exit 4"
        workload = describe("true", setup=script, hosts=2).model_copy(update=KEEP)
        await backend.provision(workload, {})
        [exit] = only(HostExit, await follow(backend, workload))
        assert (exit.host, exit.code, exit.phase) == (1, 4, "setup")
        await self.pods(2)
        expiry = datetime.now(UTC) + timedelta(seconds=3)
        assert len(await backend.keep(workload, expiry)) == 2
        await until(
            lambda: not any(c.process for c in self.cluster.agent.containers()), "the containers to end"
        )
        assert datetime.now(UTC) >= expiry
        while (await backend.owned())[0].size:
            await asyncio.sleep(0.1)
        assert await backend.keep(workload, expiry) == []

    async def test_a_script_that_has_ended_is_neither_interrupted_nor_read_twice(self, backend, describe):
        workload = describe("echo last; exit 4", options=GkeOptions(max_restarts=1)).model_copy(update=KEEP)
        await backend.provision(workload, {})
        await follow(backend, workload)
        [output] = only(Output, await follow(backend, workload))  # now it comes together with the report
        events = await follow(backend, workload, {output.log: output.cursor})
        assert (output.data, only(Output, events), codes(events)) == (b"last\n", [], {0: 4})
        assert not await backend.interrupt(workload, 0)

    @pytest.mark.slow
    async def test_a_restart_still_happens_and_only_the_last_start_is_kept(self, backend, describe):
        workload = describe("exit 42", options=GkeOptions(max_restarts=1)).model_copy(update=KEEP)
        await backend.provision(workload, {})
        events = await follow(backend, workload)
        assert "restart001" in only(HostExit, events)[-1].log
        assert only(Started, events) and codes(events) == {0: 42}
        assert await backend.keep(workload, datetime.now(UTC) + timedelta(minutes=1))

    async def test_a_workdir_that_cannot_be_unpacked_is_no_failure_of_the_test(
        self, backend, describe, tmp_path
    ):
        (tmp_path / "tree").mkdir()
        (tmp_path / "tree" / "file").touch()
        workdir = pack(tmp_path / "tree", tmp_path / "tree.tgz")
        (tmp_path / "tree.tgz").write_bytes(b"x" * workdir.size)
        workload = describe("true").model_copy(update={"workdir": workdir})
        await backend.provision(workload, {})
        events = await follow(backend, workload)
        assert verdict(workload, events) == ("error", "config", False)
        assert "needs tar and gzip" in events[-1].message
