"""prefect.yaml: one site's deployments, for plain `prefect deploy --all`."""

from pathlib import Path

import yaml

from seatrial.deploy.project import DeployedFlow, Json, Project

PATH = Path("prefect.yaml")
SCHEDULE_SLUG = "cron"


def render(project: Project) -> str:
    # It has no placeholder, so no variable that is unset or left over can change what it deploys.
    document = {"pull": [], "deployments": [_deployment(entry, project) for entry in project.entries]}
    body: str = yaml.safe_dump(document, sort_keys=False, default_flow_style=None, width=110)
    return _header(project) + body


def is_stale(project: Project) -> bool:
    """Return whether prefect.yaml was written for this site and is out of date."""
    text = PATH.read_text("utf-8-sig", errors="replace") if PATH.is_file() else ""
    return text.startswith(_header(project)) and text != render(project)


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
