"""`seatrial init`."""

import asyncio
import contextlib
import os
from pathlib import Path

from seatrial.cli import output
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
    from seatrial.deploy.prefect_yaml import render
    from seatrial.deploy.project import read_project
    from seatrial.site.block import load_site

    with contextlib.chdir(folder), output.stdout_reserved():
        return render(read_project(asyncio.run(load_site("blocks/prod.py"))))
