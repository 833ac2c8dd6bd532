"""The paths of the files under a site's output that no `Store` holds. `root` is that folder, ending in /."""

import datetime as dt

from seatrial.spec.names import file_name


def log_cursors(root: str, run_id: str, workload_name: str) -> str:
    """Return where an attempt's log cursors are: not in its output, where a glob would take them for metrics."""
    return f"{root}records/{run_id}/cursors/{workload_name}.json"


def curves(root: str, run_id: str, workload_name: str) -> str:
    return f"{root}records/{run_id}/curves/{workload_name}.json"


def packages(root: str, run_id: str, workload_name: str) -> str:
    return f"{root}records/{run_id}/packages/{workload_name}.txt"


def cancel_requests(root: str, run_id: str, round: int) -> str:
    """Return the folder of one round's requests, so that a Retry runs a cancelled test again."""
    return f"{root}records/{run_id}/cancels/{round}/"


def notified_event(root: str, site: str, key: str) -> str:
    return f"{root}records/told/{site}/events/{file_name(key)}"


def report(root: str, site: str, date: dt.date) -> str:
    return f"{root}records/reports/{site}/{date:%Y-%m-%d}.html"
