"""Finds the outside programs that tests start."""

import os
import shutil
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[1] / ".tools" / "bin"


def program(name):
    """The program's path. Where it is missing the test is skipped, or in CI fails."""
    postgresql = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    folders = [TOOLS, *os.get_exec_path(), "/usr/sbin", *postgresql]
    if path := shutil.which(name, path=os.pathsep.join(map(str, folders))):
        return path
    give_up = pytest.fail if os.environ.get("SEATRIAL_REQUIRE_PROGRAMS") else pytest.skip
    return give_up(f"{name} is not installed; run .ci/install-programs and `make trainers`")
