"""Make a test's result, decide on an automatic retry, and store the result in the history and the record."""

import asyncio
import json
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from seatrial import clock, storage
from seatrial.engine.test_run import TestRun
from seatrial.history.nights import is_flaky
from seatrial.judge.differences import compare_with_earlier_images, settings_since_last_pass, since_last_pass
from seatrial.judge.incidents import is_in_incident
from seatrial.records import packages
from seatrial.records.history_writer import HistoryWriter
from seatrial.records.quarantine import Quarantine, covering
from seatrial.records.run_record import Entry, output_files
from seatrial.spec.errors import BadInput, InfraError, StepsError
from seatrial.spec.names import fingerprint
from seatrial.spec.result import Result, Verdict
from seatrial.spec.test import Test
from seatrial.spec.text import one_line
from seatrial.spec.workload import Workload, result_file

if TYPE_CHECKING:
    from seatrial.engine.run import Run

T = TypeVar("T")

CANCELLED: dict[str, Any] = {"verdict": "cancelled", "headline": "cancelled"}
PAUSED = CANCELLED | {"headline": "its run was paused; it starts again when that is resumed", "paused": True}
SPEC_LENGTH = 120
_SLOW_THREADS = ThreadPoolExecutor(3, "results")


async def in_slow_thread(function: Callable[..., T], *arguments: Any) -> T:
    """Call a function that may block for long, in a thread that no delete needs."""
    loop = asyncio.get_running_loop()
    return await loop.run_in_executor(_SLOW_THREADS, copy_context().run, function, *arguments)


def _with_texts(night: Result) -> Result:
    """Return an earlier result as its file has it, since those in memory lack their texts."""
    with suppress(OSError, ValueError):
        return Result.model_validate_json(storage.read(result_file(night.output or "")) or "")
    return night


def error_fields(error: Exception) -> dict[str, Any]:
    """Return the fields of a result for an attempt that could not be made or judged."""
    if isinstance(error, StepsError):
        return {"verdict": "failed", "headline": f"in its steps: {error}", "cause": "code", "blame": "test"}
    if isinstance(error, InfraError):
        headline, cause, retry = str(error), error.cause, error.retry
    else:
        headline, cause, retry = f"{type(error).__name__}: {error}", "config", False
    return {"verdict": "error", "headline": headline, "cause": cause, "blame": "infra", "retry": retry}


def will_retry(result: Result, test_runs: Mapping[str, TestRun]) -> bool:
    """Say whether another attempt follows by itself. The answer never changes, since the history stores it."""
    own = test_runs[result.id]
    known, own.error = own.error, result if result.verdict == "error" else None
    if own.error and not (known and (known.attempts, known.ended_at) == (result.attempts, result.ended_at)):
        others = [each.error for each in list(test_runs.values()) if each.error and each is not own]
        own.is_in_incident = is_in_incident(result, others)
    return bool(own.error and result.retry and not own.is_in_incident and own.retries_left)


