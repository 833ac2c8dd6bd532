"""Stands in for Kueue: a Workload for each JobSet in a queue, admitted when its quota allows."""

import time
from collections import Counter
from copy import deepcopy

from tests.standins.cluster.api import age, condition, labels_of, name_of, owned_by, set_condition
from tests.standins.cluster.control_plane import PRIORITIES
from tests.standins.cluster.environment import quantity
from tests.standins.cluster.webhook import QUEUE

MAX_TIME = "kueue.x-k8s.io/max-exec-time-seconds"
CLUSTER_QUEUE = "cluster-queue"
TOO_BIG = "insufficient quota for google.com/tpu in flavor {}, request > maximum capacity (8 > 4)"
BUSY = (
    "couldn't assign flavors to pod set slice-job: "
    "insufficient unused quota for google.com/tpu in flavor default, 4 more needed"
)
EVICTIONS = {
    "Preempted": "Preempted to accommodate a workload (UID: 1, JobUID: 2) due to prioritization in the ClusterQueue",
    "PodsReadyTimeout": "Exceeded the PodsReady timeout",
    "DeactivatedDueToMaximumExecutionTimeExceeded": (
        "The workload is deactivated due to exceeding the maximum execution time"
    ),
}


class Kueue:
    def __init__(self, api):
        self.api, self.quotas, self.held = api, {}, None
        self.recovery_seconds = 1800  # of waitForPodsReady
        self.selects_the_namespace = True
        self._unready_since = {}  # of the workloads that have been ready

    def workload_of(self, jobset):
        return self.api.seen["Workload"].get(workload_name(jobset))

    async def reconcile(self, jobset):
        if QUEUE not in labels_of(jobset):
            return
        if not (workload := self.workload_of(jobset) or await self.make_workload(jobset)):
            return
        status, admitted = deepcopy(workload.get("status", {})), condition(workload, "Admitted")
        allowed = workload["spec"].get("maximumExecutionTimeSeconds", 1e9)
        if ended := jobset.get("status", {}).get("terminalState"):
            reason = "Succeeded" if ended == "Completed" else "Failed"
            set_condition(status, "Finished", True, reason, condition(jobset, ended)["message"])
        elif admitted and time_used(workload) >= allowed:
            await self.api.patch("Workload", workload, {"spec": {"active": False}})
            await self.evict(jobset, "DeactivatedDueToMaximumExecutionTimeExceeded")
            return
        elif admitted and self.fails_to_recover(jobset):
            await self.evict(jobset, "PodsReadyTimeout")
            return
        elif not admitted and workload["spec"]["active"] and self.has_stopped(jobset):
            await self.consider(workload, status)
        if (workload := await self.api.set_status("Workload", workload, status)) and not ended:
            suspend = not condition(workload, "Admitted")
            if suspend != jobset["spec"].get("suspend", False):
                await self.api.patch("JobSet", jobset, {"spec": {"suspend": suspend}})

    def fails_to_recover(self, jobset):
        name, counts = name_of(jobset), jobset.get("status", {}).get("replicatedJobsStatus", [])
        jobs = sum(replicated["replicas"] for replicated in jobset["spec"]["replicatedJobs"])
        if sum(count["ready"] + count["succeeded"] for count in counts) == jobs:
            self._unready_since[name] = None
        elif name in self._unready_since:
            self._unready_since[name] = since = self._unready_since[name] or time.monotonic()
            if time.monotonic() - since > self.recovery_seconds:
                del self._unready_since[name]
                return True
        return False

    async def invalid(self, workload):
        """Why it can never be admitted, if so."""
        ranges = (await self.api.call("GET", "LimitRange"))["items"]
        most = {
            name: n for each in ranges for limit in each["spec"]["limits"] for name, n in limit["max"].items()
        }
        for container in workload["spec"]["podSets"][0]["template"]["spec"]["containers"]:
            resources = container.get("resources", {})
            for name, amount in resources.get("requests", {}).items():
                if quantity(amount) > quantity(resources.get("limits", {}).get(name, amount)):
                    return f"resources validation failed: {name}: requests must not exceed its limits"
                if quantity(amount) > quantity(most.get(name, amount)):
                    return f"resources didn't satisfy LimitRange constraints: {name}: above the max"
        return (
            None if self.selects_the_namespace else "workload namespace doesn't match ClusterQueue selector"
        )

    def has_stopped(self, jobset):
        counts = jobset.get("status", {}).get("replicatedJobsStatus", [])
        return condition(jobset, "Suspended") and not any(count["active"] for count in counts)

    async def make_workload(self, jobset):
        pod_sets = []
        for replicated in jobset["spec"]["replicatedJobs"]:
            job = replicated["template"]["spec"]
            count = replicated["replicas"] * job.get("parallelism", 1)
            pod_sets.append({"name": replicated["name"], "count": count, "template": job["template"]})
        name = pod_sets[0]["template"]["spec"].get("priorityClassName")
        if name and name not in PRIORITIES:
            return None  # Kueue only logs this
        spec = {
            "queueName": labels_of(jobset)[QUEUE],
            "active": True,
            "priority": PRIORITIES.get(name, 0),
            "podSets": pod_sets,
        }
        if seconds := labels_of(jobset).get(MAX_TIME):
            spec["maximumExecutionTimeSeconds"] = int(seconds)
        metadata = {"name": workload_name(jobset), "ownerReferences": owned_by(jobset)}
        metadata["labels"] = {"kueue.x-k8s.io/job-uid": jobset["metadata"]["uid"]}
        return await self.api.create("Workload", metadata, spec=spec)

    async def consider(self, workload, status):
        queue = workload["spec"]["queueName"]
        if queue not in self.api.seen["LocalQueue"]:
            set_condition(status, "QuotaReserved", False, "Inadmissible", f"LocalQueue {queue} doesn't exist")
        elif why := self.held or await self.invalid(workload) or self.shortage(workload, queue):
            set_condition(status, "QuotaReserved", False, "Pending", why)
        else:
            reserved = f"Quota reserved in ClusterQueue {CLUSTER_QUEUE}"
            set_condition(status, "QuotaReserved", True, "QuotaReserved", reserved)
            set_condition(status, "Admitted", True, "Admitted", "The workload is admitted")
            for kind in ("Evicted", "Preempted"):
                if old := condition(workload, kind):
                    set_condition(status, kind, False, "QuotaReserved", f"Previously: {old['message']}")
            pod_sets = [{"name": p["name"], "count": p["count"]} for p in workload["spec"]["podSets"]]
            status["admission"] = {"clusterQueue": CLUSTER_QUEUE, "podSetAssignments": pod_sets}

    def shortage(self, workload, queue):
        if (quota := self.quotas.get(queue)) is None:
            return None
        used = Counter()
        for other in self.api.seen["Workload"].values():
            if other["spec"]["queueName"] == queue and condition(other, "Admitted"):
                used += Counter() if condition(other, "Finished") else demand(other)
        start = f"couldn't assign flavors to pod set {workload['spec']['podSets'][-1]['name']}:"
        for resource, amount in demand(workload).items():
            where = f"quota for {resource} in flavor default"
            if resource not in quota:
                if "/" in resource:
                    return f"{start} resource {resource} unavailable in ClusterQueue"
            elif amount > quota[resource]:
                request = f"previously considered podsets requests (0) + current podset request ({amount:g})"
                return f"{start} insufficient {where}, {request} > maximum capacity ({quota[resource]})"
            elif (lack := used[resource] + amount - quota[resource]) > 0:
                return f"{start} insufficient unused {where}, {lack:g} more needed"
        return None

    async def evict(self, jobset, reason):
        message = EVICTIONS.get(reason, f"The workload is evicted: {reason}")
        while True:
            workload = await self.api.call("GET", "Workload", workload_name(jobset))
            if not workload or not condition(workload, "Admitted"):
                return False
            status = deepcopy(workload["status"])
            del status["admission"]
            status["accumulatedPastExexcutionTimeSeconds"] = int(time_used(workload))  # Kueue's spelling
            set_condition(status, "Evicted", True, reason, message)
            if reason == "Preempted":
                set_condition(status, "Preempted", True, "InClusterQueue", message)
            set_condition(status, "QuotaReserved", False, "Pending", message)
            set_condition(status, "Admitted", False, "NoReservation", "The workload has no reservation")
            if await self.api.set_status("Workload", workload, status):
                await self.api.patch("JobSet", jobset, {"spec": {"suspend": True}})
                return True


def workload_name(jobset):
    return f"jobset-{name_of(jobset)}-{jobset['metadata']['uid'][:5]}"


def time_used(workload):
    earlier = workload["status"].get("accumulatedPastExexcutionTimeSeconds", 0)
    return earlier + age(condition(workload, "Admitted")["lastTransitionTime"])


def demand(workload):
    total = Counter()
    for pod_set in workload["spec"]["podSets"]:
        for container in pod_set["template"]["spec"]["containers"]:
            resources = container.get("resources", {})
            for name, amount in (resources.get("limits", {}) | resources.get("requests", {})).items():
                total[name] += quantity(amount) * pod_set["count"]
    return total
