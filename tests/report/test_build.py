"""The report, from a site's history and records."""

import datetime as dt
import json
import sys
from pathlib import Path

import numpy as np
import pytest

from seatrial import BadInput, Golden, SameAs, Site, Test, Threshold, storage
from seatrial.records.curves import write_curves
from seatrial.records.hardware import kept_seconds, releases
from seatrial.report.build import write_page, write_report
from seatrial.spec.errors import InfraError
from seatrial.spec.names import workload_name
from tests.report.helpers import result_of
from tests.report.pages import loss, nights, shown_on, store_curve


@pytest.fixture
def site(home):
    return Site(name="embedded")


def ran(site, test, mark, values):
    [result] = nights(test.id, mark, attempts=1)
    site.open_history().record(result)
    return store_curve(site, result, test, values)


def test_curves_are_shown_against_what_judged_them(site, tmp_path):
    write_curves(golden := str(tmp_path / "golden.json"), loss([5, 4]))
    ran(site, Test(name="pinned", run="true"), ".", [3, 2])
    checks = [Threshold("loss", at_most=2), Golden("loss", golden), SameAs("pinned", "loss")]
    values = [1] * 5000 + [np.nan]
    values[1234] = 99
    ran(site, Test(name="stable", run="true", checks=checks), "F", values)
    storage.write(ran(site, Test(name="torn", run="true"), ".", [1]), b"{")
    write_report(site, str(page := tmp_path / "report.html"))
    stable, _, torn = shown_on(page)
    limit, against_golden, against_pinned = stable["curves"]
    assert (limit["limits"], limit["note"]) == ({"at most": 2}, "is not finite at step 5000")
    assert [1234, 99] in limit["points"] and len(limit["points"]) < 100
    assert (against_golden["reference"], against_pinned["reference"]) == ([[0, 5], [1, 4]], [[0, 3], [1, 2]])
    assert "cannot be read" in torn["curves"][0]["note"]


def test_trials_and_older_nights_stay_out(site, tmp_path):
    page = tmp_path / "report.html"
    assert write_report(site, str(page)) == "No results"
    for result in nights("real", "F...") + nights("tried", "F", trial=True):
        site.open_history().record(result)
    assert write_report(site, str(page), days=2) == "No new failures; 1 passed"
    assert [(test["id"], test["nights"]) for test in shown_on(page)] == [("real", "ppp")]
    with pytest.raises(BadInput, match="choose from 1 to 366"):
        write_report(site, str(page), days=0)
    with pytest.raises(InfraError, match="cannot write the report"):
        write_report(site, str(page / "under-a-file.html"))


def test_the_largest_float_does_not_blank_the_page(site, tmp_path):
    for result in nights("t", "." * 12, lambda ago: sys.float_info.max if ago < 6 else 1):
        site.open_history().record(result)
    write_report(site, str(tmp_path / "report.html"))
    json.dumps(shown_on(tmp_path / "report.html"), allow_nan=False)  # a browser's JSON has no Infinity


def test_a_history_read_in_batches_gives_the_same_page(site, tmp_path, monkeypatch):
    results = nights("early", "." * 20 + "   ") + nights("late", "." * 16, lambda ago: 100 + 50 * (ago < 6))
    results += nights("flaky", "F.F.", definition="a")
    for result in results:
        site.open_history().record(result)
    write_page(site, str(whole := tmp_path / "whole.html"), results)
    monkeypatch.setattr("seatrial.report.build.BATCH_RESULTS", 1)
    write_report(site, str(batched := tmp_path / "batched.html"))
    assert shown_on(batched) == shown_on(whole)
    assert "fix or quarantine it" in batched.read_text()
    early, late, _ = shown_on(batched)
    assert (early["section"], early["trends"][0]["values"][-3:]) == ("No recent result", [None] * 3)
    assert (late["trends"][0]["values"][:7], late["trends"][0]["changes"][0][0]) == ([None] * 7, 17)


@pytest.mark.parametrize(("stored", "minutes"), [("released-1.json", 10), ("kept-1.json", 30), (None, 30)])
def test_hardware_is_kept_until_a_release_that_can_be_read(site, monkeypatch, stored, minutes):
    ended = dt.datetime(2027, 1, 1, 1, 0, 0, 250_000, dt.UTC)
    monkeypatch.setattr("seatrial.clock.now", lambda: ended + dt.timedelta(1))
    result = result_of("t", "failed", attempts=1, ended_at=ended, kept_until=ended + dt.timedelta(minutes=30))
    if stored:
        sample = (Path(__file__).parents[1] / "stored" / stored).read_bytes()
        storage.write(releases(site, "run").url(workload_name("run", "t", 1)), sample)
    assert kept_seconds(site, result) == 60 * minutes
