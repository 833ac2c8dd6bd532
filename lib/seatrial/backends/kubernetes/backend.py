"""The Kubernetes backend and its checks for `doctor`. A workload is a JobSet or a Job, which owns its other objects."""

import asyncio
import base64
import math
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing
from datetime import datetime
from itertools import starmap
from pathlib import Path
from typing import TYPE_CHECKING

import httpx

from seatrial.backends.base import Backend, Finding, Request, Resource, check_host, finding_for, ignoring
from seatrial.backends.kubernetes import api, manifests
from seatrial.backends.kubernetes.access import Access, connect
from seatrial.backends.kubernetes.api import GRANT, GROUPS, Json, Kube, status_of, time_of
from seatrial.backends.kubernetes.completion import Kill
from seatrial.backends.kubernetes.hosts import Host, HostGroup, first_fault
from seatrial.backends.kubernetes.logs import EndReport
from seatrial.backends.kubernetes.manifests import container, labels
from seatrial.backends.kubernetes.manifests.container import Shape
from seatrial.backends.kubernetes.monitor import Monitor
from seatrial.backends.kubernetes.pending import PRIORITY_CLASSES, priority_classes
from seatrial.backends.kubernetes.target import Cluster
from seatrial.backends.kubernetes.watch import ObjectCache, Watch, condition, conditions, describe, parse_time
from seatrial.retry import with_retries
from seatrial.spec.errors import InfraError, is_retryable
from seatrial.spec.events import Event, Output
from seatrial.spec.masking import Masker
from seatrial.spec.names import slug
from seatrial.spec.workload import Workload

if TYPE_CHECKING:
    from seatrial.site.model import Site


