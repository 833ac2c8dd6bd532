"""Bisection through the real engine."""

import asyncio
import datetime as dt

import pytest
from prefect.flow_engine import run_flow_async
from prefect.states import AwaitingRetry

from seatrial import Site, Test, bisect, clock
from seatrial.engine.images import Images
from seatrial.flows.bisect import _conclusion
from seatrial.orchestration import restarts
from seatrial.plan.bisect import Bisection, Question
from seatrial.spec.errors import InfraError
from seatrial.spec.result import Measurement
from tests.backends.contract import Gate, until
from tests.cli.helpers import finish, start, write_suite
from tests.engine.running import processes_of
from tests.engine.test_images import IMAGE, site, tokens  # noqa: F401
from tests.judge.nights import night

# As the scripts count them: the days of January 2026.
DAY = "day=$((10#${SEATRIAL_DATE##*-}))"


def day(number):
    return dt.date(2026, 1, number)


@pytest.fixture
def sample(prefect, tmp_path, monkeypatch):
    """Writes a suite whose test `train` runs the script. Gives a function that lists the days it ran."""
    monkeypatch.chdir(tmp_path)
    # The days are fixed, so the history is read back to them however long ago they are.
    monkeypatch.setitem(bisect.fn.__globals__, "MAX_DAYS", (clock.today() - day(1)).days + 60)
    ledger = tmp_path / "ledger"
    ledger.touch()

    def write(script, fields="", before=""):
        run = f"{DAY}; echo $day >> {ledger}; {script}"
        write_suite(
            tmp_path, f"{before}\nyield Test(name='train', image='i:{{date}}', run={run!r}, {fields})"
        )
        return lambda: [int(line) for line in ledger.read_text().split()]

    return write


async def search(**parameters):
    return await bisect(**{"suite": "sample", "test": "train"} | parameters, return_state=True)


def history():
    return Site(name="embedded").open_history()


async def test_a_planted_failure_is_found_in_nine_runs_and_no_search_repeats_them(sample):
    ran = sample("[ $day -lt 12 ]")
    history().record(night(0, []))
    history().record(night(30, [], verdict="failed", cause="code"))
    state = await search()
    assert state.is_completed(), state.message
    assert state.message.startswith("The first bad image is of 2026-01-12, i:2026-01-12: ")
    days = ran()
    assert days[:2] == [31, 1]
    assert len(days) <= 9 and days[-2:] == [12, 11]
    assert [r.trial for r in history().read(since=day(1))].count(True) == len(days)
    assert len(history().read(since=day(1), ids=["train"])) == 2

    assert (await search()).message == state.message
    wrong = await search(good=day(12), bad=day(31))
    assert wrong.is_failed()
    assert wrong.message.startswith("It does not reproduce: 2026-01-12 is bad now")
    assert ran() == days


async def test_bad_input_takes_no_hardware(sample):
    ran = sample("true", before="yield Test(name='fixed', run='true', image='i:1')")
    for parameters, words in [
        ({"test": "trian"}, "did you mean 'train'"),
        ({"test": "fixed"}, "holds no {date}"),
        ({"metric": "speed"}, "reads no metrics"),
        ({}, "holds no failure"),
    ]:
        state = await search(**parameters)
        assert (state.is_failed(), words in state.message) == (True, True), state.message
    assert ran() == []


async def test_an_error_gives_a_range_and_a_repeat_tries_only_that_day(sample, monkeypatch):
    ran, image_for, outage = sample("[ $day -lt 2 ]"), Images.pinned, [day(2)]

    async def unreliable(images, test):
        if images._record.header.date in outage:
            outage.clear()
            raise InfraError("no route", "network")
        return await image_for(images, test)

    monkeypatch.setattr(Images, "pinned", unreliable)
    first = await search(good=day(1), bad=day(3))
    assert first.is_failed()
    assert "one of 2026-01-02 to 2026-01-03" in first.message
    assert "no route" in first.message
    assert "is of 2026-01-02" in (await search(good=day(1), bad=day(3))).message
    assert ran() == [3, 1, 3, 1, 2, 2]


@pytest.mark.slow
async def test_retry_tries_a_day_again_although_the_search_was_cut_short(sample, monkeypatch, prefect):
    ran, image_for = sample("[ $day -lt 2 ]"), Images.pinned

    async def unreliable(images, test):
        if images._record.header.date == day(2):
            raise InfraError("no route", "network")
        return await image_for(images, test)

    def cut_short(*_):
        raise InfraError("no storage")

    parameters = {"suite": "sample", "test": "train", "good": day(1), "bad": day(3)}
    with monkeypatch.context() as faults:
        faults.setattr(Images, "pinned", unreliable)
        faults.setitem(bisect.fn.__globals__, "_conclusion", cut_short)
        run_id = (await search(**parameters)).state_details.flow_run_id
    prefect.set_flow_run_state(run_id, AwaitingRetry(), force=True)
    state = await run_flow_async(bisect, prefect.read_flow_run(run_id), parameters, return_type="state")
    assert "is of 2026-01-02" in state.message
    assert ran() == [3, 1, 3, 1, 2, 2]


