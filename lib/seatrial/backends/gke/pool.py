"""Keep a node pool at its size while a workload needs it, and at zero otherwise.

No lock spans processes. A workload is created before its pool is scaled up, whoever scales down looks again
afterwards, and a workload whose pods find no node asks again.
"""

import asyncio
import logging
import math
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from seatrial.backends.gke.target import GkeCluster, NodePool
from seatrial.backends.google import Google, GoogleError
from seatrial.backends.kubernetes.api import Json
from seatrial.backends.kubernetes.watch import stop
from seatrial.retry import Backoff, Pauses, poll
from seatrial.spec.errors import InfraError

GKE_API = "container.googleapis.com"
BUSY, OPERATION = Backoff(first=5, factor=1), Backoff(first=0.1, longest=5, factor=1.25)
OPERATION_SECONDS = 30 * 60.0
# How long a delete waits for GKE to take its request, and how often a waiting workload repeats its own.
DELETE_SECONDS, AGAIN_SECONDS = 5.0, 60.0
_BUSY = re.compile(r"operation|being (created|updated)", re.IGNORECASE)


def cluster_path(cluster: GkeCluster) -> str:
    return f"v1/projects/{cluster.project}/locations/{cluster.location}/clusters/{cluster.name}"


class PoolScaler:
    def __init__(
        self, cluster: GkeCluster, pool: NodePool, google: Google, needed: Callable[[], Awaitable[bool]]
    ) -> None:
        self._cluster, self._pool, self._google, self._needed = cluster, pool, google, needed
        self._growing, self._deciding = asyncio.Lock(), asyncio.Lock()
        self._scale_down: Json | None = None
        self._asked_at = self._grown_from = -AGAIN_SECONDS
        self._regrowths: list[asyncio.Task[None]] = []
        self._shrinking: set[asyncio.Task[bool]] = set()

    @asynccontextmanager
    async def scale_down_paused(self) -> AsyncIterator[None]:
        """Finish and block this process's scale-downs, so that a workload can be created."""
        async with self._deciding:
            if self._scale_down:
                with suppress(InfraError):  # growing it again meets whatever went wrong
                    await self._finish(self._scale_down, time.monotonic())
                self._scale_down = None
            yield

    async def grow(self) -> None:
        wanted_at = time.monotonic()
        async with self._growing:
            if self._grown_from > wanted_at:
                return  # another workload's request came after ours existed
            self._asked_at = began = time.monotonic()
            operation = await poll(lambda: self._resize(self._pool.size, began), BUSY)
            assert operation
            await self._finish(operation, began)
            self._grown_from = began

    def grow_again_if_due(self) -> None:
        """Scale up again, in case another process scaled down as our workload was created."""
        self._regrowths = [task for task in self._regrowths if not task.done()]
        if not self._regrowths and time.monotonic() - self._asked_at > AGAIN_SECONDS:
            self._regrowths.append(asyncio.create_task(self._grow_again()))

    async def _grow_again(self) -> None:
        try:
            await self.grow()
        except InfraError as error:
            logging.getLogger("seatrial").warning("%s", error)

    async def release(self) -> None:
        """Scale down if no workload needs the pool. While GKE is busy, that goes on in the background."""
        task = asyncio.create_task(self.shrink())
        self._shrinking.add(task)
        await asyncio.wait([task], timeout=DELETE_SECONDS)
        if task.done():
            self._shrinking.discard(task)
            task.result()

    async def shrink(self) -> bool:
        began, pauses = time.monotonic(), Pauses(BUSY)
        while True:
            async with self._deciding:
                if await self._needed():
                    return False
                await stop(self._regrowths)
                if operation := await self._resize(0, began):
                    self._scale_down = operation
                    if not await self._needed():
                        return True
            if operation:  # another process created a workload meanwhile
                while await self._needed() and await self._resize(self._pool.size, began) is None:
                    await pauses.pause()
            else:
                await pauses.pause()

    async def _resize(self, size: int, began: float) -> Json | None:
        """Request a size and return the operation, or None if the cluster is busy with another."""
        path = f"{cluster_path(self._cluster)}/nodePools/{self._pool.name}"
        try:
            zones = (await self._google.call("GET", GKE_API, path)).get("locations") if size else None
            count = math.ceil(size / len(zones)) if zones else size  # GKE gives each zone this many
            return await self._google.call("POST", GKE_API, f"{path}:setSize", json={"nodeCount": count})
        except GoogleError as error:
            is_busy = error.status in (400, 409) and _BUSY.search(error.detail)
            if is_busy and time.monotonic() - began < OPERATION_SECONDS:
                return None
            message = f"cannot scale node pool {self._pool.name} to {size}: {error.detail}"
            raise InfraError(message, error.cause, error.retry) from error

    async def _finish(self, operation: Json, began: float) -> None:
        path = f"v1/projects/{self._cluster.project}/locations/{self._cluster.location}/operations"
        failed = f"node pool {self._pool.name} did not reach {self._pool.size} nodes"
        pauses = Pauses(OPERATION)
        while operation.get("status") != "DONE":
            if time.monotonic() - began > OPERATION_SECONDS:
                raise InfraError(f"{failed} in {OPERATION_SECONDS / 60:.2g} min", "capacity", retry=True)
            await pauses.pause()
            operation = await self._google.call("GET", GKE_API, f"{path}/{operation['name']}")
        if error := operation.get("error"):
            raise InfraError(f"{failed}: {error.get('message')}", "capacity", retry=True)

    async def close(self) -> None:
        await stop(self._regrowths)
        tasks, self._shrinking = self._shrinking, set()
        for result in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(result, Exception):
                logging.getLogger("seatrial").warning(
                    "node pool %s may still be up: %s", self._pool.name, result
                )
