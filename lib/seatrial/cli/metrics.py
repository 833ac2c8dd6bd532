"""seatrial metrics"""

import glob
import json as jsonlib
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from seatrial.spec.errors import BadInput

if TYPE_CHECKING:
    from seatrial.spec.series import Series


def metrics(path: str, *, pattern: str | None = None, summary: bool = False, json: bool = False) -> int:
    """Read metrics as a test's checks would see them.

    Parameters
    ----------
    path
        A file, folder or glob of TensorBoard events or JSON Lines; with --pattern, of logs.
    pattern
        A regular expression. Each named group is a metric, and the group `step` is the step.
    summary
        Show each metric's count, last, mean, median, min and max, not every value.
    json
        Print one JSON document.
    """
    found = sorted(_read(path, pattern), key=lambda series: series.label)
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


def _read(path: str, pattern: str | None) -> "list[Series]":
    from seatrial import storage
    from seatrial.metrics.read import is_event_file, read_source, short_names
    from seatrial.spec.sources import JsonLines, LogPattern, Source, TensorBoard

    where = path
    if not storage.is_url(path):
        where = str(Path(path).absolute())
        where = glob.escape(where) if Path(path).exists() else where
    try:
        if not (files := [file.url for file in storage.find(where)]):
            raise BadInput(f"there is no file at {path}; give a file or folder of metrics")
        source: Source
        if pattern is not None:
            source = LogPattern(pattern)
        else:
            source = TensorBoard(path=where) if any(map(is_event_file, files)) else JsonLines(path=where)
        logs = {name: url for url, name in short_names(files).items()}
        reading = read_source(source, output="/", logs=logs, since=None)
    except BadInput:
        raise
    except (OSError, ValueError, ImportError) as error:  # fsspec's, for a bad glob or an unknown scheme
        raise BadInput(f"cannot read {path}: {error}") from None
    hint = "" if pattern is not None else r"; for a log, add --pattern 'loss: (?P<loss>\S+)'"
    if reading.problem:
        raise BadInput(reading.problem + (hint if path.endswith((".log", ".txt", ".out")) else ""))
    if not reading.series:
        raise BadInput(f"found no metrics in {path}{hint or f': no line matches {pattern}'}")
    return reading.series


def _strict(value: float) -> float | str:
    """JSON has no NaN or infinity."""
    return value if math.isfinite(value) else jsonlib.dumps(value)


def _points(series: "Series") -> list[tuple[int, float | str]]:
    return list(zip(series.steps.tolist(), map(_strict, series.values.tolist()), strict=True))


def _summary(series: "Series") -> dict[str, float | str]:
    from seatrial.spec.sources import Reduce

    return {"count": len(series.values)} | {how: _strict(series.reduced(how)) for how in get_args(Reduce)}
