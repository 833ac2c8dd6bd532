"""Each kind of object on Prefect's server, read and written as a flat set of fields."""

from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import actions
from prefect.client.schemas.objects import DeploymentSchedule
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule
from prefect.events.schemas.automations import AutomationCore
from prefect.exceptions import ObjectNotFound
from pydantic import ValidationError

from seatrial.deploy.prefect_yaml import SCHEDULE_SLUG
from seatrial.deploy.project import Entry, Json
from seatrial.site import model
from seatrial.site.block import Site
from seatrial.site.python_files import invalid_fields
from seatrial.spec.errors import BadInput


@dataclass
class ServerObject(ABC):
    kind: ClassVar[str]
    from_code: ClassVar[tuple[str, ...]] = ()  # fields that nobody edits, so they are always written
    client: SyncPrefectClient
    name: str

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

    @staticmethod
    def fields(site: model.Site) -> Json:
        fields = site.model_dump(mode="json")
        targets = {f"targets.{name}": target for name, target in fields["targets"].items()}
        return {name: fields[name] for name in Site.model_fields if name != "targets"} | targets

    def site(self, fields: Json) -> Site:
        given = {name: value for name, value in fields.items() if value is not None}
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
        data = self.client.read_block_document_by_name(self.name, Site.get_block_type_slug()).data
        try:
            return self.fields(Site.model_validate(data))
        except ValidationError:
            return data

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


class Pool(ServerObject):
    kind = "pool"

    def _read(self) -> Json:
        pool = self.client.read_work_pool(self.name)
        if pool.type != "kubernetes":
            raise BadInput(
                f"work pool {self.name!r} is of type {pool.type}, not kubernetes; delete or rename it"
            )
        return {"template": pool.base_job_template}

    def write(self, fields: Json, live: Json | None) -> None:
        template = fields["template"]
        if live is None:
            pool = actions.WorkPoolCreate(name=self.name, type="kubernetes", base_job_template=template)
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
    from_code = ("entrypoint", "parameter_openapi_schema")

    @staticmethod
    def fields(entry: Entry, job_variables: Json, active: bool) -> Json:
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
    each.kind: each for each in (SiteBlock, Pool, Limit, Deployment, Automation)
}
