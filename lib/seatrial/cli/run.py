"""`seatrial run`, `demo` and `bisect`, which run tests. A person can stop them without cutting cleanup short."""

import asyncio
import os
import signal
import tempfile
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from cyclopts import Parameter
from rich.console import Console

from seatrial.cli import options, output
from seatrial.cli.embedded import EmbeddedServer, Server, choose_server, open_site, own_command
from seatrial.cli.history import parse_date
from seatrial.history.nights import is_red
from seatrial.plan.definition import MAX_PAIRS, RunOptions, parse_keep
from seatrial.plan.workdir import commit_of, commits_between, pack, pack_commit
from seatrial.report.documents import junit_xml, run_document
from seatrial.report.markdown import summary_page
from seatrial.report.terminal import ProgressView, print_summary
from seatrial.spec.errors import BadInput, InfraError
from seatrial.spec.names import pick, repository, split_globs
from seatrial.spec.result import Result
from seatrial.storage import home

if TYPE_CHECKING:
    from prefect import State

    from seatrial.flows.suite import Suite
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
    results = _run(suite, {"diverge": "true"} if diverge else {}, None, RunOptions(), json, junit)
    from seatrial.report.build import write_page
    from seatrial.site.block import load_site

    page = home() / "demo-report.html"
    write_page(asyncio.run(load_site(None)), str(page), results)
    output.console(stderr=json).print(f"Report: {page.as_uri()}", soft_wrap=True)
    return exit_status(results)


def run(
    suite: options.Suite | None = None,
    /,
    *,
    every: Annotated[bool, Parameter(name="--all")] = False,
    where: Sequence[str] = (),
    only: options.Only = (),
    assignments: options.Assignments = (),
    site: options.SiteRef = None,
    record: bool = False,
    failed: bool = False,
    reuse: bool = False,
    workdir: Path | None = None,
    keep: str | None = None,
    label: str | None = None,
    against: str | None = None,
    pairs: int = MAX_PAIRS,
    junit: Junit = None,
    markdown: options.Markdown = None,
    json: options.Json = False,
) -> int:
    """Run a suite, and show its progress and its verdicts.

    Parameters
    ----------
    every
        Run every suite under ./flows, at once.
    where
        KEY=VALUE: only tests with this group, owner, accelerator or dimension. Repeat it for more.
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
    label
        Name the results, as in v1.4-rc1, for `compare --runs`.
    against
        Judge each test against this image or, with --workdir, git revision, run beside it.
    pairs
        The most pairs of runs for one test. Default: 8.
    """
    parameters = options.parameters(only, assignments)
    if record and workdir:
        raise BadInput(
            "--record cannot record a run with --workdir, which is always a trial; leave out one of them"
        )
    if bool(suite) == every:
        raise BadInput("name one suite, or run every one with --all")
    if unclear := [each for each in where if "=" not in each.strip("=")]:
        raise BadInput(f"--where {unclear[0]!r} picks nothing; write --where KEY=VALUE")
    how = RunOptions(failed, reuse, None if keep is None else parse_keep(keep), record, label, against, pairs)
    how = replace(how, where=tuple(each.partition("=")[::2] for each in where), is_one_of_many=every)
    with tempfile.TemporaryDirectory(prefix="seatrial-") as folder:
        if workdir := workdir and workdir.expanduser():
            how = replace(how, workdir=pack(workdir, Path(folder, "workdir.tar.gz"), output.warn))
        if workdir and against is not None:
            commit = commit_of(workdir, against)
            how = replace(how, base_workdir=pack_commit(workdir, commit, Path(folder, "base.tar.gz")))
        elif against == "":  # as from a variable that is not set
            raise BadInput("--against is empty; give it an image, or a revision with --workdir")
        return exit_status(_run(suite, parameters, site, how, json, junit, markdown))


def exit_status(results: list[Result]) -> int:
    return 1 if any(map(is_red, results)) else 0


@dataclass
class _SuiteRun:
    suite: "Suite"
    plan: "Plan"
    secrets: dict[str, str]
    view: ProgressView
    state: "State[Any] | None" = None  # one that was stopped has none

    async def launch(self, parameters: dict[str, Any]) -> None:
        from seatrial.flows.suite import launch

        with self.view.showing(self.suite.name, len(self.plan.tests), self.plan.trial):
            self.state = await launch(self.suite, self.plan, self.secrets, parameters, self.view.update)


