"""What every backend does. Every call can be repeated, from any process."""

import datetime as dt
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

from pydantic import BaseModel

from seatrial.spec.events import Event
from seatrial.spec.workload import Workload

Request = dict[str, Any]


class Resource(BaseModel):
    """A workload as the provider knows it. A backend keeps this, as JSON, on what it creates."""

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

    @classmethod
    def of(cls, workload: Workload) -> Self:
        return cls(
            name=workload.name,
            run_id=workload.run_id,
            suite=workload.suite,
            test_id=workload.test.id,
            target=workload.test.target,
            size=workload.test.size,
            date=workload.date,
            scheduled=workload.scheduled,
            trial=workload.trial,
            expires_at=workload.expires_at,
        )


@dataclass(frozen=True)
class Finding:
    """One thing that was checked before the night. With no problem, it is well."""

    subject: str
    problem: str | None = None
    fix: str | None = None


class Backend(Protocol):
    """One target of one site. A call that cannot do its job raises `InfraError`."""

    def render(self, workload: Workload) -> list[Request]:
        """The exact requests that `provision` sends. Pure, and free of secrets."""

    async def provision(self, workload: Workload, secrets: Mapping[str, str]) -> None:
        """Create the workload, or adopt it if it exists."""

    def follow(self, workload: Workload, cursors: Mapping[str, str]) -> AsyncGenerator[Event]:
        """Its story to the end: states from the beginning, and each log from its cursor or its start.

        While the provider can be reached, a `Tick` comes every few seconds. The story ends when all hosts
        have exited, when one has failed and the logs are drained, or with `Interrupted`, which is also
        what a workload that does not exist gives. Closing the generator leaves the workload running.
        """

    async def delete(self, name: str) -> None:
        """Remove it and all that it holds. Gone already is fine."""

    async def owned(self) -> list[Resource]:
        """All that carries this site's label."""

    async def tidy(self, dry_run: bool = False) -> list[str]:
        """Give back what is shared and that no workload needs, such as a node pool's nodes. Names each."""

    async def check(self, workloads: Sequence[Workload]) -> list[Finding]:
        """Whether all is there that these would need. It changes nothing and takes no hardware."""

    async def close(self) -> None:
        """Drop connections. Workloads go on."""
