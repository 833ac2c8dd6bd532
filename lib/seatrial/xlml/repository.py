"""Write an imported repository as Python source, which the formatter lays out, and overwrite nobody's edits."""

# ruff: noqa: RUF071  (commonprefix is meant for text here, not for paths)

import json
import keyword
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import timedelta
from itertools import chain, count
from os.path import commonprefix
from pathlib import Path
from string import Formatter
from typing import Any

import jinja2
from pydantic import BaseModel

from seatrial.spec.errors import BadInput
from seatrial.spec.names import fingerprint
from seatrial.spec.test import Test
from seatrial.spec.text import one_line
from seatrial.xlml import convert, environment
from seatrial.xlml.child.marks import MARK, mark, parse
from seatrial.xlml.convert import OS_LOGIN
from seatrial.xlml.suites import Import, ImportedSuite

_CLASSES = "BigQueryHistory GkeCluster GkeOptions GpuVms JsonLines LogContains Result Site TensorBoard Test"
_CLASSES += " TpuVms VmOptions"
_FUNCTIONS = "interrupt provisioned run_workload suite validate_metrics wait_for_log"
_FIELDS = [name for name in Test.model_fields if name != "explicit_id"]
# Every import that a file may need. The linter removes the unused ones.
_IMPORTS = f"""
from collections.abc import Iterator
from datetime import timedelta
from seatrial import {", ".join([*_CLASSES.split(), *_FUNCTIONS.split()])}
from blocks import images
"""
_RESERVED = {*keyword.kwlist, *re.findall(r"\w+", _IMPORTS), "str", "int", "table", "lose_a_host"}
_UNITS = (("hours", 3600), ("minutes", 60), ("seconds", 1))
Columns = dict[tuple[str, ...], str]  # for the cells of each column of a table, its name
NO_IMAGE = "registry.invalid/name-an-image"
LOSE_A_HOST = """
def lose_a_host(step: int, host: int):
    async def steps(test: Test) -> Result:
        async with provisioned(test) as workload:
            await wait_for_log(workload, rf"completed step: {step}\\b")
            await interrupt(workload, host=host)
            outcome = await run_workload(workload)
        return await validate_metrics(workload, outcome)

    return steps
"""


def identifier(text: str, taken: Iterable[str] = ()) -> str:
    """Return a Python name that resembles a text, and is not taken."""
    name, used = re.sub(r"[\W_]+", "_", text, flags=re.ASCII).strip("_"), {*taken, *_RESERVED}
    name = name if name[:1].isalpha() and len(name) > 1 else f"value_{name}".rstrip("_")
    return next(each for each in chain([name], (f"{name}_{n}" for n in count(2))) if each not in used)


def source(value: Any) -> str:
    """Return the expression for a value."""
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        given = {name: source(each) for name, each in value if each != fields[name].default}
        first = [given.pop(name) for name in ("path", "regex") if name in given]
        return f"{type(value).__name__}({', '.join([*first, *map('='.join, given.items())])})"
    if isinstance(value, timedelta):
        seconds = int(value.total_seconds())
        unit, size = next(pair for pair in _UNITS if seconds % pair[1] == 0)
        return f"timedelta({unit}={seconds // size})"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(source, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key!r}: {source(each)}' for key, each in value.items())}}}"
    if isinstance(value, str) and MARK.search(value):  # a parameter of the suite
        return "f" + repr(MARK.sub(lambda found: f"{{{_parameter(parse(found)[1])}}}", _escaped(value)))
    return "OS_LOGIN_USER" if value == OS_LOGIN["ssh_user"] else repr(value)


def _parameter(name: str) -> str:
    return identifier(name, ("only", "date", "image", "site"))


def _escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def _long_string(text: str) -> str:
    if "\n" not in text:
        return repr(text)
    body = "\n".join(repr("'\"" + line)[4:-1].replace("\\'", "'") for line in text.split("\n"))
    return '"""\\\n' + re.sub(r'"(?=""|\Z)', r'\\"', body) + '"""'


