"""The shipped suites against a checkout of MaxText. docs/from-xlml.md says how to make one."""

import json
import os
import re
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest

from tests.flows import rehearsal
from tests.flows.facts import ROOT

with chdir(ROOT):
    SHIPPED = rehearsal.shipped()


@pytest.fixture
def checkout():
    if not os.environ.get("MAXTEXT"):
        pytest.skip("set MAXTEXT to a checkout of MaxText; see docs/from-xlml.md")
    return Path(os.environ["MAXTEXT"])


def named_in(script):
    """The modules, scripts, configs and tokenizers that a script names, as paths in the checkout."""
    script = re.sub(r"(?m)^\s*(#|echo ).*", "", script)
    # As MaxText's images set these.
    script = re.sub(r'\$\{MAXTEXT_CONFIGS_DIR:-\$\{\w+:-\$PWD\}/([\w/]+)\}"?', r"\1", script)
    script = re.sub(r'\$\{MAXTEXT_ASSETS_ROOT:-\S*?\}\}"?(?=/tokenizer\.)', " src/maxtext/assets", script)
    modules = [f"src/{name.replace('.', '/')}.py" for name in re.findall(r"python3? -m (?!pip)(\S+)", script)]
    return modules + re.findall(r"(?<!\S)\"?([\w/]+(?:\.sh|\.py|\.yml|/tokenizer\.[\w-]+))(?![\w.])", script)


def test_the_checkout_has_every_script_config_and_module(checkout, tmp_path):
    subprocess.run(
        ["cp", "-rs", checkout.absolute() / "src", checkout.absolute() / "tests", tmp_path], check=True
    )
    found = set()
    for test in SHIPPED.values():
        if "ln -s" in (test.setup or ""):
            subprocess.run(["bash", "-ec", test.setup], cwd=tmp_path, check=True)
        paths = named_in(test.run)
        assert paths, test.id
        for path in paths:  # it grows by what the scripts name in turn
            assert (tmp_path / path).is_file(), f"{test.id} needs {path}"
            if path.endswith(".sh"):
                paths += set(named_in((tmp_path / path).read_text())) - set(paths)
        found |= {Path(path).name for path in paths}
    assert found > {"llama2_7b.yml", "sft.yml", "tokenizer.mistral-v1", "eval_assert.py", "decode.py"}


@pytest.fixture
def rehearse(checkout, tmp_path):
    if not (checkout / ".venv").exists():
        pytest.skip(f"{checkout} has no .venv; see docs/from-xlml.md")

    def run(name):
        # In a network namespace of its own, MaxText cannot look for Google credentials.
        apart = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        command = [sys.executable, "-m", "seatrial", "run", rehearsal.__file__, "-k", name, "--json"]
        env = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_API")}
        env |= {"SEATRIAL_HOME": str(tmp_path / "home"), "WORK": str(tmp_path)}
        done = subprocess.run([*apart, *command], cwd=ROOT, env=env, capture_output=True, text=True)
        assert done.stdout, done.stderr
        [result] = json.loads(done.stdout)["tests"]
        assert done.returncode == (result["verdict"] != "passed")
        return result

    return run


@pytest.mark.slow
@pytest.mark.timeout(1500)
class TestOnRealMaxText:
    @pytest.mark.parametrize("name", [name for name in SHIPPED if name not in rehearsal.LEFT_OUT])
    def test_it_passes(self, rehearse, name):
        result = rehearse(name)
        assert result["verdict"] == "passed", result

    @pytest.mark.parametrize(
        ("name", "why"),
        [
            ("diverges", "the loss is nan at step"),
            ("cut-short", "a training did not reach step 1; host 0 completed step 0 last"),
            ("alone", "no line of host 0 matches Num_devices: 2,"),
        ],
    )
    def test_it_fails_although_maxtext_exits_0(self, rehearse, name, why):
        result = rehearse(name)
        assert (result["verdict"], result["cause"]) == ("failed", "check"), result
        assert why in result["headline"]
