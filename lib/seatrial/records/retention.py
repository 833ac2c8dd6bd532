"""Remove the outputs that are older than a site keeps them, and that nothing needs any more. These calls block."""

import datetime as dt
from collections.abc import Iterator

from seatrial import clock, storage
from seatrial.history.nights import RunStart
from seatrial.records import live, starts
from seatrial.records.history_writer import read_with_unrecorded
from seatrial.records.logs import log_folder
from seatrial.records.run_record import Entry, RunRecord
from seatrial.site.model import Site
from seatrial.spec.names import file_name
from seatrial.spec.result import Result
from seatrial.storage.store import Damaged

HISTORY = dt.timedelta(days=366)  # as far as `reuse` looks back


def prune(site: Site, dry_run: bool) -> Iterator[str]:
    """Remove outputs and their logs, and yield each folder. Results and records stay. A run is read once a day."""
    if not site.output_retention:
        return
    store, today, cutoff = starts.of_runs(site), clock.today(), clock.now() - site.output_retention
    damaged: list[str] = []
    runs = store.list("*/*", damaged)
    old = {name: run for name, run in runs.items() if run.at < cutoff and run.pruned_on != today}
    if not old:
        return
    entries = {name: _entries(site, run, damaged) for name, run in runs.items()}
    needed = _latest_outputs(site, damaged)
    alive = {id for id, run in live.runs(site).list().items() if run.is_alive}
    for name, run in runs.items():
        needed |= _needed_by_retry(
            site, run, entries[name], is_recent=run.at >= cutoff or run.run_id in alive
        )
    if damaged:  # it may be what needs an output
        raise Damaged(f"no output is removed while {damaged[0]}")
    # `failed` goes by trials, and by the runs since a suite's latest whole night.
    nights = sorted(
        (run.order, name) for name, run in runs.items() if run.is_whole and f"-{starts.NIGHT}-" in name
    )
    latest_whole = {name.partition("/")[0]: order for order, name in nights}
    for name, run in old.items():
        record, left = RunRecord(site.output_root, run.run_id), False
        for entry in entries[name]:
            if entry.is_pruned:
                continue
            if entry.workload.output in needed or not entry.result or entry.result.ended_at >= cutoff:
                left = True
                continue
            if not dry_run:
                # First, so that no Retry judges a part of it.
                record.entries.put(file_name(entry.test.id), entry.model_copy(update={"is_pruned": True}))
            yield entry.workload.output
        if not dry_run:
            _remove_pruned(_entries(site, run, damaged), with_shared=not left)
            if (
                left
                or f"-{starts.NIGHT}-" not in name
                or run.order >= latest_whole.get(name.partition("/")[0], (cutoff.date(), cutoff))
            ):
                store.put(name, run.model_copy(update={"pruned_on": today}))
            else:
                store.remove(name)


def _remove_pruned(entries: list[Entry], with_shared: bool) -> None:
    for entry in entries:
        for output in [*entry.earlier_outputs, entry.workload.output] if entry.is_pruned else ():
            storage.remove_folder(output)
            storage.remove_folder(log_folder(output))
    if with_shared and entries:
        storage.remove_folder(entries[0].workload.shared)


def _entries(site: Site, run: RunStart, damaged: list[str]) -> list[Entry]:
    return list(RunRecord(site.output_root, run.run_id).entries.list(damaged=damaged).values())


def _latest_outputs(site: Site, damaged: list[str]) -> set[str]:
    """Return the outputs of each test's latest pass and latest failure, which baselines and `reuse` read."""
    history, latest = site.open_history(), dict[object, Result]()
    for result in read_with_unrecorded(site, history, clock.today() - HISTORY):
        key = result.suite, result.id, result.trial, result.passed
        if result.output and result.ended_at >= latest.get(key, result).ended_at:
            latest[key] = result
    damaged += history.damaged
    return {result.output for result in latest.values() if result.output}


def _needed_by_retry(site: Site, run: RunStart, entries: list[Entry], is_recent: bool) -> set[str]:
    """Return the outputs that a run's tests would be given if they ran again."""
    passed = {entry.test.id for entry in entries if entry.stage == "passed"}
    if not is_recent and len(passed) == len(entries) and passed >= set(run.tests):
        return set()
    header = RunRecord(site.output_root, run.run_id).headers.get("run")
    reused = {each.output for each in header.reused.values()} if header else set()
    return reused | {entry.workload.output for entry in entries if entry.output_files or is_recent}
