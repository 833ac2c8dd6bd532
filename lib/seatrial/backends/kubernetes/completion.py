"""Decide from a workload's objects whether it has ended, and how."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Self

from pydantic import BaseModel

from seatrial.backends.kubernetes.hosts import Fault, Host, HostGroup, first_fault
from seatrial.backends.kubernetes.manifests.labels import KILL, SETUP_FAILED
from seatrial.backends.kubernetes.pending import unscheduled_at
from seatrial.backends.kubernetes.watch import CachedObject, ObjectCache, condition, describe, parse_time
from seatrial.spec.errors import Cause
from seatrial.spec.events import HostExit, Interrupted, Started
from seatrial.spec.options import RESTART_CODES
from seatrial.spec.workload import Workload

# Controllers and kubelets act first, and say why a moment later.
SETTLE_SECONDS = 3.0
RESTART_SECONDS = 90.0
# JAX gives up on its peers after 5 minutes, and PyTorch no sooner. A container's times are in whole seconds.
PEER_WAIT = timedelta(minutes=5, seconds=-2)


@dataclass(frozen=True)
class Completion:
    interrupted: Interrupted | None = None
    failed_host: Host | None = None
    killed: HostExit | None = None  # of a host that `interrupt` killed
    rest: HostExit | None = None  # how the hosts ended that were not seen to end by themselves
    started_at: datetime | None = None  # an estimate, for when no pod is left
    is_pass: bool = False
    settle_seconds: float = 0  # how long it must stay true before it is reported


class Kill(BaseModel):
    """The latest call of `interrupt`. It is kept in an annotation, since the pod itself is soon gone."""

    host: int
    pod: str  # its UID
    attempt: int  # JobSet's count of restarts
    at: datetime

    @classmethod
    def of(cls, owner: CachedObject) -> Self | None:
        text = owner.body["metadata"].get("annotations", {}).get(KILL)
        return cls.model_validate_json(text) if text else None

    def has_happened(self, cache: ObjectCache, group: HostGroup, now: datetime) -> bool:
        """Return whether it ended the host. The caller may have died first, or the host have passed."""
        if (host := group.hosts.get(self.host)) and host.has_passed(now):
            return False
        return all(pod.terminating for pod in cache.all("Pod") if pod.uid == self.pod)


def completion_of(
    workload: Workload,
    cache: ObjectCache,
    group: HostGroup,
    started: Started | None,
    earlier_logs: Collection[str],
    now: datetime,
) -> Completion | None:
    def interrupted(cause: Cause, message: str) -> Completion:
        return Completion(Interrupted(now, cause, message, retry=True))

    owner, hosts = cache.owner, list(group.hosts.values())
    if not owner:
        return interrupted("node_lost", f"workload {workload.name} does not exist")
    # Logs are read only after a start, so one from a pod that is not ours now shows that an earlier start was lost.
    ours = {group.log_name(host.pod, host.container) for host in hosts}
    lost = [] if group.attempt else [log for log in earlier_logs if log[:5] == "host-" and log not in ours]
    if sum(host.has_passed(now) for host in hosts) == group.size:
        return Completion(is_pass=True)
    begun = [parse_time(job.status["startTime"]) for job in group.jobs if job.status.get("startTime")]
    began = started.at if started else min(begun, default=owner.created_at)
    done = condition(owner.body, "Completed", "Complete")
    kill = Kill.of(owner)
    if (
        kill
        and kill.attempt == group.attempt
        and kill.has_happened(cache, group, now)
        and not (done or owner.terminating)
    ):
        killed = HostExit(max(kill.at, began), kill.host, "", 137, reason="interrupted")
        return _allow_for_restart(Completion(killed=killed, started_at=began), cache, group, now)
    fault = first_fault(hosts, group.helpers, group.jobs, now)
    if fault and fault.kind != "removed":
        return _allow_for_restart(_lack_of_nodes(fault, group) or _from_fault(fault), cache, group, now)
    has_run = bool(started or lost)
    if limit := _deadline(cache, group):
        at = parse_time(limit["lastTransitionTime"])
        if has_run and at - began >= workload.test.timeout:
            return Completion(rest=HostExit(at, 0, "", 143, reason="deadline"), started_at=began)
        message = (
            f"the cluster ended it at its deadline, before it was seen to run in full: {describe(limit)}"
        )
        return Completion(Interrupted(at, "capacity", message, retry=False))
    if done and not (fault and fault.at <= parse_time(done["lastTransitionTime"])):
        # Pods that are still here will say so themselves, unless a watch is behind.
        settle_seconds = SETTLE_SECONDS * any(not host.ended_at for host in hosts)
        rest = HostExit(parse_time(done["lastTransitionTime"]), 0, "", 0)
        return Completion(rest=rest, started_at=began, is_pass=True, settle_seconds=settle_seconds)
    if owner.terminating:
        return interrupted("preempted", f"workload {workload.name} was deleted by someone else")
    if has_run and cache.suspended:
        return _evicted(cache, now)
    failed = condition(owner.body, "Failed")
    if failed and not (fault and started):
        why = fault.message if fault else describe(failed)
        return interrupted("node_lost", f"it failed, and no pod is left to blame: {why}")
    if fault:
        return _allow_for_restart(
            replace(_from_fault(fault), settle_seconds=SETTLE_SECONDS), cache, group, now
        )
    if lost:  # no Job has failed, so no restart will come
        gone = interrupted("preempted", f"the pod that wrote {lost[0]} is gone")
        return replace(gone, settle_seconds=SETTLE_SECONDS)
    return None


def _evicted(cache: ObjectCache, now: datetime) -> Completion:
    message = f"Kueue evicted it: {describe(cache.eviction)}" if cache.eviction else "it was suspended"
    return Completion(Interrupted(now, "preempted", message, retry=True))


def _lack_of_nodes(fault: Fault, group: HostGroup) -> Completion | None:
    """Blame capacity for a host that failed after a long wait for a peer with no node."""
    host = fault.host
    if not (host and host.started_at and fault.cause == "code") or SETUP_FAILED in host.message.splitlines():
        return None
    waited = fault.at - host.started_at
    peers = [*(each.pod for each in group.hosts.values()), *group.helpers]
    if waited < PEER_WAIT or not (why := unscheduled_at(peers, fault.at)):
        return None
    ended = f"host {host.index} exited {host.exit['exitCode']} after {waited.total_seconds():.0f} s"
    return Completion(
        Interrupted(fault.at, "capacity", f"{ended}, while a peer had no node: {why}", retry=True)
    )


def _from_fault(fault: Fault) -> Completion:
    if host := fault.host:
        may_be_a_shutdown = fault.is_signal and host.pod.status.get("phase") != "Failed"
        return Completion(failed_host=host, settle_seconds=SETTLE_SECONDS * may_be_a_shutdown)
    return Completion(Interrupted(fault.at, fault.cause, fault.message, retry=fault.cause != "config"))


def _allow_for_restart(
    completion: Completion, cache: ObjectCache, group: HostGroup, now: datetime
) -> Completion:
    """Delay the completion if JobSet may still restart the workload, and blame an eviction that prevents that."""
    owner, host = cache.owner, completion.failed_host
    assert owner
    may_restart = owner.body["spec"].get("failurePolicy", {}).get("maxRestarts", 0) > group.attempt
    reasons = [condition(job.body, "FailureTarget", "Failed").get("reason") for job in group.jobs]
    is_final = "PodFailurePolicy" in reasons or bool(condition(owner.body, "Failed"))
    # A container that outlives its script has decided against a restart.
    if not may_restart or is_final or owner.terminating or (host and host.pod.script_ends):
        return completion
    if not cache.suspended:
        return replace(completion, settle_seconds=RESTART_SECONDS)
    asks_for_restart = completion.killed or (host and host.exit.get("exitCode") in RESTART_CODES)
    return _evicted(cache, now) if asks_for_restart else completion


def _deadline(cache: ObjectCache, group: HostGroup) -> dict[str, str]:
    candidates = [cache.eviction, *(condition(job.body, "FailureTarget", "Failed") for job in group.jobs)]
    limits = ("DeadlineExceeded", "MaximumExecutionTimeExceeded")
    return next((sign for sign in candidates if sign.get("reason", "").endswith(limits)), {})
