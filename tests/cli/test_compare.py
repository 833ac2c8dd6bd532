from datetime import UTC, datetime, timedelta

import pytest

from seatrial import LogPattern, Site, Test, Threshold
from seatrial.report.compare import rows
from tests.cli.helpers import strict_json
from tests.engine.running import run_flow, suite_of
from tests.report.helpers import result_of


def test_nothing_is_said_to_differ_from_a_night_that_xlml_recorded(seatrial):
    now, history = datetime.now(UTC), Site(name="embedded").open_history()
    before = now - timedelta(1)
    history.record(result_of("train", run_id="xlml", date=before.date(), ended_at=before))
    ours = {"definition": "a", "image": "trainer:1", "target": "v4", "code_version": "1+a"}
    history.record(result_of("train", "failed", date=now.date(), ended_at=now, **ours))
    document = strict_json(seatrial("compare", "train", "--json")[1])
    assert document["changes"] == [f"what ran on {before.date()} was not recorded"]


def test_durations_that_read_the_same_show_no_change():
    start = datetime.now(UTC)
    runs = [result_of("t", started_at=start, ended_at=start + timedelta(seconds=s)) for s in (0.1, 0.2, 2)]
    assert [row["change"] for run in runs[1:] for row in rows(runs[0], run) if row[""] == "duration"] == [
        "",
        "+1900.0%",
    ]


@pytest.mark.slow
def test_two_nights_side_by_side_and_an_earlier_log(prefect, seatrial):
    today = datetime.now(UTC).date()
    long_ago = today - timedelta(40)
    for date, loss, batch in ((long_ago, 1, "8"), (today, 3, "16")):
        script = f"# {'padding ' * 20}\necho loss {loss}"
        judged = {"metrics": [LogPattern(r"loss (?P<loss>\d+)")], "checks": [Threshold("loss", at_most=2)]}
        run_flow(suite_of(Test(name="train", run=script, env={"BATCH": batch}, **judged)), date=date)
    document = strict_json(seatrial("compare", "train", "--json")[1])
    assert document["metrics"] == {"loss": [1, 3]}
    assert document["changes"] == [
        'definition: env.BATCH "8" → "16"',
        "definition: run\n-echo loss 1\n+echo loss 3",
    ]
    assert ["loss", "3", "1", "-66.7%"] in map(
        str.split, seatrial("compare", "tr*", str(today), str(long_ago))[1].splitlines()
    )
    assert seatrial("logs", "train", "--date", str(long_ago))[1] == "loss 1\n"
    assert seatrial("logs", "train", "-f")[1] == "loss 3\n"
    for arguments, fix in (
        (("compare", "train", "yesterday"), "write YYYY-MM-DD"),
        (("logs", "train", "--date", str(today - timedelta(1))), f"the nearest are of {today}"),
        (("run", "sample", "--keep", "9h"), "at most 8 hours"),
        (("run", "sample", "--workdir", ".", "--record"), "always a trial"),
    ):
        status, _, err = seatrial(*arguments)
        assert (status, fix in err) == (2, True), err
