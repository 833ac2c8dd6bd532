"""Commands on a site in Google Cloud, from a machine that has never logged in."""

import pytest

from tests.cli.helpers import finish, processes_in, start, write_suite

FIX = "gcloud auth application-default login"
SITE = """
from seatrial import *
site = Site(
    name="dev",
    output="gs://bucket/output",
    history=BigQueryHistory(project="project", dataset="dataset"),
    targets={"vms": TpuVms(project="project", zone="us-central2-b", options=VmOptions(runtime_version="v2"))},
)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    write_suite(tmp_path, 'yield Test(name="a", run="true", target="vms", accelerator="v4-8")')
    (tmp_path / "cloud.py").write_text(SITE)
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path))


@pytest.mark.parametrize(
    ("command", "status"),
    [("plan", 0), ("history sample", 1), ("report", 1), ("quarantine sample", 1), ("logs sample", 1)],
)
def test_a_command_that_reads_says_how_to_log_in(seatrial, command, status):
    code, _, err = seatrial(*command.split(), "--site", "cloud.py")
    assert code == status and FIX in err, err


@pytest.mark.slow
@pytest.mark.parametrize("command", ["run sample", "status", "janitor"])
def test_a_command_with_a_server_says_how_to_log_in(migrated, command):
    done = finish(start(migrated, *command.split(), "--site", "cloud.py"))
    assert done["status"] == 1 and FIX in done["err"] and "Traceback" not in done["err"], done["err"]
    assert "Nothing to remove" not in done["out"] and not processes_in(migrated)
