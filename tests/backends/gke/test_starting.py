"""What keeps a workload from starting."""

from datetime import timedelta

import pytest

from seatrial.backends.kubernetes import completion, pending
from seatrial.site.block import Site
from seatrial.spec.errors import InfraError
from seatrial.spec.events import Interrupted, Output, Started, Tick, Waiting
from seatrial.spec.options import GkeOptions
from tests.backends.contract import codes, follow, only
from tests.backends.gke.on_cluster import OnCluster, ruling, target_on, verdict
from tests.standins.cluster.kueue import TOO_BIG

SECOND = timedelta(seconds=1)


def waits_for(text):
    return lambda events: any(text in event.reason for event in only(Waiting, events))


def has_waited_out(workload):
    return lambda events: isinstance(events[-1], Tick) and ruling(workload, events).cause == "capacity"


class TestStarting(OnCluster):
    @pytest.fixture
    def target(self, cluster, request):
        return target_on(cluster, **getattr(request, "param", {}))

    async def test_a_missing_image_is_final_and_quoted(self, backend, start):
        workload = await start("true", image="images.invalid/missing:1")
        events = await follow(backend, workload)
        assert verdict(workload, events) == ("error", "image", False)
        assert '"images.invalid/missing:1": not found' in events[-1].message
        assert not only(Started, events)

    @pytest.mark.slow
    async def test_a_pull_that_fails_once_is_not(self, cluster, start, follow, monkeypatch):
        monkeypatch.setattr(pending, "GRACE_SECONDS", 100)
        follower = follow(await start("true", image="images.invalid/late:1"))
        await follower.sees(waits_for("ImagePull"))
        cluster.add_image("images.invalid/late:1")
        assert codes(await follower.end) == {0: 0}

    @pytest.mark.slow
    async def test_a_missing_secret_is_final(self, cluster, backend, start):
        cluster.hold()
        workload = await start("true", secrets={"TOKEN": "hunter2"})
        assert cluster.get("Secret", workload.name)["metadata"]["ownerReferences"][0]["name"] == workload.name
        cluster.delete("Secret", workload.name)
        cluster.admit()
        events = await follow(backend, workload)
        assert verdict(workload, events) == ("error", "config", False)
        assert f'secret "{workload.name}" not found' in events[-1].message

    @pytest.mark.parametrize("target", [{}, {"queue": None}], ids=["queue", "no queue"], indirect=True)
    async def test_an_unknown_priority_class_is_final(self, backend, start):
        workload = await start("true", options=GkeOptions(priority="unheard-of"))
        events = await follow(backend, workload)
        assert verdict(workload, events) == ("error", "config", False)
        assert "no PriorityClass with name unheard-of" in events[-1].message

    async def test_a_namespace_that_does_not_exist_is_final(self, cluster, describe):
        target = target_on(cluster, namespace="unheard-of")
        workload = describe("true").model_copy(update={"target": target})
        backend = Site(name=workload.site).backend(target)
        with pytest.raises(InfraError, match='namespaces "unheard-of" not found') as raised:
            await backend.provision(workload, {})
        await backend.close()
        assert (raised.value.cause, raised.value.retry) == ("config", False)

    @pytest.mark.slow
    async def test_a_request_that_can_never_fit_is_final(self, cluster, backend, start):
        cluster.set_quota({"google.com/tpu": 2})
        workload = await start("true")
        events = await follow(backend, workload)
        assert verdict(workload, events) == ("error", "capacity", False)
        assert "> maximum capacity (2)" in events[-1].message

    @pytest.mark.slow
    @pytest.mark.parametrize("readable", [True, False])
    async def test_it_waits_while_a_flavor_may_only_be_busy(self, cluster, start, follow, readable):
        """Kueue goes on from the flavor after the one that it last tried, and then names no earlier one."""
        cluster.set_flavors(*["busy"] * readable, "small")
        cluster.hold(f"couldn't assign flavors to pod set slice-job: {TOO_BIG.format('small')}")
        if not readable:
            cluster.proxy.answer(403, path="/clusterqueues/", times=None)
        workload = await start("true", queue_timeout=3 * SECOND)
        follower = follow(workload)
        await follower.sees(waits_for("maximum capacity"))
        await follower.sees(has_waited_out(workload))
        assert not only(Interrupted, follower.events)

    @pytest.mark.slow
    @pytest.mark.parametrize(
        ("seconds", "expected"), [(3, ("error", "capacity", True)), (0, ("failed", "code", False))]
    )
    async def test_a_host_fails_while_a_peer_has_no_node(
        self, backend, start, monkeypatch, seconds, expected
    ):
        monkeypatch.setattr(completion, "PEER_WAIT", (2 if seconds else 60) * SECOND)
        workload = await start(f"echo waiting; sleep {seconds}; exit 1", replicas=2)
        events = await follow(backend, workload)
        assert verdict(workload, events) == expected
        assert only(Output, events)[0].data == b"waiting\n"

    async def test_kueue_is_read_in_the_version_that_it_prefers(self, cluster, backend, start):
        """The test cluster's Kueue has only v1beta1, which every other test reads."""
        newer = cluster.proxy.answer(200, path=r"/apis/kueue\.x-k8s\.io$", times=None)
        newer.reply["data"] = {"kind": "APIGroup", "preferredVersion": {"version": "v1beta2"}}
        assert codes(await follow(backend, await start("true"))) == {0: 0}
        asked = {
            request.path.split("/")[3] for request in cluster.proxy.requests if "/workloads" in request.path
        }
        assert asked == {"v1beta2"}

    @pytest.mark.slow
    async def test_unschedulable_waits_with_the_schedulers_reason(self, start, follow):
        workload = await start("true", accelerator="v5p-8", queue_timeout=SECOND)
        follower = follow(workload)
        await follower.sees(waits_for("didn't match Pod's node affinity"))
        await follower.sees(has_waited_out(workload))
        assert not only(Started | Interrupted, follower.events)

    async def test_an_eviction_before_the_start_is_only_more_waiting(self, cluster, start, follow):
        workload = await start("true", accelerator="v5p-8")
        follower = follow(workload)
        await follower.sees(waits_for("scheduler"))
        cluster.evict(workload.name)
        await follower.sees(waits_for("insufficient unused quota"))
        cluster.add_nodes("v5p-8")
        cluster.admit()
        events = await follower.end
        assert verdict(workload, events) == ("passed", None, False)
        assert len({event.since for event in only(Waiting, events)}) == 1

    @pytest.mark.slow
    async def test_after_an_eviction_for_ever_the_queue_clock_runs_out(self, cluster, backend, start, follow):
        first = await start("sleep 300", queue_timeout=timedelta(minutes=5))
        follower = await follow(first).started()
        cluster.evict(first.name)
        events = await follower.end
        assert verdict(first, events) == ("error", "preempted", True)
        assert "Kueue evicted it: Preempted" in events[-1].message
        await backend.delete(first.name)
        second = await start("true", queue_timeout=SECOND)
        follower = follow(second)
        await follower.sees(waits_for("insufficient unused quota"))
        await follower.sees(has_waited_out(second))
