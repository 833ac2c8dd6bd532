"""A person presses Retry after the suite was edited."""

import datetime as dt

import pytest
from prefect import states
from prefect.flow_engine import run_flow_async

from seatrial import LogPattern, SameAs, Site, Test, Threshold, tasks
from seatrial.engine.progress import on_progress
from seatrial.engine.validate import validate
from seatrial.spec.errors import InfraError
from tests.engine.running import night_of, suite_of
from tests.engine.test_steps import usual


async def again(prefect, id, *tests, after=None):
    """Runs the same flow run with these tests, and gives its state and results."""
    news = []
    on_progress.set(news.append)
    for state in filter(None, [after, states.AwaitingRetry()]):
        prefect.set_flow_run_state(id, state, force=True)
    state = await run_flow_async(suite_of(*tests), prefect.read_flow_run(id), {}, return_type="state")
    return state, {each.id: each.result for each in news if each.result}


@pytest.mark.slow
async def test_retry_runs_or_judges_again_what_was_edited(prefect, tmp_path):
    ran, stepped = tmp_path / "ran", []

    def test(name, script="", loss=2, at_most=3, **fields):
        fields = {"checks": [Threshold("loss", at_most=at_most)]} | fields
        run = f"echo {name} >> {ran}; echo loss {loss}; {script}"
        return Test(name=name, run=run, metrics=[LogPattern(r"loss (?P<loss>\S+)")], **fields)

    async def counted(test):
        stepped.append(test.id)
        return await usual(test)

    shaky = test("shaky", f"! mkdir {tmp_path}/mark || exit 1")
    user, twin = test("user", needs=["source"]), test("twin", checks=[SameAs("source", "loss")])
    first = await night_of(
        suite_of(
            *(test(name) for name in ("relabelled", "broken", "tightened", "source")),
            test("mended", "exit 1"),
            test("loosened", at_most=1),
            test("new-steps", steps=usual),
            test("new-check", steps=counted, checks=[lambda evidence: True]),
            shaky,
            user,
            twin,
        )
    )
    ran.write_text("")
    state, results = await again(
        prefect,
        first.id,
        test("relabelled", owner="another team"),
        test("broken", "exit 1"),
        test("tightened", at_most=1),
        test("source", loss=2.5),
        test("mended"),
        test("loosened"),
        test("new-steps", steps=counted),
        test("new-check", steps=counted, checks=[lambda evidence: False]),
        shaky,
        user,
        twin,
    )
    assert sorted(ran.read_text().split()) == ["broken", "mended", "new-steps", "shaky", "source", "user"]
    assert stepped == ["new-check", "new-steps"]
    failed = sorted(id for id, result in results.items() if not result.passed)
    assert state.is_failed() and failed == ["broken", "new-check", "tightened", "twin"]
    assert [id for id, result in results.items() if result.flaky] == ["shaky"]
    stored = Site(name="embedded").open_history().read(since=dt.date.min)
    assert sorted(result.id for result in stored if not result.passed) == failed


async def test_an_attempt_that_was_never_judged_does_not_outlast_an_edit(prefect, monkeypatch):
    async def unreadable(run, entry, outcome):
        if entry.workload.test.id != "source":
            raise InfraError("its metrics cannot be read")
        return await validate(run, entry, outcome)

    async def refuses_the_edit(test):
        assert test.run == "true"
        return await usual(test)

    source = Test(name="source", run='touch "$SEATRIAL_OUTPUT/old"')
    user = Test(name="user", run='test -e "$SEATRIAL_NEEDS/old"', needs=["source"])
    stepped = Test(name="stepped", run="true", steps=refuses_the_edit)
    id = (await night_of(suite_of(source, user, stepped))).id
    user, stepped = (test.replace(checks=[lambda evidence: True]) for test in (user, stepped))
    with monkeypatch.context() as patch:
        patch.setattr(tasks, "validate", unreadable)
        await again(prefect, id, source, user, stepped)
    _, results = await again(prefect, id, source.replace(run="true"), user, stepped.replace(run=":"))
    verdicts = {id: result.verdict for id, result in results.items()}
    assert verdicts == {"source": "passed", "user": "failed", "stepped": "failed"}


async def test_a_crash_reruns_nothing_whatever_was_edited(prefect, tmp_path):
    old = Test(name="a", run=f"echo >> {tmp_path}/ran")
    id = prefect.create_flow_run(suite_of(old)).id
    await run_flow_async(suite_of(old), prefect.read_flow_run(id), {})
    await again(prefect, id, old)  # a Retry, which finds it unchanged
    prefect.set_flow_run_state(id, states.Running(), force=True)
    _, results = await again(prefect, id, old.replace(run="exit 1"), after=states.Crashed())
    assert results["a"].passed and (tmp_path / "ran").read_text() == "\n"
