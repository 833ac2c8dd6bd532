"""A node pool that is at zero unless a test needs it."""

import asyncio

import pytest

from seatrial.backends import google
from seatrial.backends.gke import pool
from seatrial.backends.gke.backend import GKE_API
from seatrial.backends.gke.target import NodePool
from seatrial.retry import Backoff
from seatrial.spec.errors import InfraError
from tests.backends.contract import codes, follow, until
from tests.backends.gke.on_cluster import IMAGE, OnCluster
from tests.helpers import backend_for
from tests.standins.gke_api import GkeApi
from tests.standins.google_auth import TokenServer


class TestPool(OnCluster):
    settings = {"jobset": False, "queue": None, "node_pool": NodePool(name="gpus", size=2)}  # noqa: RUF012

    def fields_for(self, hosts):
        return {"accelerator": "a100-40gb-8", "image": IMAGE}

    @pytest.fixture
    def gke(self, cluster, monkeypatch):
        def resize(name, size):
            if not size:
                cluster.remove_nodes(name)
            elif not cluster.list("Node"):
                cluster.add_nodes("a100-40gb-8", size, pool=name)

        monkeypatch.setattr(pool, "BUSY", Backoff(first=0.05, factor=1))
        monkeypatch.setattr(pool, "OPERATION", Backoff(first=0.05, factor=1))
        monkeypatch.setattr(google, "BACKOFF", Backoff(first=0.01, tries=2))
        with TokenServer() as tokens, GkeApi(tokens, cluster.url, cluster.ca_file) as gke:
            gke.pools["gpus"], gke.on_resize = 0, resize
            yield gke

    @pytest.fixture
    def make_backend(self, gke, target):
        return lambda site: backend_for(
            site, target, lambda: google.Google(gke.tokens.credentials, {GKE_API: gke.url})
        )

    async def test_it_is_up_until_the_last_workload_of_any_process_goes(self, gke, backend, connect, start):
        first, second = await start("true"), await start("sleep 300")
        assert codes(await follow(backend, first)) == {0: 0}
        await connect().delete(first.name)
        assert (await connect().release_idle(), gke.pools) == ([], {"gpus": 2})
        await connect().delete(second.name)
        assert gke.pools == {"gpus": 0}

    @pytest.mark.slow
    async def test_a_pool_in_several_zones_gets_its_size_in_all(self, gke, start):
        gke.zones = ["us-central2-a", "us-central2-b"]
        await start("true")
        assert gke.pools == {"gpus": 1}

    async def test_a_stockout_is_an_error_and_still_ends_at_zero(self, gke, backend, describe):
        gke.stockout, workload = "ZONE_RESOURCE_POOL_EXHAUSTED", describe("true")
        with pytest.raises(InfraError, match="did not reach 2 nodes: ZONE_RESOURCE") as raised:
            await backend.provision(workload, {})
        assert (raised.value.cause, raised.value.retry) == ("capacity", True)
        await backend.delete(workload.name)
        assert gke.pools == {"gpus": 0}

    async def test_a_delete_does_not_wait_for_a_running_operation(self, gke, backend, describe, monkeypatch):
        monkeypatch.setattr(pool, "DELETE_SECONDS", 0.1)
        gke.slow, workload = True, describe("true")
        provision = asyncio.create_task(backend.provision(workload, {}))
        await until(lambda: gke.running, "the operation")
        provision.cancel()
        await backend.delete(workload.name)
        gke.slow = False
        gke.finish()
        await backend.close()
        assert gke.pools == {"gpus": 0}

    @pytest.mark.slow
    async def test_a_cluster_under_repair_is_asked_again(self, gke, backend, start):
        workload = await start("true")
        said = "Cluster is currently being created, deleted, updated or repaired and cannot be updated"
        gke.fail(400, said, path="setSize")
        await backend.delete(workload.name)
        await backend.close()
        assert gke.pools == {"gpus": 0}

    async def test_a_workload_that_comes_during_a_scale_down_gets_its_nodes(
        self, gke, connect, start, monkeypatch
    ):
        resize = pool.PoolBackend._resize

        async def overtaken(self, size, began):
            if not size:
                monkeypatch.setattr(pool.PoolBackend, "_resize", resize)
                await start("sleep 300")
            return await resize(self, size, began)

        monkeypatch.setattr(pool.PoolBackend, "_resize", overtaken)
        assert await connect().release_idle() == []
        assert [r.json()["nodeCount"] for r in gke.requests if r.method == "POST"] == [2, 0, 2]

    @pytest.mark.slow
    async def test_the_next_workload_is_not_put_on_nodes_that_are_going(self, gke, backend, start, cluster):
        first = await start("true")
        gke.slow = True
        await backend.delete(first.name)
        second = asyncio.create_task(start("true"))
        asked = len(gke.requests)
        await until(lambda: len(gke.requests) > asked, "it to ask about the pool")
        assert not cluster.list("Job")
        gke.slow = False
        gke.finish()
        assert codes(await follow(backend, await second)) == {0: 0}

    @pytest.mark.slow
    async def test_a_workload_that_finds_no_node_asks_again(self, gke, backend, start, monkeypatch):
        monkeypatch.setattr(pool, "AGAIN_SECONDS", 0)
        resize, gke.on_resize = gke.on_resize, lambda *_: None
        workload = await start("true")
        gke.pools["gpus"], gke.on_resize = 0, resize
        assert codes(await follow(backend, workload)) == {0: 0}

    async def test_release_idle_makes_up_for_a_scale_down_that_failed(self, gke, backend, start):
        workload = await start("true")
        gke.fail(403, "not allowed", path="setSize")
        with pytest.raises(InfraError, match="cannot scale node pool gpus to 0: not allowed"):
            await backend.delete(workload.name)
        assert (await backend.release_idle(dry_run=True), gke.pools) == (
            ["the nodes of pool gpus"],
            {"gpus": 2},
        )
        assert (await backend.release_idle(), gke.pools) == (["the nodes of pool gpus"], {"gpus": 0})
        assert await backend.release_idle() == []

    async def test_another_sites_workload_keeps_it_up(self, gke, make_backend, start):
        await start("sleep 300")
        other = make_backend("other")
        assert (await other.release_idle(), gke.pools) == ([], {"gpus": 2})
        await other.close()
