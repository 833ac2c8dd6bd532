"""Turn the rows of a CSV or JSON file into series: find their steps, and what tells them apart."""

import json
import math
import re
import unicodedata
from array import array
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seatrial.metrics.files import MAX_SERIES, Dimensions, Malformed, PointTable, as_step, quote
from seatrial.spec.errors import suggest
from seatrial.spec.series import NULL, ROW, shared_metrics

FALLBACK_STEPS = ("global_step", "iteration", "iter", "epoch")
NAMES = {"name", "model"}
# Keys that say whose row it is. In rows with a step, other text is more often a note than a name.
NAMING_KEYS = NAMES | {"run_name", "run", "dataset", "split", "phase", "mode", "stage", "tag", "metric"}
# Keys whose numbers are labels too, and tell rows apart as text does.
_WRITER_KEYS = {"rank", "global_rank", "local_rank", "host", "worker", "device", "process_index", "seed"}
_TIME_KEY = re.compile(r"(?i)(?:^|[\W_])(?:(?:date)?time(?:stamp)?|date|at|ts|eta|elapsed|duration)$")
_TIME = re.compile(r"(?:\d{4}([-/])\d\d\1\d\d|(?:.*[ T_])?\d\d?:\d\d:\d\d(?:[.,]\d+)?(?:[ Z+-].{0,12})?)")
_UNIT_KEY = re.compile(r"(?i)(?:^|[\W_])units?$")
_NO_STEP = -(2**63)

Integers = NDArray[np.int64]
Mask = NDArray[np.bool_]


def to_number(value: Any) -> float | None:
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf
    except (TypeError, ValueError):
        return None


def to_label(value: Any) -> str:
    """Return one spelling for values that look the same, so that their rows stay in one series."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    return _normalized(value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=list))


@lru_cache(4096)
def _normalized(text: str) -> str:
    text = " ".join(unicodedata.normalize("NFC", text).split())
    return text.encode(errors="backslashreplace").decode()  # JSON allows lone surrogates; stores do not


def pop_key(row: dict[str, Any], name: str) -> Any:
    """Remove and return the value of a key that may be in any letter case, or return None."""
    keys = [key for key in row if key.strip().lower() == name]
    if len(keys) > 1:
        raise Malformed(f"both {quote(keys[0])} and {quote(keys[1])} are there; keep one")
    return row.pop(keys[0]) if keys else None


@lru_cache(4096)
def _is_time(key: str, text: str) -> bool:
    return bool(_TIME.fullmatch(text) or (_TIME_KEY.search(key) and re.search(r"\d", text)))


def _is_setting(value: Any) -> bool:
    """Return whether a value is a switch or a shape, which tells rows with no step apart as text does."""
    return isinstance(value, bool) or (
        isinstance(value, list) and all(isinstance(v, int | str) for v in value)
    )


@dataclass
class _Labels:
    """One key's text in each row, as an index into `texts`, or -1 where the row has none."""

    texts: dict[str, int] = field(default_factory=dict)
    codes: "array[int]" = field(default_factory=lambda: array("q"))

    def add(self, row: int, value: Any) -> None:
        self.codes.extend([-1] * (row - len(self.codes)))
        # Past the limit it can name no series, so its texts need not be kept.
        text = to_label(value) if len(self.texts) <= MAX_SERIES else ""
        self.codes.append(self.texts.setdefault(text, len(self.texts)))

    def column(self, count: int) -> "_Column":
        return _Column(
            np.r_[np.array(self.codes, np.int64), np.full(count - len(self.codes), -1)], [*self.texts]
        )


@dataclass
class _Column:
    codes: Integers
    texts: list[str]

    def only(self, rows: Mask) -> "_Column":
        return _Column(np.where(rows, self.codes, -1), self.texts)


@dataclass
class _Layout:
    """The metrics and texts of each row. Metrics tell a trainer's rows of training, evaluation and summary apart."""

    shapes: list[frozenset[str]]  # each set of metrics that a row has
    shape_of_row: Integers
    curves: Integers  # a number that the rows of one curve share
    texts: dict[str, _Column]


