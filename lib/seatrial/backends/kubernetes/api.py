"""A Kubernetes API client for one namespace."""

import asyncio
import resource
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

from seatrial.backends.base import HttpError
from seatrial.backends.kubernetes.access import Access
from seatrial.retry import Backoff, poll, with_retries
from seatrial.spec.errors import InfraError, is_retryable

Json = dict[str, Any]

BACKOFF = Backoff(first=0.25, longest=30, tries=9)
RECONNECT = Backoff(first=0.05, longest=5)  # for watches and logs
REQUEST_SECONDS = 20.0
STARTING_SECONDS = 20.0
_MANY_FILES = 65_536
GROUPS = {"JobSet": "apis/jobset.x-k8s.io/v1alpha2", "Job": "apis/batch/v1"}
_KUEUE, _KUEUE_KINDS = "apis/kueue.x-k8s.io", ("Workload", "LocalQueue")
GRANT = "bind the roles of deployments/rbac/target.yaml"
_FIXES = {401: "; check the target's credentials", 403: "; see deployments/rbac/target.yaml"}


class KubeError(HttpError):
    """An error response from the Kubernetes API."""

    def __init__(self, cluster: str, response: httpx.Response) -> None:
        self.status = response.status_code
        try:
            detail, reason = str(response.json()["message"]), response.json().get("reason")
        except (ValueError, KeyError, TypeError):
            detail, reason = response.text.strip(), None
        wait = response.headers.get("Retry-After", "")
        self.retry_after = min(int(wait), 30) if wait.isdecimal() else 0
        asked = f"{response.request.method} {response.url.path.split('/namespaces/')[-1]}"
        self.fix = GRANT if self.status == 403 else None
        fix = _FIXES.get(self.status, "")
        message = f"cluster {cluster} answered {asked} with {self.status}: {detail}{fix}"
        # A create gets a Conflict, and makes nothing, when it loses a race to update a ResourceQuota.
        super().__init__(self.status, message, transient=reason == "Conflict")


