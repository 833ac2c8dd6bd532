"""Explain why a workload is pending, and detect that it will never start."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from seatrial.backends.kubernetes.api import Json, Kube, status_of
from seatrial.backends.kubernetes.watch import (
    CachedObject,
    ObjectCache,
    condition,
    conditions,
    describe,
    parse_time,
)
from seatrial.spec.errors import Cause, InfraError

# How long a blocker must last. The second is for a registry or a node that is busy, since
# the last error stays on show during the whole of a pull that works.
GRACE_SECONDS, TRANSIENT_SECONDS = 30.0, 600.0
PRIORITY_CLASSES = "apis/scheduling.k8s.io/v1/priorityclasses"
_TRANSIENT = re.compile(
    r"timeout|timed out|\bEOF\b|connection re|QPS|too ?many ?requests|context canceled"
    r"|deadline exceeded|is reserved for|\b(429|50[0234]) [A-Z]",
    re.IGNORECASE,
)
# Each way in which Kueue rules a flavor out for good, with the flavor's name as its only group.
_RULED_OUT = re.compile(
    r"insufficient quota for \S+ in flavor ([\w.-]+), [^,]*maximum capacity"
    r"|flavor ([\w.-]+) doesn't match node affinity"
    r"|untolerated taint .*? in flavor ([\w.-]+)"
    r'|Flavor "([\w.-]+)" (?:does not support Topo|supports only Topo|does not contain the requested level)'
)
_NO_FLAVOR = re.compile(r"resource \S+ unavailable in ClusterQueue")
_MISCONFIGURED = re.compile(
    r"resources validation failed|didn't satisfy LimitRange|namespace doesn't match ClusterQueue selector"
)
_NO_QUEUE = re.compile(r"doesn't exist|not found")
_NEVER_CREATED = re.compile(
    r"serviceaccount \S+ not found|no PriorityClass|is invalid|violates PodSecurity|must specify"
    r"|RuntimeClass \S+ not found"
)
_BAD_NAME = ("InvalidImageName", "ErrImageNeverPull")
_NOT_PULLED = (
    "ErrImagePull",
    "ImagePullBackOff",
    "ImageInspectError",
    "RegistryUnavailable",
    "SignatureValidationFailed",
)
_NOT_CREATED = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")


@dataclass(frozen=True)
class Blocker:
    """A reason why a workload cannot start. It is fatal if its key is still there after `grace` seconds."""

    key: str
    cause: Cause
    message: str
    grace: float
    vague: bool = False  # an earlier message under this key says more


def blockers(
    cache: ObjectCache, pods: list[CachedObject], refusal: str, flavors: Sequence[set[str]] = ()
) -> Iterator[Blocker]:
    """Yield what keeps a workload from starting. `flavors` is from `flavor_groups`."""
    for queued in cache.all("Workload"):
        yield from _in_queue(queued, flavors)
    if _NEVER_CREATED.search(refusal):
        yield Blocker("pods", "config", f"its pods are refused: {refusal}", GRACE_SECONDS / 2)
    for pod in pods:
        has_begun = any(c["state"].keys() - {"waiting"} for c in pod.status.get("containerStatuses") or [])
        for name, status in pod.containers.items():
            waiting = pod.state(name, "waiting")
            reason, key = waiting.get("reason"), f"{pod.uid}/{name}"
            unquoted = re.sub(r'"[^"]*"', "", describe(waiting))  # an image may be called anything
            is_transient = reason == "RegistryUnavailable" or _TRANSIENT.search(unquoted)
            grace = TRANSIENT_SECONDS if is_transient else GRACE_SECONDS
            if reason in _BAD_NAME + _NOT_PULLED:
                message = f"cannot pull {status.get('image')}: {describe(waiting)}"
                grace *= reason not in _BAD_NAME
                yield Blocker(key, "image", message, grace, vague=reason == "ImagePullBackOff")
            elif reason in _NOT_CREATED or (reason == "CrashLoopBackOff" and not has_begun):
                yield Blocker(key, "config", f"container {name} cannot start: {describe(waiting)}", grace)


def _in_queue(queued: CachedObject, flavors: Sequence[set[str]]) -> Iterator[Blocker]:
    quota = _denied(queued.body, "QuotaReserved")
    detail = quota.get("message", "")
    if queued.body["spec"].get("active") is False:
        why = describe(condition(queued.body, "Evicted")) or "it was deactivated"
        yield Blocker("active", "capacity", f"Kueue will not admit it again: {why}", GRACE_SECONDS)
    elif _never_fits(detail, flavors):
        yield Blocker("fit", "capacity", f"Kueue says that it can never fit: {detail}", GRACE_SECONDS)
    elif _MISCONFIGURED.search(detail) or (
        quota.get("reason") in ("Inadmissible", "Misconfigured") and _NO_QUEUE.search(detail)
    ):
        yield Blocker("queue", "config", f"Kueue cannot admit it: {detail}", GRACE_SECONDS)


def _never_fits(message: str, flavors: Sequence[set[str]]) -> bool:
    """Return whether Kueue's message rules out every flavor of a resource group, for one pod set.

    Kueue goes on from the flavor after the one that it last tried, so a message may leave out a busy one.
    """
    for part in message.split("couldn't assign flavors to pod set"):
        ruled_out = {"".join(groups) for groups in _RULED_OUT.findall(part)}
        if _NO_FLAVOR.search(part) or any(group and group <= ruled_out for group in flavors):
            return True
    return False


async def flavor_groups(kube: Kube, cache: ObjectCache) -> list[set[str]]:
    """Return the flavors of each resource group of the ClusterQueue, if Kueue has ruled any out."""
    for queued in cache.all("Workload"):
        if _RULED_OUT.search(_denied(queued.body, "QuotaReserved").get("message", "")):
            with suppress(InfraError):  # then the workload waits
                local = await kube.send(
                    "GET", await kube.path("LocalQueue", queued.body["spec"]["queueName"])
                )
                path = f"{await kube.kueue_group()}/clusterqueues/{local.json()['spec']['clusterQueue']}"
                groups = (await kube.send("GET", path)).json()["spec"].get("resourceGroups", [])
                return [{flavor["name"] for flavor in group["flavors"]} for group in groups]
    return []


def priority_classes(owner: Json) -> set[str]:
    """Return the priority classes that the pods of a JobSet or a Job name."""
    jobs = [each["template"] for each in owner["spec"].get("replicatedJobs", ())] or [owner]
    return {name for job in jobs if (name := job["spec"]["template"]["spec"].get("priorityClassName"))}


async def missing_priority_class(kube: Kube, owner: CachedObject) -> str:
    """Return a refusal if a priority class does not exist. Kueue then makes no Workload, and no event."""
    for name in priority_classes(owner.body):
        try:
            await kube.send("GET", f"{PRIORITY_CLASSES}/{name}")
        except InfraError as error:
            if status_of(error) == 404:
                return f"there is no PriorityClass with name {name}; create it, or choose another priority"
    return ""


def reason(cache: ObjectCache, pods: list[CachedObject], expected: int, refusal: str) -> str:
    if cache.owner and cache.owner.body["spec"].get("suspend"):
        for queued in cache.all("Workload"):
            checks = [c for c in queued.status.get("admissionChecks") or [] if c.get("state") != "Ready"]
            detail = (
                _denied(queued.body, "QuotaReserved").get("message")
                or "; ".join(f"{check['name']}: {check.get('message') or check['state']}" for check in checks)
                or describe(condition(queued.body, "Evicted"))
            )
            if detail:
                return f"Kueue: {detail}"
        return "Kueue has not admitted it yet"
    if detail := unscheduled(pods):
        return f"scheduler: {detail}"
    stuck = [pod.state(name, "waiting") for pod in pods for name in pod.containers]
    if detail := max(map(describe, stuck), key=len, default=""):
        return detail
    if len(pods) < expected:
        return f"{len(pods)} of {expected} pods exist" + (f": {refusal}" if refusal else "")
    return "its pods are starting"


async def refusal(kube: Kube, owners: list[CachedObject]) -> str:
    """Return the event that says why a Job cannot create its pods, or a JobSet its Jobs."""
    for owner in owners:
        params = {"fieldSelector": f"involvedObject.uid={owner.uid},type=Warning"}
        with suppress(InfraError):  # it only gives a reason
            events = (await kube.send("GET", await kube.path("Event"), params=params)).json()["items"]
            if refused := [e for e in events if e["reason"] in ("FailedCreate", "JobCreationFailed")]:
                return str(refused[-1]["message"])
    return ""


def unscheduled(pods: list[CachedObject]) -> str:
    return next(filter(None, (describe(_denied(pod.body, "PodScheduled")) for pod in pods)), "")


def unscheduled_at(pods: list[CachedObject], at: datetime) -> str:
    """Return why one of the pods had no node at that time, if one had none."""
    for pod in pods:
        scheduled = condition(pod.body, "PodScheduled")
        if why := unscheduled([pod]):
            return why
        if scheduled and parse_time(scheduled["lastTransitionTime"]) >= at:
            return f"pod {pod.name} got one only as that host ended"
    return ""


def _denied(body: Json, type: str) -> Json:
    return next((c for c in conditions(body) if c["type"] == type and c["status"] == "False"), {})
