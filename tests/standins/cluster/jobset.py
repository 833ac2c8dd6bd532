"""Stands in for the JobSet controller, v0.12."""

import hashlib
from copy import deepcopy

from tests.standins.cluster.api import Refused, age, condition, labels_of, name_of, owned_by, set_condition
from tests.standins.cluster.webhook import coordinator, subdomain

PREFIX = "jobset.sigs.k8s.io/"
EXCLUSIVE = "alpha.jobset.sigs.k8s.io/exclusive-topology"


async def reconcile(api, jobset):
    spec, status = jobset["spec"], deepcopy(jobset.get("status", {}))
    owned = [
        job for job in api.seen["Job"].values() if labels_of(job).get(f"{PREFIX}jobset-uid") == uid(jobset)
    ]
    if ended := status.get("terminalState"):
        for job in owned:
            if not condition(job, "Complete") and not condition(job, "Failed"):
                await remove(api, job)
        if age(condition(jobset, ended)["lastTransitionTime"]) >= spec.get("ttlSecondsAfterFinished", 1e9):
            await api.delete("JobSet", jobset)
        return
    attempt = str(status.setdefault("restarts", 0))
    jobs = [job for job in owned if labels_of(job)[f"{PREFIX}restart-attempt"] == attempt]
    for job in owned:
        if job not in jobs:
            await remove(api, job)
    status["replicatedJobsStatus"] = [count(replicated, jobs) for replicated in spec["replicatedJobs"]]
    if failed := [job for job in jobs if condition(job, "Failed")]:
        fail_or_restart(spec, status, failed)
    elif has_succeeded(spec, status):
        end(status, "Completed", "AllJobsCompleted", "jobset completed successfully")
    else:
        await make_jobs(api, jobset, status, jobs)
        if spec.get("suspend"):
            set_condition(status, "Suspended", True, "SuspendedJobs", "jobset is suspended")
        elif condition(jobset, "Suspended"):
            set_condition(status, "Suspended", False, "ResumeJobs", "jobset is resumed")
    await api.set_status("JobSet", jobset, status)


def uid(thing):
    return thing["metadata"]["uid"]


def replicated_name(job):
    return labels_of(job)[f"{PREFIX}replicatedjob-name"]


async def remove(api, job):
    if "deletionTimestamp" not in job["metadata"]:
        await api.delete("Job", job, propagationPolicy="Foreground")


def count(replicated, jobs):
    counts = dict.fromkeys(["ready", "succeeded", "failed", "active", "suspended"], 0)
    for job in [job for job in jobs if replicated_name(job) == replicated["name"]]:
        spec, status = job["spec"], job["status"]
        if condition(job, "Complete") or condition(job, "Failed"):
            counts["failed" if condition(job, "Failed") else "succeeded"] += 1
            continue
        pods = min(spec["parallelism"], spec.get("completions", spec["parallelism"]))
        counts["ready"] += status.get("ready", 0) + status.get("succeeded", 0) >= pods
        counts["active"] += status.get("active", 0) > 0
        counts["suspended"] += spec["suspend"]
    return {"name": replicated["name"]} | counts


def has_succeeded(spec, status):
    policy, succeeded, expected = spec["successPolicy"], 0, 0
    for replicated, counts in zip(spec["replicatedJobs"], status["replicatedJobsStatus"], strict=True):
        if allows(policy, "targetReplicatedJobs", replicated["name"]):
            succeeded, expected = succeeded + counts["succeeded"], expected + replicated["replicas"]
    return succeeded >= (expected if policy["operator"] == "All" else 1)


def allows(rule, field, value):
    return not rule.get(field) or value in rule[field]


def fail_or_restart(spec, status, failed):
    failed = sorted(failed, key=lambda job: condition(job, "Failed")["lastTransitionTime"])
    policy = spec.get("failurePolicy")
    matches = (
        (rule["action"], job)
        for rule in (policy or {}).get("rules", [])
        for job in failed
        if allows(rule, "onJobFailureReasons", condition(job, "Failed")["reason"])
        and allows(rule, "targetReplicatedJobs", replicated_name(job))
    )
    action, job = next(matches, ("RestartJobSet", failed[0]))
    counted = status.get("restartsCountTowardsMax", 0)
    if policy is None:
        reason, why = "FailedJobs", "jobset failed due to one or more job failures"
    elif action == "FailJobSet":
        reason, why = "FailJobSetFailurePolicyAction", "applying FailJobSet failure policy action"
    elif action == "RestartJobSet" and counted >= policy.get("maxRestarts", 0):
        reason, why = "ReachedMaxRestarts", "jobset failed due to reaching max number of restarts"
    else:
        status["restarts"] += 1
        status["restartsCountTowardsMax"] = counted + (action == "RestartJobSet")
        return
    end(status, "Failed", reason, f"{why} (first failed job: {name_of(job)})")


