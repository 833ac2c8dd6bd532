"""The interface of a VM provider, and the helpers that all providers share."""

import asyncio
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, Protocol

from pydantic import ValidationError

from seatrial.backends.base import Finding, Request, Resource
from seatrial.backends.vms.ssh import Login, Machine
from seatrial.retry import Backoff, Pauses
from seatrial.spec.errors import InfraError
from seatrial.spec.workload import Workload

Json = dict[str, Any]

SITE, EXPIRES, RESOURCE, KEYS = "seatrial-site", "seatrial-expires", "seatrial-resource", "ssh-keys"
POLLS_A_SECOND = 15
# Beyond the test's timeout: to log in, to install the driver, to tear down and to collect.
RUN_MARGIN = timedelta(hours=1)
OS_LOGIN_FIX = "give the target an OS Login user as ssh_user, and its key's secret as os_login_key"


class Queued(Exception):
    """There is no hardware yet, so nothing can have started. This counts towards `queue_timeout`."""


class Refused(Queued):
    """The request failed for a transient reason. It must be deleted and made again."""


class NotReady(Exception):
    """The hardware exists, but cannot be used yet."""


class Provider(Protocol):
    backoff: Backoff  # for making a refused request again

    def render(self, workload: Workload, key: str) -> Request: ...

    async def request(self, workload: Workload, login: Login) -> None:
        """Request the hardware, unless that has been done. May raise `Refused`."""

    async def machines(self, workload: Workload, login: Login) -> list[Machine]:
        """Return all workers in order, and add the login's key to them.

        Raises `Queued` or `NotReady`, or `InfraError` if they are lost.
        """

    async def delete(self, name: str, login: Login) -> None: ...

    async def owned(self) -> list[Resource]: ...

    async def check(self, workloads: Sequence[Workload]) -> list[Finding]: ...


class ApiPauses(Pauses):
    """Pauses between polls of Google's APIs. They also grow with the number of waits, to spare the quota."""

    _pausing = 0

    def __init__(self) -> None:
        super().__init__(Backoff(first=0.02, longest=5, factor=1.1))

    async def pause(self) -> None:
        seconds = self.next() + ApiPauses._pausing / POLLS_A_SECOND
        ApiPauses._pausing += 1
        try:
            await asyncio.sleep(seconds)
        finally:
            ApiPauses._pausing -= 1


def longest_run(workload: Workload) -> int:
    """Return the seconds after which Google deletes the hardware by itself."""
    return int((workload.test.timeout + RUN_MARGIN + workload.extra_time).total_seconds())


def labels_of(workload: Workload) -> dict[str, str]:
    return {SITE: workload.site, EXPIRES: str(int(workload.expires_at.timestamp()))}


def metadata_of(workload: Workload, key: str) -> dict[str, str]:
    """Return a new VM's metadata. With OS Login a VM ignores keys in metadata, so `key` is then empty."""
    return {
        RESOURCE: Resource.of(workload).model_dump_json(),
        **({KEYS: key} if key else {}),
        "enable-oslogin": "FALSE" if key else "TRUE",
        "enable-guest-attributes": "TRUE",
    }


def resource_in(metadata: Mapping[str, str]) -> Resource | None:
    with suppress(KeyError, ValidationError):
        return Resource.model_validate_json(metadata[RESOURCE])
    return None


def with_key(metadata: Mapping[str, str], login: Login) -> dict[str, str]:
    keys = metadata.get(KEYS, "")
    if not login.line or login.line in keys.split("\n"):
        return dict(metadata)
    return {**metadata, KEYS: f"{keys}\n{login.line}" if keys else login.line}


def machine_of(address: str | None, attributes: Iterable[Json]) -> Machine:
    keys = tuple(
        f"{item['key']} {item['value']}" for item in attributes if item.get("namespace") == "hostkeys"
    )
    if not address:
        raise NotReady("it has no address of the kind that the target's connect_by names")
    if not keys:
        raise NotReady("it has no host key in its guest attributes")
    return Machine(address, keys)


def lost(name: str) -> InfraError:
    return InfraError(f"{name} is gone: it was deleted, or never made", "node_lost", retry=True)


def refusal(message: str, exhausted: bool) -> Exception | None:
    """Return the exception for Google's refusal to give hardware. Only its text tells quota from stock."""
    if "requireOsLogin" in message:
        return InfraError(f"OS Login is enforced: {message}; {OS_LOGIN_FIX}", "config")
    if re.search(r"\bquota\b", message, re.IGNORECASE) and (exhausted or "exceeded" in message):
        if re.search(r"\blimit:? 0(\.0)?(?!\.?\d)", message, re.IGNORECASE):
            return InfraError(f"no quota: {message}; ask for quota, or choose another target", "config")
        return Refused(f"out of quota: {message}")
    return Refused(f"stock-out: {message}") if exhausted else None
