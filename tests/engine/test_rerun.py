"""`failed`, `reuse` and `keep`, as parameters of a suite's flow."""

import asyncio
import shutil
from datetime import timedelta
from itertools import pairwise
from pathlib import Path

import pytest

from seatrial import (
    LogPattern,
    Site,
    Test,
    Threshold,
    clock,
    provisioned,
    run_workload,
    suite,
    validate_metrics,
)
from seatrial.flows.janitor import sweep
from seatrial.flows.suite import recording_failure
from seatrial.history.base import History
from seatrial.plan.build import prepare
from seatrial.plan.definition import RunOptions, parse_keep
from seatrial.plan.rerun import may_read_workdir
from seatrial.plan.workdir import pack
from seatrial.records import starts
from seatrial.records.hardware import kept_workloads
from seatrial.records.run_record import Entry, RunRecord, output_files
from seatrial.spec.errors import BadInput
from tests.engine.running import night_of, suite_of
from tests.helpers import result_file, workload_of
from tests.report.helpers import result_of

SITE = Site(name="embedded")


def chain(folder, fetch="true", image=None):
    first = Test(name="fetch", run=fetch, image=image)
    second = Test(
        name="convert",
        run=f'echo >> {folder}/converted; echo weights > "$SEATRIAL_OUTPUT/ckpt"',
        needs=[first],
    )
    third = Test(name="train", run=f'cat "$SEATRIAL_NEEDS/ckpt"; test -e {folder}/fixed', needs=[second])
    return suite_of(first, second, third)


async def planned(flow, parameters=None, resumed=None, **options):
    plan, _ = await prepare(flow.definition, SITE, parameters or {}, RunOptions(**options), resumed)
    return [test.id for test in plan.tests]


async def test_only_failures_run_again_on_outputs_that_are_still_valid(prefect, tmp_path):
    flow, everything = chain(tmp_path), ["fetch", "convert", "train"]
    with pytest.raises(BadInput, match="no run"):
        await planned(flow, failed=True)
    night = await night_of(flow)
    output = night.results["convert"].output
    assert await planned(flow, failed=True) == await planned(flow, reuse=True) == ["train"]
    assert await planned(flow, {"only": "*"}, reuse=True) == ["train"]
    assert await planned(flow, {"only": ["fetch", "train"]}, reuse=True) == everything
    assert await planned(chain(tmp_path, fetch="echo edited"), failed=True) == everything
    assert await planned(chain(tmp_path, image="other"), failed=True) == everything
    Path(output, "ckpt").rename(tmp_path / "ckpt")
    assert await planned(flow, failed=True) == ["convert", "train"]
    shutil.move(tmp_path / "ckpt", output)
    [shared] = Path(output).parent.glob("shared-*")
    (shared / "data").touch()
    assert await planned(flow, failed=True) == everything
    (shared / "data").unlink()

    (tmp_path / "fixed").touch()
    again = await night_of(flow, failed=True)
    assert again.verdicts == {"train": "passed"}
    assert again.results["train"].reused["convert"].run_id == str(night.id)
    assert (tmp_path / "converted").read_text() == "\n"
    # A process that takes over keeps the run's choice, though the history has moved on.
    header = await RunRecord(SITE.output_root, str(again.id)).stored_header()
    assert await planned(flow, resumed=header, failed=True) == ["train"]
    nothing = await night_of(flow, failed=True)
    assert (nothing.state.is_completed(), nothing.results) == (True, {})


async def test_a_trial_is_reused_only_by_a_trial_and_is_never_the_latest_run(prefect):
    @suite(team="testing")
    def sample(keep: int = 1):  # its own, to which the built-in parameter yields
        yield Test(name="convert", run="true")
        yield Test(name="train", run=f"exit {keep}", needs=["convert"])

    assert (await night_of(sample, keep=0)).results["convert"].trial
    assert await planned(sample, {"keep": 2}, reuse=True) == ["train"]
    assert await planned(sample, reuse=True) == ["convert", "train"]
    with pytest.raises(BadInput, match="but for other trials"):
        await planned(sample, failed=True)


@pytest.mark.parametrize(
    ("parameters", "is_recorded"),
    [({}, True), ({"size": 2}, False), ({"image": "other"}, False), ({"typo": 1}, False)],
)
async def test_a_trial_that_cannot_start_is_not_recorded_as_the_night(parameters, is_recorded):
    @suite(team="testing")
    def sample(size: int = 1):
        yield Test(name="train", run="true", target="absent")

    planning = prepare(sample.definition, SITE, parameters)
    with pytest.raises(BadInput):
        await recording_failure(planning, sample.definition, SITE, parameters, RunOptions())
    assert bool(starts.of_suites(SITE).list()) == is_recorded


async def fails_in_its_steps(test):
    async with provisioned(test) as workload:
        outcome = await run_workload(workload)
        await validate_metrics(workload, outcome)
        raise AssertionError("not what was expected")


