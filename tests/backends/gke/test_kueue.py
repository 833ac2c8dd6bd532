"""What a real Kueue and JobSet do, and their stand-ins did not."""

from datetime import UTC, datetime, timedelta

import pytest

from seatrial.spec.errors import InfraError
from seatrial.spec.events import HostExit
from seatrial.spec.options import GkeOptions
from tests.backends.contract import codes, follow, only, printed, until
from tests.backends.gke.on_cluster import OnCluster, verdict


def patch(**fields):
    return GkeOptions(pod_patch={"spec": fields})


def memory(**bounds):
    return patch(containers=[{"resources": {bound: {"memory": size} for bound, size in bounds.items()}}])


class TestKueue(OnCluster):
    async def test_a_kept_workload_that_is_admitted_again_does_not_run_again(
        self, cluster, backend, describe, tmp_path
    ):
        workload = describe(f"echo ran >>{tmp_path}/runs; exit 4").model_copy(
            update={"keep": timedelta(hours=1)}
        )
        await backend.provision(workload, {})
        await follow(backend, workload)
        assert await backend.keep(workload, datetime.now(UTC) + timedelta(hours=1))
        assert [each.size for each in await backend.owned()] == [4]
        cluster.evict(workload.name)
        assert [each.size for each in await backend.owned()] == [0]
        cluster.admit()
        await until(lambda: cluster.get("JobSet", workload.name)["status"].get("terminalState"), "its end")
        assert (len(cluster.runs), (tmp_path / "runs").read_text()) == (2, "ran\n")
        await backend.delete(workload.name)
        await until(lambda: not cluster.leftovers(), "all of it to go")

    @pytest.mark.slow
    async def test_an_eviction_during_an_allowed_restart_is_a_preemption(
        self, cluster, backend, start, follow
    ):
        cluster.max_grace = 100
        workload = await start(
            "trap '' TERM; echo up; sleep 300", hosts=2, options=GkeOptions(max_restarts=1)
        )
        follower = follow(workload)
        await follower.sees(lambda events: printed(events).count(b"up") == 2)
        assert await backend.interrupt(workload, 1)
        cluster.evict(workload.name)
        assert verdict(workload, await follower.end) == ("error", "preempted", True)

    @pytest.mark.parametrize(
        ("options", "words"),
        [
            (
                patch(containers=[{"volumeMounts": [{"name": "absent", "mountPath": "/data"}]}]),
                'Not found: "absent"',
            ),
            (memory(requests="2Gi", limits="1Gi"), "must be less than or equal to memory limit"),
        ],
    )
    async def test_an_invalid_pod_takes_no_quota_and_doctor_finds_it(
        self, cluster, backend, describe, options, words
    ):
        workload = describe("true", replicas=5, options=options)
        with pytest.raises(InfraError, match=words) as raised:
            await backend.provision(workload, {})
        assert (raised.value.cause, raised.value.retry, cluster.leftovers()) == ("config", False, [])
        [problem] = [each.problem for each in await backend.check([workload]) if each.problem]
        assert words in problem

    @pytest.mark.parametrize(
        "words", ["LimitRange", "ClusterQueue selector", 'RuntimeClass "nope" not found']
    )
    async def test_a_refusal_that_will_never_change_is_final(self, cluster, backend, start, words):
        limits = [{"type": "Container", "max": {"memory": "1Gi"}}]
        cluster.create({"kind": "LimitRange", "metadata": {"name": "small"}, "spec": {"limits": limits}})
        cluster.kueue.selects_the_namespace = "selector" not in words
        workload = await start(
            "true", options=memory(requests="2Gi") if "Limit" in words else patch(runtimeClassName="nope")
        )
        events = await follow(backend, workload)
        assert verdict(workload, events) == ("error", "config", False)
        assert words in events[-1].message

    @pytest.mark.slow
    async def test_a_host_that_ends_early_does_not_get_the_other_in_its_pod_evicted(
        self, cluster, backend, start
    ):
        cluster.add_nodes("tpu7x-8")
        cluster.kueue.recovery_seconds = 2
        workload = await start("sleep $((1 + 5 * SEATRIAL_HOST_INDEX))", accelerator="tpu7x-8")
        events = await follow(backend, workload)
        assert (verdict(workload, events), codes(events)) == (("passed", None, False), {0: 0, 1: 0})
        early, late = sorted(only(HostExit, events), key=lambda exit: exit.host)
        assert early.at < late.at
