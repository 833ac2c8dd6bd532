"""The record of a run, in JSON under the site's output. It alone decides what has passed.

Prefect matches a subflow to its earlier run by the order of the calls, which can hand one test another's
result, and it forgets them all when the code changes.

A run has rounds. A Retry of a run that had ended, or was cancelled, begins a new one, in which only passes
still count. After a crash or an eviction the same round goes on.
"""

import asyncio
import datetime as dt
import glob
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, TypeVar

from pydantic import BaseModel

from seatrial import storage
from seatrial.retry import Backoff, with_retries
from seatrial.spec.errors import InfraError
from seatrial.spec.names import file_name, fingerprint
from seatrial.spec.outcome import Outcome
from seatrial.spec.result import Result, Reused, Verdict
from seatrial.spec.test import Test
from seatrial.spec.workload import Workload
from seatrial.storage.store import Store

T = TypeVar("T")

STORAGE_ERRORS = Backoff(first=0.2, tries=4)


class Header(BaseModel):
    format: int = 1
    date: dt.date  # the same over all retries
    round: int = 1
    retry: str | None = None  # the id of Prefect's state that began this round
    images: dict[str, str] = {}  # each image, and the same with its digest
    tests: list[str] = []  # the ids of a suite's selected tests
    reused: dict[str, Reused] = {}  # by the id of each needed test that is not run
    left_red: dict[str, str] = {}  # the tests that `failed` was to run and could not, each with the reason
    server: str | None = None  # a fingerprint of the Prefect server that has the flow run


class Entry(BaseModel):
    """A test's latest attempt. It is saved before each step that must not be repeated."""

    format: int = 1
    workload: Workload
    round: int
    outcome: Outcome | None = None
    ending: dict[str, Any] | None = None  # fields of its result, if it was ended without an outcome
    result: Result | None = None
    has_failed: bool = False  # in an earlier attempt
    lost_seconds: float = 0  # for which earlier attempts ran
    written: Test | None = None  # the suite's test, if its steps provisioned a changed copy
    interrupts: dict[int, bool] = {}  # each host that `interrupt` was called for, and whether it returned
    revision: int = 0  # how often it was judged again after its checks had changed
    steps_passed: bool = False  # before it was judged again, so they need not run again
    revised_at: dt.datetime | None = None  # when its checks last changed
    output_bytes: int = 0  # no longer written
    # Of a pass that another test needs, to tell later whether they have changed.
    output_files: str | None = None
    earlier_outputs: list[str] = []  # of the test's earlier attempts
    is_pruned: bool = False  # whether the janitor has removed its output

    @property
    def test(self) -> Test:
        """The test as its suite has it."""
        return self.written or self.workload.test

    @property
    def stage(self) -> Literal["created", "abandoned", "ended"] | Verdict:
        if self.result:
            return self.result.verdict
        return "ended" if self.outcome else "abandoned" if self.ending else "created"

    @property
    def is_final(self) -> bool:
        """Whether a comparison with a base made the result, or needed it. To run it again would be to draw lots."""
        against = self.result and self.result.against
        return bool(
            self.workload.extra_of
            or (against and (against.pairs > 1 or against.verdict in ("worse", "undecided")))
        )

    @property
    def can_be_judged_again(self) -> bool:
        """Whether only checks decided the result, from files that no other attempt can have overwritten."""
        paths = [source.path for source in self.workload.sources if source.path]
        shared = [path for path in paths if storage.is_url(path) or path.startswith("/")]
        by_checks = bool(self.result and (self.result.passed or self.result.cause in ("check", "numerics")))
        ran_well = bool(self.outcome and self.outcome.succeeded)
        return (
            by_checks
            and ran_well
            and not self.is_pruned
            and all(self.workload.run_name in path for path in shared)
        )


class RunRecord:
    """Reads and writes the header of one run, and an entry for each of its tests."""

    header: Header
    resumed = False  # whether an earlier process, or an earlier try of the flow, began this run

    def __init__(self, root: str, run_id: str) -> None:
        self.root, self.run_id = root, run_id
        fix = "start a new run"
        self.headers = Store(f"{root}records/{run_id}/", Header, fix)
        self.entries = Store(f"{root}records/{run_id}/tests/", Entry, fix)
        self._entries: dict[str, Entry | None] = {}
        self._saving: dict[str, threading.Lock] = {}  # by URL

    async def stored_header(self) -> Header | None:
        return await with_storage_retries(self.headers.get, "run")

    def stored_entry(self, test_id: str) -> Entry | None:
        """Read a test's entry from storage. This blocks."""
        return self.entries.get(file_name(test_id))

    async def resume(self) -> bool:
        """Read the header, and say whether the run has one."""
        if stored := await self.stored_header():
            self.header, self.resumed = stored, True
        return self.resumed

    async def begin(self, date: dt.date, **fields: Any) -> None:
        self.header = Header(date=date, **fields)
        await self._save_header()

    async def end_round(self) -> None:
        self.header.round += 1
        await self._save_header()

    async def begin_round(self, state_id: str | None) -> None:
        """Begin a round for the Retry with this state id, unless that has been done."""
        if state_id not in (None, self.header.retry):
            self.header.retry = state_id
            await self.end_round()

    async def pin(self, image: str, pinned: str) -> str:
        """Record an image's digest. The first one recorded stands, and is returned."""
        self.header.images = {image: pinned} | self.header.images
        await self._save_header()
        return self.header.images[image]

    async def _save_header(self) -> None:
        await with_storage_retries(self._write, self.headers, "run", lambda: self.header)

    def _write(self, store: Store[Any], name: str, latest: Callable[[], BaseModel]) -> None:
        """Write a file's latest version, so that a slow or repeated write never undoes a later one."""
        with self._saving.setdefault(store.url(name), threading.Lock()):
            store.put(name, latest())

    async def entry(self, test_id: str) -> Entry | None:
        if test_id not in self._entries:
            self._entries.setdefault(test_id, await with_storage_retries(self.stored_entry, test_id))
        return self._entries[test_id]

    async def current_result(self, test_id: str) -> Result | None:
        """Return the test's result if it is a pass, or was made in this round."""
        entry = await self.entry(test_id)
        if entry and entry.result and (entry.result.passed or entry.round == self.header.round):
            return entry.result
        return None

    async def save(self, entry: Entry) -> None:
        """Store an entry. This process remembers it even if storage fails."""
        test_id = entry.workload.test.id
        self._entries[test_id] = entry
        await with_storage_retries(
            self._write, self.entries, file_name(test_id), lambda: self._entries[test_id]
        )


def output_files(output: str) -> str:
    """Return a fingerprint of the names, sizes and times of the files in an attempt's output. This blocks."""
    return fingerprint(*((each.url, each.size, each.modified) for each in storage.find(glob.escape(output))))


async def with_storage_retries(function: Callable[..., T], *arguments: Any) -> T:
    """Call a function in a thread, and again if storage fails."""
    call = partial(asyncio.to_thread, function, *arguments)
    return await with_retries(call, lambda error: type(error) is InfraError, STORAGE_ERRORS)