class KubernetesBackend(Backend):
    def __init__(self, site: "Site", cluster: Cluster, name: str = "") -> None:
        self._site, self._cluster = site, cluster
        self._kind = "JobSet" if cluster.jobset else "Job"
        self._kube = Kube(name, cluster.namespace, self._connect)
        self._watch = Watch(self._kube, site.name, self._kind, queued=bool(cluster.queue))
        self._in_flight: dict[asyncio.Task[httpx.Response], str] = {}

    async def _connect(self) -> Access:
        return await connect(self._site, self._cluster)

    def render(self, workload: Workload) -> list[Request]:
        return manifests.render(workload)

    async def provision(self, workload: Workload, secrets: Mapping[str, str]) -> None:
        wanted, *parts = self.render(workload)
        await dry_run_jobs(self._kube, wanted)
        for part in parts:
            if part["metadata"]["name"] != workload.name:  # so that a bad object takes no hardware
                await self._kube.dry_run(part)
        shared = {name: await self._site.loaded_secret(name) for name in self._cluster.secrets}
        await self._create_parts(workload, await self._create_owner(wanted), parts, shared | dict(secrets))

    async def _create_owner(self, body: Json) -> Json:
        name = body["metadata"]["name"]
        owner = await self._create(body) or await self._kube.call(
            "GET", await self._kube.path(self._kind, name)
        )
        if "deletionTimestamp" in owner["metadata"]:
            raise InfraError(f"workload {name} is being deleted", "preempted", retry=True)
        return owner

    async def _create_parts(
        self, workload: Workload, owner: Json, parts: list[Json], secrets: Mapping[str, str]
    ) -> None:
        names = Shape.of(workload).parts
        archive = (
            await asyncio.to_thread(Path(workload.workdir.archive).read_bytes) if workload.workdir else b""
        )
        for part in parts:
            part = _owned_by(owner, part)
            if part["kind"] == "Secret":
                await self._create_secret(part, secrets)
            elif (name := part["metadata"]["name"]) in names:
                await self._create(part | {"binaryData": container.part_data(archive, names.index(name))})
            else:
                await self._create(part)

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
            message, cause, retry = Masker(values).text(str(error)), error.cause, error.retry
        else:
            return
        raise InfraError(message, cause, retry)  # out here, it has no context that holds the request

    def follow(self, workload: Workload, cursors: Mapping[str, str]) -> AsyncGenerator[Event]:
        cache = ObjectCache(workload.name, self._kind, queued=bool(self._cluster.queue))
        return Monitor(self._kube, self._watch, cache, workload, cursors, self._want_nodes).events()

    def _want_nodes(self) -> None:
        """Act on pods that find no node. That is left to the cluster's autoscaler."""

    async def _as_it_is(self, workload: Workload) -> tuple[ObjectCache, HostGroup, datetime]:
        group = HostGroup(workload, cache := ObjectCache(workload.name, self._kind, queued=False))
        await cache.refresh(self._kube)
        now, group.attempt = time_of(await self._kube.request("GET", "version")), group.latest_attempt
        group.update(False, now)
        return cache, group, now

    async def interrupt(self, workload: Workload, host: int) -> bool:
        cache, group, now = await self._as_it_is(workload)
        check_host(workload, host, group.size)
        if workload.keep:
            await asyncio.gather(*(self._find_script_end(cache, each, now) for each in group.running))
        found = group.hosts.get(host)
        if not (cache.owner and found and group.started_at()) or found.exit or not found.started_at:
            return False
        if first_fault(list(group.hosts.values()), group.helpers, group.jobs, now):
            return False  # it is ending for another reason, which the kill must not hide
        kill = Kill(host=host, pod=found.pod.uid, attempt=group.attempt, at=now)
        await self._annotate(workload, labels.KILL, kill.model_dump_json())
        with ignoring(404):  # as when the response to an earlier try was lost
            # With a grace period of 0, the pod would be forgotten while its processes still ran.
            path = await self._kube.path("Pod", found.pod.name)
            await self._kube.call("DELETE", path, params={"gracePeriodSeconds": 1})
        return True

    async def _find_script_end(self, cache: ObjectCache, host: Host, now: datetime) -> None:
        """Note in the cache if a host's container has outlived its script."""
        if host.pod.terminating:
            return
        path, end = await self._kube.path("Pod", host.pod.name, "log"), EndReport("")
        # What the script left in the background may print after the report.
        tail = await self._kube.request("GET", path, params={"container": host.container, "tailLines": 100})
        end.take(tail.content, "", now)
        if end.terminated:
            cache.end_script(host.pod, host.container, end.terminated)

    async def _annotate(self, workload: Workload, key: str, value: str) -> Json:
        return await self._kube.patch(self._kind, workload.name, {"metadata": {"annotations": {key: value}}})

    async def execute(self, workload: Workload, script: str, on_output: Callable[[bytes], object]) -> None:
        async def on_host(host: Host) -> None:
            command = ["bash", "-c", f"SEATRIAL_HOST_INDEX={host.index}; {script}"]
            on_output(await self._kube.exec(host.pod.name, host.container, command))

        _, group, _ = await self._as_it_is(workload)
        # If one host fails, the others may still answer.
        await asyncio.gather(*map(on_host, group.running), return_exceptions=True)

    async def keep(self, workload: Workload, until: datetime) -> list[str]:
        """Move the deadline of the workload's Jobs to `until`, and return a `kubectl exec` for each running host."""
        with ignoring(404):
            # First, so that no pod which starts from now on runs the scripts again.
            owner = await self._annotate(workload, labels.KEPT, "true")
            await self._create(_owned_by(owner, manifests.kept_marker(workload)))
            _, group, _ = await self._as_it_is(workload)
            # One container that has failed takes its Job, and so all the others, with it.
            if any(host.exit.get("exitCode") or host.pod.terminating for host in group.hosts.values()):
                return []
            for job in group.jobs:
                if condition(job.body, "FailureTarget", "Failed") or not job.status.get("startTime"):
                    return []
                seconds = max(1, math.ceil((until - parse_time(job.status["startTime"])).total_seconds()))
                await self._kube.patch("Job", job.name, {"spec": {"activeDeadlineSeconds": seconds}})
            return [
                self._cluster.kubectl("exec", "-it", host.pod.name, "-c", host.container, "--", "bash")
                for host in group.running
            ]
        return []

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

    async def _delete(self, name: str) -> None:
        with ignoring(404):
            path = await self._kube.path(self._kind, name)
            await self._kube.call("DELETE", path, params={"propagationPolicy": "Background"})

    async def owned(self) -> list[Resource]:
        resources = []
        for owner in await self._kube.list(self._kind, f"{labels.SITE}={self._site.name}"):
            metadata = owner["metadata"]
            annotations = metadata.get("annotations", {})
            resource = Resource.stored_in(annotations.get(labels.RESOURCE))  # one without it is not ours
            if resource and resource.name == metadata["name"] and "deletionTimestamp" not in metadata:
                evicted = labels.KEPT in annotations and owner["spec"].get("suspend")
                if resource.may_be_kept and (evicted or not is_live(owner)):  # the cluster has ended it
                    resource.size = 0
                resources.append(resource)
        return resources

    async def check(self, workloads: Sequence[Workload]) -> list[Finding]:
        kube = self._kube
        reached = await finding_for(
            "connection", kube.send("GET", "version"), "check how the target connects"
        )
        if reached.problem:
            return [reached]
        rendered = {workload.test.id: manifests.render(workload) for workload in workloads}
        findings = [reached, *await asyncio.gather(*self._checks([owner for owner, *_ in rendered.values()]))]
        if rendered and not any(finding.problem for finding in findings):
            findings.append(
                await finding_for("manifests", _dry_runs(kube, rendered), "correct the test or the target")
            )
        return findings

    def _checks(self, owners: list[Json]) -> Iterator[Awaitable[Finding]]:
        kube, cluster = self._kube, self._cluster
        yield _permissions(kube, cluster)
        if cluster.jobset:
            install = "install JobSet, or give the target jobset=False"
            yield finding_for("JobSet", kube.send("GET", GROUPS["JobSet"]), install)
        if cluster.queue:
            create = "create the LocalQueue and its ClusterQueue, or change the target's queue"
            yield finding_for(f"queue {cluster.queue}", _active_queue(kube, cluster.queue), create)
        for name in sorted({name for owner in owners for name in priority_classes(owner)}):
            get = kube.send("GET", f"{PRIORITY_CLASSES}/{name}")
            yield finding_for(f"priority class {name}", get, "create it, or choose another in the options")

    async def close(self) -> None:
        await self._watch.close()
        await asyncio.gather(*self._in_flight, return_exceptions=True)
        await self._kube.close()


