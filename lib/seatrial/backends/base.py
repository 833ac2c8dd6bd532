"""The interface of a backend, and its errors. Any process can make any call, and repeat all but `interrupt`."""

import asyncio
import datetime as dt
from abc import abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, Self

from pydantic import BaseModel, ValidationError

from seatrial.spec.errors import BadInput, InfraError
from seatrial.spec.events import Event, Output
from seatrial.spec.workload import Workload

Request = dict[str, Any]


class Resource(BaseModel):
    """A workload as its provider lists it. A backend stores this, as JSON, on what it creates."""

    name: str
    run_id: str
    suite: str
    test_id: str
    target: str
    size: int  # of the target's capacity; `owned` may give 0 once it has ended and holds nothing
    date: dt.date
    scheduled: bool
    trial: bool
    expires_at: dt.datetime
    may_be_kept: bool = False  # after a failure; the site's output says whether it is

    @classmethod
    def of(cls, workload: Workload) -> Self:
        return cls(
            name=workload.name,
            run_id=workload.flow_run_id or workload.run_id,
            suite=workload.suite,
            test_id=workload.test.id,
            target=workload.test.target,
            size=workload.test.size,
            date=workload.date,
            scheduled=workload.scheduled,
            trial=workload.trial,
            expires_at=workload.expires_at,
            may_be_kept=bool(workload.keep),
        )

    @classmethod
    def stored_in(cls, text: str | bytes | None) -> Self | None:
        """Return what a backend has stored, or None if that is missing or damaged."""
        try:
            return cls.model_validate_json(text or "")
        except ValidationError:
            return None


@dataclass(frozen=True)
class Finding:
    """The result of one of `seatrial doctor`'s checks. It has passed if `problem` is None."""

    subject: str
    problem: str | None = None
    fix: str | None = None


class HttpError(InfraError):
    """An error response of a REST API. It is worth a retry if its status, or the caller, says that it is transient."""

    def __init__(self, status: int, message: str, transient: bool = False) -> None:
        self.status, transient = status, transient or status in (408, 429, 500, 502, 503, 504)
        super().__init__(message, "network" if transient else "config", retry=transient)


@contextmanager
def ignoring(*statuses: int) -> Iterator[None]:
    """Suppress the error responses that have one of these statuses."""
    try:
        yield
    except HttpError as error:
        if error.status not in statuses:
            raise


async def cancel_all(tasks: Sequence[asyncio.Task[None]]) -> None:
    """Cancel tasks until they have ended, since httpx can swallow a cancel that comes as a connection opens."""
    while running := [task for task in tasks if not task.done()]:
        for task in running:
            task.cancel()
        await asyncio.wait(running, timeout=0.1)


def check_host(workload: Workload, host: int, hosts: int) -> None:
    if not 0 <= host < hosts:
        raise BadInput(f"test {workload.test.id!r} has no host {host}; choose one from 0 to {hosts - 1}")


async def finding_for(subject: str, work: Awaitable[object], fix: str) -> Finding:
    try:
        await work
    except InfraError as error:
        return Finding(subject, str(error), error.fix or fix)
    return Finding(subject)


class Backend(Protocol):
    """The client for one target of one site. A call that fails raises `InfraError`."""

    @abstractmethod
    def render(self, workload: Workload) -> list[Request]:
        """Return the requests that `provision` sends, without secrets and without any I/O."""

    @abstractmethod
    async def provision(self, workload: Workload, secrets: Mapping[str, str]) -> None:
        """Create the workload, or adopt it if it exists."""

    @abstractmethod
    def follow(self, workload: Workload, cursors: Mapping[str, str]) -> AsyncGenerator[Event]:
        """Yield the workload's events: all its states, and each log from its cursor or its start.

        While the provider can be reached, a `Tick` comes every few seconds. The events end when all hosts
        have exited, when one has failed and the logs are drained, or with `Interrupted`, which is also what a
        workload that does not exist gives. Closing the generator leaves the workload running.
        """

    async def interrupt(self, workload: Workload, host: int) -> bool:
        """Kill one host, with SIGTERM and soon SIGKILL. Return False, and do nothing, if it is not running.

        All hosts then start over if `max_restarts` allows. If not, `follow` reports the host's exit with
        the reason "interrupted". This call is not idempotent: repeated after a restart, it kills again.
        It raises `BadInput` for a host that does not exist, and on a target that cannot do this.
        """
        test, fix = workload.test, "run it on a Kubernetes cluster or the local target"
        raise BadInput(f"test {test.id!r}: a host cannot be interrupted on target {test.target!r}; {fix}")

    async def execute(self, workload: Workload, script: str, on_output: Callable[[bytes], object]) -> None:
        """Run a bash script on each running host, with that host's variables, and pass on its whole output.

        This takes the stacks after a timeout. By default it does nothing, and the verdict says that there are
        none. A backend that ends a script at a timeout itself first runs $SEATRIAL_STACKS into the host's log.
        """
        return

    @abstractmethod
    async def keep(self, workload: Workload, until: dt.datetime) -> list[str]:
        """Hold the hardware of a workload that has `keep`, and have the provider end it then, if it can.

        Return the command that opens a shell on each host, or none if no host is left.
        """

    @abstractmethod
    def stop(self, workload: Workload, cursors: Mapping[str, str]) -> AsyncGenerator[Output]:
        """Begin to delete a workload that may be running, and yield the rest of its logs as its scripts end.

        They get SIGTERM, and a moment for their traps. `delete` follows, at the latest after some seconds.
        """

    @abstractmethod
    async def delete(self, name: str) -> None:
        """Delete the workload and all that it owns. One that is gone already is no error."""

    @abstractmethod
    async def owned(self) -> list[Resource]:
        """List the workloads that carry this site's label."""

    async def release_idle(self, dry_run: bool = False) -> list[str]:
        """Release shared hardware that no workload needs, such as a node pool's nodes, and name it."""
        return []

    async def check(self, workloads: Sequence[Workload]) -> list[Finding]:
        """Check that the target has all that these workloads need, without changing it."""
        return []

    async def close(self) -> None:
        """Close the connections. Workloads keep running."""
        return
