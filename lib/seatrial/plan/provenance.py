"""Find out who started a run, and from which commit."""

import getpass
import os
import socket
import subprocess
from contextlib import suppress
from functools import partial
from pathlib import Path

from prefect.client.schemas.objects import FlowRun

from seatrial.plan.workdir import git
from seatrial.spec.errors import BadInput


def started_by(flow_run: FlowRun) -> str:
    if flow_run.auto_scheduled:
        return "schedule"
    if flow_run.deployment_id:  # only Prefect Cloud knows its users
        return (flow_run.created_by and flow_run.created_by.display_value) or "Prefect's API or UI"
    try:
        return f"{getpass.getuser()}@{socket.gethostname()}"
    except (KeyError, OSError):  # a container's user may have no name
        return f"{os.getuid()}@{socket.gethostname()}"


def commit_of(file: Path) -> tuple[str | None, bool]:
    """Return the commit of the repository that holds a file, and whether that has uncommitted changes.

    An image holds no repository, so its build leaves the commit in $SEATRIAL_COMMIT. This blocks.
    """
    ask = partial(git, file.parent, "--literal-pathspecs", timeout=30)
    with suppress(BadInput, subprocess.TimeoutExpired):
        commit, changed = ask("rev-parse", "HEAD"), ask("status", "--porcelain", "--untracked-files=no")
        return commit, bool(changed or not ask("ls-files", "--", file.name))
    built = os.environ.get("SEATRIAL_COMMIT", "")
    return built.removesuffix("-dirty") or None, built.endswith("-dirty")