def is_live(owner: Json) -> bool:
    return not (
        "deletionTimestamp" in owner["metadata"] or condition(owner, "Completed", "Complete", "Failed")
    )


def _owned_by(owner: Json, body: Json) -> Json:
    reference = {key: owner[key] for key in ("apiVersion", "kind")}
    reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
    return body | {"metadata": body["metadata"] | {"ownerReferences": [reference]}}


_OWNER_VERBS = ("create", "get", "list", "watch", "patch", "delete")


async def _permissions(kube: Kube, cluster: Cluster) -> Finding:
    needed = [
        ("batch", "jobs", verb) for verb in (("create", "list", "patch") if cluster.jobset else _OWNER_VERBS)
    ]
    needed += [("", "pods", "list"), ("", "pods", "watch"), ("", "pods/log", "get"), ("", "events", "list")]
    needed += [("", "secrets", "create"), ("", "configmaps", "create"), ("", "pods", "delete")]
    if cluster.jobset:
        needed += [("jobset.x-k8s.io", "jobsets", verb) for verb in _OWNER_VERBS]
    else:
        needed.append(("", "services", "create"))
    if cluster.queue:
        needed += [("kueue.x-k8s.io", "workloads", verb) for verb in ("list", "watch")]
        needed += [
            ("kueue.x-k8s.io", "clusterqueues", "get"),
            ("scheduling.k8s.io", "priorityclasses", "get"),
        ]

    async def denied(group: str, resource: str, verb: str) -> str:
        name, _, part = resource.partition("/")
        asked = {"group": group, "resource": name, "subresource": part, "verb": verb}
        spec = {"resourceAttributes": asked | {"namespace": cluster.namespace}}
        path = "apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        review = await kube.call("POST", path, json={"spec": spec})
        return "" if review["status"]["allowed"] else f"{verb} {resource}"

    async def all_granted() -> None:
        if missing := ", ".join(filter(None, await asyncio.gather(*starmap(denied, needed)))):
            raise InfraError(f"in namespace {cluster.namespace} it may not {missing}")

    return await finding_for("permissions", all_granted(), GRANT)


async def _active_queue(kube: Kube, name: str) -> None:
    queue = await kube.call("GET", await kube.path("LocalQueue", name))
    for each in conditions(queue):
        if each["type"] == "Active" and each["status"] != "True":
            raise InfraError(f"it is not active: {describe(each)}")


async def _dry_runs(kube: Kube, rendered: dict[str, list[Json]]) -> None:
    for id, objects in rendered.items():
        try:
            for body in objects:
                await kube.dry_run(body)
            await dry_run_jobs(kube, objects[0])
        except InfraError as error:
            raise InfraError(f"test {id!r}: {error}") from error


async def dry_run_jobs(kube: Kube, owner: Json) -> None:
    """Have the server validate a JobSet's Jobs. JobSet does not, and may be unable to say why it makes none."""
    for each in owner["spec"].get("replicatedJobs", ()):
        metadata = {"name": f"{owner['metadata']['name']}-{each['name']}-0"}
        job = {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": metadata,
            "spec": each["template"]["spec"],
        }
        with ignoring(403):  # a quota that is full for now, or a role that only creates JobSets
            await kube.dry_run(job)
