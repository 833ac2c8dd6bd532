"""Read and check what a repository deploys to a site, and write it as a prefect.yaml. This needs no server."""

import posixpath
import re
import sys
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from string import Template
from typing import Any
from uuid import UUID

import yaml
from prefect import Flow
from prefect.events.schemas.automations import AutomationCore
from pydantic import TypeAdapter, ValidationError

from seatrial.backends import registry
from seatrial.flows.bisect import bisect
from seatrial.flows.digest import digest, suite_tag
from seatrial.flows.discover import FLOWS, find_suites
from seatrial.flows.janitor import janitor
from seatrial.flows.revive import revive
from seatrial.flows.suite import Suite
from seatrial.orchestration.compat import job_manifest
from seatrial.plan.build import make_plan
from seatrial.plan.validation import in_settings
from seatrial.site.model import EMBEDDED, Site
from seatrial.site.python_files import invalid_fields
from seatrial.spec.errors import BadInput, InfraError, suggest
from seatrial.storage import is_url

Json = dict[str, Any]

DEFAULT_POOL = "tpu"  # or else the first
POOLS = Path("deployments/work-pools.yaml")
JOB_VARIABLES = Path("deployments/job-variables.yaml")
AUTOMATIONS = Path("deployments/automations.yaml")
PLACEHOLDER = "REGISTRY/"  # how the shipped image's name starts
# Each is deployed from the file of its name in flows/upkeep, with this schedule.
UPKEEP: dict[str, tuple[Flow[..., Any], str | None]] = {
    "janitor": (janitor, "*/15 * * * *"),
    "revive": (revive, None),
    "digest": (digest, "0 14 * * *"),
    "bisect": (bisect, None),
}
ESSENTIAL = ("janitor", "revive")  # without them, hardware may be left running


@dataclass(frozen=True)
class DeployedFlow:
    """A flow to deploy. The deployment is named after the site, so sites never overwrite each other's."""

    flow: Flow[..., Any]
    entrypoint: str
    pool: str
    cron: str | None
    tags: list[str]
    parameters: Json

    def is_active_on(self, site: Site) -> bool:
        """Return whether its schedule is active. Any site can leak hardware, so the janitor's always is."""
        return site.production or self.flow is janitor


@dataclass(frozen=True)
class Project:
    site: Site
    entries: list[DeployedFlow]
    pools: dict[str, Json]
    job_variables: Json
    warnings: list[str]

    def with_image(self, image: str) -> "Project":
        return replace(self, job_variables=self.job_variables | {"image": image})


def read_project(site: Site) -> Project:
    """Read the repository in the current folder, and validate every suite."""
    if site.name == EMBEDDED:
        raise BadInput("the embedded site cannot be deployed; name another, as in --site blocks/prod.py")
    pools = _read(POOLS, dict[str, Json])
    in_pods = {name: template for name, template in pools.items() if pool_type(template) == "kubernetes"}
    default = DEFAULT_POOL if DEFAULT_POOL in pools else next(iter(pools), DEFAULT_POOL)
    job_variables = _read(JOB_VARIABLES, Json) if in_pods or JOB_VARIABLES.exists() else {}
    read_automations(site.name, UUID(int=0))
    entries, problems, warnings = [], [], []
    for suite in find_suites(None):
        entries.append(_suite_entry(suite, site, default))
        try:
            warnings += _check(suite, site)
        except BadInput as error:
            problems += error.problems
    for name, (flow, cron) in UPKEEP.items():
        file = FLOWS / "upkeep" / f"{name}.py"
        if not file.is_file():
            lack = f"there is no {file}; write `from seatrial import {name}` in it"
            (problems if name in ESSENTIAL else warnings).append(lack)
            continue
        parameters = {"site": site.name} if "site" in flow.parameters.properties else {}
        entries.append(DeployedFlow(flow, f"{file}:{name}", default, cron, ["upkeep"], parameters))
    problems += [
        f"{entry.flow.name}: {POOLS} has no work pool {entry.pool!r}; {suggest(entry.pool, pools)}"
        for entry in entries
        if entry.pool not in pools
    ]
    if in_pods:
        needed = (name for name in ("image", "namespace") if not job_variables.get(name))
        problems += [f"{JOB_VARIABLES} sets no {name}; add it" for name in needed]
        if _has_no_image(job_variables):
            warnings.append(f"{JOB_VARIABLES} names no real image yet, so no flow pod can start; set it")
        else:
            for pool in sorted({entry.pool for entry in entries} & in_pods.keys()):
                problems += lost_with_the_pod(site, pool, pools[pool], job_variables)
        warnings += _missing_from_the_image(site)
    problems += _in_job_variables(job_variables, in_pods or pools)
    if problems:
        raise BadInput(*dict.fromkeys(problems))
    return Project(site, entries, pools, job_variables, warnings)


