"""A GKE cluster as a target. What reaches the cluster is imported when it is first needed."""

import math
from collections.abc import Iterator
from shlex import join
from typing import TYPE_CHECKING, Annotated, Literal, Self, cast

from pydantic import Field, model_validator

from seatrial.backends.kubernetes.target import Cluster
from seatrial.spec.accelerators import Hardware
from seatrial.spec.base import Listed, Spec
from seatrial.spec.options import GkeOptions, GoogleName, KubernetesName
from seatrial.spec.test import Test

if TYPE_CHECKING:
    from seatrial.backends.base import Backend
    from seatrial.backends.kubernetes.manifests.container import Shape
    from seatrial.site.model import Site
    from seatrial.spec.workload import Workload

RACKS = ("gb200", "gb300")
_XPK_GPUS = ("v100", "l4", "a100-40gb", "a100-80gb")  # those without GPUDirect
# GKE's largest cluster. Up to here, the indexes in a pod's name also fit its 63 characters.
MAX_NODES = 65_000


class NodePool(Spec):
    """A node pool that has `size` nodes while a test needs it, and none otherwise."""

    name: KubernetesName
    size: int = Field(ge=1, le=MAX_NODES)


class GkeCluster(Cluster):
    """A GKE cluster, by default as xpk makes it. See docs/gke.md for each field."""

    kind: Literal["gke"] = "gke"
    project: GoogleName
    location: GoogleName
    name: GoogleName
    credentials: str | None = None  # a KubernetesCredentials block
    in_cluster: bool = False
    namespace: KubernetesName = "default"
    queue: KubernetesName | None = "multislice-queue"
    jobset: bool = True
    service_account: KubernetesName | None = None
    legacy_gpu_layout: bool = False
    topology_scheduler: bool = False
    networks: Annotated[tuple[KubernetesName, ...], Listed] = ()
    multi_tier_checkpointing: bool = False
    billing: Literal["on_demand", "reserved", "spot", "flex_start"] = "on_demand"
    reservation: KubernetesName | None = None
    node_pool: NodePool | None = None
    options: GkeOptions = GkeOptions()

    @model_validator(mode="after")
    def _agrees_with_itself(self) -> Self:
        if (self.billing == "reserved") != bool(self.reservation):
            raise ValueError('billing="reserved" and reservation=… go together; give both or neither')
        return self

    def backend(self, site: "Site") -> "Backend":
        from seatrial.backends.gke.backend import GkeBackend
        from seatrial.backends.gke.pool import PoolBackend

        return PoolBackend(site, self, self.node_pool) if self.node_pool else GkeBackend(site, self)

    def shape(self, workload: "Workload") -> "Shape":
        from seatrial.backends.gke.pods import GkeShape

        return GkeShape(workload, self)

    @property
    def kubectl_context(self) -> str:
        return f"gke_{self.project}_{self.location}_{self.name}"  # as gcloud names it

    def grants(self) -> Iterator[str]:
        from seatrial.backends.google import on_project

        if not (self.in_cluster or self.credentials):
            yield on_project(self.project, "roles/container.clusterViewer")
        if self.node_pool:
            yield on_project(self.project, "roles/container.clusterAdmin")
        where = join([self.name, "--location", self.location, "--project", self.project])
        yield f"gcloud container clusters get-credentials {where}"
        yield from super().grants()

    def _user(self) -> str:
        return super()._user() if self.in_cluster or self.credentials else '"$ACCOUNT"'

    def id_for(self, test: Test) -> str:
        return super().id_for(test) if self.jobset else test.id_by_gpu_type

    def options_for(self, test: Test) -> GkeOptions:
        return cast(GkeOptions, super().options_for(test))

    def containers_for(self, test: Test) -> list[str]:
        """Return the names that xpk gives the containers."""
        hardware = test.hardware
        if not hardware or hardware.kind == "gpu":
            return ["gpu-image"]
        split = hardware.family in ("tpu7", "tpu7x") and hardware.chips_per_host > 1
        return ["jax-tpu-1", "jax-tpu-2"] if split and not self.options_for(test).pathways else ["jax-tpu"]

    def takes_whole_nodes(self, test: Test) -> bool:
        """Say whether the pods are privileged, as xpk's are. One that shares its node would see all of its GPUs."""
        hardware = test.hardware
        assert hardware
        is_xpks = hardware.family in _XPK_GPUS and not test.site_accelerator
        return self.jobset and bool(hardware.kind != "gpu" or hardware.gpu_network or is_xpks)

    def problems(self, test: Test) -> Iterator[str]:
        hardware, options = test.hardware, self.options_for(test)
        yield from super().problems(test)
        if hardware is None:
            yield "a test on GKE needs hardware; add accelerator=…, as in 'v5p-8' or 'n2-standard-64-1'"
            return
        if hardware.kind == "tpu":
            yield from _tpu_problems(hardware, options)
        else:
            for option in ("topology", "pathways"):
                if getattr(options, option):
                    yield f"{option} is for TPUs, and {hardware.name} is not one; remove it from the options"
        if options.ramdisk and (hardware.kind == "gpu" or options.pathways):
            yield 'there is no ramdisk on GPUs or with Pathways; set ramdisk="" in the options'
        if hardware.kind != "gpu" and test.replicas > 1:
            yield from self._without_jobset("more than one slice")
        if options.pathways:
            yield from self._without_jobset("pathways")
        network = self.jobset and not self.networks and hardware.gpu_network
        if network == "rdma" or (network == "tcpxo" and not self.legacy_gpu_layout):
            yield (
                f"{hardware.name} needs the cluster's networks; "
                "give the target networks=[…], as `kubectl get gkenetworkparamsets` lists them"
            )
        if hardware.family in RACKS and test.replicas > 1:
            yield "several A4X nodes need a ComputeDomain, which Seatrial does not claim; set replicas=1"
        nodes = hardware.hosts * test.replicas
        if nodes > MAX_NODES:
            yield f"it needs {nodes:,} nodes, and GKE allows {MAX_NODES:,}; lower replicas"
        elif self.node_pool and nodes > self.node_pool.size:
            pool = self.node_pool
            yield f"it needs {nodes} nodes, and node pool {pool.name!r} has {pool.size}; raise the pool's size"

    def notes(self, test: Test) -> Iterator[str]:
        if not (hardware := test.hardware):
            return
        if not (hardware.label or self.node_pool):
            yield from super().notes(test)
        network = hardware.gpu_network
        on_node = self.takes_whole_nodes(test) and (
            not network or (self.legacy_gpu_layout and network != "rdma")
        )
        patch = (self.options_for(test).pod_patch or {}).get("spec", {})
        if self.service_account and patch.get("hostNetwork", on_node):
            yield (
                "its pods use the node's network, so Google takes them for the node, and not for "
                f"service_account {self.service_account!r}; let the node's account and scopes write the output"
            )


def _tpu_problems(tpu: Hardware, options: GkeOptions) -> Iterator[str]:
    if tpu.label is None:
        yield f"GKE has no {tpu.family} TPUs; choose v4 or later, or a target of TPU VMs"
    elif options.topology:
        sides = [int(side) for side in options.topology.split("x")]
        dimensions = tpu.topology.count("x") + 1 if tpu.topology else 3
        if len(sides) != dimensions or math.prod(sides) != tpu.chips:
            yield (
                f"topology {options.topology} does not fit {tpu.name}; "
                f"give {dimensions} sides whose product is its {tpu.chips} chips"
            )
    elif tpu.topology is None:
        yield f"{tpu.name} comes in several shapes; name the cluster's with options=GkeOptions(topology=…)"
