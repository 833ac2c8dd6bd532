"""Read-only checks that a cluster has all that some workloads need."""

import asyncio
from collections.abc import Sequence
from itertools import starmap

from seatrial.backends.base import Finding, finding_for
from seatrial.backends.gke import manifests
from seatrial.backends.gke.access import GKE_API, cluster_path
from seatrial.backends.gke.api import GRANT, GROUPS, Json, Kube, status_of
from seatrial.backends.gke.cache import conditions, describe
from seatrial.backends.gke.pending import PRIORITY_CLASSES, priority_classes
from seatrial.backends.gke.target import GkeCluster
from seatrial.backends.google import Google
from seatrial.spec.errors import InfraError
from seatrial.spec.workload import Workload

_OWNER_VERBS = ("create", "get", "list", "watch", "patch", "delete")


async def check(
    kube: Kube, google: Google, cluster: GkeCluster, workloads: Sequence[Workload]
) -> list[Finding]:
    connect = "check the target's project, location and name, and its credentials"
    reached = await finding_for("connection", kube.send("GET", "version"), connect)
    if reached.problem:
        return [reached]
    checks = [_permissions(kube, cluster)]
    if cluster.jobset:
        install = "install JobSet, or give the target jobset=False"
        checks.append(finding_for("JobSet", kube.send("GET", GROUPS["JobSet"]), install))
    if cluster.queue:
        create = "create the LocalQueue and its ClusterQueue, or change the target's queue"
        checks.append(finding_for(f"queue {cluster.queue}", _active_queue(kube, cluster.queue), create))
    rendered = {workload.test.id: manifests.render(workload) for workload in workloads}
    for name in sorted({name for owner, *_ in rendered.values() for name in priority_classes(owner)}):
        get = kube.send("GET", f"{PRIORITY_CLASSES}/{name}")
        checks.append(
            finding_for(f"priority class {name}", get, "create it, or choose another in the options")
        )
    if pool := cluster.node_pool:
        read = google.call("GET", GKE_API, f"{cluster_path(cluster)}/nodePools/{pool.name}")
        checks.append(
            finding_for(f"node pool {pool.name}", read, "create it, or correct the target's node_pool")
        )
    findings = [reached, *await asyncio.gather(*checks)]
    if rendered and not any(finding.problem for finding in findings):
        findings.append(
            await finding_for("manifests", _dry_runs(kube, rendered), "correct the test or the target")
        )
    return findings


async def _permissions(kube: Kube, cluster: GkeCluster) -> Finding:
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
    for condition in conditions(queue):
        if condition["type"] == "Active" and condition["status"] != "True":
            raise InfraError(f"it is not active: {describe(condition)}")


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
        try:
            await kube.dry_run(job)
        except InfraError as error:
            if status_of(error) != 403:  # a quota that is full for now, or a role that only creates JobSets
                raise
