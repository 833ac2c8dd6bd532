"""Each suite's latest start, so that the report can tell a test that did not run from one that passed."""

import datetime as dt
from contextlib import suppress

from pydantic import AwareDatetime, BaseModel

from seatrial.records import paths
from seatrial.site.model import Site
from seatrial.spec.errors import BadInput
from seatrial.storage import documents


class Start(BaseModel):
    """A run of a whole suite that began, or could not. This is a stored format."""

    suite: str
    team: str | None = None
    date: dt.date
    at: AwareDatetime
    tests: list[str] = []  # the ids of the latest run that did begin
    failure: str | None = None  # why this one could not
    next_due: AwareDatetime | None = None
    scheduled: bool = False  # whether a schedule of Prefect's is going to start the next run


def save(site: Site, start: Start) -> None:
    """Store a start, unless one of a later date is there. This blocks."""
    url, before = paths.suite_start(site.output_root, site.name, start.suite), None
    with suppress(BadInput):  # a damaged file is replaced
        before = documents.load(url, Start)
    if before and before.date == start.date and before.scheduled and not start.scheduled:
        start = start.model_copy(update={"next_due": before.next_due, "scheduled": True})
    if before and start.failure:
        start = start.model_copy(update={"tests": before.tests})
    if not before or before.date <= start.date:
        documents.save(url, start)


def read(site: Site) -> dict[str, Start]:
    """Return the latest start of each suite. This blocks."""
    files = documents.files_in(paths.suite_starts(site.output_root, site.name))
    return {start.suite: start for file in files if (start := documents.load(file.url, Start))}
