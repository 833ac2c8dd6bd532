"""`seatrial run` and `seatrial demo`."""

import asyncio
import os
import tempfile
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from seatrial import clock
from seatrial.cli import options, output
from seatrial.cli.embedded import EmbeddedServer, Server, choose_server, open_site, own_command
from seatrial.cli.stopping import run_until_stopped
from seatrial.history.nights import is_red
from seatrial.plan.definition import RunOptions, parse_keep
from seatrial.plan.workdir import pack
from seatrial.report.documents import junit_xml, run_document
from seatrial.report.terminal import ProgressView, print_summary
from seatrial.spec.errors import BadInput, InfraError
from seatrial.spec.result import Result
from seatrial.storage import home

if TYPE_CHECKING:
    from prefect import State

    from seatrial.plan.build import Plan

Junit = Annotated[Path | None, Parameter(help="Also write the results to this file, as JUnit XML.")]


def demo(*, diverge: bool = False, junit: Junit = None, json: options.Json = False) -> int:
    """Train a small language model twice on this machine, and judge its loss.

    Parameters
    ----------
    diverge
        Make the second run diverge, to see a failure.
    """
    os.environ.pop("SEATRIAL_SITE", None)  # the demo has no place in a real site's history
    suite = str(Path(__file__).parents[1] / "demo" / "suite.py")
    embedded = not os.environ.get("PREFECT_API_URL")
    results = _run(
        suite,
        options.parameters([], ["diverge=true"] if diverge else []),
        None,
        junit,
        json,
        RunOptions(),
    )
    from seatrial.report.build import write_page
    from seatrial.site.block import load_site

    if embedded:  # that server ends with this command
        results = [result.model_copy(update={"link": None}) for result in results]
    page = home() / "demo-report.html"
    write_page(asyncio.run(load_site(None)), str(page), results)
    output.console(stderr=json).print(f"Report: {page.as_uri()}", soft_wrap=True)
    return exit_status(results)


def run(
    suite: str,
    /,
    *,
    only: options.Only = (),
    assignments: options.Assignments = (),
    site: options.SiteRef = None,
    record: bool = False,
    failed: bool = False,
    reuse: bool = False,
    workdir: Path | None = None,
    keep: str | None = None,
    junit: Junit = None,
    json: options.Json = False,
) -> int:
    """Run a suite, and show its progress and its verdicts.

    Parameters
    ----------
    suite
        A suite's name under ./flows, or a .py file.
    record
        On a production site, count the results as the night's: in baselines, the report and notifications.
    failed
        Only the tests that are still red on the latest night, or in this trial. It implies --reuse.
    reuse
        Take the outputs of needed tests from their latest pass, where that is still valid.
    workdir
        Put this tree on every host, and start the scripts in it. The run is then a trial.
    keep
        Hold a failed test's hardware for this long, as in 30m, and at most 8h.
    """
    parameters = options.parameters(only, assignments)
    if record and workdir:
        raise BadInput(
            "--record cannot record a run with --workdir, which is always a trial; leave out one of them"
        )
    span = None if keep is None else parse_keep(keep)
    with tempfile.TemporaryDirectory(prefix="seatrial-") as folder:
        packed = pack(workdir.expanduser(), Path(folder, "workdir.tar.gz"), output.warn) if workdir else None
        how = RunOptions(failed=failed, reuse=reuse, keep=span, workdir=packed, record=record)
        return exit_status(_run(suite, parameters, site, junit, json, how))


def exit_status(results: list[Result]) -> int:
    return 1 if any(map(is_red, results)) else 0


