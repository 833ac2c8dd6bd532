"""Read JSON Lines, and JSON documents."""

import json
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from seatrial.metrics.files import (
    MAX_SERIES,
    Malformed,
    NumberedLines,
    Parser,
    PointTable,
    merge,
    quote,
    read_document,
    text_decoder,
)
from seatrial.metrics.rows import Rows, pop_key, require_keys, to_label, to_number
from seatrial.spec.series import NULL, is_null

_TOO_DEEP = "it is nested too deeply, or holds a number of thousands of digits"
_BLANKS = re.compile(r"[ \t\n\r]*")
_FLAT_OBJECT = re.compile(r"\{[^][{}]{0,100000}+\}")
MAX_VALUES = 16_000_000  # in one document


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

    def __init__(self, step: str | None, by: Sequence[str] | None) -> None:
        self._step, self._by = step, by
        self._rows = Rows(step, by)
        self._rows.keeps_name = False
        self._lines: dict[str, NumberedLines] = {}
        self.table, self.skipped = self._rows.table, self._rows.skipped

    def feed(self, url: str, chunk: bytes, final: bool = False) -> None:
        for number, line in self._lines.setdefault(url, NumberedLines(url)).feed(chunk, final):
            try:
                # Files that were joined with cat have a BOM in the middle.
                if text := line.strip().lstrip("\ufeff"):
                    _add_line(self._rows, _parse_line(text))
            except (Malformed, RecursionError) as error:
                why = error if isinstance(error, Malformed) else _TOO_DEEP
                raise Malformed(f"{url}, line {number}: {why}") from None
        if final:
            require_keys(self._step, self._by, url, [self._rows])

    def finish(self, growing: bool = False) -> PointTable:
        return self._rows.finish(growing)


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
            row["run_name"] = to_label(run)
        rows.add(_flatten(row), strict=set(map(to_label, row)))
        return
    if not isinstance(metrics, dict) or not isinstance(given, dict | None):
        raise Malformed('write such a row as {"metrics": {name: number}, "dimensions": {name: value}}')
    metrics = _flatten(metrics)
    for name, value in metrics.items():
        if value is not None and to_number(value) is None:
            raise Malformed(f"the metric {quote(name)} is {quote(value)}; write a number, such as 1234.5")
    rows.add(
        _flatten(row) | metrics,
        {to_label(key): given[key] for key in given} if given else None,
        strict=metrics,
    )