class Results:
    """Makes and stores the results of one run."""

    def __init__(self, run: "Run") -> None:
        self._run = run
        self._history = HistoryWriter(run.site, run.labels.dataset)
        self.quarantines: list[Quarantine] = []

    def of_test(self, test: Test, verdict: Verdict, headline: str, **fields: Any) -> Result:
        """Make a result with the labels of the run and of the test."""
        reused, workdir = self._run.labels.reused, self._run.labels.workdir
        labels = self._run.labels.of_results | {
            "id": test.id,
            "run_id": self._run.id,
            "date": self._run.date,
            "site": self._run.site.name,
            "target": test.target,
            "project": getattr(self._run.site.targets.get(test.target), "project", None),
            "accelerator": test.accelerator,
            "chips": test.site_accelerator and test.site_accelerator.hardware.chips,
            "replicas": test.replicas,
            "group": test.group,
            "owner": test.owner or self._run.labels.owner,
            "dimensions": test.dimensions,
            "after": test.predecessors,
            "definition": test.fingerprint,
            "spec": self._spec(test),
            "quarantine": self._quarantine(test, verdict),
            "reused": {id: reused[id] for id in test.needs if id in reused},
            "inputs": self._run.labels.inputs.get(test.id),
            "workdir": workdir and workdir.digest,
            "ended_at": clock.now(),
            "subflow_link": self._run.test_runs[test.id].link,
        }
        if extra_of := self._run.test_runs[test.id].extra_of:
            labels |= {"extra_of": extra_of, "trial": True}
        return Result(verdict=verdict, headline=one_line(self._run.masker.text(headline)), **labels | fields)

    def of_attempt(self, workload: Workload, verdict: Verdict, headline: str, **fields: Any) -> Result:
        """Make a result with the labels of the attempt too."""
        fields |= {"attempts": workload.attempt, "output": workload.output, "image": workload.image}
        fields["workdir"] = workload.workdir and workload.workdir.digest
        if workload.extra_of:  # this process may never have come to it
            fields |= {"extra_of": workload.extra_of, "trial": True}
        places = filter(None, [workload.target, workload.test.site_accelerator])
        fields["placement"] = fingerprint(
            *(each.model_dump_json(exclude={"capacity"}, exclude_defaults=True) for each in places)
        )
        fields["references"] = self._references(workload.test)
        return self.of_test(workload.test, verdict, headline, **fields)

    def _references(self, test: Test) -> str | None:
        parts: list[object] = [
            (each.definition, each.exit_code == 0) for each in self._of(test.compared_with)
        ]
        for path in filter(None, (check.golden_file for check in test.metric_checks)):
            with suppress(OSError):  # its check says so
                parts.append(storage.read(path))
        return fingerprint(*parts) if parts else None

    @property
    def stopped(self) -> dict[str, Any]:
        """The fields of the result of a test that was stopped."""
        return PAUSED if self._run.cancellation.run_paused else CANCELLED

    def failed_in_steps(self, result: Result, error: StepsError) -> Result:
        """Turn a pass into a failure of the test's steps. Any other result is returned unchanged."""
        fields = error_fields(error)
        fields |= {"headline": one_line(self._run.masker.text(fields["headline"])), "flaky": False}
        return result.model_copy(update=fields) if result.passed else result

    def _spec(self, test: Test) -> dict[str, str]:
        texts = {
            name: json.dumps(value, ensure_ascii=False, sort_keys=True)
            for name, value in test.definition().items()
        }
        return {
            name: self._run.masker.text(text) if len(text) <= SPEC_LENGTH else f"#{fingerprint(text)}"
            for name, text in texts.items()
        }

    def _quarantine(self, test: Test, verdict: Verdict) -> str | None:
        """Return the test's quarantine reason. A test skipped only for quarantined prerequisites inherits theirs."""
        if entry := covering(self.quarantines, test.id, self._run.date, self._run.labels.all_ids):
            return entry.description
        unmet = self.unmet_needs(test)
        excused = verdict == "skipped" and unmet and all(need.quarantine for need in unmet)
        return unmet[0].quarantine if excused else None

    def unmet_needs(self, test: Test) -> list[Result]:
        return [result for result in self._of(test.needs) if not result.passed]

    def _of(self, ids: Iterable[str]) -> list[Result]:
        return [result for id in ids if (result := self._run.test_runs[id].result)]

    async def save(self, result: Result, entry: Entry | None = None, replaced: bool = False) -> Result:
        """Store a result. The record is written last, so a process that dies half-way leaves it to be redone.

        `entry` is None for a test that had no attempt. `replaced` says that another attempt follows in any
        case, so this is not the test's final result.
        """
        if entry:
            # First, since no later process looks at the workload of an attempt that has a result.
            result = await self._keep_or_delete(entry.workload, result)
            if result.passed and result.id in self._run.labels.all_needed:
                with suppress(OSError):
                    files = await in_slow_thread(output_files, entry.workload.output)
                    entry = entry.model_copy(update={"output_files": files})
            result = result.model_copy(
                update={
                    "lost_seconds": entry.lost_seconds,
                    "revised_at": entry.revised_at,
                    "flaky": result.flaky or (result.passed and await self._failed_tonight(result)),
                    "warnings": (*result.warnings, *self._run.baselines.warnings(entry.workload.test)),
                }
            )
            if result.verdict == "failed":
                changes = await self._changes(entry.workload.test, result)
                result = result.model_copy(update={"changes": changes})
        warn_on_error, warnings = self._run.warnings.warn_on_error, self._run.warnings.pending

        def with_warnings() -> Result:
            return result.model_copy(update={"warnings": (*result.warnings, *warnings[result.id])})

        retried = result.verdict == "error" if replaced else will_retry(result, self._run.test_runs)
        inherited = self._run.record.resumed and result.attempts not in self._run.test_runs[result.id].created
        add = in_slow_thread(self._history.add, with_warnings(), retried, inherited)
        await warn_on_error(result.id, "add the result to the history", add)
        if entry:
            file = entry.workload.result_file
            write = asyncio.to_thread(storage.write, file, with_warnings().model_dump_json(indent=2).encode())
            await warn_on_error(result.id, f"write {file}", write)
            round = entry.round if replaced else self._run.record.header.round
            save = self._run.record.save(entry.model_copy(update={"result": with_warnings(), "round": round}))
            await warn_on_error(result.id, "record the result", save)
        result = with_warnings()
        del warnings[result.id]
        if not replaced:
            self._run.test_runs[result.id].result = result
        if not (replaced or retried):
            self._run.live.remove(result.id)
        return result

    async def _failed_tonight(self, result: Result) -> bool:
        """Say whether another run of this date failed the test that has now passed unchanged."""
        with suppress(BadInput, InfraError):  # recording the result meets the same trouble, and reports it
            failures = await in_slow_thread(self._run.baselines.failures_tonight, result.id)
            return any(is_flaky(failure, result) for failure in failures)
        return False

    async def _keep_or_delete(self, workload: Workload, result: Result) -> Result:
        if not (workload.keep and workload.name in self._run.workloads.live):
            return result
        kept = await self._run.workloads.keep_or_delete(workload, result.verdict == "failed")
        if not kept:
            return result
        fields = {"kept_until": kept.until, "enter": tuple(kept.enter)}
        release = self._run.site.command("cancel", kept.test_id, run=kept.run_id[:8])
        return result.model_copy(update=fields | {"release": release})

    async def _changes(self, test: Test, result: Result) -> tuple[str, ...]:
        """Say what differs from the test's last pass, and from tonight's earlier tests with the same script."""
        same_script = [
            id for id in test.predecessors if id in self._run.tests and self._run.tests[id].run == test.run
        ]
        changes = compare_with_earlier_images(result, self._of(same_script))
        with suppress(InfraError):  # recording the result meets the same trouble, and reports it
            past = await in_slow_thread(self._run.baselines.past, test)
            load = partial(packages.load, self._run.site.output_root)
            changes = await in_slow_thread(since_last_pass, result, past, load) + changes
            if result.texts:
                passes = [night for night in past if night.passed][-2:]
                passes = [await in_slow_thread(_with_texts, night) for night in passes]
                changes += settings_since_last_pass(result, passes)
        return tuple(changes)
