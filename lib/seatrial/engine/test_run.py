"""The state of one test in a run, and what to do with it next."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

from seatrial import clock
from seatrial.records.run_record import Entry
from seatrial.spec.result import Result
from seatrial.spec.test import Test
from seatrial.spec.workload import Workdir

Action = Literal["start", "adopt", "judge", "done"]
# What has changed since an attempt of an earlier round: only how it is judged, or what it runs.
Edit = Literal["nothing", "checks", "work"]


def change_since(entry: Entry, test: Test, needs: tuple[str, ...] | None, has_newer_reference: bool) -> Edit:
    """Compare an attempt with what its test would do now, on these outputs of the tests that it needs."""
    if needs != entry.workload.needs or not test.has_definition_of(entry.test, ignoring_checks=True):
        return "work"
    if test.has_definition_of(entry.test) and not has_newer_reference:
        return "nothing"
    return "work" if entry.written else "checks"  # only its steps know the checks of their copy


def next_action(entry: Entry | None, round: int, change: Edit, asked_again: bool = False) -> Action:
    """Decide what a test needs, from its latest attempt. This is how Retry picks its tests.

    After a crash every result of the round stands, but for an error. After a person's Retry only a pass does.
    `asked_again`: a flow of the user's has seen the result, and wants another attempt unless it passed.
    """
    if entry is None:
        return "start"
    stands = entry.round == round and not asked_again
    match entry.stage, change:
        case _, "work":
            return "start"
        case "created", _:
            return "adopt"
        case "ended", _:
            return "judge"
        case "passed" | "failed", "checks":
            return "judge" if entry.can_be_judged_again else "start"
        case "passed", _:
            return "done"
        case "failed", _ if entry.is_final:
            return "done"
        case "failed" | "cancelled", _ if stands:
            return "done"
    return "start"


@dataclass
class RunningSteps:
    """One call of a test's own `steps`."""

    result: Result | None = None  # so far: the steps may yet fail it
    tasks: list[object] = field(default_factory=list)  # those of Seatrial's tasks that they are in
    idle_since: float = field(default_factory=clock.monotonic)  # when they last left one
    provisioned: dict[str, Test] = field(default_factory=dict)  # by the name of the workload


running_steps: ContextVar[RunningSteps] = ContextVar("seatrial_steps")


@dataclass
class TestRun:
    """All that this process knows of a test, beyond its entry in the record."""

    __test__ = False  # not for pytest to collect

    result: Result | None = None
    steps: RunningSteps | None = None
    retries_left: int | None = None  # while `run_test` runs it
    created: set[int] = field(default_factory=set)  # the attempts that no other process can have judged
    error: Result | None = None  # of its last attempt
    is_in_incident: bool = False  # with that error
    # What has the last word on its result, before that is saved.
    settle: Callable[[Result], Awaitable[Result]] | None = None
    extra_of: str | None = None  # the test that this is one more run of, as a trial
    workdir: Workdir | None = None  # in place of the run's
    link: str | None = None  # to its subflow in Prefect's UI
    is_cancelled: bool = False  # by a person
    work: asyncio.Task[Result] | None = None  # the body of its subflow
    caller: asyncio.Task[Any] | None = None  # the task that awaits that

    def cancel(self) -> None:
        """Cancel the test, from any thread."""
        is_new, self.is_cancelled = not self.is_cancelled, True
        if is_new and (work := self.work):
            with suppress(RuntimeError):  # its loop has just closed
                work.get_loop().call_soon_threadsafe(work.cancel)

    @property
    def is_stopping(self) -> bool:
        """Whether the test was cancelled from outside, and not by its own code, such as `asyncio.timeout`."""
        return self.is_cancelled or not self.caller or bool(self.caller.cancelling())
