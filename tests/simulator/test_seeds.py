"""See docs/testing.md."""

import pytest

from seatrial.engine.results import Results
from seatrial.engine.workloads import Workloads
from seatrial.history import nights
from seatrial.history.base import History
from seatrial.records.baselines import Baselines
from seatrial.records.history_writer import HistoryWriter
from seatrial.records.run_record import RunRecord
from tests.simulator.seeds import failures
from tests.soak.repository import sabotage


def test_a_hundred_seeds_keep_the_promises():
    assert not "\n".join(map(str, failures(range(1, 101))))


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(701, id="two runs take a dead run's lock"),
        pytest.param(2242, id="steps need an output that was pruned"),
        pytest.param(2592, id="storage fails as a log is left"),
        pytest.param(3082, id="Prefect cannot say whether it is a Retry"),
        pytest.param(5955, id="a pass is written after its revision"),
    ],
)
def test_a_seed_that_found_a_fault(seed):
    assert not list(failures([seed]))


def sites(patch):
    """A site reads the results of all."""
    patch(History, "of_site", lambda self, *_: self)


def failed(patch):
    """`failed` goes by the latest run alone."""
    latest = nights.latest

    def of_the_last_run(results, runs):
        last = max(results, key=lambda result: result.order, default=None)
        return latest([result for result in results if result.run_id == last.run_id], [])

    patch(nights, "latest", of_the_last_run)


def flaky(patch):
    """Only a Retry makes a pass flaky."""
    patch(Baselines, "failures_tonight", lambda *_: [])


def verdicts(patch):
    patch(Results, "of_test", Results.of_test)  # so that it is put back
    sabotage.verdicts()


def reruns(patch):
    patch(RunRecord, "entry", RunRecord.entry)
    sabotage.reruns()


def leaks(patch):
    """A workload is forgotten in place of being deleted."""

    async def forget(self, workload):
        self.live.pop(workload.name, None)

    patch(Workloads, "delete", forget)


def rows(patch):
    """A result that another process has added is sent again."""
    add = HistoryWriter.add
    patch(HistoryWriter, "add", lambda self, result, retried, _: add(self, result, retried, False))


@pytest.mark.parametrize(
    ("plant", "promises"),
    [
        (sites, "verdicts reruns"),
        (failed, "verdicts"),
        (flaky, "verdicts"),
        (verdicts, "verdicts"),
        (reruns, "reruns"),
        (leaks, "leaks"),
        (rows, "rows"),
    ],
)
def test_a_planted_fault_is_found(monkeypatch, plant, promises):
    plant(monkeypatch.setattr)
    failure = next(failures(range(1, 101), shrink=False))
    print(failure)
    assert failure.promise in promises.split()


def test_a_failure_shrinks_and_names_its_seed(monkeypatch):
    leaks(monkeypatch.setattr)
    failure = next(failures([1]))
    assert len(failure.steps) <= 2 and str(failure).startswith("seed 1 breaks leaks")
