"""Keep a failed workload's pods: detect a script's end in a container that outlives it, and move the deadline."""

import asyncio
import math
import shlex
from collections.abc import Iterable
from datetime import datetime

from seatrial.backends.gke.api import BACKOFF, Json, Kube
from seatrial.backends.gke.cache import ObjectCache, condition, parse_time
from seatrial.backends.gke.hosts import HostGroup
from seatrial.backends.gke.manifests import labels
from seatrial.backends.gke.root_cause import Host
from seatrial.backends.gke.target import GkeCluster
from seatrial.retry import with_retries
from seatrial.spec.errors import is_retryable
from seatrial.spec.workload import Workload

_MARK = labels.SCRIPT_ENDED.encode()


class ScriptEnd:
    """Finds the wrapper's report of its script's end in a log.

    A later reader must find the report too. So a cursor is a place in the log before the report, and the
    count of the bytes after that place that have been returned.
    """

    def __init__(self, cursor: str) -> None:
        self.place, _, returned = cursor.partition("+")
        self._returned = self._to_skip = int(returned or 0)
        self.terminated: Json | None = None  # as Kubernetes would report it
        self._held = b""

    @property
    def cursor(self) -> str:
        return f"{self.place}+{self._returned}" if self._returned else self.place

    def take(self, data: bytes, place: str, at: datetime) -> bytes:
        """Return the new output that comes before the report. `place` is the log's cursor after `data`."""
        output = self._before_report(data, at)
        new, self._to_skip = output[self._to_skip :], max(0, self._to_skip - len(output))
        if self._held or self.terminated:
            self._returned += len(new)
        elif output:
            self.place, self._returned = place, self._to_skip
        return new

    def _before_report(self, data: bytes, at: datetime) -> bytes:
        data, self._held = self._held + data, b""
        before, mark, report = data.partition(_MARK)
        if mark and b"\n" in report:
            code, _, message = report.partition(b"\n")[0].decode(errors="replace").partition(" ")
            ended = at.replace(microsecond=0).isoformat()
            self.terminated = {
                "exitCode": int(code),
                "finishedAt": ended,
                "message": message.replace("\t", "\n"),
            }
            return before
        start = len(before) if mark else data.rfind(_MARK[:1], -len(_MARK))
        if start >= 0 and _MARK.startswith(data[start : start + len(_MARK)]):
            data, self._held = data[:start], data[start:]
        return data


async def find_script_ends(kube: Kube, cache: ObjectCache, hosts: Iterable[Host], now: datetime) -> None:
    """Note in the cache which of these hosts' containers have outlived their scripts."""

    async def find(host: Host) -> None:
        path, end = await kube.path("Pod", host.pod.name, "log"), ScriptEnd("")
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


async def keep(kube: Kube, cache: ObjectCache, workload: Workload, until: datetime) -> list[str]:
    """Move the deadline of the workload's Jobs to `until`, and return a `kubectl exec` for each running host."""
    group, cluster = HostGroup(workload, cache), workload.target
    assert isinstance(cluster, GkeCluster)
    await cache.refresh(kube)
    group.attempt = group.latest_attempt
    group.update(False, await kube.time())
    hosts = [group.hosts[index] for index in sorted(group.hosts)]
    # One container that has failed takes its Job, and so all the others, with it.
    if any(host.exit.get("exitCode") or host.pod.terminating for host in hosts):
        return []
    for job in group.jobs:
        if condition(job.body, "FailureTarget", "Failed") or not job.status.get("startTime"):
            return []
        seconds = max(1, math.ceil((until - parse_time(job.status["startTime"])).total_seconds()))
        await kube.patch("Job", job.name, {"spec": {"activeDeadlineSeconds": seconds}})
    context = f"gke_{cluster.project}_{cluster.location}_{cluster.name}"  # as gcloud names it
    kubectl = ["kubectl", "exec", "--context", context, "-n", cluster.namespace, "-it"]
    return [
        shlex.join([*kubectl, host.pod.name, "-c", host.container, "--", "bash"])
        for host in hosts
        if host.pod.state(host.container, "running")
    ]