def _run(
    suite: str | None,
    parameters: dict[str, Any],
    site: str | None,
    how: RunOptions,
    json: bool,
    junit: Path | None,
    markdown: Path | None = None,
) -> list[Result]:
    junit, markdown = junit and junit.absolute(), markdown and markdown.absolute()
    output.truncate(junit, "--junit")
    output.truncate(markdown, "--markdown")
    server = choose_server(site)
    server.start()  # it starts while this process imports Prefect and checks the suite
    console = output.console(stderr=json)
    with output.stdout_reserved() if json else nullcontext():
        runs = _plan(suite, site, parameters, how, server, console)
        console.is_interactive &= len(runs) == 1  # a terminal has room for one live view
        for each in runs:
            each.view.note(*each.plan.notes)
            output.warn(*each.plan.warnings)
        if started := [each for each in runs if each.plan.tests]:
            _launch(started, parameters | {"site": site}, server)
    by_suite = {each.suite.name: results_of(each.plan, each.state, each.view.results) for each in runs}
    results = [result for own in by_suite.values() for result in own]
    if junit:
        junit.write_bytes(junit_xml(results))
    if markdown:
        markdown.write_text(summary_page(results), "utf-8")
    for each in runs:
        if own := by_suite[each.suite.name]:
            print_summary(console, own)
        else:
            console.print(f"{each.suite.name}: no selected test is red, as of {each.plan.date}")
    if results and isinstance(server, EmbeddedServer):
        console.print(f"To see this run in Prefect's UI: {own_command()} ui", style="dim", soft_wrap=True)
    elif link := next((result.link for result in results if result.link), None):
        console.print(f"This run in Prefect's UI: {link}", style="dim", soft_wrap=True)
    if json:
        documents = [run_document(name, own) for name, own in by_suite.items()]
        output.print_json(documents[0] if suite else documents)
    return results


def _plan(
    ref: str | None,
    site: str | None,
    parameters: dict[str, Any],
    how: RunOptions,
    server: Server,
    console: Console,
) -> list[_SuiteRun]:
    """Return each suite that was asked for, with its plan and its secrets. No suite runs unless all can."""
    from seatrial.flows.discover import find_suites
    from seatrial.flows.suite import record_import_failure, recording_failure
    from seatrial.plan.build import prepare

    try:
        suites = find_suites(ref)
    except BadInput as error:
        if ref and not (parameters or how.failed or how.workdir or how.against or how.where):
            with suppress(BadInput, InfraError):  # the error that matters is raised below
                chosen = open_site(site, server)
                if how.record or not chosen.production:
                    record_import_failure(ref, chosen, error)
        raise
    if ref and len(suites) > 1:
        names = ", ".join(suite.definition.name for suite in suites)
        raise BadInput(f"{ref} holds several suites ({names}); keep one suite a file")
    chosen = open_site(site, server)
    if chosen.names_blocks:
        server.wait_until_ready()
    runs = []
    for suite in suites:
        planning = prepare(suite.definition, chosen, parameters, how)
        plan, secrets = asyncio.run(recording_failure(planning, suite.definition, chosen, parameters, how))
        runs.append(_SuiteRun(suite, plan, secrets, ProgressView(console)))
    if ref:
        return runs
    _refuse_what_fits_no_suite([each.plan for each in runs], parameters)
    return [each for each in runs if each.plan.tests or how.failed]


def _refuse_what_fits_no_suite(plans: "list[Plan]", parameters: dict[str, Any]) -> None:
    ids = {id for plan in plans for id in plan.labels.all_ids}
    tests = [test for plan in plans for test in plan.tests]
    how, fix = plans[0].options, f"see `{plans[0].site.command('plan')}`"
    if unmatched := [glob for glob in split_globs(parameters.get("only"), ids) if not pick(glob, ids)]:
        raise BadInput(f"no test's id matches {unmatched[0]!r}; {fix}")
    if not (tests or how.failed):
        raise BadInput(f"no suite has a test that is selected; {fix}")
    unused = parameters.get("image", "").rpartition("=")[2]
    if not unused or any(test.image == unused for test in tests):
        unused = None if any(plan.labels.bases for plan in plans) else how.against
    if tests and unused:
        raise BadInput(
            f"no selected test has an image of {repository(unused)}; write OLD=NEW to replace another"
        )


def _launch(runs: list[_SuiteRun], parameters: dict[str, Any], server: Server) -> None:
    from seatrial.flows.janitor import sweep_dead_runs

    async def launch_all() -> None:
        running = [each.launch(parameters) for each in runs]
        if len(running) == 1:
            await running[0]
            return
        # Each must end by itself, and give its hardware back, whatever another meets.
        for error in filter(None, await asyncio.gather(*running, return_exceptions=True)):
            raise error

    site = runs[0].plan.site
    if runs[0].plan.labels.unrecorded:
        output.warn(f"{site.name} is a production site, so this run is a trial; --record would make it count")
    server.wait_until_ready()
    swept = asyncio.run(sweep_dead_runs(site))
    removed = [f"removed {each.name} from {each.target}: {each.reason}" for each in swept.removed]
    output.warn(*removed, *swept.problems)
    run_until_stopped(launch_all)


