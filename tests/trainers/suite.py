"""The suites of docs/recipes.md, with real trainers on the CPU. `make trainers` installs those."""

import shutil
from datetime import timedelta
from pathlib import Path
from shlex import quote

from seatrial.flows.suite import Suite
from tests.docs.pages import RECIPES, blocks

PROGRAMS = Path(__file__).with_name("programs")
BIN = Path(__file__).parents[2] / ".tools/trainers/bin"
ENV = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "JAX_PLATFORMS": "cpu",
}


def recipes():
    """Return the one test of each recipe, by the name of its suite."""
    names = {}
    for block in blocks("python", pages=[RECIPES]):
        exec(block.text, names)
    return {name: next(each.definition.function()) for name, each in names.items() if isinstance(each, Suite)}


def recipe(name, folder, bin=BIN, **env):
    """Return a recipe's test, to run in a folder that has its program."""
    folder.mkdir(exist_ok=True)
    shutil.copy(PROGRAMS / "task.py", folder)
    if (program := PROGRAMS / f"with_{name}.py").exists():
        shutil.copy(program, folder / ("test_model.py" if name == "unit" else "train.py"))
    test, start = recipes()[name], f'cd {quote(str(folder))}; PATH={quote(str(bin))}:"$PATH"\n'
    setup = test.setup and start + test.setup
    return test.replace(run=start + test.run, setup=setup, env=ENV | env, timeout=timedelta(minutes=5))
