"""The flow that removes the workloads that no run is going to clean up."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import islice
from typing import Any

from prefect import State, flow, get_client, get_run_logger
from prefect.states import Completed, Crashed, Failed

from seatrial import clock
from seatrial.backends.base import Backend, Resource
from seatrial.engine.lifecycle import site_for, this_flow_run
from seatrial.orchestration import restarts
from seatrial.orchestration.schedules import cancel_if_overdue
from seatrial.orchestration.subflows import unfinished_subflows
from seatrial.records import live
from seatrial.records.hardware import Kept, dead_runs, kept_workloads, name_of_place, used_targets
from seatrial.records.history_writer import catch_up
from seatrial.records.retention import prune
from seatrial.records.run_record import RunRecord
from seatrial.records.starts import names_of
from seatrial.report import notify
from seatrial.site.block import DamagedSite
from seatrial.site.model import Site
from seatrial.spec.errors import BadInput, InfraError, explain
from seatrial.spec.text import one_line

PAGE = 200  # the most runs that Prefect gives at once
PREFECT_SECONDS = 60
# A run that began before a target left the site may still create workloads there.
FORGET_TARGET_AFTER = timedelta(days=2)
PROCESS_GONE = "the process of its run on this machine is gone"


@dataclass(frozen=True)
class Removal:
    target: str
    name: str
    reason: str


@dataclass
class Sweep:
    """What one pass of the janitor has found and done."""

    removed: list[Removal] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    seen: set[str] = field(default_factory=set)  # two targets may share a cluster
    # By the workload's name, or None if the site's output cannot be read.
    kept: dict[str, Kept] | None = None
    # Each leaked workload, with the key and the text of its notification.
    leaks: list[tuple[Resource, str, str]] = field(default_factory=list)


async def sweep(site: Site | DamagedSite, dry_run: bool) -> Sweep:
    """Clean up every target of a site, also under its former names. Trouble on one does not stop the others.

    Of a damaged site only the hardware is removed, on the targets that it still has or that runs have noted.
    """
    if isinstance(site, DamagedSite):
        reports = [Sweep(problems=site.problems)]
        reports += [await _sweep_targets(each, dry_run) for each in names_of(site.remains())]
    else:
        reports = [await _sweep(each, dry_run, is_former=each is not site) for each in names_of(site)]
    return Sweep(
        removed=[each for report in reports for each in report.removed],
        problems=[each for report in reports for each in report.problems],
    )


async def _sweep_targets(site: Site, dry_run: bool) -> Sweep:
    report = await _new_sweep(site)
    await asyncio.gather(*(_sweep_target(site, target, dry_run, report) for target in site.targets))
    await _sweep_former_targets(site, dry_run, report)
    return report


async def _sweep(site: Site, dry_run: bool, is_former: bool) -> Sweep:
    report = await _sweep_targets(site, dry_run)
    await asyncio.to_thread(_add_unrecorded_results, site, dry_run, report)
    if not is_former:  # the runs under its present name may need the outputs
        await asyncio.to_thread(_prune, site, dry_run, report)
    if not dry_run:
        with suppress(InfraError):  # every reader passes over them in time
            await _remove_live_files(site, report)
    if site.notify and not dry_run:
        await _notify(site, report)
    return report


async def sweep_dead_runs(site: Site) -> Sweep:
    """Remove what this machine's killed runs have left, and what was kept and has expired.

    With neither, no target is contacted.
    """
    report = await _new_sweep(site)
    await asyncio.gather(*(_sweep_target(site, name, False, report, only_dead=True) for name in site.targets))
    return report


async def _new_sweep(site: Site) -> Sweep:
    try:
        return Sweep(kept=await asyncio.to_thread(kept_workloads(site).list))
    except InfraError as error:
        return Sweep(problems=[f"could not read which workloads are kept: {explain(error)}"])


async def _sweep_former_targets(site: Site, dry_run: bool, report: Sweep) -> None:
    """Sweep each target that has left the site or was moved, and forget it once it has nothing left."""
    store, present = used_targets(site), set(map(name_of_place, site.targets.values()))
    try:
        for name, file in (await asyncio.to_thread(store.files)).items():
            if name in present or not (used := await asyncio.to_thread(store.get, name)):
                continue
            problems = len(report.problems)
            as_it_was = site.model_copy(update={"targets": {used.name: used.target}})
            is_empty = await _sweep_target(as_it_was, used.name, dry_run, report)
            if len(report.problems) > problems:
                report.problems[-1] += f"; the site no longer has it, so if it is gone, delete {file.url}"
            elif is_empty and not dry_run and clock.now() - file.modified > FORGET_TARGET_AFTER:
                await asyncio.to_thread(store.remove, name)
    except Exception as error:
        report.problems.append(f"could not read the site's former targets: {explain(error)}")


async def _notify(site: Site, report: Sweep) -> None:
    by_suite: dict[str, dict[str, str]] = defaultdict(dict)
    for resource, key, line in report.leaks:
        by_suite[resource.suite][key] = f"{resource.test_id} on {resource.target}: {line}"
    for suite, lines in by_suite.items():
        try:
            await notify.once(
                site, await notify.team_of(site, suite), f"{suite} left workloads behind", lines
            )
        except Exception as error:
            report.problems.append(f"could not notify the team of {suite}: {explain(error)}")


def _add_unrecorded_results(site: Site, dry_run: bool, report: Sweep) -> None:
    try:
        for file, result in catch_up(site, dry_run):
            if isinstance(result, Exception):
                report.problems.append(
                    one_line(f"could not add {file} to the history: {explain(result)}", 1000)
                )
            else:
                why = f"{result.suite}/{result.id}: its result {'would be' if dry_run else 'is now'} in the history"
                report.removed.append(Removal("output", file.removeprefix(site.output_root), why))
    except InfraError as error:
        report.problems.append(f"could not list the results that wait for the history: {explain(error)}")


def _prune(site: Site, dry_run: bool, report: Sweep) -> None:
    try:
        for output in prune(site, dry_run):
            why = "it is older than the site's output_retention"
            report.removed.append(Removal("output", output.removeprefix(site.output_root), why))
    except (BadInput, InfraError, OSError) as error:
        report.problems.append(f"could not remove old outputs: {explain(error)}")


async def _remove_live_files(site: Site, report: Sweep) -> None:
    """Remove the states that runs have left, so that one that died elsewhere keeps no place in a queue."""
    await asyncio.to_thread(live.remove_abandoned, site)
    runs = (await asyncio.to_thread(live.runs(site).list)).values()
    queued = {
        run.flow_run_id: run
        for run in runs
        if run.flow_run_id and any(test.ticket for test in run.tests.values()) and run.is_alive
    }
    for id, end in (await _final_states(site, set(queued), report)).items():
        if end and end.timestamp >= queued[id].renewed:
            await asyncio.to_thread(live.runs(site).remove, queued[id].run_id)


async def _sweep_target(
    site: Site, target: str, dry_run: bool, report: Sweep, only_dead: bool = False
) -> bool:
    """Sweep one target, and say whether it was seen to have no workload."""
    with dead_runs(site, target) as dead:
        expired = [
            each for each in (report.kept or {}).values() if each.target == target and each.has_expired
        ]
        if only_dead and not (dead.files or expired):
            return False
        backend = site.backend(target)
        try:
            listed = await backend.owned()
            resources = await _sweep_kept(site, backend, listed, expired, dry_run, report)
            orphans = [(each, PROCESS_GONE) for each in resources if each.run_id in dead.flow_run_ids]
            if (
                await _remove_all(backend, orphans, dry_run, report)
                and report.kept is not None
                and not dry_run
            ):
                dead.forget()
            if not only_dead:
                await _remove_ended(site, backend, resources, dry_run, report)
                idle = await backend.release_idle(dry_run)
                report.removed += [Removal(target, name, "no test needs it") for name in idle]
            return not listed
        except Exception as error:
            report.problems.append(f"target {target!r}: {explain(error)}")
            return False
        finally:
            await backend.close()


async def _sweep_kept(
    site: Site, backend: Backend, listed: list[Resource], expired: list[Kept], dry_run: bool, report: Sweep
) -> list[Resource]:
    """Remove the kept workloads whose time is up, and return the workloads that are not kept."""
    if any(each.may_be_kept for each in listed):
        # Read again after the listing, since a run may have kept one and ended meanwhile.
        report.kept = (await _new_sweep(site)).kept
    records, now = report.kept, clock.now()
    if records is None:
        return [each for each in listed if not each.may_be_kept or each.expires_at < now]
    by_name = {each.name: each for each in listed}

    async def expire(record: Kept) -> None:
        why = f"it was kept until {record.until:%Y-%m-%d %H:%M %Z}"
        due = [(by_name[record.name], why)] if record.name in by_name else []
        if await _remove_all(backend, due, dry_run, report) and not dry_run:
            await asyncio.to_thread(kept_workloads(site).remove, record.name)

    await asyncio.gather(*map(expire, expired))
    return [each for each in listed if each.name not in records or each.expires_at < now]


async def _remove_ended(
    site: Site, backend: Backend, resources: list[Resource], dry_run: bool, report: Sweep
) -> None:
    ends = await _final_states(site, {resource.run_id for resource in resources}, report)
    due = [(resource, why) for resource in resources if (why := _reason_to_remove(resource, ends, site))]
    await _remove_all(backend, due, dry_run, report)
    if not dry_run:
        for run_id in ends.keys() & {resource.run_id for resource, _ in due}:
            if end := ends[run_id]:
                await _close_subflows(run_id, end)


async def _remove_all(
    backend: Backend, due: list[tuple[Resource, str]], dry_run: bool, report: Sweep
) -> bool:
    """Remove the workloads that this sweep has not yet handled, and return whether all are gone."""
    due = [(resource, why) for resource, why in due if resource.name not in report.seen]
    report.seen |= {resource.name for resource, _ in due}
    return all(await asyncio.gather(*(_remove(backend, *each, dry_run, report) for each in due)))


async def _remove(backend: Backend, resource: Resource, why: str, dry_run: bool, report: Sweep) -> bool:
    try:
        if not dry_run:
            await backend.delete(resource.name)
    except Exception as error:
        report.problems.append(
            f"target {resource.target!r}: could not remove {resource.name}: {explain(error)}"
        )
        line = f"the janitor could not remove {resource.name}, and will keep trying: {explain(error)}"
        report.leaks.append((resource, notify.stuck(resource.name), line))
        return False
    line = f"the janitor removed {resource.name}, as {why}"
    if resource.name not in (report.kept or {}):  # that is no leak
        report.leaks.append((resource, f"removed-{resource.name}", line))
    report.removed.append(
        Removal(resource.target, resource.name, f"{resource.suite}/{resource.test_id}: {why}")
    )
    return True


async def _close_subflows(run_id: str, end: State[Any]) -> None:
    """End the subflows of a run that never restarted, which would show as Running for ever."""
    lost: State[Any] = Crashed(message=f"Its run ended {end.name}, and left it to the janitor.")
    async with asyncio.timeout(PREFECT_SECONDS), get_client() as client:
        for subflow in await unfinished_subflows(client, run_id):
            if subflow.created and subflow.created < end.timestamp:  # not one of a Retry that has just begun
                await client.set_flow_run_state(subflow.id, lost, force=True)


def _reason_to_remove(resource: Resource, ends: dict[str, State[Any] | None], site: Site) -> str | None:
    now = clock.now()
    if resource.expires_at < now:
        return f"it expired at {resource.expires_at:%Y-%m-%d %H:%M %Z}"
    if (end := ends.get(resource.run_id)) is None and resource.run_id in ends:
        return "its run was deleted"
    # A server that has restarted may hold back, for 15 minutes, the event that revives a crashed run.
    if end and now - end.timestamp > site.janitor_grace * (2 if end.is_crashed() else 1):
        return f"its run ended {end.name} at {end.timestamp:%Y-%m-%d %H:%M %Z}"
    return None


async def _final_states(site: Site, run_ids: set[str], report: Sweep) -> dict[str, State[Any] | None]:
    """Return the final states that Prefect knows of, and None for each run that was deleted."""
    found: dict[str, State[Any] | None] = {}
    remaining = iter(run_ids)
    try:
        while page := list(islice(remaining, PAGE)):
            async with asyncio.timeout(PREFECT_SECONDS), get_client() as client:
                found |= {str(run.id): run.state for run in await restarts.read_runs(client, page)}
    except Exception as error:
        report.problems.append(f"Prefect cannot be reached, so only what has expired is removed: {error!r}")
        return {}
    deleted = [id for id in run_ids - found.keys() if await _was_deleted(site, id)]
    return {id: state for id, state in found.items() if state and state.is_final()} | dict.fromkeys(deleted)


async def _was_deleted(site: Site, run_id: str) -> bool:
    """Say whether a run that Prefect does not know was this server's, and has no process. Another's may be alive."""
    with suppress(InfraError):
        header = await RunRecord(site.output_root, run_id).stored_header()
        published = await asyncio.to_thread(live.runs(site).get, run_id)
        return bool(header and header.server == restarts.server() and not (published and published.is_alive))
    return False


@flow(name="seatrial-janitor", persist_result=False)
async def janitor(site: str | None = None, dry_run: bool = False) -> State[Any]:
    """Remove the site's workloads that have expired or whose run has ended, and scale idle node pools down.

    It also adds to the history the results that it did not take at the time.
    """
    flow_run = this_flow_run()
    if overdue := await cancel_if_overdue(flow_run):
        return overdue
    try:
        report = await sweep(await site_for(flow_run, site), dry_run)
    except DamagedSite as damaged:
        report = await sweep(damaged, dry_run)
    logger, verb = get_run_logger(), "Would remove" if dry_run else "Removed"
    for problem in report.problems:
        logger.error("%s", problem)
    if report.removed:
        logger.warning("%s:\n%s", verb, "\n".join(f"{each.name}: {each.reason}" for each in report.removed))
    message = f"{verb} {', '.join(each.name for each in report.removed) or 'nothing'}"
    if report.problems:
        return Failed(message=one_line(f"{report.problems[0]}. {message}"))
    return Completed(message=one_line(message))