class SuiteFile:
    """The source of one suite. Tests whose scripts have the same outline become a loop over a table."""

    def __init__(self, suite: ImportedSuite, images: dict[str, str]) -> None:
        self.suite, self.images = suite, {image: f"images.{name}" for image, name in images.items()}
        self.constants: dict[str, str] = {}  # for each expression, its name
        self.function = identifier(suite.name)
        setups = list({test.setup for test in suite.tests.values() if test.setup})
        common = re.sub(r"[^\n]*\Z", "", commonprefix(setups))  # the lines with which all set-ups begin
        self.common = common if len(setups) > 1 and common.count("\n") > 5 else ""
        self.taken = {self.function, *map(_parameter, suite.params)}

    def text(self) -> str:
        alike = defaultdict(list)
        for id, test in self.suite.tests.items():
            outline = re.sub(r"(?m)^( *(?:export )?[^\s=]*).*", r"\1", f"{test.setup}\n{test.run}")
            alike[outline].append(id)
        body = "\n".join(map(self._yield, alike.values()))
        settings = {key: value for key, value in self.suite.settings.items() if value}
        settings |= {} if self.suite.name == self.function else {"name": self.suite.name}
        parameters = [
            f"{_parameter(name)}: str = {NO_IMAGE * ('image' in name) if default is None else str(default)!r}"
            for name, default in self.suite.params.items()
            if mark("param", name) in repr(self.suite.tests)
        ]
        definitions = [f"{name} = {expression}\n" for expression, name in self.constants.items()]
        code = "\n".join(definitions) + LOSE_A_HOST * ("lose_a_host(" in body + "".join(definitions))
        code += f"\n@suite({', '.join(f'{key}={source(value)}' for key, value in settings.items())})\n"
        code += f"def {self.function}({', '.join(parameters)}) -> Iterator[Test]:\n{body}\n"
        return f'""{json.dumps(f"Imported from {self.suite.file}.")}""\n{_IMPORTS}\n{code}'

    def _constant(self, stem: str, expression: str) -> str:
        return self.constants.setdefault(expression, identifier(stem.upper(), self.constants.values()))

    def _yield(self, ids: list[str]) -> str:
        tests = [self.suite.tests[id] for id in ids]
        stem = re.sub(r"[^-_]*$", "", commonprefix(ids))[:40] if ids[1:] else tests[0].name[:40]
        columns: Columns = {}
        fields = {
            "name": [source(test.name) for test in tests],
            "id": [source(test.explicit_id) for test in tests],
        }
        for name in _FIELDS[1:]:
            default = Test.model_fields[name].get_default(call_default_factory=True)
            if name == "timeout" or any(getattr(test, name) != default for test in tests):
                fields[name] = [source(getattr(test, name)) for test in tests]
        if "image" in fields:
            fields["image"] = [self.images.get(test.image or "", source(test.image)) for test in tests]
        fields["steps"] = [self._steps(id) for id in ids]
        arguments = []
        for name, cells in fields.items():
            if name in ("setup", "run"):
                cells = [self._script(f"{stem}_{name}", [getattr(test, name) for test in tests], columns)]
            if set(cells) != {"None"}:
                arguments += [
                    f"{name}={self._column(name, cells, columns) if len(set(cells)) > 1 else cells[0]}"
                ]
        call = re.sub(r"""\bf'\{(\w+)\}'""", r"\1", f"yield Test({', '.join(arguments)},)")
        return self._loop(stem, columns, call) if columns else f"    {call}"

    def _loop(self, stem: str, columns: Columns, body: str) -> str:
        names, cells = ", ".join(columns.values()), Counter(chain(*columns))
        has_parameter = any(re.match(r"(\{.*: )?f['\"]", cell) for cell in cells)

        def shortened(name: str, cell: str) -> str:
            is_repeated = cells[cell] > 2 and len(cell) > 60 and name != "name" and not has_parameter
            return self._constant(name, cell) if is_repeated else cell

        rows = (", ".join(map(shortened, columns.values(), row)) for row in zip(*columns, strict=True))
        table = f"[\n    # {names}\n" + "".join(f"    ({row}),\n" for row in rows) + "]  # fmt: skip"
        if has_parameter:
            return f"    table = {table}\n    for {names} in table:\n        {body}"
        return f"    for {names} in {self._constant(f'{stem}_tests', table)}:\n        {body}"

    def _steps(self, id: str) -> str:
        if not (interruption := self.suite.interruptions[id]):
            return "None"
        test, (step, is_last) = self.suite.tests[id], interruption
        host = test.hardware.hosts * test.replicas - 1 if is_last and test.hardware else 0
        return f"lose_a_host({step}, {host})"

    def _column(self, name: str, cells: list[str], columns: Columns) -> str:
        return columns.setdefault(tuple(cells), identifier(name.lower(), [*self.taken, *columns.values()]))

    def _script(self, stem: str, scripts: list[str], columns: Columns) -> str:
        """Return one expression that gives each of these scripts."""
        if self.common and all(script and script.startswith(self.common) for script in scripts):
            name = self._constant("common_setup", _long_string(self.common))
            rests = [script.removeprefix(self.common) for script in scripts]
            return f"{name} + {self._script(stem, rests, columns)}" if any(rests) else name
        if len(set(scripts)) == 1:
            return self._constant(stem, _long_string(scripts[0])) if scripts[0] else "None"
        template = self._format_string(scripts, columns, "part", '\n =",')
        used = dict.fromkeys(f"{name}={name}" for _, name, _, _ in Formatter().parse(template) if name)
        return f"{self._constant(stem, _long_string(template))}.format({', '.join(used)})"

    def _format_string(self, texts: list[str], columns: Columns, label: str, separators: str) -> str:
        """Return the format string that gives each text. Each part that varies becomes a column."""
        if len(set(texts)) == 1:
            return _escaped(texts[0])
        for place, separator in enumerate(separators, 1):
            if separator in texts[0] and len({text.count(separator) for text in texts}) == 1:
                done, inner = [""], separators[place:]
                for parts in zip(*(text.split(separator) for text in texts), strict=True):
                    word = separator != "\n" and re.search(r"([A-Za-z]\w{1,40})\W*$", done[-1])
                    done.append(self._format_string([*parts], columns, word[1] if word else label, inner))
                return separator.join(done[1:])
        start = re.sub(r"[^\s=/]*\Z", "", commonprefix(texts))
        rests = [text.removeprefix(start) for text in texts]
        end = re.sub(r"\A[^\s/]*", "", commonprefix([rest[::-1] for rest in rests])[::-1])
        word = re.search(r"([A-Za-z]\w{1,40})=[^=\s]*\Z", start)
        name = self._column(word[1] if word else label, [repr(r.removesuffix(end)) for r in rests], columns)
        return f"{_escaped(start)}{{{name}}}{_escaped(end)}"


