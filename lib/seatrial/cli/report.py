"""`seatrial report`."""

import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from seatrial import storage
from seatrial.cli import options
from seatrial.cli.embedded import site_of
from seatrial.cli.output import print_json
from seatrial.spec.text import printable


def report(
    *,
    output: Annotated[str | None, Parameter(name=["--output", "-o"])] = None,
    days: int = 30,
    site: options.SiteRef = None,
    json: bool = False,
) -> None:
    """Write one HTML page that says what broke, whose fault it is, and since when.

    Parameters
    ----------
    output
        A file or a gs:// URL. Default: report.html.
    days
        How many days to look back. Default: 30.
    json
        Print the accelerator-hours by team and by kind of chip. The page is then written only with -o.
    """
    opened = site_of(site)  # before the import, since it settles Prefect's settings
    from seatrial.report.build import hours_document, write_report

    if output or not json:
        where = output or "report.html"
        where = where if storage.is_url(where) else str(Path(where).expanduser().absolute())
        summary = write_report(opened, where, days)
        print(summary, f"Report: {printable(where)}", sep="\n", file=sys.stderr if json else sys.stdout)
    if json:
        print_json(hours_document(opened, days))