def end(status, state, reason, message):
    status["terminalState"] = state
    set_condition(status, state, True, reason, message)


async def make_jobs(api, jobset, status, jobs):
    spec, suspend = jobset["spec"], jobset["spec"].get("suspend", False)
    if spec["network"]["enableDNSHostnames"] and "status" not in jobset:
        service = {"clusterIP": "None", "selector": {f"{PREFIX}jobset-name": name_of(jobset)}}
        await api.create(
            "Service", {"name": subdomain(jobset), "ownerReferences": owned_by(jobset)}, spec=service
        )
    for replicated, counts in zip(spec["replicatedJobs"], status["replicatedJobsStatus"], strict=True):
        refusals = []
        for index in range(replicated["replicas"]):
            name = f"{name_of(jobset)}-{replicated['name']}-{index}"
            if not (job := api.seen["Job"].get(name)):
                metadata, job_spec = describe_job(jobset, replicated, index, name, status["restarts"])
                try:
                    await api.create("Job", metadata, spec=job_spec | {"suspend": suspend})
                except Refused as refusal:
                    refusals.append(f'job "{name}" creation failed with error: {refusal}')
            elif job in jobs and job["spec"]["suspend"] != suspend:
                await api.patch("Job", job, {"spec": {"suspend": suspend}})
        if refusals:
            await complain(api, jobset, "\n".join(refusals))
            return
        started = counts["ready"] + counts["succeeded"] + counts["failed"] >= replicated["replicas"]
        if spec["startupPolicy"]["startupPolicyOrder"] == "InOrder" and not suspend and not started:
            return


async def complain(api, jobset, message):
    """A Job that the API server refuses shows in an event, and nowhere else. A long event is refused too."""
    if len(message) > 1024:
        return
    about = {key: jobset[key] for key in ("apiVersion", "kind")}
    about |= {key: jobset["metadata"][key] for key in ("name", "namespace", "uid")}
    details = {"type": "Warning", "reason": "JobCreationFailed", "message": message, "involvedObject": about}
    await api.create("Event", {"name": f"{name_of(jobset)}.{uid(jobset)}"}, **details)


def describe_job(jobset, replicated, index, name, attempt):
    everyone = jobset["spec"]["replicatedJobs"]
    marks = {
        "jobset-name": name_of(jobset),
        "jobset-uid": uid(jobset),
        "replicatedjob-name": replicated["name"],
        "replicatedjob-replicas": replicated["replicas"],
        "global-replicas": sum(other["replicas"] for other in everyone),
        "job-index": index,
        "job-global-index": index
        + sum(other["replicas"] for other in everyone[: everyone.index(replicated)]),
        "job-key": hashlib.sha1(f"{jobset['metadata']['namespace']}/{name}".encode()).hexdigest(),
        "restart-attempt": attempt,
    }
    if "coordinator" in jobset["spec"]:
        marks["coordinator"] = coordinator(jobset)
    job = deepcopy(replicated["template"])
    template = job["spec"]["template"]
    for metadata in (job.setdefault("metadata", {}), template.setdefault("metadata", {})):
        for part in ("labels", "annotations"):
            metadata[part] = metadata.get(part, {}) | {
                PREFIX + key: str(value) for key, value in marks.items()
            }
    if jobset["spec"]["network"]["enableDNSHostnames"]:
        template["spec"]["subdomain"] = subdomain(jobset)
    if topology := (jobset["metadata"].get("annotations", {}) | job["metadata"]["annotations"]).get(
        EXCLUSIVE
    ):
        keep_apart(template["spec"].setdefault("affinity", {}), topology, marks["job-key"])
    return job["metadata"] | {"name": name, "ownerReferences": owned_by(jobset)}, job["spec"]


def keep_apart(affinity, topology, job_key):
    """A Job's pods share one domain, such as a node pool, with no other Job's."""
    key = {"key": f"{PREFIX}job-key"}
    same = [key | {"operator": "In", "values": [job_key]}]
    other = [key | {"operator": "Exists"}, key | {"operator": "NotIn", "values": [job_key]}]
    for kind, expressions in (("podAffinity", same), ("podAntiAffinity", other)):
        terms = affinity.setdefault(kind, {}).setdefault("requiredDuringSchedulingIgnoredDuringExecution", [])
        terms.append({"labelSelector": {"matchExpressions": expressions}, "topologyKey": topology})
