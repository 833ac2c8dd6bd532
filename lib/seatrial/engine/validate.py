"""Read an attempt's metrics and logs, apply its checks, and make its result."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from itertools import chain
from typing import Any, TypeVar

from pydantic import BaseModel

from seatrial.engine.results import in_slow_thread
from seatrial.engine.run import Run
from seatrial.judge.checks import guarded, judge, unasked_failures
from seatrial.judge.verdict import decide
from seatrial.metrics.sources import read
from seatrial.records import silences
from seatrial.records.curves import reference_curves, save_curves
from seatrial.records.logs import UnmaskedLogs, last_lines, lines, read_log, sibling
from seatrial.records.run_record import Entry
from seatrial.spec.checks import result_for
from seatrial.spec.errors import InfraError
from seatrial.spec.functions import name_of
from seatrial.spec.masking import Masker
from seatrial.spec.outcome import Outcome
from seatrial.spec.result import CheckResult, Result
from seatrial.spec.series import Evidence, Reading, measure
from seatrial.spec.test import Test
from seatrial.spec.text import one_line, shortened
from seatrial.spec.workload import Workload
from seatrial.triage.diagnosis import EXCERPT_BYTES, Diagnosis, around_step, examine
from seatrial.triage.root_cause import TIMED_OUT, PassedLog

T = TypeVar("T")


async def validate(run: Run, entry: Entry, outcome: Outcome) -> Result:
    """Return the result of an attempt."""
    workload, test, past = entry.workload, entry.workload.test, None
    if not all(getattr(part, "call", True) for part in (*test.metrics, *test.checks)):
        # The record holds no code, so an attempt that another process began gets the suite's present functions.
        present = run.tests[test.id]
        test = test.model_copy(update={"metrics": present.metrics, "checks": present.checks})
        workload = workload.model_copy(update={"test": test})
    if outcome.succeeded and test.is_judged_by_logs and outcome.log_trouble:
        headline = f"it exited 0, but its metrics cannot be trusted: {outcome.log_trouble}"
        return run.results.of_attempt(workload, "error", headline, cause="config", blame="unclear")
    if any(check.uses_history for check in test.metric_checks):
        try:
            past = await in_slow_thread(run.baselines.past, test)
        except (InfraError, OSError) as error:
            if outcome.succeeded:  # otherwise the verdict does not depend on the history
                why = f"it ran, but its history cannot be read: {error}; Retry judges it again"
                raise InfraError(why, error.cause if isinstance(error, InfraError) else "network") from error
    references = {
        name: await reference_curves(run.record, workload, check)
        for check in test.metric_checks
        if (name := check.golden_file or check.other_test)
    }
    evidence = _evidence(workload, outcome, run.masker, bool(entry.interrupts))
    evidence = replace(evidence, trial=run.labels.trial, past=past, references=references)
    readings = await _read_sources(workload, outcome, evidence)
    checks = await _apply_checks(test, outcome, replace(evidence, readings=readings))
    checks = [_with_whole_commands(run, test, check) for check in checks]
    result = await in_slow_thread(_judge, run, workload, outcome, readings, checks)
    changes: dict[str, Any] = {"revision": entry.revision, "flaky": entry.has_failed and result.passed}
    if entry.interrupts and result.verdict == "error" and result.exit_code:
        # The fault in its log is the one that the test itself caused with `interrupt`.
        changes |= {"verdict": "failed", "blame": "test", "retry": False}
    if result.passed and outcome.longest_silence is not None and (result.unrecorded or not result.trial):
        add = in_slow_thread(silences.add_pass, run.site, workload, outcome.longest_silence)
        await run.warnings.warn_on_error(test.id, "note its longest silence", add)
    return result.model_copy(update=changes)


async def _read_sources(workload: Workload, outcome: Outcome, evidence: Evidence) -> list[Reading]:
    """Read the test's sources in order. Each has the metrics of those before it."""
    readings: list[Reading] = []
    for source in workload.sources if outcome.started_at else ():
        call = partial(read, source, replace(evidence, readings=tuple(readings)))
        try:
            found = await _call(call, source.is_bounded, workload.test)
        except OSError as error:
            if not outcome.succeeded:
                return []  # the verdict does not depend on them
            why = f"it ran, but its metrics cannot be read: {error}; Retry judges it again"
            raise InfraError(why) from error
        name = name_of(source)
        readings.append(
            Reading(source, name, problem=f"{name}: {found}") if isinstance(found, str) else found
        )
    return readings


async def _apply_checks(test: Test, outcome: Outcome, evidence: Evidence) -> list[CheckResult]:
    """Return a result for each check. After a failure, only those of metrics may help to explain it."""
    results = []
    for check in test.checks if outcome.succeeded else test.metric_checks if evidence.readings else ():
        found = await _call(partial(judge, check, evidence), check.is_bounded, test)
        if isinstance(found, str):
            name = name_of(check)
            found = result_for(getattr(check, "metric", name), False, one_line(f"{name}: {found}"))
        results.append(found)
    return results + await in_slow_thread(unasked_failures, results, evidence.readings)


def _with_whole_commands(run: Run, test: Test, check: CheckResult) -> CheckResult:
    id = run.test_runs[test.id].extra_of or test.id
    message = run.labels.with_whole_commands(run.site, id, check.message)
    return check.model_copy(update={"message": message})


async def _call(call: Callable[[], T], is_bounded: bool, test: Test) -> T | str:
    return await (in_slow_thread(call) if is_bounded else guarded(call, test.function_timeout))


def _lines_of(outcome: Outcome, masker: Masker, host: int) -> Iterator[str]:
    try:
        yield from lines(UnmaskedLogs(outcome.logs_of(host), masker).chunks())
    except OSError as error:
        raise InfraError(f"it ran, but its log cannot be read: {error}; Retry judges it again") from error


