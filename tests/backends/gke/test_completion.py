"""Who is blamed when a running workload ends."""

import asyncio
import time
from datetime import timedelta

import pytest

from seatrial import LogPattern
from seatrial.backends.kubernetes import completion
from seatrial.backends.kubernetes.manifests import labels
from seatrial.backends.kubernetes.watch import ObjectCache
from seatrial.spec.events import HostExit, Interrupted, Output, Started, Waiting
from seatrial.spec.options import GkeOptions
from tests.backends.contract import codes, follow, only, printed, until
from tests.backends.gke.on_cluster import IMAGE, OnCluster, ruling, verdict
from tests.standins.cluster.api import now

USING = "Container jax-tpu was using 400Gi, request is 0, has larger consumption."
PASSED = ("passed", None, False)


def cursors_of(events):
    return {output.log: output.cursor for output in only(Output, events)}


async def next_second():
    """Kubernetes keeps times in whole seconds."""
    await asyncio.sleep(1.01 - time.time() % 1)


class TestEnding(OnCluster):
    @pytest.fixture
    def running(self, start, follow):
        async def running(script, hosts=1, **fields):
            workload = await start(f"echo up\n{script}", hosts=hosts, **fields)
            follower = follow(workload)
            await follower.sees(lambda events: printed(events).count(b"up\n") == hosts)
            return workload, follower, await self.pods(hosts)

        return running

    async def has(self, name, kind):
        def found():
            conditions = self.cluster.get("JobSet", name).get("status", {}).get("conditions", [])
            return any(c["type"] == kind and c["status"] == "True" for c in conditions)

        await until(found, f"the JobSet to be {kind}")

    async def test_out_of_memory_is_the_tests_own(self, cluster, running):
        workload, follower, pods = await running("sleep 300", hosts=2)
        cluster.oom_kill(pods[1])
        events = await follower.end
        assert verdict(workload, events) == ("failed", "out_of_memory", False)
        assert ruling(workload, events).headline == "host 1: exited 137: out of memory"

    @pytest.mark.slow
    @pytest.mark.parametrize(
        ("message", "expected"),
        [
            (f"The node was low on resource: memory. {USING}", ("failed", "out_of_memory", False)),
            ('Usage of EmptyDir volume "dshm" exceeds the limit "1Gi". ', ("failed", "out_of_memory", False)),
            (f"The node was low on resource: ephemeral-storage. {USING}", ("error", "preempted", True)),
        ],
    )
    async def test_an_eviction_for_the_memory_it_took_is_its_own_too(
        self, cluster, running, message, expected
    ):
        workload, follower, pods = await running("sleep 300")
        cluster.evict_pod(pods[0], message)
        events = await follower.end
        assert verdict(workload, events) == expected
        assert ruling(workload, events).headline.startswith("the disk is full for pod") == (
            "storage" in message
        )

    @pytest.mark.slow
    async def test_a_pod_that_is_slow_to_leave_has_not_failed_by_itself(self, cluster, running, monkeypatch):
        monkeypatch.setattr(completion, "SETTLE_SECONDS", 3)
        workload, follower, [pod] = await running("sleep 300")
        name = pod["metadata"]["name"]
        cluster.background.loop.call_soon_threadsafe(
            cluster.agent.find(name).vanish
        )  # the test is its kubelet
        cluster.delete("Pod", name)
        status = pod["status"]["containerStatuses"][0]
        ended = {"exitCode": 143, "finishedAt": now(), **status["state"]["running"]}
        exited = {"phase": "Failed", "containerStatuses": [status | {"state": {"terminated": ended}}]}
        await next_second()
        cluster.patch("Pod", f"{name}/status", {"status": exited})
        cluster.delete("Pod", name, gracePeriodSeconds=0)
        assert verdict(workload, await follower.end) == ("error", "node_lost", True)

    @pytest.mark.parametrize(
        "reason", ["PreemptionByScheduler", pytest.param("TerminationByKubelet", marks=pytest.mark.slow)]
    )
    async def test_a_preempted_pod_is_blamed_and_not_its_siblings_error(self, cluster, running, gate, reason):
        script = f"trap 'touch {gate.path}; exit 0' TERM\n{gate.wait}\nexit 1"
        workload, follower, pods = await running(script, hosts=2)
        cluster.preempt(pods[1], reason)
        events = await follower.end
        assert verdict(workload, events) == ("error", "preempted", True)
        assert reason in events[-1].message

    @pytest.fixture
    def fragile_and_stubborn(self, cluster, start, gate, sleepers):
        """Host 0 exits 3 at the gate, and host 1 outlasts SIGTERM."""

        async def run(**fields):
            cluster.max_grace = 100
            first = f"if [ $SEATRIAL_HOST_INDEX = 0 ]; then {gate.wait}; exit 3; fi"
            workload = await start(f"{first}\ntrap '' TERM\n{sleepers.command}", hosts=2, **fields)
            await sleepers.reach(1)
            return workload, await self.pods(2)

        return run

    @pytest.mark.slow
    async def test_a_late_follower_blames_the_pod_that_was_taken(
        self, cluster, backend, fragile_and_stubborn, gate
    ):
        # With restarts, a Job leaves the other pods alone until a deleted one has ended.
        workload, pods = await fragile_and_stubborn(options=GkeOptions(max_restarts=1))
        cluster.delete("Pod", pods[1]["metadata"]["name"])
        await next_second()
        gate.open()
        await self.pods(1, "Failed")
        assert verdict(workload, await follow(backend, workload)) == ("error", "node_lost", True)

    async def test_a_pass_has_its_log_when_the_pod_watch_is_behind(
        self, cluster, backend, start, monkeypatch
    ):
        workload = await start("echo done")
        await until(lambda: cluster.list("JobSet")[0].get("status", {}).get("terminalState"), "its end")
        refresh = ObjectCache.refresh

        async def before_the_pods_existed(cache, kube):
            await refresh(cache, kube)
            cache._objects["Pod"].clear()
            cache.stale = False
            monkeypatch.setattr(ObjectCache, "refresh", refresh)

        monkeypatch.setattr(ObjectCache, "refresh", before_the_pods_existed)
        events = await follow(backend, workload)
        assert (verdict(workload, events), printed(events)) == (PASSED, b"done\n")

    @pytest.mark.slow
    @pytest.mark.parametrize("while_listing", [False, True])
    async def test_a_failure_that_the_watch_missed_comes_before_the_removals_that_it_caused(
        self, cluster, backend, fragile_and_stubborn, gate, monkeypatch, while_listing
    ):
        workload, pods = await fragile_and_stubborn()
        gate.open()
        [failed] = await self.pods(1, "Failed")
        # The watch's first event: the other pod's deletion, in the same second.
        removed = pods[1]
        stamp = failed["status"]["containerStatuses"][0]["state"]["terminated"]["finishedAt"]
        removed["metadata"]["deletionTimestamp"] = stamp
        removed["metadata"]["resourceVersion"] = str(2**62)
        refresh = ObjectCache.refresh

        async def after_the_event(cache, kube):
            monkeypatch.setattr(ObjectCache, "refresh", refresh)
            if while_listing:
                asyncio.get_running_loop().call_soon(cache.update, "Pod", removed)
            else:
                cache.update("Pod", removed)
            await refresh(cache, kube)

        monkeypatch.setattr(ObjectCache, "refresh", after_the_event)
        events = await follow(backend, workload)
        assert (verdict(workload, events), codes(events)) == (("failed", "code", False), {0: 3})

    @pytest.mark.slow
    async def test_a_pod_removed_while_the_jobset_stays_active(self, cluster, backend, running):
        workload, follower, pods = await running("sleep 300", hosts=2)
        cluster.remove_pod(pods[1])
        events = await follower.end
        assert verdict(workload, events) == ("error", "node_lost", True)
        assert pods[1]["metadata"]["name"] in events[-1].message
        assert not cluster.get("JobSet", workload.name)["status"].get("terminalState")
        await self.pods(2)
        assert (await follow(backend, workload, cursors_of(events)))[-1].retry

    async def test_an_eviction_is_told_though_kueue_admits_again_at_once(self, cluster, running):
        workload, follower, _ = await running("trap 'exit 0' TERM; sleep 300 & wait")
        cluster.evict(workload.name)
        cluster.admit()
        events = await follower.end
        assert verdict(workload, events) == ("error", "preempted", True)
        assert not only(HostExit, events)

    @pytest.mark.slow
    async def test_an_old_failed_pod_beside_a_new_successful_one(self, cluster, backend, start):
        cluster.hold()
        workload = await start("echo second")
        [job] = await until(lambda: cluster.list("Job"), "the Job")
        template = job["spec"]["template"]
        marks = {
            key: value for key, value in template["metadata"]["labels"].items() if "controller" not in key
        }
        metadata = {"name": "old", "labels": marks | {labels.COMPLETION_INDEX: "0"}}
        cluster.create(
            {"kind": "Pod", "metadata": metadata, "spec": template["spec"] | {"schedulerName": "none"}}
        )
        now = cluster.get("Pod", "old")["metadata"]["creationTimestamp"]
        state = {"terminated": {"exitCode": 1, "startedAt": now, "finishedAt": now}}
        status = {"phase": "Failed", "containerStatuses": [{"name": "jax-tpu", "state": state}]}
        cluster.patch("Pod", "old/status", {"status": status})
        cluster.admit()
        await self.has(workload.name, "Completed")
        assert sorted(pod["status"]["phase"] for pod in cluster.list("Pod")) == ["Failed", "Succeeded"]
        events = await follow(backend, workload)
        assert (verdict(workload, events), printed(events)) == (PASSED, b"second\n")

    async def test_an_allowed_restart_is_waiting_and_a_second_start(self, running, gate, tmp_path):
        script = f"[ -e {tmp_path}/once ] || {{ {gate.wait}; touch {tmp_path}/once; exit 42; }}"
        workload, follower, _ = await running(script, options=GkeOptions(max_restarts=1))
        gate.open()
        events = await follower.end
        kinds = [type(event) for event in only(Waiting | Started | HostExit, events)]
        assert kinds[kinds.index(Started) + 1] is Waiting and kinds[-2:] == [Started, HostExit]
        assert (verdict(workload, events), len(cursors_of(events))) == (PASSED, 2)

    @pytest.mark.slow
    async def test_pods_that_are_gone_leave_a_true_verdict(self, cluster, backend, start):
        passed = await start("true")
        measured = await start("echo loss 1", metrics=[LogPattern(r"loss (?P<loss>\d)")])
        failed = await start("exit 3")
        for workload, kind in ((passed, "Completed"), (measured, "Completed"), (failed, "Failed")):
            await self.has(workload.name, kind)
        cluster.delete("Pod", "")
        await until(lambda: not cluster.list("Pod"), "the pods to go")
        assert verdict(passed, await follow(backend, passed)) == PASSED
        assert "log, which is not whole" in (await follow(backend, measured))[-1].message
        assert verdict(failed, await follow(backend, failed)) == ("error", "node_lost", True)

    @pytest.mark.slow
    async def test_the_clusters_own_deadline_is_a_timeout(self, cluster, running):
        workload, follower, _ = await running("sleep 300", timeout=timedelta(seconds=1))
        [started], [job] = only(Started, follower.events), cluster.list("Job")
        await follower.sees(
            lambda events: getattr(events[-1], "at", started.at) > started.at + workload.test.timeout
        )
        cluster.patch("Job", job["metadata"]["name"], {"spec": {"activeDeadlineSeconds": 1}})
        assert [exit.reason for exit in only(HostExit, await follower.end)] == ["deadline"]

    async def test_pathways_workers_are_logged_and_decide_nothing(self, cluster, start, follow, gate):
        cluster.add_nodes("n2-standard-64-1", pool="cpu-np")
        cluster.add_image("us-docker.pkg.dev/cloud-tpu-v2-images/pathways/server:latest", command=CHATTER)
        workload = await start(f"echo head\n{gate.wait}", options=GkeOptions(pathways=True))
        follower = follow(workload)
        await follower.sees(lambda events: any("worker" in log for log in cursors_of(events)))
        gate.open()
        events = await follower.end
        assert (verdict(workload, events), printed(events, host=0)) == (PASSED, b"head\n")


