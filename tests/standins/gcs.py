"""`gcs`: a Cloud Storage emulator on loopback. `gcs.url` goes in a site's `endpoints`, under
"storage.googleapis.com"; `gcs.bucket(name)` makes a bucket. The emulator checks no token.
"""

import httpx
import pytest
from gcp_storage_emulator.server import create_server


class Gcs:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"

    def bucket(self, name):
        httpx.post(f"{self.url}/storage/v1/b?project=any", json={"name": name}).raise_for_status()
        return f"gs://{name}"


@pytest.fixture
def gcs():
    with create_server("127.0.0.1", 0, in_memory=True) as server:
        yield Gcs(server._api._httpd.server_port)