async def test_every_kind_of_failure_is_kept_and_nothing_else(prefect):
    checked = {"metrics": [LogPattern(r"loss (?P<loss>\d+)")], "checks": [Threshold("loss", at_most=1)]}
    tests = [Test(name="check", run="echo loss 2", **checked), Test(name="fine", run="true")]
    tests += [Test(name="steps", run="true", steps=fails_in_its_steps)]
    tests += [Test(name="hang", run="echo begun; sleep 600", stall_timeout=timedelta(seconds=1))]
    night = await night_of(suite_of(*tests), keep="1h")
    failed = {"check", "steps", "hang"}
    assert {id for id, result in night.results.items() if result.kept_until and result.enter} == failed
    site = SITE.model_copy(update={"janitor_grace": timedelta(0)})
    assert (await sweep(site, False)).removed == []
    assert {each.test_id for each in await site.backend("local").owned() if each.size} == failed
    # The next night does not take a kept test for one that is still running.
    tomorrow = night.results["fine"].date + timedelta(1)
    assert (await night_of(suite_of(*tests), only="check", date=tomorrow)).verdicts == {"check": "failed"}

    for each in kept_workloads(site).list().values():
        kept_workloads(site).put(each.name, each.model_copy(update={"until": each.since}))
    swept = await sweep(site, False)
    assert (len(swept.removed), swept.leaks) == (3, [])
    assert (await site.backend("local").owned(), kept_workloads(site).list()) == ([], {})


async def test_kept_hardware_counts_against_capacity_until_it_expires(prefect, tmp_path):
    (file := tmp_path / "small.py").write_text(
        "from seatrial import *\nsite = Site(name='small', targets={'local': Local(capacity=1)})"
    )
    flow = suite_of(Test(name="first", run="false"), Test(name="second", run="true", after=["first"]))
    results = (await asyncio.wait_for(night_of(flow, keep="2s", site=str(file)), 120)).results
    assert results["second"].started_at >= results["first"].kept_until


@pytest.mark.parametrize(
    ("text", "minutes"), [("30m", 30), (" 1H 30M ", 90), ("0.5h", 30), ("8h", 480), ("60s", 1)]
)
def test_keep_is_read_with_units(text, minutes):
    assert parse_keep(text) == timedelta(minutes=minutes)


@pytest.mark.parametrize("text", ["", "30", "0m", "-1h", "8h1s", "1d", "soon", "9" * 400 + "h"], ids=range(8))
def test_any_other_keep_is_refused(text):
    with pytest.raises(BadInput, match=r"with units|at most 8 hours"):
        parse_keep(text)


async def test_an_output_whose_file_was_replaced_is_not_reused(prefect, tmp_path):
    output = Path((await night_of(flow := chain(tmp_path))).results["convert"].output)
    (output / "ckpt").rename(output / "ckp2")
    assert await planned(flow, failed=True) == ["convert", "train"]


@pytest.mark.parametrize(
    ("script", "may_read"),
    [
        ('curl -o "$SEATRIAL_OUTPUT/data.tar.gz" http://127.0.0.1/data.tar.gz', False),
        ("cat sizes.txt", True),
        ("python -m anything", True),
        ("bash /app/convert.sh", True),
        ("make", True),
        ("echo building && cargo build", True),
        ("echo $(ninja)", True),
        ("cp -r . /out", True),
        ("./convert", True),
        ("cp $SEATRIAL_WORKDIR/x /out", True),
    ],
)
def test_what_a_workdir_may_change(script, may_read):
    assert may_read_workdir(Test(name="a", run=script), {"sizes.txt", "convert"}) == may_read


async def test_an_output_that_a_patch_may_change_is_not_reused(prefect, tmp_path):
    (tree := tmp_path / "tree").mkdir()
    (tree / "sizes.txt").write_text("patched")
    workdir = pack(tree, tmp_path / "tree.tar.gz", print)
    await night_of(flow := chain(tmp_path, fetch="cat sizes.txt || true"))
    assert await planned(flow, failed=True) == ["train"]
    assert await planned(flow, failed=True, workdir=workdir) == ["fetch", "convert", "train"]


async def test_reuse_reads_only_the_latest_passes_and_compares_each_once(tmp_path, monkeypatch):
    ids = [[f"t{level}{side}" for side in "ab"] for level in range(40)]
    tests = [Test(name=id, run="true", needs=needs) for needs, own in pairwise([[], *ids]) for id in own]
    record, history, today = RunRecord(SITE.output_root, "run"), SITE.open_history(), clock.today()
    for test in tests:
        result, workload = result_of(test.id, date=today), workload_of(test, tmp_path)
        await record.save(
            Entry(workload=workload, round=1, result=result, output_files=output_files(workload.output))
        )
        history.record(result)
    spans, scan = [], History.scan
    monkeypatch.setattr(
        History, "scan", lambda self, **query: spans.append(query["since"]) or scan(self, **query)
    )
    assert await planned(suite_of(*tests, Test(name="last", run="true", needs=ids[-1])), reuse=True) == [
        "last"
    ]
    assert spans == [today - timedelta(3)]


async def test_old_outputs_go_unless_a_baseline_a_reuse_or_a_retry_needs_them(prefect, tmp_path):
    def sample(code):
        convert = Test(name="convert", run='echo > "$SEATRIAL_OUTPUT/ckpt"')
        return suite_of(convert, Test(name="train", run=f"echo log; exit {code}", needs=[convert]))

    red, green, latest_red, latest = [(await night_of(sample(code))).results for code in (1, 0, 1, 0)]
    site = SITE.model_copy(update={"output_retention": timedelta(7)})
    assert (await sweep(site, False)).removed == []
    clock.current.set(clock.SYSTEM._replace(now=lambda: clock.SYSTEM.now() + timedelta(8)))
    assert len((await sweep(site, True)).removed) == len((await sweep(site, False)).removed) == 3
    gone = [red["train"], *green.values()]
    for result in [*red.values(), *green.values(), *latest_red.values(), *latest.values()]:
        assert Path(result.output).exists() == (result not in gone) and result_file(result.output).exists()
    assert not Path(red["train"].log).exists()
    assert await planned(sample(0), reuse=True) == ["train"]
