"""Read JSON Lines, and JSON documents."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from seatrial.metrics.files import TEXT_BYTES, Decoder, LineSplitter, Parser, read_document
from seatrial.metrics.points import Dimensions, Malformed, PointTable, merge, quote
from seatrial.metrics.rows import Rows, pop_key, require_step, to_label, to_number

_TOO_DEEP = "it is nested too deeply, or holds a number of thousands of digits"


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise Malformed(f"the key {quote(name)} comes twice; write it once")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_unique)


def _flatten(fields: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Join the keys of nested objects with slashes."""
    pairs: list[tuple[str, Any]] = []
    for key, value in fields.items():
        name = prefix + to_label(key)
        pairs += _flatten(value, f"{name}/").items() if isinstance(value, dict) else [(name, value)]
    return _unique(pairs)


class JsonLinesParser(Parser):
    """Reads one writer's JSON Lines: flat or nested rows, or xlml's `metrics` and `dimensions`."""

    def __init__(self, step: str | None) -> None:
        self._step = step
        self._rows = Rows(step)
        self._lines: dict[str, LineSplitter] = {}
        self.table, self.skipped = self._rows.table, self._rows.skipped

    def feed(self, url: str, chunk: bytes, final: bool = False) -> None:
        for number, line in self._lines.setdefault(url, LineSplitter(url)).feed(chunk, final):
            try:
                # Files that were joined with cat have a BOM in the middle.
                if text := line.strip().lstrip("\ufeff"):
                    _add_line(self._rows, _parse_line(text))
            except (Malformed, RecursionError) as error:
                why = error if isinstance(error, Malformed) else _TOO_DEEP
                raise Malformed(f"{url}, line {number}: {why}") from None
        if final:
            require_step(self._step, url, [self._rows])

    def finish(self) -> PointTable:
        return self._rows.finish()


def _parse_line(text: str) -> dict[str, Any]:
    fix = "write one whole JSON object on each line"
    try:
        row = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        fix += ", or read the file with Json" if text in ("{", "[") else ""
        raise Malformed(f"{quote(text)} is not JSON ({cause}); {fix}") from None
    except ValueError:
        raise Malformed(_TOO_DEEP) from None
    if not isinstance(row, dict):
        raise Malformed(f"{quote(text)} is not an object; {fix}")
    return row


def _add_line(rows: Rows, row: dict[str, Any]) -> None:
    metrics, given = pop_key(row, "metrics"), pop_key(row, "dimensions")
    if metrics is None and given is None:
        if (run := pop_key(row, "run_name")) is not None:
            rows.optional["run_name"] = None  # a run's name is new every night
        dimensions = () if run is None else (("run_name", to_label(run)),)
        rows.add(_flatten(row), dimensions, strict=set(map(to_label, row)))
        return
    if not isinstance(metrics, dict) or not isinstance(given, dict | None):
        raise Malformed('write such a row as {"metrics": {name: number}, "dimensions": {name: value}}')
    metrics = _flatten(metrics)
    for name, value in metrics.items():
        if value is not None and to_number(value) is None:
            raise Malformed(f"the metric {quote(name)} is {quote(value)}; write a number, such as 1234.5")
    rows.add(_flatten(row) | metrics, _dimensions(given or {}), strict=metrics)


def _dimensions(given: dict[str, Any]) -> Dimensions:
    return tuple(sorted((to_label(name), to_label(value)) for name, value in given.items()))


class JsonParser(Parser):
    def __init__(self, step: str | None) -> None:
        super().__init__()
        self._step = step

    def read(self, url: str, chunks: Iterable[bytes], final: bool) -> None:
        if final:  # a document is whole only at the end
            self.table, self.skipped = _read(url, self._step)


def _read(url: str, step: str | None) -> tuple[PointTable, dict[str, str]]:
    """Return a document's series, and why each other field is not a metric."""
    data = read_document(url)
    lists: dict[str, Rows] = defaultdict(lambda: Rows(step))
    try:
        document = _DECODER.decode(Decoder().decode(data, final=True))
        _add_object(lists, ".", document if isinstance(document, dict) else {"value": document}, ())
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" and "\n" in error.doc[: error.pos].lstrip():
            return _read_as_lines(url, data, step)  # MMEngine, for one, calls such a file .json
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise Malformed(f"{url}, line {error.lineno}: it is not JSON ({cause}); correct the file") from None
    except Malformed as error:
        raise Malformed(f"{url}: {error}") from None
    except (RecursionError, ValueError):
        raise Malformed(f"{url}: {_TOO_DEEP}") from None
    require_step(step, url, lists.values())
    tables = {path: rows.finish() for path, rows in lists.items()}
    return merge(tables, "list"), {name: why for rows in lists.values() for name, why in rows.skipped.items()}


def _read_as_lines(url: str, data: bytes, step: str | None) -> tuple[PointTable, dict[str, str]]:
    reader = JsonLinesParser(step)
    for start in range(0, len(data), TEXT_BYTES):
        reader.feed(url, data[start : start + TEXT_BYTES], final=start + TEXT_BYTES >= len(data))
    return reader.finish(), reader.skipped


def _add_object(lists: dict[str, Rows], path: str, fields: dict[str, Any], inherited: Dimensions) -> None:
    """Add an object as a row of the list at `path`, then the rows of each list inside it."""
    rows, is_root = lists[path], path == "."
    if isinstance(fields.get("metrics"), dict) and isinstance(fields.get("dimensions"), dict):
        _add_line(rows, fields)
        return
    row = _flatten(fields)
    inner = {key: row.pop(key) for key, value in list(row.items()) if _holds(value, dict)}
    if is_root:
        _add_columns(lists, {key: row.pop(key) for key, value in list(row.items()) if _is_column(value)})
    names = () if is_root else rows.pop_names(row)
    taken = dict(names)
    names += tuple((f"_{name}" if name in taken else name, value) for name, value in inherited)
    rows.add(row, names)
    for key, items in inner.items():
        for item in filter(None, items):
            _add_object(lists, key if is_root else f"{path}/{key}", item, names)


def _holds(value: Any, kind: Any) -> bool:
    return isinstance(value, list) and value != [] and all(v is None or isinstance(v, kind) for v in value)


def _is_column(value: Any) -> bool:
    return _holds(value, int | float | str) and all(v is None or to_number(v) is not None for v in value)


def _add_columns(lists: dict[str, Rows], columns: dict[str, list[Any]]) -> None:
    """Add lists of numbers, as in a Keras history. Those of one length share a list of steps."""
    by_length: dict[int, dict[str, list[Any]]] = defaultdict(dict)
    for name, values in columns.items():
        by_length[len(values)][name] = values
    for alike in by_length.values():
        rows = lists[next(iter(alike))]
        for cells in zip(*alike.values(), strict=True):
            rows.add(dict(zip(alike, cells, strict=True)))
