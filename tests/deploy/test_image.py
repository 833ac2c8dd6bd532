"""The shipped Dockerfile, built with Buildah in a chroot, on a base image that borrows this machine's programs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.programs import program

ROOT = Path(__file__).parents[2]
ETC = "alternatives ld.so.cache login.defs nsswitch.conf pip.conf ssl uv"
pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.timeout(1200)]


def write_base(root):
    """Write a file system with a Python of its own, which needs /usr and the real interpreter mounted."""
    for name in ("etc", "home", "tmp", "root"):
        (root / name).mkdir(parents=True)
    (root / "tmp").chmod(0o1777)
    for name in ("bin", "sbin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    settings = [path for name in ETC.split() if (path := Path("/etc", name)).exists()]
    subprocess.run(["cp", "-a", *settings, root / "etc"], check=True)
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
    (root / "etc/group").write_text("root:x:0:\n")
    subprocess.run([sys.executable, "-m", "venv", root / "python"], check=True)
    pip = root / "python/bin/pip"
    pip.write_text('#!/bin/sh\nexec /python/bin/python -m pip "$@"\n')


@pytest.mark.skipif(os.geteuid() != 0, reason="a chroot needs root")
def test_an_image_from_a_checkout_with_umask_027_runs_its_flows(tmp_path):
    def buildah(*words):
        stores = ["--root", tmp_path / "images", "--runroot", tmp_path / "run", "--storage-driver", "vfs"]
        return subprocess.check_output([program("buildah"), *stores, *words], text=True).strip()

    write_base(tmp_path / "base")
    base = buildah("from", "scratch")
    buildah("copy", base, tmp_path / "base", "/")
    env = {name: value for name, value in os.environ.items() if name.startswith(("PIP_", "UV_", "SSL_"))}
    env["PATH"] = "/python/bin:/usr/sbin:/usr/bin"
    buildah("config", *(f"--env={name}={value}" for name, value in env.items()), base)
    for tag in ("3.11", "3.11-slim"):
        buildah("commit", "--quiet", base, f"localhost/python:{tag}")

    checkout = tmp_path / "checkout"
    shutil.copytree(ROOT, checkout, ignore=shutil.ignore_patterns(".[!d]*", "tests", "__pycache__"))
    subprocess.run(["chmod", "-R", "g-w,o-rwx", checkout], check=True)
    subprocess.run(["chown", "-R", "5000:5000", checkout], check=True)
    dockerfile = checkout / "deployments/Dockerfile"
    dockerfile.write_text(dockerfile.read_text().replace("FROM python", "FROM localhost/python"))
    chroot = ["--isolation=chroot", *(f"--volume={path}:{path}:ro" for path in {"/usr", sys.base_prefix})]
    flags = ["--pull-never", "--build-arg=SEATRIAL_COMMIT=abc123-dirty", "--file", dockerfile, "--tag=flows"]
    buildah("build", *chroot, *flags, checkout)

    container = buildah("from", "--pull-never", "flows")
    commit = "from seatrial.plan.provenance import *; print(commit_of(Path('flows/upkeep/janitor.py')))"
    script = f'id -u && python -c "{commit}" && seatrial plan checkpointing --site blocks/prod.py'
    lines = buildah("run", *chroot, container, "/bin/sh", "-c", script).splitlines()
    assert lines[:2] == ["1001", "('abc123', True)"]
    assert "checkpointing" in "\n".join(lines[2:])
    shutil.rmtree(tmp_path / "images")
