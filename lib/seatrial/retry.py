"""Retries and polling, with one exponential back-off."""

import asyncio
import math
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, retry_if_result

from seatrial import clock

T = TypeVar("T")


@dataclass(frozen=True)
class Backoff:
    """The pauses between tries, in seconds, and when to give up."""

    first: float = 0.5
    longest: float = 30
    factor: float = 2
    seconds: float = math.inf
    tries: int | None = None
    jitter: bool = False


class Pauses:
    """The pauses of one back-off. A loop uses them itself if it yields events, or decides when to give up."""

    def __init__(self, backoff: Backoff) -> None:
        self._backoff = backoff
        self.reset()

    def reset(self) -> None:
        self._began, self._next = clock.monotonic(), self._backoff.first

    @property
    def waited(self) -> float:
        return clock.monotonic() - self._began

    def next(self) -> float:
        seconds = min(self._next, self._backoff.longest)
        self._next = seconds * self._backoff.factor
        return random.uniform(0, seconds) if self._backoff.jitter else seconds

    async def pause(self) -> None:
        await asyncio.sleep(self.next())


async def with_retries(
    call: Callable[[], Awaitable[T]], is_transient: Callable[[Exception], bool], backoff: Backoff
) -> T:
    """Call until there is no transient error. The last error is raised when the back-off gives up."""
    wanted = retry_if_exception(lambda error: isinstance(error, Exception) and is_transient(error))
    return await _retrying(backoff).copy(retry=wanted)(_awaited, call)


async def poll(call: Callable[[], Awaitable[T]], backoff: Backoff) -> T:
    """Call until the answer is true. The last answer is returned when the back-off gives up."""
    return await _retrying(backoff).copy(retry=retry_if_result(lambda answer: not answer))(_awaited, call)


def _retrying(backoff: Backoff) -> AsyncRetrying:
    pauses = Pauses(backoff)
    return AsyncRetrying(
        wait=lambda state: max(pauses.next(), _retry_after(state)),
        stop=lambda state: pauses.waited >= backoff.seconds or state.attempt_number == backoff.tries,
        retry_error_callback=lambda state: state.outcome and state.outcome.result(),
    )


async def _awaited(call: Callable[[], Awaitable[T]]) -> T:
    return await call()  # tenacity awaits only an `async def`, and not a lambda that returns a coroutine


def _retry_after(state: RetryCallState) -> float:
    """Return the pause that a server asked for, which an error may carry as `retry_after`."""
    return getattr(state.outcome and state.outcome.exception(), "retry_after", 0)
