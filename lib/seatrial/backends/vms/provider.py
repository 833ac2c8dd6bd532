"""The interface of a VM provider, and what all providers share: a client for Google's APIs, and checks."""

import asyncio
import re
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Generic, TypeVar
from uuid import uuid4

import httpx

from seatrial.backends.base import Finding, Request, Resource, finding_for, ignoring
from seatrial.backends.google import Google, GoogleError
from seatrial.backends.vms.ssh import Login, Machine
from seatrial.backends.vms.target import GpuVms, TpuVms
from seatrial.retry import Backoff, Pauses
from seatrial.spec.errors import InfraError
from seatrial.spec.workload import Workload

Json = dict[str, Any]
VmTarget = TypeVar("VmTarget", TpuVms, GpuVms)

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
    return Resource.stored_in(metadata.get(RESOURCE))


def with_key(metadata: Mapping[str, str], login: Login) -> dict[str, str]:
    keys = metadata.get(KEYS, "")
    if not login.line or login.line in keys.split("\n"):
        return dict(metadata)
    return {**metadata, KEYS: f"{keys}\n{login.line}" if keys else login.line}


def machine_of(address: str | None, internal: str | None, attributes: Iterable[Json]) -> Machine:
    keys = tuple(
        f"{item['key']} {item['value']}" for item in attributes if item.get("namespace") == "hostkeys"
    )
    if not address:
        raise NotReady("it has no address of the kind that the target's connect_by names")
    if not keys:
        raise NotReady("it has no host key in its guest attributes")
    return Machine(address, keys, internal or address)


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


DELETE_SECONDS = 1800
_RATE_LIMIT = re.compile(r"rate limit|quota metric|per minute|too many requests", re.IGNORECASE)
# gRPC's codes and Compute Engine's.
_EXHAUSTED = re.compile(r"8|.*(EXHAUSTED|QUOTA).*")
_TRANSIENT = re.compile(r"2|4|10|13|14|.*(INTERNAL|UNAVAILABLE).*")


class _RateLimit(InfraError):
    pass


class _RefusalsAreFinal(httpx.Auth):
    """Raises on a quota or stock-out response, so that it is not retried like a rate limit."""

    requires_response_body = True

    def auth_flow(self, request: httpx.Request) -> Generator[httpx.Request, httpx.Response, None]:
        response = yield request
        if response.is_error and not _RATE_LIMIT.search(detail := GoogleError(response).detail):
            exhausted = response.status_code == 429 or "enough resources" in detail
            if meaning := refusal(detail, exhausted):
                raise meaning


def failure(error: Json) -> Exception:
    """Return the exception for the error of an operation, or of a failed request for hardware."""
    first = (error.get("errors") or [error])[0]
    code, message = str(first.get("code")), str(first.get("message", "no reason given"))
    if _RATE_LIMIT.search(message):
        return Refused(f"rate limit: {message}")
    if meaning := refusal(message, bool(_EXHAUSTED.fullmatch(code))):
        return meaning
    retry = bool(_TRANSIENT.fullmatch(code))
    return InfraError(f"the VMs could not be made: {message}", "hardware" if retry else "config", retry)


