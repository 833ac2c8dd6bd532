"""Render the JobSet or Job, and the objects that it owns, with the test's own `objects` and `pod_patch`."""

import math
from typing import Any

from seatrial.backends.base import Request, Resource
from seatrial.backends.kubernetes.manifests import labels
from seatrial.backends.kubernetes.manifests.container import Json, Shape, with_workdir
from seatrial.spec.options import RESTART_CODES, merge_key
from seatrial.spec.workload import Workload

# A finished workload holds no hardware, and a flow that comes back within this time finds its verdict.
TTL_SECONDS = 12 * 3600


def render(workload: Workload) -> list[Request]:
    """Return the JobSet or Job, then what it will own: a Service, a Secret, ConfigMaps and the test's objects."""
    shape = Shape.of(workload)
    owner, *owned = [_jobset(shape)] if shape.cluster.jobset else _plain_job(shape)
    owner["spec"]["ttlSecondsAfterFinished"] = TTL_SECONDS
    owner["metadata"].setdefault("annotations", {})[labels.RESOURCE] = Resource.of(workload).model_dump_json()
    if shape.cluster.queue:
        owner["metadata"]["labels"][labels.QUEUE] = shape.cluster.queue
    if shape.secrets:
        keys = dict.fromkeys(shape.secrets, "")
        owned.append(_object(shape, "v1", "Secret", type="Opaque", stringData=keys))
    owned += [_object(shape, "v1", "ConfigMap", n, immutable=True, binaryData={}) for n in shape.parts]
    return [owner, *owned, *own_objects(shape)]


def kept_marker(workload: Workload) -> Request:
    """Return the ConfigMap whose existence stops new pods of a kept workload, as after an eviction."""
    shape = Shape.of(workload)
    return _object(shape, "v1", "ConfigMap", shape.kept_marker, data={"kept": "true"})


def _object(shape: Shape, version: str, kind: str, name: str = "", **fields: object) -> Request:
    metadata: Json = {"name": name or shape.workload.name, "namespace": shape.cluster.namespace}
    metadata["labels"] = dict(shape.labels)
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}


def _plain_job(shape: Shape) -> list[Request]:
    selector = {labels.WORKLOAD: shape.workload.name}
    service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": selector}
    owner = _object(shape, "batch/v1", "Job", spec=_test_job(shape))
    return [owner, _object(shape, "v1", "Service", spec=service)]


def _jobset(shape: Shape) -> Request:
    final = ["PodFailurePolicy", "DeadlineExceeded"]
    spec: Json = {
        "network": {"enableDNSHostnames": True, "publishNotReadyAddresses": True},
        "replicatedJobs": [
            {"name": shape.job, "replicas": shape.jobs, "template": {"spec": _test_job(shape)}}
        ],
        "successPolicy": {"operator": "All"},
        "failurePolicy": {
            "maxRestarts": shape.options.max_restarts or 0,
            "rules": [{"name": "final", "action": "FailJobSet", "onJobFailureReasons": final}],
        },
    }
    jobset = _object(shape, "jobset.x-k8s.io/v1alpha2", "JobSet", spec=spec)
    shape.adapt(jobset)
    return jobset


def _test_job(shape: Shape) -> Json:
    template = patched(with_workdir(shape.test_pod(), shape), shape)
    if template["spec"].get("hostNetwork"):  # or it could not look up its peers
        template["spec"].setdefault("dnsPolicy", "ClusterFirstWithHostNet")
    return job(shape, template) | _failure_policy(shape)


def job(shape: Shape, template: Json) -> Json:
    # This deadline also counts the time that pods are pending, so it must allow for `queue_timeout` too.
    life = shape.workload.expires_at - shape.workload.created_at
    return {
        "completionMode": "Indexed",
        "parallelism": shape.pods_per_job,
        "completions": shape.pods_per_job,
        "backoffLimit": 0,
        "activeDeadlineSeconds": math.ceil(life.total_seconds()),
        "template": template,
    }


def _failure_policy(shape: Shape) -> Json:
    if not shape.options.max_restarts:
        return {}
    rules = [
        {
            "action": "FailJob",
            "onExitCodes": {"containerName": name, "operator": "NotIn", "values": list(RESTART_CODES)},
        }
        for name in shape.containers
    ]
    return {"podFailurePolicy": {"rules": rules}}


def own_objects(shape: Shape) -> list[Json]:
    """Return the test's objects, each named after the workload so that no two tests or attempts share one."""
    objects = []
    for body in shape.options.objects or ():
        metadata = body["metadata"] | {
            "name": f"{shape.workload.name}-{body['metadata']['name']}",
            "namespace": shape.cluster.namespace,
            "labels": body["metadata"].get("labels", {}) | shape.labels,
        }
        spec = {"spec": _renamed(body["spec"], shape)} if "spec" in body else {}
        objects.append(body | spec | {"metadata": metadata})
    return objects


def patched(template: Json, shape: Shape) -> Json:
    """Return a pod template with the test's patch. A container with no name stands for each of the test's."""
    patch = _renamed(shape.options.pod_patch or {}, shape)
    if containers := patch.get("spec", {}).get("containers"):
        patch["spec"]["containers"] = [
            container | {"name": name}
            for container in containers
            for name in ([container["name"]] if container.get("name") else shape.containers)
        ]
    merged: Json = _merged(template, patch)
    return merged


def _merged(base: Any, patch: Any, field: str = "") -> Any:
    """Merge as a JSON merge patch does, but keep the items of the lists that a pod's parts come in."""
    if isinstance(patch, dict):
        base = base if isinstance(base, dict) else {}
        changed = {key: _merged(base.get(key), value, key) for key, value in patch.items()}
        return {key: value for key, value in (base | changed).items() if value is not None}
    if isinstance(patch, list) and field == "tolerations":
        return [*(base or []), *patch]
    if isinstance(patch, list) and (key := merge_key(field)):
        items = {item[key]: item for item in base or []}
        for item in patch:
            # A volume or a variable is replaced whole, since it can have only one source.
            kept = items.get(item[key]) if field in ("containers", "initContainers") else None
            items[item[key]] = _merged(kept, item)
        return list(items.values())
    return patch


def _renamed(value: Any, shape: Shape, parent: str = "", field: str = "") -> Any:
    """Return a copy in which references such as `configMap.name` and `claimName` name the workload's objects."""
    if isinstance(value, dict):
        return {key: _renamed(each, shape, field, key) for key, each in value.items()}
    if isinstance(value, list):
        return [_renamed(each, shape, parent, field) for each in value]
    if field == "name" or field.endswith("Name"):
        about = (parent if field == "name" else field).lower()
        for body in shape.options.objects or ():
            kind = body["kind"].lower().removeprefix("persistentvolume")
            if value == body["metadata"]["name"] and kind in about:
                return f"{shape.workload.name}-{value}"
    return value