@dataclass
class _Origin:
    """The `Origin` of a series."""

    layout: _Layout
    own: Integers  # the rows of its values
    steps: Integers | None  # of all rows

    def overdue_at(self) -> int | None:
        """It has stopped if more rows like its own follow its last value than ever came before one."""
        own, steps, alike = self.own, self.steps, self._alike()
        longest_gap = max(0, np.diff(np.searchsorted(alike, own), prepend=-1).max() - 1)
        later = alike[alike > own[-1]]
        at = (
            len(own) + np.arange(len(later)) if steps is None else steps[later][steps[later] > steps[own[-1]]]
        )
        return int(at[-1]) if len(at) > longest_gap else None

    def parts(self) -> dict[Dimensions, list[int]]:
        """A text counts if every value has one. So does its text in a like row, at a step with no value."""
        texts = {key: c for key, c in self.layout.texts.items() if (c.codes[self.own] >= 0).all()}
        if not texts or self.steps is None:
            return {}
        alike = self._alike()
        rows = np.r_[self.own, alike[~np.isin(self.steps[alike], self.steps[self.own])]]
        rows = rows[np.all([column.codes[rows] >= 0 for column in texts.values()], axis=0)]
        texts = {key: column for key, column in texts.items() if _distinct(column.codes[rows]) > 1}
        parts: dict[Dimensions, list[int]] = {}
        for index, row in enumerate(rows.tolist() if texts else ()):
            part = parts.setdefault(tuple((key, c.texts[c.codes[row]]) for key, c in texts.items()), [])
            if index < len(self.own):
                part.append(index)
        return parts

    def _alike(self) -> Integers:
        """Return the rows of its curve that have no metric which its own rows never have."""
        layout = self.layout
        beside = frozenset().union(
            *(layout.shapes[code] for code in np.unique(layout.shape_of_row[self.own]))
        )
        is_alike = np.array([shape <= beside for shape in layout.shapes])[layout.shape_of_row]
        return np.flatnonzero(is_alike & (layout.curves == layout.curves[self.own[-1]]))


def _groups(columns: Iterable[Integers], count: int) -> Integers:
    """Return a number for each row, which rows share if they are equal in all the columns."""
    groups = np.zeros(count, np.int64)
    for column in columns:
        groups = np.unique(groups * count + np.unique(column, return_inverse=True)[1], return_inverse=True)[1]
    return groups


def _distinct(*columns: Integers) -> int:
    return int(_groups(columns, len(columns[0])).max(initial=-1)) + 1


