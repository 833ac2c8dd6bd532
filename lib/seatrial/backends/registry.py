"""Resolve an image's tag to a digest through its registry."""

import asyncio
import base64
import hashlib
import json
import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import httpx

from seatrial.spec.errors import InfraError

if TYPE_CHECKING:
    from seatrial.backends.google import Google

_REFERENCE = re.compile(
    r"(?:(?P<host>localhost(?::\d+)?|[\w-]+(?:\.[\w-]+)+(?::\d+)?|[\w-]+:\d+)/)?"
    r"(?P<name>[a-z0-9][a-z0-9._-]*(?:/[a-z0-9][a-z0-9._-]*)*)"
    r"(?::(?P<tag>\w[\w.-]{0,127}))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)
_GOOGLE = re.compile(r"([\w-]+\.)?gcr\.io|[\w-]+-docker\.pkg\.dev")
_GOOGLE_USER = "oauth2accesstoken"
_DIGEST = "Docker-Content-Digest"
_DOCKER_HUB = "registry-1.docker.io"
_LOG_IN = "log in to it with `docker login` or $DOCKER_AUTH_CONFIG"
# Without all four, a tag for several platforms may give 404, or the digest of one platform.
_ACCEPT = ", ".join(
    [
        "application/vnd.oci.image.index.v1+json",
        "application/vnd.oci.image.manifest.v1+json",
        "application/vnd.docker.distribution.manifest.list.v2+json",
        "application/vnd.docker.distribution.manifest.v2+json",
    ]
)


def is_reference(image: str) -> bool:
    return bool(_REFERENCE.fullmatch(image))


def is_googles(host: str) -> bool:
    return bool(_GOOGLE.fullmatch(host))


async def pin(image: str, google: "Google") -> str | None:
    """Return the image with its digest, or None if the registry has no such tag."""
    if not (parts := _REFERENCE.fullmatch(image)):
        raise InfraError(f"{image!r} is not an image's name; write HOST/PATH:TAG", "image")
    if parts["digest"]:
        return image
    host, name = parts["host"], parts["name"]
    if host in (None, "docker.io"):
        host, name = _DOCKER_HUB, name if "/" in name else f"library/{name}"
    url = google.url(host, f"v2/{name}/manifests/{parts['tag'] or 'latest'}")
    try:
        async with httpx.AsyncClient(
            timeout=20, headers={"Accept": _ACCEPT}, follow_redirects=True
        ) as client:
            response = await client.head(url)
            if challenge := response.status_code == 401 and response.headers.get("WWW-Authenticate"):
                login = await _login_for(host, google)
                if challenge.lower().startswith("bearer"):
                    response = await _ask_for_token(client, challenge, url, name, login)
                    if response.is_success:
                        token = response.json().get("token") or response.json().get("access_token")
                        client.headers["Authorization"] = f"Bearer {token}"
                        response = await client.head(url)
                elif login:
                    client.auth = login
                    response = await client.head(url)
            # Docker Hub counts a GET as a pull, so it is sent only for a digest or a reason that HEAD lacks.
            is_settled = _DIGEST in response.headers or response.status_code in (404, 429)
            if response.request.method == "HEAD" and not (is_settled or response.is_server_error):
                response = await client.get(url)
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        raise InfraError(f"cannot ask the registry about {image}: {error!r}", retry=True) from error
    if response.is_success:
        digest = response.headers.get(_DIGEST)
        return f"{image}@{digest or f'sha256:{hashlib.sha256(response.content).hexdigest()}'}"
    if response.status_code == 404:
        return None
    detail = f"the registry gave {response.status_code} for {image}: {response.text[:300]}"
    if response.status_code in (408, 429) or response.is_server_error:
        raise InfraError(detail, retry=True)
    fix = "let the site's credentials read it" if is_googles(host) else _LOG_IN
    raise InfraError(f"{detail}; {fix}, or name the image by digest", "image")


async def _ask_for_token(
    client: httpx.AsyncClient, challenge: str, url: str, name: str, login: tuple[str, str] | None
) -> httpx.Response:
    fields, registry = dict(re.findall(r'(\w+)="([^"]*)"', challenge)), url.partition("/v2/")[0]
    realm = fields.get("realm", "")
    query = {"service": fields.get("service", httpx.URL(url).host), "scope": f"repository:{name}:pull"}
    # Google's token goes only to the registry itself, whatever a reply asks for, and no password goes unencrypted.
    is_safe = realm.startswith(f"{registry}/") or (
        login and login[0] != _GOOGLE_USER and realm[:6] == "https:"
    )
    return await client.get(realm, params=query, auth=login if is_safe else None)


async def _login_for(host: str, google: "Google") -> tuple[str, str] | None:
    """Return a user and a password for a registry, if there are any. A public image needs none."""
    if not is_googles(host):
        return await asyncio.to_thread(_docker_login, host)
    try:
        return _GOOGLE_USER, await google.token()
    except InfraError as error:
        if error.retry:
            raise
    return None


def _docker_login(host: str) -> tuple[str, str] | None:
    """Return what `docker login` has stored, in its file or with a credential helper."""
    file = Path(os.environ.get("DOCKER_CONFIG") or "~/.docker", "config.json").expanduser()
    server = "https://index.docker.io/v1/" if host == _DOCKER_HUB else host
    with suppress(OSError, ValueError, LookupError, AttributeError, subprocess.SubprocessError):
        config = json.loads(os.environ.get("DOCKER_AUTH_CONFIG") or file.read_bytes())
        if helper := config.get("credHelpers", {}).get(server) or config.get("credsStore"):
            argv = [f"docker-credential-{helper}", "get"]
            said = subprocess.run(argv, input=server.encode(), capture_output=True, check=True, timeout=30)
            stored = json.loads(said.stdout)
            return stored["Username"], stored["Secret"]
        user, _, password = base64.b64decode(config["auths"][server]["auth"]).decode().partition(":")
        return user, password
    return None
