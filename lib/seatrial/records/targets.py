"""Remember the targets that runs have used, so that the janitor still sweeps one that has left the site."""

from collections.abc import Iterator

from pydantic import BaseModel

from seatrial import storage
from seatrial.records import paths
from seatrial.site.model import Site
from seatrial.spec.names import fingerprint
from seatrial.spec.targets import Target
from seatrial.storage import documents


class UsedTarget(BaseModel):
    """A target as a run used it. This is a stored format."""

    name: str
    target: Target


def remember(site: Site, name: str, target: Target) -> None:
    documents.save(_url(site, target), UsedTarget(name=name, target=target))


def former(site: Site) -> Iterator[tuple[storage.File, UsedTarget]]:
    """Yield the remembered targets that the site no longer has, each with its file."""
    present = {_url(site, target) for target in site.targets.values()}
    for file in documents.files_in(paths.used_targets(site.output_root, site.name)):
        if file.url not in present and (used := documents.load(file.url, UsedTarget)):
            yield file, used


def _url(site: Site, target: Target) -> str:
    place = target.model_dump_json(exclude={"capacity", "options"}, exclude_defaults=True)
    return f"{paths.used_targets(site.output_root, site.name)}{target.kind}-{fingerprint(place)}.json"
