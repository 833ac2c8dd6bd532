"""The units between which programs switch as a number grows, as from `ms` to `s` and from `it/s` to `s/it`."""

import math
import re

_SECONDS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "ms": 1e-3, "m": 60, "min": 60, "h": 3600}
_SECONDS |= dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1)
MAGNITUDES = {"k": 1e3, "K": 1e3, "M": 1e6}
_PREFIXES = MAGNITUDES | {"G": 1e9, "T": 1e12, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}
_TIME, _PREFIX = "|".join(_SECONDS), "(?:[kKMGT]|[KMGT]i)"
UNIT = re.compile(rf"(?:[A-Za-z\u00b5]+/[A-Za-z]+|{_TIME}|{_PREFIX}?B|[kKM])(?![A-Za-z_=:])")
_AFTER_NUMBER = re.compile(rf" *({UNIT.pattern}|)")


def unit_at(text: str, start: int) -> str:
    """Return the unit of the number that ends there, or an empty string."""
    return _AFTER_NUMBER.match(text, start)[1]  # type: ignore[index]


def alternatives(unit: str) -> str:
    """Return a pattern for the units that can be converted to this one."""
    if unit in MAGNITUDES:
        return "[kKM]"
    sides = [f"(?:{_TIME})" if base == "s" else f"{_PREFIX}?{base}" for base in _parts(unit)[1]]
    return f"{'/'.join(sides)}|{'/'.join(reversed(sides))}"


def convert(value: float, unit: str, wanted: str) -> float | None:
    """Return a value in the wanted unit, or None if the two measure different things."""
    if unit in MAGNITUDES or wanted in MAGNITUDES:
        return value * MAGNITUDES.get(unit, 1) / MAGNITUDES.get(wanted, 1)
    (size, bases), (wanted_size, wanted_bases) = _parts(unit), _parts(wanted)
    if bases == wanted_bases:
        return value * size / wanted_size
    if bases == wanted_bases[::-1]:
        return 1 / (value * size * wanted_size) if value else math.inf
    return None


def _parts(unit: str) -> tuple[float, list[str]]:
    """Return a unit's size and what it counts, as 1000 and ["tok", "s"] for `ktok/s`."""
    size, bases = 1.0, []
    for power, side in zip((1, -1), unit.split("/"), strict=False):
        prefix = max(filter(side.startswith, _PREFIXES), key=len, default="")
        size *= (_SECONDS.get(side) or _PREFIXES.get(prefix, 1)) ** power
        bases.append("s" if side in _SECONDS else side.removeprefix(prefix))
    return size, bases
