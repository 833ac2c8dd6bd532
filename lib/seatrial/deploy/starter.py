"""The files of a new team's repository, with its workflow for GitHub Actions."""

import json
import re
from importlib.metadata import distribution
from pathlib import Path
from urllib.parse import urlsplit

import jinja2

from seatrial.deploy.project import AUTOMATIONS, JOB_VARIABLES, PLACEHOLDER, POOLS
from seatrial.site.model import EMBEDDED
from seatrial.spec.errors import BadInput

IN_PODS = ("gke", "kubernetes")  # the flows of other targets are processes, with no image and no cluster
LOCK = "requirements.lock"
WORKFLOW_PATH = ".github/workflows/seatrial.yml"
# Each is the file of that path. It gets Seatrial's own file of the same path, if there is one, as `shipped`.
TEMPLATES = Path(__file__).with_name("templates")


def site_name(folder: Path) -> str:
    """Return a site's name from its folder's, so that teams who share a workspace do not share a site."""
    name = re.sub(r"[^a-z0-9]+", "-", folder.name.lower()).lstrip("-0123456789")[:40].rstrip("-")
    return name if name not in ("", EMBEDDED) else "team"


def files(name: str, source: str, kind: str) -> dict[str, str]:
    """Return the text of each file for a kind of target, but prefect.yaml, which is generated from them."""
    requirement = json.dumps(f"seatrial{'[s3]' * (kind == 'kubernetes')} @ {source}", ensure_ascii=False)
    jinja = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    found = _shipped()
    for template in sorted(TEMPLATES.rglob("*.jinja")):
        path = str(template.relative_to(TEMPLATES).with_suffix(""))
        values = {"name": name, "requirement": requirement, "kind": kind, "shipped": found.get(path)}
        found[path] = jinja.from_string(template.read_text("utf-8")).render(values)
    if kind not in IN_PODS:
        for_pods = {path for path in found if path.startswith(("deployments/", ".dockerignore"))}
        return {path: found[path] for path in found if path not in for_pods - {str(POOLS), str(AUTOMATIONS)}}
    return found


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
