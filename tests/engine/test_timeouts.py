"""The three timeouts, by the backend's time, and the verdicts that follow."""

from datetime import UTC, datetime, timedelta

import pytest

from seatrial import Site, Test
from seatrial.engine.timeouts import Timeouts
from seatrial.judge.verdict import decide
from seatrial.records.silences import add_pass, learnt_limit
from seatrial.spec.events import HostExit, Interrupted, Output, Started, Tick, Waiting
from seatrial.spec.stall import StallLimit
from seatrial.testing.contract import workload_of

MINUTE = timedelta(minutes=1)
TEST = Test(name="t", run="true", timeout=60 * MINUTE, queue_timeout=300 * MINUTE, stall_timeout=40 * MINUTE)
LEARNT = StallLimit(limit=15 * MINUTE, learnt_from=2 * MINUTE)  # which the test's own overrides


def at(minutes):
    return datetime(2020, 1, 1, tzinfo=UTC) + minutes * MINUTE


def said(minutes):
    return Output(at(minutes), "host-0", b"x", "")


def reported(minutes, report=b"packages 1 a==1"):
    return Output(at(minutes), "host-0", b"\x1eseatrial %s\n" % report, "")


def exited(minutes, code=0, host=0, reason=None):
    return HostExit(at(minutes), host, "host-0", code, reason=reason)


STORIES = {
    "waiting is not running": (
        [Tick(at(299)), Started(at(299), 1), Tick(at(330)), exited(331)],
        "passed in 32 min",
    ),
    "the queue runs out": ([Waiting(at(0), "no quota"), Tick(at(301))], "not started after 5 h: no quota"),
    "a restart queues anew": (
        [Started(at(1), 1), Waiting(at(9), ""), Tick(at(305)), Started(at(306), 1), exited(307)],
        "passed in 1 min",
    ),
    "a late replay is no timeout": ([Started(at(0), 1), exited(30), Tick(at(900))], "passed in 30 min"),
    "an unwatched overrun is one": ([Started(at(0), 1), exited(61)], "timed out after 1 h"),
    "exit 0 on being ended": ([Started(at(0), 1), exited(60, reason="deadline")], "timed out after 1 h"),
    "output feeds the stall clock": (
        [Started(at(0), 1), said(30), Tick(at(59)), Tick(at(61))],
        "timed out after 1 h",
    ),
    "silence": ([Started(at(0), 1), said(5), Tick(at(46))], "silent for 40 min"),
    "start-up has longer": ([Started(at(0), 1), reported(0), Tick(at(50)), exited(51)], "passed in 51 min"),
    "so has that after setup": (
        [Started(at(0), 1), said(1), reported(2, b"run "), Tick(at(50)), exited(51)],
        "passed in 51 min",
    ),
    "and that after a restart": (
        [Started(at(0), 1), said(1), Waiting(at(2), ""), Started(at(3), 1), Tick(at(50)), exited(51)],
        "passed in 48 min",
    ),
    "a host is missing": ([Started(at(0), 2), exited(5)], "only 1 of 2 hosts were seen to finish"),
    "not the echo": ([Started(at(0), 2), exited(5, 143, 0, "stopped"), exited(5, 3, 1)], "host 1: exited 3"),
    "preempted": (
        [Started(at(0), 1), exited(5, 143), Interrupted(at(5), "preempted", "taken", True)],
        "taken",
    ),
}


@pytest.mark.parametrize(("events", "headline"), STORIES.values(), ids=STORIES)
def test_story(events, headline):
    timeouts = Timeouts(TEST, at(0), LEARNT)
    for event in events:
        assert not timeouts.is_over
        timeouts.observe(event)
    ruling = decide(TEST, timeouts.outcome(), [], [], None)
    assert ruling.headline == headline
    assert (ruling.verdict == "passed") == headline.startswith("passed")


@pytest.mark.parametrize(
    ("stall", "headline"),
    [
        (2 * MINUTE, "silent for 10 min before its first line"),
        (
            None,
            "silent for 15 min, a limit learnt from its last 10 passes, which were silent for 2 min at most",
        ),
    ],
)
def test_a_stall_says_where_its_limit_came_from(stall, headline):
    test = TEST.replace(stall_timeout=stall)
    timeouts = Timeouts(test, at(0), LEARNT)
    for event in (Started(at(0), 1), Tick(at(9)), Tick(at(16))):
        assert not timeouts.is_over
        timeouts.observe(event)
    assert decide(test, timeouts.outcome(), [], [], None).headline == headline


@pytest.mark.parametrize(("lines", "end"), [([7, 8], 9), ([1, 8], 9), ([1, 2], 9)])
def test_the_longest_silence_may_be_the_first_or_the_last(lines, end):
    timeouts = Timeouts(TEST, at(0))
    for event in (Started(at(0), 1), *map(said, lines), exited(end)):
        timeouts.observe(event)
    assert timeouts.outcome().longest_silence == 7 * MINUTE


def test_ten_passes_of_one_definition_give_a_limit(tmp_path):
    site, test = Site(name="a", output=str(tmp_path)), Test(name="t", run="true")

    def limit_after(*minutes):
        for each in minutes:
            workload = workload_of(test, tmp_path)
            for _ in range(2):  # as when it is judged again
                add_pass(site, workload, each * MINUTE)
        stall = learnt_limit(site, "sample", test)
        return stall and stall.limit / MINUTE

    assert [limit_after(4, *[1] * 8), limit_after(1), limit_after(1)] == [None, 20, 15]
    for change in ({"run": "make"}, {"target": "other"}, {"learn_stall_timeout": False}):
        assert learnt_limit(site, "sample", test.replace(**change)) is None
    assert learnt_limit(site.model_copy(update={"learn_stall_timeout": False}), "sample", test) is None