def results_of(plan: "Plan", state: "State[Any] | None", ended: dict[str, Result]) -> list[Result]:
    """Return a plan's results, which are red unless its run ended Completed. A run that was stopped has no state."""
    results = [ended.get(t.id) or plan.unstored(t.id, "cancelled", "the run was stopped") for t in plan.tests]
    results += plan.left_red
    if not plan.tests or (state and state.is_completed()):
        return results
    # A quarantine excuses what a test does, and not that its run was stopped.
    results = [r.model_copy(update={"quarantine": None}) if r.verdict == "cancelled" else r for r in results]
    if not any(map(is_red, results)):
        why = state.message if state else "it was stopped"
        raise InfraError(f"its tests had ended, but the run did not complete: {why}")
    return results


def bisect(
    suite: options.Suite,
    test: str,
    /,
    *,
    metric: str | None = None,
    good: str | None = None,
    bad: str | None = None,
    workdir: Path | None = None,
    site: options.SiteRef = None,
    json: options.Json = False,
) -> int:
    """Find the first nightly image or commit on which a test fails, or on which a metric has shifted.

    Parameters
    ----------
    test
        The test's id. Without --workdir, its image must hold {date}.
    metric
        Look for a shift in this metric, not for a failure.
    good
        A day or a revision before it began. Default: from the history.
    bad
        A day or a revision after it began. Default: from the history, or HEAD.
    workdir
        Search the commits of this folder's git repository, each sent as by `run --workdir`.
    """
    if workdir and not good:
        raise BadInput("--workdir searches commits; add --good REVISION")
    commits = commits_between(workdir.expanduser(), good, bad or "HEAD") if workdir and good else []
    first, last = (parse_date(day) if day and not workdir else None for day in (good, bad))
    console = output.console(stderr=json)
    console.is_interactive = False  # the number of runs is not known, so each change gets a line
    with output.stdout_reserved() if json else nullcontext():
        server = choose_server(site)
        chosen = open_site(site, server)
        from seatrial.engine.progress import on_progress
        from seatrial.flows import bisect as engine

        if chosen.names_blocks:
            server.wait_until_ready()
        subject, sought = asyncio.run(engine.subject_of(suite, test, chosen, bool(workdir))), metric
        if commits:
            span = f"in {len(commits) - 1} commits"
        else:
            question = subject.question(metric, first, last)
            sought, span = question.metric, f"between {question.good} and {question.bad}"
        output.say(f"{test}: looking for {f'a shift in {sought}' if sought else 'a failure'} {span}")
        server.wait_until_ready()

        async def search() -> dict[str, Any]:
            on_progress.set(ProgressView(console).update)
            by_commit = (str(workdir), (commits[0], commits[-1])) if commits else (None, None)
            state = await engine.bisect(suite, test, metric, first, last, site, *by_commit, return_state=True)
            found: Any = await state.aresult() if state.is_completed() else {}
            return {"message": state.message, **found}

        answer = run_until_stopped(search) or {"message": "Stopped. The same command goes on from here."}
        output.say(answer["message"] or "")
    if json:
        output.print_json({"first_bad": None, "last_good": None} | answer)
    return 0 if "first_bad" in answer else 1


T = TypeVar("T")

CLEANUP_SECONDS = 60


def run_until_stopped(work: Callable[[], Awaitable[T]]) -> T | None:
    """Return the work's result, or None if Ctrl-C, SIGTERM or a closed terminal stopped it.

    A second Ctrl-C would break into the deletes and results, so it is obeyed only after a minute.
    """
    from prefect.exceptions import TerminationSignal

    first_signal: float | None = None

    async def main() -> T:
        task, loop = asyncio.current_task(), asyncio.get_running_loop()
        assert task

        def stop(*_: object) -> None:
            nonlocal first_signal
            if first_signal is None and not task.done():
                first_signal = time.monotonic()
                loop.call_soon_threadsafe(task.cancel)
            elif first_signal is None or time.monotonic() - first_signal > CLEANUP_SECONDS:
                raise KeyboardInterrupt
            else:
                with suppress(OSError):
                    os.write(
                        2, b"Still deleting workloads and recording results; this takes up to a minute.\n"
                    )

        for number in (signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, stop)
        return await work()

    try:
        return asyncio.run(main())
    except (KeyboardInterrupt, SystemExit, asyncio.CancelledError, TerminationSignal):
        return None
