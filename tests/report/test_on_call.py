"""The report in a browser, as the person on call uses it: two teams, and results from real runs."""

import datetime as dt
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from seatrial import LogPattern, NoRegression, Site, Test, Threshold, suite
from seatrial.history.nights import SuiteStart
from seatrial.records import starts
from seatrial.report.build import write_page, write_report
from seatrial.spec.result import CheckResult
from tests.deployed.test_retry import browser_page
from tests.engine.running import run_flow
from tests.report.pages import NOW, nights, shown_on

TODAY = NOW.date()


@pytest.fixture
def site():
    return Site(name="embedded")


@pytest.fixture
def browse():
    """Opens a page. The browser starts only then, since no flow can run beside its event loop."""
    with ExitStack() as stack:

        def browse(path):
            page = stack.enter_context(browser_page())
            page.goto(path.as_uri())
            return page

        yield browse


def record(site, *results):
    for result in results:
        site.open_history().record(result)


def report(site, tmp_path):
    path = tmp_path / "report.html"
    return write_report(site, str(path)), path


def names(page):
    return page.locator("summary > span:first-child b")


def test_a_suite_that_could_not_start_leads_the_page(prefect, site, tmp_path, browse):
    record(site, *nights("train", "... ", suite="secretive", team="a"), *nights("other", "....", team="b"))
    nightly = suite(team="a", name="secretive")(lambda: [Test(name="train", run="true", secrets=["ABSENT"])])
    assert run_flow(nightly).state.is_failed()
    line, path = report(site, tmp_path)
    assert line == "1 suite did not run; no new failures; 1 passed; 1 not run"
    page = browse(path)
    expect(page.locator(".alert")).to_contain_text("secretive could not start")
    expect(page.locator(".alert")).to_contain_text("secret ABSENT is missing")
    expect(page.locator("main h2").first).to_have_text("Not run (1)")
    page.get_by_label("Verdict").select_option("passed")
    expect(names(page)).to_have_text(["other"])


@pytest.mark.parametrize(
    ("start", "sections"),
    [
        ({"date": TODAY, "tests": ["early", "late"]}, ["Not run", "Passing"]),
        ({"date": TODAY, "tests": ["early"]}, ["No recent result", "Passing"]),
        ({"next_due": NOW - dt.timedelta(hours=2), "scheduled": True}, None),
        ({"next_due": NOW + dt.timedelta(hours=2)}, ["Passing", "Passing"]),
    ],
)
def test_a_test_that_was_due_and_has_no_result_does_not_pass(site, tmp_path, start, sections):
    record(
        site, *nights("early", "..." if sections else ".   "), *nights("late", ".. " if sections else ".   ")
    )
    earlier = NOW - dt.timedelta(1 if sections else 3)
    fields = {"suite": "sample", "date": earlier.date(), "at": earlier} | start
    starts.save_suite(site, SuiteStart(**fields))
    assert [test["section"] for test in shown_on(report(site, tmp_path)[1])] == (sections or ["Not run"] * 2)


def test_the_address_holds_the_view_and_the_keyboard_works(site, tmp_path, browse):
    results = [
        *nights("standing", "FFFFFE", team="a", owner="kernels"),
        *nights("fine", "......", team="a"),
        *(night for n in range(60) for night in nights(f"out-{n:02}", "....EE", team="b", target=str(n))),
    ]
    write_page(site, str(path := tmp_path / "report.html"), results)
    page = browse(path)
    standing = page.locator("details", has_text="standing")
    expect(page.locator("main h2").first).to_have_text("Still failing (61)")
    page.get_by_role("button", name="Show more").press("Enter")
    expect(page.locator("summary:focus")).to_contain_text("out-49")
    expect(standing).to_contain_text(f"failing since {(TODAY - dt.timedelta(5)):%-d %b}")
    expect(standing.locator(".tag")).to_have_text(["error", "failed"])

    page.get_by_label("Team").focus()
    page.keyboard.press("ArrowDown")
    expect(page.get_by_label("Team")).to_be_focused()
    page.get_by_label("Verdict").select_option("did not pass")
    standing.locator("summary").press("Enter")
    assert page.url.endswith("#team=a&verdict=did+not+pass&open=sample%2Fstanding")
    page.reload()
    expect(names(page)).to_have_text(["standing"])
    expect(standing).to_have_attribute("open", "")
    page.go_back()
    expect(standing).not_to_have_attribute("open", "")
    page.go_back()
    expect(page.get_by_label("Verdict")).to_have_value("")
    expect(names(page)).to_have_text(["standing", "fine"])

    page.goto(f"{path.as_uri()}#open=sample%2Fout-59")
    expect(page.locator("details[open]")).to_contain_text("out-59")
    page.get_by_label("Find").press_sequentially("kernels")
    expect(names(page)).to_have_text(["standing"])
    expect(page.get_by_label("Find")).to_be_focused()


def test_a_failed_check_shows_its_log_its_baseline_and_what_to_type(prefect, site, tmp_path, browse):
    earlier = nights("slow", "......" + " ", attempts=1, suite="speeds")
    median = (CheckResult(metric="speed", passed=True, message="", value=77, reduce="median"),)
    record(site, *(night.model_copy(update={"checks": median}) for night in earlier))
    test = Test(
        name="slow",
        run="echo 0 9999; echo 1 40; echo 2 41; echo 3 42",
        metrics=[LogPattern(r"(?P<step>\d+) (?P<speed>\d+)", skip_first=1)],
        checks=[
            NoRegression("speed", better="higher"),
            Threshold("speed", at_least=1, reduce="median", skip_first=1),
        ],
    )
    run_flow(suite(team="a", name="speeds")(lambda: [test]))
    path = report(site, tmp_path)[1]
    [shown] = shown_on(path)
    assert [trend["values"][-2:] for trend in shown["trends"]][1] == [77, 41]
    assert max(value for _, value in shown["curves"][0]["points"]) == 42
    page = browse(path)
    expect(page.locator("pre").first).to_contain_text("3 42")
    for words in ("baseline 100", "at least 9", "night", "speed"):
        expect(page.locator("figure svg").first).to_contain_text(words)
    expect(page.locator("code").first).to_have_text(
        f"seatrial logs slow --suite speeds --date {TODAY} --site embedded"
    )
    assert "file:" not in path.read_text()


def test_a_long_excerpt_opens_at_its_last_line(site, tmp_path, browse):
    excerpt = "\n".join(f"line {n}" for n in range(100))
    write_page(site, str(path := tmp_path / "report.html"), nights("t", ".F", excerpt=excerpt))
    page = browse(path)
    expect(page.locator("pre")).to_contain_text("line 99")
    expect(page.locator("pre")).not_to_have_js_property("scrollTop", 0)


def test_only_a_test_that_changed_its_mind_is_called_flaky(site, tmp_path, browse):
    mended = [
        night.model_copy(update={"image": f"image:{n}"})
        for n, night in enumerate(nights("mended", "F.F.", definition="a"))
    ]
    flaky = nights("flaky", "F.F.F", definition="a")
    write_page(site, str(path := tmp_path / "report.html"), mended + flaky)
    page = browse(path)
    expect(page.locator("#advice li")).to_have_count(1)
    expect(page.locator("#advice li")).to_contain_text("sample/flaky")
    page.get_by_label("Verdict").select_option("flaky")
    expect(names(page)).to_have_text(["flaky"])
