"""A function of the user's in a test: its steps, or one of its sources or checks."""

import asyncio
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields, is_dataclass
from datetime import date, timedelta
from enum import Enum
from functools import lru_cache, partial
from pathlib import PurePath
from re import Pattern
from types import CodeType, MappingProxyType, SimpleNamespace
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic.json_schema import SkipJsonSchema

from seatrial.spec.names import fingerprint

_CONSTANTS = (str, bytes, int, float, type(None), date, timedelta, PurePath, Pattern, Enum, range)
_CONTAINERS = (list, dict, set, frozenset, MappingProxyType, SimpleNamespace)
_ABSENT = object()


class Function(BaseModel):
    """Only its name and its fingerprint are stored, so one that is read from a record cannot be called."""

    model_config = ConfigDict(frozen=True)

    kind: Literal["function"] = "function"
    name: str
    fingerprint: str  # of its source, and of the values and functions of its own file that it uses
    call: SkipJsonSchema[Callable[..., Any] | None] = Field(default=None, exclude=True, repr=False)

    def called(self, argument: Any) -> Any:
        """Return what it returns, awaited if it is async. This blocks."""
        assert self.call
        return asyncio.run(returned) if inspect.iscoroutine(returned := self.call(argument)) else returned

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Function) and (self.name, self.fingerprint) == (
            other.name,
            other.fingerprint,
        )

    def __hash__(self) -> int:
        return hash(self.fingerprint)


def name_of(part: Any) -> str:
    """Return what a message calls a source or a check."""
    return str(getattr(part, "name", None) or type(part).__name__)


def as_function(value: Any) -> Any:
    """Return a callable as the fields of a `Function`, and anything else as it is."""
    return _fields_of(value) if callable(value) else value


def as_steps(value: Any) -> Any:
    if callable(value) and not inspect.iscoroutinefunction(unwrapped(value)):
        raise ValueError("must be an async function; write `async def` and await Seatrial's tasks in it")
    return as_function(value)


def _fields_of(call: Callable[..., Any]) -> dict[str, Any]:
    inner = unwrapped(call)
    name = getattr(inner, "__name__", type(inner).__name__)
    if inspect.isclass(call):
        raise ValueError(f"{name} is a class; call it, as in {name}(…)")
    if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
        raise ValueError(f"{name} yields, so its body would never run; raise or return instead")
    try:
        inspect.signature(call).bind(None)
    except TypeError as error:
        raise ValueError(f"{name} must take one argument ({error})") from None
    return {"kind": "function", "name": name, "fingerprint": fingerprint(*_parts(call, set())), "call": call}


def unwrapped(call: Any) -> Any:
    """Return the function inside a partial, a decorator, or a Prefect task or flow."""
    return unwrapped(call.func) if isinstance(call, partial) else inspect.unwrap(call)


def _parts(value: Any, seen: set[int]) -> Iterator[str]:
    if isinstance(value, _CONSTANTS):
        yield repr(value)
    elif isinstance(value, tuple):
        yield from (part for item in value for part in _parts(item, seen))
    elif isinstance(value, _CONTAINERS) or (is_dataclass(value) and not inspect.isclass(value)):
        if id(value) not in seen:
            seen.add(id(value))
            yield from _parts(_contents(value), seen)
    elif hasattr(type(value), "__array_interface__"):
        yield from _parts(value.tolist(), set())
    elif isinstance(value, partial):
        yield from _parts((value.func, value.args, tuple(value.keywords.items())), seen)
    elif callable(value) and id(value) not in seen and not inspect.isclass(value):
        seen.add(id(value))
        if inspect.ismethod(inner := inspect.unwrap(value)):
            yield from _parts((inner.__func__, _attributes(inner.__self__)), seen)
        elif inspect.isfunction(inner):
            yield _source(inner.__code__)
            yield from _parts(_values_used_by(inner), seen)
        elif inspect.isfunction(type(inner).__call__):
            yield from _parts((type(inner).__call__, _attributes(inner)), seen)


def _contents(container: Any) -> tuple[Any, ...]:
    """Return what a container holds now, so that a limit that is kept in one is part of a fingerprint."""
    if isinstance(container, set | frozenset):
        return tuple(sorted("\0".join(_parts(each, set())) for each in container))
    if is_dataclass(container):
        return tuple((each.name, getattr(container, each.name, None)) for each in fields(container))
    container = vars(container) if isinstance(container, SimpleNamespace) else container
    return tuple(container if isinstance(container, list) else container.items())


def _attributes(instance: object) -> tuple[Any, ...]:
    return tuple(getattr(instance, "__dict__", {}).values())


def _values_used_by(function: Any) -> tuple[Any, ...]:
    code = function.__code__
    # What it adds to as it runs is no part of what it asks.
    grown = re.findall(r"(\w+)\.(?:append|add|extend)\(", _source(code))
    named = [function.__globals__.get(name) for name in sorted(_names(code)) if name not in grown]
    own = [each for each in named if not callable(each) or _is_beside(each, function)]
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    captured = [cell.cell_contents for name, cell in cells if name not in grown and "empty" not in repr(cell)]
    defaults = function.__defaults__, tuple((function.__kwdefaults__ or {}).values())
    holders = (*named, *captured, *(defaults[0] or ()), *defaults[1])
    return (*own, *captured, *defaults, *_attributes_read(holders, sorted(_names(code) - {*grown}), set()))


def _attributes_read(holders: Iterable[Any], names: list[str], seen: set[int]) -> Iterator[Any]:
    """Yield the values of these names in the user's own modules, classes and objects, as in `limits.LOSS`."""
    for holder in holders:
        if id(holder) not in seen and _is_the_users(holder):
            seen.add(id(holder))
            found = [inspect.getattr_static(holder, name, _ABSENT) for name in names]
            yield from (each for each in found if not callable(each))
            yield from _attributes_read(found, names, seen)


def _is_the_users(holder: Any) -> bool:
    owner = holder if inspect.ismodule(holder) or inspect.isclass(holder) else type(holder)
    name = owner.__name__ if inspect.ismodule(owner) else str(owner.__module__)
    is_installed = "-packages" in str(getattr(sys.modules.get(name), "__file__", ""))
    return not is_installed and name.partition(".")[0] not in {"seatrial", *sys.stdlib_module_names}


def _is_beside(other: Any, function: Any) -> bool:
    return getattr(unwrapped(other), "__globals__", None) is function.__globals__


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(each) for each in code.co_consts if isinstance(each, CodeType)))


@lru_cache(maxsize=4096)
def _source(code: CodeType) -> str:
    try:
        return inspect.getsource(code)
    except OSError:  # it was typed at a prompt, or made by exec
        constants = (_source(each) if isinstance(each, CodeType) else repr(each) for each in code.co_consts)
        return fingerprint(code.co_code, code.co_names, *constants)
