# ruff: noqa: F811
"""The report of two teams and eight nights, as the person on call reads it in a browser."""

import datetime as dt
import json

import pytest
from playwright.sync_api import expect

from tests.report.pages import NOW
from tests.report.two_teams import SUBFLOW, repository, tab, visit  # noqa: F401

pytestmark = pytest.mark.xdist_group("report")  # they share a repository and a browser

PHONE = (360, 640)
# The contrast of each text with what is behind it, by WCAG 2.
CONTRASTS = """() => {
  const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const luminance = (colour) => channels(colour).slice(0, 3).map((c) => c / 255)
    .map((c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4))
    .reduce((sum, c, n) => sum + c * [0.2126, 0.7152, 0.0722][n], 0.05);
  const behind = (node) => {
    const colour = getComputedStyle(node).backgroundColor;
    return channels(colour)[3] === 0 ? behind(node.parentElement) : colour;
  };
  const hasText = (node) => [...node.childNodes].some((child) => child.nodeType === 3 && child.data.trim());
  const texts = [...document.querySelectorAll("body *")].filter((node) => node.checkVisibility() && hasText(node))
    .map((node) => [node, getComputedStyle(node)[node instanceof SVGElement ? "fill" : "color"]]);
  const [find, team] = ["find", "team"].map((id) => document.getElementById(id));
  texts.push([find, getComputedStyle(find, "::placeholder").color], [team, getComputedStyle(team).color]);
  return texts.map(([node, colour]) => {
    const ratio = luminance(colour) / luminance(behind(node));
    return [Math.max(ratio, 1 / ratio), node.outerHTML.slice(0, 80)];
  });
}"""


def day(ago):
    return f"{NOW - dt.timedelta(ago):%-d %b}"


def row(page, id):
    return page.locator(f'details[data-key$="/{id}"]')


def names(page):
    return page.locator("summary > span:first-child b")


@pytest.mark.parametrize("variables", [{"SEATRIAL_SITE": "blocks/prod.py"}, {"SEATRIAL_SITE": "other"}, {}])
def test_a_rows_log_command_runs_as_printed(visit, repository, variables):
    command = row(visit(), "diverges").locator("code").inner_text()
    assert repository.call(command, **variables) == "step 3 loss 9\n"


def test_the_keyboard_alone_copies_a_command(visit):
    page = visit()
    page.get_by_label("Find").focus()
    for _ in ("the row", "its link", "its button"):
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator(":focus")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == page.locator("code").first.inner_text()


@pytest.mark.parametrize("size", [PHONE, pytest.param((1280, 720), marks=pytest.mark.slow)])
def test_a_shared_address_shows_the_row_that_was_opened(visit, size):
    page = visit()
    expect(row(page, "diverges")).to_have_attribute("open", "")
    page.get_by_role("button", name="Show more").click()
    for id in ("imports", "prefill-52"):
        row(page, id).locator("summary").click()
    address = page.url.partition("#")[2]
    assert address == "open=nightly%2Fimports&open=latency%2Fprefill-52"
    expect(row(visit(address, size), "prefill-52")).to_be_in_viewport(ratio=0.99)
    page.evaluate("location.hash = 'open=decode/decode-30'")  # as when it is pasted into an open tab
    expect(row(page, "decode-30")).to_be_in_viewport(ratio=0.99)
    assert page.evaluate("document.documentElement.scrollWidth") <= size[0]


def test_the_costliest_tests_lead_the_hours_with_their_trials_and_kept_time(visit, repository):
    page = visit()
    shown = page.locator("#costs tr:visible")
    expect(shown).to_have_count(10)
    cells = ["nightly/large", "v4", "432.0", "256.0", "96.0", "80.0", "0.0", "0.0", "0.0"]
    expect(shown.first.locator("> *")).to_have_text(cells)
    page.get_by_role("button", name="Show the other").click()
    expect(shown).to_have_count(125)
    page.get_by_label("Team").select_option("training")
    expect(shown).to_have_count(5)
    hours = json.loads(repository.call("seatrial report --json --site blocks/prod.py"))["accelerator_hours"]
    large = {"suite": "nightly", "id": "large", "team": "training", "chip": "v4"}
    large |= {"total": 432, "used": 256, "trials": 96, "kept": 80, "retries": 0, "hangs": 0, "quarantine": 0}
    assert hours["by_test"][0] == large
    assert hours["by_team"]["training"]["v4"]["used"] == 256 + 4 * 32


