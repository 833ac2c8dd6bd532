"""Bring Prefect's server in line with a project, sparing what people have edited there."""

from dataclasses import dataclass, field
from itertools import chain
from typing import Literal
from uuid import UUID

import httpx
from prefect import get_client
from prefect.blocks.core import Block
from prefect.client.orchestration import SyncPrefectClient
from prefect.exceptions import ObjectLimitReached, ObjectUnsupported
from pydantic import Field

from seatrial.deploy.merge import Merge, digest, merge
from seatrial.deploy.objects import KINDS, Automation, Deployment, Limit, Pool, ServerObject, SiteBlock
from seatrial.deploy.prefect_yaml import SCHEDULE_SLUG
from seatrial.deploy.project import Json, Project, read_automations
from seatrial.engine.capacity import lock_name
from seatrial.flows.revive import revive
from seatrial.flows.suite import Suite
from seatrial.site.model import Site
from seatrial.spec.errors import InfraError
from seatrial.spec.text import one_line


class Ledger(Block):
    """The fields that `seatrial deploy` last wrote for a site. It detects edits by these, so leave them."""

    _block_type_name = "Seatrial Ledger"
    _block_type_slug = "seatrial-ledger"

    production: bool = False
    written: dict[str, dict[str, str]] = Field(default_factory=dict)  # by "KIND NAME", each field's digest


@dataclass(frozen=True)
class Change:
    kind: str
    name: str
    action: Literal["create", "update", "none", "obsolete"]
    changed: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    kept_for: str | None = None  # the production site whose pool it is; otherwise a person edited it


def apply(project: Project, *, dry_run: bool, overwrite: bool, save_site: bool = True) -> list[Change]:
    """Save a project to Prefect's server, and return the changes. Without `save_site`, its block is left alone."""
    try:
        with get_client(sync_client=True) as client:
            deploy = _Deploy(client, project.site.name, dry_run, overwrite)
            try:
                deploy.sync_all(project, save_site)
            finally:
                deploy.save_ledger()
            return deploy.changes
    except (ObjectLimitReached, ObjectUnsupported) as error:
        raise _failure(error.http_exc) from error
    except httpx.HTTPError as error:
        raise _failure(error) from error


def create_tables(project: Project, *, dry_run: bool) -> list[Change]:
    """Create the history's tables ahead of the first run, since a new one may refuse rows for some minutes."""
    suites = [entry.flow for entry in project.entries if isinstance(entry.flow, Suite)]
    datasets = dict.fromkeys([None, *(suite.definition.dataset for suite in suites)])
    created = (project.site.open_history(dataset).create_tables(dry_run=dry_run) for dataset in datasets)
    return [Change("table", name, "create") for name in dict.fromkeys(chain.from_iterable(created))]


def _failure(error: Exception) -> InfraError:
    if isinstance(error, httpx.HTTPStatusError) and error.response.status_code in (401, 403):
        return InfraError(
            f"Prefect's server refused: {one_line(error.response.text)}; on Prefect Cloud, check that the plan "
            "has Kubernetes work pools and room for this, and that the key has the role Developer",
            "config",
        )
    return InfraError(f"Prefect's server failed: {error}; it is safe to deploy again")


class _Deploy:
    def __init__(self, client: SyncPrefectClient, site: str, dry_run: bool, overwrite: bool) -> None:
        self._client, self._site, self._dry_run, self._overwrite = client, site, dry_run, overwrite
        self._others = _ledgers(client)
        self._before = self._others.pop(site, Ledger())
        self._ledger = Ledger(production=self._before.production, written=dict(self._before.written))
        self.changes: list[Change] = []

    def sync_all(self, project: Project, save_site: bool) -> None:
        client = self._client
        site = self._site_block(project.site) if save_site else project.site
        self._ledger.production = site.production
        for name, template in project.pools.items():
            self._pool(Pool(client, name), {"template": template})
        for name, target in site.targets.items():
            if target.capacity:
                self._sync(Limit(client, lock_name(self._site, name)), {"limit": 1, "active": True})
        for entry in project.entries:
            fields = Deployment.fields(entry, project.job_variables, entry.is_active_on(site))
            self._sync(Deployment(client, f"{entry.flow.name}/{self._site}"), fields)
        revive_id = Deployment(client, f"{revive.name}/{self._site}").id() or UUID(int=0)  # on a dry run
        for automation in read_automations(self._site, revive_id):
            self._sync(Automation(client, automation.name), Automation.fields(automation))
        self._find_obsolete()

    def save_ledger(self) -> None:
        before, now = self._before, self._ledger
        if not self._dry_run and (now.production, now.written) != (before.production, before.written):
            now.save(self._site, overwrite=True)

    def _site_block(self, site: Site) -> Site:
        """Save the site's block, and return the site with the edits that were made on the server."""
        block = SiteBlock(self._client, self._site)
        return block.site(self._sync(block, block.fields(site)).fields)

    def _pool(self, pool: Pool, wanted: Json) -> None:
        """Save a work pool, unless another production site has written it."""
        key = _key(pool)
        writers = {name: ledger for name, ledger in self._others.items() if key in ledger.written}
        owner = next((name for name, ledger in writers.items() if ledger.production), None)
        ours = self._ledger.production and key in self._ledger.written
        if owner and not ours and (live := pool.read()):
            kept = merge(wanted, live, {}, overwrite=False).kept
            self.changes.append(
                Change(pool.kind, pool.name, "none", kept=kept, kept_for=owner if kept else None)
            )
            return
        for ledger in writers.values():
            self._ledger.written.setdefault(key, ledger.written[key])
        self._sync(pool, wanted)

    def _sync(self, target: ServerObject, wanted: Json) -> Merge:
        live = target.read()
        written = self._ledger.written.get(_key(target), {})
        written = written | {name: digest(live[name]) for name in target.from_code if live}
        merged = merge(wanted, live or {}, written, self._overwrite or live is None)
        if merged.changed and not self._dry_run:
            target.write(merged.fields, live)
        self._ledger.written[_key(target)] = merged.written
        if live is None:
            self.changes.append(Change(target.kind, target.name, "create"))
        else:
            action: Literal["update", "none"] = "update" if merged.changed else "none"
            self.changes.append(Change(target.kind, target.name, action, merged.changed, merged.kept))
        return merged

    def _find_obsolete(self) -> None:
        current = {(change.kind, change.name) for change in self.changes} | {(SiteBlock.kind, self._site)}
        for key in list(self._ledger.written):
            kind, _, name = key.partition(" ")
            if (kind, name) in current:
                continue
            target = KINDS[kind](self._client, name)
            if target.read() is None:
                del self._ledger.written[key]
                continue
            paused = target.pause_schedules(self._dry_run) if isinstance(target, Deployment) else []
            if SCHEDULE_SLUG in paused:  # not a person's edit, so it ends if the suite comes back
                self._ledger.written[key] = self._ledger.written[key] | {"schedule.active": digest(False)}
            self.changes.append(Change(kind, name, "obsolete", [f"paused: schedule {s}" for s in paused]))


def _key(target: ServerObject) -> str:
    return f"{target.kind} {target.name}"


def _ledgers(client: SyncPrefectClient) -> dict[str, Ledger]:
    try:
        documents = client.read_block_documents_by_type(Ledger.get_block_type_slug())
    except httpx.HTTPStatusError as error:
        if error.response.status_code != httpx.codes.NOT_FOUND:
            raise
        return {}
    return {str(document.name): Ledger(**document.data) for document in documents}
