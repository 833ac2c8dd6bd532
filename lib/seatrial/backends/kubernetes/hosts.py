"""A workload's hosts: their pods, their logs' names, and their first fault, of which later ones are consequences."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from math import inf
from typing import Literal

from seatrial.backends.kubernetes.api import Json
from seatrial.backends.kubernetes.manifests.container import Shape
from seatrial.backends.kubernetes.manifests.labels import NO_WORKDIR
from seatrial.backends.kubernetes.watch import (
    CachedObject,
    ObjectCache,
    condition,
    conditions,
    describe,
    parse_time,
)
from seatrial.spec.errors import Cause
from seatrial.spec.workload import Workload

_LOST_NODE = ("DeletionByPodGC", "DeletionByTaintManager", "DeletionByGCPControllerManager")
_PREEMPTED = ("Evicted", "Terminated", "NodeShutdown", "Preempting")
# With no memory limit, a test that takes too much is evicted by its kubelet before the kernel would kill it.
_MEMORY_EVICTION = re.compile(
    r'low on resource: memory.*Container \S+ was using|EmptyDir volume "dshm" exceeds'
)
_DISK_EVICTION = re.compile(
    r"low on resource: (ephemeral-storage|inodes)|DiskPressure|local (ephemeral )?storage"
)
# A kubelet says that it ended a pod only when the pod has ended, which may take this long.
_KUBELET_LAG = timedelta(seconds=60)
# A test that goes on for longer than this after losing a Pathways worker has got over it.
_RECOVERY_TIME = timedelta(minutes=15)


@dataclass(frozen=True)
class Host:
    index: int
    pod: CachedObject
    container: str

    @property
    def exit(self) -> Json:
        return self.pod.state(self.container, "terminated")

    @property
    def started_at(self) -> datetime | None:
        stamp = (self.pod.state(self.container, "running") or self.exit).get("startedAt")
        return parse_time(stamp) if stamp and not stamp.startswith("1970") else None

    @property
    def ended_at(self) -> datetime | None:
        """The time at which its script ended. The container may have waited for more output after that."""
        if not (stamp := self.exit.get("finishedAt")) or self.exit.get("reason") == "ContainerStatusUnknown":
            return None
        drained = re.search(r"^drained (\d{1,7})$", self.message, re.MULTILINE)
        at = parse_time(stamp) - timedelta(seconds=int(drained[1]) if drained else 0)
        return max(at, self.started_at or at)

    @property
    def message(self) -> str:
        """The termination message, which the container's wrapper script writes."""
        return str(self.exit.get("message", ""))

    @property
    def killed(self) -> tuple[str, ...]:
        return tuple(re.findall(r"^killed (.+)", self.message, re.MULTILINE))

    @property
    def order(self) -> tuple[datetime, float]:
        assert self.ended_at
        return self.ended_at, self.pod.first_seen[f"exit {self.container}"]

    def ended_by_itself(self, now: datetime) -> bool:
        """Return whether the container exited before its pod was disrupted, whatever its code."""
        return bool(self.ended_at) and all(self.order < (t.at, t.step) for t in _pod_faults(self.pod, now))

    @property
    def evicted_for_memory(self) -> bool:
        return bool(_MEMORY_EVICTION.search(describe(self.pod.status)))

    def has_passed(self, now: datetime) -> bool:
        return self.ended_by_itself(now) and not self.exit["exitCode"]


@dataclass(frozen=True)
class Fault:
    at: datetime
    step: float
    # "removed": a pod was deleted, and its owner may say why. "suspect": it counts only if a real fault follows.
    kind: Literal["suspect", "disrupted", "failed", "removed"]
    cause: Cause
    message: str
    host: Host | None = None

    @property
    def is_signal(self) -> bool:
        return bool(self.host and self.cause == "code" and self.host.exit["exitCode"] in (137, 143))

    @property
    def order(self) -> tuple[datetime, float, int, bool]:
        rank = ("suspect", "disrupted", "failed", "removed").index(self.kind)
        return self.at, self.step, rank, self.is_signal


