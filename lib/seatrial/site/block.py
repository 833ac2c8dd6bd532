"""The site as a Prefect block, and how a run or a command finds the one that it means."""

from contextlib import suppress
from pathlib import Path

import httpx
from prefect import get_client
from prefect.blocks.core import Block
from pydantic import ConfigDict, ValidationError

from seatrial.site import model
from seatrial.site.model import EMBEDDED, chosen_site
from seatrial.site.python_files import import_file, invalid_fields
from seatrial.spec.errors import BadInput, suggest
from seatrial.storage import gcs


class Site(model.Site, Block):
    __doc__ = model.Site.__doc__  # Prefect's form takes the help for each field from it
    _block_type_name = "Seatrial Site"
    _block_type_slug = "seatrial-site"
    model_config = ConfigDict(**Block.model_config | model.Site.model_config)


async def load_site(ref: str | None) -> Site:
    """Load a site from a .py file or a saved block. The default is $SEATRIAL_SITE, else the embedded site."""
    site = await _find(chosen_site(ref))
    gcs.configure(site.output_root, site.gcs_options)
    return site


async def _find(chosen: str | None) -> Site:
    if chosen is None:
        return Site(name=EMBEDDED)
    if chosen.endswith(".py"):
        site = getattr(import_file(Path(chosen)), "site", None)
        if not isinstance(site, Site):
            raise BadInput(f"{chosen} defines no site; add `site = Site(name=…)`")
        site._file = chosen
        return site
    try:
        return await Site.aload(chosen)
    except RuntimeError as error:
        if not isinstance(error.__cause__, ValidationError):
            raise
        problems = invalid_fields(error.__cause__)
        raise BadInput(*(f"site {chosen!r}: {problem}; edit the block" for problem in problems)) from None
    except ValueError:
        saved = await _saved_sites()
        fix = suggest(chosen, saved) if saved else "deploy it, or give the path of a .py file"
        raise BadInput(f"there is no site block {chosen!r}; {fix}") from None


async def _saved_sites() -> list[str]:
    with suppress(httpx.HTTPStatusError):  # until one is saved, the server does not know the type
        async with get_client() as client:
            documents = await client.read_block_documents_by_type(Site.get_block_type_slug())
            return [str(document.name) for document in documents]
    return []
