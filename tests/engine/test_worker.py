"""Retry, cancel and kill -9, with a real Prefect server and process worker."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from textwrap import dedent
from uuid import uuid4

import psutil
import pytest
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.states import AwaitingRetry, Cancelling

import seatrial
from seatrial import Site
from seatrial.orchestration.restarts import REVIVED
from tests.engine.running import logged, processes_of, subflows
from tests.helpers import kill_all, wait_for

# Each test notes that it ran, waits for its gate, and exits with the number written there.
SUITE = """
    import os
    from pathlib import Path
    from seatrial import LogPattern, Test, suite

    SCRIPT = '''
    echo $NAME >> ran
    echo "marker: $MARKER"
    until [ -s $NAME.gate ]; do sleep 0.05; done
    echo through the gate
    exit $(cat $NAME.gate)
    '''

    @suite(team="testing")
    def chains():
        Path("flow.pid").write_text(str(os.getpid()))
        for marker, (name, needs) in enumerate({"a1": [], "a2": ["a1"], "a3": ["a2"], "b1": [], "b2": ["b1"]}.items()):
            metrics = [LogPattern(r"marker: (?P<marker>\\d)")]
            yield Test(name=name, run=SCRIPT, needs=needs, env={"NAME": name, "MARKER": marker}, metrics=metrics)
