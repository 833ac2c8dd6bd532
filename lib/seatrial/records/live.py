"""Publish the state of each live test, and pass on requests to cancel one.

Both go through the site's output, so that they work from any machine, and while Prefect is down. A run has one
file, however many tests it has. Nothing here decides a verdict or a delete. These calls block.
"""

import datetime as dt
import glob
import os
import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import AwareDatetime, BaseModel

from seatrial import clock, storage
from seatrial.records import paths
from seatrial.spec.errors import InfraError
from seatrial.spec.names import file_name
from seatrial.storage.store import Store

if TYPE_CHECKING:
    from seatrial.records.run_record import RunRecord
    from seatrial.site.model import Site
    from seatrial.spec.test import Test
    from seatrial.spec.workload import Workload

State = Literal["queued", "provisioning", "running", "judging", "kept"]

# How often a run writes its changes and looks for requests. Cloud Storage takes one write a second to an object.
LOCAL_SECONDS, BUCKET_SECONDS = 0.5, 5.0
RENEW_SECONDS = 30
ABANDONED_AFTER = dt.timedelta(minutes=3)
REMOVED_AFTER = dt.timedelta(days=2)


class Ticket(BaseModel):
    """A test's place in the queue for a target's capacity."""

    size: int
    since: AwareDatetime


class LiveTest(BaseModel):
    state: State
    target: str
    since: AwareDatetime
    waiting_for: str | None = None
    workload: str | None = None  # its name
    output: str | None = None
    ticket: Ticket | None = None  # while it is its run's next test in the queue for its target


class LiveRun(BaseModel):
    suite: str
    run_id: str
    flow_run_id: str | None = None
    round: int
    trial: bool
    machine: str
    pid: int
    renewed: AwareDatetime
    tests: dict[str, LiveTest]

    @property
    def is_alive(self) -> bool:
        if self.machine == _machine():
            try:
                os.kill(self.pid, 0)
            except ProcessLookupError:
                return False
            except PermissionError:
                pass
        return clock.now() - self.renewed < ABANDONED_AFTER


def runs(site: "Site") -> Store[LiveRun]:
    """Return the store of a site's runs by id, also of those whose process is gone."""
    return Store(f"{site.output_root}records/live/{site.name}/", LiveRun, durable=False)


def remove_abandoned(site: "Site") -> None:
    for run_id, file in runs(site).files().items():
        if clock.now() - file.modified > REMOVED_AFTER:
            runs(site).remove(run_id)


def request_cancel(root: str, run: LiveRun, test_id: str) -> None:
    storage.write(paths.cancel_requests(root, run.run_id, run.round) + file_name(test_id), test_id.encode())


class LiveTests:
    """Publishes the states of one run's tests from a thread, which no event loop can hold up."""

    def __init__(
        self,
        site: "Site",
        suite: str,
        trial: bool,
        flow_run_id: str,
        record: "RunRecord",
        tests: Mapping[str, "Test"],
    ) -> None:
        self._suite, self._trial, self._record, self._tests = suite, trial, record, tests
        self._store, self._flow_run_id = runs(site), flow_run_id
        self._states: dict[str, LiveTest] = {}
        self._requests: list[str] = []  # the URLs of those that have been read
        self._written: dict[str, LiveTest] | None = None
        self._renewed = 0.0
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def get(self, test_id: str) -> LiveTest | None:
        return self._states.get(test_id)

    def set(
        self, test_id: str, state: State, waiting_for: str | None = None, workload: "Workload | None" = None
    ) -> None:
        """Note a test's state. This does not block."""
        now, before = clock.now(), self._states.get(test_id)
        before = before or LiveTest(state=state, target=self._tests[test_id].target, since=now)
        changes = {
            "state": state,
            "waiting_for": waiting_for,
            "since": before.since if before.state == state else now,
        }
        if workload:
            changes |= {"workload": workload.name, "output": workload.output}
        self._states[test_id] = before.model_copy(update=changes)

    def set_ticket(self, test_id: str, ticket: Ticket | None) -> None:
        if before := self._states.get(test_id):
            self._states[test_id] = before.model_copy(update={"ticket": ticket})

    def remove(self, test_id: str) -> None:
        self._states.pop(test_id, None)

    def start(self, cancel: Callable[[str], None]) -> None:
        """Begin to publish. `cancel` is called, from the thread, with the id in each request."""
        self.publish()  # at once, so that no reader takes the run for dead
        if self._record.resumed:
            self._read_cancel_requests(cancel)
        self._thread = threading.Thread(target=self._repeat, args=[cancel], name="seatrial-live", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread:
            self._thread.join(BUCKET_SECONDS)

    def publish(self) -> None:
        """Write the states if they have changed, or if the file is due to be renewed."""
        with suppress(InfraError):  # the run meets the same error, and reports it
            states = self._states.copy()
            if states != self._written or clock.monotonic() - self._renewed > RENEW_SECONDS:
                self._write(states)
                self._written, self._renewed = states, clock.monotonic()

    def _repeat(self, cancel: Callable[[str], None]) -> None:
        while True:
            self.publish()
            self._read_cancel_requests(cancel)
            if self._stopping.wait(BUCKET_SECONDS if storage.is_url(self._store.folder) else LOCAL_SECONDS):
                break
        with suppress(InfraError):
            self._store.remove(self._record.run_id)

    def _write(self, states: dict[str, LiveTest]) -> None:
        run = LiveRun(
            suite=self._suite,
            run_id=self._record.run_id,
            flow_run_id=self._flow_run_id,
            round=self._record.header.round,
            trial=self._trial,
            machine=_machine(),
            pid=os.getpid(),
            renewed=clock.now(),
            tests=states,
        )
        self._store.put(run.run_id, run)

    def _read_cancel_requests(self, cancel: Callable[[str], None]) -> None:
        folder = paths.cancel_requests(self._record.root, self._record.run_id, self._record.header.round)
        with suppress(OSError):
            for file in storage.find(glob.escape(folder)):
                if file.url not in self._requests and (test_id := storage.read(file.url)):
                    self._requests.append(file.url)
                    cancel(test_id.decode(errors="replace"))


def _machine() -> str:
    """Identify the processes whose ids mean the same as this one's. Containers may share a host's name."""
    with suppress(OSError):
        return f"{socket.gethostname()} {Path('/proc/self/ns/pid').readlink()}"
    return socket.gethostname()
