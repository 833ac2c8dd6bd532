"""Check, before the night, all that the suites need, and write the IAM and RBAC grants for it as a shell script."""

import asyncio
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from shlex import quote
from uuid import uuid4

from prefect import get_client
from prefect.client.orchestration import PrefectClient
from prefect.client.schemas.filters import DeploymentFilter, DeploymentFilterName
from prefect.client.schemas.objects import WorkerStatus
from prefect.client.schemas.sorting import DeploymentSort
from prefect.exceptions import ObjectNotFound

from seatrial import storage
from seatrial.backends import registry
from seatrial.backends.base import Finding
from seatrial.backends.google import MEMBER, on_project
from seatrial.backends.registry import is_googles
from seatrial.deploy.apply import Change, apply
from seatrial.deploy.project import POOLS, read_project
from seatrial.flows.janitor import janitor
from seatrial.plan.build import Plan
from seatrial.site.model import EMBEDDED, Site
from seatrial.spec.errors import BadInput, InfraError, explain
from seatrial.spec.workload import Workload, dated
from seatrial.storage import parts

CHECK_SECONDS = 90


async def examine(site: Site, plans: Sequence[Plan], has_server: bool) -> list[Finding]:
    workloads = [plan.preview(test) for plan in plans for test in plan.tests]
    images = {w.test.image for w in workloads if w.test.image and w.target.pulls_images}
    secrets = {name for workload in workloads for name in site.secrets_for(workload.test)}
    writable = "let the site's credentials write there, or change the site's"
    checks = [
        _guarded("output", asyncio.to_thread(_output, site), f"{writable} output"),
        _guarded("history", asyncio.to_thread(_history, site, plans), f"{writable} history"),
        *(
            _guarded(f"secret {name}", site.load_secret(name), "check that Prefect answers")
            for name in sorted(secrets)
        ),
        *(
            _guarded(f"image {i}", _image(site, i), "check the name and the site's credentials")
            for i in sorted(images)
        ),
    ]
    checks += [
        _guarded(f"notifications {name}", site.load_notifier(name), "check that Prefect answers")
        for name in sorted(set(site.notify.values()))
    ]
    for target in sorted({workload.test.target for workload in workloads}):
        its = [workload for workload in workloads if workload.test.target == target]
        checks.append(_guarded(f"target {target}", _target(site, target, its), "check the target's settings"))
    if has_server and site.name != EMBEDDED:
        checks.insert(0, _guarded("Prefect", _prefect(site), "check PREFECT_API_URL and PREFECT_API_KEY"))
    findings = [finding for findings in await asyncio.gather(*checks) for finding in findings]
    if site.production and not has_server:
        fix = "run `prefect cloud login`, or set PREFECT_API_URL"
        findings.insert(0, Finding("Prefect", "its settings name no server", fix))
    return [replace(each, fix=each.fix and site.in_commands(each.fix)) for each in findings]


async def _guarded(subject: str, work: Awaitable[object], fix: str) -> list[Finding]:
    """Run one check, and turn its error or its hang into a finding."""
    try:
        async with asyncio.timeout(CHECK_SECONDS):
            found = await work
    except TimeoutError:
        return [Finding(subject, f"no answer in {CHECK_SECONDS} s", fix)]
    except (BadInput, InfraError) as error:
        problem, _, own_fix = str(error).rpartition("; ")
        return [Finding(subject, problem, own_fix) if problem else Finding(subject, own_fix, fix)]
    except Exception as error:
        return [Finding(subject, explain(error), fix)]
    if isinstance(found, list) and found:
        return [replace(part, subject=f"{subject}: {part.subject}") for part in found]
    return [Finding(subject)]


def _output(site: Site) -> None:
    """Write, list, read and remove a file, in the way of a log."""
    folder = f"{site.output_root}records/doctor-{uuid4().hex}/"
    try:
        parts.append({f"{folder}probe": parts.Part(0, b"probe")})
        b"".join(parts.chunks(f"{folder}probe"))
    finally:
        storage.remove_folder(folder)


