"""Error responses of a provider's REST API."""

from collections.abc import Iterator
from contextlib import contextmanager

from seatrial.spec.errors import InfraError


class HttpError(InfraError):
    """An error response. It is worth a retry if its status, or the caller, says that it is transient."""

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
