"""The base of the models that users write: frozen, closed, and with errors that name the fix.

Its field types also validate the scripts and variables that are passed to a process.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Annotated, Any, ClassVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
)
from pydantic_core import ErrorDetails

from seatrial.spec.errors import BadInput, suggest


@dataclass
class _Gathered:
    problems: list[str] = field(default_factory=list)
    # Arguments are built before the test that takes them, so their problems wait for its name.
    unowned: list[str] = field(default_factory=list)


_gathered: ContextVar[_Gathered | None] = ContextVar("seatrial_problems", default=None)


@contextmanager
def gathering_problems() -> Iterator[list[str]]:
    """Collect the problems of the models built inside. Each is built without its bad fields, so all are found."""
    gathered = _Gathered()
    token = _gathered.set(gathered)
    try:
        yield gathered.problems
    finally:
        _gathered.reset(token)
        gathered.problems += gathered.unowned


class Spec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    # What stands in for a required field that was refused, while problems are gathered.
    _placeholders: ClassVar[dict[str, Any]] = {}

    def __init__(self, **fields: Any) -> None:
        gathered = _gathered.get()
        owner = self._owner(fields)
        token = _gathered.set(None)
        try:
            super().__init__(**fields)
            problems = []
        except ValidationError as error:
            problems = [f"{owner or type(self).__name__}: {self._explain(e)}" for e in error.errors()]
            if gathered is None:
                raise BadInput(*problems) from None
            self._build_without_bad_fields(fields, error)
        finally:
            _gathered.reset(token)
        if gathered and owner:
            gathered.problems += [f"{owner}: {problem}" for problem in gathered.unowned] + problems
            gathered.unowned.clear()
        elif gathered:
            gathered.unowned += problems

    @classmethod
    def _owner(cls, fields: dict[str, Any]) -> str | None:
        """Return the name for this model, and for those inside it, in a message."""
        return None

    def _build_without_bad_fields(self, fields: dict[str, Any], error: ValidationError) -> None:
        refused = {e["loc"][0] for e in error.errors() if e["loc"]}
        kept = self._placeholders | {name: value for name, value in fields.items() if name not in refused}
        try:
            super().__init__(**kept)
        except ValidationError:
            self.__setstate__(self.model_construct(**self._placeholders).__getstate__())

    @classmethod
    def _explain(cls, error: ErrorDetails) -> str:
        where = ".".join(str(part) for part in error["loc"])
        if error["type"] == "extra_forbidden":
            known = [info.alias or name for name, info in cls.model_fields.items() if name != "kind"]
            return f"unknown field {where!r}; {suggest(where, known)}"
        if error["type"] == "missing":
            return f"{where} is required; add {where}=…"
        message = error["msg"].removeprefix("Value error, ")
        return f"{where}: {message}" if where else message


def given(**fields: Any) -> dict[str, Any]:
    """Return the positional arguments of a `Spec` that were given, so that the others are named as missing."""
    return {name: value for name, value in fields.items() if value is not None}


_PART = r"(\d{1,6}(?:\.\d+)?) *([dhmsDHMS]) *"
_UNITS = {"d": "days", "h": "hours", "m": "minutes", "s": "seconds"}


def parse_duration(text: str) -> timedelta | None:
    """Return the length of time in a text such as 30m, 1h30m or 7d, or None if it is not one."""
    if not re.fullmatch(rf"\s*({_PART}){{1,4}}\s*", text, re.ASCII):
        return None
    parts = (timedelta(**{_UNITS[unit.lower()]: float(number)}) for number, unit in re.findall(_PART, text))
    return sum(parts, timedelta())


def _with_units(value: Any) -> Any:
    if isinstance(value, int | float) or (isinstance(value, str) and re.fullmatch(r"[\d.\s]+", value)):
        raise ValueError(
            f"{value} has no unit; add one, as in {value}m, or in Python timedelta(minutes={value})"
        )
    return span if isinstance(value, str) and (span := parse_duration(value)) is not None else value


def _refuse_lone_value(value: Any) -> Any:
    if isinstance(value, str | BaseModel):
        raise ValueError("must be a list; put the value in [brackets]")
    return value


def _compilable(pattern: Any) -> Any:
    try:
        return re.compile(pattern).pattern
    except (re.error, TypeError) as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None


AnyDuration = Annotated[timedelta, BeforeValidator(_with_units)]
Duration = Annotated[timedelta, Field(gt=timedelta(0), le=timedelta(days=30)), BeforeValidator(_with_units)]
Regex = Annotated[str, BeforeValidator(_compilable)]
# Pydantic would otherwise take a lone model for a list of its fields.
Listed = BeforeValidator(_refuse_lone_value)


# Linux refuses one argument or variable of over 128 KiB.
MAX_TEXT_BYTES = 100_000
# Linux takes 2 MiB for all of them, with 9 bytes of overhead each, and Kubernetes 1.5 MiB for a manifest.
MAX_ENV_BYTES = 1_000_000
# A carriage return, or else what may hide one or a quote: an escape, a quoted string or a comment.
_TOKEN = re.compile(r"""\r|\\[^\r]|'[^']*'|"(?:\\[^\r]|[^"\\])*+"|(?<!\S)#[^\r\n]*""")


def _passable(text: str) -> str:
    if "\0" in text:
        raise ValueError("holds a NUL character, which no process can be given; remove it")
    if len(text.encode()) > MAX_TEXT_BYTES:
        raise ValueError(f"is over {MAX_TEXT_BYTES:,} bytes; move it into a file in the image")
    return text


def _one_script(value: Any) -> Any:
    if isinstance(value, tuple | list):
        kind = type(value).__name__
        raise ValueError(f'must be one bash script, not a {kind}; join the commands with "\\n".join(…)')
    if not isinstance(value, str):
        return value
    script = value.removeprefix("\ufeff").replace("\r\n", "\n")  # as a file is saved on Windows
    tokens = _TOKEN.finditer(script, 0, MAX_TEXT_BYTES) if "\r" in script else ()
    if stray := next((token for token in tokens if token[0] == "\r"), None):
        line = script.count("\n", 0, stray.start()) + 1
        raise ValueError(
            f"line {line} holds a lone carriage return (CR), which bash does not take for the end of a line; "
            "end lines with LF, or put the character in quotes"
        )
    return script


Passable = Annotated[str, AfterValidator(_passable)]
Script = Annotated[Passable, BeforeValidator(_one_script)]