class Kube:
    def __init__(self, cluster: str, namespace: str, connect: Callable[[], Awaitable[Access]]) -> None:
        self.cluster = cluster  # its name, or else its address once that is known
        self._namespace = namespace
        self._connect = connect
        self._connecting = asyncio.Lock()
        self._access: Access | None = None
        self._client: httpx.AsyncClient | None = None
        self._kueue: str | None = None
        # httpx's pool does work for each waiting request on every change, so they wait here.
        self._slots = asyncio.Semaphore(16)

    async def path(self, kind: str, *rest: str) -> str:
        group = await self.kueue_group() if kind in _KUEUE_KINDS else GROUPS.get(kind, "api/v1")
        return "/".join([group, "namespaces", self._namespace, f"{kind.lower()}s", *rest])

    async def collection(self, body: Json) -> str:
        """Return the path at which an object is created. The cluster is asked about kinds that are not ours."""
        version, kind = body["apiVersion"], body["kind"]
        group = f"apis/{version}" if "/" in version else f"api/{version}"
        if kind in ("Secret", "Service", *GROUPS) and group == GROUPS.get(kind, "api/v1"):
            return await self.path(kind)
        for each in (await self.call("GET", group))["resources"]:
            if each["kind"] == kind and each["namespaced"] and "/" not in each["name"]:
                return f"{group}/namespaces/{self._namespace}/{each['name']}"
        fix = "correct the test's objects"
        raise InfraError(
            f"cluster {self.cluster} has no kind {kind} of {version} in a namespace; {fix}", "config"
        )

    async def dry_run(self, body: Json) -> None:
        params = {"dryRun": "All", "fieldValidation": "Strict"}
        try:
            await self.call("POST", await self.collection(body), json=body, params=params)
        except KubeError as error:
            if error.status != 409 or error.retry:  # an earlier call has created it
                raise

    async def kueue_group(self) -> str:
        """Return the API group and version that this cluster's Kueue prefers. Our fields are in all."""
        self._kueue = self._kueue or (await self.call("GET", _KUEUE))["preferredVersion"]["version"]
        return f"{_KUEUE}/{self._kueue}"

    async def call(self, method: str, path: str, **request: Any) -> Json:
        """Send a request and return its JSON. Transient errors are retried, so it must be idempotent."""
        return dict((await self.request(method, path, **request)).json())

    async def request(self, method: str, path: str, **request: Any) -> httpx.Response:
        return await with_retries(lambda: self.send(method, path, **request), is_retryable, BACKOFF)

    async def patch(self, kind: str, name: str, patch: Json) -> Json:
        headers = {"Content-Type": "application/merge-patch+json"}
        return await self.call("PATCH", await self.path(kind, name), json=patch, headers=headers)

    async def list(self, kind: str, selector: str, **query: str) -> list[Json]:
        found = await self.call("GET", await self.path(kind), params={"labelSelector": selector, **query})
        return list(found["items"] or [])

    async def exec(self, pod: str, container: str, command: Sequence[str]) -> bytes:
        """Run a command in a container, and return its standard output."""
        from websockets import Subprotocol, connect

        access = await self._get_access()
        query = httpx.QueryParams({"container": container, "command": command, "stdout": "true"})
        url = f"{access.server.rstrip('/')}/{await self.path('Pod', pod, 'exec')}?{query}"
        tls: Json = {"ssl": access.tls} | ({"server_hostname": access.tls_name} if access.tls_name else {})
        authorization = await access.authorization(None)
        output = b""
        async with connect(
            url.replace("http", "ws", 1),
            subprotocols=[Subprotocol("v5.channel.k8s.io"), Subprotocol("v4.channel.k8s.io")],
            additional_headers={"Authorization": authorization} if authorization else {},
            proxy=access.proxy or True,
            close_timeout=1,
            **tls if url.startswith("https") else {},
        ) as socket:
            # A message starts with its channel: 1 is standard output, and 3 the status at the end.
            while (message := await socket.recv(decode=False))[:1] != b"\3" or len(message) == 1:
                output += message[1:] if message[:1] == b"\1" else b""
        return output

    async def send(self, method: str, path: str, **request: Any) -> httpx.Response:
        """Send a request once."""
        access = await self._get_access()
        client = self._client = self._client or _client(access, REQUEST_SECONDS)
        async with self._slots, self._exchange(client, method, path, request) as response:
            await response.aread()
            return response

    @asynccontextmanager
    async def stream(self, path: str, params: Json, silence: float | None) -> AsyncIterator[httpx.Response]:
        """Open a stream once, on a connection of its own so that streams never hold up requests."""
        _allow_many_files()
        async with (
            _client(await self._get_access(), silence) as client,
            self._exchange(client, "GET", path, {"params": params}) as response,
        ):
            yield response

    @asynccontextmanager
    async def _exchange(
        self, client: httpx.AsyncClient, method: str, path: str, request: Json
    ) -> AsyncIterator[httpx.Response]:
        """Send a request. A 401 is tried again with a new token, and a 403 once the server is ready."""
        access, refused, unconfirmed = await self._get_access(), None, {401, 403}
        common: Json = {"extensions": {"sni_hostname": access.tls_name} if access.tls_name else {}}
        try:
            while True:
                header = await access.authorization(refused)
                common["headers"] = request.get("headers", {}) | ({"Authorization": header} if header else {})
                async with client.stream(method, f"{access.server}/{path}", **request | common) as response:
                    if response.is_success:
                        yield response
                        return
                    await response.aread()
                if response.status_code not in unconfirmed:
                    raise KubeError(self.cluster, response)
                unconfirmed.remove(response.status_code)
                refused = header if response.status_code == 401 else None
                if response.status_code == 403:
                    await _until_ready(client, access.server, common)
        except (httpx.RequestError, ssl.SSLError) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                message = f"cluster {self.cluster} is not trusted: {error}; check its CA certificate"
                raise InfraError(message, "config") from error
            why = f"{type(error).__name__} {error}".strip()
            raise InfraError(f"cluster {self.cluster} did not answer: {why}", retry=True) from error

    async def _get_access(self) -> Access:
        async with self._connecting:
            try:
                self._access = self._access or await self._connect()
            except OSError as error:
                message = f"cannot load the cluster's certificates: {error}"
                raise InfraError(message, "config") from error
            self.cluster = self.cluster or httpx.URL(self._access.server).netloc.decode()
            return self._access

    async def close(self) -> None:
        client, self._client = self._client, None
        if client:
            await client.aclose()


async def _until_ready(client: httpx.AsyncClient, server: str, request: Json) -> None:
    """Wait for an API server that is starting. It forbids everything until it has read its roles."""

    async def is_ready() -> bool:
        response = await client.get(f"{server}/readyz", timeout=REQUEST_SECONDS, **request)
        return response.status_code not in (403, 500)

    await poll(is_ready, Backoff(first=0.5, factor=1, seconds=STARTING_SECONDS))


def time_of(response: httpx.Response) -> datetime:
    """Return the time of a response by the cluster's clock."""
    return parsedate_to_datetime(date) if (date := response.headers.get("Date")) else datetime.now(UTC)


def status_of(error: InfraError) -> int | None:
    return error.status if isinstance(error, KubeError) else None


def _allow_many_files() -> None:
    """Raise the soft limit on open files: 1,024 is too few for 300 tests with four logs each."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < (wanted := _MANY_FILES if hard < 0 else min(hard, _MANY_FILES)):
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _client(access: Access, silence: float | None) -> httpx.AsyncClient:
    timeout = httpx.Timeout(REQUEST_SECONDS, read=silence)
    headers = {} if access.keep_alive else {"Connection": "close"}
    return httpx.AsyncClient(verify=access.tls, proxy=access.proxy, timeout=timeout, headers=headers)
