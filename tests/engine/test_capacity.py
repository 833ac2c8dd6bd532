"""The queue for hardware."""

import asyncio
from datetime import UTC, datetime, timedelta

from prefect.client.schemas.actions import GlobalConcurrencyLimitCreate

from seatrial import Site, Test
from seatrial.backends.base import Resource
from seatrial.engine.capacity import lock_name, reason_to_wait
from seatrial.orchestration import locks
from seatrial.records.live import LiveRun, LiveTest, Ticket, runs
from seatrial.records.run_record import Entry
from tests.backends.contract import Gate, until
from tests.engine.running import logged, night_of, run_tests, suite_of
from tests.helpers import workload_of

NOW = datetime.now(UTC)


def ticket(size, waited):
    return Ticket(size=size, since=NOW - timedelta(minutes=waited))


def run_with(suite, ticket, silent=0, target="local"):
    tests = {"t": LiveTest(state="queued", target=target, since=NOW, ticket=ticket)}
    fields = {"round": 1, "trial": False, "machine": "elsewhere", "pid": 1, "tests": tests}
    return LiveRun(suite=suite, run_id=suite, renewed=datetime.now(UTC) - timedelta(minutes=silent), **fields)


def holding(size):
    return [Resource.of(workload_of(Test(name="live", run="true", replicas=size), "/out"))]


def test_a_small_test_passes_a_large_one_only_if_both_fit():
    large, small = ticket(8, waited=2), ticket(1, waited=1)
    assert reason_to_wait(small, "local", [run_with("large", large)], holding(4), 8) == (
        "needs 1, and 4 of 8 are free; held by sample/live; behind large/t"
    )
    assert reason_to_wait(large, "local", [run_with("small", small)], [], 8) is None
    assert reason_to_wait(small, "local", [run_with("large", large)], holding(4), 13) is None


def test_the_ticket_of_a_dead_run_or_for_another_target_holds_nobody_up():
    others = [run_with("dead", ticket(8, waited=9), silent=4), run_with("far", ticket(8, 9), target="other")]
    assert reason_to_wait(ticket(8, waited=1), "local", others, [], 8) is None


async def test_suites_take_turns_and_waiting_uses_no_clock(prefect, tmp_path, monkeypatch):
    site = tmp_path / "site.py"
    site.write_text("from seatrial import *\nsite = Site(name='turns', targets={'local': Local(capacity=2)})")
    # As a flow that was killed while it held the guard leaves it.
    guard = GlobalConcurrencyLimitCreate(name=lock_name("turns", "local"), limit=1, active_slots=1)
    prefect.create_global_concurrency_limit(guard)
    monkeypatch.setattr(locks, "STUCK_SECONDS", 0.5)
    gate, ledger, news = Gate(tmp_path / "gate"), tmp_path / "ledger", []

    def tests(name, count):
        script = f"""[ $SEATRIAL_HOST_INDEX = 0 ] || exit 0
        echo {name} >> {ledger}; {gate.wait}; sleep 0.2; echo end >> {ledger}"""
        return suite_of(*(Test(name=f"{name}{n}", run=script, replicas=2) for n in range(count)), name=name)

    def waits(id, words):
        return any(each.id.startswith(id) and words in each.detail for each in news)

    many = asyncio.create_task(night_of(tests("many", 4), news, site=str(site)))
    await until(lambda: waits("many", "held by many/"), "the large suite to queue")
    few = asyncio.create_task(night_of(tests("few", 1), news, site=str(site)))
    await until(lambda: waits("few", "behind many/"), "the small suite to queue")
    published = runs(Site(name="turns")).list
    await until(
        lambda: sum(bool(t.ticket) for run in published().values() for t in run.tests.values()) == 2,
        "both tickets",
    )
    opened = datetime.now(UTC)
    gate.open()
    assert all(night.state.is_completed() for night in await asyncio.gather(many, few))
    await until(
        lambda: any("held by" in line for line in logged(prefect, many.result().id)), "Prefect to hear"
    )
    assert ledger.read_text().split()[0::2] == ["many", "many", "few", "many", "many"]
    assert ledger.read_text().split()[1::2] == ["end"] * 5
    [record] = tmp_path.glob("home/output/records/*/tests/few0.json")
    assert Entry.model_validate_json(record.read_text()).workload.created_at > opened
    assert prefect.read_global_concurrency_limit_by_name(guard.name).active_slots == 0


def test_a_malformed_ticket_is_passed_over(prefect, tmp_path, home):
    site = tmp_path / "site.py"
    site.write_text("from seatrial import *\nsite = Site(name='torn', targets={'local': Local(capacity=1)})")
    queue = home / "output/records/live/torn"
    queue.mkdir(parents=True)
    (queue / "cut.json").write_text('{"run_id": ')
    (queue / "naive.json").write_text(
        run_with("other", ticket(1, waited=1)).model_dump_json().replace("Z", "")
    )
    assert run_tests(Test(name="a", run="true"), site=str(site)).verdicts == {"a": "passed"}
