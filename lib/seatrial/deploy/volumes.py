"""Check that a site keeps nothing on a flow pod's own disk, which ends with the pod."""

import posixpath
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any

from seatrial.orchestration.compat import job_manifest
from seatrial.site.model import Site
from seatrial.storage import is_url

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
            f"and an evicted run could not re-attach; set output='gs://…', {or_mount}"
        )
    if site.history.kind == "sqlite" and not _is_shared(site.history.path, mounts):
        yield (
            f"site {site.name!r} keeps its history on a flow pod's disk, which ends with the run; "
            f"set history=BigQueryHistory(…), {or_mount}"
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
