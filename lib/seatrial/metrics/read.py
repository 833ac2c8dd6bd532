"""Find a source's files and read them. These calls block: make them in a thread."""

import glob
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from datetime import datetime, timedelta
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from seatrial import storage
from seatrial.metrics.jsonlines import read_rows
from seatrial.metrics.logs import read_log
from seatrial.metrics.points import Malformed, series_of
from seatrial.spec.series import Reading, Series
from seatrial.spec.sources import JsonLines, LogPattern, Source, TensorBoard

if TYPE_CHECKING:
    from seatrial.metrics.events import EventFile

# The kernel stamps files from a clock that lags by up to one tick, which is 10 ms at most.
CLOCK_LAG = timedelta(milliseconds=20)
_MAXTEXT_PART = re.compile(r"metrics_step_\d+_to_step_\d+\.txt$")


def read_source(source: Source, *, output: str, logs: Mapping[str, str], since: datetime | None) -> Reading:
    """Bad data becomes the reading's `problem`. Errors of storage itself are raised."""
    if isinstance(source, LogPattern):
        return _read_logs(source, logs)
    looked_in, files = files_of(source, output, since)
    urls = [file.url for file in files]
    try:
        if isinstance(source, TensorBoard):
            return _read_runs(source, looked_in, urls)
        return Reading(source, looked_in, _read_files(urls))
    except Malformed as error:
        return Reading(source, looked_in, problem=str(error))


def files_of(
    source: TensorBoard | JsonLines, output: str, since: datetime | None
) -> tuple[str, list[storage.File]]:
    """Where it looked, for a person, and the files that count."""
    looked_in, pattern = _locate(source.path, output)
    files = [file for file in storage.find(pattern) if _belongs(file.url, source, pattern)]
    fresh = [file for file in files if not _is_stale(file, since)]
    if stale := len(files) - len(fresh):
        looked_in += f" (ignored {stale} file{'s' * (stale > 1)} last written before this attempt began)"
    elif not files:
        looked_in += " (no event file)" if isinstance(source, TensorBoard) else " (no such file)"
    return looked_in, fresh


def writer_of(url: str) -> str:
    """The parts that MaxText uploads have one writer."""
    return _MAXTEXT_PART.sub("metrics_step_*.txt", url)


def is_event_file(url: str) -> bool:
    name = posixpath.basename(url)
    return "tfevents" in name and not name.endswith(".profile-empty")


def _locate(path: str, output: str) -> tuple[str, str]:
    """Where to look: for a person, and as a glob."""
    folder = f"{output.rstrip('/')}/"
    if f"{path}/".startswith(folder):
        path = path[len(folder) :].lstrip("/")
    elif storage.is_url(path) or path.startswith("/"):
        return path, path
    path = posixpath.normpath(path)
    while f"{path}/".startswith("../"):
        folder, path = f"{posixpath.dirname(folder[:-1])}/", path[3:] or "."
    path = "" if path == "." else path
    return folder + path, glob.escape(folder) + path


def _belongs(url: str, source: TensorBoard | JsonLines, pattern: str) -> bool:
    """A folder also holds logs and checkpoints."""
    if isinstance(source, TensorBoard):
        return is_event_file(url)
    named = fnmatchcase(posixpath.basename(url), posixpath.basename(pattern))
    return named or url.lower().endswith((".jsonl", ".ndjson")) or bool(_MAXTEXT_PART.search(url))


def _is_stale(file: storage.File, since: datetime | None) -> bool:
    if since is None:
        return False
    earliest = since - CLOCK_LAG
    # Some file systems keep whole seconds.
    return file.modified < (earliest if file.modified.microsecond else earliest.replace(microsecond=0))


def short_names(paths: Collection[str]) -> dict[str, str]:
    """Each path less the folders that all share, whose names change every night."""
    shared = len(posixpath.commonprefix([path.split("/") for path in paths]))
    return {path: "/".join(path.split("/")[shared:]) or "." for path in paths}


def _read_logs(source: LogPattern, logs: Mapping[str, str]) -> Reading:
    names = list(logs)
    shown = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
    looked_in = f"the log of {shown or 'no host'}, for the pattern {source.regex}"
    try:
        # A host that printed nothing may have no file.
        tables = {name: read_log(url, source.regex) for name, url in logs.items() if storage.size(url)}
    except Malformed as error:
        return Reading(source, looked_in, problem=str(error))
    return Reading(source, looked_in, series_of(tables, "log"))


def _read_files(urls: list[str]) -> list[Series]:
    parts = defaultdict(list)
    for url in urls:
        parts[writer_of(url)].append(url)
    names = short_names(parts)
    return series_of({names[writer]: read_rows(files) for writer, files in parts.items()}, "file")


def _read_runs(source: TensorBoard, looked_in: str, urls: list[str]) -> Reading:
    from seatrial.metrics.events import read_events  # tensorboardX is slow to import

    files = [read_events(url) for url in urls]
    texts = {tag: text for file in files for tag, text in file.texts.items()}
    for file in files:
        if file.cut_off:
            looked_in += f" (the last record of {posixpath.basename(file.url)} is cut off)"
    return Reading(source, looked_in, series_of_runs(files), texts)


def series_of_runs(files: "list[EventFile]") -> list[Series]:
    """This empties the files' tables."""
    from seatrial.metrics.events import writers

    runs = defaultdict(list)
    for file in files:
        runs[posixpath.dirname(file.url)].append(file)
    tables = {
        url or folder: table for folder, run in runs.items() for url, table in writers(run).items() if table
    }
    names = short_names(tables)
    return series_of({names[writer]: table for writer, table in tables.items()}, "run")
