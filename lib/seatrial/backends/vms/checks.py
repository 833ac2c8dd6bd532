"""The checks that all VM providers share."""

import asyncio
from collections.abc import Awaitable, Callable

from seatrial.backends.base import Finding, finding_for
from seatrial.backends.google import Google
from seatrial.backends.vms.api import Api
from seatrial.backends.vms.provider import OS_LOGIN_FIX
from seatrial.backends.vms.target import GpuVms, TpuVms
from seatrial.spec.errors import InfraError

_POLICIES = "cloudresourcemanager.googleapis.com"


async def access(
    google: Google, api: str, listing: Callable[[], Awaitable[object]], role: str
) -> list[Finding]:
    """Check the credentials, and then that the API answers."""
    credentials = await finding_for("credentials", google.token(), "give the site working gcp_credentials")
    if credentials.problem:
        return [credentials]
    fix = f"check the target's project and zone, enable the API, and grant {role}"
    return [credentials, await finding_for(api, listing(), fix)]


async def for_new_vms(
    google: Google, api: Api, target: TpuVms | GpuVms, wanted: set[tuple[str, str]]
) -> list[Finding]:
    """Check OS Login, and that each (kind, path) in `wanted` exists."""
    fix = f"choose one that exists and that {target.zone} has, or another zone"
    offered = [
        finding_for(f"{kind} {path.rpartition('/')[2]}", api.call("GET", path), fix)
        for kind, path in sorted(wanted)
    ]
    policy = [] if target.os_login_key else [_os_login(google, target.project)]
    return await asyncio.gather(*offered, *policy)


async def _os_login(google: Google, project: str) -> Finding:
    """Check that no organisation policy enforces OS Login, which a new VM turns off for itself."""
    path = f"v1/projects/{project}:getEffectiveOrgPolicy"
    try:
        policy = await google.call(
            "POST", _POLICIES, path, json={"constraint": "constraints/compute.requireOsLogin"}
        )
    except InfraError:
        return Finding("OS Login (not checked: the organisation's policy cannot be read)")
    if policy.get("booleanPolicy", {}).get("enforced"):
        return Finding("OS Login", "an organisation policy enforces it", OS_LOGIN_FIX)
    return Finding("OS Login")
