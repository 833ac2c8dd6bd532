"""A suite as its author wrote it: a function that yields tests, its settings, and the options of its runs."""

import datetime as dt
import inspect
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PydanticSchemaGenerationError, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from seatrial.site.python_files import problems_in_file
from seatrial.spec.base import gathering_problems, parse_duration
from seatrial.spec.errors import BadInput, suggest
from seatrial.spec.names import fingerprint
from seatrial.spec.test import Test
from seatrial.spec.workload import Workdir

MAX_PAIRS = 8
MAX_KEEP = dt.timedelta(hours=8)


@dataclass(frozen=True)
class RunOptions:
    """The options of a run. Those before `workdir` are also parameters of the flow."""

    failed: bool = False
    reuse: bool = False
    keep: dt.timedelta | None = None
    record: bool = False
    label: str | None = None
    against: str | None = None  # an image or, with a workdir, a revision
    pairs: int = MAX_PAIRS
    workdir: Workdir | None = None
    base_workdir: Workdir | None = None  # the tree of that revision
    where: tuple[tuple[str, str], ...] = ()
    is_one_of_many: bool = False  # as with --all, where a suite may have nothing that is asked for
    deployed: bool = False  # whether a deployment started it


def parse_keep(text: str) -> dt.timedelta:
    if (span := parse_duration(text)) is None:
        raise BadInput(f"keep {text!r} is not a length of time; write it with units, as in 30m, 2h or 1h30m")
    if not dt.timedelta(0) < span <= MAX_KEEP:
        raise BadInput(f"keep {text!r} is out of range; hardware is kept for more than 0 and at most 8 hours")
    return span


MAX_TESTS = 5000
_version = cache(version)


def _parameter(name: str, kind: Any, description: str, default: Any = None) -> inspect.Parameter:
    annotation = Annotated[kind, Field(description=description)]  # Prefect's UI shows it as the help
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


# A help is Markdown, which would take a bare asterisk for emphasis.
_ONLY = "Run only these tests: ids or globs, such as `*int8*, *grain*`. `seatrial plan` lists the ids."
BUILT_IN = {
    "only": _parameter("only", list[str] | str | None, _ONLY),
    "date": _parameter(
        "date", dt.date | None, "The night to run as, which fills in {date}. Default: today in UTC."
    ),
    "image": _parameter("image", str | None, "Run this image in place of the tests' own, as a trial."),
    "site": _parameter("site", str | None, "The name of the site's block."),
}
# These yield to a suite's own parameters of the same name.
OPTIONS = {
    "failed": _parameter("failed", bool, "Run only what is still red.", False),
    "reuse": _parameter("reuse", bool, "Take the outputs of needed tests from their latest pass.", False),
    "keep": _parameter("keep", str | None, "Hold a failed test's hardware for this long, such as 30m."),
    "label": _parameter("label", str | None, "A name for the run's results, such as v1.4-rc1."),
    "against": _parameter(
        "against", str | None, "Judge each test against this image, run beside it, as a trial."
    ),
    "pairs": _parameter("pairs", int, "The most pairs of runs that comparing one test may take.", MAX_PAIRS),
    "record": _parameter(
        "record", bool, "Make a run that no deployment starts count on a production site.", False
    ),
}


@dataclass(frozen=True)
class Definition:
    function: Callable[..., Iterable[Test]]
    name: str
    team: str
    owner: str
    cron: str | None = None
    work_pool: str | None = None
    tags: tuple[str, ...] = ()
    max_parallel: int | None = None
    dataset: str | None = None

    @property
    def file(self) -> Path:
        return Path(inspect.getfile(self.function))

    @property
    def code_version(self) -> str:
        """Return Seatrial's version, and a fingerprint of the suite's file."""
        source = self.file.read_bytes() if self.file.is_file() else b""
        return f"{_version('seatrial')}+{fingerprint(source, length=7)}"

    @cached_property
    def own_parameters(self) -> dict[str, inspect.Parameter]:
        parameters = inspect.signature(self.function, eval_str=True).parameters
        return {name: p.replace(kind=p.KEYWORD_ONLY) for name, p in parameters.items()}

    @property
    def required_parameters(self) -> list[str]:
        return [name for name, each in self.own_parameters.items() if each.default is each.empty]

    @cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        """All the parameters of the suite's flow."""
        own = self.own_parameters
        return own | BUILT_IN | {name: option for name, option in OPTIONS.items() if name not in own}

    @cached_property
    def _adapters(self) -> dict[str, TypeAdapter[Any]]:
        return {name: _adapter(parameter) for name, parameter in self.parameters.items()}

    def bind(self, given: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """Return every parameter's value in its own type, and the problems with them."""
        parameters = self.parameters
        problems = [
            f"unknown parameter {n!r}; {suggest(n, parameters)}" for n in given if n not in parameters
        ]
        values = {}
        for name, parameter in parameters.items():
            value = given.get(name, parameter.default)
            if value is parameter.empty:
                problems.append(f"parameter {name} is required; give it with -p {name}=…")
                continue
            try:
                values[name] = _coerce(value, self._adapters[name])
            except ValidationError as error:
                problems.append(f"parameter {name}={value!r}: {error.errors()[0]['msg']}")
                if parameter.default is not parameter.empty:
                    values[name] = parameter.default
        return values, problems

    def variant(self, values: dict[str, Any]) -> str:
        """Return a fingerprint of the image and of the suite's own parameters, or nothing if none is changed."""
        defaults, _ = self.bind({})
        names = self.own_parameters.keys() & defaults.keys() | {"image"}
        given, usual = (
            json.dumps(
                {name: to_jsonable_python(each[name], fallback=repr) for name in names}, sort_keys=True
            )
            for each in (values | {"image": values["image"] or None}, defaults)
        )
        return "" if json.loads(given) == json.loads(usual) else fingerprint(given)

    def collect(self, arguments: dict[str, Any]) -> tuple[list[Test], list[str]]:
        """Return the tests that the function yields, and all the problems with their fields."""
        tests: list[Test] = []
        with gathering_problems() as problems:
            try:
                yielded = self.function(**arguments)
                for item in islice([yielded] if isinstance(yielded, Test) else yielded or (), MAX_TESTS + 1):
                    if isinstance(item, Test):
                        tests.append(item)
                    else:
                        problems.append(f"it yields a {type(item).__name__}; yield one Test at a time")
            except (Exception, SystemExit) as error:
                problems += problems_in_file(error, self.file)
        if len(tests) > MAX_TESTS:
            return [], [f"it has over {MAX_TESTS:,} tests; split it into several suites"]
        if not tests and not problems:
            problems.append("it has no tests; yield a Test from the function")
        return tests, problems


def _adapter(parameter: inspect.Parameter) -> TypeAdapter[Any]:
    annotation = parameter.annotation
    if annotation is parameter.empty:
        annotation = Any if parameter.default in (None, parameter.empty) else type(parameter.default)
    try:
        return TypeAdapter(annotation)
    except PydanticSchemaGenerationError:
        return TypeAdapter(Any)  # a class of the user's own, which only Python can pass


def _coerce(value: Any, adapter: TypeAdapter[Any]) -> Any:
    # On a command line, a list or a mapping is written in JSON.
    if isinstance(value, str) and value.startswith(("[", "{")):
        with suppress(ValidationError):
            return adapter.validate_json(value)
    return adapter.validate_python(value)