def name_images(result: Import) -> dict[str, str]:
    """Return a constant's name for each image."""
    names: dict[str, str] = {}
    for image in sorted({test.image or "" for suite in result.suites for test in suite.tests.values()}):
        if image and not MARK.search(image):
            names[image] = identifier(image.rpartition("/")[2].replace("{date}", "").upper(), names.values())
    return names


def site_file(result: Import, name: str, output: str) -> str:
    project, dataset = result.project, min(suite.settings["dataset"] for suite in result.suites)
    blocks = {secret: re.sub(r"[^a-z0-9]", "-", secret.lower()) for secret in sorted(result.secrets)}
    targets = source(dict(sorted(result.targets.items())))
    user = (
        f"# Set this to the Airflow Variable os-login-ssh-user.\nOS_LOGIN_USER = {OS_LOGIN['ssh_user']!r}\n\n"
    )
    return (
        f'"""The one place that says where tests run, and where their results go."""\n{_IMPORTS}\n'
        f"{user * ('OS_LOGIN_USER' in targets)}site = Site(name={name!r}, production=True, output={output!r}, "
        f"history=BigQueryHistory(project={project!r}, dataset={dataset!r}), targets={targets}, secrets={blocks})\n"
    )


RECORD = ".xlml-import.json"  # the fingerprint of each file as it was last written
RUFF = """
[tool.ruff]
line-length = 110
lint.select = ["E4", "E7", "E9", "F", "I"]
lint.isort.known-first-party = ["blocks"]
lint.isort.split-on-trailing-comma = false
"""


def files(result: Import, site: str, checkout: Path, python: Path) -> dict[str, str]:
    """Return the text of the site, the suites and MIGRATION.md, by path."""
    images = name_images(result)
    constants = "".join(f"{name} = {image!r}\n" for image, name in images.items())
    code = {
        "blocks/images.py": f'"""The images that tests run in."""\n\n{constants}',
        "blocks/prod.py": site_file(result, site, environment.output_of(checkout)),
    }
    for suite in result.suites:
        name = identifier(suite.name, [Path(path).stem for path in code])
        code[f"flows/{suite.settings['team']}/{name}.py"] = SuiteFile(suite, images).text()
    jinja = jinja2.Environment(
        trim_blocks=True, finalize=lambda text: text if hasattr(text, "__html__") else one_line(text)
    )
    jinja.filters["quote"] = shlex.quote
    template = jinja.from_string(Path(__file__).with_name("MIGRATION.md.jinja").read_text("utf-8"))
    migration = template.render(result=result, hides_a_failure=convert.hides_a_failure)
    return environment.formatted(python, code, RUFF) | {"MIGRATION.md": migration}


def write(folder: Path, texts: dict[str, str]) -> list[str]:
    """Write files, and return those that a person has edited or deleted, which stay as they are.

    Where the import of such a file has changed, its new text goes beside it, in NAME.new.
    """
    try:
        written = dict(json.loads((folder / RECORD).read_bytes())) if (folder / RECORD).exists() else {}
    except (ValueError, TypeError):
        raise BadInput(f"{folder / RECORD} is damaged; restore it, or delete it to keep every file") from None
    kept = []
    for name, text in texts.items():
        path, new = folder / name, fingerprint(text)
        now = fingerprint(path.read_text("utf-8", "replace")) if path.exists() else None
        if now not in (new, written.get(name)):
            kept.append(name)
            if new == written.get(name):
                continue
            # The same rule protects a NAME.new that someone has begun to edit.
            other = path.with_name(f"{path.name}.new")
            if other.exists() and fingerprint(other.read_text("utf-8", "replace")) != written.get(name):
                continue
            path = other
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")
        written[name] = new
    (folder / RECORD).write_text(json.dumps(written, indent=1, sort_keys=True) + "\n")
    return kept