def _history(site: Site, plans: Sequence[Plan]) -> None:
    for dataset in {None, *(plan.definition.dataset for plan in plans)}:
        history = site.open_history(dataset)
        history.check_writable()
        history.read(since=datetime.now(UTC).date())


async def _image(site: Site, image: str) -> None:
    """Check that an image exists. For a nightly image, yesterday's will do."""
    today = datetime.now(UTC).date()
    names = list(dict.fromkeys(dated(image, today - timedelta(days=days)) or image for days in (0, 1)))
    for name in names:
        if await registry.pin(name, site.google()):
            return
    raise BadInput(f"the registry has no {' and no '.join(names)}; check its build and its tag")


async def _target(site: Site, target: str, workloads: Sequence[Workload]) -> list[Finding]:
    backend = site.backend(target)
    try:
        return await backend.check(workloads)
    finally:
        await backend.close()


async def _prefect(site: Site) -> list[Finding]:
    async with get_client() as client:
        if error := await client.api_healthcheck():
            raise error
        ours = DeploymentFilter(name=DeploymentFilterName(any_=[site.name]))
        deployed = await client.read_deployments(deployment_filter=ours, sort=DeploymentSort.UPDATED_DESC)
        if not POOLS.parent.is_dir():  # as in the flow image, which has nothing to compare them with
            if not deployed:
                raise BadInput(f"the site {site.name!r} has no deployment; run `seatrial deploy`")
            pools = sorted({each.work_pool_name for each in deployed if each.work_pool_name})
            return [Finding("server"), *[await _check_workers(client, name) for name in pools]]
        project = await asyncio.to_thread(read_project, site)
        # The tag may have moved since, as for another site. That puts nothing out of date.
        if tag := project.job_variables.get("image"):
            images = (str(each.job_variables.get("image")) for each in deployed)
            project = project.with_image(next((each for each in images if each.startswith(f"{tag}@")), tag))
        changes = await asyncio.to_thread(apply, project, dry_run=True, overwrite=False)
        findings = [finding for change in changes if (finding := _finding_for_change(site, change))]
        findings = [Finding("server"), *(findings or [Finding("site, deployments and automations")])]
        for name in sorted({entry.pool for entry in project.entries}):
            with suppress(ObjectNotFound):  # said above
                findings.append(await _check_workers(client, name))
    return findings


def _finding_for_change(site: Site, change: Change) -> Finding | None:
    subject = f"{change.kind} {change.name}"
    problems = {"create": "it does not exist", "update": "it is out of date"}
    if change.changed:
        problems["obsolete"] = "it is no longer in the repository, and is still scheduled"
    if problem := problems.get(change.action):
        return Finding(subject, problem, "run `seatrial deploy`")
    # Pausing a suite is a choice. Pausing these leaves hardware running after a crash.
    guards = change.kind == "automation" or change.name == f"{janitor.name}/{site.name}"
    if guards and {"enabled", "paused", "schedule.active"} & set(change.kept):
        return Finding(subject, "it is paused", "resume it in Prefect's UI")
    return None


async def _check_workers(client: PrefectClient, pool: str) -> Finding:
    subject = f"work pool {pool}"
    if (saved := await client.read_work_pool(pool)).is_paused:
        return Finding(subject, "it is paused", f"run `prefect work-pool resume {pool}`")
    if not any(
        worker.status == WorkerStatus.ONLINE for worker in await client.read_workers_for_work_pool(pool)
    ):
        in_pods = saved.type == "kubernetes"
        how = "deployments/worker-values.yaml" if in_pods else f"`prefect worker start --pool {pool}`"
        return Finding(subject, "it has no live worker", f"start one with {how}")
    return Finding(subject)


_ACCOUNT = ': "${ACCOUNT:?set it to the e-mail address of the Google service account that runs the flows}"'
_NAMESPACE = ': "${NAMESPACE:?set it to the namespace of the flow pods}"'
_FLOW_PROJECT = ': "${FLOW_PROJECT:?set it to the project of the cluster that runs the flow pods}"'


