"""What a comparison with a base may and may not clear. Its extra runs are stand-ins."""

import datetime as dt
import tarfile
from collections import defaultdict
from types import SimpleNamespace

import pytest

from seatrial import LogPattern, NoRegression, Site, Test
from seatrial.flows.against import Comparisons
from seatrial.judge.regression import check_regression
from seatrial.plan.build import prepare
from seatrial.plan.definition import RunOptions
from seatrial.records import packages
from seatrial.records.run_record import Entry
from seatrial.spec.errors import BadInput, InfraError
from seatrial.spec.outcome import Outcome
from seatrial.spec.result import Against, Measurement
from tests.engine.running import suite_of
from tests.helpers import workload_of
from tests.report.helpers import result_of

CONFIRMED = NoRegression("time", better="lower", confirm=True)


def timed(*checks, **fields):
    fields = {"name": "a", "run": "true", "image": "image:30"} | fields
    return Test(metrics=[LogPattern(r"(?P<time>\d+)")], checks=checks, **fields)


def night(day, *times, **fields):
    series = [Measurement(metric="time", value=v, dimensions={"n": str(n)}) for n, v in enumerate(times)]
    date = dt.date(2026, 1, 1) + dt.timedelta(day)
    usual = {"run_id": str(day), "date": date, "image": f"image:{day}", "measurements": series}
    return result_of("a", **usual | fields)


class Staged(Comparisons):
    """`answer` gives the result of each extra run."""

    def __init__(self, answer, past=(), pulls_images=True, tests=(), entry=None):
        async def entry_of(_):
            return entry

        self._answer = answer
        self._run = SimpleNamespace(
            site=SimpleNamespace(
                output_root="/none/", targets=defaultdict(lambda: SimpleNamespace(pulls_images=pulls_images))
            ),
            baselines=SimpleNamespace(past=lambda _: past),
            workloads=SimpleNamespace(live_of=lambda _: []),
            labels=SimpleNamespace(
                pairs=8, bases=dict.fromkeys(["a", "need"], "image:0"), workdir=None, base_workdir=None
            ),
            record=SimpleNamespace(entry=entry_of),
            tests={test.id: test for test in tests},
            test_runs=defaultdict(SimpleNamespace),
        )

    async def _extra(self, of, test):
        return self._answer(test)


async def confirmed(times_of, past, checks=(CONFIRMED,), pulls_images=True, **fields):
    """Return the night after `past`. `times_of` gives the times of an image, by the number of its night."""
    day = len(past)
    judged = [check_regression(check, night(day, *times_of(day)).measurements, past) for check in checks]
    if not all(each.passed for each in judged):
        fields |= {"verdict": "failed", "cause": "check"}
    staged = Staged(lambda test: night(999, *times_of(int(test.image[6:]))), past, pulls_images)
    tonight = night(day, *times_of(day), checks=judged, **fields)
    return await staged._confirm(timed(*checks, image=tonight.image), tonight)


def steady(*times, **fields):
    return [night(day, *times, **fields) for day in range(30)]


async def test_a_slow_machine_is_let_off():
    assert (await confirmed(lambda _: [3], steady(1))).passed


async def test_a_confirmed_night_is_not_the_next_base_so_a_creep_fails():
    past = steady(1)
    for _ in range(12):
        past.append(await confirmed(lambda day: [1.02 ** (day - 29)], past))
    assert past[-1].verdict == "failed"


@pytest.mark.parametrize(
    ("before", "tonight"),
    [
        *[({}, {name: "other"}) for name in ("definition", "commit", "inputs", "target", "placement")],
        ({}, {"dirty": True}),
        ({"dirty": True}, {}),
    ],
)
async def test_the_machine_is_not_blamed_if_anything_else_has_changed(before, tonight):
    assert not (await confirmed(lambda _: [3], steady(1, **before), **tonight)).passed


async def test_the_machine_is_not_blamed_if_the_old_image_now_installs_other_packages(monkeypatch):
    monkeypatch.setattr(packages, "load", lambda _, result: {"jax": "1" if result.run_id == "29" else "2"})
    assert not (await confirmed(lambda _: [3], steady(1))).passed


@pytest.mark.parametrize("on_the_old_image", [1, 0.001])
async def test_a_broken_measurement_is_not_cleared(on_the_old_image):
    assert not (await confirmed(lambda day: [0.001 if day == 30 else on_the_old_image], steady(1))).passed


async def test_confirming_one_check_keeps_the_failure_of_another_on_its_metric():
    checks = [NoRegression("time", better="lower", where={"n": n}, confirm=n == "0") for n in "01"]
    assert not (await confirmed(lambda day: [1, 3 if day == 30 else 1], steady(1, 1), checks)).passed


async def test_nothing_is_confirmed_on_a_target_that_ignores_images():
    result = await confirmed(lambda _: [3], steady(1), pulls_images=False)
    assert (result.verdict, result.against) == ("failed", None) and "ignores images" in result.warnings[0]


async def test_an_image_is_no_base_on_a_target_that_ignores_images():
    with pytest.raises(BadInput, match=r"test 'a': .* ignores images"):
        await prepare(
            suite_of(timed(CONFIRMED)).definition, Site(name="embedded"), {}, RunOptions(against="image:0")
        )


@pytest.mark.parametrize(
    ("folder", "run", "passes"),
    [
        ("pkg", "python scripts/train.py", False),
        ("pkg", "python -m pip list; python scripts/train.py", False),
        ("pkg", "cd scripts && python -m pkg.train", False),
        ("src/pkg", "python -m pkg.train", False),
        ("pkg", "python3 -u -m pkg.train", True),
        ("pkg", "python -m pytest", True),
    ],
)
async def test_an_installed_copy_is_not_compared_with_itself(tmp_path, folder, run, passes):
    with tarfile.open(tmp_path / "tree.tar.gz", "w:gz") as archive:
        archive.addfile(tarfile.TarInfo(f"{folder}/__init__.py"))
    test = timed(CONFIRMED, run=run)
    outcome = Outcome(ended_at=night(0).ended_at, elsewhere={"pkg": "/installed/pkg"})
    staged = Staged(lambda _: night(0, 1), entry=SimpleNamespace(outcome=outcome))
    staged._run.labels.workdir = SimpleNamespace(archive=tmp_path / "tree.tar.gz")
    result = await staged._against(test, night(0, 1))
    assert (result.passed, result.against.verdict) == (passes, "same" if passes else "undecided")
    assert passes or "/installed/pkg" in result.headline


@pytest.mark.parametrize("fault", ["error", "cancelled"])
async def test_a_fault_in_a_needed_base_decides_nothing(fault):
    need = Test(name="need", run="true", image="image:30")
    test = timed(CONFIRMED, needs=[need])
    staged = Staged(lambda each: night(0, verdict=fault if "need" in each.id else "skipped"), tests=[need])
    with pytest.raises(InfraError, match="its base has no verdict"):
        await staged._against(test, night(0, 1))
    assert (await staged._against(test, night(0, verdict="failed"))).verdict == "failed"


@pytest.mark.parametrize(("verdict", "is_final"), [("worse", True), ("fails on the base too", False)])
def test_worse_is_final_after_one_pair(tmp_path, verdict, is_final):
    result = night(0, verdict="failed", against=Against(verdict=verdict, pairs=1))
    assert Entry(workload=workload_of(timed(), tmp_path), round=1, result=result).is_final == is_final
