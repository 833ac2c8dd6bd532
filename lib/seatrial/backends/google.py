"""A client for Google's REST APIs, which refreshes its token and retries transient errors."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from shlex import quote
from typing import TYPE_CHECKING, Any

import httpx

from seatrial.backends.base import HttpError
from seatrial.retry import Backoff, with_retries
from seatrial.spec.errors import InfraError, is_retryable

if TYPE_CHECKING:
    from google.auth.credentials import Credentials

# Without the second, GKE knows a service account by its number, and no RBAC binding by e-mail matches.
SCOPES = ["https://www.googleapis.com/auth/cloud-platform", "https://www.googleapis.com/auth/userinfo.email"]
BACKOFF = Backoff(first=0.5, tries=6)
MEMBER = '--member "serviceAccount:$ACCOUNT"'


class GoogleError(HttpError):
    """An error response from a Google API."""

    def __init__(self, response: httpx.Response) -> None:
        try:
            self.detail = str(response.json()["error"]["message"])
        except (ValueError, KeyError, TypeError):
            self.detail = response.text[:500]
        status, asked = response.status_code, f"{response.request.method} {response.url.path}"
        super().__init__(status, f"{asked} gave {status}: {self.detail}")


def on_project(project: str, role: str, member: str = MEMBER) -> str:
    """Return the command that grants a role in a project."""
    return f"gcloud projects add-iam-policy-binding {quote(project)} {member} --role {role} --condition None"


def refresh(credentials: "Credentials") -> None:
    from google.auth.transport.requests import Request

    with as_infra_errors():
        credentials.refresh(Request())  # type: ignore[no-untyped-call]


@contextmanager
def as_infra_errors() -> Iterator[None]:
    """Turn google-auth's exceptions into InfraError."""
    from google.auth.exceptions import GoogleAuthError, TransportError

    try:
        yield
    except GoogleAuthError as error:
        if isinstance(error, TransportError) or error.retryable:
            raise InfraError(f"cannot get a Google token: {error}", retry=True) from error
        fix = "run `gcloud auth application-default login`, or name a block in the site's gcp_credentials"
        raise InfraError(f"no usable Google credentials; {fix} ({error.args[0]})", "config") from error


class Google:
    """A REST client that loads its credentials on first use."""

    def __init__(
        self, credentials: Callable[[], Awaitable["Credentials"]], endpoints: Mapping[str, str]
    ) -> None:
        self._load = credentials
        self._endpoints = endpoints
        self._credentials: Credentials | None = None
        self._refreshing = asyncio.Lock()
        self._client: httpx.AsyncClient | None = None

    def url(self, host: str, path: str) -> str:
        return f"{self._endpoints.get(host, f'https://{host}').rstrip('/')}/{path}"

    async def token(self, refused: str | None = None) -> str:
        """Return a valid access token, other than the one that a server has just `refused`."""
        async with self._refreshing:
            credentials = self._credentials = self._credentials or await self._load()
            if not credentials.valid or credentials.token == refused:
                await asyncio.to_thread(refresh, credentials)
            return str(credentials.token)

    async def call(self, method: str, host: str, path: str, **request: Any) -> dict[str, Any]:
        """Send a request and return its JSON. Transient errors are retried, so it must be idempotent."""
        client = self._client = self._client or httpx.AsyncClient(timeout=30)
        refused = None

        async def attempt() -> dict[str, Any]:
            nonlocal refused
            token = await self.token(refused)
            headers = {"Authorization": f"Bearer {token}"}
            try:
                response = await client.request(method, self.url(host, path), headers=headers, **request)
            except httpx.TransportError as error:
                raise InfraError(f"{host} did not answer: {error!r}", retry=True) from error
            if response.is_success:
                return dict(response.json()) if response.content else {}
            failure = GoogleError(response)
            if response.status_code == 401 and not refused:
                refused, failure.retry = token, True  # once more, with a new token
            raise failure

        return await with_retries(attempt, is_retryable, BACKOFF)

    async def close(self) -> None:
        client, self._client = self._client, None
        if client:
            await client.aclose()