def _run(
    suite: str,
    parameters: dict[str, Any],
    site: str | None,
    junit: Path | None,
    json: bool,
    how: RunOptions,
) -> list[Result]:
    if junit:
        junit = junit.absolute()
        _truncate(junit)
    server = choose_server(site)
    server.start()  # it starts while this process imports Prefect and checks the suite
    console = output.console(stderr=json)
    with output.stdout_reserved() if json else nullcontext():
        plan, results = _launch(suite, site, parameters, how, server, ProgressView(console))
    if junit:
        junit.write_bytes(junit_xml(results))
    if not results:
        console.print(f"{plan.definition.name}: no selected test is red, as of {plan.date}")
        if json:
            output.print_json({"suite": plan.definition.name, "passed": True, "tests": []})
        return results
    print_summary(console, results)
    if isinstance(server, EmbeddedServer):
        console.print(f"To see this run in Prefect's UI: {own_command()} ui", style="dim", soft_wrap=True)
    elif link := next((result.link for result in results if result.link), None):
        console.print(f"This run in Prefect's UI: {link}", style="dim", soft_wrap=True)
    if json:
        output.print_json(run_document(results))
    return results


def _truncate(junit: Path) -> None:
    """Check that the file can be written, and leave no earlier run's verdicts in it."""
    try:
        junit.parent.mkdir(parents=True, exist_ok=True)
        junit.write_bytes(b"")
    except OSError as error:
        raise BadInput(f"cannot write --junit {junit}: {error.strerror}; choose another file") from None


def _launch(
    ref: str,
    site: str | None,
    parameters: dict[str, Any],
    how: RunOptions,
    server: Server,
    view: ProgressView,
) -> "tuple[Plan, list[Result]]":
    from seatrial.flows.discover import find_suites
    from seatrial.flows.janitor import sweep_dead_runs
    from seatrial.flows.starts import record_import_failure, recording_failure
    from seatrial.flows.suite import launch
    from seatrial.plan.build import prepare

    try:
        suites = find_suites(ref)
    except BadInput as error:
        if not (parameters or how.failed or how.workdir):
            with suppress(BadInput, InfraError):  # the error that matters is raised below
                chosen = open_site(site, server)
                if how.record or not chosen.production:
                    record_import_failure(ref, chosen, error)
        raise
    if len(suites) > 1:
        names = ", ".join(suite.definition.name for suite in suites)
        raise BadInput(f"{ref} holds several suites ({names}); keep one suite a file")
    chosen = open_site(site, server)
    if chosen.names_blocks:
        server.wait_until_ready()
    planning = prepare(suites[0].definition, chosen, parameters, how)
    plan, secrets = asyncio.run(recording_failure(planning, suites[0].definition, chosen, parameters, how))
    for note in plan.notes:
        view.note(note)
    if not plan.tests:
        return plan, plan.left_red
    if plan.labels.unrecorded:
        output.warn(
            f"{chosen.name} is a production site, so this run is a trial; --record would make it count"
        )
    for warning in plan.warnings:
        output.warn(warning)
    server.wait_until_ready()
    swept = asyncio.run(sweep_dead_runs(chosen))
    removed = [f"removed {each.name} from {each.target}: {each.reason}" for each in swept.removed]
    for line in removed + swept.problems:
        output.warn(line)
    view.begin(plan.definition.name, len(plan.tests), trial=plan.trial)
    try:
        state = run_until_stopped(
            lambda: launch(suites[0], plan, secrets, parameters | {"site": site}, view.update)
        )
    finally:
        view.end()
    return plan, results_of(plan, state, view.results)


def results_of(plan: "Plan", state: "State[Any] | None", ended: dict[str, Result]) -> list[Result]:
    """Return a plan's results, which are red unless its run ended Completed. A run that was stopped has no state."""
    results = [ended.get(test.id) or _cancelled(plan, test.id) for test in plan.tests] + plan.left_red
    if state and state.is_completed():
        return results
    # A quarantine excuses what a test does, and not that its run was stopped.
    results = [r.model_copy(update={"quarantine": None}) if r.verdict == "cancelled" else r for r in results]
    if not any(map(is_red, results)):
        why = state.message if state else "it was stopped"
        raise InfraError(f"its tests had ended, but the run did not complete: {why}")
    return results


def _cancelled(plan: "Plan", test_id: str) -> Result:
    return Result(
        suite=plan.definition.name,
        id=test_id,
        run_id="",
        date=plan.date,
        trial=plan.trial,
        verdict="cancelled",
        headline="the run was stopped",
        ended_at=clock.now(),
    )
