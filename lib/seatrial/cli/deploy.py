"""`seatrial init`, `import-xlml` and `deploy`, which write a repository and save it to Prefect's server."""

import asyncio
import contextlib
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from seatrial.cli import options, output
from seatrial.cli.embedded import EmbeddedServer, choose_server
from seatrial.report.text import count
from seatrial.site.model import is_block
from seatrial.spec.errors import BadInput, InfraError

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
    from seatrial.deploy.apply import apply, create_tables
    from seatrial.deploy.project import PREFECT_YAML, pin_image, read_project, render_yaml, yaml_is_stale
    from seatrial.site.block import load_site

    from_block = is_block(site)
    if from_block or not write_yaml:
        if isinstance(server := choose_server(site, by_profile=True), EmbeddedServer):
            raise BadInput(NO_SERVER)
        server.wait_until_ready()
    with output.stdout_reserved():
        project = asyncio.run(pin_image(read_project(asyncio.run(load_site(site)))))
    if write_yaml:
        PREFECT_YAML.write_text(render_yaml(project), "utf-8")
        print(f"Wrote {PREFECT_YAML} for the site {project.site.name!r}.")
        return
    output.warn(*project.warnings)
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
            output.say(*_describe(change, dry_run))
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


def init(
    folder: Path = Path(), /, *, target: Literal["local", "gke", "kubernetes", "slurm"] = "local"
) -> None:
    """Start a repository of suites, with a site and all that deploying needs. No file is overwritten.

    Parameters
    ----------
    folder
        Default: the current one.
    target
        Where the site's tests run. With `local`, all runs on this machine.
    """
    from seatrial.deploy import starter

    source = starter.installed_from()
    try:
        _create(folder, starter.files(starter.site_name(folder.resolve()), source, target))
        _create(folder, _prefect_yaml(folder))
    except OSError as error:
        raise BadInput(f"cannot write {error.filename}: {error.strerror}; choose another folder") from None
    if target != "local":
        warn_of_source(source, has_image=target in starter.IN_PODS)
    print("In that folder, try: seatrial run smoke")


def warn_of_source(source: str, has_image: bool = True) -> None:
    """Say what the flow image's build needs in order to fetch Seatrial."""
    if source.removeprefix("git+").startswith("file:"):
        who = "other machines and `docker build`" if has_image else "other machines"
        output.warn(
            f"pyproject.toml depends on {source}, which {who} cannot reach; "
            "put Seatrial's git URL there before you share it"
        )
    elif not has_image:
        return
    elif source.startswith("git+ssh:"):
        output.warn(f"pyproject.toml depends on {source}; give `docker build` your key with `--ssh default`")
    else:  # an address does not show whether it is private
        flag = "--secret id=netrc,src=$HOME/.netrc"
        output.say(f"If {source} needs a password, give `docker build` that with `{flag}`.")


def _create(folder: Path, files: dict[str, str]) -> None:
    for name, text in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            with path.open("x", encoding="utf-8") as file:
                file.write(text)
            output.say(f"created {path}")
        except FileExistsError:
            output.say(f"kept {path}, which exists")


def _prefect_yaml(folder: Path) -> dict[str, str]:
    """Return that file by its name, or nothing if a person's own file in the folder has a mistake."""
    from seatrial.deploy.project import read_project, render_yaml
    from seatrial.site.block import load_site

    try:
        with contextlib.chdir(folder), output.stdout_reserved():
            return {"prefect.yaml": render_yaml(read_project(asyncio.run(load_site("blocks/prod.py"))))}
    except BadInput as error:
        output.warn(f"prefect.yaml is not written: {error}")
        return {}


def import_xlml(checkout: Path, /, *, into: Path, json: options.Json = False) -> None:
    """Write a repository of suites from xlml's DAGs. This executes the checkout's DAG files.

    They run in a child process that has no credentials, and can start no program and reach no network.

    Parameters
    ----------
    checkout
        The root of xlml's repository.
    into
        The folder to write. A file there that a person has edited is kept.
    """
    from seatrial.deploy import starter
    from seatrial.xlml import environment, repository, suites

    checkout, site, source = checkout.resolve(), starter.site_name(into.resolve()), starter.installed_from()
    try:
        python = environment.prepare(checkout)
        output.warn(f"executing the DAG files of {checkout}, with no credentials, programs or network")
        result = suites.Import(environment.record(python, checkout))
        if not result.suites:
            reasons = [f"{entry['file']}: {entry['reason']}" for entry in result.left_out]
            raise BadInput(f"{checkout} has no test that can be imported, so nothing is written", *reasons)
        files = starter.files(site, source, "gke")
        del files["flows/example/smoke.py"], files[starter.WORKFLOW_PATH]
        files["pyproject.toml"] += repository.RUFF
        files["README.md"] = files["README.md"].replace("smoke", result.suites[0].name)
        kept = repository.write(into, files | repository.files(result, site, checkout, python))
        kept += repository.write(into, _prefect_yaml(into))
    except OSError as error:
        raise BadInput(f"cannot use {error.filename}: {error.strerror}; check both folders") from None
    warn_of_source(source)
    for name in kept:
        beside = f"; compare it with {name}.new" if (into / f"{name}.new").exists() else ""
        output.warn(f"{name} was edited, and is kept as it is{beside}")
    tests = sum(len(suite.tests) for suite in result.suites)
    if json:
        output.print_json({"suites": len(result.suites), "tests": tests, "left_out": result.left_out})
        return
    lost = sum("test" in entry for entry in result.left_out)
    print(f"Imported {count(tests, 'test')} in {count(len(result.suites), 'suite')}.")
    print(f"Left out {count(lost, 'test')}, and {count(len(result.left_out) - lost, 'other DAG')}.")
    output.say(f"Read {into / 'MIGRATION.md'}, and in that folder try: seatrial plan --site blocks/prod.py")
