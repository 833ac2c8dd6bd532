"""Bring the objects on Prefect's server in line with a project, sparing what people have edited there.

Each kind is read and written as a flat set of fields. What was last written tells a change from an edit.
"""

import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, ClassVar, Literal
from uuid import UUID

import httpx
from prefect import get_client
from prefect.blocks.core import Block
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import actions
from prefect.client.schemas.objects import DeploymentSchedule
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule
from prefect.events.schemas.automations import AutomationCore
from prefect.exceptions import ObjectLimitReached, ObjectNotFound, ObjectUnsupported
from pydantic import Field, ValidationError

from seatrial.deploy.project import SCHEDULE_SLUG, DeployedFlow, Json, Project, pool_type, read_automations
from seatrial.engine.capacity import lock_name
from seatrial.flows.revive import revive
from seatrial.flows.suite import Suite
from seatrial.orchestration import compat
from seatrial.site import model
from seatrial.site.block import Site, lost_fields
from seatrial.site.python_files import invalid_fields
from seatrial.spec.errors import BadInput, InfraError
from seatrial.spec.text import one_line, shortened


@dataclass
class ServerObject(ABC):
    kind: ClassVar[str]
    client: SyncPrefectClient
    name: str

    def is_editable(self, field: str) -> bool:
        """Say whether a difference in a field, as last read, may be an edit. Any other is always written."""
        return True

    def read(self) -> Json | None:
        with suppress(ObjectNotFound):
            return self._read()
        return None

    @abstractmethod
    def _read(self) -> Json | None: ...

    @abstractmethod
    def write(self, fields: Json, live: Json | None) -> None: ...


class SiteBlock(ServerObject):
    """The site's block. Each target is one field, so an edit of one holds up no change to another."""

    kind = "site"
    _intact: Collection[str] = ()

    def is_editable(self, field: str) -> bool:
        return field.partition(".")[0] in self._intact  # one that has vanished is restored

    @staticmethod
    def fields(site: model.Site) -> Json:
        fields = site.model_dump(mode="json")
        targets = {f"targets.{name}": target for name, target in fields["targets"].items()}
        form = {"form": compat.schema_checksum(Site)}  # a block keeps its old form until it is saved again
        return {name: fields[name] for name in Site.model_fields if name != "targets"} | targets | form

    def site(self, fields: Json) -> Site:
        given = {name: value for name, value in fields.items() if value is not None and name != "form"}
        targets = {
            name.partition(".")[2]: given.pop(name) for name in list(given) if name.startswith("targets.")
        }
        try:
            return Site.model_validate({"targets": targets} | given)
        except ValidationError as error:
            fix = "correct the block, or pass --overwrite"
            raise BadInput(
                *(f"site {self.name!r}: {each}; {fix}" for each in invalid_fields(error))
            ) from None

    def _read(self) -> Json:
        saved = self.client.read_block_document_by_name(self.name, Site.get_block_type_slug())
        lost = {path.partition(".")[0] for path in lost_fields(saved)}
        self._intact = saved.data.keys() - lost
        # With no form, a block that has lost a field is saved again.
        form = {"form": saved.block_schema.checksum if saved.block_schema and not lost else None}
        try:
            return self.fields(Site.model_validate(saved.data)) | form
        except ValidationError:
            return saved.data | form

    def write(self, fields: Json, live: Json | None) -> None:
        site = self.site(fields)
        site.save(self.name, overwrite=True)
        if live is not None and live.keys() - self.fields(site).keys():
            # Saving merges, and would leave behind a field that Site does not have.
            saved = self.client.read_block_document_by_name(self.name, Site.get_block_type_slug())
            data = {name: saved.data[name] for name in Site.model_fields}
            self.client.update_block_document(
                saved.id, actions.BlockDocumentUpdate(data=data, merge_existing_data=False)
            )


