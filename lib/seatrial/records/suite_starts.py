"""Each suite's latest start, so that the report can tell a test that did not run from one that passed."""

import datetime as dt
from contextlib import suppress

from pydantic import AwareDatetime, BaseModel

from seatrial.site.model import Site
from seatrial.spec.names import file_name
from seatrial.storage.store import Damaged, Store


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
    name, before = file_name(start.suite), None
    with suppress(Damaged):  # a damaged file is replaced
        before = _store(site).get(name)
    if before and before.date == start.date and before.scheduled and not start.scheduled:
        start = start.model_copy(update={"next_due": before.next_due, "scheduled": True})
    if before and start.failure:
        start = start.model_copy(update={"tests": before.tests})
    if not before or before.date <= start.date:
        _store(site).put(name, start)


def read(site: Site, damaged: list[str] | None = None) -> dict[str, Start]:
    """Return the latest start of each suite. This blocks."""
    return {start.suite: start for start in _store(site).list(damaged=damaged).values()}


def _store(site: Site) -> Store[Start]:
    return Store(f"{site.output_root}records/starts/{site.name}/", Start)
