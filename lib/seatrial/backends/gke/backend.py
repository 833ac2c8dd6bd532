"""What the backend adds on GKE: a way in through Google's API, and a node pool that it scales."""

import base64
from collections.abc import Awaitable, Iterator, Mapping
from contextlib import nullcontext
from typing import TYPE_CHECKING

from seatrial.backends.base import Finding, finding_for
from seatrial.backends.gke.pool import GKE_API, PoolScaler, cluster_path
from seatrial.backends.gke.target import GkeCluster
from seatrial.backends.http import ignoring
from seatrial.backends.kubernetes.access import Access, tls_context
from seatrial.backends.kubernetes.api import Json
from seatrial.backends.kubernetes.backend import KubernetesBackend, is_live
from seatrial.backends.kubernetes.manifests import labels
from seatrial.spec.errors import InfraError
from seatrial.spec.workload import Workload

if TYPE_CHECKING:
    from seatrial.site.model import Site


class GkeBackend(KubernetesBackend):
    _cluster: GkeCluster

    def __init__(self, site: "Site", cluster: GkeCluster) -> None:
        super().__init__(site, cluster, cluster.name)
        self._google = site.google()
        pool = cluster.node_pool
        self._pool = pool and PoolScaler(cluster, pool, self._google, self._pool_is_needed)

    async def _connect(self) -> Access:
        cluster, google = self._cluster, self._google
        if cluster.in_cluster or cluster.credentials:
            return await super()._connect()
        found = await google.call("GET", GKE_API, cluster_path(cluster))
        dns = found.get("controlPlaneEndpointsConfig", {}).get("dnsEndpointConfig", {})
        if dns.get("allowExternalTraffic") and dns.get("endpoint"):
            host, tls = dns["endpoint"], tls_context()
        elif (host := found.get("endpoint")) and (
            ca := found.get("masterAuth", {}).get("clusterCaCertificate")
        ):
            tls = tls_context(ca=base64.b64decode(ca).decode())
        else:
            fix = "wait until it runs, or enable its DNS or IP endpoint"
            raise InfraError(
                f"cluster {cluster.name} is {found.get('status')} with no endpoint; {fix}", "config"
            )

        async def authorization(refused: str | None) -> str:
            return f"Bearer {await google.token(refused and refused.removeprefix('Bearer '))}"

        return Access(google.url(host, "").rstrip("/"), tls, authorization)

    async def _create_owner(self, body: Json) -> Json:
        async with self._pool.scale_down_paused() if self._pool else nullcontext():
            return await super()._create_owner(body)

    async def _create_parts(
        self, workload: Workload, owner: Json, parts: list[Json], secrets: Mapping[str, str]
    ) -> None:
        await super()._create_parts(workload, owner, parts, secrets)
        if self._pool and is_live(owner):
            await self._pool.grow()

    def _want_nodes(self) -> None:
        if self._pool:
            self._pool.grow_again_if_due()

    async def delete(self, name: str) -> None:
        await super().delete(name)
        if self._pool:
            await self._pool.release()

    def _checks(self, owners: list[Json]) -> Iterator[Awaitable[Finding]]:
        yield from super()._checks(owners)
        if pool := self._cluster.node_pool:
            read = self._google.call("GET", GKE_API, f"{cluster_path(self._cluster)}/nodePools/{pool.name}")
            yield finding_for(f"node pool {pool.name}", read, "create it, or correct the target's node_pool")

    async def release_idle(self, dry_run: bool = False) -> list[str]:
        pool = self._cluster.node_pool
        if not (pool and self._pool) or await self._pool_is_needed():
            return []
        had_nodes = await self._has_nodes(pool.name)
        # Even with no node it may be waiting for some, so it is always set to zero.
        done = dry_run or await self._pool.shrink()
        return [f"the nodes of pool {pool.name}"] if done and had_nodes else []

    async def _has_nodes(self, pool: str) -> bool:
        params = {"labelSelector": f"cloud.google.com/gke-nodepool={pool}", "limit": 1}
        try:
            return bool((await self._kube.call("GET", "api/v1/nodes", params=params))["items"])
        except InfraError:
            return True  # the permission to list nodes is optional

    async def _pool_is_needed(self) -> bool:
        assert self._cluster.node_pool
        selector = f"{labels.NODE_POOL}={self._cluster.node_pool.name}"
        # Another target, or another site, may use the pool too.
        for kind in ("JobSet", "Job"):
            with ignoring(*(() if kind == self._kind else (403, 404))):
                found = await self._kube.list(kind, selector)
                if any(is_live(o) and not o["metadata"].get("ownerReferences") for o in found):
                    return True
        return False

    async def close(self) -> None:
        if self._pool:
            await self._pool.close()
        await super().close()
        await self._google.close()
