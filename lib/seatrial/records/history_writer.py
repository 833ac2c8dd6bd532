"""Add results to the history. What it does not take is kept in the output folder, for the janitor."""

import datetime as dt
import threading
from collections.abc import Collection, Iterator
from functools import cached_property

from pydantic import BaseModel

from seatrial import clock
from seatrial.history.base import History
from seatrial.history.tables import identity
from seatrial.site.model import Site
from seatrial.spec.errors import InfraError, explain, is_retryable
from seatrial.spec.names import slug
from seatrial.spec.result import Result
from seatrial.storage.store import Store

# After an outage, the history is not tried for this long, or each result would wait for its own timeout.
PAUSE_SECONDS = 60


class Unrecorded(BaseModel):
    """A result that the history did not take. This is a stored format."""

    result: Result
    dataset: str | None = None
    retried: bool = False


class HistoryWriter:
    """Adds the results of one run to the history, each attempt once."""

    def __init__(self, site: Site, dataset: str | None) -> None:
        self._site, self._dataset = site, dataset
        self._locks: dict[str, threading.Lock] = {}  # for each result that has been added
        self._outage = (0.0, "")  # until when the history is not tried, and why

    @cached_property
    def _history(self) -> History:
        return self._site.open_history(self._dataset)

    def add(self, result: Result, retried: bool, inherited: bool) -> None:
        """Add a result, or keep it for the janitor and raise. `inherited`: another process may have. This blocks."""
        # If the result may be there already, the history must look first, which is slow.
        again = inherited or identity(result) in self._locks
        with self._locks.setdefault(identity(result), threading.Lock()):  # a cancelled call may still run
            until, why = self._outage
            if clock.monotonic() >= until:
                try:
                    self._history.record(result, retried=retried, again=again)
                    return
                except Exception as error:
                    why = explain(error)
                    if is_retryable(error):
                        self._outage = (clock.monotonic() + PAUSE_SECONDS, why)
            name = f"{slug(result.id, 60)}-{identity(result)[:16]}{'-retried' if retried else ''}"
            store = unrecorded(self._site)
            try:
                store.put(name, Unrecorded(result=result, dataset=self._dataset, retried=retried))
            except InfraError as error:
                raise InfraError(f"{why}; nor could it be kept for the janitor: {error}") from error
            raise InfraError(f"{why}; it is kept in {store.url(name)}, and the janitor will add it")


def unrecorded(site: Site) -> Store[Unrecorded]:
    """Return the store of the results that wait for the janitor to add them."""
    return Store(f"{site.output_root}records/unrecorded/{site.name}/", Unrecorded)


def read_with_unrecorded(
    site: Site, history: History, since: dt.date, suite: str | None = None, ids: Collection[str] | None = None
) -> Iterator[Result]:
    """Yield what the history's `scan` does, and the results that wait for it. This blocks."""
    for kept in unrecorded(site).list().values():  # first, since the janitor may be moving them
        result = kept.result
        if result.date >= since and suite in (None, result.suite) and (ids is None or result.id in ids):
            yield result
    # xlml's rows that name no suite belong to no run of ours.
    yield from (result for result in history.scan(since=since, suite=suite, ids=ids) if result.suite)


def catch_up(site: Site, dry_run: bool) -> Iterator[tuple[str, Result | Exception]]:
    """Add the unrecorded results and remove their files. Yield each file, with its result or its error."""
    stores: dict[str | None, History] = {}
    refusing: set[str | None] = set()
    for name, file in unrecorded(site).files().items():
        kept = None
        try:
            kept = unrecorded(site).get(name)  # none if another janitor was quicker
            if not kept or kept.dataset in refusing:
                continue
            if not dry_run:
                store = stores.setdefault(kept.dataset, site.open_history(kept.dataset))
                store.record(kept.result, retried=kept.retried, again=True)
                unrecorded(site).remove(name)
        except Exception as error:
            if kept and is_retryable(error):
                refusing.add(kept.dataset)
            yield file.url, error
        else:
            yield file.url, kept.result
