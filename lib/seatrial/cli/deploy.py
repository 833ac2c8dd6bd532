"""`seatrial deploy`."""

import asyncio
import os
from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING

from seatrial.cli import options, output
from seatrial.cli.embedded import configured_server
from seatrial.site.model import is_block
from seatrial.spec.errors import BadInput, InfraError
from seatrial.spec.text import printable

if TYPE_CHECKING:
    from seatrial.deploy.apply import Change

NO_SERVER = "Prefect's settings name no server; run `prefect cloud login`, or set PREFECT_API_URL"
MAX_LINES = 10  # for one object


def deploy(
    *,
    site: options.SiteRef = None,
    dry_run: bool = False,
    overwrite: bool = False,
    write_yaml: bool = False,
    json: options.Json = False,
) -> None:
    """Save the site, work pools, limits, deployments and automations to Prefect's server.

    Parameters
    ----------
    site
        A .py file or a saved block's name. Default: $SEATRIAL_SITE.
    dry_run
        Only say what would change.
    overwrite
        Also undo what was edited on the server, such as a paused schedule.
    write_yaml
        Only write prefect.yaml for this site. Nothing is saved to a server.
    """
    if write_yaml and (dry_run or overwrite or json):
        raise BadInput("--write-yaml only writes prefect.yaml; leave out --dry-run, --overwrite and --json")
    os.environ.setdefault("DO_NOT_TRACK", "1")
    from seatrial.deploy.apply import apply, create_tables
    from seatrial.deploy.project import PREFECT_YAML, pin_image, read_project, render_yaml, yaml_is_stale
    from seatrial.site.block import load_site

    from_block = is_block(site)
    if from_block or not write_yaml:
        if (server := configured_server()) is None:
            raise BadInput(NO_SERVER)
        server.wait_until_ready()
    with output.stdout_reserved():
        project = asyncio.run(pin_image(read_project(asyncio.run(load_site(site)))))
    if write_yaml:
        PREFECT_YAML.write_text(render_yaml(project), "utf-8")
        print(f"Wrote {PREFECT_YAML} for the site {project.site.name!r}.")
        return
    for warning in project.warnings:
        output.warn(warning)
    if yaml_is_stale(project):
        output.warn(f"{PREFECT_YAML} is stale; run this command again with --write-yaml")
    changes = apply(project, dry_run=dry_run, overwrite=overwrite, save_site=not from_block)
    try:
        changes += create_tables(project, dry_run=dry_run)
    except InfraError as error:
        output.warn(f"{error}; the first run will create the tables that are missing")
    if json:
        output.print_json(
            {"site": project.site.name, "dry_run": dry_run, "objects": list(map(asdict, changes))}
        )
    else:
        for change in changes:
            for line in _describe(change, dry_run):
                print(printable(line))
        print(_summary(changes, dry_run))


def _describe(change: "Change", dry_run: bool) -> list[str]:
    what, lines = f"{change.kind} {change.name}", []
    if change.action == "obsolete":
        lines = [f"obsolete {what}: deployed earlier, and no longer in this repository; delete it in the UI"]
        return lines + [f"    {'would pause' if dry_run else 'paused'} its schedule"] * bool(change.changed)
    if change.action != "none":
        verb = f"would {change.action}" if dry_run else f"{change.action}d"
        lines += [f"{verb} {what}", *_indented(change.changed)]
    if change.kept_for:
        lines.append(
            f"kept {what}: it belongs to the site {change.kept_for!r}; deploy that site to change it"
        )
    elif change.kept:
        lines.append(f"kept {what}: changed on the server; copy that here, or undo it with --overwrite")
    return lines + _indented(change.kept)


def _indented(lines: list[str]) -> list[str]:
    rest = [f"and {len(lines) - MAX_LINES} more"] if lines[MAX_LINES:] else []
    return [f"    {line}" for line in lines[:MAX_LINES] + rest]


def _summary(changes: "list[Change]", dry_run: bool) -> str:
    counts = Counter("update" if change.changed else change.action for change in changes)
    if not counts["create"] + counts["update"]:
        return "No changes."
    if dry_run:
        return f"{counts['create']} to create, {counts['update']} to update. Nothing was saved."
    return f"{counts['create']} created, {counts['update']} updated."
