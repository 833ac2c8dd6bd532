"""`seatrial bisect`."""

import asyncio
import datetime as dt
from contextlib import suppress
from typing import Any

from seatrial.cli import options, output
from seatrial.cli.embedded import choose_server, open_site
from seatrial.cli.stopping import run_until_stopped
from seatrial.report.terminal import ProgressView
from seatrial.spec.result import Progress
from seatrial.spec.text import printable


def bisect(
    suite: str,
    test: str,
    /,
    *,
    metric: str | None = None,
    good: dt.date | None = None,
    bad: dt.date | None = None,
    site: options.SiteRef = None,
) -> int:
    """Find the first nightly image on which a test fails, or on which a metric has shifted.

    Parameters
    ----------
    suite
        A suite's name under ./flows, or a .py file.
    test
        The test's id. Its image must hold {date}.
    metric
        Look for a shift in this metric, not for a failure.
    good
        A day before it began. Default: from the history.
    bad
        A day after it began. Default: from the history.
    """
    server = choose_server(site)
    chosen = open_site(site, server)
    from prefect import State

    from seatrial.engine.progress import on_progress
    from seatrial.flows import bisect as engine

    if chosen.names_blocks:
        server.wait_until_ready()
    question = asyncio.run(engine.subject_of(suite, test, chosen)).question(metric, good, bad)
    sought = f"a shift in {question.metric}" if question.metric else "a failure"
    print(printable(f"{test}: looking for {sought} between {question.good} and {question.bad}"), flush=True)
    server.wait_until_ready()
    console = output.console()
    console.is_interactive = False  # the number of runs is not known, so each change gets a line
    view = ProgressView(console)

    def watch(progress: Progress) -> None:
        with suppress(OSError):  # a terminal that has gone is no reason to stop a test
            view.update(progress)

    async def search() -> State[Any]:
        on_progress.set(watch)
        return await engine.bisect(suite, test, metric, good, bad, site, return_state=True)

    if (state := run_until_stopped(search)) is None:
        print("Stopped. The same command goes on from here.")
        return 1
    print(printable(state.message or ""))
    return 0 if state.is_completed() else 1
