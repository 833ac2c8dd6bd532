import datetime as dt

from seatrial.spec.result import Result


def result_of(id, verdict="passed", **fields):
    ended = dt.datetime(2026, 1, 2, tzinfo=dt.UTC)
    defaults = {
        "suite": "sample",
        "run_id": "run",
        "date": ended.date(),
        "ended_at": ended,
        "headline": "why",
    }
    return Result(id=id, verdict=verdict, **defaults | fields)
