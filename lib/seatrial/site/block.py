"""The site as a Prefect block, and how a run or a command finds the one that it means."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
from prefect import get_client
from prefect.blocks.core import Block
from prefect.client.schemas.objects import BlockDocument
from prefect.exceptions import ObjectNotFound
from pydantic import ConfigDict, ValidationError

from seatrial.site import model
from seatrial.site.model import EMBEDDED, chosen_site
from seatrial.site.python_files import import_file, invalid_fields
from seatrial.spec.errors import BadInput, suggest
from seatrial.storage import gcs


class Site(model.Site, Block):
    __doc__ = model.Site.__doc__
    _block_type_name = "Seatrial Site"
    _block_type_slug = "seatrial-site"
    model_config = ConfigDict(**Block.model_config | model.Site.model_config)

    @classmethod
    def model_json_schema(cls, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Return the schema of Prefect's form. It has no default but None, or the older form would omit it."""
        schema = super().model_json_schema(*args, **kwargs)
        for field in schema["properties"].values():
            if field.get("default") is not None:
                del field["default"]
        return schema


class DamagedSite(BadInput):
    """A saved site has lost a field, or has a wrong one."""

    def __init__(self, name: str, data: dict[str, Any], *problems: str) -> None:
        super().__init__(*problems)
        self._name, self._data = name, data

    def remains(self) -> Site:
        """Return the site with a default for each such field. It is fit only for removing hardware."""
        sound = {"name": self._name}
        for field, value in self._data.items():
            with suppress(ValidationError):
                Site.model_validate({"name": EMBEDDED, field: value})
                sound[field] = value
        return _with_storage(Site.model_validate(sound))


def lost_fields(saved: BlockDocument) -> list[str]:
    """Return what a saved site lacks, by its own schema. The form saves no field whose JSON has a mistake."""
    whole = saved.block_schema.fields if saved.block_schema else {}

    def lost(data: Any, schema: dict[str, Any]) -> Iterator[str]:
        for name, field in schema.get("properties", {}).items() if isinstance(data, dict) else ():
            if field.get("type") == "array":  # the form leaves out an empty list, as it does a default
                item = whole["definitions"].get(field["items"].get("$ref", "").rpartition("/")[2], {})
                for index, each in enumerate(data[name] if isinstance(data.get(name), list) else ()):
                    yield from (f"{name}.{index}.{inner}" for inner in lost(each, item))
            elif name not in data and "default" not in field:
                yield name

    return list(lost(saved.data, whole))


async def load_site(ref: str | None) -> Site:
    """Load a site from a .py file or a saved block. The default is $SEATRIAL_SITE, else the embedded site."""
    return _with_storage(await _find(chosen_site(ref)))


def _with_storage(site: Site) -> Site:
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
        async with get_client() as client:
            saved = await client.read_block_document_by_name(chosen, Site.get_block_type_slug())
    except ObjectNotFound:
        names = await _saved_sites()
        fix = suggest(chosen, names) if names else "deploy it, or give the path of a .py file"
        raise BadInput(f"there is no site block {chosen!r}; {fix}") from None
    if lost := lost_fields(saved):
        fix = "`seatrial deploy --site FILE` restores it, or fill it in again in the block"
        raise DamagedSite(chosen, saved.data, f"site {chosen!r} has lost its {', '.join(lost)}; {fix}")
    try:
        return Site.model_validate(saved.data)
    except ValidationError as error:
        problems = (f"site {chosen!r}: {problem}; edit the block" for problem in invalid_fields(error))
        raise DamagedSite(chosen, saved.data, *problems) from None


async def _saved_sites() -> list[str]:
    with suppress(httpx.HTTPStatusError):  # until one is saved, the server does not know the type
        async with get_client() as client:
            documents = await client.read_block_documents_by_type(Site.get_block_type_slug())
            return [str(document.name) for document in documents]
    return []
