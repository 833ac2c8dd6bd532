"""Run suites, and ask Prefect what it saw."""

import asyncio
from dataclasses import dataclass

import psutil
from prefect import State
from prefect.client.schemas.filters import FlowRunFilter, LogFilter

from seatrial import suite
from seatrial.engine.run import on_progress


@dataclass
class Night:
    state: State
    results: dict

    @property
    def id(self):
        return self.state.state_details.flow_run_id

    @property
    def verdicts(self):
        return {id: result.verdict for id, result in self.results.items()}


def run_flow(flow, **parameters):
    results = {}

    async def watch():
        on_progress.set(lambda news: news.result and results.update({news.id: news.result}))
        return await flow(**parameters, return_state=True)

    return Night(asyncio.run(watch()), results)


def run_tests(*tests, site=None, retries=0, **settings):
    """With `retries`, a failed run starts again as the same flow run."""
    flow = suite(team="testing", name="sample", **settings)(lambda: tests)
    return run_flow(flow.with_options(retries=retries), site=site)


def subflows(client, run_id):
    children = FlowRunFilter.model_validate({"parent_flow_run_id": {"any_": [run_id]}})
    return sorted(client.read_flow_runs(flow_run_filter=children), key=lambda run: run.created)


def logged(client, run_id):
    ids = [run_id, *(run.id for run in subflows(client, run_id))]
    return [log.message for log in client.read_logs(LogFilter.model_validate({"flow_run_id": {"any_": ids}}))]


def processes_of(folder):
    """Those whose output folder lies under this one."""
    found = []
    for process in psutil.process_iter(["environ", "status"]):
        if (process.info["environ"] or {}).get("SEATRIAL_OUTPUT", "").startswith(str(folder)):
            found.append(process)
    return found
