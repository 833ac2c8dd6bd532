"""The GKE backend that keeps a node pool at its size while a workload needs it, and at zero otherwise.

No lock spans processes. A workload is created before its pool is scaled up, whoever scales down looks again
afterwards, and a workload whose pods find no node asks again.
"""

import asyncio
import logging
import math
import re
import time
from collections.abc import Awaitable, Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from seatrial.backends.base import Finding, cancel_all, finding_for, ignoring
from seatrial.backends.gke.backend import GKE_API, GkeBackend
from seatrial.backends.gke.target import GkeCluster, NodePool
from seatrial.backends.google import GoogleError
from seatrial.backends.kubernetes.api import Json
from seatrial.backends.kubernetes.backend import is_live
from seatrial.backends.kubernetes.manifests import labels
from seatrial.retry import Backoff, Pauses, poll
from seatrial.spec.errors import InfraError
from seatrial.spec.workload import Workload

if TYPE_CHECKING:
    from seatrial.site.model import Site

BUSY, OPERATION = Backoff(first=5, factor=1), Backoff(first=0.1, longest=5, factor=1.25)
OPERATION_SECONDS = 30 * 60.0
# How long a delete waits for GKE to take its request, and how often a waiting workload repeats its own.
DELETE_SECONDS, AGAIN_SECONDS = 5.0, 60.0
_logger = logging.getLogger("seatrial")
_BUSY = re.compile(r"operation|being (created|updated)", re.IGNORECASE)


class PoolBackend(GkeBackend):
    def __init__(self, site: "Site", cluster: GkeCluster, pool: NodePool) -> None:
        super().__init__(site, cluster)
        self._pool, self._path = pool, f"{self._location}/clusters/{cluster.name}/nodePools/{pool.name}"
        self._growing, self._deciding = asyncio.Lock(), asyncio.Lock()
        self._scale_down: Json | None = None
        self._asked_at = self._grown_from = -AGAIN_SECONDS
        self._regrowths: list[asyncio.Task[None]] = []
        self._shrinking: set[asyncio.Task[bool]] = set()

    async def _create_owner(self, body: Json) -> Json:
        """Create a workload, with this process's scale-downs finished and blocked."""
        async with self._deciding:
            if self._scale_down:
                with suppress(InfraError):  # growing it again meets whatever went wrong
                    await self._finish(self._scale_down, time.monotonic())
                self._scale_down = None
            return await super()._create_owner(body)

    async def _create_parts(
        self, workload: Workload, owner: Json, parts: list[Json], secrets: Mapping[str, str]
    ) -> None:
        await super()._create_parts(workload, owner, parts, secrets)
        if is_live(owner):
            await self._grow()

    async def _grow(self) -> None:
        wanted_at = time.monotonic()
        async with self._growing:
            if self._grown_from > wanted_at:
                return  # another workload's request came after ours existed
            self._asked_at = began = time.monotonic()
            operation = await poll(lambda: self._resize(self._pool.size, began), BUSY)
            assert operation
            await self._finish(operation, began)
            self._grown_from = began

    def _want_nodes(self) -> None:
        """Scale up again, in case another process scaled down as our workload was created."""
        self._regrowths = [task for task in self._regrowths if not task.done()]
        if not self._regrowths and time.monotonic() - self._asked_at > AGAIN_SECONDS:
            self._regrowths.append(asyncio.create_task(self._grow_again()))

    async def _grow_again(self) -> None:
        try:
            await self._grow()
        except InfraError as error:
            _logger.warning("%s", error)

    async def delete(self, name: str) -> None:
        """Delete a workload, and scale down if no other needs the pool. If GKE is busy, that goes on later."""
        await super().delete(name)
        task = asyncio.create_task(self._shrink())
        self._shrinking.add(task)
        await asyncio.wait([task], timeout=DELETE_SECONDS)
        if task.done():
            self._shrinking.discard(task)
            task.result()

    async def release_idle(self, dry_run: bool = False) -> list[str]:
        if await self._needed():
            return []
        had_nodes = await self._has_nodes()
        # Even with no node it may be waiting for some, so it is always set to zero.
        done = dry_run or await self._shrink()
        return [f"the nodes of pool {self._pool.name}"] if done and had_nodes else []

    async def _has_nodes(self) -> bool:
        params = {"labelSelector": f"cloud.google.com/gke-nodepool={self._pool.name}", "limit": 1}
        try:
            return bool((await self._kube.call("GET", "api/v1/nodes", params=params))["items"])
        except InfraError:
            return True  # the permission to list nodes is optional

    async def _needed(self) -> bool:
        selector = f"{labels.NODE_POOL}={self._pool.name}"
        # Another target, or another site, may use the pool too.
        for kind in ("JobSet", "Job"):
            with ignoring(*(() if kind == self._kind else (403, 404))):
                found = await self._kube.list(kind, selector)
                if any(is_live(o) and not o["metadata"].get("ownerReferences") for o in found):
                    return True
        return False

    async def _shrink(self) -> bool:
        began, pauses = time.monotonic(), Pauses(BUSY)
        while True:
            async with self._deciding:
                if await self._needed():
                    return False
                await cancel_all(self._regrowths)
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
        try:
            zones = (await self._google.call("GET", GKE_API, self._path)).get("locations") if size else None
            count = math.ceil(size / len(zones)) if zones else size  # GKE gives each zone this many
            return await self._google.call(
                "POST", GKE_API, f"{self._path}:setSize", json={"nodeCount": count}
            )
        except GoogleError as error:
            is_busy = error.status in (400, 409) and _BUSY.search(error.detail)
            if is_busy and time.monotonic() - began < OPERATION_SECONDS:
                return None
            message = f"cannot scale node pool {self._pool.name} to {size}: {error.detail}"
            raise InfraError(message, error.cause, error.retry) from error

    async def _finish(self, operation: Json, began: float) -> None:
        path = f"{self._location}/operations"
        failed = f"node pool {self._pool.name} did not reach {self._pool.size} nodes"
        pauses = Pauses(OPERATION)
        while operation.get("status") != "DONE":
            if time.monotonic() - began > OPERATION_SECONDS:
                raise InfraError(f"{failed} in {OPERATION_SECONDS / 60:.2g} min", "capacity", retry=True)
            await pauses.pause()
            operation = await self._google.call("GET", GKE_API, f"{path}/{operation['name']}")
        if error := operation.get("error"):
            raise InfraError(f"{failed}: {error.get('message')}", "capacity", retry=True)

    def _checks(self, owners: list[Json]) -> Iterator[Awaitable[Finding]]:
        yield from super()._checks(owners)
        read = self._google.call("GET", GKE_API, self._path)
        yield finding_for(
            f"node pool {self._pool.name}", read, "create it, or correct the target's node_pool"
        )

    async def close(self) -> None:
        await cancel_all(self._regrowths)
        tasks, self._shrinking = self._shrinking, set()
        for result in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(result, Exception):
                _logger.warning("node pool %s may still be up: %s", self._pool.name, result)
        await super().close()
