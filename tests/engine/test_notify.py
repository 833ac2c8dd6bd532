"""What a team is told, at a real webhook."""

import asyncio
import datetime as dt
from pathlib import Path
from uuid import uuid4

import pytest
from prefect import flow
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.schedules import CronSchedule

from seatrial import Site, Test, digest, run_test
from seatrial.flows.digest import find_missed_suites, suite_tag
from seatrial.flows.janitor import sweep
from seatrial.report import notify
from seatrial.spec.errors import InfraError
from seatrial.spec.result import CheckResult
from tests.engine.running import run_flow, run_tests
from tests.engine.webhook import TOKEN, webhook
from tests.helpers import SCHEDULES, workload_of
from tests.judge.nights import night

FAILED = {"verdict": "failed", "cause": "code", "blame": "test"}
ERROR = {"verdict": "error", "cause": "network", "blame": "infra"}


@pytest.fixture
def hook(prefect, tmp_path):
    with webhook(tmp_path) as hook:
        yield hook


def tell(hook, *results, team="testing", leaks=()):
    asyncio.run(notify.of_suite(hook.site, team, results, leaks))
    return "\n".join(hook.take())


def test_only_a_change_is_told_and_once(hook):
    story = [
        (0, {}, ""),
        (1, FAILED | {"trial": True}, ""),
        (1, FAILED, "1 newly failing"),
        (1, FAILED, ""),  # a Retry
        (2, ERROR, "1 could not run"),
        (3, ERROR, ""),
        (4, FAILED, ""),
        (5, {"verdict": "skipped"}, ""),
        (6, {}, "1 recovered"),
        (4, FAILED, ""),  # a Retry of an old night
        (7, FAILED | {"quarantine": "known"}, ""),
        (8, FAILED, "1 newly failing"),
    ]
    told = [tell(hook, night(number, [], **fields)) for number, fields, _ in story]
    assert [message.partition("\n")[0].partition(": ")[2] for message in told] == [gist for *_, gist in story]
    assert not tell(hook, night(9, []), team="another")


def test_a_run_with_a_mistyped_date_silences_no_later_night(hook):
    assert not tell(hook, night(0, [], date=dt.date(2926, 1, 1)))
    assert "1 newly failing" in tell(hook, night(1, [], **FAILED))


def test_a_suspect_pass_is_no_recovery(hook):
    suspect = CheckResult(metric="speed", passed=True, message="", suspect=True)
    assert tell(hook, night(0, [], **FAILED))
    assert not tell(hook, night(1, [], [suspect]))
    assert not tell(hook, night(2, [], **FAILED))


def test_two_runs_that_end_together_keep_each_others_news(hook):
    async def together(number):
        runs = ([night(number, [], id=id, **FAILED)] for id in "ab")
        await asyncio.gather(*(notify.of_suite(hook.site, "testing", results) for results in runs))
        return len(hook.take())

    assert (asyncio.run(together(0)), asyncio.run(together(1))) == (2, 0)


def test_one_message_has_the_changes_the_link_and_an_outage_as_one_line(hook):
    broken = night(
        0, [], **FAILED, changes=["changed since its last pass: the image"], link="http://127.0.0.1/runs/1"
    )
    message = tell(hook, broken, *(night(0, [], id=f"t{n}", **ERROR) for n in range(40)))
    assert message.count("\n- ") == 2
    assert "40 tests" in message
    assert "\n  Changed since its last pass: the image\n  http://127.0.0.1/runs/1" in message


def test_markup_and_mentions_stay_text(hook):
    name = "<!channel> @everyone `[a](b)` <b> {{token}}"
    message = tell(hook, night(0, [], id=name, headline=name, changes=[name], **FAILED))
    assert not [live for live in ("<!", "@everyone", "<b", "{{", TOKEN) if live in message]
    assert message.count("`") == 6
    assert message.count("[a](b)") == 3


