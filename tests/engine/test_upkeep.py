"""The janitor, restarts and schedules."""

import asyncio
import logging
import os
from contextvars import copy_context
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import pytest
from prefect import task
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.schedules import CronSchedule
from prefect.settings import temporary_settings
from prefect.states import AwaitingRetry, Cancelling, Completed, Crashed, Pending, Running

from seatrial import GkeCluster, Site, Test, clock, janitor, revive
from seatrial.engine.progress import Warnings
from seatrial.engine.workloads import Workloads
from seatrial.flows.janitor import sweep
from seatrial.orchestration import restarts
from seatrial.orchestration.schedules import cancel_if_overdue
from seatrial.records import live
from seatrial.records.run_record import RunRecord
from seatrial.spec.masking import Masker
from tests.backends.contract import until
from tests.engine.running import processes_of, run_flow, suite_of
from tests.helpers import SCHEDULES, workload_of

SITE = Site(name="embedded", janitor_grace=timedelta(microseconds=1))
NOW = datetime.now(UTC)


@pytest.fixture
def leave(home):
    """Leaves a workload running, as a flow that died does."""

    def leave(name, site=SITE, **fields):
        workload = workload_of(Test(name=name, run="sleep 600"), home / "output", site=site.name, **fields)
        asyncio.run(site.backend("local").provision(workload, {}))
        left.append((site, workload))
        return workload.name

    left = []
    yield leave
    for site, workload in left:
        asyncio.run(site.backend("local").delete(workload.name))


@pytest.fixture
def deployment(prefect):
    nightly = DeploymentScheduleCreate(schedule=CronSchedule(cron="0 0 1 1 *"))
    return prefect.create_deployment(
        prefect.create_flow_from_name("any"), name=uuid4().hex, schedules=[nightly]
    )


def run_through(prefect, deployment, *states):
    id = prefect.create_flow_run_from_deployment(deployment).id
    for state in states:
        prefect.set_flow_run_state(id, state(), force=True)
    return id


def alive(site=SITE):
    return {resource.test_id for resource in asyncio.run(site.backend("local").owned())}


async def test_the_janitor_names_an_error_that_has_no_words(monkeypatch):
    async def no_answer(_):
        raise TimeoutError

    monkeypatch.setattr("seatrial.backends.local.backend.LocalBackend.owned", no_answer)
    assert (await sweep(SITE, dry_run=True)).problems == ["target 'local': TimeoutError"]


def test_the_janitor_removes_only_what_is_due(prefect, deployment, leave, home):
    expired = {"created_at": NOW - timedelta(days=1)}
    due = {
        leave("expired", **expired),
        leave("orphan", run_id=str(run_through(prefect, deployment, Running, Crashed))),
    }
    leave("busy", run_id=str(run_through(prefect, deployment, Running)))
    leave("returning", run_id=str(run_through(prefect, deployment, Running, Crashed, AwaitingRetry)))
    leave("unknown")
    leave("foreign", site=Site(name="other"), **expired)

    assert {each.name for each in asyncio.run(sweep(SITE, dry_run=True)).removed} == due
    assert len(alive()) == 5
    state = run_flow(janitor).state
    assert state.is_completed()
    assert "expired" in state.message
    assert alive() == {"orphan", "busy", "returning", "unknown"}, "15 minutes have not passed"
    [removal] = asyncio.run(sweep(SITE, dry_run=False)).removed
    assert "sample/orphan: its run ended Crashed" in removal.reason
    assert alive() == {"busy", "returning", "unknown"}
    assert alive(Site(name="other")) == {"foreign"}
    assert not processes_of(home / "output/sample/orphan")


def test_the_janitor_closes_the_subflows_of_a_run_that_never_came_back(prefect, deployment, leave):
    id = run_through(prefect, deployment, Running)

    def subflow(state):
        parent = prefect.create_task_run(task(alive), id, uuid4().hex)
        return prefect.create_flow_run(
            janitor.with_options(name="seatrial-test"), parent_task_run_id=parent.id, state=state()
        ).id

    children = [subflow(Running), subflow(Completed)]
    prefect.set_flow_run_state(id, Crashed(), force=True)
    children.append(subflow(Running))
    leave("orphan", run_id=str(id))
    for dry_run, first in ((True, "Running"), (False, "Crashed")):
        assert not asyncio.run(sweep(SITE, dry_run)).problems
        assert [prefect.read_flow_run(id).state_name for id in children] == [first, "Completed", "Running"]


def test_without_prefect_the_janitor_removes_only_what_has_expired(leave):
    leave("expired", created_at=NOW - timedelta(days=1))
    leave("young")
    with temporary_settings({"api.url": "http://127.0.0.1:1/api"}):
        report = asyncio.run(sweep(SITE, dry_run=False))
    assert "Prefect cannot be reached" in report.problems[0]
    assert alive() == {"young"}


