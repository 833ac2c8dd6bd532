import tomllib
from pathlib import Path

import pytest

from seatrial.spec import registry

HERE = Path(__file__).parent


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Installs the package for one test, as pip would, and returns the folder to put in PYTHONPATH."""
    project = tomllib.loads((HERE / "pyproject.toml").read_text())["project"]
    (info := tmp_path / "packages" / "acme_trials-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-trials\nVersion: 1.0\n")
    with (info / "entry_points.txt").open("w") as file:
        for group, points in project["entry-points"].items():
            print(f"[{group}]", *(f"{name} = {value}" for name, value in points.items()), sep="\n", file=file)
    (info.parent / "acme_trials").symlink_to(HERE / "acme_trials")
    monkeypatch.syspath_prepend(info.parent)
    registry._entry_points.cache_clear()
    yield info.parent
    registry._entry_points.cache_clear()