def test_trouble_changes_no_verdict_is_not_silent_and_loses_no_news(hook):
    tell(hook, night(-400, [], suite="sample", id="fine", **FAILED))
    hook.status = 500
    state = run_tests(Test(name="fine", run="true"), site=hook.file).state
    assert state.is_completed()
    assert "could not notify the team" in state.message
    assert "HTTP 500" in state.message
    assert TOKEN not in state.message
    hook.status = 200
    assert "1 recovered" in tell(hook, night(0, [], suite="sample", id="fine"))


def test_a_missing_block_is_named(prefect):
    site = Site(name="any", notify={"*": "slack-webhook/absent"})
    with pytest.raises(InfraError, match="'slack-webhook/absent' does not load"):
        asyncio.run(notify.of_suite(site, "team", [night(0, [], **FAILED)]))


def test_a_leak_is_told_once(hook, home):
    passed = night(0, [], suite="sample")
    assert "1 not deleted" in tell(hook, passed, leaks=["stuck"])
    assert not tell(hook, passed, leaks=["stuck"])
    old = {"site": hook.site.name, "created_at": dt.datetime.now(dt.UTC) - dt.timedelta(days=1)}
    workload = workload_of(Test(name="left", run="sleep 30"), home / "output", **old)
    asyncio.run(hook.site.backend("local").provision(workload, {}))
    for dry_run in (True, False, False):
        assert not asyncio.run(sweep(hook.site, dry_run)).problems
    [message] = hook.take()
    assert f"the janitor removed {workload.name}" in message


def test_a_suite_that_did_not_run_is_told_once_until_it_runs_again(hook, prefect):
    suite, now = uuid4().hex, dt.datetime.now(dt.UTC)
    yearly = DeploymentScheduleCreate(schedule=CronSchedule(cron="0 4 1 1 *"))
    tags = [suite_tag(hook.site.name), "testing"]
    prefect.create_deployment(prefect.create_flow_from_name(suite), "any", schedules=[yearly], tags=tags)

    def morning(years):
        missed, problems = asyncio.run(find_missed_suites(hook.site, now + dt.timedelta(367 * years)))
        assert not problems
        return missed, [message.splitlines()[0] for message in hook.take()]

    assert morning(0) == ([], [])
    assert morning(1) == ([suite], [f"{suite} did not run"])
    assert morning(2) == ([suite], [])
    ran = now + dt.timedelta(367 * 3)
    hook.site.open_history().record(night(0, [], suite=suite, date=ran.date(), ended_at=ran))
    assert morning(3) == ([], [])
    assert morning(4) == ([suite], [f"{suite} did not run"])


def test_every_kind_of_schedule_is_checked(hook, prefect):
    suites = {uuid4().hex: schedule for schedule in SCHEDULES}
    for suite, schedule in suites.items():
        flow_id, tags = prefect.create_flow_from_name(suite), [suite_tag(hook.site.name)]
        prefect.create_deployment(
            flow_id, "any", schedules=[DeploymentScheduleCreate(schedule=schedule)], tags=tags
        )
    later = dt.datetime.now(dt.UTC) + dt.timedelta(3)
    assert asyncio.run(find_missed_suites(hook.site, later)) == (sorted(suites), [])


def test_the_digest_publishes_the_report(hook, prefect):
    today = dt.datetime.now(dt.UTC).date()
    hook.site.open_history().record(night(0, [], date=today, headline="the loss rose", **FAILED))
    state = run_flow(digest, site=hook.file).state
    assert state.is_completed(), state.message
    [report] = Path(hook.site.output_root).rglob("*.html")
    assert "the loss rose" in report.read_text()
    [link] = [a for a in prefect.read_artifacts() if a.flow_run_id == state.state_details.flow_run_id]
    assert f"    {report}\n" in link.data
    assert link.description.strip("`") in state.message


def test_a_plain_flow_notifies_the_default_team(hook, prefect, tmp_path):
    site = tmp_path / "default_team.py"
    site.write_text(
        f"from seatrial import Site\nsite = Site(name='plain', notify={{'*': {hook.site.notify['testing']!r}}})"
    )

    @flow
    async def plain():
        await run_test(Test(name="red", run="exit 3"), str(site))

    assert asyncio.run(plain(return_state=True)).is_failed()
    [message] = hook.take()
    assert "1 newly failing" in message and "exited 3" in message
