"""A GKE cluster as a target. What reaches the cluster is imported when it is first needed."""

import asyncio
import math
from collections.abc import Iterator
from importlib import import_module
from pathlib import PurePosixPath
from shlex import join
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from seatrial.spec.accelerators import Hardware
from seatrial.spec.base import Listed, Spec
from seatrial.spec.options import GkeOptions, GoogleName, KubernetesName, container_problems
from seatrial.spec.target import Target
from seatrial.spec.test import Test

if TYPE_CHECKING:
    from seatrial.backends.base import Backend
    from seatrial.backends.google import Google
    from seatrial.backends.kubernetes.api import Access
    from seatrial.site.model import Site

# GKE's largest cluster. Up to here, the indexes in a pod's name also fit its 63 characters.
MAX_NODES = 65_000


class NodePool(Spec):
    """A node pool that has `size` nodes while a test needs it, and none otherwise."""

    name: KubernetesName
    size: int = Field(ge=1, le=MAX_NODES)


class GkeCluster(Target):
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

    # Each test's workdir is stored in ConfigMaps, of which GKE allows 800 MB in a whole cluster.
    workdir_limit: ClassVar[int | None] = 200 << 20

    @model_validator(mode="after")
    def _agrees_with_itself(self) -> Self:
        if self.credentials and self.in_cluster:
            raise ValueError("credentials and in_cluster are two ways to connect; keep one")
        if (self.billing == "reserved") != bool(self.reservation):
            raise ValueError('billing="reserved" and reservation=… go together; give both or neither')
        return self

    def backend(self, site: "Site") -> "Backend":
        from seatrial.backends.kubernetes.backend import GkeBackend

        google = site.google()
        return GkeBackend(site.name, self, lambda: self._access(site, google), google)

    async def _access(self, site: "Site", google: "Google") -> "Access":
        from seatrial.backends.kubernetes import api

        if self.in_cluster:
            return await api.from_inside()
        if not self.credentials:
            return await api.through_gke(self, google)
        blocks = await asyncio.to_thread(import_module, "prefect_kubernetes.credentials")
        block = await site.load_block(
            blocks.KubernetesCredentials, self.credentials, "the target's credentials"
        )
        if not block.cluster_config:
            return await api.from_inside()
        return await api.from_kubeconfig(block.cluster_config.config, block.cluster_config.context_name)

    @property
    def pulls_images(self) -> bool:
        return True

    @property
    def names_blocks(self) -> bool:
        return bool(self.credentials)

    def grants(self) -> Iterator[str]:
        from seatrial.backends.google import on_project

        user = '"$ACCOUNT"'
        if self.in_cluster:
            user = '"system:serviceaccount:$NAMESPACE:seatrial-flow"'
        elif self.credentials:
            user = '"${KUBE_USER:?set it to the user in the KubernetesCredentials block}"'
        else:
            yield on_project(self.project, "roles/container.clusterViewer")
        if self.node_pool:
            yield on_project(self.project, "roles/container.clusterAdmin")
        where = join([self.name, "--location", self.location, "--project", self.project])
        yield f"gcloud container clusters get-credentials {where}"
        context = f"gke_{self.project}_{self.location}_{self.name}"
        kubectl = join(["kubectl", "--context", context, "--namespace", self.namespace])
        yield f"{kubectl} apply --filename deployments/rbac/target.yaml"
        for kind, role in (("role", "seatrial-workloads"), ("clusterrole", "seatrial-cluster-reader")):
            # `auth reconcile` adds the user to a binding that exists, and keeps the others.
            binding = (
                f"create {kind}binding {role} --{kind} {role} --user {user} --dry-run=client --output yaml"
            )
            yield f"{kubectl} {binding} |\n  {kubectl} auth reconcile --filename -"

    def can_write(self, test: Test, folder: str) -> bool:
        """Say whether the test's pods mount the folder, or one above it, as a shared volume is mounted."""
        containers = (self.options_for(test).pod_patch or {}).get("spec", {}).get("containers", [])
        mounts = [mount["mountPath"] for each in containers for mount in each.get("volumeMounts", [])]
        return any(map(PurePosixPath(folder).is_relative_to, mounts))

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

    def _network_problems(self, hardware: Hardware) -> Iterator[str]:
        network = hardware.gpu_network
        if not self.networks and (network == "rdma" or (network == "tcpxo" and not self.legacy_gpu_layout)):
            yield (
                f"{hardware.name} needs the cluster's networks; "
                "give the target networks=[…], as `kubectl get gkenetworkparamsets` lists them"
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


def _plain_job_problems(test: Test, hardware: Hardware, options: GkeOptions) -> Iterator[str]:
    wanted = {
        "more than one slice": hardware.kind != "gpu" and test.replicas > 1,
        "pathways": options.pathways,
        "max_restarts": options.max_restarts,
    }
    for what in filter(wanted.get, wanted):
        yield f"{what} needs JobSet, and the target has jobset=False; choose another target, or go without"
