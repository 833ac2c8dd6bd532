"""Find the run that a task belongs to: its suite's, or one made for a flow that composes the tasks."""

import datetime as dt
import os
from typing import Any

from prefect import get_client
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext

from seatrial.engine import problems
from seatrial.engine.plan import load_secrets
from seatrial.engine.record import Record
from seatrial.engine.run import Run
from seatrial.site.block import Site
from seatrial.site.load import EMBEDDED, load_site
from seatrial.spec.errors import BadInput
from seatrial.spec.names import distinct_slug
from seatrial.spec.test import Test
from seatrial.spec.workload import Workload

# By the id of each flow run in this process that has used one, subflows included.
runs: dict[str, Run] = {}


def this_flow() -> tuple[FlowRun, str]:
    context = FlowRunContext.get()
    if not (context and context.flow_run and context.flow):
        raise BadInput("Seatrial's tasks run inside a flow; call this from a function marked @flow")
    return context.flow_run, context.flow.name


async def site_for(flow_run: FlowRun, ref: str | None) -> Site:
    site = await load_site(ref)
    if site.name == EMBEDDED and flow_run.work_pool_name and "KUBERNETES_SERVICE_HOST" in os.environ:
        raise BadInput("a flow pod loses its disk, and the embedded site with it; set the parameter `site`")
    return site


async def open_run(flow_run: FlowRun, site: Site, suite: str, date: dt.date | None, **fields: Any) -> Run:
    record = Record(site.output_root, str(flow_run.id))
    scheduled = flow_run.expected_start_time or dt.datetime.now(dt.UTC)
    await record.open(date or scheduled.astimezone(dt.UTC).date())
    return Run(flow_run, site, suite, record, **fields)


async def run_for(test: Test, site: str | None) -> Run:
    """Checks a test that no suite has planned."""
    flow_run, name = this_flow()
    if (run := runs.get(str(flow_run.id))) is None:
        # A retry gives subflows new ids, so the record goes by the outermost run's.
        root, name = await _outermost(flow_run, name)
        run = runs.get(str(root.id))
        run = run or await open_run(
            root, await site_for(root, site), distinct_slug(name), None, composed=True
        )
        run = runs[str(flow_run.id)] = runs.setdefault(run.id, run)
    if test.id not in run.tests:
        secrets, missing = await load_secrets([test], run.site)
        if refused := [*problems.in_test(test, run.site), *missing]:
            raise BadInput(*refused)
        run.secrets |= secrets
    if run.tests.setdefault(test.id, test) != test:
        raise BadInput(f"test {test.id!r}: duplicate id in this flow run; give each test its own name")
    return run


def run_of(workload: Workload) -> Run:
    if workload.run_id not in runs:
        raise BadInput(f"workload {workload.name} is not known here; call provision in this flow run first")
    return runs[workload.run_id]


async def _outermost(flow_run: FlowRun, name: str) -> tuple[FlowRun, str]:
    if not flow_run.parent_task_run_id:
        return flow_run, name
    async with get_client() as client:
        while flow_run.parent_task_run_id:
            if not (parent := (await client.read_task_run(flow_run.parent_task_run_id)).flow_run_id):
                break
            flow_run = await client.read_flow_run(parent)
        return flow_run, (await client.read_flow(flow_run.flow_id)).name
