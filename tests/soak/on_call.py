"""The person on call: starts the suites, cancels when told to, and presses Retry once on each that is red."""

import time
from contextlib import suppress
from datetime import datetime

import psutil
from prefect.client.schemas.filters import FlowRunFilter
from prefect.states import AwaitingRetry, Cancelling

# After a restart, Prefect may hold a crash back for 15 minutes, and a worker may miss one. A person steps in.
PATIENCE_SECONDS = 30
# A process worker's new runner is sent the last minute's events, and would obey the old cancel again.
REPLAY_SECONDS = 62
START_SECONDS = 100  # which a flow pod may take on a busy machine
KEEP = "20s"


class Run:
    def __init__(self, stage, suite):
        self.suite, self._ledger, self._api = suite, stage.ledger, stage.installation.api
        self._stage, self.ids = stage, []
        self._start({"keep": KEEP} if suite.keeps else {})
        self.done = self.cancelling = False
        self._retried, self._not_before = None, 0  # times
        self.to_cancel = set()  # tests
        self._lifeless = None, 0

    @property
    def id(self):
        return self.ids[-1]

    def _start(self, parameters):
        deployment = self._stage.deployments[self.suite.name]
        self.ids.append(
            str(self._stage.client.create_flow_run_from_deployment(deployment, parameters=parameters).id)
        )

    def rerun_failures(self):
        """Start a new run, which the audit holds to all that a Retry must do."""
        self._retried, self.done = time.time(), False
        self._ledger.note("fault", at=self._retried, kind="retry", suite=self.suite.name)
        self._start({"failed": True})

    @property
    def process(self):
        """The ledger's line on its flow process, if that lives."""
        for line in self._ledger.find("process", suite=self.suite.name)[-1:]:
            with suppress(psutil.Error):
                found = psutil.Process(line["pid"])
                # Process ids are reused, so this one may be a stranger's by now.
                is_ours = found.create_time() < line["at"] + 2
                return line if is_ours and found.status() != psutil.STATUS_ZOMBIE else None
        return None

    def cancel(self):
        self._ledger.note("fault", kind="cancel run", suite=self.suite.name)
        self.cancelling = True

    def look(self, state):
        if self.process:
            self._lifeless = None, 0
            self._steer(state)
        else:
            self._attend(state)

    def _steer(self, state):
        if self.cancelling and state["type"] == "RUNNING":
            self._set(self.id, Cancelling())
            self._not_before = 0 if self.suite.in_pod else time.time() + REPLAY_SECONDS
        for test in list(self.to_cancel):
            only = {"parent_flow_run_id": {"any_": [self.id]}, "name": {"any_": [test]}}
            query = {
                "flow_runs": FlowRunFilter.model_validate(only).model_dump(mode="json", exclude_unset=True)
            }
            last = max(self._api.post("/flow_runs/filter", json=query).json(), key=lambda run: run["created"])
            if last["state_type"] == "RUNNING":
                self._ledger.note("fault", kind="cancel subflow", test=test)
                self._set(last["id"], Cancelling())
            elif last["state_type"] == "CANCELLED":
                self.to_cancel.remove(test)

    def _attend(self, state):
        if self._lifeless[0] != state["id"]:
            self._lifeless = state["id"], time.monotonic()
        waited, kind = time.monotonic() - self._lifeless[1], state["type"]
        if kind == "CANCELLED" and self._retried and self._is_yet_to_start():
            # The worker's late word on the cancel has undone the Retry.
            self._set(self.id, AwaitingRetry(), force=True)
            self._ledger.note("stepped in", suite=self.suite.name, state=kind)
        elif kind in ("COMPLETED", "FAILED", "CANCELLED") or (kind == "CRASHED" and self.suite.doomed):
            # A worker has its last word on a run a moment after the process has gone.
            if waited > 1.5 and time.time() > self._not_before:
                self._ended(state)
        elif waited > PATIENCE_SECONDS and self._is_forgotten(state):
            self._set(self.id, AwaitingRetry(), force=True)
            self._ledger.note("stepped in", suite=self.suite.name, state=kind)

    def _is_yet_to_start(self):
        return all(line["at"] < self._retried for line in self._ledger.find("process", suite=self.suite.name))

    def _is_forgotten(self, state):
        if not any(line["kind"].startswith("restart") for line in self._ledger.find("fault")):
            return False
        since = datetime.fromisoformat(state["timestamp"]).timestamp()
        was_at_work = any(line["at"] > since for line in self._ledger.find("process", suite=self.suite.name))
        if state["type"] == "PENDING":  # which the heartbeat automation ends only after ten minutes
            return time.time() > since + START_SECONDS
        return state["type"] == "CRASHED" or (state["type"] == "RUNNING" and was_at_work)

    def _ended(self, state):
        at = time.time()
        self.done = (
            bool(self._retried) or self.suite.doomed or self.suite.keeps or state["type"] == "COMPLETED"
        )
        if not self.done:
            self._set(self.id, AwaitingRetry(message="Retry from the UI"), force=True)
            self._retried, self.cancelling = at, False
            self.to_cancel.clear()
        self._ledger.note(
            "ended", at=at, suite=self.suite.name, state=state["type"], message=state["message"]
        )
        if not self.done:
            self._ledger.note("fault", at=at, kind="retry", suite=self.suite.name)

    def _set(self, id, state, force=False):
        body = {"type": state.type.value, "name": state.name, "message": state.message}
        if state.is_scheduled():
            body["state_details"] = {"scheduled_time": state.state_details.scheduled_time.isoformat()}
        self._api.post(f"/flow_runs/{id}/set_state", json={"state": body, "force": force})