def test_a_fault_of_the_cluster_does_not_take_over_a_standing_failure(visit):
    page = visit("find=modulenotfound&open=nightly/imports")
    expect(names(page)).to_have_text(["imports"])
    expect(page.locator(".when")).to_have_text(
        [f"Code · failing since {day(4)} · last passed {day(5)}", "Cluster · hardware"]
    )
    expect(page.locator("summary")).to_contain_text(f"orbax was removedThen, on {day(0)}: exited 1: unc")
    expect(page.locator("pre")).to_have_text(["import orbax\nModuleNotFoundError", "Xid 48"])
    expect(page.locator("figcaption").first).to_contain_text(f"loss on {day(1)}")
    page.get_by_label("Find").fill("ecc")
    expect(names(page)).to_have_text(["imports"])


def test_a_suite_that_did_not_run_is_one_line_and_leaves_failures_their_curves(visit):
    page = visit()
    expect(row(page, "diverges").locator("summary")).to_be_in_viewport()
    expect(row(page, "diverges").locator("figcaption").first).to_contain_text(f"loss on {day(0)}")
    expect(page.locator(".alert")).to_contain_text("decode could not start")
    absent = page.locator("section", has=page.get_by_role("heading", name="Not run (62)"))
    expect(absent.locator("details")).to_have_count(0)
    absent.get_by_role("button", name="decode: show its 62 tests").click()
    expect(absent.locator("details")).to_have_count(50)


def test_a_failure_is_not_new_again_when_its_suite_does_not_run(visit):
    page = visit("find=stale")
    expect(page.locator("main h2")).to_have_text(["Still failing (1)"])
    expect(page.locator("h1")).to_have_text("2 new failures")


def test_suspect_nights_look_so_and_the_dates_agree(visit):
    page = visit("team=training&open=nightly/none")
    slower = row(page, "slower")
    expect(slower.locator(".when")).to_contain_text(f"slow since {day(2)} · last good night {day(3)}")
    expect(slower.locator(".nights i")).to_have_text([*"F??·····"])  # the latest first
    colours = slower.locator("i").evaluate_all("all => all.map((i) => getComputedStyle(i).backgroundColor)")
    assert len({colours[0], colours[1], colours[3]}) == 3
    expect(row(page, "drifts").locator(".tag")).to_have_text(["suspect"])
    expect(row(page, "drifts").locator("summary")).to_contain_text("-7.0% on its baseline")


def test_a_server_at_the_embedded_ones_port_gets_a_link_to_the_subflow(visit):
    diverges = row(visit(), "diverges")
    expect(diverges.get_by_role("link", name="Prefect")).to_have_attribute("href", SUBFLOW)
    expect(diverges).not_to_contain_text("seatrial ui")


def test_the_heading_and_the_advice_follow_the_filter(visit):
    page = visit(size=PHONE)
    heading, advice = page.locator("h1"), page.locator("#advice li:visible")
    for team, words, count in (("training", "2 new failures", 0), ("serving", "1 suite did not run", 1)):
        page.get_by_label("Team").select_option(team)
        expect(heading).to_have_text(words)
        assert heading.bounding_box()["height"] < 30
        expect(advice).to_have_count(count)
        expect(page.locator("nav a").first).to_have_text(f"Quarantine advice ({count})")
    expect(page.locator("#totals")).to_contain_text("no new failures; 1 quarantined, 56 passed")
    for ticket, id, count in (("bug-123", "hangs", 0), ("BUG-456", "mended", 1)):
        page.get_by_label("Find").fill(ticket)
        expect(names(page)).to_have_text([id])
        expect(advice).to_have_count(count)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_a_contrast_of_4_5(visit, scheme):
    page = visit("open=decode/decode-00&open=nightly/imports&open=nightly/diverges", scheme=scheme)
    row(page, "imports").locator("summary").hover()
    contrasts = page.evaluate(CONTRASTS)
    assert len(contrasts) > 300
    assert [each for each in contrasts if each[0] < 4.5] == []
