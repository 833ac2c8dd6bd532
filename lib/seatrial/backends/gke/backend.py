"""What the backend adds on GKE: a way in through Google's API."""

import base64
from typing import TYPE_CHECKING

from seatrial.backends.gke.target import GkeCluster
from seatrial.backends.kubernetes.access import Access, tls_context
from seatrial.backends.kubernetes.backend import KubernetesBackend
from seatrial.spec.errors import InfraError

if TYPE_CHECKING:
    from seatrial.site.model import Site

GKE_API = "container.googleapis.com"


class GkeBackend(KubernetesBackend):
    _cluster: GkeCluster

    def __init__(self, site: "Site", cluster: GkeCluster) -> None:
        super().__init__(site, cluster, cluster.name)
        self._google = site.google()
        self._location = f"v1/projects/{cluster.project}/locations/{cluster.location}"

    async def _connect(self) -> Access:
        cluster, google = self._cluster, self._google
        if cluster.in_cluster or cluster.credentials:
            return await super()._connect()
        found = await google.call("GET", GKE_API, f"{self._location}/clusters/{cluster.name}")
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

    async def close(self) -> None:
        await super().close()
        await self._google.close()
