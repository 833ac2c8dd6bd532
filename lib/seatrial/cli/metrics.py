"""`seatrial metrics`."""

import glob
import json as jsonlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from seatrial.report.documents import number
from seatrial.spec.errors import BadInput
from seatrial.spec.text import one_line

if TYPE_CHECKING:
    from seatrial.spec.series import Reading, Series


def metrics(
    path: str,
    *,
    pattern: str | None = None,
    step: str | None = None,
    by: str | None = None,
    summary: bool = False,
    json: bool = False,
) -> int:
    """Read metrics as a test's checks would see them.

    Parameters
    ----------
    path
        A file, folder or glob of TensorBoard events, JSON Lines, CSV, JSON or JUnit XML; with --pattern, of logs.
    pattern
        A regular expression. Each named group is a metric, and the group `step` is the step.
    step
        The key or column that holds the step, in JSON Lines, CSV or JSON.
    by
        The keys or columns that tell rows apart, with commas between them; "" for one curve.
    summary
        Show each metric's count, last, mean, median, min and max, not every value.
    json
        Print one JSON document.
    """
    fields = {"step": step, "by": None if by is None else [key for key in by.split(",") if key]}
    reading = _read(path, pattern, {name: value for name, value in fields.items() if value is not None})
    found = sorted(reading.series, key=lambda series: series.label)
    if reading.failure:
        print(one_line(f"A test would fail: {reading.failure}"), file=sys.stderr)
    if reading.doubt:
        print(one_line(f"Left out, though a check must hold with them too: {reading.doubt}"), file=sys.stderr)
    if reading.skipped:
        others = ", ".join(f"{name} is {why}" for name, why in sorted(reading.skipped.items()))
        print(one_line(f"Not metrics: {others}", 2000), file=sys.stderr)
    if json:
        document = {series.label: _summary(series) if summary else _points(series) for series in found}
        print(jsonlib.dumps(document, allow_nan=False))
        return 0
    names = [series.label if series.label.isprintable() else repr(series.label) for series in found]
    width = max(map(len, ["metric", *names]))

    def show(name: str, cells: Any) -> None:
        texts = (f"{cell:.6g}" if isinstance(cell, float) else cell for cell in cells)
        print(name.ljust(width), *(f"{text:>12}" for text in texts))

    show("metric", _summary(found[0]) if summary else ["step", "value"])
    for name, series in zip(names, found, strict=True):
        for cells in [_summary(series).values()] if summary else _points(series):
            show(name, cells)
    return 0


def _choose_source(where: str, files: list[str], pattern: str | None, fields: dict[str, Any]) -> Any:
    """Pick the reader by the files' names. A file of no known kind is tried as JSON Lines."""
    from seatrial.metrics.sources import Csv, Json, JsonLines, JUnit, LogPattern, TensorBoard

    if pattern is not None:
        if fields:
            raise BadInput("--step and --by do not go with --pattern; name a group of the pattern `step`")
        return LogPattern(pattern)
    for reader in (TensorBoard, JsonLines, Csv, Json, JUnit):
        if any(map(reader.knows, files)):
            return reader(path=where, **fields)
    return JsonLines(path=where, **fields)


def _read(path: str, pattern: str | None, fields: dict[str, Any]) -> "Reading":
    from seatrial import storage
    from seatrial.metrics.files import short_names
    from seatrial.spec.series import Evidence

    where = path
    if not storage.is_url(path):
        where = str(Path(path).absolute())
        where = glob.escape(where) if Path(path).exists() else where
    try:
        if not (files := [file.url for file in storage.find(where)]):
            raise BadInput(f"there is no file at {path}; give a file or folder of metrics")
        source = _choose_source(where, files, pattern, fields)
        logs = {name: url for url, name in short_names(files).items()}
        reading: Reading = source.read(Evidence("/", logs=logs))
    except BadInput:
        raise
    except (OSError, ValueError, ImportError) as error:  # fsspec's, for a bad glob or an unknown scheme
        raise BadInput(f"cannot read {path}: {error}") from None
    hint = "" if pattern is not None else r"; for a log, add --pattern 'loss: (?P<loss>\S+)'"
    if reading.problem:
        raise BadInput(reading.problem + (hint if "is not JSON" in reading.problem else ""))
    if not reading.series:
        why = one_line(reading.doubt or f"no line matches {pattern}")
        raise BadInput(f"found no metrics in {path}{hint or f': {why}'}")
    return reading


def _points(series: "Series") -> list[tuple[int, float | str | None]]:
    return list(zip(series.steps.tolist(), map(number, series.values.tolist()), strict=True))


def _summary(series: "Series") -> dict[str, float | str | None]:
    from seatrial.spec.sources import Reduce

    return {"count": len(series.values)} | {how: number(series.reduced(how)) for how in get_args(Reduce)}