@pytest.mark.slow
@pytest.mark.parametrize("known", [True, False])
@pytest.mark.long
async def test_a_planted_shift_is_found_in_few_runs(sample, known):
    fields = (
        r"""metrics=[LogPattern(r'speed: (?P<speed>\d+)')], checks=[NoRegression('speed', better='higher')]"""
    )
    ran = sample("echo speed: $((day < 23 ? 100 + day % 2 : 80 + day % 2))", fields)
    for number in [*range(-15, 1), *range(30, 36)] if known else ():
        history().record(night(number, [Measurement(metric="speed", value=100 if number < 22 else 80)]))
    state = await search(metric="speed", **{} if known else {"good": day(1), "bad": day(31)})
    assert state.message.startswith("The first bad image is of 2026-01-23, i:2026-01-23: speed is 81.")
    assert len(ran()) <= (9 if known else 13)
    flat = await search(metric="speed", good=day(23), bad=day(31))
    assert flat.message.startswith("It does not reproduce")


@pytest.mark.slow
async def test_each_day_brings_what_the_test_needs(sample):
    before = "yield Test(name='data', run='echo $SEATRIAL_DATE > ${SEATRIAL_OUTPUT}day')"
    sample('[ "$(cat ${SEATRIAL_NEEDS}day)" = 2026-01-01 ]', "needs=['data']", before)
    assert "is of 2026-01-02" in (await search(good=day(1), bad=day(2))).message


@pytest.mark.slow
async def test_a_stopped_search_leaves_nothing_running_and_goes_on(sample, tmp_path):
    gate = Gate(tmp_path / "gate")
    ran = sample(f"[ $day = 2 ] && {{ {gate.wait}; }}; [ $day -lt 2 ]")
    task = asyncio.create_task(search(good=day(1), bad=day(3)))
    await until(lambda: 2 in ran(), "the third day")
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
    assert not processes_of(tmp_path)
    gate.open()
    assert "is of 2026-01-02" in (await search(good=day(1), bad=day(3))).message
    assert ran() == [3, 1, 2, 2, 2, 1]


@pytest.mark.slow
async def test_after_an_eviction_it_follows_the_same_workload(sample, tmp_path, monkeypatch, prefect):
    async def evicted(flow_run):
        seen.append(flow_run.id)
        return True

    gate, seen = Gate(tmp_path / "gate"), []
    monkeypatch.setattr(restarts, "is_evicted", evicted)
    ran = sample(f"[ $day = 2 ] && {{ {gate.wait}; }}; [ $day -lt 2 ]")
    parameters = {"suite": "sample", "test": "train", "good": day(1), "bad": day(3)}
    task = asyncio.create_task(search(**parameters))
    await until(lambda: 2 in ran(), "the third day")
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
    gate.open()
    prefect.set_flow_run_state(seen[0], AwaitingRetry(), force=True)
    state = await run_flow_async(bisect, prefect.read_flow_run(seen[0]), parameters, return_type="state")
    assert "is of 2026-01-02" in state.message
    assert ran() == [3, 1, 2, 2, 1]


@pytest.mark.slow
async def test_a_missing_image_is_not_waited_for(site, registry, cluster, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KUBECONFIG", str(cluster.kubeconfig_file))
    cluster.add_nodes("v4-8")
    cluster.add_image(IMAGE)
    good, _, bad = (dt.datetime.now(dt.UTC).date() - dt.timedelta(ago) for ago in (2, 1, 0))
    registry.push(f"{IMAGE}:{good}")
    digest = registry.push(f"{IMAGE}:{bad}")
    where = f"target='gke', accelerator='v4-8', image='{IMAGE}:{{date}}'"
    write_suite(tmp_path, f"yield Test(name='t', id='train', run='[ $SEATRIAL_DATE = {good} ]', {where})")
    gke = f"GkeCluster(project='p', location='l', name='c', in_cluster=True, namespace={cluster.namespace!r})"
    state = await search(good=good, bad=bad, site=site(f"{{'gke': {gke}}}"))
    assert state.message.startswith(f"The first bad image is of {bad}, {IMAGE}:{bad}@{digest}")
    assert "have no image" in state.message
    assert not cluster.list("JobSet")


@pytest.mark.slow
def test_the_command(sample, tmp_path):
    sample("[ $day -lt 2 ]")
    command = ("bisect", "sample", "train", "--good", "2026-01-01")
    refused = finish(start(tmp_path, *command, "--bad", "2025-01-01"))
    assert (refused["status"], "must come before" in refused["err"]) == (2, True)
    found = finish(start(tmp_path, *command, "--bad", "2026-01-03"))
    assert found["status"] == 0, found
    assert found["out"].splitlines()[-1].startswith("The first bad image is of 2026-01-02")


def test_an_image_that_ran_and_broke_is_not_taken_for_a_missing_one():
    question, test = Question(good=day(1), bad=day(3)), Test(name="train", run="true", image="i:{date}")
    search = Bisection(days := question.days)
    search.votes = dict(zip(days, (["good"], ["skipped"], ["bad"]), strict=True))

    def answer(**middle):
        results = {days[1]: night(1, [], cause="image", **middle), days[2]: night(2, [])}
        return _conclusion(question, search, results, test, None)

    assert answer(verdict="error").is_completed()
    assert "is one of 2026-01-02 to 2026-01-03" in answer(verdict="failed", exit_code=1).message