class Rows:
    """The rows of one writer, or of one list in a document. `step` and `by` are the source's.

    Rows are *named* if they have no step, and have a name or differ in some text. Each is a series of its own.
    """

    def __init__(self, step: str | None, by: Sequence[str] | None, outer: "Rows | None" = None) -> None:
        self.table = PointTable()  # until `finish`, a point's step is the number of its row
        self.skipped: dict[str, str] = {}  # why each other field is not a metric
        self.count = 0
        self.keeps_name = True  # a benchmark keeps its name even if it is alone
        self._step = to_label(step or "step").lower()
        self._by = None if by is None else list(map(to_label, by))
        self._step_keys = [self._step] if step else ["step", *FALLBACK_STEPS]
        self._steps = {key: array("q") for key in self._step_keys}  # less those that are not whole
        self._texts: dict[str, _Labels] = {}  # which may turn out to tell rows apart
        self._given: dict[str, _Labels] = {}  # which do, as `by` or the row itself says
        self._stepped, self._guessed = bytearray(), bytearray()
        self._outer, self._outer_rows = outer, array("q")  # the rows that hold these lists
        self._names: dict[str, _Column] = {}
        self._shapes: dict[frozenset[str], int] = {}  # a number for each set of metrics that a row has had
        self._shape_of_row = array("q")
        self._numeric: set[str] = set()
        self._settings: set[str] = set()  # the keys of `_texts` that hold no text, and name rows last

    def has_step_in(self, keys: Iterable[str]) -> bool:
        return any(key.lower() in self._step_keys for key in keys)

    def add(
        self, row: dict[str, Any], given: Mapping[str, Any] | None = None, strict: Collection[str] = ()
    ) -> None:
        """Add a flat row. A `strict` key that is a number in one row must be one in all."""
        stepped = self.has_step_in(row)
        if self._by is not None:
            known = {**(given or {}), **{key: row.pop(key) for key in self._by if key in row}}
            given = {key: known[key] for key in self._by if known.get(key) is not None}
        for key, value in (given or {}).items():
            self._given.setdefault(key, _Labels()).add(self.count, value)
        self._stepped.append(stepped)
        self._guessed.append(given is None)
        self._outer_rows.extend([self._outer.count] if self._outer else ())
        self._add_steps(row)
        metrics = []
        for name, value in row.items():
            number = to_number(value)
            if isinstance(value, str) or (number is not None and name.lower() in NAMES):
                is_name = name.lower() in NAMING_KEYS
                is_text = (
                    not _is_time(name, value) if number is None else not stepped and str(value).isdigit()
                )
                if is_name or is_text:
                    self._texts.setdefault(name, _Labels()).add(self.count, value)
                number = None if is_name else number
            elif (number is not None and name.lower() in _WRITER_KEYS) or (
                not stepped and _is_setting(value)
            ):
                self._texts.setdefault(name, _Labels()).add(self.count, value)
                self._settings.add(name)
            if number is not None:
                self._numeric.add(name)
                metrics.append(name)
            if number is not None or value is None:  # null is also how JavaScript and orjson write NaN
                self.table.add(name, self.count, NULL if number is None else number)
            elif name not in self.skipped:
                self.skipped[name] = "a list inside a row" if isinstance(value, list) else quote(value)
            if name in strict and name in self.skipped and name in self._numeric:
                raise Malformed(
                    f"{quote(name)} is a number in one row and {self.skipped[name]} in another; "
                    "write a number, or leave it out"
                )
        self._end_row(metrics)

    def _end_row(self, metrics: Iterable[str] = ()) -> None:
        self._shape_of_row.append(self._shapes.setdefault(frozenset(metrics), len(self._shapes)))
        self.count += 1

    def _add_steps(self, row: dict[str, Any]) -> None:
        found = {}
        if (step := pop_key(row, self._step)) is not None:
            if (number := to_number(step)) is None:
                raise Malformed(
                    f"the step {quote(step)} is not a number; correct it, or name a key with step="
                )
            found[self._step] = as_step(step if isinstance(step, int) else number)
        for name, value in row.items():
            if (key := name.lower()) in self._steps and value is not None:
                if (number := to_number(value)) is not None and abs(number) < 2**63 and number.is_integer():
                    found[key] = int(number)
                else:
                    del self._steps[key]
        for key, steps in self._steps.items():
            if key in found:
                steps.extend([_NO_STEP] * (self.count - len(steps)) + [found[key]])

    def has_key(self, key: str) -> bool:
        return bool(self._steps.get(key.lower())) or key in self._given

    def finish(self, growing: bool = False) -> PointTable:
        """Return the series so far. While rows may still be added, a named row may lack a value."""
        if self._outer and not growing:
            self._add_absent_lists(self._outer)
        steps = {
            key: np.r_[np.array(column, np.int64), np.full(self.count - len(column), _NO_STEP)]
            for key, column in self._steps.items()
            if column
        }
        stepped = np.array(self._stepped, bool)
        texts = {key: labels.column(self.count) for key, labels in self._texts.items()}
        optional = self._find_names(texts, stepped, next(iter(steps.values()), None))
        groups = _groups((column.codes for column in self._names.values()), self.count)
        firsts = np.unique(groups, return_index=True)[1]
        names = [self._names_of(row) for row in firsts[: MAX_SERIES + 1].tolist()]
        if len(names) > MAX_SERIES:
            raise Malformed(f"over {MAX_SERIES:,} rows have names of their own; for one curve, give by=[]")
        results = {names[group] for group in np.unique(groups[~stepped]).tolist()} - {()}
        held = {} if growing else self._metrics_by_name(groups, names, stepped)
        units = [column for key, column in texts.items() if _UNIT_KEY.search(key)]
        guessed = stepped & np.array(self._guessed, bool)
        notes = {k: c.only(guessed) for k, c in texts.items() if k not in self._settings and len(c.texts) > 1}
        layout = _Layout(list(self._shapes), np.array(self._shape_of_row), groups * 2 + stepped, notes)
        table = PointTable()
        for (metric, _), points in self.table.items():
            rows, values = np.array(points.steps, np.int64), np.array(points.values)
            if metric in self.skipped or not len(rows):
                continue
            order = np.argsort(groups[rows], kind="stable") if self._names else np.arange(len(rows))
            parts = np.split(order, np.flatnonzero(np.diff(groups[rows[order]])) + 1)
            found = {names[groups[rows[part[0]]]]: part for part in sorted(parts, key=lambda part: part[0])}
            for dimensions, part in found.items():
                own, series = rows[part], table[metric, dimensions]
                key = self._step_key(own, steps)
                at = np.arange(len(own))
                series.steps.frombytes(
                    (np.where(steps[key][own] == _NO_STEP, at, steps[key][own]) if key else at).tobytes()
                )
                series.values.frombytes(values[part].tobytes())
                used = {c.texts[code] for c in units for code in np.unique(c.codes[own]) if code >= 0}
                series.about = {
                    "step_key": None if key == "step" else key,
                    "unit": ", ".join(sorted(used)) or None,
                    "origin": _Origin(layout, own, steps.get(key or "")),
                }
            curves = [dimensions for dimensions, part in found.items() if stepped[rows[part[0]]]]
            shared = shared_metrics(metric, held.values()) if held.keys() - found.keys() else set()
            bare = [
                each for each, metrics in held.items() if each not in found and shared and metrics <= shared
            ]
            for dimensions in () if growing else dict.fromkeys([*_lacking(results, found, curves), *bare]):
                table.add(metric, 0, NULL, dimensions)
        return table.without_needless(reversed(optional))

    def _metrics_by_name(
        self, groups: Integers, names: list[Dimensions], stepped: Mask
    ) -> dict[Dimensions, set[str]]:
        """Return the metrics of each row or curve that must be like the others: not a header, and not a `split`."""
        if stepped.any():
            keys = {key for key in self._names if key.lower() in NAMES or key in (self._by or ())}
            alike = [
                group for group in np.unique(groups[stepped]).tolist() if keys & dict(names[group]).keys()
            ]
        else:
            alike = list(range(len(names)))
        held: dict[Dimensions, set[str]] = {names[group]: set() for group in alike}
        for (metric, _), points in self.table.items() if len(held) > 1 else ():
            for group in np.unique(groups[np.array(points.steps, np.int64)]).tolist():
                held.get(names[group], set()).add(metric)
        return held

    def _add_absent_lists(self, outer: "Rows") -> None:
        """Add an empty row for each named row that has no such list, so that its values are missed."""
        for row in np.setdiff1d(np.flatnonzero(~np.array(outer._stepped, bool)), self._outer_rows).tolist():
            self._stepped.append(False)
            self._guessed.append(False)
            self._outer_rows.append(row)
            self._end_row()

    def _find_names(self, texts: Mapping[str, _Column], stepped: Mask, steps: Integers | None) -> list[str]:
        """Find the columns that tell rows apart, and return those that stay only where they are needed."""
        names = self._names = {key: labels.column(self.count) for key, labels in self._given.items()}
        guessed = np.array(self._guessed, bool)
        named = guessed & ~stepped
        for key, column in self._outer._names.items() if self._outer else ():
            inherited = _Column(column.codes[np.asarray(self._outer_rows)], column.texts)
            names[f"_{key}" if key in texts or key in names else key] = inherited
        named &= any(
            _distinct(column.codes[named]) > 1 or (key.lower() in NAMES and (column.codes[named] >= 0).any())
            for key, column in texts.items()
        )
        optional = [key for key in texts if key not in names]
        optional.sort(key=lambda key: key in self._numeric or key in self._settings)
        for key in sorted(optional, key=lambda key: key.lower() not in NAMING_KEYS):
            counts = key.lower() in NAMING_KEYS or (steps is not None and self._splits(texts[key], steps))
            if ((column := texts[key].only(guessed if counts else named)).codes >= 0).any():
                names[key] = column
        if named.any() and self._tell_twins_apart(np.flatnonzero(named)):
            return [k for k in optional if k.lower() not in NAMES and _distinct(texts[k].codes[named]) == 1]
        return [key for key in optional if not (key.lower() == "name" and self.keeps_name and named.any())]

    def _splits(self, column: _Column, steps: Integers) -> bool:
        """Return whether a text differs between two values of one metric at one step."""
        has_both = (column.codes >= 0) & (steps != _NO_STEP)
        if len(column.texts) < 2 or _distinct(steps[has_both]) == has_both.sum():
            return False
        groups = _groups([steps, *(each.codes for each in self._names.values())], self.count)
        metrics = (np.array(points.steps, np.int64) for points in self.table.values())
        return any(
            _distinct(groups[rows], column.codes[rows]) > _distinct(groups[rows])
            for rows in (rows[has_both[rows]] for rows in metrics)
        )

    def _tell_twins_apart(self, rows: Integers) -> bool:
        """Name the rows that share all their text by whole numbers, or else by place. Return whether any do."""
        groups = _groups((column.codes[rows] for column in self._names.values()), len(rows))
        if _distinct(groups) == len(rows):
            return False

        def name(key: str, numbers: Integers, given: Mask) -> None:
            labels, codes = np.unique(numbers, return_inverse=True)
            self._names[key] = _Column(np.full(self.count, -1), list(map(str, labels.tolist())))
            self._names[key].codes[rows[given]] = codes[given]

        whole = {}
        for (key, _), points in self.table.items() if len(self.table) > 1 else ():
            values = np.array(points.values)[np.isin(points.steps, rows)]
            if len(values) == len(rows) and (np.abs(values) < 2**53).all() and not (values % 1).any():
                whole[key] = values.astype(np.int64)
        for key in sorted(
            whole, key=lambda key: _distinct(whole[key])
        ):  # settings repeat, and results do not
            if _distinct(groups, whole[key]) > _distinct(groups):
                groups = _groups([groups, whole[key]], len(rows))
                name(key, whole[key], np.ones(len(rows), bool))
        order = np.argsort(groups, kind="stable")
        places = np.empty_like(order)
        places[order] = np.arange(len(rows)) - np.searchsorted(groups[order], groups[order]) + 1
        name(ROW, places, np.bincount(groups)[groups] > 1)
        return True

    def _names_of(self, row: int) -> Dimensions:
        return tuple(
            sorted((key, c.texts[c.codes[row]]) for key, c in self._names.items() if c.codes[row] >= 0)
        )

    def _step_key(self, rows: Integers, steps: Mapping[str, Integers]) -> str | None:
        """Return the step's own key if any of the rows has it, or else the first fallback that all have."""
        for key, column in steps.items():
            present = column[rows] != _NO_STEP
            if present.any() if key == self._step else present.all():
                return key
        return None


def _lacking(
    results: set[Dimensions], found: Collection[Dimensions], curves: list[Dimensions]
) -> list[Dimensions]:
    """Return the named rows that lack a metric which others have."""
    if not curves:
        return [] if results.isdisjoint(found) else sorted(results.difference(found))
    # Beside curves with steps, a named row is a header, unless it names a curve that is not there.
    keys = {key for dimensions in curves for key, _ in dimensions}
    shared = {tuple(pair for pair in dimensions if pair[0] in keys) for dimensions in results}
    return sorted(each for each in shared.difference(found) if not any(set(each) <= set(c) for c in curves))


def require_keys(step: str | None, by: Sequence[str] | None, url: str, lists: Collection[Rows]) -> None:
    """Refuse a `step=` or `by=` that no row of a file has, as it would be ignored in silence."""
    known = {name for rows in lists for name in (*(metric for metric, _ in rows.table), *rows.skipped)}
    for option, key in (("step", step), *(("by", key) for key in by or ())):
        if key and known and not any(rows.has_key(to_label(key)) for rows in lists):
            raise Malformed(f"{url}: no row has the key {key!r} that {option}= names; {suggest(key, known)}")
