from seatrial import Site
from tests.report.pages import nights, shown_on


def test_the_report_is_written_and_summed_up(seatrial, home, tmp_path):
    for result in nights("train", ".F"):
        Site(name="embedded").open_history().record(result)
    page = tmp_path / "out" / "morning.html"
    assert seatrial("report", "-o", "out/morning.html")[:2] == (
        0,
        f"1 new failure; 1 failed\nReport: {page}\n",
    )
    assert shown_on(page)[0]["nights"] == "pf"
