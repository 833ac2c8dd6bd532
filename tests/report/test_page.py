import datetime as dt
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import expect

from seatrial import Site
from seatrial.records import quarantine
from seatrial.report.build import write_page
from seatrial.report.documents import junit_xml
from seatrial.report.markdown import results_artifact
from seatrial.report.page.hours import Hours
from seatrial.report.page.rows import mark_absent, rows_of
from tests.deployed.test_retry import browser_page
from tests.report.pages import NOW, nights

MARKUP = "</script><!--<img src=x>\"'&amp; {{ 7 }} [a](b) ]]>"


@pytest.mark.parametrize(
    ("marks", "section", "since"),
    [
        ("..F", "New failures", 0),
        ("F.EF", "New failures", 0),
        (".FESF", "Still failing", 3),
        (".FFFFFE", "Still failing", 5),
        (".FS", "Still failing", 1),
        (". ", "No recent result", None),
        (".EE", "Still failing", 1),
        (".F ", "Still failing", 1),
        (".F  ", "No recent result", 2),
        ("..S", "Skipped or cancelled", None),
        ("FE.", "Recovered", None),
        ("F..", "Passing", None),
        (".", "Passing", None),
    ],
)
def test_what_broke_and_since_when(marks, section, since):
    rows = mark_absent(rows_of(nights("t", marks) + nights("other", "."), lambda _: {}), {}, {})
    [row] = [row for row in rows if row.latest.id == "t"]
    assert (row.section, row.since and (NOW.date() - row.since).days) == (section, since)


def test_a_pass_earlier_on_the_same_date_is_the_last_pass():
    [row] = rows_of(nights("t", ".") + nights("t", "F"), lambda _: {})
    assert (row.section, row.last_pass) == ("New failures", NOW.date())


def test_each_lost_hour_counts_once():
    on = {"accelerator": "v4-8", "replicas": 2, "team": "a"}  # 8 chips
    results = [
        *nights("retried", ".", lost_seconds=1800, **on),
        *nights("hung", "F", cause="hang", quarantine="known", **on),
        *nights("kept", "F.F", quarantine="known", **on),
        *nights("local", "."),
    ]
    (hours := Hours(lambda _: 0)).add(results)
    lost = {"retries": 4, "hangs": 8, "quarantine": 16}
    assert hours.document()["by_team"] == {
        "a": {"v4": {"total": 44, "used": 44, "trials": 0, "kept": 0} | lost}
    }


def test_a_failure_of_last_evening_is_new_beside_a_suite_of_this_morning():
    [late] = nights("t", "F ")
    late = late.model_copy(update={"ended_at": NOW - dt.timedelta(hours=12)})
    rows = mark_absent(rows_of([late, *nights("other", ".")], lambda _: {}), {}, {})
    assert rows[0].section == "New failures"


def test_in_a_browser_filters_work_and_markup_stays_text(home, tmp_path):
    site = Site(name="embedded")
    ended = quarantine.Quarantine(suite="sample", glob="x*", reason=MARKUP, until=dt.date(2020, 1, 1))
    quarantine.add(site, ended)
    words = dict.fromkeys(["team", "suite", "headline", "excerpt", "owner"], MARKUP)
    links = {"link": "https://prefect.example/runs/1", "log": "gs://bucket/a b#.log"}
    results = [
        *nights("old", "..FF", team="a", **links),
        *nights(
            MARKUP,
            "...F",
            changes=[MARKUP],
            new_lines=[MARKUP + " is new"],
            link="javascript:void(0)",
            log="data:,x",
            **words,
        ),
        *nights("slower", "." * 30, lambda ago: 80 if ago < 8 else 100, team="a"),
        *(night for n in range(60) for night in nights(f"out-{n}", ".E", team="b", headline=MARKUP)),
    ]
    path = tmp_path / "report.html"
    assert write_page(site, str(path), results) == "61 new failures; 2 failed, 60 error, 1 passed"
    with browser_page() as page:
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(path.as_uri())
        names = page.locator("summary > span:first-child b")
        assert (names.count(), names.first.text_content()) == (52, MARKUP)
        page.get_by_role("button", name="Show more (11 left)").click()
        assert names.count() == 63
        assert "60 tests" in page.locator(".alert").text_content()
        assert MARKUP in page.locator("#advice").text_content()

        page.get_by_label("Team").select_option(MARKUP)
        assert page.locator("pre").all_text_contents() == [MARKUP, MARKUP + " is new"]
        assert page.locator("img, main a").count() == 0
        page.get_by_label("Team").select_option("a")
        assert names.all_text_contents() == ["old", "slower"]
        assert page.locator("main h2").last.text_content() == "Passing, but a metric moved (1)"
        names.last.click()
        expect(page.locator(".change")).to_have_count(1)
        assert "speed is down 20% since" in page.locator("summary").last.text_content()
        page.get_by_label("Verdict").select_option("failed")
        assert names.all_text_contents() == ["old"]
        expect(page.locator(".nights i:not(.absent)")).to_have_text(["F", "F", "·", "·"])  # the latest first
        names.click()
        expect(page.get_by_role("link", name="Prefect")).to_have_attribute("href", links["link"])
        log = page.get_by_role("link", name="Log").get_attribute("href")
        assert log == "https://storage.cloud.google.com/bucket/a%20b%23.log"
        page.get_by_label("Find").fill("nothing like it")
        assert page.locator("#count").text_content() == "0 of 63 tests"

        page.get_by_label("Find").fill("")
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert (requests, errors) == ([path.as_uri()], [])


def test_markup_stays_text_in_prefect_and_junit(tmp_path):
    (log := tmp_path / "host-0.log").write_text(MARKUP)
    results = nights(MARKUP, "F", headline=MARKUP, excerpt=MARKUP, output=MARKUP, log=str(log))
    [inline] = [
        token
        for token in MarkdownIt().parse(results_artifact(Site(name="prod"), results)[1])
        if token.children
    ]
    assert [token.content for token in inline.children if token.type == "code_inline"] == [MARKUP] * 2
    case = ElementTree.fromstring(junit_xml(results)).find(".//testcase")
    assert (case.get("name"), case[0].get("message"), len(case[0])) == (MARKUP, MARKUP, 0)
    assert MARKUP in case[0].text