def pool_type(template: Json) -> str:
    """Return the type of a work pool: its flows run in pods, or else as processes beside the worker."""
    return "kubernetes" if "job_manifest" in (template.get("job_configuration") or ()) else "process"


def _missing_from_the_image(site: Site) -> Iterator[str]:
    with suppress(OSError, ValueError, KeyError):  # then the image is built in some other way
        installed = str(
            tomllib.loads(Path("pyproject.toml").read_text("utf-8-sig"))["project"]["dependencies"]
        )
        installed += Path("deployments/Dockerfile").read_text()
        if site.output_root.startswith("s3://") and not re.search(r"[\[,] ?s3[\],]|s3fs", installed):
            yield "the flow image lacks what s3:// needs; in pyproject.toml, depend on `seatrial[s3] @ …`"


async def pin_image(project: Project) -> Project:
    """Return the project with its image's present digest, so that a later push changes no deployment."""
    if _has_no_image(project.job_variables):
        return project
    image = str(project.job_variables["image"])
    try:
        pinned = await registry.pin(image, project.site.google())
    except InfraError as error:
        if error.retry:
            raise
        raise BadInput(f"{JOB_VARIABLES}: {error}") from error
    if not pinned:
        raise BadInput(f"{JOB_VARIABLES}: the registry has no {image}; push it before you deploy")
    return project.with_image(pinned)


def _has_no_image(job_variables: Json) -> bool:
    """Return whether no flow pod can start, so that only a process worker could run the flows."""
    return str(job_variables.get("image") or PLACEHOLDER).startswith(PLACEHOLDER)


def read_automations(site: str, revive_id: UUID) -> list[AutomationCore]:
    values = {"site": site, "suite_tag": suite_tag(site), "revive_id": str(revive_id)}
    automations: list[AutomationCore] = _read(AUTOMATIONS, list[AutomationCore], **values)
    return automations


def _suite_entry(suite: Suite, site: Site, default_pool: str) -> DeployedFlow:
    definition = suite.definition
    module = sys.modules[definition.function.__module__]
    variable = next(name for name, value in vars(module).items() if value is suite)
    file = Path(str(module.__file__)).relative_to(Path.cwd())
    tags = sorted({suite_tag(site.name), definition.team, *definition.tags})
    pool = definition.work_pool or default_pool
    return DeployedFlow(suite, f"{file}:{variable}", pool, definition.cron, tags, {"site": site.name})


def _check(suite: Suite, site: Site) -> list[str]:
    definition = suite.definition
    if not (required := definition.required_parameters):
        plan = make_plan(definition, site, {})
        # These work on a laptop, where they are exported, and then fail on the first night.
        # S3's variables are in every flow's environment.
        unheld = [
            f"secret {name} has no block, so a deployed run may lack it; name one in the site's secrets"
            for name in sorted({name for test in plan.tests for name in site.secrets_for(test)})
            if name not in site.secrets
            and not (name.startswith("AWS_") and site.output_root.startswith("s3://"))
        ]
        return [f"{suite.name}: {warning}" for warning in [*plan.warnings, *unheld]]
    # Its tests are not known until someone gives the parameters.
    problems = list(in_settings(definition))
    if definition.cron:
        problems.append(f"a schedule cannot give {', '.join(required)}; add a default, or remove the cron")
    if problems:
        raise BadInput(*(f"{suite.name}: {problem}" for problem in problems))
    return []


def _in_job_variables(given: Json, pools: dict[str, Json]) -> list[str]:
    problems = []
    for pool, template in pools.items():
        try:
            known = template["variables"]["properties"].keys()
        except (KeyError, TypeError, AttributeError):
            problems.append(f"{POOLS}: {pool} has no variables.properties; give it a whole base job template")
        else:
            # Prefect would ignore these in silence.
            problems += [
                f"{JOB_VARIABLES}: unknown variable {name!r}; {suggest(name, known)}"
                for name in given
                if name not in known
            ]
    return problems


