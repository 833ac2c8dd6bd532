"""`seatrial bisect`."""

import asyncio
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from seatrial.cli import options, output
from seatrial.cli.embedded import choose_server, open_site
from seatrial.cli.history import parse_date
from seatrial.cli.stopping import run_until_stopped
from seatrial.plan.revisions import commits_between
from seatrial.report.terminal import ProgressView
from seatrial.spec.errors import BadInput
from seatrial.spec.result import Progress
from seatrial.spec.text import printable


def bisect(
    suite: str,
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
    suite
        A suite's name under ./flows, or a .py file.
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
    view = ProgressView(console)

    def watch(progress: Progress) -> None:
        with suppress(OSError):  # a terminal that has gone is no reason to stop a test
            view.update(progress)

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
        print(
            printable(f"{test}: looking for {f'a shift in {sought}' if sought else 'a failure'} {span}"),
            flush=True,
        )
        server.wait_until_ready()

        async def search() -> dict[str, Any]:
            on_progress.set(watch)
            by_commit = (str(workdir), (commits[0], commits[-1])) if commits else (None, None)
            state = await engine.bisect(suite, test, metric, first, last, site, *by_commit, return_state=True)
            found: Any = await state.aresult() if state.is_completed() else {}
            return {"message": state.message, **found}

        answer = run_until_stopped(search) or {"message": "Stopped. The same command goes on from here."}
        print(printable(answer["message"] or ""))
    if json:
        output.print_json({"first_bad": None, "last_good": None} | answer)
    return 0 if "first_bad" in answer else 1
