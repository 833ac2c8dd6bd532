"""A cache of each workload's objects, deleted ones too, and the shared watches that keep it and the clock current."""

import asyncio
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from seatrial.backends.base import cancel_all, ignoring
from seatrial.backends.kubernetes.api import RECONNECT, Json, Kube, status_of, time_of
from seatrial.backends.kubernetes.manifests import labels
from seatrial.retry import Pauses
from seatrial.spec.errors import InfraError

KUEUE_OWNER = "kueue.x-k8s.io/job-uid"
parse_time = datetime.fromisoformat


def condition(body: Json, *types: str) -> Json:
    """Return the first of these conditions that is true of an object, or an empty dict."""
    holding = {c["type"]: c for c in conditions(body) if c["status"] == "True"}
    return next((holding[type] for type in types if type in holding), {})


def conditions(body: Json) -> list[Json]:
    return list(body.get("status", {}).get("conditions") or [])


def describe(status: Json) -> str:
    return ": ".join(filter(None, [status.get("reason"), status.get("message")]))


@dataclass
class CachedObject:
    """The last known state of a Kubernetes object."""

    body: Json
    gone: bool = False
    # Times are in whole seconds, so the order in which things were first seen settles a tie.
    first_seen: dict[str, int] = field(default_factory=dict)
    # The earliest seen: the server moves the stamp to the time of the kubelet's own, last delete.
    deleted_at: datetime | None = None
    # The terminated state of each container that has outlived its script, in order to be kept.
    script_ends: dict[str, Json] = field(default_factory=dict)

    @property
    def uid(self) -> str:
        return str(self.body["metadata"]["uid"])

    @property
    def name(self) -> str:
        return str(self.body["metadata"]["name"])

    @property
    def status(self) -> Json:
        return self.body.get("status") or {}

    @property
    def created_at(self) -> datetime:
        return parse_time(self.body["metadata"]["creationTimestamp"])

    @property
    def attempt(self) -> int:
        return int((self.body["metadata"].get("labels") or {}).get(labels.RESTART_ATTEMPT, 0))

    @property
    def terminating(self) -> bool:
        return self.gone or "deletionTimestamp" in self.body["metadata"]

    @property
    def containers(self) -> dict[str, Json]:
        lists = ("initContainerStatuses", "containerStatuses")
        return {status["name"]: status for key in lists for status in self.status.get(key) or []}

    def state(self, container: str, state: str) -> Json:
        if state == "terminated" and container in self.script_ends:
            return self.script_ends[container]
        return self.containers.get(container, {}).get("state", {}).get(state) or {}


