"""One pod's life on a node, with each container a process."""

import asyncio
import json
import re
from asyncio.subprocess import PIPE, STDOUT
from collections import namedtuple
from contextlib import suppress
from uuid import uuid4

from tests.standins.cluster.api import name_of, now, set_condition
from tests.standins.cluster.environment import Missing, expand, find_image, mount, relocate, variables
from tests.standins.cluster.init import launch
from tests.standins.cluster.logs import Log

Run = namedtuple("Run", "pod container image node argv env")
BACK_OFF = 0.5


class Container:
    def __init__(self, pod, spec, is_init):
        self.pod, self.spec, self.name, self.is_init = pod, spec, spec["name"], is_init
        self.is_sidecar = is_init and spec.get("restartPolicy") == "Always"
        self.folder = pod.folder / "containers" / self.name
        reason = "PodInitializing" if pod.spec.get("initContainers") else "ContainerCreating"
        self.state, self.last_state = {"waiting": {"reason": reason}}, {}
        self.logs, self.process, self.task, self.reason, self.id = [], None, None, None, None
        self.unblocks = asyncio.Event()  # the containers after this one may start

    @property
    def code(self):
        return self.state.get("terminated", {}).get("exitCode")

    def status(self):
        running = "running" in self.state
        status = {"name": self.name, "image": self.spec["image"], "imageID": "", "containerID": self.id}
        status |= {"state": self.state, "lastState": self.last_state, "started": running}
        ready = running if self.is_sidecar or not self.is_init else self.code == 0
        return status | {"ready": ready, "restartCount": max(0, len(self.logs) - 1)}

    def become(self, state, **details):
        self.state = {state: details}
        self.pod.changed.set()

    async def wait(self, reason, message):
        self.become("waiting", reason=reason, message=message)
        with suppress(TimeoutError):
            await asyncio.wait_for(self.pod.stopping.wait(), BACK_OFF)

    async def live(self):
        policy, name = "Always" if self.is_sidecar else self.pod.spec["restartPolicy"], self.spec["image"]
        pull_failed = False
        while not self.pod.stopping.is_set():
            if not (image := find_image(self.pod.agent.images, name)):
                why = f'failed to pull and unpack image "{name}": failed to resolve reference "{name}": not found'
                if pull_failed:
                    await self.wait(
                        "ImagePullBackOff", f'Back-off pulling image "{name}": ErrImagePull: {why}'
                    )
                else:
                    await self.wait("ErrImagePull", f"rpc error: code = NotFound desc = {why}")
                pull_failed = True
                continue
            try:
                await self.run(image)
            except Missing as error:
                await self.wait("CreateContainerConfigError", str(error))
                continue
            done = self.code == 0 and not self.is_sidecar and (self.is_init or policy == "OnFailure")
            if done or policy == "Never" or self.pod.stopping.is_set():
                break
            self.last_state = self.state
            await self.wait("CrashLoopBackOff", f"back-off restarting failed container={self.name}")
        self.unblocks.set()

    async def prepare(self, image):
        pod, agent = self.pod, self.pod.agent
        given = await variables(agent.api, pod.object, self.spec)
        places = await mount(agent.api, pod.object, self.spec, pod.folder / "volumes")
        places[self.spec["terminationMessagePath"]] = self.folder / "termination-log"
        for name in ("home", "tmp", "work"):
            (self.folder / name).mkdir(parents=True, exist_ok=True)
        (self.folder / "termination-log").write_bytes(b"")
        folder = image.folder or self.folder / "work"
        env = {"PATH": f"{folder}/bin:/usr/local/bin:/usr/bin:/bin", "HOSTNAME": pod.hostname}
        env |= {"HOME": str(self.folder / "home"), "TMPDIR": str(self.folder / "tmp")}
        env |= await pod.credentials(self.spec) | image.env
        command, args = (
            [expand(word, given) for word in self.spec.get(key, [])] for key in ("command", "args")
        )
        argv = (command or list(image.entrypoint)) + args
        run = Run(pod.name, self.name, self.spec["image"], pod.spec["nodeName"], argv, env | given)
        env |= {name: await pod.resolve(relocate(value, places)) for name, value in given.items()}
        self.place = {"env": env, "cwd": folder}  # for `kubectl exec`
        return run, launch([relocate(str(word), places) for word in image.command or argv], env, folder)

    async def run(self, image):
        run, (command, order) = await self.prepare(image)
        if self.pod.stopping.is_set():
            return
        self.process = process = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, stderr=STDOUT, start_new_session=True
        )
        try:
            if not self.pod.stopping.is_set():
                process.stdin.write(order)
            else:
                self.kill()
            self.pod.agent.runs.append(run)
            self.logs.append(log := Log())
            self.id, self.reason, started = f"containerd://{uuid4().hex}", None, now()
            self.become("running", startedAt=started)
            if self.is_sidecar:
                self.unblocks.set()
            await log.collect(process.stdout)
            code = await process.wait()
        finally:
            self.kill()
            await process.communicate()
            self.process = None
        message = (self.folder / "termination-log").read_bytes()[-4096:]
        if code and not message and self.spec["terminationMessagePolicy"] == "FallbackToLogsOnError":
            message = b"".join(entry.data for entry in log.files[-1][-80:])[-2048:]
        self.become(
            "terminated",
            exitCode=code,
            reason=self.reason or ("Error" if code else "Completed"),
            message=message.decode(errors="replace"),
            startedAt=started,
            finishedAt=now(),
            containerID=self.id,
        )

    def kill(self, reason=None):
        if self.process:
            self.reason = reason or self.reason
            self.process.stdin.close()

    async def stop(self, deadline):
        if self.process and not self.process.stdin.is_closing():
            self.process.stdin.write(b"\n")
        if self.task:
            await asyncio.wait([self.task], timeout=max(0, deadline - asyncio.get_running_loop().time()))
            self.kill()
            await self.task
        if "waiting" in self.state and (self.is_init or self.pod.is_initialized()):
            message = "The container could not be located when the pod was terminated"
            unknown = {"exitCode": 137, "reason": "ContainerStatusUnknown", "message": message}
            self.become("terminated", **self.last_state.get("terminated", unknown))


