"""The README's picture: the report of two weeks of real runs of the demo's trainer and some small scripts."""

import datetime as dt
import os

import pytest
from playwright.sync_api import expect

from seatrial import Site, Test, suite
from seatrial.demo.suite import demo
from seatrial.report.build import write_report
from tests.deployed.test_retry import browser_page
from tests.engine.running import run_flow

NIGHTS = 14


def training(ago):
    pinned, stable = demo.definition.function()
    if ago == 0:
        stable = stable.replace(env=stable.env | {"LEARNING_RATE": "0.004"})
    restore = "raise KeyError('optimizer/momentum')" if ago < 3 else "pass"
    tests = [pinned, stable, Test(name="restore-checkpoint", run=f'python -c "{restore}"')]
    return suite(team="training", name="nightly")(lambda: tests)


def show(page, report, picture):
    page.set_viewport_size({"width": 1040, "height": 556})
    page.goto(report.as_uri())
    expect(page.locator("summary").first).to_contain_text("LEARNING_RATE")
    page.locator("summary").first.click()  # it starts open, and would hide the next section
    page.mouse.move(0, 0)
    page.screenshot(path=picture)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.timeout(1200)
def test_the_report_shows_a_new_failure_and_what_changed(prefect, tmp_path):
    today = dt.datetime.now(dt.UTC).date()
    for ago in reversed(range(NIGHTS)):
        run_flow(training(ago), date=today - dt.timedelta(ago))
    line = write_report(Site(name="embedded"), str(path := tmp_path / "report.html"))
    assert line == "1 new failure; 2 failed, 1 passed"
    with browser_page() as page:
        show(page, path, os.environ.get("SEATRIAL_SCREENSHOT"))
