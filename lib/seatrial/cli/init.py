"""`seatrial init` and `seatrial import-xlml`, which write a repository."""

import asyncio
import contextlib
import os
from pathlib import Path

from seatrial.cli import options, output
from seatrial.report.text import count
from seatrial.spec.errors import BadInput
from seatrial.spec.text import printable


def init(folder: Path = Path(), /) -> None:
    """Start a repository of suites, with a site and all that deploying needs. No file is overwritten.

    Parameters
    ----------
    folder
        Default: the current one.
    """
    os.environ.setdefault("DO_NOT_TRACK", "1")
    from seatrial.deploy import starter

    source = starter.installed_from()
    try:
        for name, text in starter.files(starter.site_name(folder.resolve()), source).items():
            _create(folder / name, text)
        try:
            _create(folder / "prefect.yaml", prefect_yaml(folder))
        except BadInput as error:  # in a file that was there before
            output.warn(f"prefect.yaml is not written: {error}")
    except OSError as error:
        raise BadInput(f"cannot write {error.filename}: {error.strerror}; choose another folder") from None
    warn_of_source(source)
    print("In that folder, try: seatrial run smoke")


def warn_of_source(source: str) -> None:
    """Say what the flow image's build needs in order to fetch Seatrial."""
    if source.removeprefix("git+").startswith("file:"):
        output.warn(
            f"pyproject.toml depends on {source}, which other machines and `docker build` cannot reach; "
            "put Seatrial's git URL there before you share it"
        )
    elif source.startswith("git+ssh:"):
        output.warn(f"pyproject.toml depends on {source}; give `docker build` your key with `--ssh default`")
    else:  # an address does not show whether it is private
        flag = "--secret id=netrc,src=$HOME/.netrc"
        print(printable(f"If {source} needs a password, give `docker build` that with `{flag}`."))


def _create(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        print(printable(f"kept {path}, which exists"))
    else:
        print(printable(f"created {path}"))


def prefect_yaml(folder: Path) -> str:
    from seatrial.deploy.project import read_project, render_yaml
    from seatrial.site.block import load_site

    with contextlib.chdir(folder), output.stdout_reserved():
        return render_yaml(read_project(asyncio.run(load_site("blocks/prod.py"))))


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
    os.environ.setdefault("DO_NOT_TRACK", "1")
    from seatrial.deploy import github, starter
    from seatrial.xlml import environment, repository, suites

    checkout, site, source = checkout.resolve(), starter.site_name(into.resolve()), starter.installed_from()
    try:
        python = environment.prepare(checkout)
        output.warn(f"executing the DAG files of {checkout}, with no credentials, programs or network")
        result = suites.Import(environment.record(python, checkout))
        if not result.suites:
            reasons = [f"{entry['file']}: {entry['reason']}" for entry in result.left_out]
            raise BadInput(f"{checkout} has no test that can be imported, so nothing is written", *reasons)
        files = starter.files(site, source)
        del files["flows/example/smoke.py"], files[github.PATH]
        files["pyproject.toml"] += repository.RUFF
        files["README.md"] = files["README.md"].replace("smoke", result.suites[0].name)
        kept = repository.write(into, files | repository.files(result, site, checkout, python))
        try:
            kept += repository.write(into, {"prefect.yaml": prefect_yaml(into)})
        except BadInput as error:  # in a file that a person has edited
            output.warn(f"prefect.yaml is not written: {error}")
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
    print(
        printable(
            f"Read {into / 'MIGRATION.md'}, and in that folder try: seatrial plan --site blocks/prod.py"
        )
    )
