"""Write the IAM and RBAC grants that a site needs, as a shell script. This calls no API."""

from collections.abc import Iterator, Sequence
from shlex import quote

from seatrial.backends.google import MEMBER, on_project
from seatrial.backends.registry import is_googles
from seatrial.plan.build import Plan
from seatrial.site.model import Site

_ACCOUNT = ': "${ACCOUNT:?set it to the e-mail address of the Google service account that runs the flows}"'
_NAMESPACE = ': "${NAMESPACE:?set it to the namespace of the flow pods}"'
_FLOW_PROJECT = ': "${FLOW_PROJECT:?set it to the project of the cluster that runs the flow pods}"'


def script(site: Site, plans: Sequence[Plan]) -> str:
    """Return the commands under a heading for each purpose. One that several purposes need comes once."""
    sections = {
        "The output": _output(site),
        "The history. `seatrial deploy` creates its datasets": _history(site, plans),
    }
    sections |= {f"The target {name!r}": target.grants() for name, target in site.targets.items()}
    commands = {heading: list(section) for heading, section in sections.items()}
    if not site.gcp_credentials and _mentions(commands, "$ACCOUNT"):
        commands["The flow pods' identity"] = list(_workload_identity())
    commands["The digests of the tests' images. A public image needs no grant"] = list(_images(site, plans))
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


def _output(site: Site) -> Iterator[str]:
    if site.output_root.startswith("gs://"):
        bucket = quote("gs://" + site.output_root.split("/")[2])
        yield f"gcloud storage buckets add-iam-policy-binding {bucket} {MEMBER} --role roles/storage.objectUser"
        yield "# Grant the same to the accounts that tests run as: on GKE, most often the nodes' (docs/gke.md)."


def _history(site: Site, plans: Sequence[Plan]) -> Iterator[str]:
    if (history := site.history).kind == "bigquery":
        yield on_project(history.project, "roles/bigquery.jobUser")
        for dataset in sorted({history.dataset, *filter(None, (plan.definition.dataset for plan in plans))}):
            schema = f"{history.project}.{history.prefix}{dataset}"
            grant = quote(f"GRANT `roles/bigquery.dataEditor` ON SCHEMA `{schema}` TO ")
            user = '''"'serviceAccount:$ACCOUNT'"'''
            yield f"bq query --project_id {history.project} --nouse_legacy_sql {grant}{user}"


def _images(site: Site, plans: Sequence[Plan]) -> Iterator[str]:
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
