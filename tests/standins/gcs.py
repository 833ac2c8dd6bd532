"""`gcs`: a Cloud Storage emulator on loopback. `gcs.url` goes in a site's `endpoints`, under
"storage.googleapis.com"; `gcs.bucket(name)` makes a bucket. The emulator checks no token.

Added to it here are `ifGenerationMatch`, `startOffset`, a list of `requests`, and faults: `fail` and `lose_reply`.
"""

import json
import logging
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from http.server import HTTPServer
from io import BytesIO
from threading import Thread
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import httpx
import pytest
from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.server import RequestHandler
from gcp_storage_emulator.storage import Storage

from seatrial.storage import gcs as connection


class Gcs:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"
        self.requests = []  # each as "METHOD path?query"
        self.tokens = []  # the Authorization header of each
        self.faults = []

    def bucket(self, name):
        httpx.post(f"{self.url}/storage/v1/b?project=any", json={"name": name}).raise_for_status()
        return f"gs://{name}"

    def read_all(self, bucket, suffix="", prefix=""):
        """The bytes of the objects so named, in the order of their names."""
        with httpx.Client(base_url=f"{self.url}/storage/v1/b/{bucket}", trust_env=False) as client:
            listed = client.get("/o", params={"prefix": prefix}).raise_for_status().json().get("items", [])
            names = sorted(each["name"] for each in listed if each["name"].endswith(suffix))
            return {
                name: client.get(f"/o/{quote(name, safe='')}?alt=media").raise_for_status().content
                for name in names
            }

    def fail(self, status, message="it failed", path="", times=1):
        """Answer the next requests that hold this text so."""
        self.faults += [(path, status, message)] * times

    def lose_reply(self, path=""):
        """Do the next request that holds this text, and cut its connection."""
        self.fail(None, path=path)


class Handler(RequestHandler):
    def __init__(self, gcs, *args):
        self.gcs = gcs
        super().__init__(*args)

    def parse_request(self):
        if not super().parse_request():
            return False
        self.gcs.requests.append(request := f"{self.command} {self.path}")
        self.storage.start_offset = dict(parse_qsl(urlsplit(self.path).query)).get("startOffset", "")
        self.gcs.tokens.append(self.headers.get("Authorization"))
        if fault := next((fault for fault in self.gcs.faults if fault[0] in request), None):
            self.gcs.faults.remove(fault)
            if fault[1]:
                return self.refuse(*fault[1:])
            self.wfile = BytesIO()
        return self.precondition_holds() or self.refuse(412, "A pre-condition did not hold.")

    def precondition_holds(self):
        url = urlsplit(self.path)
        if (wanted := dict(parse_qsl(url.query)).get("ifGenerationMatch")) is None:
            return True
        bucket, _, name = url.path.partition("/b/")[2].removesuffix("/compose").partition("/o")
        if not (name := unquote(name[1:])):  # an upload names its object in its first part
            body = self.body()
            self.rfile = BytesIO(body)
            name = json.loads(body.split(b"\n")[3])["name"]
        try:
            return wanted == self.storage.get_file_obj(bucket, name)["generation"]
        except NotFound:
            return wanted == "0"

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def refuse(self, status, message):
        self.body()
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps({"error": {"code": status, "message": message}}).encode())
        return False


class InMemory(Storage):
    start_offset = ""  # of the request that is being served

    def get_file_list(self, *args, **options):
        files, prefixes = super().get_file_list(*args, **options)
        return [file for file in files if file["name"] >= self.start_offset], prefixes

    def _write_config_to_file(self):
        """The emulator would write a list of all its objects at each change."""


class Server(HTTPServer):
    request_queue_size = 256


@contextmanager
def emulator():
    logging.getLogger("gcp_storage_emulator").setLevel("CRITICAL")  # each missing file is an error to it
    with Server(("127.0.0.1", 0), Handler) as server:
        stand_in = Gcs(server.server_port)
        server.RequestHandlerClass = partial(Handler, stand_in, InMemory(use_memory_fs=True))
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield stand_in
        server.shutdown()


@pytest.fixture
def gcs(monkeypatch):
    # The connections of earlier tests lead to servers that have ended.
    monkeypatch.setattr(connection, "_connections", {})
    monkeypatch.setattr(connection, "_current", ContextVar("gcs", default=connection._DEFAULT))
    with emulator() as stand_in:
        yield stand_in