class JsonParser(Parser):
    """Reads a document row by row, since Python's objects for all of it would take twenty times its size."""

    def __init__(self, step: str | None, by: Sequence[str] | None) -> None:
        super().__init__()
        self._step, self._by = step, by
        self._lists = {".": Rows(step, None)}  # by path, each after the one that holds it
        self._text, self._at = "", 0

    def read(self, url: str, chunks: Iterable[bytes], final: bool) -> None:
        if not final:  # a document is whole only at the end
            return
        self._text = text_decoder().decode(read_document(url), final=True)
        try:
            if self._text.count(",") > MAX_VALUES:
                raise Malformed(f"it has over {MAX_VALUES:,} values; write less to it, or use JSON Lines")
            self._add_root(
                self._object(".", "") if self._next() == "{" else {"value": self._value(".", "value")}
            )
            if self._next():
                raise json.JSONDecodeError("Extra data", self._text, self._at)
            self._text = ""
            tables = {path: rows.finish() for path, rows in self._lists.items()}
        except json.JSONDecodeError as error:
            self._text = ""
            if error.msg == "Extra data" and error.doc.lstrip().find("\n") in range(error.pos):
                lines = JsonLinesParser(self._step, self._by)  # MMEngine, for one, calls such a file .json
                lines.read(url, chunks, final)
                self.table, self.skipped = lines.finish(), lines.skipped
                return
            cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
            fix = "save it as UTF-8" if "\0" in error.doc[:16] else "correct the file"
            raise Malformed(f"{url}, line {error.lineno}: it is not JSON ({cause}); {fix}") from None
        except Malformed as error:
            raise Malformed(f"{url}: {error}") from None
        except (RecursionError, ValueError):
            raise Malformed(f"{url}: {_TOO_DEEP}") from None
        require_keys(self._step, self._by, url, self._lists.values())
        metrics = {metric for table in tables.values() for metric, _ in table}
        for path, rows in list(self._lists.items())[1:]:  # text, where another list has numbers
            for metric in metrics & rows.skipped.keys():
                tables[path].add(metric, 0, NULL)
        self.table = merge(tables, "list")
        self.skipped = {
            name: why
            for rows in self._lists.values()
            for name, why in rows.skipped.items()
            if name not in metrics
        }

    def _add_root(self, fields: dict[str, Any]) -> None:
        """Add the document's own row, and its lists of numbers. Those of one length share a list of steps."""
        if _is_xlml_row(fields):
            _add_line(self._lists["."], fields)
            return
        row = _flatten(fields)
        by_length: dict[int, dict[str, array[float]]] = defaultdict(dict)
        for name in [name for name, value in row.items() if isinstance(value, array)]:
            values = row.pop(name)
            by_length[len(values)][name] = values
        self._lists["."].add(row, {})
        for alike in by_length.values():
            rows = self._lists.setdefault(next(iter(alike)), Rows(self._step, None))
            for cells in zip(*alike.values(), strict=True):
                rows.add({n: None if c != c and is_null(c) else c for n, c in zip(alike, cells, strict=True)})

    def _object(self, path: str, prefix: str) -> dict[str, Any]:
        """Read an object of a row at `path`. The lists of rows inside it are added, and left out of it."""
        if _FLAT_OBJECT.match(self._text, self._at):
            return dict(self._decode())
        pairs = []
        for _ in self._items("}"):
            key = self._decode() if self._next() == '"' else self._expect('"')
            self._expect(":")
            pairs.append((key, self._value(path, prefix + to_label(key))))
            if len(pairs) > MAX_SERIES:
                raise Malformed(f"an object has over {MAX_SERIES:,} keys; write them as a list of rows")
        return {key: value for key, value in _unique(pairs).items() if value is not ...}

    def _value(self, path: str, key: str) -> Any:
        """Read a value. A list of rows gives `...`, and a list of numbers outside any list gives an array."""
        if (start := self._next()) != "[":
            return self._object(path, f"{key}/") if start == "{" else self._decode()
        inner, rows = key if path == "." else f"{path}/{key}", None
        numbers = array("d")
        others: list[Any] = []
        nulls = 0
        for _ in self._items("]"):
            if self._next() == "{":
                if not (rows := self._lists.get(inner)):
                    outer = None if path == "." else self._lists[path]
                    rows = self._lists[inner] = Rows(self._step, self._by, outer)
                if _is_xlml_row(fields := self._object(inner, "")):
                    _add_line(rows, fields)
                else:
                    rows.add(_flatten(fields))
                continue
            item = self._value(path, key)
            nulls += item is None
            if path == "." and (number := NULL if item is None else to_number(item)) is not None:
                numbers.append(number)
            elif item is not None and len(others) < 100:  # enough for a dimension
                others.append([] if isinstance(item, array) or item is ... else item)
        if rows and not others and all(map(is_null, numbers)):
            for _ in range(nulls):  # among named rows, each is one that has no values
                rows.add({})
            return ...
        if rows:  # beside other values, its rows would be only a part of it
            self._lists = {
                at: each for at, each in self._lists.items() if not f"{at}/".startswith(f"{inner}/")
            }
        return numbers if numbers and not (others or rows) else others

    def _items(self, end: str) -> Iterator[None]:
        """Stop before each item of the list or object that begins here."""
        self._at += 1
        more = self._next() != end or not self._expect(end)
        while more:
            yield
            more = self._expect(f",{end}") == ","

    def _next(self) -> str:
        self._at = _BLANKS.match(self._text, self._at).end()  # type: ignore[union-attr]
        return self._text[self._at : self._at + 1]

    def _expect(self, marks: str) -> str:
        if not (mark := self._next()) or mark not in marks:
            raise json.JSONDecodeError(f"Expecting {' or '.join(map(repr, marks))}", self._text, self._at)
        self._at += 1
        return mark

    def _decode(self) -> Any:
        value, self._at = _DECODER.raw_decode(self._text, self._at)
        return value


def _is_xlml_row(fields: dict[str, Any]) -> bool:
    return isinstance(fields.get("metrics"), dict) and isinstance(fields.get("dimensions"), dict)
