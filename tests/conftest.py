import os
import tempfile
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import settings

# Set before anything imports Prefect or a Google client: tests reach nothing beyond loopback.
for name in [
    name for name in os.environ if name.startswith(("PREFECT_", "SEATRIAL_SITE", "AWS_", "PYTEST_ADDOPTS"))
]:
    del os.environ[name]
os.environ.update(DO_NOT_TRACK="1", PREFECT_SERVER_ANALYTICS_ENABLED="false", NO_GCE_CHECK="true")
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true", AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull
)
_prefect_home = tempfile.TemporaryDirectory(prefix="seatrial-tests-")
os.environ.update(PREFECT_HOME=_prefect_home.name, PREFECT_SERVER_ALLOW_EPHEMERAL_MODE="false")
# A suite that a test defines has no commit, whatever state this checkout is in.
os.environ["GIT_CEILING_DIRECTORIES"] = str(Path(__file__).parents[1])
os.environ["XDG_STATE_HOME"] = _prefect_home.name  # for the leases of runs

pytest_plugins = [
    "tests.standins.bigquery",
    "tests.standins.gcs",
    "tests.standins.registry",
    "tests.standins.stores",
    "tests.standins.slurm",
    "tests.prefect_server",
    "tests.standins.cluster.fixtures",
    "tests.standins.vms.fixtures",
]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _environment():
    """A command that a test calls in this process sets Prefect's variables, which must not reach the next test."""
    with patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("SEATRIAL_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("the outside test data is not in ../shared")
    return folder
