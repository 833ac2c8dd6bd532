"""Two small Kubernetes clients: a synchronous one for tests, and a watching one for the stand-ins."""

import asyncio
import base64
import json
from contextlib import suppress
from datetime import UTC, datetime

import aiohttp
import httpx

RBAC, KUEUE = "rbac.authorization.k8s.io/v1", "kueue.x-k8s.io/v1beta1"
_NAMESPACED = {
    "v1": "Pod Secret ConfigMap PersistentVolumeClaim Service ServiceAccount Event ResourceQuota LimitRange",
    "batch/v1": "Job",
    "jobset.x-k8s.io/v1alpha2": "JobSet",
    KUEUE: "Workload LocalQueue",
    RBAC: "Role RoleBinding",
}
_GLOBAL = {
    "v1": "Node Namespace",
    "scheduling.k8s.io/v1": "PriorityClass",
    "networking.gke.io/v1": "GKENetworkParamSet",
    "admissionregistration.k8s.io/v1": "MutatingWebhookConfiguration",
    KUEUE: "ClusterQueue",
    RBAC: "ClusterRole ClusterRoleBinding",
}
# kind: (apiVersion, plural, whether it has a namespace)
KINDS = {
    kind: (version, kind.lower() + ("es" if kind.endswith("s") else "s"), table is _NAMESPACED)
    for table in (_NAMESPACED, _GLOBAL)
    for version, kinds in table.items()
    for kind in kinds.split()
}
MERGE = {"Content-Type": "application/merge-patch+json"}
STRATEGIC = {"Content-Type": "application/strategic-merge-patch+json"}


def path_of(kind, namespace, name=""):
    version, plural, namespaced = KINDS[kind]
    root = "/api/v1" if version == "v1" else f"/apis/{version}"
    return "/".join(filter(None, [root, namespaced and f"namespaces/{namespace}", plural, name]))


def name_of(thing):
    return thing if isinstance(thing, str) else thing["metadata"]["name"]


def labels_of(thing):
    return thing["metadata"].get("labels", {})


def base64_of(data):
    return base64.b64encode(data).decode()


def now():
    return f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"


def age(stamp):
    return (datetime.now(UTC) - datetime.fromisoformat(stamp)).total_seconds()


def condition(thing, kind):
    """The condition of that type, if it is true."""
    conditions = thing.get("status", {}).get("conditions", [])
    return next((c for c in conditions if (c["type"], c["status"]) == (kind, "True")), None)


def set_condition(status, kind, value, reason, message=""):
    conditions = status.setdefault("conditions", [])
    if not (found := next((c for c in conditions if c["type"] == kind), None)):
        conditions.append(found := {"type": kind})
    if found.get("status") != str(value):
        found["lastTransitionTime"] = now()
    found.update(status=str(value), reason=reason, message=message)


def owned_by(owner):
    reference = {"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": name_of(owner)}
    return [reference | {"uid": owner["metadata"]["uid"], "controller": True, "blockOwnerDeletion": True}]


