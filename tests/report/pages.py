"""Made-up nights, and what a report shows of them."""

import asyncio
import datetime as dt
import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from seatrial import Test, Threshold
from seatrial.records import paths
from seatrial.records.curves import write_curves
from seatrial.records.run_record import Entry, RunRecord
from seatrial.spec.result import Measurement
from seatrial.spec.series import Series
from seatrial.spec.workload import Workload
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


def loss(values):
    return [Series("loss", np.arange(len(values)), np.array(values, float))]


def store_curve(site, result, test=None, values=(3, 2, 4, 9)):
    """Stores what a run keeps of an attempt's loss, and returns where."""
    workload = Workload(
        test=test or Test(name=result.id, run="true", checks=[Threshold("loss", at_most=2)]),
        target=site.targets["local"],
        site=site.name,
        suite=result.suite,
        run_id=result.run_id,
        attempt=1,
        date=result.date,
        created_at=NOW,
        output_root=site.output_root,
    )
    with ThreadPoolExecutor(1) as thread:  # a browser may have this one's event loop
        saving = RunRecord(site.output_root, result.run_id).save(Entry(workload=workload, round=1))
        thread.submit(asyncio.run, saving).result()
    write_curves(url := paths.curves(site.output_root, result.run_id, workload.name), loss(values))
    return url


def shown_on(path):
    return json.loads(re.search('type="application/json">(.*?)</script>', path.read_text())[1])["tests"]