def grants_script(site: Site, plans: Sequence[Plan]) -> str:
    """Return the commands under a heading for each purpose. One that several purposes need comes once."""
    sections = {
        "The output": _output_grants(site),
        "The history. `seatrial deploy` creates its datasets": _history_grants(site, plans),
    }
    sections |= {f"The target {name!r}": target.grants() for name, target in site.targets.items()}
    commands = {heading: list(section) for heading, section in sections.items()}
    if not site.gcp_credentials and _mentions(commands, "$ACCOUNT"):
        commands["The flow pods' identity"] = list(_workload_identity())
    commands["The digests of the tests' images. A public image needs no grant"] = list(
        _images_grants(site, plans)
    )
    if not any(commands.values()):
        return f"# The site {site.name!r} needs no grants.\n"
    lines = [f"# The grants for the site {site.name!r}. Run them in the repository's root.", "set -e"]
    variables = {"$ACCOUNT": _ACCOUNT, "$NAMESPACE": _NAMESPACE, "$FLOW_PROJECT": _FLOW_PROJECT}
    lines += [line for variable, line in variables.items() if _mentions(commands, variable)]
    for heading, section in commands.items():
        if new := [command for command in dict.fromkeys(section) if command not in lines]:
            lines += ["", f"# {heading}", *new]
    return "\n".join(lines) + "\n"


def _mentions(commands: dict[str, list[str]], variable: str) -> bool:
    return any(variable in command for section in commands.values() for command in section)


def _output_grants(site: Site) -> Iterator[str]:
    if site.output_root.startswith("gs://"):
        bucket = quote("gs://" + site.output_root.split("/")[2])
        yield f"gcloud storage buckets add-iam-policy-binding {bucket} {MEMBER} --role roles/storage.objectUser"
        yield "# Grant the same to the accounts that tests run as: on GKE, most often the nodes' (docs/gke.md)."
    elif site.output_root.startswith("s3://"):
        yield f"# Let the flows and the tests list, get, put and delete objects under {site.output_root!r}."


def _history_grants(site: Site, plans: Sequence[Plan]) -> Iterator[str]:
    if (history := site.history).kind == "bigquery":
        yield on_project(history.project, "roles/bigquery.jobUser")
        for dataset in sorted({history.dataset, *filter(None, (plan.definition.dataset for plan in plans))}):
            schema = f"{history.project}.{history.prefix}{dataset}"
            grant = quote(f"GRANT `roles/bigquery.dataEditor` ON SCHEMA `{schema}` TO ")
            user = '''"'serviceAccount:$ACCOUNT'"'''
            yield f"bq query --project_id {history.project} --nouse_legacy_sql {grant}{user}"


def _images_grants(site: Site, plans: Sequence[Plan]) -> Iterator[str]:
    """Yield a grant for each image's project: as a comment, unless the site runs tests in that project."""
    ours = {getattr(target, "project", None) for target in site.targets.values()}
    for plan in plans:
        for test in plan.tests:
            host, _, path = (test.image or "").partition("/")
            if is_googles(host) and "@" not in path and plan.site.targets[test.target].pulls_images:
                first, _, rest = path.partition("/")
                # The project example.com:name is example.com/name in an image's path.
                project = f"{first}:{rest.partition('/')[0]}" if "." in first else first
                yield "# " * (project not in ours) + on_project(project, "roles/artifactregistry.reader")


def _workload_identity() -> Iterator[str]:
    pods = '--member "serviceAccount:$FLOW_PROJECT.svc.id.goog[$NAMESPACE/seatrial-flow]"'
    yield f'gcloud iam service-accounts add-iam-policy-binding "$ACCOUNT" {pods} --role roles/iam.workloadIdentityUser'
    yield "# Then, on their cluster:"
    yield '#   kubectl annotate serviceaccount seatrial-flow -n "$NAMESPACE" iam.gke.io/gcp-service-account="$ACCOUNT"'