class ObjectCache:
    def __init__(self, name: str, kind: str, queued: bool) -> None:
        self.name = name
        self.kind = kind
        self._queued = queued
        self._objects: dict[str, dict[str, CachedObject]] = {k: {} for k in (kind, "Job", "Pod", "Workload")}
        self._step = 0
        self.stale = True  # a change may have been missed
        self._catching_up = False
        self.changed = False
        self.woken = asyncio.Event()  # by a change, or by a heartbeat
        # These two are kept until the monitor has used them, since Kueue may admit again at once.
        self.suspended = False
        self.eviction: Json = {}

    @property
    def owner(self) -> CachedObject | None:
        return next(iter(self._objects[self.kind].values()), None)

    def all(self, kind: str) -> list[CachedObject]:
        return list(self._objects[kind].values())

    def touch(self) -> None:
        self.changed = True
        self.woken.set()

    def update(self, kind: str, body: Json, gone: bool = False) -> None:
        self._store(kind, body, gone)
        self._next_step()

    def end_script(self, pod: CachedObject, container: str, terminated: Json) -> None:
        """Take a container for terminated, since its script has ended."""
        running = pod.state(container, "running") or pod.state(container, "terminated")
        pod.script_ends[container] = terminated | {"startedAt": running.get("startedAt")}
        self._record_order(pod)
        self._next_step()
        self.touch()

    def _next_step(self) -> None:
        # A missed change is older than the watch's events since, so they share a step with the list that finds it.
        if not (self.stale or self._catching_up):
            self._step += 1

    def _store(self, kind: str, body: Json, gone: bool = False) -> None:
        body["metadata"].pop("managedFields", None)
        cached = self._objects[kind].setdefault(body["metadata"]["uid"], CachedObject(body))
        if int(body["metadata"]["resourceVersion"]) >= int(cached.body["metadata"]["resourceVersion"]):
            cached.body = body
            if kind == self.kind and body["spec"].get("suspend"):
                self.suspended = True
            elif kind == "Workload":
                self.eviction = condition(body, "Evicted") or self.eviction
        if stamp := body["metadata"].get("deletionTimestamp"):
            at = parse_time(stamp) - timedelta(seconds=body["metadata"].get("deletionGracePeriodSeconds", 0))
            cached.deleted_at = min(cached.deleted_at or at, at)
        cached.gone |= gone
        self._record_order(cached)
        self.touch()

    def _record_order(self, cached: CachedObject) -> None:
        facts = {f"exit {name}": cached.state(name, "terminated") for name in cached.containers}
        happened = facts | {
            "terminating": cached.terminating,
            "disrupted": condition(cached.body, "DisruptionTarget"),
        }
        for fact in filter(happened.get, happened):
            cached.first_seen.setdefault(fact, self._step)

    async def refresh(self, kube: Kube) -> None:
        """List the objects again. Pods come before their owners, so no effect is seen without its cause."""
        self._catching_up, self.stale = self.stale, False
        known = {kind: set(objects) for kind, objects in self._objects.items()}
        ours = f"{labels.WORKLOAD}={self.name}"
        try:
            found = {"Pod": await kube.list("Pod", ours)}
            if self.kind == "JobSet":
                found["Job"] = await kube.list("Job", f"jobset.sigs.k8s.io/jobset-name={self.name}")
            # Asked by label alone, a server may decode every object of the kind, for each of our workloads.
            owners = found[self.kind] = await kube.list(
                self.kind, ours, fieldSelector=f"metadata.name={self.name}"
            )
            if owners and self._queued:
                found["Workload"] = await _in_kueue(kube, owners[0], self.all("Workload"))
        except InfraError:
            self.stale = True
            raise
        for kind, bodies in found.items():
            for body in bodies:
                self._store(kind, body)
            for uid in known[kind] - {body["metadata"]["uid"] for body in bodies}:
                self._store(kind, self._objects[kind][uid].body, gone=True)
        self._catching_up = False
        self._next_step()


async def _in_kueue(kube: Kube, owner: Json, known: list[CachedObject]) -> list[Json]:
    # The first comes from the server's cache.
    query = {"fieldSelector": f"metadata.name={known[-1].name}"} if known else {"resourceVersion": "0"}
    with ignoring(403, 404):  # it only gives reasons
        return await kube.list("Workload", f"{KUEUE_OWNER}={owner['metadata']['uid']}", **query)
    return []


HEARTBEAT_SECONDS = 2.0
# The server ends each watch after this long, so one that outlasts it is dead.
WATCH_SECONDS = 30
UNREACHABLE_SECONDS = 15 * 60.0
_CLOCK = "clock"


