"""What the janitor must know of a site's hardware: the workloads that are kept, and the targets that were used."""

from pydantic import AwareDatetime, BaseModel

from seatrial import clock
from seatrial.site.model import Site
from seatrial.spec.names import fingerprint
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


class UsedTarget(BaseModel):
    """A target as a run used it, so that it is still swept after it has left the site. This is a stored format."""

    name: str
    target: AnyTarget


def kept_workloads(site: Site) -> Store[Kept]:
    """Return the store by workload name. One with no readable record is not kept, but treated as any other."""
    return Store(f"{site.output_root}records/kept/{site.name}/", Kept)


def used_targets(site: Site) -> Store[UsedTarget]:
    return Store(f"{site.output_root}records/targets/{site.name}/", UsedTarget)


def name_of_place(target: Target) -> str:
    """Return a target's name in `used_targets`, which changes when it moves."""
    place = target.model_dump_json(exclude={"capacity", "options"}, exclude_defaults=True)
    return f"{target.kind}-{fingerprint(place)}"
