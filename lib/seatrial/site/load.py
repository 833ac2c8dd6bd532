"""Find the site that a run or a command means."""

import os
from pathlib import Path

from pydantic import ValidationError

from seatrial.site.block import Site
from seatrial.site.python_files import import_file, invalid_fields
from seatrial.spec.errors import BadInput
from seatrial.storage import gcs

EMBEDDED = "embedded"


def _chosen(ref: str | None) -> str | None:
    return ref or os.environ.get("SEATRIAL_SITE") or None


def needs_server(ref: str | None) -> bool:
    """Whether it names a saved block."""
    return (chosen := _chosen(ref)) is not None and not chosen.endswith(".py")


async def load_site(ref: str | None) -> Site:
    """A .py file that defines `site`, or a saved block; by default $SEATRIAL_SITE, else the embedded site."""
    site = await _find(_chosen(ref))
    gcs.configure(site.gcs_options)
    return site


async def _find(chosen: str | None) -> Site:
    if chosen is None:
        return Site(name=EMBEDDED)
    if chosen.endswith(".py"):
        site = getattr(import_file(Path(chosen)), "site", None)
        if not isinstance(site, Site):
            raise BadInput(f"{chosen} defines no site; add `site = Site(name=…)`")
        return site
    try:
        return await Site.aload(chosen)
    except RuntimeError as error:
        if not isinstance(error.__cause__, ValidationError):
            raise
        problems = invalid_fields(error.__cause__)
        raise BadInput(*(f"site {chosen!r}: {problem}; edit the block" for problem in problems)) from None
    except ValueError:
        raise BadInput(
            f"there is no site block {chosen!r}; save it, or give the path of a .py file"
        ) from None
