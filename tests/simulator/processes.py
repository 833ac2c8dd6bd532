"""An event loop with a virtual clock, and processes on it that can die at any call."""

import asyncio
import datetime as dt
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import SimpleNamespace

EPOCH = dt.datetime(2030, 1, 1, 1, tzinfo=dt.UTC)
current = ContextVar("process", default=None)


class Killed(asyncio.CancelledError):
    """Every call of a dead process raises this, so that what is left of it unwinds with no effect."""


class Loop(asyncio.BaseEventLoop):
    """Time passes only when nothing is ready. What is sent to a thread runs at once."""

    def __init__(self):
        super().__init__()
        self._time = self._reads = 0
        self._selector = SimpleNamespace(select=self._pass)
        self._clock_resolution = 1e-6
        self.set_task_factory(_task_of_process)

    def _pass(self, seconds):
        assert seconds is not None, "everything waits for ever"
        self._time += seconds

    def time(self):
        return self._time

    def now(self):
        self._reads += 1  # no two readings are the same, as on a real clock
        return EPOCH + dt.timedelta(seconds=self._time, microseconds=self._reads)

    def run_in_executor(self, executor, function, *arguments):
        future = self.create_future()
        try:
            settle = future.set_result, function(*arguments)
        except (Exception, Killed) as error:
            settle = future.set_exception, error
        self.call_soon(lambda: future.done() or settle[0](settle[1]))
        return future

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass


def _task_of_process(loop, work, context=None):
    task = asyncio.Task(work, loop=loop, context=context)
    if process := context.get(current) if context else current.get():
        process.tasks[task] = None
        task.add_done_callback(process.tasks.pop)
    return task


@dataclass(eq=False)
class Process:
    pid: int
    deployed: bool
    tasks: dict = field(default_factory=dict)
    leases: list = field(default_factory=list)
    is_dead: bool = False
    calls_left: int = 0  # before the fault
    fault: object = None  # "kill before", "kill after", "lost reply", or a function to call
    lost_a_reply: bool = False
    stopped_early: bool = False

    def die(self):
        self.is_dead = True
        for task in self.tasks:
            task.cancel()
        if self.tasks:
            asyncio.get_running_loop().call_soon(self.die)


def call(effect, lost=None):
    """Make a call that leaves the process. `lost` makes the error of a reply that never came."""
    if not (process := current.get()):
        return effect()
    if process.is_dead:
        raise Killed
    process.calls_left -= 1
    fault = process.fault if process.calls_left == 0 else None
    value = None if fault == "kill before" else effect()
    if fault in ("kill before", "kill after"):
        process.die()
        raise Killed
    if fault == "lost reply" and lost:
        process.lost_a_reply = True
        raise lost("the reply was lost")
    if callable(fault):
        fault()
    return value