CHATTER = ["bash", "-c", "while echo chatter; do sleep 0.05; done"]


class TestSidecars(OnCluster):
    settings = {"legacy_gpu_layout": True}  # noqa: RUF012

    def fields_for(self, hosts):
        self.cluster.add_nodes("h100-80gb-8", hosts)
        return {"accelerator": "h100-80gb-8", "replicas": hosts, "image": IMAGE}

    async def test_a_sidecar_that_never_exits_decides_nothing(self, cluster, backend, describe, follow, gate):
        workload = describe(f"echo own\n{gate.wait}")
        job = backend.render(workload)[0]["spec"]["replicatedJobs"][0]["template"]
        cluster.add_image(job["spec"]["template"]["spec"]["containers"][0]["image"], command=CHATTER)
        await backend.provision(workload, {})
        follower = follow(workload)
        await follower.sees(lambda events: printed(events).count(b"chatter") > 3)
        gate.open()
        events = await follower.end
        own, side = sorted(cursors_of(events))
        assert (verdict(workload, events), [exit.log for exit in only(HostExit, events)]) == (PASSED, [own])
        assert {o.at for o in only(Output, events) if o.log == side} == {only(Started, events)[0].at}
        assert cluster.list("Pod")[0]["status"]["phase"] == "Running"
        assert not only(Interrupted, events)


class TestPlainJob(OnCluster):
    settings = {"jobset": False, "queue": None}  # noqa: RUF012

    async def test_it_runs_and_leaves_nothing(self, cluster, backend, start):
        workload = await start('echo "$TOKEN"', hosts=2, secrets={"TOKEN": "hunter2"})
        events = await follow(backend, workload)
        assert (verdict(workload, events), printed(events)) == (PASSED, b"hunter2\n" * 2)
        assert {f"Service/{workload.name}", f"Secret/{workload.name}"} < set(cluster.leftovers())
        await backend.delete(workload.name)
        await until(lambda: not cluster.leftovers(), "the garbage collector")
