"""`registry`: an image registry on loopback, with the token exchange that Google's has.

`registry.push("gcr.io/project/image:tag")` gives a digest, and a new one each time. `registry.endpoints`
goes in a site's `endpoints`. Images are public unless pushed with `private=True`.
"""

import base64
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit
from uuid import uuid4

import pytest

HOSTS = ["gcr.io", "us-docker.pkg.dev", "us-central1-docker.pkg.dev", "registry.example"]


class Registry(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.endpoints = {host: f"http://127.0.0.1:{self.server_port}/{host}" for host in HOSTS}
        self.manifests = {}
        self.logins = []  # user:password
        self.lookups = []
        self.pulls = 0  # manifests sent, which Docker Hub counts
        self.names_digests = True  # the header is optional
        self.password = None  # USER:PASSWORD, if it asks for that in place of a token, as ECR does
        self.failures = []  # statuses for the next requests

    def push(self, image, private=False):
        host, _, rest = image.partition("/")
        name, _, tag = rest.partition(":")
        manifest = json.dumps({"schemaVersion": 2, "annotations": {"build": uuid4().hex}}).encode()
        self.manifests[f"/{host}/v2/{name}/manifests/{tag or 'latest'}"] = manifest, private
        return f"sha256:{hashlib.sha256(manifest).hexdigest()}"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        registry, path = self.server, urlsplit(self.path).path
        host = path.split("/")[1]
        scheme, _, credential = self.headers.get("Authorization", "").partition(" ")
        if registry.failures:
            return self.answer(registry.failures.pop(0))
        if path.endswith("/v2/token"):
            if scheme == "Basic":
                registry.logins.append(base64.b64decode(credential).decode())
            return self.answer(200, json.dumps({"token": "member" if scheme else "anyone"}).encode())
        if registry.password:
            if base64.b64decode(credential).decode() != registry.password:
                return self.answer(401, **{"WWW-Authenticate": 'Basic realm="registry"'})
            credential = "member"
        elif scheme != "Bearer":
            challenge = f'Bearer realm="{registry.endpoints[host]}/v2/token",service="{host}"'
            return self.answer(401, **{"WWW-Authenticate": challenge})
        registry.lookups.append(path)
        manifest, private = registry.manifests.get(path, (None, False))
        if private and credential != "member":
            return self.answer(403, b'{"errors": [{"code": "DENIED"}]}')
        if not manifest or "application/vnd.oci.image.index.v1+json" not in self.headers["Accept"]:
            return self.answer(404, b'{"errors": [{"code": "MANIFEST_UNKNOWN"}]}')
        registry.pulls += self.command == "GET"
        digest = {"Docker-Content-Digest": f"sha256:{hashlib.sha256(manifest).hexdigest()}"}
        return self.answer(200, manifest, **digest if registry.names_digests else {})

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *args):
        pass


@pytest.fixture
def registry():
    with Registry() as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()
