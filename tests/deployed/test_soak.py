"""See docs/testing.md."""

import os

import pytest

from tests.soak import plan as plans
from tests.soak.night import Night
from tests.soak.stage import Stage, prepared

SEEDS = [int(seed) for seed in os.environ.get("SEED", "1").split()]


@pytest.fixture(scope="module")
def ready(installation):
    with prepared(installation):
        yield installation


@pytest.fixture
def soak(ready, bigquery_emulator, slurm_cluster, tmp_path, capsys):
    def soak(plan, sabotage=None):
        with Stage(ready, bigquery_emulator, slurm_cluster, tmp_path, plan, sabotage) as stage:
            night = Night(stage)
        with capsys.disabled():
            print(f"\n{night.summary}", *night.audit.violations, sep="\n")
        return night

    return soak


def check(night):
    assert not night.audit.violations, night.report
    assert night.janitor.returncode == 0, night.janitor.stderr
    assert not night.missed
    for case in night.plan.of("doomed"):
        if case.fates:
            assert any(case.id in it for it in night.before_janitor), (
                f"nothing of {case} was left to the janitor"
            )


def test_a_short_night(soak):
    check(soak(plans.short(1)))


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_a_night_on_slurm(soak, seed):
    check(soak(plans.on_slurm(seed)))


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.long
def test_a_whole_night(soak, seed):
    check(soak(plans.full(seed)))


@pytest.mark.slow
@pytest.mark.parametrize("promise", ["verdicts", "leaks", "reruns", "rows"])
@pytest.mark.long
def test_the_audit_names_a_broken_promise(soak, promise):
    night = soak(plans.tiny(1), sabotage=promise)
    print(night.report)
    assert {violation.promise for violation in night.audit.violations} == {promise}