def test_a_crashed_run_comes_back_three_times_after_each_retry(prefect, deployment):
    id = run_through(prefect, deployment)

    def comes_back(*states):
        for state in states:
            prefect.set_flow_run_state(id, state(), force=True)
        asyncio.run(revive.fn(id))
        return prefect.read_flow_run(id).state.is_scheduled()

    crash = (Pending, Running, Crashed)
    assert comes_back(*crash)
    assert comes_back(Crashed), "a second report of the same crash"
    assert comes_back(Pending, Running, AwaitingRetry, *crash), "an eviction counts too"
    assert not comes_back(*crash)
    assert comes_back(AwaitingRetry, *crash)
    assert not comes_back(Pending, Running, Cancelling, Crashed)


def test_a_scheduled_run_does_not_catch_up(prefect, deployment):
    run = prefect.read_flow_run(run_through(prefect, deployment, Running))

    def end(**fields):
        late = {"auto_scheduled": True, "expected_start_time": NOW - timedelta(days=400)}
        return asyncio.run(cancel_if_overdue(run.model_copy(update=late | fields)))

    assert end().is_cancelled()
    assert "is due already" in end().message
    assert end(expected_start_time=NOW) is end(auto_scheduled=False) is end(run_count=2) is None


def test_a_test_still_live_from_an_earlier_night_is_skipped(prefect, leave):
    name = leave("slow", date=NOW.date() - timedelta(days=1))
    leave("ad-hoc", date=NOW.date())
    leave("tried", date=NOW.date() - timedelta(days=1), trial=True)
    tests = [Test(name=name, run="true") for name in ("slow", "ad-hoc", "tried")]
    night = run_flow(suite_of(*tests), date=NOW.date())
    assert night.verdicts == {"slow": "skipped", "ad-hoc": "passed", "tried": "passed"}
    assert name in night.results["slow"].headline


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_no_kind_of_schedule_catches_up(prefect, schedule):
    schedules = [DeploymentScheduleCreate(schedule=schedule)]
    id = prefect.create_deployment(prefect.create_flow_from_name("any"), uuid4().hex, schedules=schedules)
    run = prefect.create_flow_run_from_deployment(id)

    def state_if_due(time):
        scheduled = run.model_copy(update={"auto_scheduled": True, "expected_start_time": time})
        return asyncio.run(cancel_if_overdue(scheduled))

    assert state_if_due(NOW - timedelta(2)).is_cancelled()
    assert state_if_due(datetime.now(UTC) + timedelta(hours=1)) is None


def test_a_crashed_run_is_spared_until_it_can_have_been_revived(prefect, deployment, leave):
    site = Site(name="embedded")
    for state in (Crashed, Completed):
        id = prefect.create_flow_run_from_deployment(deployment).id
        prefect.set_flow_run_state(id, state(), force=True)
        leave(state.__name__.lower(), run_id=str(id))
    later = copy_context()
    later.run(clock.current.set, clock.SYSTEM._replace(now=lambda: datetime.now(UTC) + timedelta(minutes=20)))
    assert not later.run(asyncio.run, sweep(site, False)).problems
    assert alive() == {"crashed"}


async def test_a_target_that_left_the_site_is_still_swept(prefect, cluster, home, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(cluster.kubeconfig_file))
    gke = GkeCluster(project="p", location="l", name="c", in_cluster=True, namespace=cluster.namespace)
    before, after = Site(name="moved", targets={"gke": gke}), Site(name="moved")
    test = Test(name="left", run="true", target="gke", accelerator="v4-8", image="gcr.io/sample/any")
    workloads = Workloads(before, {}, Warnings(Masker(), logging.getLogger()))
    async with workloads.connected():
        await workloads.create(
            workload_of(test, home, site="moved", target=gke, created_at=NOW - timedelta(1))
        )
    [file] = home.glob("output/records/targets/moved/*.json")
    os.utime(file, (0, 0))
    assert [each.target for each in (await sweep(after, False)).removed] == ["gke"]
    await until(lambda: not cluster.list("JobSet"), "the JobSet to go")
    assert file.exists() and not (await sweep(after, False)).problems and not file.exists()


async def test_a_deleted_runs_workload_is_removed_but_not_one_of_another_server(prefect, home):
    site = Site(name="embedded")
    for name, server in (("deleted", restarts.server()), ("elsewhere", "another")):
        workload = workload_of(Test(name=name, run="sleep 600"), home / "output", site="embedded")
        await RunRecord(site.output_root, workload.run_id).begin(workload.date, server=server)
        await site.backend("local").provision(workload, {})
    assert [each.reason for each in (await sweep(site, False)).removed] == [
        "sample/deleted: its run was deleted"
    ]
    await site.backend("local").delete(workload.name)


def test_the_place_in_a_queue_goes_with_a_run_that_died_elsewhere(prefect, deployment):
    site, now = Site(name="embedded"), datetime.now(UTC)
    queued = live.LiveTest(state="queued", target="local", since=now, ticket=live.Ticket(size=1, since=now))
    for state in (Crashed, Running):
        id = prefect.create_flow_run_from_deployment(deployment).id
        prefect.set_flow_run_state(id, state(), force=True)
        fields = {"suite": "s", "round": 1, "trial": False, "machine": "a pod", "pid": 1, "renewed": now}
        run = live.LiveRun(run_id=state.__name__, flow_run_id=str(id), tests={"a": queued}, **fields)
        live.runs(site).put(run.run_id, run)
    assert not asyncio.run(sweep(site, False)).problems
    assert list(live.runs(site).list()) == ["Running"]
