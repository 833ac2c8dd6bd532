"""TPU VMs: a workload is one queued resource, with a node for each slice."""

import asyncio
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from seatrial.backends.base import Finding, Request, Resource
from seatrial.backends.google import GoogleError
from seatrial.backends.vms.provider import (
    SITE,
    Json,
    NotReady,
    Provider,
    Queued,
    failure,
    labels_of,
    longest_run,
    lost,
    machine_of,
    metadata_of,
    resource_in,
    with_key,
)
from seatrial.backends.vms.ssh import Login, Machine
from seatrial.backends.vms.target import TpuVms
from seatrial.spec.errors import InfraError
from seatrial.spec.test import Test
from seatrial.spec.workload import Workload

# So that `queue_timeout`, whose result names the reason for the wait, passes first.
QUEUE_MARGIN = timedelta(minutes=1)
_QUEUED = {
    "CREATING": "Google is checking the request",
    "ACCEPTED": "the request is in Google's queue",
    "WAITING_FOR_RESOURCES": "the zone has no free TPUs of this kind",
    "PROVISIONING": "the VMs are being made",
}
_WORKLOAD_NAME = re.compile(r"[a-z0-9-]+-[0-9a-f]{10}-\d+")
_ENDED = ("SUSPENDING", "SUSPENDED", "DELETING")
_NODE_ENDED = ("PREEMPTED", "TERMINATED", "DELETING", "STOPPING", "STOPPED", "HIDING", "HIDDEN")


