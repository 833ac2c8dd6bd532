"""Any Kubernetes cluster as a target. What reaches the cluster is imported when it is first needed."""

from collections.abc import Iterator
from pathlib import PurePosixPath
from shlex import join
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self

from pydantic import model_validator

from seatrial.spec.base import Listed
from seatrial.spec.options import GkeOptions, KubernetesName, KubernetesOptions, container_problems
from seatrial.spec.target import Target
from seatrial.spec.test import Label, Test, Variable

if TYPE_CHECKING:
    from seatrial.backends.base import Backend
    from seatrial.backends.kubernetes.manifests.container import Shape
    from seatrial.site.model import Site
    from seatrial.spec.workload import Workload


class Cluster(Target):
    """The base of the targets whose workloads are Jobs or JobSets."""

    if TYPE_CHECKING:  # not fields here, since stored fingerprints go by the order of a subclass's fields
        credentials: str | None = None
        in_cluster: bool = False
        namespace: str = "default"
        queue: str | None = None
        jobset: bool = False
        service_account: str | None = None
        options: KubernetesOptions | GkeOptions = KubernetesOptions()

    # Each test's workdir is stored in ConfigMaps. GKE allows 800 MB of them, and etcd by default 2 GB in all.
    workdir_limit: ClassVar[int | None] = 200 << 20

    @model_validator(mode="after")
    def _connects_in_one_way(self) -> Self:
        if (
            len(ways := [way for way in ("credentials", "in_cluster", "context") if getattr(self, way, None)])
            > 1
        ):
            raise ValueError(f"{ways[0]} and {ways[1]} are two ways to connect; keep one")
        return self

    @property
    def pulls_images(self) -> bool:
        return True

    @property
    def names_blocks(self) -> bool:
        return bool(self.credentials)

    @property
    def kubectl_context(self) -> str | None:
        """The cluster's name in a person's kubeconfig, if that is known."""
        return None

    def kubectl(self, *words: str) -> str:
        """Return a command line for the target's namespace."""
        context = ["--context", self.kubectl_context] if self.kubectl_context else []
        return join(["kubectl", *words[:1], *context, "-n", self.namespace, *words[1:]])

    def grants(self) -> Iterator[str]:
        yield self.kubectl("apply", "--filename", "deployments/rbac/target.yaml")
        for kind, role in (("role", "seatrial-workloads"), ("clusterrole", "seatrial-cluster-reader")):
            binding = self.kubectl("create", f"{kind}binding", role, f"--{kind}", role, "--dry-run=client")
            # `auth reconcile` adds the user to a binding that exists, and keeps the others.
            yield f"{binding} --user {self._user()} --output yaml |\n  {self.kubectl('auth')} reconcile --filename -"

    def _user(self) -> str:
        """Return the shell's word for the user as whom the flows connect."""
        if self.credentials or (not self.in_cluster and self.kubectl_context):
            return '"${KUBE_USER:?set it to the user as whom the flows connect to the cluster}"'
        return '"system:serviceaccount:$NAMESPACE:seatrial-flow"'

    def can_write(self, test: Test, folder: str) -> bool:
        """Say whether the test's pods mount the folder, or one above it, as a shared volume is mounted."""
        containers = (self.options_for(test).pod_patch or {}).get("spec", {}).get("containers", [])
        mounts = [mount["mountPath"] for each in containers for mount in each.get("volumeMounts", [])]
        return any(map(PurePosixPath(folder).is_relative_to, mounts))

    def options_for(self, test: Test) -> KubernetesOptions | GkeOptions:
        return test.options.over(self.options) if test.options and self._takes(test) else self.options

    def _takes(self, test: Test) -> bool:
        return isinstance(test.options, KubernetesOptions | type(self.options) | None)

    def containers_for(self, test: Test) -> list[str]:
        """Return the names of the containers that run a test's scripts in one pod."""
        return ["test"]

    def shape(self, workload: "Workload") -> "Shape":
        from seatrial.backends.kubernetes.manifests.container import Shape

        return Shape(workload, self)

    def problems(self, test: Test) -> Iterator[str]:
        options = self.options_for(test)
        if not self._takes(test):
            given, own = type(test.options).__name__, type(options).__name__
            yield f"{given} are not for a {type(self).__name__}; use {own}, or another target"
        if not test.image:
            yield "a test on Kubernetes runs in a container; add image=…"
        yield from container_problems(options.pod_patch or {}, self.containers_for(test))
        if options.max_restarts:
            yield from self._without_jobset("max_restarts")

    def _without_jobset(self, what: str) -> Iterator[str]:
        if not self.jobset:
            yield f"{what} needs JobSet, and the target has jobset=False; choose another target, or go without"

    def notes(self, test: Test) -> Iterator[str]:
        hardware, patch = test.hardware, (self.options_for(test).pod_patch or {}).get("spec", {})
        is_placed = patch.keys() & {"nodeSelector", "affinity"}
        if hardware and hardware.chips and not (hardware.node_selector or is_placed):
            yield (
                f"{hardware.name} may run on any kind of {hardware.resource}; if the cluster has several, "
                f"give the site Accelerator(name={hardware.name!r}, node_selector=…)"
            )


class KubernetesCluster(Cluster):
    """A Kubernetes cluster of any provider. See docs/own-hardware.md for each field."""

    kind: Literal["kubernetes"] = "kubernetes"
    credentials: str | None = None  # a KubernetesCredentials block
    in_cluster: bool = False
    context: Label | None = None  # in the kubeconfig of the flow's machine
    namespace: KubernetesName = "default"
    queue: KubernetesName | None = None
    jobset: bool = False
    service_account: KubernetesName | None = None
    pod_secrets: Annotated[tuple[Variable, ...], Listed] = ()  # which every test gets, as it does its own
    options: KubernetesOptions = KubernetesOptions()

    def backend(self, site: "Site") -> "Backend":
        from seatrial.backends.kubernetes.backend import KubernetesBackend

        return KubernetesBackend(site, self)

    @property
    def secrets(self) -> tuple[str, ...]:
        return self.pod_secrets

    @property
    def kubectl_context(self) -> str | None:
        return self.context

    def problems(self, test: Test) -> Iterator[str]:
        yield from super().problems(test)
        if test.hardware and test.hardware.kind == "tpu":
            yield f"{test.accelerator} is a TPU; choose a GkeCluster or TpuVms as its target"