"""


@pytest.fixture(scope="module")
def pool(prefect_url, tmp_path_factory):
    from prefect.client.orchestration import SyncPrefectClient
    from prefect.workers.process import ProcessWorker

    name = f"pool-{uuid4().hex}"
    template = ProcessWorker.get_default_base_job_template()
    with SyncPrefectClient(prefect_url) as client:
        client.create_work_pool(WorkPoolCreate(name=name, type="process", base_job_template=template))
    folder = tmp_path_factory.mktemp("worker")
    with (folder / "worker.log").open("wb") as log:
        worker = subprocess.Popen(
            [sys.executable, "-m", "prefect", "worker", "start", "--pool", name],
            env=os.environ | {"PREFECT_API_URL": prefect_url, "PREFECT_WORKER_QUERY_SECONDS": "0.5"},
            cwd=folder,
            stdout=log,
            stderr=log,
        )
    yield name
    kill_all([*psutil.Process(worker.pid).children(recursive=True), worker])
    worker.wait()


class Deployed:
    def __init__(self, client, pool, folder):
        self.client, self.folder = client, folder
        (folder / "chains.py").write_text(dedent(SUITE))
        self.library = shutil.copytree(Path(seatrial.__file__).parent, folder / "lib/seatrial")
        env = {"SEATRIAL_HOME": os.environ["SEATRIAL_HOME"], "PYTHONPATH": str(folder / "lib")}
        deployment = client.create_deployment(
            client.create_flow_from_name("chains"),
            name=uuid4().hex,
            work_pool_name=pool,
            entrypoint="chains.py:chains",
            path=str(folder),
            job_variables={"working_dir": str(folder), "env": env},
        )
        self.id = client.create_flow_run_from_deployment(deployment).id

    def open(self, **gates):
        for name, code in gates.items():
            (self.folder / f"{name}.gate").write_text(str(code))

    @property
    def ran(self):
        file = self.folder / "ran"
        return file.read_text().split() if file.exists() else []

    @property
    def flow_process(self):
        return psutil.Process(int((self.folder / "flow.pid").read_text()))

    def wait_until_ran(self, *names):
        wait_for(lambda: set(names) <= set(self.ran), f"{names} to run")

    def ended(self):
        state = wait_for(lambda: (s := self.client.read_flow_run(self.id).state).is_final() and s, "the end")
        pid = int((self.folder / "flow.pid").read_text())
        wait_for(lambda: not psutil.pid_exists(pid), "its process to end")
        return state

    def wait_for_second_report(self):
        """The worker reports a crash twice, and the second report would undo a retry made in between."""
        wait_for(lambda: "memory allocation" in "".join(logged(self.client, self.id)), "the second report")

    def retry(self, message="Retry from the UI"):
        self.client.set_flow_run_state(self.id, AwaitingRetry(message=message), force=True)

    @property
    def results(self):
        date = self.client.read_flow_run(self.id).expected_start_time.date()
        return {result.id: result for result in Site(name="embedded").open_history().read(since=date)}


@pytest.fixture
def run(prefect, pool, tmp_path, home):
    yield Deployed(prefect, pool, tmp_path)
    kill_all(processes_of(home))


def test_retry_runs_only_what_did_not_pass(run):
    run.open(a1=0, a2=1, a3=0, b2=0)
    run.wait_until_ran("a2")
    run.open(b1=1)
    assert run.ended().is_failed()
    assert sorted(run.ran) == ["a1", "a2", "b1"]
    date = run.results["a1"].date

    # Now chain b finishes first.
    (run.folder / "a2.gate").unlink()
    run.open(b1=0)
    run.retry()
    wait_for(lambda: run.results["b2"].passed, "chain b")
    run.open(a2=1)
    assert run.ended().is_failed()
    assert sorted(run.ran[3:]) == ["a2", "b1", "b2"]
    assert (run.results["a2"].verdict, run.results["a3"].verdict) == ("failed", "skipped")

    for file in (run.library / "engine").glob("*.py"):
        file.write_text("\n" + file.read_text())
    run.open(a2=0)
    run.retry()
    assert run.ended().is_completed()
    assert run.ran[6:] == ["a2", "a3"]
    assert {id: (r.metrics["marker"], r.attempts, r.flaky, r.date) for id, r in run.results.items()} == {
        "a1": (0, 1, False, date),
        "a2": (1, 3, True, date),
        "a3": (2, 1, False, date),
        "b1": (3, 2, True, date),
        "b2": (4, 1, False, date),
    }


def test_cancel_leaves_no_process(run, home):
    run.wait_until_ran("a1", "b1")
    run.client.set_flow_run_state(run.id, Cancelling())
    assert run.ended().is_cancelled()
    assert not processes_of(home)
    assert {id: result.verdict for id, result in run.results.items()} == {
        "a1": "cancelled",
        "b1": "cancelled",
    }
    assert "marker: 0" in Path(run.results["a1"].output[:-1] + ".logs/host-0.log").read_text()
    assert [subflow.state_name for subflow in subflows(run.client, run.id)] == ["Cancelled"] * 2


def test_a_retry_after_kill_9_re_attaches(run, home):
    run.open(b1=1)
    run.wait_until_ran("a1")
    wait_for(lambda: "b2" in run.results and list(home.glob("output/chains/a1-*.logs/*.log")), "b to fail")
    run.flow_process.send_signal(signal.SIGKILL)
    assert run.ended().is_crashed()
    assert processes_of(home)

    run.open(a1=0, a2=0, a3=0, b1=0)
    run.wait_for_second_report()
    run.retry()
    wait_for(lambda: run.client.read_flow_run(run.id).state.is_failed(), "the end")
    assert sorted(run.ran) == ["a1", "a2", "a3", "b1"], "coming back is no reason to run a failed test again"
    result = run.results["a1"]
    assert (result.verdict, result.attempts) == ("passed", 1)
    assert Path(result.log).read_text() == "marker: 0\nthrough the gate\n"
    assert all(subflow.state.is_final() for subflow in subflows(run.client, run.id))
    assert not processes_of(home)


@pytest.mark.slow
def test_a_cancel_that_no_process_saw_holds_when_the_run_comes_back(run, home):
    run.wait_until_ran("a1", "b1")
    run.flow_process.send_signal(signal.SIGKILL)
    run.wait_for_second_report()
    [a1] = [subflow for subflow in subflows(run.client, run.id) if subflow.name == "a1"]
    run.client.set_flow_run_state(a1.id, Cancelling())
    run.open(b1=0, b2=0)
    run.retry(REVIVED)
    wait_for(lambda: run.client.read_flow_run(run.id).state.is_failed(), "the end")
    assert (run.results["a1"].verdict, run.results["b2"].verdict) == ("cancelled", "passed")
    assert not processes_of(home)


@pytest.mark.slow
def test_a_process_that_was_taken_for_dead_leaves_the_run_to_the_next(run, home):
    run.wait_until_ran("a1", "b1")
    older = run.flow_process
    run.retry(REVIVED)
    wait_for(lambda: not older.is_running(), "the older process to leave")
    wait_for(lambda: run.client.read_flow_run(run.id).run_count == 2, "the newer one")
    run.open(a1=0, a2=0, a3=0, b1=0, b2=0)
    assert run.ended().is_completed()
    assert sorted(run.ran) == ["a1", "a2", "a3", "b1", "b2"]
