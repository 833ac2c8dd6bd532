"""The files of a new team's repository, with its workflow for GitHub Actions."""

import json
import re
from importlib.metadata import distribution
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from seatrial.deploy.project import AUTOMATIONS, DEFAULT_POOL, JOB_VARIABLES, PLACEHOLDER, POOLS
from seatrial.site.model import EMBEDDED
from seatrial.spec.errors import BadInput

PYPROJECT = """\
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "{name}-tests"
version = "0"
requires-python = ">=3.11"
# By its address: a package of the same name in a registry would be someone else's.
dependencies = [{requirement}]

[tool.hatch.metadata]
allow-direct-references = true

[tool.hatch.build.targets.wheel]
bypass-selection = true  # installing this project installs only its dependencies
"""

LOCK = "requirements.lock"
LOCK_HEADER = """\
# The versions that Seatrial was tested with. Give this file to pip as --constraint.
# After you add a dependency or move to another Seatrial, this keeps the versions that still fit:
#   uv pip compile pyproject.toml --universal --no-emit-package seatrial --output-file requirements.lock
"""

Kind = Literal["gke", "kubernetes", "slurm"]
SITE = '''\
"""The one place that says where tests run, and where their results go."""

{imports}

site = Site(
    name="{name}",
    production=True,  # suites' schedules are active
{stores}
    targets={{
        "local": Local(),
{target}
    }},
)
'''
_ON_GOOGLE = """\
    # A flow pod's disk ends with its run, so set these two before you deploy to Kubernetes.
    # output="gs://my-bucket/seatrial",
    # history=BigQueryHistory(project="my-project", dataset="seatrial"),"""
_POSTGRES = """\
    # history=PostgresHistory(secret="HISTORY_URL"),
    # secrets={"HISTORY_URL": "history-url"},  # the name of a Secret block"""
_GKE = '"cluster": GkeCluster(project="my-project", location="us-east5", name="nightly"),'
SITES: dict[Kind | None, dict[str, str]] = {
    None: {
        "imports": "from seatrial import Local, Site  # also KubernetesCluster, GkeCluster, Slurm, GpuVms, TpuVms",
        "stores": _ON_GOOGLE,
        "target": f"        # {_GKE}",
    },
    "gke": {
        "imports": "from seatrial import GkeCluster, Local, Site  # also BigQueryHistory",
        "stores": _ON_GOOGLE,
        "target": f"        {_GKE}",
    },
    "kubernetes": {
        "imports": "from seatrial import KubernetesCluster, Local, Site  # also Accelerator, PostgresHistory",
        "stores": f"""\
    # A flow pod's disk ends with its run, so set these before you deploy.
    # output="s3://my-bucket/seatrial",
{_POSTGRES}""",
        "target": """\
        # kubectl's current context, and in a flow pod the pod's own cluster.
        "cluster": KubernetesCluster(
            namespace="default",
            # pod_secrets=["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"],  # for tests that write to the output
        ),""",
    },
    "slurm": {
        "imports": """\
from pathlib import Path

from seatrial import Local, Site, Slurm  # also Accelerator, PostgresHistory

SHARED = Path.home() / "seatrial"  # every node must see it at this path""",
        "stores": f"""\
    output=f"{{SHARED}}/output",
    # SQLite serves one machine. To share the history with others:
{_POSTGRES}""",
        "target": """        "cluster": Slurm(folder=str(SHARED)),  # also partition=, account= and login=""",
    },
}

PROCESS_POOL = """\
# Each work pool's base job template, by the pool's name. Start its worker in this repository's root,
# on a machine that reaches Slurm: prefect worker start --pool slurm
slurm:
  variables:
    type: object
    properties:
      env: {type: object, title: Environment, additionalProperties: {type: string}}
  job_configuration:
    working_dir: .
    env:
      # Pauses double from 2 s, so this rides out half an hour without a server.
      PREFECT_CLIENT_MAX_RETRIES: "10"
      PREFECT_FLOWS_HEARTBEAT_FREQUENCY: "60"
      PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY: "false"
      DO_NOT_TRACK: "1"
"""

SUITE = '''\
from collections.abc import Iterator

from seatrial import LogPattern, Test, Threshold, suite


@suite(team="{name}")  # add cron="0 4 * * *" to run it each night
def smoke() -> Iterator[Test]:
    """Reads a loss from a script's log, and checks it."""
    yield Test(
        name="loss-falls",  # it runs on this machine, until you name another of the site's with target=
        run="for step in 1 2 3; do echo step $step loss $((4 - step)); done",
        metrics=[LogPattern(r"step (?P<step>\\d+) loss (?P<loss>\\S+)")],
        checks=[Threshold("loss", at_most=1.5)],
    )
'''

WORKFLOW_PATH = ".github/workflows/seatrial.yml"
WORKFLOW = """\
# Judges a pull request against its base. Unlike pull_request_target, pull_request gives a fork no secret.
name: seatrial
on: pull_request
permissions:
  contents: read
concurrency:
  group: seatrial-${{ github.ref }}
  # GitHub kills a cancelled step after 10 seconds, which is too soon for a run to release its hardware.
  cancel-in-progress: false
jobs:
  against-base:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2  # the merge of the pull request, and its base
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install --constraint requirements.lock .
      - name: Run the suite beside its base
        run: |
          # Until the token is printed again, no line of a test's log is taken for a command to the runner.
          token=$(openssl rand -hex 16)
          echo "::stop-commands::$token"
          trap 'echo "::$token::"' EXIT
          seatrial run smoke --workdir . --against HEAD^1 \\
            --markdown "$GITHUB_STEP_SUMMARY" --junit "$RUNNER_TEMP/junit.xml"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: junit
          path: ${{ runner.temp }}/junit.xml
"""

