"""Read an attempt's metrics and logs, apply its checks, and make its result."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from itertools import chain
from typing import Any

from pydantic import BaseModel

from seatrial.engine.results import in_slow_thread
from seatrial.engine.run import Run
from seatrial.judge.checks import check_all
from seatrial.judge.own_checks import check_function
from seatrial.judge.verdict import decide
from seatrial.records.curves import reference_curves, save_curves
from seatrial.records.logs import UnmaskedLogs, last_lines, lines, read_log, sibling
from seatrial.records.run_record import Entry
from seatrial.spec.errors import InfraError
from seatrial.spec.functions import Function
from seatrial.spec.masking import Masker
from seatrial.spec.outcome import Outcome
from seatrial.spec.result import CheckResult, Result
from seatrial.spec.series import Evidence, Reading, measure
from seatrial.spec.test import Test
from seatrial.spec.workload import Workload
from seatrial.triage.diagnosis import EXCERPT_BYTES, Diagnosis, examine
from seatrial.triage.leads import PassedLog
from seatrial.triage.root_cause import TIMED_OUT


async def validate(run: Run, entry: Entry, outcome: Outcome) -> Result:
    """Return the result of an attempt."""
    workload, test, past = entry.workload, entry.workload.test, None
    if any(isinstance(check, Function) and not check.call for check in test.checks):
        # The record holds no code, so an attempt that another process began gets the suite's present checks.
        test = test.model_copy(update={"checks": run.tests[test.id].checks})
        workload = workload.model_copy(update={"test": test})
    own = [check for check in test.checks if check not in test.metric_checks]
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
    readings = await in_slow_thread(_read_sources, workload, outcome, run.masker, bool(entry.interrupts))
    read_log = partial(_lines_of, outcome, run.masker)
    evidence = Evidence(workload.output, outcome.hosts, readings, past, references, read_log=read_log)
    checks = await in_slow_thread(check_all, test.metric_checks, evidence) if readings else []
    for each in own if outcome.succeeded else ():
        if isinstance(each, Function):
            checks.append(await check_function(each, evidence, test.function_timeout))
        else:
            checks.append(await in_slow_thread(each.judge, evidence))
    result = await in_slow_thread(_judge, run, workload, outcome, readings, checks)
    changes: dict[str, Any] = {"revision": entry.revision, "flaky": entry.has_failed and result.passed}
    if entry.interrupts and result.verdict == "error" and result.exit_code:
        # The fault in its log is the one that the test itself caused with `interrupt`.
        changes |= {"verdict": "failed", "blame": "test", "retry": False}
    return result.model_copy(update=changes)


def _lines_of(outcome: Outcome, masker: Masker, host: int) -> Iterator[str]:
    try:
        yield from lines(UnmaskedLogs(outcome.logs_of(host), masker).chunks())
    except OSError as error:
        raise InfraError(f"it ran, but its log cannot be read: {error}; Retry judges it again") from error


def _judge(
    run: Run, workload: Workload, outcome: Outcome, readings: list[Reading], checks: list[CheckResult]
) -> Result:
    warnings = list(filter(None, [outcome.log_trouble, outcome.killed_warning]))
    try:
        save_curves(workload, readings, list(run.tests.values()) if run.labels.is_suite else None, run.masker)
    except OSError as error:
        warnings.append(f"could not keep its curves: {error}")
    failure = outcome.first_failure
    log = outcome.logs.get(failure.log) if failure else next(iter(outcome.host_logs.values()), None)
    finding = _triage(run, workload.test, outcome, warnings)
    decision = decide(workload.test, outcome, readings, checks, finding)
    masker, failed_a_check = run.masker, decision.verdict == "failed" and not finding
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
        excerpt=end_of_log(log)[-EXCERPT_BYTES:] if failed_a_check else _excerpt(finding, masker),
        new_lines=[masker.text(line) for line in finding.new_lines] if finding else (),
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


def _read_sources(workload: Workload, outcome: Outcome, masker: Masker, interrupted: bool) -> list[Reading]:
    """Read the test's sources. Logs from before a restart count only if the test called `interrupt`."""
    if not outcome.started_at:
        return []
    # By the host's number alone, which is the same every night, and without the logs of a start that was lost.
    logs = {f"host-{exit.host}": outcome.logs[exit.log] for exit in outcome.exits if exit.log in outcome.logs}
    logs = dict(sorted(logs.items())) if outcome.succeeded else outcome.host_logs
    starts = {logs[f"host-{n}"]: outcome.logs_of(n) for n in range(outcome.hosts) if f"host-{n}" in logs}

    def open_log(url: str) -> UnmaskedLogs:
        return UnmaskedLogs(starts[url] if interrupted and outcome.succeeded else [url], masker)

    try:
        evidence = Evidence(workload.output, since=workload.created_at, logs=logs, open_log=open_log)
        return [source.read(evidence) for source in workload.sources]
    except OSError as error:
        if not outcome.succeeded:
            return []  # the verdict does not depend on them
        raise InfraError(f"it ran, but its metrics cannot be read: {error}; Retry judges it again") from error


def _masked(model: BaseModel, masker: Masker) -> dict[str, Any]:
    fields = dict(model)
    for name, value in fields.items():
        if isinstance(value, str) or name == "dimensions":
            fields[name] = masker.text(value) if isinstance(value, str) else masker.mapping(value)
    return fields
