import os
import sys
from datetime import date
from pathlib import Path

import pytest

from seatrial import Test
from seatrial.report.terminal import evidence
from tests.engine.running import run_flow, suite_of


@pytest.mark.slow
def test_a_failure_says_what_changed_and_what_its_pair_means(prefect):
    def night(day, code):
        pinned = Test(name="pinned", run="exit $CODE", env={"CODE": 0}, image="pinned")
        stable = pinned.replace(name="stable", env={"CODE": code}, image="stable:{date}", after=[pinned])
        return run_flow(suite_of(pinned, stable), date=date(2026, 1, day)).results["stable"]

    good = night(1, 0)
    assert (good.changes, good.team, good.after) == ((), "testing", ("pinned",))
    assert good.link.endswith(good.run_id)
    assert night(2, 1).changes == (
        "changed since its last pass, on 2026-01-01: the image (stable:2026-01-01 → stable:2026-01-02); "
        'the test\'s definition (env.CODE "0" → "1")',
        "pinned passed with another image, which points to this image's dependencies",
    )


def test_a_failure_names_the_package_that_changed_and_the_lines_that_are_new(prefect, tmp_path):
    script = """echo "ImportError: no profiler in $$"; python -c pass
    [ -e "${PYTHONPATH##*:}/jax-0.7.1.dist-info" ] || { echo the mesh is empty; CODE=1; }
    echo "closing down at $(date)"; exit ${CODE:-0}"""
    setup = 'rm -rf "$PYTHONPATH"; mkdir -p "$PYTHONPATH/jax-0.7.${SEATRIAL_DATE: -1}.dist-info"'
    env = {
        "PYTHONPATH": str(tmp_path / "site"),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    flow = suite_of(Test(name="train", setup=setup, run=script, env=env))
    good, bad = (run_flow(flow, date=date(2026, 1, day)).results["train"] for day in (1, 2))
    assert good.passed
    assert bad.changes == ("changed since its last pass, on 2026-01-01: packages (jax 0.7.1 → 0.7.2)",)
    assert (bad.headline, bad.new_lines) == ("exited 1: the mesh is empty", ("the mesh is empty",))
    assert "new: the mesh is empty" in evidence(bad)
