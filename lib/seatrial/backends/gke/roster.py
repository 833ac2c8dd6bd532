"""Which of a workload's pods and containers count, and what their logs are called."""

from datetime import datetime

from seatrial.backends.gke.blame import Host
from seatrial.backends.gke.manifests import host_count, hosts_of
from seatrial.backends.gke.sighting import Seen, Sighting, condition
from seatrial.spec.workload import Workload


class Roster:
    def __init__(self, workload: Workload, sighting: Sighting) -> None:
        self._workload = workload
        self._sighting = sighting
        self._places: dict[str, dict[str, int]] = {}
        self._dismissed: set[str] = set()
        self.size = host_count(workload)
        self.attempt = 0  # JobSet's count of restarts
        self.hosts: dict[int, Host] = {}
        self.helpers: list[Seen] = []  # pods with no host in them: Pathways workers

    def update(self, started: bool, now: datetime) -> None:
        """Before the start, each host is its newest pod that is here to stay. After it, that pod for good."""
        pods = [pod for pod in self._sighting.all("Pod") if pod.attempt == self.attempt]
        pods = [pod for pod in pods if pod.uid not in self._dismissed]
        pods.sort(key=lambda pod: (pod.created_at, not pod.leaving and pod.status.get("phase") != "Failed"))
        self.helpers = [pod for pod in pods if not self._places_in(pod)]
        found = [Host(index, pod, name) for pod in pods for name, index in self._places_in(pod).items()]
        newest = {host.index: host for host in found}
        if started:
            self.hosts = newest | self.hosts
        else:
            self.hosts = {
                i: h for i, h in newest.items() if not _is_withdrawn(h.pod) or h.ended_by_itself(now)
            }

    def dismiss_withdrawn(self) -> None:
        """Pods that are taken back before the start, as by Kueue, are no part of the story."""
        kept = {host.pod.uid for host in self.hosts.values()}
        self._dismissed |= {pod.uid for pod in self._sighting.all("Pod") if _is_withdrawn(pod)} - kept

    def _places_in(self, pod: Seen) -> dict[str, int]:
        if pod.uid not in self._places:
            self._places[pod.uid] = hosts_of(self._workload, pod.body)
        return self._places[pod.uid]

    @property
    def latest_attempt(self) -> int:
        owner = self._sighting.owner
        restarts = owner.status.get("restarts", 0) if owner else 0
        return int(max([restarts, *(pod.attempt for pod in self._sighting.all("Pod"))]))

    @property
    def jobs(self) -> list[Seen]:
        return [job for job in self._sighting.all("Job") if job.attempt == self.attempt]

    @property
    def pods(self) -> list[Seen]:
        own = {host.pod.uid: host.pod for host in self.hosts.values()}
        return [*own.values(), *(pod for pod in self.helpers if not pod.leaving)]

    @property
    def expected_pods(self) -> int:
        assert self._sighting.owner
        spec = self._sighting.owner.body["spec"]
        jobs = spec.get("replicatedJobs") or [{"replicas": 1, "template": {"spec": spec}}]
        return sum(job["replicas"] * job["template"]["spec"]["parallelism"] for job in jobs)

    def started_at(self) -> datetime | None:
        """When all of it ran, or a host had already ended."""
        starts = [host.started_at for host in self.hosts.values()]
        for pod in self.helpers:
            if not pod.leaving:
                starts += [Host(-1, pod, name).started_at for name in pod.containers] or [None]
        known = [start for start in starts if start]
        ends = [host.ended_at for host in self.hosts.values() if host.started_at and host.ended_at]
        if ends:
            return min(max(known), *ends)
        return max(known) if all(starts) and len(self.pods) >= self.expected_pods else None

    def log_name(self, pod: Seen, container: str) -> str:
        """Hosts sort first, by their index."""
        index = self._places_in(pod).get(container)
        if index is not None:
            return f"{self.host_name(index)}-{pod.uid[:8]}"
        restarts = pod.containers[container].get("restartCount", 0)
        place = pod.name.removeprefix(f"{self._workload.name}-").rpartition("-")[0]
        return f"side-{container}-{place}-{pod.uid[:8]}{f'-{restarts}' if restarts else ''}"

    def host_name(self, index: int) -> str:
        return f"host-{index:0{len(str(self.size - 1))}}"


def _is_withdrawn(pod: Seen) -> bool:
    return pod.leaving and not condition(pod.body, "DisruptionTarget")
