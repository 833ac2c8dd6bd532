import datetime as dt

from seatrial import Site, Test
from seatrial.records import live
from seatrial.records.run_record import RunRecord
from seatrial.storage import gcs as connection
from tests.helpers import wait_for


async def test_states_and_cancels_go_through_a_bucket(gcs, monkeypatch):
    monkeypatch.setattr(live, "BUCKET_SECONDS", 0.2)
    root, cancelled = f"{gcs.bucket('b')}/", []
    connection.configure(root, lambda: {"token": "anon", "endpoint_url": gcs.url})
    site = Site(name="site", output=root)
    await (record := RunRecord(root, "run")).begin(dt.date(2026, 1, 31))
    published = live.LiveTests(site, "suite", False, "flow", record, {"a [é]/*": Test(name="a", run="true")})
    published.set("a [é]/*", "queued", "room")
    published.start(cancelled.append)
    try:
        [run] = wait_for(lambda: live.runs(site).list().values(), "the run's file")
        assert (run.is_alive, run.tests["a [é]/*"].waiting_for) == (True, "room")
        assert not run.model_copy(update={"renewed": run.renewed - live.ABANDONED_AFTER}).is_alive
        live.request_cancel(root, run.model_copy(update={"round": 0}), "of an earlier round")
        live.request_cancel(root, run, "a [é]/*")
        assert wait_for(lambda: cancelled, "the request") == ["a [é]/*"]
    finally:
        published.stop()
    wait_for(lambda: not live.runs(site).list().values(), "the file to go")