class Pod:
    def __init__(self, agent, pod):
        self.agent, self.object, self.name, self.spec = agent, pod, name_of(pod), pod["spec"]
        self.folder, self.hostname = (
            agent.folder / pod["metadata"]["uid"],
            self.spec.get("hostname", self.name),
        )
        self.inits = [Container(self, spec, True) for spec in self.spec.get("initContainers", [])]
        self.mains = [Container(self, spec, False) for spec in self.spec["containers"]]
        self.containers = {container.name: container for container in self.inits + self.mains}
        self.changed, self.stopping, self.deleted = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.status = {"phase": "Pending", "startTime": now(), "hostIP": "127.0.0.1", "podIP": "127.0.0.1"}
        self.grace, self.silent = self.spec["terminationGracePeriodSeconds"], False

    async def live(self):
        async with asyncio.TaskGroup() as tasks:
            reporting = tasks.create_task(self.report_changes())
            tasks.create_task(self.start(tasks))
            try:
                await asyncio.wait_for(self.stopping.wait(), self.spec.get("activeDeadlineSeconds"))
            except TimeoutError:
                self.fail("DeadlineExceeded", "Pod was active on the node longer than the specified deadline")
            limit = self.agent.settings.max_grace
            deadline = asyncio.get_running_loop().time() + min(
                self.grace, self.grace if limit is None else limit
            )
            await asyncio.gather(*(c.stop(deadline) for c in self.containers.values() if not c.is_sidecar))
            for sidecar in reversed([container for container in self.inits if container.is_sidecar]):
                await sidecar.stop(deadline)
            failed = "reason" in self.status or any(container.code != 0 for container in self.mains)
            self.status["phase"] = "Failed" if failed else "Succeeded"
            self.changed.set()
            await reporting
        await self.deleted.wait()
        if not self.silent:
            await self.agent.api.delete("Pod", self.object, gracePeriodSeconds=0)

    async def start(self, tasks):
        self.changed.set()
        for container in self.inits:
            container.task = tasks.create_task(container.live())
            await container.unblocks.wait()
            if self.stopping.is_set() or (container.code and not container.is_sidecar):
                break
        else:
            for container in self.mains:
                container.task = tasks.create_task(container.live())
            await asyncio.wait([container.task for container in self.mains])
        self.stopping.set()

    def is_initialized(self):
        return all(c.logs if c.is_sidecar else c.code == 0 for c in self.inits)

    def fail(self, reason, message):
        self.status |= {"reason": reason, "message": message}
        self.stopping.set()

    def vanish(self):
        """Ends the processes, and tells the API server nothing more."""
        self.silent = True
        self.stopping.set()
        self.deleted.set()
        for container in self.containers.values():
            container.kill()

    async def report_changes(self):
        status, ended = self.status, False
        while not ended:
            await self.changed.wait()
            self.changed.clear()
            ended = status["phase"] in ("Succeeded", "Failed")
            if not ended and all(container.logs for container in self.mains):
                status["phase"] = "Running"
            initialized = self.is_initialized()
            set_condition(
                status, "Initialized", initialized, "" if initialized else "ContainersNotInitialized"
            )
            ready = all(container.status()["ready"] for container in self.containers.values())
            why = {"Succeeded": "PodCompleted", "Failed": "PodFailed"}.get(
                status["phase"], "ContainersNotReady"
            )
            for kind in ("Ready", "ContainersReady"):
                set_condition(status, kind, ready, "" if ready else why)
            status["initContainerStatuses"] = [container.status() for container in self.inits]
            status["containerStatuses"] = [container.status() for container in self.mains]
            if not self.silent:
                await self.agent.api.set_pod_status(self.object, status)

    async def resolve(self, value):
        """Stand in for the cluster's DNS, in a variable that is a peer's HOST.SUBDOMAIN:PORT."""
        peer = re.fullmatch(rf"([\w-]+)-\d+\.{self.spec.get('subdomain')}(:\d+)", value)
        has_dns = not self.spec.get("hostNetwork") or self.spec["dnsPolicy"] == "ClusterFirstWithHostNet"
        is_known = peer and has_dns and await self.agent.api.call("GET", "Job", peer[1])
        return f"127.0.0.1{peer[2]}" if is_known else value

    async def credentials(self, container):
        """What stands in for the ServiceAccount's volume, whose real path is not ours to write."""
        agent, folder = self.agent, self.folder / "serviceaccount"
        env = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(agent.plane.port)}
        if not any(
            entry["name"].startswith("kube-api-access") for entry in container.get("volumeMounts", [])
        ):
            return env
        account, request = self.spec["serviceAccountName"], {"spec": {"expirationSeconds": 86400}}
        if not (reply := await agent.api.call("POST", "ServiceAccount", f"{account}/token", request)):
            raise Missing(f'serviceaccounts "{account}" not found')
        token, namespace = reply["status"]["token"], agent.api.namespace
        files = {"token": token, "namespace": namespace, "ca.crt": agent.plane.ca_file.read_text()}
        files["kubeconfig"] = json.dumps(
            agent.plane.kubeconfig(agent.settings.url_for_pods, token, namespace)
        )
        if not folder.exists():
            folder.mkdir()
            for name, text in files.items():
                (folder / name).write_text(text)
        return env | {"KUBECONFIG": str(folder / "kubeconfig")}
