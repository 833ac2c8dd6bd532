"""Act on a running workload: run a script in its pods, keep them after a failure, or kill one host's pod on purpose."""

import asyncio
import math
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Self

from pydantic import BaseModel

from seatrial.backends.base import check_host
from seatrial.backends.http import ignoring
from seatrial.backends.kubernetes.api import BACKOFF, Kube
from seatrial.backends.kubernetes.hosts import Host, HostGroup, first_fault
from seatrial.backends.kubernetes.logs import EndReport
from seatrial.backends.kubernetes.manifests import labels
from seatrial.backends.kubernetes.target import Cluster
from seatrial.backends.kubernetes.watch import CachedObject, ObjectCache, condition, parse_time
from seatrial.retry import with_retries
from seatrial.spec.errors import is_retryable
from seatrial.spec.workload import Workload


async def find_script_ends(kube: Kube, cache: ObjectCache, hosts: Iterable[Host], now: datetime) -> None:
    """Note in the cache which of these hosts' containers have outlived their scripts."""

    async def find(host: Host) -> None:
        path, end = await kube.path("Pod", host.pod.name, "log"), EndReport("")
        # What the script left in the background may print after the report.
        query = {"container": host.container, "tailLines": 100}
        tail = await with_retries(lambda: kube.send("GET", path, params=query), is_retryable, BACKOFF)
        end.take(tail.content, "", now)
        if end.terminated:
            cache.end_script(host.pod, host.container, end.terminated)

    running = [
        host for host in hosts if host.pod.state(host.container, "running") and not host.pod.terminating
    ]
    await asyncio.gather(*map(find, running))


async def _as_it_is(kube: Kube, kind: str, workload: Workload) -> tuple[ObjectCache, HostGroup, datetime]:
    group = HostGroup(workload, cache := ObjectCache(workload.name, kind, queued=False))
    await cache.refresh(kube)
    now, group.attempt = await kube.time(), group.latest_attempt
    group.update(False, now)
    return cache, group, now


async def execute(
    kube: Kube, kind: str, workload: Workload, script: str, on_output: Callable[[bytes], object]
) -> None:
    async def on_host(host: Host) -> None:
        command = ["bash", "-c", f"SEATRIAL_HOST_INDEX={host.index}; {script}"]
        on_output(await kube.exec(host.pod.name, host.container, command))

    _, group, _ = await _as_it_is(kube, kind, workload)
    running = [host for host in group.hosts.values() if host.pod.state(host.container, "running")]
    await asyncio.gather(*map(on_host, running), return_exceptions=True)  # the others may still answer


async def keep(kube: Kube, kind: str, workload: Workload, until: datetime) -> list[str]:
    """Move the deadline of the workload's Jobs to `until`, and return a `kubectl exec` for each running host."""
    (_, group, _), cluster = await _as_it_is(kube, kind, workload), workload.target
    assert isinstance(cluster, Cluster)
    hosts = [group.hosts[index] for index in sorted(group.hosts)]
    # One container that has failed takes its Job, and so all the others, with it.
    if any(host.exit.get("exitCode") or host.pod.terminating for host in hosts):
        return []
    for job in group.jobs:
        if condition(job.body, "FailureTarget", "Failed") or not job.status.get("startTime"):
            return []
        seconds = max(1, math.ceil((until - parse_time(job.status["startTime"])).total_seconds()))
        await kube.patch("Job", job.name, {"spec": {"activeDeadlineSeconds": seconds}})
    return [
        cluster.kubectl("exec", "-it", host.pod.name, "-c", host.container, "--", "bash")
        for host in hosts
        if host.pod.state(host.container, "running")
    ]


class Kill(BaseModel):
    """The latest call of `interrupt`. It is kept in an annotation, since the pod itself is soon gone."""

    host: int
    pod: str  # its UID
    attempt: int  # JobSet's count of restarts
    at: datetime

    @classmethod
    def of(cls, owner: CachedObject) -> Self | None:
        text = owner.body["metadata"].get("annotations", {}).get(labels.KILL)
        return cls.model_validate_json(text) if text else None

    def has_happened(self, cache: ObjectCache, group: HostGroup, now: datetime) -> bool:
        """Return whether it ended the host. The caller may have died first, or the host have passed."""
        if (host := group.hosts.get(self.host)) and host.has_passed(now):
            return False
        return all(pod.terminating for pod in cache.all("Pod") if pod.uid == self.pod)


async def interrupt(kube: Kube, kind: str, workload: Workload, index: int) -> bool:
    cache, group, now = await _as_it_is(kube, kind, workload)
    check_host(workload, index, group.size)
    if workload.keep:
        await find_script_ends(kube, cache, group.hosts.values(), now)
    owner, host = cache.owner, group.hosts.get(index)
    if not (owner and host and group.started_at()) or host.exit or not host.started_at:
        return False
    if first_fault(list(group.hosts.values()), group.helpers, group.jobs, now):
        return False  # it is ending for another reason, which the kill must not hide
    kill = Kill(host=index, pod=host.pod.uid, attempt=group.attempt, at=now)
    patch = {"metadata": {"annotations": {labels.KILL: kill.model_dump_json()}}}
    await kube.patch(cache.kind, cache.name, patch)
    with ignoring(404):  # as when the response to an earlier try was lost
        # With a grace period of 0, the pod would be forgotten while its processes still ran.
        await kube.call("DELETE", await kube.path("Pod", host.pod.name), params={"gracePeriodSeconds": 1})
    return True