class Tpus(Provider[TpuVms]):
    api_name, role = "Cloud TPU API", "roles/tpu.admin"
    # As xlml does. v2 lacks `guaranteed.reserved`.
    host, version, zones = "tpu.googleapis.com", "v2alpha1", "locations"

    def render(self, workload: Workload, key: str) -> Request:
        target, test = self._target, workload.test
        network: Json = {"network": target.network, "enableExternalIps": target.external_ips}
        node: Json = {
            "acceleratorType": _accelerator_type(test),
            "runtimeVersion": target.options_for(test).runtime_version,
            "description": f"{workload.suite}/{test.id}",
            "networkConfig": network | ({"subnetwork": target.subnetwork} if target.subnetwork else {}),
            "labels": labels_of(workload),
            "metadata": metadata_of(workload, key),
        }
        if target.service_account:
            node["serviceAccount"] = {"email": target.service_account}
        spec: Json = {"parent": self._zone, "node": node}
        if test.replicas > 1:
            spec["multiNodeParams"] = {"nodeCount": test.replicas, "nodeIdPrefix": workload.name}
        else:
            spec["nodeId"] = workload.name
        deadline = workload.created_at + test.queue_timeout + QUEUE_MARGIN
        body: Json = {
            "tpu": {"nodeSpec": [spec]},
            "queueingPolicy": {"validUntilTime": f"{deadline.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"},
        }
        if target.billing == "spot":
            body["spot"] = {}
        elif target.billing == "flex_start":
            body["provisioningModel"] = "FLEX_START"
            body["runDuration"] = {"maxRunDuration": f"{longest_run(workload)}s"}
        elif target.billing == "reserved":
            body["guaranteed"] = {"reserved": True}
            node["schedulingConfig"] = {"reserved": True}
            if name := target.reservation:
                body["reservationName"] = name if "/" in name else f"{self._zone}/reservations/{name}"
        return body

    async def request(self, workload: Workload, login: Login) -> None:
        body = self.render(workload, login.line)
        await self._api.create(self._path(workload.name), body, queuedResourceId=workload.name)

    async def machines(self, workload: Workload, login: Login) -> list[Machine]:
        name, slices = workload.name, workload.test.replicas
        created = await self._api.created(self._path(name))
        if not (queued := await self._api.find(self._path(name))):
            raise lost(name) if created else Queued(_QUEUED["CREATING"])
        state = queued.get("state", {})
        word = state.get("state", "CREATING")
        if word == "FAILED":
            error = state.get("failedData", {}).get("error", {})
            if datetime.now(UTC) > workload.created_at + workload.test.queue_timeout:
                raise Queued(error.get("message", "the request ran out in Google's queue"))
            raise failure(error)
        if word in _ENDED:
            raise self._ended(name, word, state.get("stateInitiator") == "SERVICE")
        if word != "ACTIVE":
            raise Queued(f"{_QUEUED.get(word, 'the request is not ready')} ({word})")
        nodes = [f"{name}-{index}" for index in range(slices)] if slices > 1 else [name]
        found = await asyncio.gather(*(self._workers(node, login) for node in nodes), return_exceptions=True)
        # A slice that is lost matters more than one that is not ready.
        errors = [each for each in found if isinstance(each, BaseException)]
        if errors:
            raise min(errors, key=lambda error: isinstance(error, NotReady))
        return [machine for each in found if isinstance(each, list) for machine in each]

    async def _workers(self, name: str, login: Login) -> list[Machine]:
        path = f"{self._zone}/nodes/{name}"
        if not (node := await self._api.find(path)):
            raise lost(name)
        state, endpoints = node.get("state"), node.get("networkEndpoints", [])
        if state in _NODE_ENDED:
            raise self._ended(name, state, state == "PREEMPTED")
        if state != "READY" or not endpoints:
            raise NotReady(f"node {name} is {state}")
        if (metadata := with_key(node.get("metadata", {}), login)) != node.get("metadata"):
            await self._set_metadata(path, metadata)
        try:
            reply = await self._api.call("POST", f"{path}:getGuestAttributes", json={})
        except GoogleError as error:
            if error.status not in (400, 404):
                raise
            raise NotReady(f"its guest attributes cannot be read: {error.detail}") from None
        attributes = reply.get("guestAttributes", [])
        if len(attributes) != len(endpoints):
            raise NotReady("not all workers have host keys in their guest attributes")
        external = self._target.connect_by == "external"
        return [
            machine_of(
                endpoint.get("accessConfig", {}).get("externalIp") if external else endpoint.get("ipAddress"),
                endpoint.get("ipAddress"),
                each.get("queryValue", {}).get("items", []),
            )
            for endpoint, each in zip(endpoints, attributes, strict=True)
        ]

    async def _set_metadata(self, path: str, metadata: dict[str, str]) -> None:
        try:
            request = {"params": {"updateMask": "metadata"}, "json": {"metadata": metadata}}
            error = await self._api.finish(await self._api.call("PATCH", path, **request), 300)
        except GoogleError as refused:
            if refused.status not in (400, 404, 409):  # the node is busy, or has just gone
                raise
            error = {"message": refused.detail}
        if error:
            raise NotReady(f"a key could not be added: {error.get('message')}")

    def _ended(self, name: str, state: str, by_google: bool) -> InfraError:
        if by_google and (self._target.billing == "spot" or state == "PREEMPTED"):
            return InfraError(f"TPU {name} was preempted", "preempted", retry=True)
        return InfraError(f"TPU {name} was taken away: it is {state}", "node_lost", retry=True)

    async def delete(self, name: str, login: Login) -> None:
        await self._api.remove(self._path(name), force="true")

    async def owned(self) -> list[Resource]:
        resources = []
        for queued in await self._api.list(f"{self._zone}/queuedResources", "queuedResources"):
            name, node = queued["name"].rpartition("/")[2], _node_in(queued)
            # Google does not promise that a listing holds all that was asked for.
            if not (node.get("labels") and node.get("metadata")) and _WORKLOAD_NAME.fullmatch(name):
                node = _node_in(await self._api.find(self._path(name)) or {})
            resource = resource_in(node.get("metadata", {}))
            if resource and resource.name == name and node.get("labels", {}).get(SITE) == self._site:
                resources.append(resource)
        return resources

    async def _check_hardware(self, workloads: Sequence[Workload]) -> list[Finding]:
        tests = [workload.test for workload in workloads]
        wanted = {
            ("accelerator type", f"{self._zone}/acceleratorTypes/{_accelerator_type(test)}") for test in tests
        }
        runtimes = {self._target.options_for(test).runtime_version for test in tests}
        wanted |= {("runtime version", f"{self._zone}/runtimeVersions/{runtime}") for runtime in runtimes}
        return await self._check_new_vms(wanted)

    def _path(self, name: str) -> str:
        return f"{self._zone}/queuedResources/{name}"


def _node_in(queued: Json) -> Json:
    return dict((queued.get("tpu", {}).get("nodeSpec") or [{}])[0].get("node", {}))


def _accelerator_type(test: Test) -> str:
    """Return the API's name for a test's slice. The API chooses how many hosts that has."""
    return (test.accelerator or "").removesuffix("-1host")