def first_fault(
    hosts: list[Host], helpers: list[CachedObject], jobs: list[CachedObject], now: datetime
) -> Fault | None:
    """Return the earliest fault, or None if there is none. `helpers` are pods with no host in them."""
    faults = [fault for host in hosts for fault in _host_faults(host, now)]
    for job in jobs:
        if failed := condition(job.body, "FailureTarget", "Failed"):
            message = f"Job {job.name} failed, and the pod that failed first is gone: {describe(failed)}"
            faults.append(
                Fault(parse_time(failed["lastTransitionTime"]), inf, "removed", "node_lost", message)
            )
    if all(fault.kind == "suspect" for fault in faults):
        return None
    recent = min(fault.at for fault in faults) - _RECOVERY_TIME
    for pod in helpers:
        faults += [
            replace(t, kind="suspect") for t in _pod_faults(pod, now) if t.kind != "removed" and t.at > recent
        ]
    return min(faults, key=lambda fault: fault.order)


def _host_faults(host: Host, now: datetime) -> Iterator[Fault]:
    if not host.ended_by_itself(now):
        faults = list(_pod_faults(host.pod, now))
        for fault in faults:
            is_own = fault.cause == "preempted" and host.evicted_for_memory
            yield replace(fault, kind="failed", cause="out_of_memory", host=host) if is_own else fault
        # `now` is the last heartbeat, so this would come before a disruption that explains the failure.
        is_explained = any(fault.kind == "disrupted" for fault in faults)
        if host.pod.status.get("phase") == "Failed" and not (host.ended_at or is_explained):
            yield _never_ran(host, now)
    elif host.exit.get("reason") in ("StartError", "ContainerCannotRun"):
        yield Fault(*host.order, "disrupted", "config", f"the container cannot start: {describe(host.exit)}")
    elif host.message.startswith(NO_WORKDIR):
        fix = "the image needs tar and gzip"
        yield Fault(*host.order, "disrupted", "config", f"{' '.join(host.message.split())[:300]}; {fix}")
    elif host.exit["exitCode"]:
        cause: Cause = "out_of_memory" if host.exit.get("reason") == "OOMKilled" else "code"
        yield Fault(*host.order, "failed", cause, "", host)


def _never_ran(host: Host, now: datetime) -> Fault:
    for name in host.pod.containers:
        if name != host.container and (ended := host.pod.state(name, "terminated")).get("exitCode"):
            message = f"container {name} of pod {host.pod.name} exited {ended['exitCode']}: {describe(ended)}"
            return Fault(now, inf, "disrupted", "node_lost", message)
    return Fault(now, inf, "disrupted", "node_lost", f"pod {host.pod.name} failed: {describe(host.exit)}")


def _pod_faults(pod: CachedObject, now: datetime) -> Iterator[Fault]:
    has_failed = pod.status.get("phase") == "Failed"
    where = f"pod {pod.name} on {pod.body['spec'].get('nodeName', 'no node')}"
    if _DISK_EVICTION.search(describe(pod.status)):
        where = f"the disk is full for {where}"
    exits = [pod.state(name, "terminated") for name in pod.containers]
    ends = [parse_time(ended["finishedAt"]) for ended in exits if ended.get("finishedAt")]

    def by_kubelet(at: datetime) -> tuple[datetime, float]:
        return min([at, *(end for end in ends if at - end < _KUBELET_LAG)]), -1

    if target := condition(pod.body, "DisruptionTarget"):
        at, step = parse_time(target["lastTransitionTime"]), float(pod.first_seen["disrupted"])
        if target.get("reason") == "TerminationByKubelet":
            at, step = by_kubelet(at)
        cause: Cause = "node_lost" if target.get("reason") in _LOST_NODE else "preempted"
        is_real = pod.terminating or has_failed or bool(ends)  # the mark alone may be taken off again
        yield Fault(at, step, "disrupted" if is_real else "suspect", cause, f"{where}: {describe(target)}")
    elif has_failed and pod.status.get("reason"):
        cause = "preempted" if pod.status["reason"] in _PREEMPTED else "node_lost"
        yield Fault(
            *by_kubelet(max(ends, default=now)), "disrupted", cause, f"{where}: {describe(pod.status)}"
        )
    if pod.terminating:
        at = pod.deleted_at or max([now, *ends])
        yield Fault(at, pod.first_seen["terminating"], "removed", "node_lost", f"{where} was removed")
    if lost := node_lost_at(pod):
        yield Fault(lost, -1, "suspect", "node_lost", f"{where}: the node is lost")


def node_lost_at(pod: CachedObject) -> datetime | None:
    """Return when the pod's node was lost: the pod is then not ready, though its containers are."""
    ready = next((c for c in conditions(pod.body) if c["type"] == "Ready"), {})
    all_ready = pod.containers and all(status.get("ready") for status in pod.containers.values())
    if ready.get("status") == "False" and all_ready and ready.get("reason") != "ReadinessGatesNotReady":
        return parse_time(ready["lastTransitionTime"])
    return None


