"""A history over several datasets. Notes in the output folder say which suites have chosen their own."""

import datetime as dt
import glob
from collections.abc import Callable, Collection, Iterator
from pathlib import PurePosixPath

from seatrial import storage
from seatrial.history.base import History
from seatrial.spec.errors import InfraError
from seatrial.spec.names import distinct_slug
from seatrial.spec.result import Result
from seatrial.storage.store import Damaged


class Datasets(History):
    """A history in the chosen dataset. With none, it writes to the site's, and reads all that the site uses."""

    def __init__(self, store: Callable[[str], History], own: str, chosen: str | None, notes: str) -> None:
        self._store, self._own, self._chosen, self._notes = store, own, chosen, notes
        self._noted: set[str] = set()

    def record(self, result: Result, *, retried: bool = False, again: bool = False) -> None:
        dataset = self._chosen or self._own
        self._store(dataset).record(result, retried=retried, again=again)
        if dataset != self._own and result.suite not in self._noted:
            note = f"{self._notes}{distinct_slug(result.suite)}/{dataset}"
            if storage.read(note) is None:
                storage.write(note, b"\n")
            self._noted.add(result.suite)

    def rows(
        self, since: dt.date, suite: str | None, ids: Collection[str] | None
    ) -> Iterator[Result | Damaged]:
        for name in self._names(suite):
            yield from self._store(name).rows(since, suite, ids)

    def ids(self, *, since: dt.date) -> set[str]:
        return {id for name in self._names(None) for id in self._store(name).ids(since=since)}

    def create_tables(self, *, dry_run: bool = False) -> list[str]:
        return self._store(self._chosen or self._own).create_tables(dry_run=dry_run)

    def check_writable(self) -> None:
        self._store(self._chosen or self._own).check_writable()

    def _names(self, suite: str | None) -> list[str]:
        if self._chosen:
            return [self._chosen]
        try:
            notes = storage.find(f"{glob.escape(self._notes)}{distinct_slug(suite) if suite else '*'}/*")
        except OSError as error:
            raise InfraError(f"cannot list the history's datasets in {self._notes}: {error}") from error
        names = (PurePosixPath(note.url).name for note in notes)
        return sorted({self._own, *(name for name in names if name.replace("_", "a").isalnum())})
