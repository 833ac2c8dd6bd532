"""Each Python example in the manual runs, and the tests that it describes pass planning.

An example that imports from seatrial stands alone. Any other is a fragment, and gets PRELUDE. In a fragment,
a line `"name": Target(…)` is an entry of a site's targets. A comment that is a literal is its line's value.
Suites and flows on the local target are run.
"""

import ast
import asyncio
import re
import sys
from contextlib import suppress
from types import ModuleType

import pytest
from prefect import Flow

from blocks import dev
from seatrial import GkeCluster, Site, Test
from seatrial.flows.suite import Suite
from seatrial.plan.build import make_plan
from tests.docs.pages import PAGES, RECIPES, TUTORIAL, blocks
from tests.engine.running import suite_of

# Those two pages have tests of their own.
EXAMPLES = blocks("python", "py", pages=[page for page in PAGES if page not in (TUTORIAL, RECIPES)])
PRELUDE = """
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

from seatrial import *

IMAGE = "gcr.io/my-project/trainer:{date}"
pinned = Test(name="pinned", run="true")
"""
TARGETS = dev.site.targets | {"v5p": GkeCluster(project="my-project", location="us-east5", name="nightly")}
# The compiled configs that the manual names are xlml's own. These are of the same kinds.
CONFIGS = {
    "mnist-pjrt": "pt-sample-hello-func-v4-8-1vm",
    "2-slice": "pt-sample-2-slice-func-v5p-8-1vm",
    "v100": "pt-sample-ranks-func-v100-x2x2",
}


def execute(block, module):
    """The values of its expressions and variables."""
    source, names = block.text, vars(module)
    if "from seatrial import" not in source:
        exec(PRELUDE, names)
        source = re.sub(r'(?m)^("[\w-]+": .*)$', r"{\1}", source)
    given, values = dict(names), []
    for statement in ast.parse(source).body:
        if not isinstance(statement, ast.Expr):
            exec(compile(ast.Module([statement], []), module.__file__, "exec"), names)
            continue
        values.append(eval(compile(ast.Expression(statement.value), module.__file__, "eval"), names))
        comment = source.splitlines()[statement.end_lineno - 1].partition("  # ")[2]
        with suppress(SyntaxError, ValueError):
            assert values[-1] == ast.literal_eval(comment)
    return values + [value for name, value in names.items() if given.get(name) is not value]


def lay_out_configs(block, folder, request):
    for name in re.findall(r'CONFIGS / "(.+?)"', block.text):
        sample = next(sample for word, sample in CONFIGS.items() if word in name)
        (folder / "configs").mkdir(exist_ok=True)
        (folder / "configs" / name).symlink_to(
            request.getfixturevalue("shared") / "data/xlml-configs" / sample
        )


@pytest.mark.parametrize("block", EXAMPLES, ids=str)
def test_the_example_runs(block, tmp_path, monkeypatch, request):
    module = ModuleType("example")
    module.__file__ = str(tmp_path / "example.py")
    (tmp_path / "example.py").write_text(block.text)
    monkeypatch.setitem(sys.modules, "example", module)
    monkeypatch.chdir(tmp_path)
    lay_out_configs(block, tmp_path, request)
    values = execute(block, module)

    entries = [
        value for value in values if isinstance(value, dict) and value.keys() <= set(block.text.split('"'))
    ]
    site = Site(
        name="docs", output=dev.site.output, targets=TARGETS | {k: v for e in entries for k, v in e.items()}
    )
    for value in values:
        if isinstance(value, Test):
            assert make_plan(suite_of(value).definition, site, {}).warnings == []
        elif isinstance(value, Suite):
            if {test.target for test in make_plan(value.definition, site, {}).tests} == {"local"}:
                request.getfixturevalue("prefect")
                assert asyncio.run(value(return_state=True)).is_completed()
        elif isinstance(value, Flow) and value.parameters.required == ["test"]:
            request.getfixturevalue("prefect")
            assert asyncio.run(value(Test(name="example", run="true"))).passed
