"""Import a checkout with the real command, and load what it wrote."""

import asyncio
import contextlib
import json
import subprocess
import sys
from unittest import mock

from seatrial.flows.discover import find_suites
from seatrial.plan.build import make_plan
from seatrial.site.block import load_site
from tests.cli.helpers import finish, start


def import_xlml(checkout, folder):
    done = finish(start(folder.parent, "import-xlml", str(checkout), "--into", str(folder), "--json"))
    assert done["status"] == 0, done["err"]
    return json.loads(done["out"]), done["err"]


@contextlib.contextmanager
def inside(folder):
    """Work in an imported repository, whose `blocks` takes the place of ours."""
    with contextlib.chdir(folder), mock.patch.object(sys, "path", [str(folder), *sys.path]):
        ours = {name: sys.modules.pop(name) for name in [*sys.modules] if name.split(".")[0] == "blocks"}
        try:
            yield
        finally:
            for name in [name for name in sys.modules if name.split(".")[0] == "blocks"]:
                del sys.modules[name]
            sys.modules.update(ours)


def plans_in(folder):
    with inside(folder):
        site = asyncio.run(load_site("blocks/prod.py"))
        return {suite.name: make_plan(suite.definition, site, {}) for suite in find_suites(None)}


def assert_ruff_passes(folder):
    for command in (["check"], ["format", "--check"]):
        subprocess.run([sys.executable, "-m", "ruff", *command], cwd=folder, check=True)


def dry_run(plans, cluster):
    """Send each GKE manifest to the API server as a dry run, and return how many tests they belong to."""
    workloads = [(plan, plan.preview(test)) for plan in plans.values() for test in plan.tests]
    on_gke = [(plan, workload) for plan, workload in workloads if workload.target.kind == "gke"]
    for plan, workload in on_gke:
        target = workload.target.model_copy(update={"namespace": cluster.namespace})
        for manifest in plan.site.backend(target).render(workload.model_copy(update={"target": target})):
            cluster.create(manifest, dry_run=True)
    return len(on_gke)