README = """\
# {name}

Nightly ML tests, run by Seatrial.

```console
$ pip install --constraint requirements.lock .
$ export SEATRIAL_SITE=blocks/prod.py  # or commands know only the target `local`
$ seatrial run smoke
```

| Path | Holds |
|---|---|
| `flows/` | Suites, one a file. `flows/upkeep/` holds Seatrial's own flows, such as the janitor |
| `blocks/prod.py` | The site `{name}`: clusters, output and secrets |
| `deployments/` | Work pools, automations, and whatever else the workers need |
| `requirements.lock` | The versions that Seatrial was tested with |
| `prefect.yaml` | Generated by `seatrial deploy --site blocks/prod.py --write-yaml` |

To deploy, follow Seatrial's `docs/tutorial.md` on one machine, or `docs/deploying.md` on Kubernetes. Then
`prefect deployment run smoke/{name}` starts a run.
"""


def site_name(folder: Path) -> str:
    """Return a site's name from its folder's, so that teams who share a workspace do not share a site."""
    name = re.sub(r"[^a-z0-9]+", "-", folder.name.lower()).lstrip("-0123456789")[:40].rstrip("-")
    return name if name not in ("", EMBEDDED) else "team"


def files(name: str, source: str, kind: Kind | None = None) -> dict[str, str]:
    """Return the text of each file but prefect.yaml, which is generated from them."""
    requirement = json.dumps(f"seatrial{'[s3]' * (kind == 'kubernetes')} @ {source}", ensure_ascii=False)
    return {
        "pyproject.toml": PYPROJECT.format(name=name, requirement=requirement),
        "README.md": README.format(name=name),
        ".gitignore": "__pycache__/\n.seatrial/\n.venv/\n",
        "blocks/__init__.py": '"""This installation: its sites and its images."""\n',
        "blocks/prod.py": SITE.format(name=name, **SITES[kind]),
        "flows/example/smoke.py": SUITE.format(name=name),
        WORKFLOW_PATH: WORKFLOW,
    } | _needed(_shipped(), kind)


def _needed(shipped: dict[str, str], kind: Kind | None) -> dict[str, str]:
    """Return the shipped files as this kind of site needs them."""
    pools, values = str(POOLS), "deployments/worker-values.yaml"
    if kind == "slurm":  # its flows are processes, with no image and no cluster
        kept = (LOCK, str(AUTOMATIONS), "flows/")
        return {path: text for path, text in shipped.items() if path.startswith(kept)} | {pools: PROCESS_POOL}
    if kind == "kubernetes":  # it has one pool
        first = shipped[pools].removesuffix("\ngpu: *flow-pod\n")
        shipped[pools] = first.replace(f"{DEFAULT_POOL}: &flow-pod", f"{kind}:")
        shipped[values] = shipped[values].replace(f"workPool: {DEFAULT_POOL}", f"workPool: {kind}")
    return shipped


def _shipped() -> dict[str, str]:
    """Return the files that are copied from Seatrial's wheel, or from the root of its checkout."""
    root = Path(__file__).with_name("shipped")
    root = root if root.is_dir() else Path(__file__).parents[3]
    paths = [
        root / ".dockerignore",
        root / LOCK,
        *(root / "deployments").rglob("[!.]*"),
        *(root / "flows/upkeep").glob("*.py"),
    ]
    found = {str(path.relative_to(root)): path.read_text("utf-8") for path in sorted(paths) if path.is_file()}
    found[LOCK] = LOCK_HEADER + re.sub(r"(?m)^#.*\n", "", found[LOCK])
    # The one file that an installation fills in: another team must not inherit this one's image.
    variables = str(JOB_VARIABLES)
    found[variables] = re.sub(r"(?m)^image: .*", f"image: {PLACEHOLDER}flows:latest", found[variables])
    return found


def installed_from() -> str:
    """Return the address that pip or uv installed Seatrial from, pinned to its commit."""
    try:
        record = json.loads(distribution("seatrial").read_text("direct_url.json") or "")
        url = without_credentials(record["url"])
        if vcs := record.get("vcs_info"):
            url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    except (ValueError, KeyError, TypeError):
        raise BadInput(
            "this Seatrial does not record where it was installed from, and its bare name is not safe to "
            "depend on; install it from a git URL, a wheel's path or a folder, and try again"
        ) from None
    return url + (f"#subdirectory={record['subdirectory']}" if record.get("subdirectory") else "")


def without_credentials(url: str) -> str:
    """Remove a URL's user, password and query, any of which may be a token. SSH keeps its user."""
    parts = urlsplit(url)
    user = f"{parts.username}@" if parts.scheme == "ssh" and parts.username else ""
    return f"{parts.scheme}://{user}{parts.netloc.rpartition('@')[2]}{parts.path}"
