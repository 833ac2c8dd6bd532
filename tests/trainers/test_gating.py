"""A real trainer in a repository of 30 commits, while another process loads the machine."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from seatrial import bisect
from seatrial.demo import train
from seatrial.flows.discover import find_suites
from seatrial.flows.suite import launch
from seatrial.plan.build import prepare
from seatrial.plan.definition import RunOptions
from seatrial.plan.workdir import pack_commit
from seatrial.site.block import load_site
from tests.cli.helpers import write_suite
from tests.cli.test_gating import commit

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.timeout(1800)]

SLOWS, BREAKS = 11, 23
# Trains the demo's model, and prints the median time of a step.
TIMED = """
import statistics, tempfile, time
import train

honest, times = train.loss_and_gradients, []

def step(weights, windows):
    began = time.perf_counter()
    found = honest(weights, windows)
    end = began + (time.perf_counter() - began) * {cost}
    while time.perf_counter() < end:
        pass
    times.append(time.perf_counter() - began)
    return found

train.loss_and_gradients = step
train.train({rate}, tempfile.mkdtemp(dir="."), None, 0)
print("step time", statistics.median(times))
"""
SUITE = """
    yield Test(
        name="lm",
        run="python timed.py",
        env={"OMP_NUM_THREADS": "1"},
        metrics=[LogPattern(r"step time (?P<time>\\S+)"), LogPattern(r"step (?P<step>\\d+): loss (?P<loss>\\S+)")],
        checks=[NoRegression("time", better="lower"), Threshold("loss", at_most=2.2)],
    )
"""


@pytest.fixture
def commits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_suite(tmp_path, SUITE)
    Path("tree").mkdir()
    shutil.copy(train.__file__, "tree")
    texts = [TIMED.format(cost=1.15 if n >= SLOWS else 1, rate=40 if n >= BREAKS else 0.3) for n in range(30)]
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as load:
        yield [commit(tmp_path / "tree", f"change {n}", **{"timed.py": text}) for n, text in enumerate(texts)]
        load.kill()


async def against_its_parent(commits, number):
    change, base = (
        pack_commit(Path("tree"), commits[n], Path(f"{n}.tar.gz").resolve()) for n in (number, number - 1)
    )
    [suite], news = find_suites("sample"), []
    options = RunOptions(against="HEAD^", workdir=change, base_workdir=base)
    plan, secrets = await prepare(suite.definition, await load_site(None), {}, options)
    await launch(suite, plan, secrets, {}, news.append)
    print(number, news[-1].result.against, news[-1].result.headline)
    return news[-1].result.against.verdict


async def test_a_slowdown_and_a_break_are_caught_and_found(prefect, commits):
    assert [await against_its_parent(commits, number) for number in (SLOWS, BREAKS)] == ["worse", "worse"]
    for metric, last, first_bad in (("time", BREAKS - 1, SLOWS), (None, 29, BREAKS)):
        state = await bisect(
            "sample", "lm", metric, workdir="tree", commits=(commits[0], commits[last]), return_state=True
        )
        assert state.message.startswith(f"The first bad commit is {commits[first_bad][:12]}"), state.message


async def test_an_empty_change_is_never_worse(prefect, commits):
    assert "worse" not in [await against_its_parent(commits, number) for number in range(1, 11)]
