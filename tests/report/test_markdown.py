import datetime as dt
import html

from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from seatrial import Site
from seatrial.report.markdown import MAX_ROWS, results_artifact, summary
from seatrial.spec.text import one_line
from tests.report.helpers import result_of


def test_the_summary_puts_the_worst_first():
    results = [result_of("t", verdict) for verdict in ["passed"] * 27 + ["skipped", "failed", "failed"]]
    assert summary(results) == "2 failed, 1 skipped, 27 passed"


def test_a_long_list_keeps_the_failure_and_counts_the_rest():
    _, page = results_artifact(
        Site(name="prod"), [*(result_of(f"t{n}") for n in range(4999)), result_of("last", "failed")]
    )
    first, *_, last = page.splitlines()
    assert page.count("- **") == MAX_ROWS
    assert (
        first.startswith("- **failed** last: ")
        and last == "And 4500 passed: see `seatrial history --site prod`."
    )


def test_it_says_that_hardware_is_kept_and_how_to_give_it_back():
    until = dt.datetime(2026, 5, 4, 3, 2, tzinfo=dt.UTC)
    kept = result_of("t", "failed", kept_until=until, release="seatrial cancel t")
    description, page = results_artifact(Site(name="prod"), [kept, result_of("u")])
    assert description == "1 failed, 1 passed; hardware is kept for 1 test"
    assert "kept until 2026-05-04 03:02 UTC, or until `seatrial cancel t`\n" in page


@given(st.text("`*[]()<>!\\\n a&#;_-1."))
@example("``` ![x](y) <img src=x>\n# `")
def test_markup_stays_text(words):
    _, page = results_artifact(Site(name="prod"), [result_of("t", headline=words)])
    line = html.escape(one_line(words))
    assert MarkdownIt().render(page) in [
        f"<ul>\n<li>{f'<strong>passed</strong> t: {shown}'.strip()}</li>\n</ul>\n"
        for shown in (line, f"<code>{line}</code>")
    ]
