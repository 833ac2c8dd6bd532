"""Made-up nights, and what a report shows of them."""

import datetime as dt
import json
import random
import re

from seatrial.spec.result import Measurement
from tests.report.helpers import result_of

NOW = dt.datetime.now(dt.UTC)
VERDICTS = {".": "passed", "F": "failed", "E": "error", "S": "skipped"}
FAULTS = {"F": {"cause": "code", "blame": "test"}, "E": {"cause": "capacity", "blame": "infra"}}


def nights(id, marks, speed=lambda ago: 100, metrics=("speed",), **fields):
    """One result a mark, the last tonight. A space is a night without one."""
    noise = random.Random(id)
    return [
        result_of(
            id,
            VERDICTS[mark],
            run_id=f"run-{ago}",
            date=(ended := NOW - dt.timedelta(ago)).date(),
            ended_at=ended,
            started_at=ended - dt.timedelta(hours=1),
            measurements=[Measurement(metric=name, value=speed(ago) + noise.random()) for name in metrics],
            **FAULTS.get(mark, {}) | fields,
        )
        for ago, mark in zip(range(len(marks) - 1, -1, -1), marks, strict=True)
        if mark != " "
    ]


def shown_on(path):
    return json.loads(re.search('type="application/json">(.*?)</script>', path.read_text())[1])["tests"]
