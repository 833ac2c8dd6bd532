"""Places where tests run."""

import math
from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from seatrial.spec.accelerators import Accelerator
from seatrial.spec.base import Listed, Spec
from seatrial.spec.base_target import BaseTarget
from seatrial.spec.kubernetes import container_problems
from seatrial.spec.options import GkeOptions, GoogleName, KubernetesName
from seatrial.spec.test import Test
from seatrial.spec.vms import GpuVms, TpuVms

# GKE's largest cluster. Up to here, the indexes in a pod's name also fit its 63 characters.
MAX_NODES = 65_000


class Local(BaseTarget):
    """Processes on the machine that runs the flow. An image and an accelerator are only labels here."""

    kind: Literal["local"] = "local"

    def problems(self, test: Test) -> Iterator[str]:
        """Yield nothing, since any test can run here."""
        yield from ()


class NodePool(Spec):
    """A node pool that has `size` nodes while a test needs it, and none otherwise."""

    name: KubernetesName
    size: int = Field(ge=1, le=MAX_NODES)


class GkeCluster(BaseTarget):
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
        if self.credentials and self.in_cluster:
            raise ValueError("credentials and in_cluster are two ways to connect; keep one")
        if (self.billing == "reserved") != bool(self.reservation):
            raise ValueError('billing="reserved" and reservation=… go together; give both or neither')
        return self

    def id_for(self, test: Test) -> str:
        return super().id_for(test) if self.jobset else test.id_by_gpu_type

    def options_for(self, test: Test) -> GkeOptions:
        return test.options.over(self.options) if isinstance(test.options, GkeOptions) else self.options

    def containers_for(self, test: Test) -> list[str]:
        """Return the names of the containers that run a test's scripts in one pod, as xpk has them."""
        hardware = test.hardware
        assert hardware
        if hardware.kind == "gpu":
            return ["gpu-image"]
        split = hardware.family in ("tpu7", "tpu7x") and hardware.chips_per_host > 1
        return ["jax-tpu-1", "jax-tpu-2"] if split and not self.options_for(test).pathways else ["jax-tpu"]

    def problems(self, test: Test) -> Iterator[str]:
        """Yield each reason why the test cannot run here, with its fix."""
        hardware, options = test.hardware, self.options_for(test)
        if test.options and not isinstance(test.options, GkeOptions):
            yield "VmOptions are for VMs, and the target is a GKE cluster; use GkeOptions, or another target"
        if not test.image:
            yield "a test on GKE runs in a container; add image=…"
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
        yield from container_problems(options.pod_patch or {}, self.containers_for(test))
        if self.jobset:
            yield from self._network_problems(hardware)
        else:
            yield from _plain_job_problems(test, hardware, options)
        if hardware.family == "gb200" and test.replicas > 1:
            yield "several A4X nodes need a ComputeDomain, which Seatrial does not claim; set replicas=1"
        nodes = hardware.hosts * test.replicas
        if nodes > MAX_NODES:
            yield f"it needs {nodes:,} nodes, and GKE allows {MAX_NODES:,}; lower replicas"
        elif self.node_pool and nodes > self.node_pool.size:
            pool = self.node_pool
            yield f"it needs {nodes} nodes, and node pool {pool.name!r} has {pool.size}; raise the pool's size"

    def notes(self, test: Test) -> Iterator[str]:
        """Yield what `plan` should say about a test that can run here."""
        network = test.hardware and test.hardware.gpu_network
        on_node = self.jobset and (not network or (self.legacy_gpu_layout and network != "rdma"))
        patch = (self.options_for(test).pod_patch or {}).get("spec", {})
        if self.service_account and patch.get("hostNetwork", on_node):
            yield (
                "its pods use the node's network, so Google takes them for the node, and not for "
                f"service_account {self.service_account!r}; let the node's account and scopes write the output"
            )

    def _network_problems(self, hardware: Accelerator) -> Iterator[str]:
        network = hardware.gpu_network
        if not self.networks and (network == "rdma" or (network == "tcpxo" and not self.legacy_gpu_layout)):
            yield (
                f"{hardware.name} needs the cluster's networks; "
                "give the target networks=[…], as `kubectl get gkenetworkparamsets` lists them"
            )


def _tpu_problems(tpu: Accelerator, options: GkeOptions) -> Iterator[str]:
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


def _plain_job_problems(test: Test, hardware: Accelerator, options: GkeOptions) -> Iterator[str]:
    wanted = {
        "more than one slice": hardware.kind != "gpu" and test.replicas > 1,
        "pathways": options.pathways,
        "max_restarts": options.max_restarts,
    }
    for what in filter(wanted.get, wanted):
        yield f"{what} needs JobSet, and the target has jobset=False; choose another target, or go without"


Target = Annotated[Local | GkeCluster | TpuVms | GpuVms, Field(discriminator="kind")]