def _read(path: Path, shape: Any, **values: str) -> Any:
    try:
        text = Template(path.read_text("utf-8-sig")).safe_substitute(values) if values else path.read_bytes()
        return TypeAdapter(shape).validate_python(yaml.safe_load(text))
    except OSError as error:
        raise BadInput(
            f"cannot read {path}: {error.strerror}; work in the repository's root, or start one with `seatrial init`"
        ) from None
    except (yaml.YAMLError, UnicodeError, RecursionError) as error:
        raise BadInput(f"{path} is not YAML: {' '.join(str(error).split())}") from None
    except ValidationError as error:
        raise BadInput(
            *(f"{path}: {problem.removeprefix(': ')}" for problem in invalid_fields(error))
        ) from None


_OF_ONE_POD = {"emptyDir", "ephemeral", "configMap", "secret", "projected", "downwardAPI", "image"}


def lost_with_the_pod(
    site: Site, pool: str, template: dict[str, Any], values: dict[str, Any]
) -> Iterator[str]:
    """Yield a problem for each of the site's stores that the flow pods of a work pool would not share."""
    mounts = _mounts(template, values)
    or_mount = f"or give an absolute path on a volume that the work pool {pool!r} mounts"
    if not is_url(site.output_root) and not _is_shared(site.output, mounts):
        yield (
            f"site {site.name!r} keeps its output on a flow pod's disk, so Retry would run every test again "
            f"and an evicted run could not re-attach; set output='gs://…' or 's3://…', {or_mount}"
        )
    if site.history.kind == "sqlite" and not _is_shared(site.history.path, mounts):
        yield (
            f"site {site.name!r} keeps its history on a flow pod's disk, which ends with the run; "
            f"set history=BigQueryHistory(…) or PostgresHistory(…), {or_mount}"
        )


def _mounts(template: dict[str, Any], values: dict[str, Any]) -> dict[str, bool]:
    """Return each mount path of the flow's container, and whether it is writable and outlasts the pod."""
    with suppress(LookupError, TypeError, AttributeError):  # a template without them
        variables = template["variables"]["properties"]
        defaults = {name: each["default"] for name, each in variables.items() if "default" in each}
        job = job_manifest(template, defaults | values)
        pod = job["spec"]["template"]["spec"]
        lasting = {each["name"] for each in pod["volumes"] if each.keys() - {"name", *_OF_ONE_POD}}
        return {
            mount["mountPath"]: mount["name"] in lasting and not mount.get("readOnly")
            for mount in pod["containers"][0]["volumeMounts"]
        }
    return {}


def _is_shared(path: str | None, mounts: dict[str, bool]) -> bool:
    place = PurePosixPath(posixpath.normpath(path or "."))
    holders = [mount for mount in mounts if place.is_relative_to(mount)]
    return bool(holders) and mounts[max(holders, key=len)]


PREFECT_YAML = Path("prefect.yaml")
SCHEDULE_SLUG = "cron"


def render_yaml(project: Project) -> str:
    # It has no placeholder, so no variable that is unset or left over can change what it deploys.
    document = {"pull": [], "deployments": [_deployment(entry, project) for entry in project.entries]}
    body: str = yaml.safe_dump(document, sort_keys=False, default_flow_style=None, width=110)
    return _header(project) + body


def yaml_is_stale(project: Project) -> bool:
    """Return whether prefect.yaml was written for this site and is out of date."""
    text = PREFECT_YAML.read_text("utf-8-sig", errors="replace") if PREFECT_YAML.is_file() else ""
    return text.startswith(_header(project)) and text != render_yaml(project)


def _header(project: Project) -> str:
    return (
        f"# The deployments of the site {project.site.name!r}, generated from flows/ and deployments/.\n"
        "# Do not edit it. Write it again with: seatrial deploy --site SITE_FILE --write-yaml\n"
    )


def _deployment(entry: DeployedFlow, project: Project) -> Json:
    schedule: Json = {"slug": SCHEDULE_SLUG, "cron": entry.cron, "timezone": "UTC"}
    # Without `active`, a new schedule is active and one that was paused stays so.
    if not entry.is_active_on(project.site):
        schedule["active"] = False
    return {
        "name": project.site.name,
        "entrypoint": entry.entrypoint,
        "parameters": entry.parameters,
        "tags": entry.tags,
        "schedules": [schedule] if entry.cron else [],
        "work_pool": {"name": entry.pool, "job_variables": dict(project.job_variables)},
        "build": [],  # or Prefect offers to build an image
    }
