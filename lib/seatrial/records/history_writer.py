"""Add results to the history. What it does not take is kept in the output folder, for the janitor."""

import threading
import time
from collections.abc import Iterator
from functools import cached_property

from pydantic import BaseModel

from seatrial import storage
from seatrial.history.base import History
from seatrial.history.tables import identity
from seatrial.records import paths
from seatrial.site.model import Site
from seatrial.spec.errors import BadInput, InfraError, explain
from seatrial.spec.names import slug
from seatrial.spec.result import Result
from seatrial.storage import documents

# After an outage, the history is not tried for this long, or each result would wait for its own timeout.
PAUSE_SECONDS = 60


class Unrecorded(BaseModel):
    """A result that the history did not take. This is a stored format."""

    result: Result
    dataset: str | None = None
    retried: bool = False


class HistoryWriter:
    """Adds the results of one run to the history, each attempt once."""

    def __init__(self, site: Site, dataset: str | None, resumed: bool) -> None:
        self._site, self._dataset, self._resumed = site, dataset, resumed
        self._locks: dict[str, threading.Lock] = {}  # for each result that has been added
        self._outage = (0.0, "")  # until when the history is not tried, and why
        self.new_attempts: set[tuple[str, int]] = set()  # those that no other process can have added

    @cached_property
    def _history(self) -> History:
        return self._site.open_history(self._dataset)

    def add(self, result: Result, retried: bool) -> None:
        """Add a result, or keep it for the janitor and raise. This blocks."""
        inherited = self._resumed and (result.id, result.attempts) not in self.new_attempts
        # If the result may be there already, the history must look first, which is slow.
        again = inherited or identity(result) in self._locks
        with self._locks.setdefault(identity(result), threading.Lock()):  # a cancelled call may still run
            until, why = self._outage
            if time.monotonic() >= until:
                try:
                    self._history.record(result, retried=retried, again=again)
                    return
                except BadInput:
                    raise  # no later try would do better
                except Exception as error:
                    why = explain(error)
                    if isinstance(error, InfraError) and error.retry:
                        self._outage = (time.monotonic() + PAUSE_SECONDS, why)
            name = f"{slug(result.id, 60)}-{identity(result)[:16]}{'-retried' if retried else ''}"
            file = f"{paths.unrecorded_results(self._site.output_root, self._site.name)}{name}.json"
            kept = Unrecorded(result=result, dataset=self._dataset, retried=retried)
            try:
                storage.write(file, kept.model_dump_json().encode())
            except OSError as error:
                raise InfraError(f"{why}; nor could it be kept for the janitor: {error}") from error
            raise InfraError(f"{why}; it is kept in {file}, and the janitor will add it")


def unrecorded(site: Site) -> list[Result]:
    """Return the results that wait for the janitor to add them. This blocks."""
    folder = paths.unrecorded_results(site.output_root, site.name)
    return [each.result for each in documents.load_valid(folder, Unrecorded)]


def catch_up(site: Site, dry_run: bool) -> Iterator[tuple[str, Result | Exception]]:
    """Add the unrecorded results and remove their files. Yield each file, with its result or its error."""
    stores: dict[str | None, History] = {}
    refusing: set[str | None] = set()
    for file in documents.files_in(paths.unrecorded_results(site.output_root, site.name)):
        kept = None
        try:
            if (data := storage.read(file.url)) is None:
                continue  # another janitor was quicker
            kept = Unrecorded.model_validate_json(data)
            if kept.dataset in refusing:
                continue
            if not dry_run:
                store = stores.setdefault(kept.dataset, site.open_history(kept.dataset))
                store.record(kept.result, retried=kept.retried, again=True)
                storage.remove(file.url)
        except Exception as error:
            if kept and isinstance(error, InfraError) and error.retry:
                refusing.add(kept.dataset)
            yield file.url, error
        else:
            yield file.url, kept.result
