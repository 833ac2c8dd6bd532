"""`collect` and `teardown`, however the run ends."""

from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seatrial import JsonLines
from seatrial.backends.vms import monitor, worker
from seatrial.backends.vms.worker import place_of
from seatrial.plan.workdir import pack
from seatrial.spec.events import Output, Started
from seatrial.spec.options import VmOptions
from tests.backends.contract import codes, follow, only, printed, until
from tests.backends.vms.on_vms import OnTpus, interruption, outcome_of

OPTIONS = VmOptions(collect=["kept"], teardown="rm -f kept; echo once >> torn; echo torn down")
KEEP = 'echo "from $SEATRIAL_HOST_INDEX" > kept'


def files_in(workload):
    output = Path(workload.output)
    return {str(file.relative_to(output)): file.read_text() for file in output.rglob("*") if file.is_file()}


@given(st.lists(st.sampled_from(["/", "..", ".", "a", "\n", "logs", ".log", "result.json"])).map("".join))
def test_no_path_leaves_the_folder_or_takes_a_place_of_ours(path):
    place = place_of(path)
    assert not {"", ".", ".."} & set(place.split("/"))


class TestEndings(OnTpus):
    def assert_done_once(self, vms, workload):
        assert files_in(workload) == {"kept": "from 0\n"}
        assert {(worker.home / "torn").read_text() for worker in vms.workers} == {"once\n"}

    @pytest.mark.slow
    async def test_with_a_workdir_files_are_found_there_and_at_home(self, backend, describe, tmp_path):
        (tree := tmp_path / "tree").mkdir()
        (tree / "old.txt").write_text("sent")
        options = VmOptions(collect=["*.txt"])
        workload = describe("echo a > here.txt; echo b > ~/home.txt", options=options)
        workload = workload.model_copy(update={"workdir": pack(tree, tmp_path / "tree.tgz")})
        await backend.provision(workload, {})
        assert codes(await follow(backend, workload)) == {0: 0}
        assert files_in(workload) == {"here.txt": "a\n", "home.txt": "b\n"}

    @pytest.mark.parametrize("code", [0, 3])
    async def test_after_an_exit_and_only_once(self, vms, backend, connect, start, code):
        workload = await start(f"{KEEP}; echo last; exit {code}", options=OPTIONS)
        events = await follow(backend, workload)
        assert (codes(events), printed(events, host=0)) == ({0: code}, b"last\n")
        assert [o.data for o in only(Output, events) if o.log == "teardown-0"] == [b"torn down\n"]
        self.assert_done_once(vms, workload)
        Path(workload.output, "kept").unlink()
        await follow(connect(), workload)
        await backend.delete(workload.name)
        assert files_in(workload) == {}

    @pytest.mark.slow
    @pytest.mark.parametrize("clock", ["timeout", "stall_timeout"])
    async def test_before_a_clock_ends_the_workload(self, vms, backend, connect, start, clock):
        script = f"{KEEP}; trap 'echo last words; exit 0' TERM; echo begun; sleep 300 & wait"
        workload = await start(script, hosts=2, options=OPTIONS, **{clock: timedelta(seconds=2)})
        outcome, events = await outcome_of(backend, workload)
        assert (outcome.expired, outcome.succeeded) == (clock, False)
        assert b"last words" in printed(events)
        self.assert_done_once(vms, workload)
        assert (await outcome_of(connect(), workload))[0].expired == clock

    async def test_on_cancel(self, vms, backend, start, sleepers):
        workload = await start(f"{KEEP}; {sleepers.command}", hosts=2, options=OPTIONS)
        await sleepers.reach(2)
        await follow(backend, workload, stop=lambda events: only(Started, events))
        await backend.delete(workload.name)
        self.assert_done_once(vms, workload)
        assert vms.left() == []

    async def test_a_teardown_that_hangs_does_not_hold_a_cancel(
        self, vms, backend, start, sleepers, monkeypatch
    ):
        monkeypatch.setattr(monitor, "STOP_SECONDS", 0.2)
        workload = await start(sleepers.command, options=VmOptions(teardown="sleep 3000"))
        await sleepers.reach(1)
        await backend.delete(workload.name)
        assert vms.left() == []

    @pytest.mark.slow
    async def test_a_failed_teardown_is_logged_and_changes_nothing(self, backend, start):
        workload = await start("true", options=VmOptions(teardown="exit 4", collect=["none*"]))
        outcome, events = await outcome_of(backend, workload)
        assert outcome.succeeded
        assert printed(events).endswith(b"no file of this run for none*\nseatrial: teardown exited 4\n")

    @pytest.mark.slow
    async def test_a_vm_that_is_lost_in_teardown_takes_nothing_from_a_pass(self, vms, backend, start):
        workload = await start("true", options=VmOptions(teardown="sleep 300"))
        events = await follow(backend, workload, stop=lambda e: codes(e) and vms.tpu.preempt(workload.name))
        assert codes(events[-1:]) == {0: 0}


class TestFiles(OnTpus):
    async def test_where_they_land(self, backend, start, monkeypatch):
        monkeypatch.setattr(worker, "CHUNK_BYTES", 4)
        script = """
            mkdir -p out/deep logs 'two words'
            for file in out/deep/a.json 'two words/b c' logs/host-0.log result.json /tmp/far ../near; do
                printf %s "$file" > "$file"
            done
            touch out/empty; touch -d yesterday out/stale; mkfifo out/pipe; ln -s /nowhere out/broken
        """
        patterns = ["~/out", "two words/*", "**/*.log", "result.json", "/tmp/fa?", "out/../../near"]
        workload = await start(script, options=VmOptions(collect=patterns))
        assert codes(await follow(backend, workload)) == {0: 0}
        files = files_in(workload)
        assert [files.pop(place) for place in list(files) if place.endswith("/near")] == ["../near"]
        assert files == {
            "out/deep/a.json": "out/deep/a.json",
            "out/empty": "",
            "two words/b c": "two words/b c",
            "logs/host-0.log": "logs/host-0.log",
            "result.json": "result.json",
            "tmp/far": "/tmp/far",
        }

    @pytest.mark.parametrize("metrics", [[], [JsonLines("kept")]])
    async def test_an_output_folder_that_cannot_be_written(self, vms, backend, start, tmp_path, metrics):
        (tmp_path / "output").touch()
        workload = await start(KEEP, options=OPTIONS, metrics=metrics)
        outcome, events = await outcome_of(backend, workload)
        if metrics:
            assert interruption(events) == ("network", False)
        else:
            assert outcome.succeeded and b"could not store what collect found" in printed(events)
        await until((vms.workers[0].home / "torn").exists, "teardown")
