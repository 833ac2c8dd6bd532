"""What the janitor must know of a site's hardware: the kept workloads, the used targets, and the dead runs.

No worker tells Prefect that the process of an undeployed run of this machine is gone, such as after `kill -9`.
So a run locks one file for each target that it uses, and removes it once its workloads are gone. A file that nobody
has locked is a dead run's. The files are kept outside the project, so that they outlast `.seatrial`. These calls block.
"""

import fcntl
import os
import socket
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from pydantic import AwareDatetime, BaseModel

from seatrial import clock, storage
from seatrial.site.model import Site
from seatrial.spec.errors import InfraError
from seatrial.spec.names import fingerprint, workload_name
from seatrial.spec.result import Result
from seatrial.spec.target import AnyTarget, Target
from seatrial.storage.store import Store


class Kept(BaseModel):
    """A workload whose hardware is held after a failure. This is a stored format."""

    name: str
    run_id: str
    suite: str
    test_id: str
    target: str
    since: AwareDatetime
    until: AwareDatetime
    enter: list[str]  # the command that opens a shell on each host

    @property
    def has_expired(self) -> bool:
        return self.until <= clock.now()


class Released(BaseModel):
    """When a kept workload was given back, if that was before its time. This is a stored format."""

    at: AwareDatetime


class UsedTarget(BaseModel):
    """A target as a run used it, so that it is still swept after it has left the site. This is a stored format."""

    name: str
    target: AnyTarget


def kept_workloads(site: Site) -> Store[Kept]:
    """Return the store by workload name. One with no readable record is not kept, but treated as any other."""
    return Store(f"{site.output_root}records/kept/{site.name}/", Kept)


def releases(site: Site, run_id: str) -> Store[Released]:
    """Return the store of one run, by workload name."""
    return Store(f"{site.output_root}records/{run_id}/released/", Released)


def kept_seconds(site: Site, result: Result) -> float:
    """Return for how long a result's hardware has been kept so far."""
    if not result.kept_until:
        return 0
    ends = [result.kept_until, clock.now()]
    with suppress(InfraError):  # then it counts to its end
        name = workload_name(result.run_id, result.id, result.attempts)
        ends += [released.at] if (released := releases(site, result.run_id).get(name)) else []
    return max(0, (min(ends) - result.ended_at).total_seconds())


def used_targets(site: Site) -> Store[UsedTarget]:
    return Store(f"{site.output_root}records/targets/{site.name}/", UsedTarget)


def name_of_place(target: Target) -> str:
    """Return a target's name in `used_targets`, which changes when it moves."""
    place = target.model_dump_json(exclude={"capacity", "options"}, exclude_defaults=True)
    return f"{target.kind}-{fingerprint(place)}"


class Leases:
    """The locked files of one run. Each lists the flow runs that have had it, as workloads name those."""

    def __init__(self, site: Site, run_id: str, flow_run_id: str) -> None:
        self._site, self._run_id, self._flow_run_id = site, run_id, flow_run_id
        self._files: dict[str, TextIO] = {}  # by target

    def take(self, targets: Iterable[str]) -> None:
        for target in set(targets) - self._files.keys():
            _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            file = _open_locked(_folder() / f"{_key(self._site, target)}-{self._run_id}")
            print(self._flow_run_id, file=self._files.setdefault(target, file), flush=True)

    def release(self, still_in_use: Iterable[str]) -> None:
        """Unlock all files. Those of targets that may still have workloads stay, for the next sweep."""
        files, self._files, kept = self._files, {}, set(still_in_use)
        for target, file in files.items():
            with suppress(OSError), file:
                if target not in kept:
                    Path(file.name).unlink()


@dataclass
class DeadRuns:
    flow_run_ids: set[str]
    files: list[Path]

    def forget(self) -> None:
        for path in self.files:
            path.unlink(missing_ok=True)


@contextmanager
def dead_runs(site: Site, target: str) -> Iterator[DeadRuns]:
    """Yield the dead runs that used a target. None of them can be resumed meanwhile."""
    dead = DeadRuns(set(), [])
    with ExitStack() as stack:
        with suppress(OSError, RuntimeError):  # there is no home folder, so no run has a lease
            for path in _folder().glob(f"{_key(site, target)}-*"):
                with suppress(OSError):  # its process lives, or has just removed it
                    file = stack.enter_context(path.open(errors="replace"))
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    dead.flow_run_ids.update(file.read().split())
                    dead.files.append(path)
        yield dead


def _open_locked(path: Path) -> TextIO:
    while True:
        file = path.open("a")
        fcntl.flock(file, fcntl.LOCK_SH)
        if os.fstat(file.fileno()).st_nlink:
            return file
        file.close()  # a sweep removed it before we had the lock


def _folder() -> Path:
    return storage.state_home() / "leases"


def _key(site: Site, name: str) -> str:
    """Identify a target as seen from this machine. A home folder may be shared, where locks are not."""
    target = site.targets[name]
    fields = ("project", "location", "zone", "name", "namespace", "jobset", "instance")
    place = [storage.home()] if target.is_local else [getattr(target, each, None) for each in fields]
    place += [value for each in ("context", "folder", "login") if (value := getattr(target, each, None))]
    return fingerprint(socket.gethostname(), site.name, name, target.kind, *place)