class Watch:
    """Passes changes to each workload's cache, and marks the caches stale when one may have been missed."""

    def __init__(self, kube: Kube, site: str, kind: str, queued: bool) -> None:
        self._kube = kube
        self._selectors = dict.fromkeys([kind, "Pod"], f"{labels.SITE}={site}")
        if queued:
            self._selectors["Workload"] = KUEUE_OWNER
        self._caches: dict[str, list[ObjectCache]] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._down: dict[str, tuple[float, InfraError | None]] = {}
        self._refused: set[str] = set()
        self.now: datetime | None = None  # by the cluster's clock, at the last beat
        self.heartbeats = 0

    @contextmanager
    def subscribed(self, cache: ObjectCache) -> Iterator[None]:
        if not self._tasks:
            self._down = dict.fromkeys([*self._selectors, _CLOCK], (time.monotonic(), None))
            loops = [self._heartbeat(), *map(self._watch, self._selectors)]
            self._tasks = [asyncio.create_task(loop) for loop in loops]
        self._caches.setdefault(cache.name, []).append(cache)
        try:
            yield
        finally:
            self._caches[cache.name].remove(cache)
            if not self._caches[cache.name]:
                del self._caches[cache.name]

    @property
    def fresh(self) -> bool:
        return not self._down.keys() - {"Workload"}

    def check(self, following_since: float) -> None:
        """Raise if a watch was refused, or has been down for too long."""
        for task in self._tasks:
            if task.done():
                task.result()
        for what, (since, error) in self._down.items():
            if error and what in self._refused:
                raise error
            if what != "Workload":
                give_up_after(max(since, following_since), error)

    async def _heartbeat(self) -> None:
        while True:
            try:
                self.now = time_of(await self._kube.send("GET", "version"))
            except InfraError as error:
                self._mark_down(_CLOCK, error)
            else:
                self.heartbeats += 1
                self._down.pop(_CLOCK, None)
            for cache in self._all():
                cache.woken.set()
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _watch(self, kind: str) -> None:
        version, pauses, has_worked = None, Pauses(RECONNECT), False
        query: Json = {"labelSelector": self._selectors[kind]}
        watching = query | {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": WATCH_SECONDS}
        while True:
            began = time.monotonic()
            try:
                path = await self._kube.path(kind)
                if version is None:
                    listed = await self._kube.send("GET", path, params=query | {"limit": 1})
                    version = listed.json()["metadata"]["resourceVersion"]
                    for cache in self._all():
                        cache.stale = True
                        cache.touch()
                params = watching | {"resourceVersion": version}
                async with self._kube.stream(path, params, silence=WATCH_SECONDS * 1.2) as response:
                    has_worked = True
                    self._refused.discard(kind)
                    self._down.pop(kind, None)
                    rest = b""
                    async for chunk in response.aiter_bytes():
                        *lines, rest = (rest + chunk).split(b"\n")
                        for line in lines:
                            version = version and self._dispatch(kind, json.loads(line))
                        if version is None:
                            break
                self._mark_down(kind, None)
            except InfraError as error:
                self._mark_down(kind, error)
                if status_of(error) in (410, 504):
                    version = None
                elif not error.retry and not has_worked and kind != "Workload":
                    self._refused.add(kind)
            if time.monotonic() - began > 5:
                pauses.reset()
            await pauses.pause()

    def _dispatch(self, kind: str, event: Json) -> str | None:
        """Pass a watch event to its caches. Return the version to resume from, or None to list again."""
        if event["type"] == "ERROR":
            return None
        metadata = event["object"]["metadata"]
        if kind == "Workload":
            name = (metadata.get("ownerReferences") or [{}])[0].get("name")
        else:
            name = (metadata.get("labels") or {}).get(labels.WORKLOAD)
        for cache in self._caches.get(name or "", []):
            cache.update(kind, event["object"], gone=event["type"] == "DELETED")
        return str(metadata["resourceVersion"])

    def _mark_down(self, what: str, error: InfraError | None) -> None:
        self._down[what] = (self._down.get(what, (time.monotonic(),))[0], error)

    def _all(self) -> list[ObjectCache]:
        return [cache for caches in self._caches.values() for cache in caches]

    async def close(self) -> None:
        tasks, self._tasks = self._tasks, []
        await cancel_all(tasks)


def give_up_after(since: float, error: InfraError | None) -> None:
    """Raise if the cluster has been unreachable for too long."""
    if error and time.monotonic() - since > UNREACHABLE_SECONDS:
        # Not tried again: the workload may still be running, and a second would double the hardware.
        raise InfraError(f"gave up after {UNREACHABLE_SECONDS / 60:.2g} min out of reach: {error}")
