import json
import random
import socket
import threading
from contextlib import ExitStack

import pytest

from seatrial.backends.google import Google
from seatrial.backends.vms.target import GpuVms, TpuVms
from seatrial.spec.options import VmOptions
from tests.programs import program
from tests.standins.google_auth import TokenServer
from tests.standins.vms.compute_api import ComputeApi
from tests.standins.vms.sshd import Sshd, new_host_key
from tests.standins.vms.tpu_api import TpuApi

BOOT_IMAGE = "projects/sample/global/images/family/sample-gpu"


class Vms:
    def __init__(self, shared, stack):
        self.shared, self.sshd = shared, program("sshd")
        shared.chmod(0o777)
        self.programs = self.folder("programs")
        self.workers = []
        self.os_login = ""  # USER:KEY, as registered in a profile beforehand
        self.keys_are_late = False  # until a worker's `land_keys`
        self.disk_bytes = None  # of the next workers' homes, which tests then cannot look into
        self.host_keys = "right"  # what guest attributes hold: "right", "wrong" or "none"
        # Held on 127.0.0.1 only, which keeps it from other tests and leaves it free on all other addresses.
        holder = stack.enter_context(socket.socket())
        holder.bind(("127.0.0.1", 0))
        self.ssh_port = holder.getsockname()[1]
        self.subnet = f"127.{random.SystemRandom().randrange(1, 255)}"
        stack.callback(lambda: [worker.stop() for worker in self.workers])
        self.tokens = stack.enter_context(TokenServer())
        self.tpu = stack.enter_context(TpuApi(self))
        self.compute = stack.enter_context(ComputeApi(self))
        self.endpoints = {
            "tpu.googleapis.com": self.tpu.url,
            "compute.googleapis.com": self.compute.url,
            "cloudresourcemanager.googleapis.com": self.compute.url,
        }
        self._booting = threading.Lock()

    def folder(self, name):
        folder = self.shared / name
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o777)
        return folder

    def program(self, name, text):
        (draft := self.programs / f".{name}").write_text(f"#!/bin/bash\n{text}\n")
        draft.chmod(0o755)
        draft.replace(self.programs / name)

    def tpu_target(self, **fields):
        defaults = {"zone": "us-central2-b", "options": VmOptions(runtime_version="tpu-ubuntu2204-base")}
        return TpuVms(project="sample", ssh_port=self.ssh_port, **defaults | fields)

    def gpu_target(self, **fields):
        options = VmOptions() if "instance" in fields else VmOptions(boot_image=BOOT_IMAGE)
        defaults = {"zone": "us-central1-a", "options": options}
        return GpuVms(project="sample", ssh_port=self.ssh_port, **defaults | fields)

    def backend(self, site, target):
        from tests.helpers import backend_for

        return backend_for(site, target, lambda: Google(self.tokens.credentials, self.endpoints))

    def workers_of(self, name):
        return [worker for worker in self.workers if name in (worker.name, worker.name.rpartition("-")[0])]

    def left(self):
        return sorted([*self.tpu.queued, *self.compute.instances])

    def boot(self, name, count, metadata, user=None):
        user = user or metadata.get("ssh-keys", self.os_login or "nobody:").partition(":")[0]
        with self._booting:
            for index in range(count):
                self.workers.append(worker := Sshd(self, name, index, user))
                worker.follow(metadata)
                worker.boot()
            workers = self.workers[-count:]
        for worker in workers:
            worker.await_boot()
        return workers

    def attributes_of(self, worker):
        if self.host_keys == "none":
            return {}
        kind, key = worker.host_key if self.host_keys == "right" else new_host_key()[1]
        return {"queryValue": {"items": [{"namespace": "hostkeys", "key": kind, "value": key}]}}


@pytest.fixture
def vms(tmp_path, monkeypatch):
    with ExitStack() as stack:
        vms = Vms(tmp_path, stack)
        (key := tmp_path / "google-key.json").write_text(json.dumps(vms.tokens.key))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(key))
        yield vms
    assert vms.tpu.violations + vms.compute.violations == []
