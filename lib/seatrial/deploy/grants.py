"""Write the IAM and RBAC grants that a site needs, as a shell script. This calls no API."""

import re
from collections.abc import Iterator, Sequence
from shlex import join, quote

from seatrial.backends.registry import is_googles
from seatrial.plan.build import Plan
from seatrial.site.model import Site
from seatrial.spec.targets import GkeCluster
from seatrial.spec.vms import GpuVms, TpuVms

_MEMBER = '--member "serviceAccount:$ACCOUNT"'
_ACCOUNT = ': "${ACCOUNT:?set it to the e-mail address of the Google service account that runs the flows}"'
_NAMESPACE = ': "${NAMESPACE:?set it to the namespace of the flow pods}"'
_FLOW_PROJECT = ': "${FLOW_PROJECT:?set it to the project of the cluster that runs the flow pods}"'


def script(site: Site, plans: Sequence[Plan]) -> str:
    """Return the commands under a heading for each purpose. One that several purposes need comes once."""
    sections = {
        "The output": _output(site),
        "The history. `seatrial deploy` creates its datasets": _history(site, plans),
    }
    for name, target in site.targets.items():
        if target.kind != "local":
            sections[f"The target {name!r}"] = _cluster(target) if target.kind == "gke" else _vms(target)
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


def _on_project(project: str, role: str, member: str = _MEMBER) -> str:
    return f"gcloud projects add-iam-policy-binding {quote(project)} {member} --role {role} --condition None"


def _output(site: Site) -> Iterator[str]:
    if site.output_root.startswith("gs://"):
        bucket = quote("gs://" + site.output_root.split("/")[2])
        yield f"gcloud storage buckets add-iam-policy-binding {bucket} {_MEMBER} --role roles/storage.objectUser"
        yield "# Grant the same to the accounts that tests run as: on GKE, most often the nodes' (docs/gke.md)."


def _history(site: Site, plans: Sequence[Plan]) -> Iterator[str]:
    if (history := site.history).kind == "bigquery":
        yield _on_project(history.project, "roles/bigquery.jobUser")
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
            if is_googles(host) and "@" not in path and plan.site.targets[test.target].kind == "gke":
                first, _, rest = path.partition("/")
                # The project example.com:name is example.com/name in an image's path.
                project = f"{first}:{rest.partition('/')[0]}" if "." in first else first
                yield "# " * (project not in ours) + _on_project(project, "roles/artifactregistry.reader")


def _cluster(cluster: GkeCluster) -> Iterator[str]:
    user = '"$ACCOUNT"'
    if cluster.in_cluster:
        user = '"system:serviceaccount:$NAMESPACE:seatrial-flow"'
    elif cluster.credentials:
        user = '"${KUBE_USER:?set it to the user in the KubernetesCredentials block}"'
    else:
        yield _on_project(cluster.project, "roles/container.clusterViewer")
    if cluster.node_pool:
        yield _on_project(cluster.project, "roles/container.clusterAdmin")
    where = join([cluster.name, "--location", cluster.location, "--project", cluster.project])
    yield f"gcloud container clusters get-credentials {where}"
    context = f"gke_{cluster.project}_{cluster.location}_{cluster.name}"
    kubectl = join(["kubectl", "--context", context, "--namespace", cluster.namespace])
    yield f"{kubectl} apply --filename deployments/rbac/target.yaml"
    for kind, role in (("role", "seatrial-workloads"), ("clusterrole", "seatrial-cluster-reader")):
        # `auth reconcile` adds the user to a binding that exists, and keeps the others.
        binding = f"create {kind}binding {role} --{kind} {role} --user {user} --dry-run=client --output yaml"
        yield f"{kubectl} {binding} |\n  {kubectl} auth reconcile --filename -"


def _vms(target: TpuVms | GpuVms) -> Iterator[str]:
    role = "roles/tpu.admin" if target.kind == "tpu_vms" else "roles/compute.instanceAdmin.v1"
    yield _on_project(target.project, role)
    if target.kind == "tpu_vms":
        yield _on_project(target.project, "roles/compute.viewer")  # for doctor's look at OS Login
    number = f"$(gcloud projects describe {quote(target.project)} --format 'value(projectNumber)')"
    account = target.service_account or f'"{number}-compute@developer.gserviceaccount.com"'
    grant, act_as = (
        f"gcloud iam service-accounts add-iam-policy-binding {account}",
        "roles/iam.serviceAccountUser",
    )
    yield f"{grant} {_MEMBER} --role {act_as}"
    for network in (target.network, target.subnetwork or ""):
        if (host := re.search(r"projects/([^/]+)/", network)) and host[1] != target.project:
            yield _on_project(host[1], "roles/compute.networkUser")
            if target.kind == "tpu_vms":
                agent = f'--member "serviceAccount:service-{number}@gcp-sa-tpu.iam.gserviceaccount.com"'
                yield _on_project(host[1], "roles/tpu.xpnAgent", agent)
    if target.os_login_key:
        login = '--member "${OS_LOGIN_MEMBER:?set it to serviceAccount:E-MAIL or user:E-MAIL, of ssh_user}"'
        yield _on_project(target.project, "roles/compute.osAdminLogin", login)
        yield f"{grant} {login} --role {act_as}"


def _workload_identity() -> Iterator[str]:
    pods = '--member "serviceAccount:$FLOW_PROJECT.svc.id.goog[$NAMESPACE/seatrial-flow]"'
    yield f'gcloud iam service-accounts add-iam-policy-binding "$ACCOUNT" {pods} --role roles/iam.workloadIdentityUser'
    yield "# Then, on their cluster:"
    yield '#   kubectl annotate serviceaccount seatrial-flow -n "$NAMESPACE" iam.gke.io/gcp-service-account="$ACCOUNT"'
