"""The GKE backend. A workload is a JobSet or a Job, which owns its other objects."""

import asyncio
import base64
import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing, nullcontext, suppress
from datetime import datetime
from pathlib import Path

import httpx
from pydantic import ValidationError

from seatrial.backends.base import Finding, Request, Resource
from seatrial.backends.gke import api, checks, manifests
from seatrial.backends.gke.access import Access
from seatrial.backends.gke.api import Json, Kube, status_of
from seatrial.backends.gke.cache import ObjectCache, condition
from seatrial.backends.gke.interrupt import interrupt
from seatrial.backends.gke.keep import keep
from seatrial.backends.gke.manifests import labels, workdir
from seatrial.backends.gke.manifests.shape import Shape
from seatrial.backends.gke.monitor import Monitor
from seatrial.backends.gke.pool import Pool
from seatrial.backends.gke.target import GkeCluster
from seatrial.backends.gke.watch import Watch
from seatrial.backends.google import Google
from seatrial.retry import with_retries
from seatrial.spec.errors import InfraError, is_retryable
from seatrial.spec.events import Event, Output
from seatrial.spec.names import slug
from seatrial.spec.workload import Workload


class GkeBackend:
    def __init__(
        self, site: str, cluster: GkeCluster, connect: Callable[[], Awaitable[Access]], google: Google
    ) -> None:
        self._site, self._cluster, self._google = site, cluster, google
        self._kind = "JobSet" if cluster.jobset else "Job"
        self._kube = Kube(cluster.name, cluster.namespace, connect)
        self._watch = Watch(self._kube, site, self._kind, queued=bool(cluster.queue))
        self._pool = cluster.node_pool and Pool(cluster, cluster.node_pool, google, self._pool_is_needed)
        self._in_flight: dict[asyncio.Task[httpx.Response], str] = {}

    def render(self, workload: Workload) -> list[Request]:
        return manifests.render(workload)

    async def provision(self, workload: Workload, secrets: Mapping[str, str]) -> None:
        wanted, *parts = self.render(workload)
        await checks.dry_run_jobs(self._kube, wanted)
        for part in parts:
            if part["metadata"]["name"] != workload.name:  # so that a bad object takes no hardware
                await self._kube.dry_run(part)
        async with self._pool.scale_down_paused() if self._pool else nullcontext():
            owner = await self._create(wanted)
        owner = owner or await self._kube.call("GET", await self._kube.path(self._kind, workload.name))
        if "deletionTimestamp" in owner["metadata"]:
            raise InfraError(f"workload {workload.name} is being deleted", "preempted", retry=True)
        names = workdir.part_names(Shape.of(workload))
        archive = (
            await asyncio.to_thread(Path(workload.workdir.archive).read_bytes) if workload.workdir else b""
        )
        for part in parts:
            part = _owned_by(owner, part)
            if part["kind"] == "Secret":
                await self._create_secret(part, secrets)
            elif (name := part["metadata"]["name"]) in names:
                await self._create(part | {"binaryData": workdir.part_data(archive, names.index(name))})
            else:
                await self._create(part)
        if self._pool and _is_live(owner):
            await self._pool.grow()

    async def _create(self, body: Json) -> Json | None:
        """Create an object and return it, or None if it exists, as it does after a lost response."""
        path = await self._kube.collection(body)

        def attempt() -> Awaitable[httpx.Response]:
            # A request that was sent cannot be called back, so a delete must be able to wait for it.
            task = asyncio.create_task(
                self._kube.send("POST", path, json=body, params={"fieldValidation": "Strict"})
            )
            self._in_flight[task] = body["metadata"]["labels"][labels.WORKLOAD]
            task.add_done_callback(
                lambda _: (self._in_flight.pop(task), task.cancelled() or task.exception())
            )
            return asyncio.shield(task)

        try:
            return dict((await with_retries(attempt, is_retryable, api.BACKOFF)).json())
        except InfraError as error:
            if status_of(error) == 409 and not error.retry:
                return None
            if status_of(error) == 404 and body["kind"] == "JobSet":
                fix = "check the namespace, and install JobSet or give the target jobset=False"
                raise InfraError(f"{error}; {fix}", "config") from error
            raise

    async def _create_secret(self, blank: Json, secrets: Mapping[str, str]) -> None:
        values = {name: secrets[name] for name in blank.pop("stringData")}
        data = {name: base64.b64encode(value.encode()).decode() for name, value in values.items()}
        try:
            await self._create(blank | {"data": data})
        except InfraError as error:
            # A webhook may quote what it refuses.
            message, cause, retry = str(error), error.cause, error.retry
            quoted = [
                json.dumps(v, ensure_ascii=plain)[1:-1] for v in values.values() for plain in (True, False)
            ]
            for form in sorted({*values.values(), *data.values(), *quoted} - {""}, key=len, reverse=True):
                message = message.replace(form, "***")
        else:
            return
        raise InfraError(message, cause, retry)  # out here, it has no context that holds the request

    def follow(self, workload: Workload, cursors: Mapping[str, str]) -> AsyncGenerator[Event]:
        cache = ObjectCache(workload.name, self._kind, queued=bool(self._cluster.queue))
        want_nodes = self._pool.grow_again_if_due if self._pool else lambda: None
        return Monitor(self._kube, self._watch, cache, workload, cursors, want_nodes).events()

    async def interrupt(self, workload: Workload, host: int) -> bool:
        cache = ObjectCache(workload.name, self._kind, queued=False)
        return await interrupt(self._kube, cache, workload, host)

    async def keep(self, workload: Workload, until: datetime) -> list[str]:
        try:
            # First, so that no pod which starts from now on runs the scripts again.
            owner = await self._kube.patch(
                self._kind, workload.name, {"metadata": {"annotations": {labels.KEPT: "true"}}}
            )
        except InfraError as error:
            if status_of(error) == 404:
                return []
            raise
        await self._create(_owned_by(owner, manifests.kept_marker(workload)))
        return await keep(self._kube, ObjectCache(workload.name, self._kind, queued=False), workload, until)

    async def stop(self, workload: Workload, cursors: Mapping[str, str]) -> AsyncGenerator[Output]:
        cache = ObjectCache(workload.name, self._kind, queued=False)
        monitor = Monitor(self._kube, self._watch, cache, workload, cursors, lambda: None)
        async with aclosing(monitor.events(deleting=self._delete(workload.name))) as events:
            async for event in events:
                if isinstance(event, Output):
                    yield event

    async def delete(self, name: str) -> None:
        if slug(name, 63) != name:
            return  # no workload has such a name, and an empty one would mean all of them
        creating = [task for task, created in self._in_flight.items() if created == name]
        await self._delete(name)
        if creating:
            await asyncio.wait(creating)
            await self._delete(name)
        if self._pool:
            await self._pool.release()

    async def _delete(self, name: str) -> None:
        try:
            path = await self._kube.path(self._kind, name)
            await self._kube.call("DELETE", path, params={"propagationPolicy": "Background"})
        except InfraError as error:
            if status_of(error) != 404:
                raise

    async def owned(self) -> list[Resource]:
        resources = []
        for owner in await self._kube.list(self._kind, f"{labels.SITE}={self._site}"):
            metadata = owner["metadata"]
            with suppress(KeyError, ValidationError):  # one without our annotation is not ours
                resource = Resource.model_validate_json(metadata["annotations"][labels.RESOURCE])
                if "deletionTimestamp" not in metadata and resource.name == metadata["name"]:
                    resources.append(resource)
                evicted = labels.KEPT in metadata["annotations"] and owner["spec"].get("suspend")
                if resource.may_be_kept and (evicted or not _is_live(owner)):  # the cluster has ended it
                    resource.size = 0
        return resources

    async def check(self, workloads: Sequence[Workload]) -> list[Finding]:
        return await checks.check(self._kube, self._google, self._cluster, workloads)

    async def release_idle(self, dry_run: bool = False) -> list[str]:
        pool = self._cluster.node_pool
        if not (pool and self._pool) or await self._pool_is_needed():
            return []
        had_nodes = await self._has_nodes(pool.name)
        # Even with no node it may be waiting for some, so it is always set to zero.
        done = dry_run or await self._pool.shrink()
        return [f"the nodes of pool {pool.name}"] if done and had_nodes else []

    async def _has_nodes(self, pool: str) -> bool:
        params = {"labelSelector": f"cloud.google.com/gke-nodepool={pool}", "limit": 1}
        try:
            return bool((await self._kube.call("GET", "api/v1/nodes", params=params))["items"])
        except InfraError:
            return True  # the permission to list nodes is optional

    async def _pool_is_needed(self) -> bool:
        assert self._cluster.node_pool
        selector = f"{labels.NODE_POOL}={self._cluster.node_pool.name}"
        # Another target, or another site, may use the pool too.
        for kind in ("JobSet", "Job"):
            try:
                found = await self._kube.list(kind, selector)
            except InfraError as error:
                if kind == self._kind or status_of(error) not in (403, 404):
                    raise
            else:
                if any(_is_live(o) and not o["metadata"].get("ownerReferences") for o in found):
                    return True
        return False

    async def close(self) -> None:
        await self._watch.close()
        await asyncio.gather(*self._in_flight, return_exceptions=True)
        if self._pool:
            await self._pool.close()
        await self._kube.close()
        await self._google.close()


def _is_live(owner: Json) -> bool:
    return not (
        "deletionTimestamp" in owner["metadata"] or condition(owner, "Completed", "Complete", "Failed")
    )


def _owned_by(owner: Json, body: Json) -> Json:
    reference = {key: owner[key] for key in ("apiVersion", "kind")}
    reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
    return body | {"metadata": body["metadata"] | {"ownerReferences": [reference]}}
