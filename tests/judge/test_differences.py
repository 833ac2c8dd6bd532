from datetime import UTC, date, datetime

from seatrial import Result
from seatrial.judge.differences import in_chain, since_last_pass


def night(day, verdict="passed", **fields):
    same = {"id": "t", "image": "gcr.io/p/i:1@sha256:aa", "definition": "d", "target": "a", "placement": "p"}
    when = {"date": date(2026, 1, day), "ended_at": datetime.now(UTC)}
    return Result(suite="s", run_id="r", verdict=verdict, headline="", **when, **same | fields)


def test_what_changed_since_the_last_pass():
    past = [night(1, definition="older"), night(2), night(3, "failed", definition="new")]
    tonight = night(4, "failed", image="gcr.io/p/i:2@sha256:bb", definition="new", placement="moved")
    assert since_last_pass(tonight, past) == [
        "changed since its last pass, on 2026-01-02: the image (i:1@aa → i:2@bb); the test's definition; "
        "the target's settings"
    ]
    assert "are the same" in since_last_pass(night(4, "failed", image="gcr.io/p/i:2@sha256:aa"), past)[0]
    assert "not recorded" in since_last_pass(tonight, [night(1, definition=None)])[0]
    assert since_last_pass(tonight, past[2:]) == []


def test_what_a_pair_means():
    stable = night(1, "failed", image="stable")
    assert "this image's dependencies" in in_chain(stable, [night(1)])[0]
    assert "what they share" in in_chain(stable, [night(1, "failed")])[0]
    assert in_chain(stable, [night(1, "error"), night(1, image="stable")]) == []