def _judge(
    run: Run, workload: Workload, outcome: Outcome, readings: list[Reading], checks: list[CheckResult]
) -> Result:
    warnings = list(filter(None, [outcome.log_trouble, outcome.killed_warning]))
    warnings += [one_line(run.masker.text(each.doubt)) for each in readings if each.doubt]
    try:
        save_curves(workload, readings, list(run.tests.values()) if run.labels.is_suite else None, run.masker)
    except OSError as error:
        warnings.append(f"could not keep its curves: {error}")
    failure = outcome.first_failure
    log = outcome.logs.get(failure.log) if failure else next(iter(outcome.host_logs.values()), None)
    finding = _triage(run, workload.test, outcome, warnings)
    decision = decide(workload.test, outcome, readings, checks, finding)
    masker, failed_a_check = run.masker, decision.verdict == "failed" and not finding
    excerpt = end_of_log(log)[-EXCERPT_BYTES:] if failed_a_check else _excerpt(finding, masker)
    if log and decision.cause == "numerics" and (step := re.search(r" at step (\d+)", decision.headline)):
        with suppress(OSError):
            excerpt = around_step(lines(read_log(log)), int(step[1])) or excerpt
    return run.results.of_attempt(
        workload,
        **asdict(decision),
        # A program may write its whole configuration, tokens and all, among its metrics.
        measurements=[_masked(measurement, masker) for measurement in measure(readings)],
        checks=[_masked(check, masker) for check in checks],
        texts=masker.mapping({tag: text for reading in readings for tag, text in reading.texts.items()}),
        started_at=outcome.started_at,
        ended_at=outcome.ended_at,
        log=outcome.logs.get(finding.log, log) if finding else log,
        excerpt=excerpt,
        new_lines=[masker.text(line) for line in finding.new_lines] if finding else (),
        stacks=[str(group) for group in outcome.stacks],
        warnings=warnings,
    )


def _triage(run: Run, test: Test, outcome: Outcome, warnings: list[str]) -> Diagnosis | None:
    failure = outcome.first_failure
    by_itself = failure if failure and failure.reason not in ("deadline", "stopped") else None
    if outcome.interrupted or outcome.diverged or not (by_itself or (outcome.expired and outcome.started_at)):
        return None

    unread: list[str] = []

    def chunks(name: str) -> Iterator[bytes]:
        try:
            if name in outcome.logs:
                yield from read_log(outcome.logs[name])
        except FileNotFoundError:
            pass  # it printed nothing
        except OSError as error:
            unread.append(run.masker.text(f"could not search {name} for the cause: {error}"))

    names = [failure.log] if failure else []
    # Once every host has ended, any other log is of a start that was lost.
    ended = [exit.log for exit in outcome.exits]
    names += ended if len(ended) >= outcome.hosts else outcome.host_logs
    found = examine(
        {name: chunks(name) for name in names},
        by_itself.code if by_itself else TIMED_OUT,
        by_itself.reason if by_itself else None,
        timed_out=not by_itself,
        rules=run.site.rules,
        passed=_last_passing_log(run, test, names[0]) if names else None,
        scripts=outcome.scripts,
        has_backend=True,
    )
    warnings += unread
    if unread and not (found.blame == "test" and found.priority):
        return replace(found, blame="unclear", retry=False)  # the cause may be in what was not read
    return found


def _last_passing_log(run: Run, test: Test, name: str) -> PassedLog | None:
    """Read the first host's log of the test's last pass, and the log called `name` if that pass had one."""
    with suppress(InfraError, OSError):  # triage can do without it
        last = next((night for night in reversed(run.baselines.past(test)) if night.passed), None)
        if last and last.log:
            urls = dict.fromkeys([last.log, sibling(last.log, name) or last.log])
            return PassedLog(chain.from_iterable(map(read_log, urls)))
    return None


def _excerpt(finding: Diagnosis | None, masker: Masker) -> str:
    masked = masker.text(finding.excerpt) if finding else ""
    return masked.encode()[:EXCERPT_BYTES].decode(errors="ignore")


def end_of_log(log: str | None) -> str:
    with suppress(OSError):
        return "\n".join(last_lines(log, 30)) if log else ""
    return ""


def _evidence(workload: Workload, outcome: Outcome, masker: Masker, interrupted: bool) -> Evidence:
    """Return what an attempt left. Sources read logs from before a restart only if the test called `interrupt`."""
    # By the host's number alone, which is the same every night, and without the logs of a start that was lost.
    logs = {f"host-{exit.host}": outcome.logs[exit.log] for exit in outcome.exits if exit.log in outcome.logs}
    logs = dict(sorted(logs.items())) if outcome.succeeded else outcome.host_logs
    starts = {logs[f"host-{n}"]: outcome.logs_of(n) for n in range(outcome.hosts) if f"host-{n}" in logs}

    def open_log(url: str) -> UnmaskedLogs:
        return UnmaskedLogs(starts[url] if interrupted and outcome.succeeded else [url], masker)

    return Evidence(
        workload.output,
        outcome.hosts,
        workload.run_name,
        since=workload.created_at,
        logs=logs,
        open_log=open_log,
        read_log=partial(_lines_of, outcome, masker),
    )


def _masked(model: BaseModel, masker: Masker) -> dict[str, Any]:
    fields = dict(model)
    for name, value in fields.items():
        if isinstance(value, str) or name == "dimensions":
            fields[name] = (
                shortened(masker.text(value), 1000) if isinstance(value, str) else masker.mapping(value)
            )
    return fields
