"""Decide an attempt's verdict from how its workload ended and what it measured."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from math import isfinite

from seatrial.spec.errors import Blame, Cause
from seatrial.spec.events import HostExit, host_of
from seatrial.spec.outcome import Outcome, ScriptEnd
from seatrial.spec.result import CheckResult, Verdict
from seatrial.spec.series import Reading
from seatrial.spec.stall import PASSES_TO_LEARN
from seatrial.spec.test import Test
from seatrial.spec.text import shortened
from seatrial.triage.diagnosis import EXIT_MEANINGS, Diagnosis, with_meaning
from seatrial.triage.patterns import Priority
from seatrial.triage.root_cause import TIMED_OUT, is_check
from seatrial.triage.stacks import describe


@dataclass(frozen=True)
class Decision:
    """The verdict on an attempt, with its explanation."""

    verdict: Verdict
    headline: str
    cause: Cause | None = None
    blame: Blame | None = None
    exit_code: int | None = None
    retry: bool = False


def decide(
    test: Test,
    outcome: Outcome,
    readings: Sequence[Reading],
    checks: Sequence[CheckResult],
    finding: Diagnosis | None,
) -> Decision:
    """Return the verdict on an attempt. `finding` is the triage of its logs, if it failed."""
    if (found := outcome.diverged) and outcome.started_at:
        ran = outcome.ended_at - outcome.started_at
        saved = f"saving {format_duration(test.timeout - ran)} of its {format_duration(test.timeout)} timeout"
        stopped = f"stopped after {format_duration(ran)}, {saved}"
        headline = f"{found.series} is {found.value} at step {found.step}; {stopped}"
        return Decision("failed", headline, "numerics", "test")
    if fault := outcome.interrupted:
        return Decision("error", fault.message, fault.cause, "infra", retry=fault.retry)
    if outcome.expired == "queue_timeout":
        reason = outcome.waiting_for or "no reason given"
        headline = f"not started after {format_duration(test.queue_timeout)}: {reason}"
        return Decision("error", headline, "capacity", "infra")
    failure = outcome.first_failure
    if failure and failure.reason not in ("deadline", "stopped"):
        return _with_failed_cases(_decide_exit(test, failure, outcome, checks, finding), readings)
    if outcome.expired == "timeout":
        return _decide_timeout(f"timed out after {format_duration(test.timeout)}", outcome, finding)
    if outcome.expired:
        return _decide_timeout(_describe_stall(outcome), outcome, finding)
    if not outcome.succeeded:
        clean = sum(exit.code == 0 for exit in outcome.exits)
        return Decision(
            "error", f"only {clean} of {outcome.hosts} hosts were seen to finish", "node_lost", "infra"
        )
    return _decide_from_checks(outcome, readings, checks)


def _with_failed_cases(decision: Decision, readings: Sequence[Reading]) -> Decision:
    """Add what a JUnit report says to a headline. It replaces a line of the log that only blames the code."""
    if not (cases := next((reading.failure for reading in readings if reading.failure), None)):
        return decision
    exited, found, _ = decision.headline.partition(f"exited {decision.exit_code}")
    if decision.cause == "code" and found and "cases failed" in cases:
        return replace(decision, headline=f"{exited}{found}: {cases}", blame="test")
    return replace(decision, headline=f"{decision.headline}; {cases}")


def _decide_exit(
    test: Test, failure: HostExit, outcome: Outcome, checks: Sequence[CheckResult], finding: Diagnosis | None
) -> Decision:
    who = f"host {failure.host}: " if outcome.hosts > 1 else ""
    what = f"{who}{'setup ' if failure.phase == 'setup' else ''}exited {failure.code}"
    if failure.reason == "interrupted":
        headline = f"host {failure.host} was interrupted and not restarted; see GkeOptions(max_restarts=…)"
        return Decision("failed", headline, "code", "test", failure.code)
    if failure.reason == "out_of_memory":
        return Decision("failed", f"{what}: out of memory", "out_of_memory", "test", failure.code)
    if diverged := _diverged(checks):
        return Decision("failed", f"{what}: {diverged.message}", "numerics", "test", failure.code)
    if not finding:
        return Decision("failed", what, "code", "unclear", failure.code)
    where = "" if finding.log == failure.log else _host_prefix(finding, outcome)
    parts = [f"{where}{finding.headline}"] if finding.headline else []
    if finding.priority is None:
        script = (test.setup or "") if failure.phase == "setup" else test.run
        parts = _describe_silent_failure(finding, failure.code, script, outcome.scripts.get(failure.log))
    return _decide_from_finding(": ".join([what, *parts]), finding, failure.code)


def _describe_silent_failure(finding: Diagnosis, code: int, script: str, end: ScriptEnd | None) -> list[str]:
    """Return the parts of a headline for a failure that no line explains: its command, and what its code means."""
    meaning, lead = EXIT_MEANINGS.get(code), shortened(finding.headline, 160)
    if not end or end.command.split()[:1] == ["exit"]:
        return [with_meaning(finding.headline, code)] if meaning or lead else []
    # Of a pipeline, bash knows only the last command.
    source = script.split("\n")[end.line - 1 : end.line] if end.line else []
    text = source[0].strip() if source and "|" in source[0] and end.command in source[0] else end.command
    command = f"{f'line {end.line}, ' if end.line else ''}`{shortened(text, 120)}`"
    if lead and not meaning and not is_check(end):
        return [f"{lead} ({command})"]
    if meaning:
        return [command, with_meaning(lead, code)]
    return [
        f"{command}; {'new since its last pass' if finding.is_new else 'last line'}: {lead}"
        if lead
        else command
    ]


def _describe_stall(outcome: Outcome) -> str:
    if not (stall := outcome.stall):
        return "silent for too long"
    if stall.learnt_from is not None:
        longest = format_duration(stall.learnt_from)
        passes = f"its last {PASSES_TO_LEARN} passes, which were silent for {longest} at most"
        return f"silent for {format_duration(stall.limit)}, a limit learnt from {passes}"
    if outcome.in_start_up:
        return f"silent for {format_duration(stall.start_up)} before its first line"
    return f"silent for {format_duration(stall.limit)}"


def _decide_timeout(what: str, outcome: Outcome, finding: Diagnosis | None) -> Decision:
    if not finding:
        return Decision("failed", what, "hang", "unclear", TIMED_OUT)
    line = f"{_host_prefix(finding, outcome)}{finding.headline}"
    if finding.priority is not None and finding.priority > Priority.AMBIGUOUS:
        return _decide_from_finding(f"{what}: {line}", finding, TIMED_OUT)
    if outcome.stacks:
        what += f": {describe(outcome.stacks)}"
    if finding.priority is not None:
        what += f": {line}"
    elif finding.headline:
        what += f"; last line: {finding.headline}"
    what += "" if outcome.stacks else "; no stacks"
    return Decision(
        "failed", what, "hang", "unclear", TIMED_OUT, finding.priority is not None and finding.retry
    )


def _decide_from_finding(headline: str, finding: Diagnosis, exit_code: int) -> Decision:
    verdict: Verdict = "error" if finding.blame == "infra" else "failed"
    return Decision(verdict, headline, finding.cause, finding.blame, exit_code, finding.retry)


def _host_prefix(finding: Diagnosis, outcome: Outcome) -> str:
    host = host_of(finding.log)
    return f"{finding.log if host is None else f'host {host}'}: " if outcome.hosts > 1 else ""


def _decide_from_checks(
    outcome: Outcome, readings: Sequence[Reading], checks: Sequence[CheckResult]
) -> Decision:
    if diverged := _diverged(checks):
        return Decision("failed", diverged.message, "numerics", "test", 0)
    problems = [reading.problem for reading in readings if reading.problem]
    problems += [
        "; ".join(filter(None, [f"no metrics found; looked in {reading.looked_in}", reading.doubt]))
        for reading in readings
        if reading.source.required and not reading.series and not reading.problem
    ]
    cases = {reading.failure for reading in readings}  # a JUnit report's failing cases come first
    failed = sorted(
        (check.message for check in checks if not check.passed), key=lambda text: text not in cases
    )
    problems = problems or failed
    if problems:
        more = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
        return Decision("failed", problems[0] + more, "check", "test", 0)
    assert outcome.started_at
    took = f"passed in {format_duration(max(outcome.ended_at - outcome.started_at, timedelta(seconds=0.1)))}"
    return Decision(
        "passed", f"{took}: {'; '.join(c.message for c in checks)}" if checks else took, exit_code=0
    )


def _diverged(checks: Sequence[CheckResult]) -> CheckResult | None:
    return next((c for c in checks if not c.passed and c.value is not None and not isfinite(c.value)), None)


def format_duration(duration: timedelta) -> str:
    """Return a duration in words, such as "1 h 5 min"."""
    seconds = max(0, duration.total_seconds())
    if seconds < 60:
        return f"{seconds:.2g} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return " ".join(filter(None, [f"{hours} h" if hours else "", f"{minutes} min" if minutes else ""]))