class Api:
    """One zone of one API. Paths start after the API's version, and `zone` is the parent of operations."""

    def __init__(self, google: Google, host: str, version: str, zone: str) -> None:
        self._google, self._host, self._version, self._zone = google, host, version, zone
        self._creating: dict[str, Json] = {}  # a path to its operation, until that has been seen to end

    async def call(self, method: str, path: str, **request: Any) -> Json:
        try:
            return await self._google.call(method, self._host, f"{self._version}/{path}", **request)
        except GoogleError as error:
            if _RATE_LIMIT.search(error.detail):  # Compute Engine says so with a 403
                raise _RateLimit(f"rate limit: {error}", retry=True) from error
            raise

    async def find(self, path: str, method: str = "GET", **request: Any) -> Json | None:
        with ignoring(404):
            return await self.call(method, path, **request)
        return None

    async def list(self, path: str, field: str, **params: str) -> list[Json]:
        found: list[Json] = []
        while True:
            page = await self.call("GET", path, params=params)
            if page.get("unreachable"):
                raise InfraError(f"{self._host} cannot reach {page['unreachable'][0]}", retry=True)
            found += page.get(field, [])
            if not page.get("nextPageToken"):
                return found
            params = params | {"pageToken": page["nextPageToken"]}

    async def create(self, path: str, body: Json, **params: str) -> None:
        """Start to create a resource, unless it exists. Call `created` for the result."""
        # Asked first, since a full quota or a deadline in the past may be answered before "it exists".
        if await self.find(path):
            return
        params["requestId"], collection = str(uuid4()), path.rpartition("/")[0]
        try:
            with ignoring(409):
                request = self.call("POST", collection, json=body, params=params, auth=_RefusalsAreFinal())
                self._creating[path] = await request
        except _RateLimit as error:
            raise Refused(str(error)) from error

    async def created(self, path: str) -> bool:
        """Return whether the request to create a resource has ended. Raise if it failed."""
        if operation := self._creating.get(path):
            if not _is_done(operation := await self._latest(operation)):
                return False
            self._creating.pop(path, None)
            if "error" in operation:
                raise failure(operation["error"])
        return True

    async def finish(self, operation: Json, seconds: float) -> Json | None:
        """Wait for an operation, and return its error, if any."""
        pauses = ApiPauses()
        while not _is_done(operation := await self._latest(operation)):
            if pauses.waited > seconds:
                raise InfraError(f"operation {operation['name']} has not ended", retry=True)
            await pauses.pause()
        return operation.get("error")

    async def remove(self, path: str, **params: str) -> None:
        """Delete a resource and wait until it is gone. A delete that its state forbids is sent again."""
        pauses, why = ApiPauses(), "it is still being deleted"
        operation = None
        while pauses.waited < DELETE_SECONDS:
            try:
                request = params | {"requestId": str(uuid4())}
                if operation := operation or await self.find(path, "DELETE", params=request):
                    operation = await self._latest(operation)
                    if not await self.find(path):
                        self._creating.pop(path, None)
                        return
                    if _is_done(operation):
                        why, operation = str(operation.get("error", why)), None
                elif not (creating := self._creating.get(path)):
                    return
                elif _is_done(await self._latest(creating)):  # until then, it may be missing only for now
                    self._creating.pop(path, None)
            except GoogleError as error:
                if error.status not in (400, 409, 412):
                    raise
                why = error.detail
            except _RateLimit as error:
                why = str(error)
            await pauses.pause()
        raise InfraError(f"{path} is not gone after {DELETE_SECONDS} s: {why}", retry=True)

    async def _latest(self, operation: Json) -> Json:
        if _is_done(operation):
            return operation
        path = f"{self._zone}/operations/{operation['name'].rpartition('/')[2]}"
        return await self.find(path) or {"done": True}


def _is_done(operation: Json) -> bool:
    return bool(operation.get("done") or operation.get("status") == "DONE")


class Provider(ABC, Generic[VmTarget]):
    api_name: str
    host: str
    version: str
    zones: str  # the API's word for them
    role: str  # that the flow needs
    backoff = Backoff(first=30, longest=300)  # for making a refused request again

    def __init__(self, site: str, target: VmTarget, google: Google) -> None:
        self._site, self._google = site, google
        self._target: VmTarget = target
        self._zone = f"projects/{target.project}/{self.zones}/{target.zone}"
        self._api = Api(google, self.host, self.version, self._zone)

    @abstractmethod
    def render(self, workload: Workload, key: str) -> Request: ...

    @abstractmethod
    async def request(self, workload: Workload, login: Login) -> None:
        """Request the hardware, unless that has been done. May raise `Refused`."""

    @abstractmethod
    async def machines(self, workload: Workload, login: Login) -> list[Machine]:
        """Return all workers in order, and add the login's key to them.

        Raises `Queued` or `NotReady`, or `InfraError` if they are lost.
        """

    @abstractmethod
    async def delete(self, name: str, login: Login) -> None: ...

    @abstractmethod
    async def owned(self) -> list[Resource]: ...

    @abstractmethod
    async def _check_hardware(self, workloads: Sequence[Workload]) -> list[Finding]: ...

    async def check(self, workloads: Sequence[Workload]) -> list[Finding]:
        """Check the credentials, then that the API answers, and then the hardware."""
        token = await finding_for(
            "credentials", self._google.token(), "give the site working gcp_credentials"
        )
        if token.problem:
            return [token]
        fix = f"check the target's project and zone, enable the API, and grant {self.role}"
        api: Finding = await finding_for(self.api_name, self.owned(), fix)
        return [token, api] + ([] if api.problem else await self._check_hardware(workloads))

    async def _check_new_vms(self, wanted: set[tuple[str, str]]) -> list[Finding]:
        """Check OS Login, and that each (kind, path) in `wanted` exists."""
        fix = f"choose one that exists and that {self._target.zone} has, or another zone"
        offered = [
            finding_for(f"{kind} {path.rpartition('/')[2]}", self._api.call("GET", path), fix)
            for kind, path in sorted(wanted)
        ]
        return await asyncio.gather(
            *offered, *([] if self._target.os_login_key else [self._check_os_login()])
        )

    async def _check_os_login(self) -> Finding:
        """Check that no organisation policy enforces OS Login, which a new VM turns off for itself."""
        path = f"v1/projects/{self._target.project}:getEffectiveOrgPolicy"
        body = {"constraint": "constraints/compute.requireOsLogin"}
        try:
            policy = await self._google.call("POST", "cloudresourcemanager.googleapis.com", path, json=body)
        except InfraError:
            return Finding("OS Login (not checked: the organisation's policy cannot be read)")
        if policy.get("booleanPolicy", {}).get("enforced"):
            return Finding("OS Login", "an organisation policy enforces it", OS_LOGIN_FIX)
        return Finding("OS Login")