@dataclass
class WorkPool(ServerObject):
    kind = "pool"
    type: str | None = None  # that it must have

    def _read(self) -> Json:
        pool = self.client.read_work_pool(self.name)
        if self.type not in (None, pool.type):
            raise BadInput(
                f"work pool {self.name!r} is of type {pool.type}, not {self.type}; delete or rename it"
            )
        return {"template": pool.base_job_template}

    def write(self, fields: Json, live: Json | None) -> None:
        template = fields["template"]
        if live is None:
            pool = actions.WorkPoolCreate(
                name=self.name, type=pool_type(template), base_job_template=template
            )
            self.client.create_work_pool(pool)
        else:
            self.client.update_work_pool(self.name, actions.WorkPoolUpdate(base_job_template=template))


class Limit(ServerObject):
    kind = "limit"

    def _read(self) -> Json:
        limit = self.client.read_global_concurrency_limit_by_name(self.name)
        return {"limit": limit.limit, "active": limit.active}

    def write(self, fields: Json, live: Json | None) -> None:
        if live is None:
            self.client.create_global_concurrency_limit(
                actions.GlobalConcurrencyLimitCreate(name=self.name, **fields)
            )
        else:
            self.client.update_global_concurrency_limit(
                self.name, actions.GlobalConcurrencyLimitUpdate(**fields)
            )


class Deployment(ServerObject):
    """A deployment. Only the schedule with our slug is managed."""

    kind = "deployment"

    def is_editable(self, field: str) -> bool:
        return field not in ("entrypoint", "parameter_openapi_schema")

    @staticmethod
    def fields(entry: DeployedFlow, job_variables: Json, active: bool) -> Json:
        schedule = CronSchedule(cron=entry.cron, timezone="UTC") if entry.cron else None
        return {
            "entrypoint": entry.entrypoint,
            "description": entry.flow.description or "",
            "parameters": entry.parameters,
            "parameter_openapi_schema": _without_empty_parts(entry.flow.parameters.model_dump_for_openapi()),
            "tags": entry.tags,
            "work_pool_name": entry.pool,
            "paused": False,
            "schedule": schedule and schedule.model_dump(mode="json"),
            "schedule.active": active if schedule else None,
        } | {f"job_variables.{name}": value for name, value in job_variables.items()}

    def id(self) -> UUID | None:
        with suppress(ObjectNotFound):
            return self.client.read_deployment_by_name(self.name).id
        return None

    def _read(self) -> Json:
        live = self.client.read_deployment_by_name(self.name)
        ours = self._our_schedule(live)
        return {
            "entrypoint": live.entrypoint,
            "description": live.description or "",
            "parameters": live.parameters,
            "parameter_openapi_schema": _without_empty_parts(live.parameter_openapi_schema or {}),
            "tags": sorted(live.tags),
            "work_pool_name": live.work_pool_name,
            "paused": live.paused,
            "schedule": ours and ours.schedule.model_dump(mode="json"),
            "schedule.active": ours and ours.active,
        } | {f"job_variables.{name}": value for name, value in live.job_variables.items()}

    def write(self, fields: Json, live: Json | None) -> None:
        plain = {name: value for name, value in fields.items() if not name.startswith(("schedule", "job_"))}
        plain["job_variables"] = {
            name.partition(".")[2]: value
            for name, value in fields.items()
            if name.startswith("job_variables.") and value is not None
        }
        if live is None:
            flow, _, name = self.name.partition("/")
            self.client.create_deployment(
                self.client.create_flow_from_name(flow), name, pull_steps=[], **plain
            )
        saved = self.client.read_deployment_by_name(self.name)
        if live is not None:
            # Naming the pool again would move the deployment to its default queue.
            if plain["work_pool_name"] == live["work_pool_name"]:
                del plain["work_pool_name"]
            self.client.update_deployment(saved.id, actions.DeploymentUpdate(**plain))
        self._write_schedule(saved, fields["schedule"], bool(fields["schedule.active"]))

    def pause_schedules(self, dry_run: bool) -> list[str]:
        """Pause every schedule, whoever added it. Return the slugs of those that were active."""
        saved = self.client.read_deployment_by_name(self.name)
        active = [schedule for schedule in saved.schedules if schedule.active]
        for schedule in [] if dry_run else active:
            self.client.update_deployment_schedule(saved.id, schedule.id, active=False)
        return [schedule.slug or str(schedule.id) for schedule in active]

    def _write_schedule(self, saved: DeploymentResponse, schedule: Json | None, active: bool) -> None:
        ours = self._our_schedule(saved)
        if schedule is None:
            if ours:
                self.client.delete_deployment_schedule(saved.id, ours.id)
            return
        new = actions.DeploymentScheduleCreate.model_validate(
            {"schedule": schedule, "active": active, "slug": SCHEDULE_SLUG}
        )
        if ours:
            self.client.update_deployment_schedule(saved.id, ours.id, active=active, schedule=new.schedule)
        else:
            body = [new.model_dump(mode="json", exclude_unset=True)]
            self.client.request(
                "POST", "/deployments/{id}/schedules", path_params={"id": saved.id}, json=body
            )

    @staticmethod
    def _our_schedule(deployment: DeploymentResponse) -> DeploymentSchedule | None:
        return next((each for each in deployment.schedules if each.slug == SCHEDULE_SLUG), None)


