"""Build the backend for a target, and hand it plain clients in place of blocks."""

import asyncio
from collections.abc import Awaitable, Callable
from importlib import import_module
from typing import TYPE_CHECKING

from seatrial import storage
from seatrial.backends.base import Backend
from seatrial.spec.errors import BadInput
from seatrial.spec.targets import GkeCluster, Local, Target
from seatrial.spec.vms import GpuVms, TpuVms

if TYPE_CHECKING:
    from seatrial.backends.gke.access import Access
    from seatrial.backends.google import Google


def backend_for(
    site: str,
    target: Target,
    new_google: Callable[[], "Google"],
    load_secret: Callable[[str], Awaitable[str]],
) -> Backend:
    if isinstance(target, GkeCluster):
        from seatrial.backends.gke.backend import GkeBackend

        google = new_google()
        return GkeBackend(site, target, lambda: _access(target, google), google)
    if isinstance(target, TpuVms | GpuVms):
        from seatrial.backends.vms.backend import VmBackend

        return VmBackend(site, target, new_google(), load_secret)
    if isinstance(target, Local):
        from seatrial.backends.local.backend import LocalBackend

        return LocalBackend(site, storage.home() / "local")
    raise BadInput(
        f"there is no backend for a target of type {type(target).__name__}; see docs/architecture.md"
    )


async def _access(cluster: GkeCluster, google: "Google") -> "Access":
    from seatrial.backends.gke import access
    from seatrial.site.model import loading_block

    if cluster.in_cluster:
        return await access.from_inside()
    if not cluster.credentials:
        return await access.through_gke(cluster, google)
    blocks = await asyncio.to_thread(import_module, "prefect_kubernetes.credentials")
    with loading_block("KubernetesCredentials", cluster.credentials, "the target's credentials"):
        block = await blocks.KubernetesCredentials.aload(cluster.credentials)
    if not block.cluster_config:
        return await access.from_inside()
    return await access.from_kubeconfig(block.cluster_config.config, block.cluster_config.context_name)
