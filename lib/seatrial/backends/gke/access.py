"""Credentials for a cluster, from a kubeconfig, a pod's service account or the GKE API."""

import asyncio
import base64
import os
import ssl
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import httpx

from seatrial.backends.gke.target import GkeCluster
from seatrial.backends.google import Google
from seatrial.spec.errors import InfraError

GKE_API = "container.googleapis.com"
SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
# A kubeconfig's token may come from a file that rotates, or from a plugin.
RELOAD_SECONDS = 300


@dataclass(frozen=True)
class Access:
    server: str
    tls: ssl.SSLContext
    # From the Authorization header that was just refused, if any, to the one to send.
    authorization: Callable[[str | None], Awaitable[str | None]]
    tls_name: str | None = None
    proxy: str | None = None


def cluster_path(cluster: GkeCluster) -> str:
    return f"v1/projects/{cluster.project}/locations/{cluster.location}/clusters/{cluster.name}"


async def through_gke(cluster: GkeCluster, google: Google) -> Access:
    found = await google.call("GET", GKE_API, cluster_path(cluster))
    dns = found.get("controlPlaneEndpointsConfig", {}).get("dnsEndpointConfig", {})
    if dns.get("allowExternalTraffic") and dns.get("endpoint"):
        host, tls = dns["endpoint"], httpx.create_ssl_context()
    elif (host := found.get("endpoint")) and (ca := found.get("masterAuth", {}).get("clusterCaCertificate")):
        tls = ssl.create_default_context(cadata=base64.b64decode(ca).decode())
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    else:
        fix = "wait until it runs, or enable its DNS or IP endpoint"
        raise InfraError(f"cluster {cluster.name} is {found.get('status')} with no endpoint; {fix}", "config")

    async def authorization(refused: str | None) -> str:
        return f"Bearer {await google.token(refused and refused.removeprefix('Bearer '))}"

    return Access(google.url(host, "").rstrip("/"), tls, authorization)


async def from_inside() -> Access:
    if path := os.environ.get("KUBECONFIG"):
        return await from_kubeconfig(path)
    host, token = os.environ.get("KUBERNETES_SERVICE_HOST"), SERVICE_ACCOUNT / "token"
    if not host or not token.exists():
        fix = "run the flow in a pod of that cluster, set KUBECONFIG, or remove in_cluster"
        raise InfraError(
            f"the target has in_cluster=True, and there is no service account here; {fix}", "config"
        )

    async def authorization(refused: str | None) -> str:
        return f"Bearer {token.read_text().strip()}"

    port = int(os.environ.get("KUBERNETES_SERVICE_PORT", 443))
    server = str(httpx.URL(scheme="https", host=host, port=port))
    return Access(server, _tls_context(str(SERVICE_ACCOUNT / "ca.crt")), authorization)


async def from_kubeconfig(config: str | dict[str, Any], context: str | None = None) -> Access:
    """Load credentials from a kubeconfig, given as a file's path or as its parsed contents."""
    loaded, loaded_at, loading = await _load(config, context), time.monotonic(), asyncio.Lock()

    async def authorization(refused: str | None) -> str | None:
        nonlocal loaded, loaded_at
        async with loading:
            was_refused = refused and refused == loaded.api_key.get("BearerToken")
            if was_refused or time.monotonic() - loaded_at > RELOAD_SECONDS:
                loaded, loaded_at = await _load(config, context), time.monotonic()
        header: str | None = loaded.api_key.get("BearerToken")
        return header

    tls = _tls_context(loaded.ssl_ca_cert) if loaded.verify_ssl else httpx.create_ssl_context(verify=False)
    if loaded.cert_file:
        tls.load_cert_chain(loaded.cert_file, loaded.key_file)
    return Access(loaded.host, tls, authorization, loaded.tls_server_name, loaded.proxy)


async def _load(config: str | dict[str, Any], context: str | None) -> Any:
    library = await asyncio.to_thread(import_module, "kubernetes_asyncio")
    loaded = library.client.Configuration()
    try:
        if isinstance(config, str):
            await library.config.load_kube_config(config, context, loaded, persist_config=False)
        else:
            await library.config.load_kube_config_from_dict(config, context, loaded)
    except Exception as error:
        # Other errors, such as YAML's, may quote a line that holds a token.
        why = error if isinstance(error, library.config.ConfigException | OSError) else type(error).__name__
        which = config if isinstance(config, str) else "in the KubernetesCredentials block"
        raise InfraError(f"cannot use the kubeconfig {which}: {why}; correct it", "config") from None
    return loaded


def _tls_context(ca_file: str | None) -> ssl.SSLContext:
    if not ca_file:
        return httpx.create_ssl_context()
    tls = ssl.create_default_context(cafile=ca_file)
    # Python 3.13 would refuse the CAs of older clusters, which lack a key identifier.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return tls
