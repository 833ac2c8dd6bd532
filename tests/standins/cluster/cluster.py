"""What a test holds. The package's docstring describes it."""

import asyncio
import json
import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from uuid import uuid4

from tests.helpers import wait_for
from tests.programs import program
from tests.standins.cluster import jobset, nodes
from tests.standins.cluster.agent import Agent
from tests.standins.cluster.api import Admin, Watcher, name_of
from tests.standins.cluster.environment import Image
from tests.standins.cluster.kueue import BUSY, CLUSTER_QUEUE, Kueue
from tests.standins.cluster.proxy import Proxy
from tests.standins.cluster.webhook import COVERED

MADE_BY_WORKLOADS = [
    "JobSet",
    "Job",
    "Pod",
    "Workload",
    "Service",
    "Secret",
    "ConfigMap",
    "PersistentVolumeClaim",
]


class Cluster(Admin):
    queue = "multislice-queue"
    max_grace = None
    lift_gates = True

    def __init__(self, plane, background, folder):
        super().__init__(plane.api, f"test-{uuid4().hex[:8]}")
        self.plane, self.background, self.folder = plane, background, folder
        self.url, self.ca_file, self.token = plane.url, plane.ca_file, plane.token
        self.url_for_pods = self.url
        self.published_crds, self.restart_api_server = plane.published_crds, plane.restart_api_server
        self.tasks, self.crashes, self.node_count = set(), [], 0
        self.write_kubeconfig(self, "kubeconfig")
        self.create({"kind": "Namespace", "metadata": {"name": self.namespace, "labels": COVERED}})
        self.global_objects.clear()
        self.add_queue(self.queue)
        self.set_flavors("default")
        background.run(self.start())
        wait_for(lambda: self.get("ServiceAccount", "default"), "the controller manager")

    def write_kubeconfig(self, server, name):
        server.kubeconfig = self.plane.kubeconfig(server.url, self.token, self.namespace)
        server.kubeconfig_file = self.folder / name
        server.kubeconfig_file.write_text(json.dumps(server.kubeconfig))

    def kubectl_env(self, context):
        """The environment of a person for whom `gcloud` has named this cluster so."""
        config = self.kubeconfig | {"contexts": [self.kubeconfig["contexts"][0] | {"name": context}]}
        (file := self.folder / "kubectl-config").write_text(json.dumps(config | {"current-context": ""}))
        path = f"{Path(program('kubectl')).parent}:{os.environ['PATH']}"
        return {"KUBECONFIG": str(file), "HOME": str(self.folder), "PATH": path}

    async def start(self):
        self.watcher, self.turn = Watcher(self.plane, self.namespace), asyncio.Lock()
        self.agent = self.background.agent = Agent(self.plane, self.watcher, self.folder, self.spawn, self)
        self.runs, self.kueue, self.changed = self.agent.runs, Kueue(self.watcher), asyncio.Event()
        self.watcher.listeners.append(lambda kind, *_: kind == "Pod" or self.changed.set())
        for kind in self.watcher.seen:
            self.spawn(self.watcher.watch(kind))
        self.spawn(self.control())

    def spawn(self, coroutine):
        def finished(task):
            self.tasks.remove(task)
            if not task.cancelled() and task.exception():
                self.crashes.append(task.exception())

        self.tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(finished)

    async def control(self):
        """Reconciles on every change, and every so often for what time alone changes."""
        jobsets = self.watcher.seen["JobSet"]
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(0.5):
                    await self.changed.wait()
            self.changed.clear()
            for name in list(jobsets):
                async with self.turn:
                    for reconcile in (
                        self.kueue.reconcile,
                        lambda found: jobset.reconcile(self.watcher, found),
                    ):
                        if name in jobsets and "deletionTimestamp" not in jobsets[name]["metadata"]:
                            await reconcile(jobsets[name])

    async def stop(self):
        await self.agent.stop()
        self.watcher.listeners.clear()
        for task in self.tasks:
            task.cancel()
        await asyncio.gather(*self.tasks, return_exceptions=True)
        await self.watcher.session.close()
        if "proxy" in vars(self):
            await self.proxy.stop()

    def close(self):
        self.background.run(self.stop())
        # The namespace takes seconds to go, and until then its pods could take the next test's nodes.
        self.delete("Namespace", self.namespace)
        for kind in ("JobSet", "Job", "Pod"):
            for thing in self.list(kind):  # one request for hundreds can outlast the server's time limit
                self.delete(kind, thing, gracePeriodSeconds=0)
        for kind, name in self.global_objects:
            self.delete(kind, name)
        if self.crashes:
            raise ExceptionGroup("a stand-in of the test cluster crashed", self.crashes)

    @cached_property
    def proxy(self):
        proxy = Proxy(self.plane, self.background.loop)
        self.background.run(proxy.start())
        self.write_kubeconfig(proxy, "proxy-kubeconfig")
        return proxy

    def logs(self, pod, container=None, **params):
        params |= {"container": container} if container else {}
        return self.request("GET", "Pod", f"{name_of(pod)}/log", params=params).content

    def wait_for_pods(self, count=1, phase="Running", labels=""):
        def found():
            assert not self.crashes
            pods = [pod for pod in self.list("Pod", labels) if pod["status"]["phase"] == phase]
            return len(pods) >= count and pods

        return wait_for(found, f"{count} pods to be {phase}")

    def token_for(self, service_account):
        return self.request("POST", "ServiceAccount", f"{service_account}/token", json={}).json()["status"][
            "token"
        ]

    def leftovers(self):
        objects = [f"{kind}/{name_of(thing)}" for kind in MADE_BY_WORKLOADS for thing in self.list(kind)]
        return objects + [f"process {c.pod.name}/{c.name}" for c in self.agent.containers() if c.process]

    def add_nodes(self, accelerator, count=1, pool=None, labels=None, topology=None):
        hosts, standard, resources = nodes.hardware(accelerator, topology)
        pool, names = pool or f"{accelerator}-np{self.node_count}", []
        for group in range(count):
            own_pool = f"{pool}-{group}" if count > 1 and "google.com/tpu" in resources else pool
            for _ in range(hosts):
                names.append(name := f"gke-{self.namespace}-{self.node_count}")
                self.node_count += 1
                all_labels = standard | {nodes.POOL: own_pool} | (labels or {})
                self.create(nodes.node(name, all_labels, resources, self.background.port))
        return names

    def add_node(self, resources, labels=None):
        name, self.node_count = f"node-{self.namespace}-{self.node_count}", self.node_count + 1
        self.create(nodes.node(name, labels or {}, {"cpu": "64"} | resources, self.background.port))
        return name

    def remove_nodes(self, pool):
        for node in self.list("Node", f"{nodes.POOL}={pool}"):
            self.remove_node(node)

    def add_image(self, name, folder=None, command=None, entrypoint=(), env=None):
        self.agent.images[name] = Image(folder and Path(folder), command, list(entrypoint), env or {})

    def add_queue(self, name):
        self.create(
            {"kind": "LocalQueue", "metadata": {"name": name}, "spec": {"clusterQueue": CLUSTER_QUEUE}}
        )

    def set_flavors(self, *names):
        spec = {"resourceGroups": [{"flavors": [{"name": name} for name in names]}]}
        if self.get("ClusterQueue", CLUSTER_QUEUE):
            self.patch("ClusterQueue", CLUSTER_QUEUE, {"spec": spec})
        else:
            self.create({"kind": "ClusterQueue", "metadata": {"name": CLUSTER_QUEUE}, "spec": spec})

    def set_quota(self, quota, queue=queue):
        self.kueue.quotas[queue] = quota
        if not self.get("LocalQueue", queue):
            self.add_queue(queue)

    def hold(self, message=BUSY):
        self.kueue.held = message

    def admit(self):
        self.kueue.held = None
        self.background.loop.call_soon_threadsafe(self.changed.set)

    def evict(self, jobset, reason="Preempted"):
        async def evict(found):
            async with self.turn:
                self.kueue.held = self.kueue.held or BUSY
                return await self.kueue.evict(found, reason)

        assert self.background.run(evict(self.get("JobSet", jobset))), "only what is admitted can be evicted"

    def oom_kill(self, pod, container=None):
        self.background.run(self.agent.oom_kill(pod, container))

    def preempt(self, pod, reason="PreemptionByScheduler"):
        self.background.run(self.agent.preempt(pod, reason))

    def evict_pod(self, pod, message):
        self.background.run(self.agent.evict_pod(pod, message))

    def remove_pod(self, pod):
        self.background.run(self.agent.remove_pod(pod))

    def lose_node(self, node):
        self.background.run(self.agent.lose_node(name_of(node)))

    def remove_node(self, node):
        self.background.run(self.agent.remove_node(name_of(node)))

    def drop_log_streams(self, cleanly=True):
        self.background.run(self.agent.drop_log_streams(cleanly))

    def rotate_log(self, pod, container=None):
        self.background.run(self.agent.rotate_log(pod, container))

    def hold_log(self, pod, held=True):
        self.background.run(self.agent.hold_log(pod, held))
