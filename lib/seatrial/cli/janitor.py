"""`seatrial janitor`."""

import asyncio
from dataclasses import asdict

from seatrial.cli import options, output
from seatrial.cli.embedded import EmbeddedServer, configured_server, open_site
from seatrial.spec.errors import BadInput, InfraError
from seatrial.spec.text import printable


def janitor(*, site: options.SiteRef = None, dry_run: bool = False, json: options.Json = False) -> int:
    """Remove workloads that have expired or whose run has ended or died, and scale idle node pools down.

    It also adds to the history the results that were kept during an outage.

    Parameters
    ----------
    dry_run
        Only say what would be removed.
    """
    server = configured_server() or EmbeddedServer()
    with output.stdout_reserved():
        chosen = open_site(site, server)
    from seatrial.flows.janitor import sweep

    try:
        server.wait_until_ready()
    except (BadInput, InfraError) as error:
        output.warn(str(error))  # what has expired can be removed all the same
    report = asyncio.run(sweep(chosen, dry_run))
    for problem in report.problems:
        output.warn(problem)
    if json:
        removed = [asdict(removal) for removal in report.removed]
        output.print_json({"dry_run": dry_run, "removed": removed, "problems": report.problems})
    else:
        verb = "would remove" if dry_run else "removed"
        lines = [f"{verb} {each.name} from {each.target}: {each.reason}" for each in report.removed]
        none = (
            "Nothing was removed, but the check was incomplete." if report.problems else "Nothing to remove."
        )
        print("\n".join(map(printable, lines)) or none)
    return 1 if report.problems else 0
