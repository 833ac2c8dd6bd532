"""The log of a test that is stopped is whole, with what its TERM trap prints."""

import asyncio
import signal
from datetime import timedelta
from pathlib import Path

import pytest

from seatrial import LogPattern, Test, Threshold
from seatrial.backends.local.backend import LocalBackend
from seatrial.engine import early_stop, logs
from seatrial.spec.masking import Masker
from tests.backends.contract import until
from tests.cli.helpers import finish, start, write_suite
from tests.engine.running import run_tests
from tests.helpers import wait_for, workload_of

TRAP = "trap 'echo saving $TOKEN; exit 0' TERM; "


def test_after_an_early_stop_or_a_stall(prefect, home, monkeypatch):
    monkeypatch.setattr(early_stop, "LOCAL_SECONDS", 0.05)
    monkeypatch.setenv("TOKEN", "a-token")
    checked = {"metrics": [LogPattern(r"loss (?P<loss>\S+)")], "checks": [Threshold("loss", at_most=5)]}
    script = {"run": f"{TRAP}echo loss 3; echo loss nan; sleep 600 & wait", "secrets": ["TOKEN"]}
    night = run_tests(
        Test(name="diverged", **script, **checked),
        Test(name="stalled", **script, stall_timeout=timedelta(seconds=3)),
    )
    for id, cause in (("diverged", "loss is NaN"), ("stalled", "silent for 3 s")):
        result = night.results[id]
        assert result.headline.startswith(cause)
        assert Path(result.log).read_text() == "loss 3\nloss nan\nsaving ***\n"


@pytest.mark.slow
@pytest.mark.parametrize("how", ["cancel", "sigterm"])
def test_after_a_cancel(prefect_url, tmp_path, how):
    script = f"TOKEN=it; {TRAP}echo first; until [ -e go ]; do sleep 0.01; done; echo last; sleep 600 & touch up; wait"
    write_suite(tmp_path, f'yield Test(name="a", run="{script}")')
    run = start(tmp_path, "run", "sample", PREFECT_API_URL=prefect_url)
    [log] = wait_for(lambda: list(tmp_path.glob("home/output/sample/*.logs/host-0.log")), "the log")
    (tmp_path / "go").touch()
    wait_for((tmp_path / "up").exists, "the last line")
    if how == "cancel":
        assert finish(start(tmp_path, "cancel", "a"))["status"] == 0
    else:
        run.send_signal(signal.SIGTERM)
    assert finish(run)["status"] != 0
    assert log.read_text() == "first\nlast\nsaving it\n"


async def test_neither_storage_nor_a_backend_that_hangs_holds_up_the_delete(tmp_path, monkeypatch):
    class Hanging(LocalBackend):
        async def stop(self, workload, cursors):
            await asyncio.Event().wait()
            yield

    async def delete():
        deleted.append(True)

    monkeypatch.setattr(logs, "STOP_SECONDS", 0.01)
    workload, deleted = workload_of(Test(name="a", run="true"), tmp_path), []
    writer = logs.LogWriter(workload.output, f"{tmp_path}/cursors", Masker())
    with writer._storing:
        reading = asyncio.create_task(writer.read_to_end(Hanging("a", tmp_path), workload, delete))
        await until(lambda: deleted, "the delete")
    await reading
