"""A lock between flow runs, made of a Prefect concurrency limit of one slot."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import httpx
from prefect import get_client
from prefect.client.schemas.actions import GlobalConcurrencyLimitUpdate

from seatrial import clock
from seatrial.retry import Backoff, poll

STUCK_SECONDS = 60


@asynccontextmanager
async def lock(name: str) -> AsyncIterator[None]:
    """Hold the limit of this name. Without Prefect, or without the limit, the body runs all the same.

    It takes no lease, since a server forgets leases when it restarts and leaves their slots taken.
    """
    async with get_client() as client:

        async def acquire() -> bool:
            try:
                await client.increment_concurrency_slots([name], 1, "concurrency")
            except httpx.HTTPStatusError as error:
                if error.response.status_code != httpx.codes.LOCKED:
                    raise
                return False
            return True

        held = False
        with suppress(httpx.HTTPError):
            while not (held := await poll(acquire, Backoff(longest=10, factor=1.5, seconds=STUCK_SECONDS))):
                reset = GlobalConcurrencyLimitUpdate(active_slots=0)  # its holder died
                await client.update_global_concurrency_limit(name, reset)
        began = clock.monotonic()
        try:
            yield
        finally:
            with suppress(httpx.HTTPError, TimeoutError):
                async with asyncio.timeout(10):
                    if held:
                        await client.release_concurrency_slots([name], 1, clock.monotonic() - began)
