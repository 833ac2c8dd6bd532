"""Stands in for the kubelets of all of a test's nodes."""

import asyncio
import json
from asyncio.subprocess import PIPE, STDOUT

from aiohttp import web

from tests.standins.cluster.api import MERGE, STRATEGIC, name_of, now
from tests.standins.cluster.environment import IDLE, SIDECARS, Image
from tests.standins.cluster.pod import Pod

GATE = "gke.io/topology-aware-auto-"
DISRUPTIONS = {
    "PreemptionByScheduler": "default-scheduler: preempting to accommodate a higher priority pod",
    "EvictionByEvictionAPI": "Eviction API: evicting",
    "DeletionByTaintManager": "Taint manager: deleting due to NoExecute taint",
    "DeletionByPodGC": "PodGC: node no longer exists",
    "TerminationByKubelet": "Pod was terminated in response to imminent node shutdown.",
}


class Agent:
    def __init__(self, plane, api, folder, spawn, settings):
        self.plane, self.api, self.folder, self.spawn, self.settings = plane, api, folder, spawn, settings
        self.images = {name: Image(command=IDLE) for name in SIDECARS}
        self.pods, self.runs, self.lost_nodes = {}, [], set()
        api.listeners.append(self.notice)

    def notice(self, kind, thing, gone):
        if kind != "Pod":
            return
        metadata, spec = thing["metadata"], thing["spec"]
        pod = self.pods.get(metadata["uid"])
        if gone:
            if pod:
                pod.vanish()
            return
        gates = spec.get("schedulingGates", [])
        if self.settings.lift_gates and gates != (
            kept := [g for g in gates if not g["name"].startswith(GATE)]
        ):
            self.spawn(self.api.patch("Pod", thing, {"spec": {"schedulingGates": kept}}))
        if not pod and "nodeName" in spec and spec["nodeName"] not in self.lost_nodes:
            pod = self.pods[metadata["uid"]] = Pod(self, thing)
            self.spawn(pod.live())
        if pod and "deletionTimestamp" in metadata and not pod.deleted.is_set():
            pod.grace = metadata["deletionGracePeriodSeconds"]
            pod.stopping.set()
            pod.deleted.set()

    def find(self, pod):
        return {known.name: known for known in self.pods.values()}[name_of(pod)]

    def container(self, pod, name):
        pod = self.find(pod)
        return pod.containers[name] if name else pod.mains[0]

    def containers(self):
        return [container for pod in list(self.pods.values()) for container in pod.containers.values()]

    async def serve_log(self, request):
        name, container = request.match_info["pod"], request.match_info["container"]
        pod = {known.name: known for known in self.pods.values()}.get(name)
        if pod and pod.spec["nodeName"] in self.lost_nodes:
            request.transport.abort()
        if not pod or pod.silent:
            return web.Response(status=404, text=f'pod "{name}" does not exist')
        found, subject = pod.containers[container], f'container "{container}" in pod "{name}"'
        if request.query.get("previous") == "true":
            if not found.last_state:
                return web.Response(status=400, text=f"previous terminated {subject} not found")
            return await found.logs[-1 if "waiting" in found.state else -2].serve(request)
        if not found.logs:
            reason = found.state.get("waiting", {}).get("reason")
            state = f"waiting to start: {reason}" if reason else "terminated"
            return web.Response(status=400, text=f"{subject} is {state}")
        return await found.logs[-1].serve(request)

    async def serve_exec(self, request):
        """Run a command in a container, with no terminal. It gets all its input before it answers."""
        pod = {known.name: known for known in self.pods.values()}[request.match_info["pod"]]
        container = pod.containers[request.match_info["container"]]
        if not container.process:
            return web.Response(status=404, text="container not found")
        socket, given = web.WebSocketResponse(protocols=["v5.channel.k8s.io"]), b""
        await socket.prepare(request)
        # A message starts with its channel: 0 is stdin, 1 stdout, 3 the status, and 255 closes one.
        while request.query.get("input") == "1" and (data := await socket.receive_bytes())[0] != 255:
            given += data[1:]
        process = await asyncio.create_subprocess_exec(
            *request.query.getall("command"), stdin=PIPE, stdout=PIPE, stderr=STDOUT, **container.place
        )
        await socket.send_bytes(b"\1" + (await process.communicate(given))[0])
        status = "Failure" if process.returncode else "Success"
        await socket.send_bytes(b"\3" + json.dumps({"status": status}).encode())
        await socket.close()
        return socket

    async def drop_log_streams(self, cleanly):
        for container in self.containers():
            for log in container.logs:
                log.drop_streams(cleanly)

    async def rotate_log(self, pod, container):
        self.container(pod, container).logs[-1].rotate()

    async def hold_log(self, pod, held):
        flowing = self.container(pod, None).logs[-1].flowing
        flowing.clear() if held else flowing.set()

    async def oom_kill(self, pod, container):
        self.container(pod, container).kill("OOMKilled")

    async def disrupt(self, pod, reason, /, **status):
        target = {"type": "DisruptionTarget", "status": "True", "lastTransitionTime": now()}
        target |= {"reason": reason, "message": DISRUPTIONS[reason]}
        await self.api.set_pod_status(pod.object, {"conditions": [target], **status})

    async def preempt(self, pod, reason):
        await self.disrupt(pod := self.find(pod), reason)
        if reason == "TerminationByKubelet":
            pod.fail("Terminated", DISRUPTIONS[reason])
        else:
            await self.api.delete("Pod", pod.object)

    async def evict_pod(self, pod, message):
        (pod := self.find(pod)).vanish()
        unknown = {"state": {"terminated": {"exitCode": 137, "reason": "ContainerStatusUnknown"}}}
        statuses = [container.status() | unknown | {"ready": False} for container in pod.mains]
        status = {"phase": "Failed", "reason": "Evicted", "message": message, "containerStatuses": statuses}
        if "low on resource" in message:
            await self.disrupt(pod, "TerminationByKubelet", **status)
        else:  # past a limit of its own
            await self.api.set_pod_status(pod.object, status)

    async def remove_pod(self, pod):
        pod = self.find(pod)
        await self.api.call("PATCH", "Pod", pod.name, {"metadata": {"finalizers": None}}, MERGE)
        await self.api.delete("Pod", pod.object, gracePeriodSeconds=0)
        pod.vanish()

    async def lose_node(self, node):
        self.lost_nodes.add(node)
        pods = [pod for pod in self.pods.values() if pod.spec["nodeName"] == node]
        for pod in pods:
            for log in [log for container in pod.containers.values() for log in container.logs]:
                log.drop_streams(cleanly=False)
            pod.vanish()
        ready = {"type": "Ready", "lastTransitionTime": now()}
        unknown = {"status": "Unknown", "reason": "NodeStatusUnknown"}
        unknown["message"] = "Kubelet stopped posting node status."
        await self.api.call(
            "PATCH", "Node", f"{node}/status", {"status": {"conditions": [ready | unknown]}}, STRATEGIC
        )
        taints = [{"key": "node.kubernetes.io/unreachable", "effect": e} for e in ("NoSchedule", "NoExecute")]
        await self.api.patch("Node", node, {"spec": {"taints": taints}})
        active = [pod for pod in pods if self.is_active(pod)]
        for pod in active:
            await self.api.set_pod_status(pod.object, {"conditions": [ready | {"status": "False"}]})
        return pods

    def is_active(self, pod):
        seen = self.api.seen["Pod"].get(pod.name)
        return seen and seen["status"]["phase"] in ("Pending", "Running")

    async def remove_node(self, node):
        pods = await self.lose_node(node)
        await self.api.call("DELETE", "Node", node)
        for pod in pods:
            if self.is_active(pod):
                await self.disrupt(pod, "DeletionByPodGC", phase="Failed")
            await self.api.delete("Pod", pod.object, gracePeriodSeconds=0)

    async def stop(self):
        self.api.listeners.remove(self.notice)
        for pod in self.pods.values():
            pod.vanish()
        if running := [container.task for container in self.containers() if container.process]:
            await asyncio.wait(running)
