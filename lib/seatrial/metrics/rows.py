"""Turn the rows of a CSV or JSON file into series, and find their steps."""

import json
import math
import re
import unicodedata
from array import array
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from seatrial.metrics.points import Dimensions, Malformed, Points, PointTable, as_step, quote
from seatrial.spec.errors import suggest
from seatrial.spec.series import NULL

FALLBACK_STEPS = ("global_step", "iteration", "iter", "epoch")
# Keys that say whose row it is. In rows with a step, other text is more often a note than a name.
NAMING_KEYS = {
    "name",
    "run_name",
    "run",
    "model",
    "dataset",
    "split",
    "phase",
    "mode",
    "stage",
    "tag",
    "metric",
}
# Dates, times and quantities differ from row to row, and name nothing.
_NOT_A_NAME = re.compile(r"\d[-/.]\d+[-/.]\d|\d:\d\d|^\d{8}|^[\d.,]+ ")
_NO_STEP = -(2**63)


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
    return _normalized(value if isinstance(value, str) else json.dumps(value, sort_keys=True))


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


class Rows:
    """The rows of one writer. `step` names the key that holds the step."""

    def __init__(self, step: str | None = None) -> None:
        self.table = PointTable()  # until `finish`, a point's step is the number of its row
        self.skipped: dict[str, str] = {}  # why each other field is not a metric
        self.optional: dict[str, None] = {}  # dimensions that stay only where they tell series apart
        self._step = to_label(step or "step").lower()
        self._step_keys = [self._step] if step else ["step", *FALLBACK_STEPS]
        self._steps = {key: array("q") for key in self._step_keys}  # less those that are not whole
        self._count = 0
        self._numeric: set[str] = set()

    def has_step_in(self, row: dict[str, Any]) -> bool:
        return any(key.lower() in self._step_keys for key in row)

    def pop_names(self, row: dict[str, Any]) -> Dimensions:
        """Remove the text that says whose row this is, and return it as dimensions."""
        has_step = self.has_step_in(row)
        names = {}
        for key, value in list(row.items()):
            is_text = (
                isinstance(value, str) and key not in self._numeric and key.lower() not in self._step_keys
            )
            if is_text and (
                key.lower() in NAMING_KEYS
                or not (has_step or to_number(value) is not None or _NOT_A_NAME.search(value))
            ):
                names[key] = to_label(row.pop(key))
                if has_step or key.lower() != "name":  # a benchmark keeps its name even if it is alone
                    self.optional[key] = None
        return tuple(sorted(names.items()))

    def add(self, row: dict[str, Any], dimensions: Dimensions = (), strict: Collection[str] = ()) -> None:
        """Add a flat row. A `strict` key that is a number in one row must be one in all."""
        self._add_steps(row)
        for name, value in row.items():
            if value is None:  # also how JavaScript, pandas and orjson write NaN
                self.table.add(name, self._count, NULL, dimensions)
            elif (number := to_number(value)) is not None:
                self._numeric.add(name)
                if name in self.optional:  # a row whose value is "OOM" must not pass on the others' values
                    self.skipped.setdefault(name, "text in some rows")
                self.table.add(name, self._count, number, dimensions)
            elif name not in self.skipped:
                self.skipped[name] = "a list inside a row" if isinstance(value, list) else quote(value)
            if name in self.skipped and name in self._numeric and name in strict:
                raise Malformed(
                    f"{quote(name)} is a number in one row and {self.skipped[name]} in another; "
                    "write a number, or leave it out"
                )
        self._count += 1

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
                steps.extend([_NO_STEP] * (self._count - len(steps)) + [found[key]])

    @property
    def has_step(self) -> bool:
        return bool(self._steps[self._step])

    def finish(self) -> PointTable:
        """Return the series so far. Rows may still be added afterwards."""
        steps = {
            key: np.r_[np.array(column, np.int64), np.full(self._count - len(column), _NO_STEP)]
            for key, column in self._steps.items()
            if column
        }
        kept = PointTable(
            (key, self._with_steps(points, steps))
            for key, points in self.table.items()
            if key[0] not in self.skipped
        )
        return kept.without_needless(reversed(self.optional))

    def _with_steps(self, points: Points, steps: Mapping[str, Any]) -> Points:
        """Take the step's own key if any of the rows has it, or else the first fallback that all have."""
        rows, chosen, used = np.array(points.steps, np.int64), np.arange(len(points.steps)), None
        for key, column in steps.items():
            present = column[rows] != _NO_STEP
            if present.any() if key == self._step else present.all():
                chosen, used = np.where(present, column[rows], chosen), key
                break
        return Points(array("q", chosen.tobytes()), points.values, None if used == "step" else used)


def require_step(step: str | None, url: str, lists: Collection[Rows]) -> None:
    """Refuse a `step=` that no row of a file has, as its values would be numbered from 0 in silence."""
    known = {metric for rows in lists for metric, _ in rows.table}
    if step and known and not any(rows.has_step for rows in lists):
        raise Malformed(f"{url}: no row has the key {step!r} that step= names; {suggest(step, known)}")