class HostGroup:
    def __init__(self, workload: Workload, cache: ObjectCache) -> None:
        self._shape = Shape.of(workload)
        self._cache = cache
        self._dismissed: set[str] = set()
        self.size = self._shape.hosts
        self.attempt = 0  # JobSet's count of restarts
        self.hosts: dict[int, Host] = {}
        self.helpers: list[CachedObject] = []  # pods with no host in them: Pathways workers

    def update(self, started: bool, now: datetime) -> None:
        """Assign each host its newest live pod. Once the workload has started, hosts keep their pods."""
        pods = [pod for pod in self._cache.all("Pod") if pod.attempt == self.attempt]
        pods = [pod for pod in pods if pod.uid not in self._dismissed]
        pods.sort(key=lambda p: (p.created_at, not p.terminating and p.status.get("phase") != "Failed"))
        indexes = {pod.uid: self._shape.hosts_in(pod.body) for pod in pods}
        self.helpers = [pod for pod in pods if not indexes[pod.uid]]
        found = [Host(index, pod, name) for pod in pods for name, index in indexes[pod.uid].items()]
        newest = {host.index: host for host in found}
        if started:
            self.hosts = newest | self.hosts
        else:
            self.hosts = {
                i: h for i, h in newest.items() if not _is_withdrawn(h.pod) or h.ended_by_itself(now)
            }

    def dismiss_withdrawn(self) -> None:
        """Ignore the pods that were deleted before the start, as when Kueue evicts them."""
        kept = {host.pod.uid for host in self.hosts.values()}
        self._dismissed |= {pod.uid for pod in self._cache.all("Pod") if _is_withdrawn(pod)} - kept

    @property
    def latest_attempt(self) -> int:
        owner = self._cache.owner
        restarts = owner.status.get("restarts", 0) if owner else 0
        return int(max([restarts, *(pod.attempt for pod in self._cache.all("Pod"))]))

    @property
    def running(self) -> list[Host]:
        return [host for _, host in sorted(self.hosts.items()) if host.pod.state(host.container, "running")]

    @property
    def jobs(self) -> list[CachedObject]:
        return [job for job in self._cache.all("Job") if job.attempt == self.attempt]

    @property
    def pods(self) -> list[CachedObject]:
        own = {host.pod.uid: host.pod for host in self.hosts.values()}
        return [*own.values(), *(pod for pod in self.helpers if not pod.terminating)]

    @property
    def expected_pods(self) -> int:
        assert self._cache.owner
        spec = self._cache.owner.body["spec"]
        jobs = spec.get("replicatedJobs") or [{"replicas": 1, "template": {"spec": spec}}]
        return sum(job["replicas"] * job["template"]["spec"]["parallelism"] for job in jobs)

    def started_at(self) -> datetime | None:
        """Return when all containers were running or a host had ended, or None before that."""
        starts = [host.started_at for host in self.hosts.values()]
        for pod in self.helpers:
            if not pod.terminating:
                starts += [Host(-1, pod, name).started_at for name in pod.containers] or [None]
        known = [start for start in starts if start]
        ends = [host.ended_at for host in self.hosts.values() if host.started_at and host.ended_at]
        if ends:
            return min(max(known), *ends)
        return max(known) if all(starts) and len(self.pods) >= self.expected_pods else None

    def log_name(self, pod: CachedObject, container: str) -> str:
        """Return the name of a container's log. Hosts' logs sort first, by their index and then by restart."""
        index = self._shape.hosts_in(pod.body).get(container)
        if index is not None:
            restart = f"-restart{pod.attempt:03}" if pod.attempt else ""
            return f"{self.host_name(index)}{restart}-{pod.uid[:8]}"
        restarts = pod.containers[container].get("restartCount", 0)
        place = pod.name.removeprefix(f"{self._cache.name}-").rpartition("-")[0]
        return f"side-{container}-{place}-{pod.uid[:8]}{f'-{restarts}' if restarts else ''}"

    def host_name(self, index: int) -> str:
        return f"host-{index:0{len(str(self.size - 1))}}"


def _is_withdrawn(pod: CachedObject) -> bool:
    return pod.terminating and not condition(pod.body, "DisruptionTarget")
