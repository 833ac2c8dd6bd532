"""`seatrial accelerators`."""

from seatrial.cli import options, output
from seatrial.cli.embedded import site_of
from seatrial.spec.accelerators import families
from seatrial.spec.errors import BadInput

SHOWN = 8  # of each family, when all are listed


def accelerators(family: str = "", /, *, site: options.SiteRef = None, json: options.Json = False) -> None:
    """List the names that a test's `accelerator` takes, with the site's own.

    Parameters
    ----------
    family
        A family to list in full, such as v5p or a100.
    """
    own = site_of(site).accelerators
    if not (found := families(family, own)):
        raise BadInput(f"there is no family {family!r}; choose from {', '.join(families(own=own))}")
    fields = ("name", "family", "chips", "hosts", "topology", "machine_type")
    listed = [
        {name: getattr(each, name) for name in fields} for members in found.values() for each in members
    ]
    if json:
        output.print_json(listed)
    elif family:
        output.print_table(listed)
    else:
        rows = []
        for name, members in found.items():
            more = f" and {len(members) - SHOWN} more, to {members[-1].name}" if members[SHOWN:] else ""
            rows.append({"family": name, "names": " ".join(each.name for each in members[:SHOWN]) + more})
        output.print_table([*rows, {"family": "CPUs", "names": "MACHINE_TYPE-HOSTS, as n2-standard-64-1"}])
