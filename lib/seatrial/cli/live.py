"""`seatrial status`, `cancel` and `janitor`, which show and stop what holds hardware."""

import asyncio
import datetime as dt
from dataclasses import asdict

from seatrial import clock
from seatrial.cli import options, output
from seatrial.cli.embedded import choose_server, open_site, site_of
from seatrial.records import live
from seatrial.records.hardware import Released, kept_workloads, releases
from seatrial.report import text
from seatrial.report.status import LiveRow, SiteStatus, read_status
from seatrial.retry import Backoff, poll
from seatrial.site.model import Site
from seatrial.spec.errors import BadInput, InfraError, suggest
from seatrial.spec.names import pick
from seatrial.spec.text import one_line, printable


def status(*, site: options.SiteRef = None, json: options.Json = False) -> int:
    """List the site's live and kept tests, and what each target holds of its capacity."""
    opened = site_of(site)
    found = asyncio.run(read_status(opened))
    output.warn(*found.problems)
    if json:
        output.print_json([_document(row) for row in found.rows])
    else:
        _show(opened, found)
    return 1 if found.problems else 0


def _show(site: Site, found: SiteStatus) -> None:
    if found.rows:
        output.print_table([_cells(row, clock.now()) for row in found.rows])
    else:
        print(f"No test is live on the site {site.name!r}.")
    for row in found.rows:
        if row.enter:
            print(f"\nTo enter {one_line(row.id)}:", *map(printable, row.enter), sep="\n  ")
    print()
    targets = [
        {
            "target": name,
            "holds": str(found.held.get(name, "unknown")),
            "capacity": each.capacity or "no limit",
        }
        for name, each in site.targets.items()
    ]
    if targets:
        output.print_table(targets)


def _document(row: LiveRow) -> dict[str, str | None]:
    fields = {name: getattr(row, name) for name in ("suite", "id", "state", "target", "since", "waiting_for")}
    return fields | {"since": row.since.isoformat(timespec="seconds") if row.since else None}


def _cells(row: LiveRow, now: dt.datetime) -> dict[str, str]:
    return {
        "suite": row.suite,
        "test": row.id,
        "run": row.run_id[:8] + (" (trial)" if row.run and row.run.trial else ""),
        "state": row.state,
        "target": row.target,
        "since": f"{row.since:%H:%M} UTC ({text.duration(now - row.since)})" if row.since else "",
        "waiting for": row.waiting_for or "",
    }


# How long the test's run has to stop it, before its workload is deleted from here.
RUN_STOPS_IT = Backoff(first=0.1, longest=1, seconds=30)


def cancel(
    test: options.Test, /, *, suite: options.SuiteOfTest = None, run: str = "", site: options.SiteRef = None
) -> None:
    """Stop one queued, running or kept test, and give its hardware back. The rest of its run goes on.

    Parameters
    ----------
    run
        The start of its run's id, as `status` shows it, if the test is live in several runs.
    """
    opened = site_of(site)
    status = asyncio.run(read_status(opened))
    output.warn(*status.problems)
    row = _chosen(
        opened,
        [row for row in status.rows if suite in (None, row.suite) and row.run_id.startswith(run)],
        test,
    )
    try:
        asyncio.run(_stop(opened, row))
    except OSError as error:
        raise InfraError(f"cannot cancel through {opened.output_root}: {error}") from error
    print(one_line(f"{'Released' if row.state == 'kept' else 'Cancelled'} {row.suite}/{row.id}."))


def _chosen(site: Site, rows: list[LiveRow], test: str) -> LiveRow:
    known = {row.id for row in rows}
    ids = pick(test, known)
    if not (found := [row for row in rows if row.id in ids]):
        fix = suggest(test, known) if known else f"see `{site.command('status')}`"
        raise BadInput(f"no test {test!r} is live or kept; {fix}")
    if len(ids) > 1:
        raise BadInput(f"{test!r} matches {len(ids)} tests, and cancel stops one; {suggest('', ids)}")
    if len({row.run_id for row in found}) > 1:
        choices = " or ".join(f"--run {row.run_id[:8]} ({row.suite}, {row.state})" for row in found)
        raise BadInput(f"{test!r} is in several runs; add --suite, or {choices}")
    # After a Retry, an earlier attempt may still be kept.
    return min(found, key=lambda row: row.state == "kept")


async def _stop(site: Site, row: LiveRow) -> None:
    root, workload, has_stopped = site.output_root, row.workload, False

    async def has_left_its_run() -> bool:
        nonlocal workload
        run = await asyncio.to_thread(live.runs(site).get, row.run_id)
        test = run.tests.get(row.id) if run else None
        workload = test.workload if test else workload
        return not test

    if row.run:  # also if its process is gone, for the one that may take over
        await asyncio.to_thread(live.request_cancel, root, row.run, row.id)
        has_stopped = not row.run.is_alive or bool(await poll(has_left_its_run, RUN_STOPS_IT))
    if workload and row.target in site.targets:  # the run's own delete may have failed
        backend = site.backend(row.target)
        try:
            await backend.delete(workload)
        finally:
            await backend.close()
        await asyncio.to_thread(kept_workloads(site).remove, workload)
        if row.state == "kept":
            await asyncio.to_thread(releases(site, row.run_id).put, workload, Released(at=clock.now()))
    elif workload and not (row.run and row.run.is_alive):
        raise BadInput(
            f"the site no longer has target {row.target!r}; the janitor removes {workload} at its expiry"
        )
    elif not has_stopped:
        raise InfraError(
            f"the run of {row.id!r} has not answered yet; the request stands, so see `{site.command('status')}`"
        )


def janitor(*, site: options.SiteRef = None, dry_run: bool = False, json: options.Json = False) -> int:
    """Remove workloads that have expired or whose run has ended or died, and scale idle node pools down.

    It also adds to the history the results that were kept during an outage.

    Parameters
    ----------
    dry_run
        Only say what would be removed.
    """
    server = choose_server(site, by_profile=True)
    from seatrial.flows.janitor import sweep
    from seatrial.site.block import DamagedSite

    try:
        chosen: Site | DamagedSite = open_site(site, server)
    except DamagedSite as damaged:
        chosen = damaged
    try:
        server.wait_until_ready()
    except (BadInput, InfraError) as error:
        output.warn(str(error))  # what has expired can be removed all the same
    report = asyncio.run(sweep(chosen, dry_run))
    output.warn(*report.problems)
    if json:
        removed = [asdict(removal) for removal in report.removed]
        output.print_json({"dry_run": dry_run, "removed": removed, "problems": report.problems})
    elif report.removed:
        verb = "would remove" if dry_run else "removed"
        output.say(*(f"{verb} {each.name} from {each.target}: {each.reason}" for each in report.removed))
    else:
        print(
            "Nothing was removed, but the check was incomplete." if report.problems else "Nothing to remove."
        )
    return 1 if report.problems else 0
