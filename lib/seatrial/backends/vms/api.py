"""What the TPU and Compute Engine APIs have in common: pages, operations, and deletes that take time."""

import re
from collections.abc import Generator
from typing import Any
from uuid import uuid4

import httpx

from seatrial.backends.google import Google, GoogleError
from seatrial.backends.vms.provider import Json, Pace, Refused, refusal
from seatrial.spec.errors import InfraError

DELETE_SECONDS = 1800
_RATE_LIMIT = re.compile(r"rate limit|quota metric|per minute|too many requests", re.IGNORECASE)
# gRPC's codes and Compute Engine's.
_EXHAUSTED = re.compile(r"8|.*(EXHAUSTED|QUOTA).*")
_THEIR_FAULT = re.compile(r"2|4|10|13|14|.*(INTERNAL|UNAVAILABLE).*")


class _RateLimit(InfraError):
    pass


class _RefusalsAreFinal(httpx.Auth):
    """A 429 for quota or stock must not be repeated within seconds, as one for a rate limit is."""

    requires_response_body = True

    def auth_flow(self, request: httpx.Request) -> Generator[httpx.Request, httpx.Response, None]:
        response = yield request
        if response.is_error and not _RATE_LIMIT.search(said := GoogleError(response).said):
            exhausted = response.status_code == 429 or "enough resources" in said
            if meaning := refusal(said, exhausted):
                raise meaning


def failure(error: Json) -> Exception:
    """What the error of an operation, or of a failed request for hardware, means."""
    first = (error.get("errors") or [error])[0]
    code, message = str(first.get("code")), str(first.get("message", "no reason given"))
    if _RATE_LIMIT.search(message):
        return Refused(f"rate limit: {message}")
    if meaning := refusal(message, bool(_EXHAUSTED.fullmatch(code))):
        return meaning
    passing = bool(_THEIR_FAULT.fullmatch(code))
    return InfraError(f"the VMs could not be made: {message}", "hardware" if passing else "config", passing)


class Api:
    """Paths are from the API's version on. `zone` is the path under which operations live."""

    def __init__(self, google: Google, host: str, version: str, zone: str) -> None:
        self._google, self._host, self._version, self._zone = google, host, version, zone
        self._creating: dict[str, Json] = {}  # a path to its operation, until that has been seen to end

    async def call(self, method: str, path: str, **request: Any) -> Json:
        try:
            return await self._google.call(method, self._host, f"{self._version}/{path}", **request)
        except GoogleError as error:
            if _RATE_LIMIT.search(error.said):  # Compute Engine says so with a 403
                raise _RateLimit(f"rate limit: {error}", retry=True) from error
            raise

    async def find(self, path: str, method: str = "GET", **request: Any) -> Json | None:
        try:
            return await self.call(method, path, **request)
        except GoogleError as error:
            if error.status != 404:
                raise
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
        """Adopts what exists. `created` tells how it went."""
        # Asked first, since a full quota or a deadline in the past may be answered before "it exists".
        if await self.find(path):
            return
        try:
            self._creating[path] = await self.call(
                "POST",
                path.rpartition("/")[0],
                json=body,
                params=params | {"requestId": str(uuid4())},
                auth=_RefusalsAreFinal(),
            )
        except GoogleError as error:
            if error.status != 409:
                raise
        except _RateLimit as error:
            raise Refused(str(error)) from error

    async def created(self, path: str) -> bool:
        """Whether our request to create it is over. Raises what its failure means."""
        if operation := self._creating.get(path):
            if not _is_done(operation := await self._latest(operation)):
                return False
            self._creating.pop(path, None)
            if "error" in operation:
                raise failure(operation["error"])
        return True

    async def finish(self, operation: Json, seconds: float) -> Json | None:
        """Waits for it, and gives its error."""
        pace = Pace()
        while not _is_done(operation := await self._latest(operation)):
            if pace.waited > seconds:
                raise InfraError(f"operation {operation['name']} has not ended", retry=True)
            await pace.pause()
        return operation.get("error")

    async def remove(self, path: str, **params: str) -> None:
        """Asks again while that is refused, as it is in some states, and waits until it is gone."""
        pace, why = Pace(), "it is still being deleted"
        operation = None
        while pace.waited < DELETE_SECONDS:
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
                why = error.said
            except _RateLimit as error:
                why = str(error)
            await pace.pause()
        raise InfraError(f"{path} is not gone after {DELETE_SECONDS} s: {why}", retry=True)

    async def _latest(self, operation: Json) -> Json:
        if _is_done(operation):
            return operation
        path = f"{self._zone}/operations/{operation['name'].rpartition('/')[2]}"
        return await self.find(path) or {"done": True}


def _is_done(operation: Json) -> bool:
    return bool(operation.get("done") or operation.get("status") == "DONE")