def _without_empty_parts(schema: Json) -> Json:
    """Remove the empty parts that `prefect deploy` writes into a parameter schema."""
    return {name: part for name, part in schema.items() if part}


class Automation(ServerObject):
    kind = "automation"

    @staticmethod
    def fields(automation: AutomationCore) -> Json:
        fields = automation.model_dump(
            mode="json", include=set(AutomationCore.model_fields) - {"name", "owner_resource"}
        )
        for name in ("after", "expect", "for_each"):  # sets, which come in any order
            fields["trigger"].get(name, []).sort()
        return fields

    def _read(self) -> Json | None:
        found = self.client.read_automations_by_name(self.name)
        return self.fields(found[0]) if found else None

    def write(self, fields: Json, live: Json | None) -> None:
        automation = AutomationCore(name=self.name, **fields)
        if live is None:
            self.client.create_automation(automation)
        else:
            self.client.update_automation(self.client.read_automations_by_name(self.name)[0].id, automation)


KINDS: dict[str, type[ServerObject]] = {
    each.kind: each for each in (SiteBlock, WorkPool, Limit, Deployment, Automation)
}


@dataclass(frozen=True)
class Merge:
    fields: Json  # as they should be on the server
    written: dict[str, str]  # a digest of each, to remember
    changed: list[str]  # for people
    kept: list[str]  # where the server differs, and is left so


def merge(wanted: Json, live: Json, written: dict[str, str], overwrite: bool) -> Merge:
    """Merge the wanted fields into the live ones. A field that is absent counts as None."""
    result = Merge({}, {}, [], [])
    for name in wanted | live:
        new, old = wanted.get(name), live.get(name)
        last = written.get(name, digest(None))
        edited = old != new and digest(old) != last
        differences = list(_differences(name, old, new))
        if edited and not overwrite:
            result.fields[name], result.written[name] = old, last
            result.kept.extend(path for path, _, _ in differences)
        else:
            result.fields[name], result.written[name] = new, digest(new)
            # What someone typed into the UI, or in place of a block's name, may be a secret, so it is never shown.
            result.changed.extend(
                f"{path}: changed"
                if name in ("secrets", "form") or path.endswith("credentials")
                else f"{path}: {'(edited)' if edited else _brief(before)} → {_brief(after)}"
                for path, before, after in differences
            )
    return result


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _differences(path: str, old: Any, new: Any) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in new | old:
            yield from _differences(f"{path}.{key}", old.get(key), new.get(key))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _differences(f"{path}.{index}", *pair)
    elif old != new:
        yield path, old, new


def _brief(value: Any) -> str:
    text = re.sub(r'(?<="credentials": )"[^"]*"', '"…"', json.dumps(value, ensure_ascii=False))
    return shortened(text, 100)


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
        client, site = self._client, project.site
        if save_site:  # from here on, the site has the edits that were made on the server
            block = SiteBlock(client, self._site)
            site = block.site(self._sync(block, block.fields(site)).fields)
        self._ledger.production = site.production
        for name, template in project.pools.items():
            self._pool(WorkPool(client, name, pool_type(template)), {"template": template})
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

    def _pool(self, pool: WorkPool, wanted: Json) -> None:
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
        if live:
            written = written | {n: digest(live.get(n)) for n in wanted | live if not target.is_editable(n)}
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
