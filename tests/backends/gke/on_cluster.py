"""What the tests of the GKE backend share."""

import asyncio
from contextlib import suppress
from datetime import timedelta

import pytest

from seatrial.backends.gke.target import GkeCluster
from seatrial.backends.kubernetes import api, completion, monitor, pending, watch
from seatrial.engine.timeouts import Timeouts
from seatrial.judge.verdict import decide
from seatrial.retry import Backoff
from seatrial.site.block import Site
from seatrial.spec.errors import InfraError
from seatrial.spec.events import Started
from tests.backends import contract
from tests.backends.contract import BackendFixtures, only, until

IMAGE = "images.invalid/sample:1"
REAL_LAG = monitor.LAG


def target_on(cluster, **fields):
    where = {"project": "sample", "location": "us-central2", "name": "sample", "namespace": cluster.namespace}
    return GkeCluster(**where | {"in_cluster": True} | fields)


def ruling(workload, events):
    """As the engine would judge them."""
    timeouts = Timeouts(workload.test, workload.created_at)
    for event in events:
        if not timeouts.is_over:
            timeouts.observe(event)
    return decide(workload.test, timeouts.outcome(), [], [], None)


def verdict(workload, events):
    ruled = ruling(workload, events)
    return ruled.verdict, ruled.cause, ruled.retry


class Follower:
    """Follows in the background. Await `end` for all events."""

    def __init__(self, backend, workload):
        self.events = []
        self.end = asyncio.create_task(
            contract.follow(backend, workload, stop=lambda events: self.events.append(events[-1]))
        )

    async def sees(self, condition):
        await until(lambda: self.end.done() or condition(self.events), "an event")
        assert condition(self.events), (self.events, self.end.result())

    async def started(self):
        await self.sees(lambda events: only(Started, events))
        return self


class OnCluster(BackendFixtures):
    """Hosts are the nodes of one TPU slice, and the backend goes through the cluster's proxy."""

    settings = {}  # noqa: RUF012

    @pytest.fixture(autouse=True)
    def quick(self, cluster, monkeypatch):
        monkeypatch.setenv("KUBECONFIG", str(cluster.proxy.kubeconfig_file))
        monkeypatch.setattr(api, "BACKOFF", Backoff(first=0.025, tries=5))
        monkeypatch.setattr(watch, "HEARTBEAT_SECONDS", 0.1)
        monkeypatch.setattr(pending, "GRACE_SECONDS", 0.5)
        monkeypatch.setattr(completion, "SETTLE_SECONDS", 1)
        monkeypatch.setattr(monitor, "DIAGNOSIS_SECONDS", 0.3)
        monkeypatch.setattr(monitor, "LAG", timedelta(0))
        cluster.max_grace = 1
        cluster.add_image(IMAGE)
        self.cluster, self._slices = cluster, set()

    @pytest.fixture
    def real_ticks(self, quick, monkeypatch):
        monkeypatch.setattr(monitor, "LAG", REAL_LAG)

    @pytest.fixture
    def target(self, cluster):
        return target_on(cluster, **self.settings)

    @pytest.fixture
    def make_backend(self, target):
        return lambda site: Site(name=site).backend(target)

    @pytest.fixture
    def workload_fields(self, target):
        return {"target": target}

    def person_env(self):
        return self.cluster.kubectl_env("gke_sample_us-central2_sample")

    def fields_for(self, hosts):
        if hosts not in self._slices:
            self._slices.add(hosts)
            self.cluster.add_nodes(f"v4-{8 * hosts}")
        return {"accelerator": f"v4-{8 * hosts}", "image": IMAGE}

    @pytest.fixture
    async def follow(self, backend):
        followers = []

        def follow(workload):
            followers.append(Follower(backend, workload))
            return followers[-1]

        yield follow
        self.cluster.proxy.clear()
        for follower in followers:
            follower.end.cancel()
            with suppress(asyncio.CancelledError, InfraError):
                await follower.end

    async def pods(self, count=1, phase="Running"):
        return await asyncio.to_thread(self.cluster.wait_for_pods, count, phase)