class Admin:
    def __init__(self, api, namespace):
        self.api, self.namespace, self.global_objects = api, namespace, []

    def request(self, method, kind, name="", *, may_be_missing=False, **options):
        reply = self.api.request(method, path_of(kind, self.namespace, name_of(name)), **options)
        if may_be_missing and reply.status_code == 404:
            return None
        if reply.is_error:
            raise httpx.HTTPStatusError(reply.text, request=reply.request, response=reply)
        return reply

    def get(self, kind, name):
        reply = self.request("GET", kind, name, may_be_missing=True)
        return reply and reply.json()

    def list(self, kind, labels=""):
        return self.request("GET", kind, params={"labelSelector": labels}).json()["items"]

    def create(self, thing, dry_run=False):
        version, _, namespaced = KINDS[kind := thing["kind"]]
        params = {"fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {})
        made = self.request("POST", kind, json={"apiVersion": version} | thing, params=params).json()
        if not namespaced and not dry_run:
            self.global_objects.append((kind, name_of(made)))
        return made

    def patch(self, kind, name, patch):
        return self.request("PATCH", kind, name, json=patch, headers=MERGE).json()

    def delete(self, kind, name, **options):
        self.request(
            "DELETE", kind, name, may_be_missing=True, json={"propagationPolicy": "Background"} | options
        )


class Watcher:
    """Keeps a namespace's objects in `seen`, by kind and name. Its own writes show there at once."""

    def __init__(self, plane, namespace):
        connector = aiohttp.TCPConnector(ssl=plane.client_tls, limit=0)
        self.session = aiohttp.ClientSession(
            plane.url,
            connector=connector,
            headers={"Authorization": f"Bearer {plane.token}"},
            timeout=aiohttp.ClientTimeout(),
            read_bufsize=2**22,
        )
        self.namespace, self.listeners = namespace, []
        self.seen = {kind: {} for kind in ("Pod", "Job", "JobSet", "Workload", "LocalQueue")}
        self.deleted = set()

    async def call(self, method, kind, name="", body=None, headers=None):
        """The reply, or None where the object has gone or changed. Waits for an API server that is down."""
        while True:
            with suppress(aiohttp.ClientError):
                path = path_of(kind, self.namespace, name)
                async with self.session.request(method, path, json=body, headers=headers) as reply:
                    if reply.ok:
                        thing = await reply.json()
                        if method != "DELETE" and kind in self.seen:
                            self.remember(kind, thing)
                        return thing
                    if reply.status in (404, 409):
                        return None
                    if reply.status in (400, 422):
                        raise Refused(f"{method} {path}: {await reply.text()}")
            await asyncio.sleep(0.1)

    async def create(self, kind, metadata, **fields):
        thing = {"apiVersion": KINDS[kind][0], "kind": kind, "metadata": metadata, **fields}
        return await self.call("POST", kind, body=thing)

    async def patch(self, kind, thing, patch):
        return await self.call("PATCH", kind, name_of(thing), patch, MERGE)

    async def set_status(self, kind, thing, status):
        if status == thing.get("status"):
            return thing
        return await self.call("PUT", kind, f"{name_of(thing)}/status", thing | {"status": status})

    async def set_pod_status(self, pod, status):
        """Conditions are merged by type, so those of the scheduler and of a disruption stay."""
        if pod["metadata"]["uid"] not in self.deleted:
            await self.call("PATCH", "Pod", f"{name_of(pod)}/status", {"status": status}, STRATEGIC)

    async def delete(self, kind, thing, **options):
        options |= {"preconditions": {"uid": thing["metadata"]["uid"]}}
        await self.call("DELETE", kind, name_of(thing), {"propagationPolicy": "Background"} | options)

    def remember(self, kind, thing, gone=False):
        metadata, known = thing["metadata"], self.seen[kind].get(name_of(thing))
        if gone:
            self.deleted.add(metadata["uid"])
            if known and known["metadata"]["uid"] == metadata["uid"]:
                del self.seen[kind][name_of(thing)]
        elif metadata["uid"] in self.deleted or (known and version_of(known) >= version_of(thing)):
            return
        else:
            self.seen[kind][name_of(thing)] = thing
        for listener in self.listeners:
            listener(kind, thing, gone)

    async def watch(self, kind):
        path = path_of(kind, self.namespace)
        while True:
            with suppress(aiohttp.ClientError):
                async with self.session.get(path, raise_for_status=True) as reply:
                    listed = await reply.json()
                uids = {thing["metadata"]["uid"] for thing in listed["items"]}
                for thing in list(self.seen[kind].values()):
                    if thing["metadata"]["uid"] not in uids and version_of(thing) <= version_of(listed):
                        self.remember(kind, thing, gone=True)
                for thing in listed["items"]:
                    self.remember(kind, thing)
                params = {"watch": "true", "resourceVersion": version_of(listed)}
                async with self.session.get(path, params=params, raise_for_status=True) as reply:
                    async for line in reply.content:
                        if (event := json.loads(line))["type"] == "ERROR":
                            break
                        self.remember(kind, event["object"], gone=event["type"] == "DELETED")
            await asyncio.sleep(0.1)


class Refused(Exception):
    """The API server found a stand-in's request invalid."""


def version_of(thing):
    return int(thing["metadata"]["resourceVersion"])
