"""What a test sees of a flow run, and of the workloads that it steers."""

import datetime as dt
import json

from seatrial.backends.kubernetes.manifests import labels
from tests.engine.running import subflows
from tests.helpers import wait_for

PATIENCE = 400
GEMMA, LLAMA, SFT = "gemma-2b", "llama2-7b", "llama2-7b-sft"


class FlowRun:
    def __init__(self, deployed, id):
        self.deployed, self.id = deployed, str(id)

    def read(self):
        return self.deployed.client.read_flow_run(self.id)

    def ended(self, tries=1, seconds=PATIENCE):
        """Its state, once its last pod has ended too."""

        def over():
            if (
                len(self.pods) >= tries
                and not self.deployed.cluster.agent.find(self.pods[-1].pod).mains[0].process
            ):
                return (state := self.read().state).is_final() and state
            return None

        return wait_for(over, "the run to end", seconds)

    @property
    def pods(self):
        return [run for run in self.deployed.cluster.runs if run.env.get("PREFECT__FLOW_RUN_ID") == self.id]

    @property
    def subflows(self):
        return subflows(self.deployed.client, self.id)

    @property
    def results(self):
        results = self.deployed.store.read(since=dt.date.min)
        return {result.id: result for result in results if result.run_id == self.id}

    @property
    def verdicts(self):
        return {id: result.verdict for id, result in self.results.items()}

    @property
    def history_rows(self):
        """Those of earlier attempts too."""
        rows = self.deployed.query(f"SELECT result, attempts FROM {{table}} WHERE run_id = '{self.id}'")
        return [(json.loads(result)["verdict"], attempts) for result, attempts in rows]


class Desk:
    """The folder that train.sh looks at, and an account of the workloads, from a watch."""

    def __init__(self, cluster, folder, kind):
        self._kind = kind
        self._cluster, self._folder, self._earlier = cluster, folder, len(cluster.runs)
        self.created, self.deleted, self.most_at_once = {}, set(), 0

    def notice(self, kind, thing, gone):
        if kind == self._kind and labels.RESOURCE in thing["metadata"].get("annotations", {}):
            self.created[thing["metadata"]["uid"]] = thing
            if gone:
                self.deleted.add(thing["metadata"]["uid"])
            self.most_at_once = max(self.most_at_once, len(self.created) - len(self.deleted))

    def finish(self, losses):
        for model, loss in losses.items():
            (draft := self._folder / "draft").write_text(str(loss))
            draft.replace(self._folder / model)

    @property
    def ran(self):
        file = self._folder / "ran"
        return file.read_text().split() if file.exists() else []

    @property
    def starts(self):
        return [run for run in self._cluster.runs[self._earlier :] if "SEATRIAL_OUTPUT" in run.env]

    @property
    def run_ids(self):
        annotations = [owner["metadata"]["annotations"] for owner in self.created.values()]
        return [json.loads(each[labels.RESOURCE])["run_id"] for each in annotations]

    def wait_until_ran(self, *models):
        wait_for(lambda: set(models) <= set(self.ran), f"{models} to run", PATIENCE)
