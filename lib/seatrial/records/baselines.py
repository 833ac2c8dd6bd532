"""The earlier nights that `NoRegression` compares with, and the levels that people have accepted."""

import datetime as dt
import threading
from collections.abc import Mapping, Sequence
from functools import cached_property

from pydantic import BaseModel, RootModel

from seatrial.history.base import History
from seatrial.history.nights import blames_the_test, nightly
from seatrial.judge.regression import MIN_NIGHTS, AcceptedNight
from seatrial.records import starts
from seatrial.records.history_writer import read_with_unrecorded
from seatrial.records.run_record import RunRecord
from seatrial.site.model import Site
from seatrial.spec.errors import BadInput, InfraError
from seatrial.spec.names import file_name
from seatrial.spec.result import Result
from seatrial.spec.test import Test
from seatrial.storage.store import Store

RECENT = dt.timedelta(days=120)
# For a test that runs so seldom, or has failed for so long, that its baseline lies further back.
DISTANT = dt.timedelta(days=3650)


class Acceptance(BaseModel):
    """The nights that show a metric's new level. This is a stored format."""

    metric: str
    first: dt.date
    last: dt.date
    site: str | None = None  # format 1 may have none, and then holds for every site of its output


_Acceptances = RootModel[list[Acceptance]]


class Baselines:
    """Reads the earlier nights of a run's tests. These calls block."""

    def __init__(
        self, site: Site, suite: str, dataset: str | None, record: RunRecord, tests: Mapping[str, Test]
    ) -> None:
        self._site, self._suite, self._dataset = site, suite, dataset
        self._record, self._tests = record, tests
        self._history_by_test: dict[str, list[Result]] = {}
        # The tests that are judged against a base, and not against their nights.
        self.unused: set[str] = set()
        self._failures: list[Result] | None = None
        self._reading = threading.Lock()

    def past(self, test: Test) -> list[Result]:
        """Return the test's earlier nights, oldest first; with no `NoRegression`, only its last two passes.

        The history is read once for all tests with a `NoRegression`, and once for all without.
        """
        if test.id in self.unused:
            return []
        try:
            with self._reading:
                if test.id not in self._history_by_test:
                    self._history_by_test |= self._read(
                        {
                            id: _metrics(each)
                            for id, each in {**self._tests, test.id: test}.items()
                            if id not in self._history_by_test
                            and bool(_metrics(each)) == bool(_metrics(test))
                        }
                    )
            accepted = _acceptances(self._site, self._suite, test.id)
        except BadInput as error:
            raise InfraError(str(error), "config") from error
        accepted = [
            each for each in accepted if each.site in (None, self._site.name, *self._site.former_names)
        ]
        return [_marked(night, accepted) for night in self._history_by_test[test.id]]

    def failures_tonight(self, test_id: str) -> list[Result]:
        """Return a test's failures in the other runs of this date. Most nights have none, and cost no query."""
        with self._reading:
            if self._failures is None:
                self._failures, date = [], self._record.header.date
                if starts.has_other_run(self._site, self._suite, date, self._record.run_id):
                    results = read_with_unrecorded(self._site, self._history, date, self._suite)
                    self._failures = [
                        r for r in results if r.date == date and blames_the_test(r) and not r.trial
                    ]
        return [each for each in self._failures if each.id == test_id and each.run_id != self._record.run_id]

    def warnings(self, test: Test) -> list[str]:
        """Say what was left out of the history that the test's checks were given."""
        if not _metrics(test) or test.id not in self._history_by_test:
            return []
        elsewhere = None if self._history_by_test[test.id] else self._history.only_elsewhere([test.id])
        return list(filter(None, [elsewhere, *sorted(self._history.damaged)[:3]]))

    @cached_property
    def _history(self) -> History:
        return self._site.open_history(self._dataset)

    def _read(self, wanted: Mapping[str, set[str]]) -> dict[str, list[Result]]:
        """Read the nights of some tests. `wanted` holds each test's metrics."""
        nights = self._nights(RECENT, wanted)
        if lacking := {
            id: metrics for id, metrics in wanted.items() if metrics and _lacks_passes(nights[id])
        }:
            nights |= self._nights(DISTANT, lacking)
        return nights

    def _nights(self, span: dt.timedelta, wanted: Mapping[str, set[str]]) -> dict[str, list[Result]]:
        """Read one span of nights. They stay in memory for the whole run, so unused fields are dropped."""
        found: dict[str, list[Result]] = {id: [] for id in wanted}
        today = self._record.header.date
        for result in self._history.scan(since=today - span, suite=self._suite, ids=sorted(wanted)):
            metrics, nights = wanted[result.id], found[result.id]
            is_earlier = result.run_id != self._record.run_id and result.date <= today
            if not is_earlier or result.trial or not (metrics or result.passed):
                continue
            measurements = tuple(each for each in result.measurements if each.metric in metrics)
            nights.append(
                result.model_copy(update={"measurements": measurements, "texts": {}, "excerpt": ""})
            )
            if not metrics:
                nights[:] = nightly(nights)[-2:]
        return {id: nightly(results) for id, results in found.items()}


def accept(site: Site, suite: str, test_id: str, levels: Sequence[Acceptance]) -> str:
    """Store accepted levels, and return the file that holds them. This blocks."""
    levels = [level.model_copy(update={"site": site.name}) for level in levels]
    kept = [old for old in _acceptances(site, suite, test_id) if old not in levels]
    _store(site, suite).put(file_name(test_id), _Acceptances([*kept, *levels]))
    return _store(site, suite).url(file_name(test_id))


def _metrics(test: Test) -> set[str]:
    return {check.metric for check in test.metric_checks if check.uses_history}


def _lacks_passes(nights: Sequence[Result]) -> bool:
    """Return whether recent nights hold too few passes, so that a regression could pass for want of history."""
    passes = sum(night.passed for night in nights)
    return passes < 2 * MIN_NIGHTS or 2 * passes < len(nights)


def _store(site: Site, suite: str) -> Store[_Acceptances]:
    return Store(f"{site.output_root}accepted/{file_name(suite)}/", _Acceptances)


def _acceptances(site: Site, suite: str, test_id: str) -> list[Acceptance]:
    kept = _store(site, suite).get(file_name(test_id))
    return kept.root if kept else []


def _marked(night: Result, acceptances: Sequence[Acceptance]) -> Result:
    accepted = {level.metric: level.first for level in acceptances if level.first <= night.date <= level.last}
    return AcceptedNight(**dict(night), accepted=accepted) if accepted else night
