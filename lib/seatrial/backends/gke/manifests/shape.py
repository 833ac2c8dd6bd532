"""How a workload divides into Jobs, pods and hosts. A host is one container that runs the test's scripts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from seatrial.backends.gke.manifests import labels
from seatrial.backends.gke.target import GkeCluster
from seatrial.spec.accelerators import Accelerator
from seatrial.spec.errors import BadInput
from seatrial.spec.options import GkeOptions
from seatrial.spec.workload import Workload

SLICE_JOB = "slice-job"
PATHWAYS_HEAD = "pathways-head"


@dataclass(frozen=True)
class Shape:
    workload: Workload
    cluster: GkeCluster
    hardware: Accelerator
    options: GkeOptions
    containers: list[str]  # the names of the test's own, in one pod

    @classmethod
    def of(cls, workload: Workload) -> Self:
        cluster, test = workload.target, workload.test
        assert isinstance(cluster, GkeCluster)
        if problems := list(cluster.problems(test)):
            raise BadInput(*(f"test {test.id!r}: {problem}" for problem in problems))
        assert test.hardware
        return cls(workload, cluster, test.hardware, cluster.options_for(test), cluster.containers_for(test))

    @property
    def jobs(self) -> int:
        return 1 if self.hardware.kind == "gpu" else self.workload.test.replicas

    @property
    def pods_per_job(self) -> int:
        return self.workload.test.replicas if self.hardware.kind == "gpu" else self.hardware.hosts

    @property
    def hosts(self) -> int:
        return 1 if self.options.pathways else self.jobs * self.pods_per_job * len(self.containers)

    @property
    def topology(self) -> str | None:
        return self.options.topology or self.hardware.topology

    @property
    def kept_marker(self) -> str:
        return f"{self.workload.name}.kept"

    @property
    def first_pod(self) -> str:
        """The first pod's name in the cluster's DNS."""
        name, job = self.workload.name, PATHWAYS_HEAD if self.options.pathways else SLICE_JOB
        return f"{name}-{job}-0-0.{name}" if self.cluster.jobset else f"{name}-0.{name}"


def host_count(workload: Workload) -> int:
    """Return the number of containers that must exit 0."""
    return Shape.of(workload).hosts


def hosts_of(workload: Workload, pod: Mapping[str, Any]) -> dict[str, int]:
    """Return the host index of each of the test's own containers in a pod."""
    shape = Shape.of(workload)
    tags = (pod["metadata"].get("labels") or {}) | (pod["metadata"].get("annotations") or {})
    if shape.options.pathways and tags.get(labels.REPLICATED_JOB) != PATHWAYS_HEAD:
        return {}
    index = int(tags.get(labels.JOB_INDEX, 0)) * shape.pods_per_job + int(tags[labels.COMPLETION_INDEX])
    return {name: index * len(shape.containers) + n for n, name in enumerate(shape.containers)}
