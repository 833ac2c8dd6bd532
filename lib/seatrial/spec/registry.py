"""Find the class of a target, a source or a check by its `kind`, among the entry points of installed packages."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from pydantic import BaseModel, GetCoreSchemaHandler, GetJsonSchemaHandler, TypeAdapter
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import core_schema

from seatrial.spec.errors import suggest


class Registry:
    """The classes of one group of entry points. Seatrial's own are listed in its pyproject.toml.

    In `Annotated[Base, registry]` it makes a field take any of them, as an instance or as it was stored.
    """

    def __init__(self, noun: str) -> None:
        self._noun, self._group = noun, f"seatrial.{noun}s"

    def __getitem__(self, kind: str) -> Any:
        if kind not in (known := _entry_points(self._group)):
            raise ValueError(
                f"no installed package has a {self._noun} of kind {kind!r} among its entry points "
                f"{self._group!r}; install the one that does, or {suggest(kind, known)}"
            )
        return _load(self._group, kind)

    def __get_pydantic_core_schema__(
        self, base: Any, handler: GetCoreSchemaHandler
    ) -> core_schema.CoreSchema:
        def validate(value: Any) -> Any:
            if isinstance(value, dict):
                return self[str(value.get("kind"))].model_validate(value)
            if not (isinstance(value, base) and isinstance(value, self[getattr(value, "kind", "")])):
                raise ValueError(f"{value!r} is not a {self._noun}")
            return value

        # Each is dumped with the fields of its own class.
        return core_schema.no_info_after_validator_function(validate, core_schema.any_schema())

    def __get_pydantic_json_schema__(self, _: Any, handler: GetJsonSchemaHandler) -> JsonSchemaValue:
        classes: list[type[BaseModel]] = [self[kind] for kind in _entry_points(self._group)]
        return handler(core_schema.union_schema([TypeAdapter(each).core_schema for each in classes]))


@cache
def _entry_points(group: str) -> dict[str, EntryPoint]:
    return {each.name: each for each in entry_points(group=group)}


@cache
def _load(group: str, kind: str) -> Any:
    return _entry_points(group)[kind].load()
