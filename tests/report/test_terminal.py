from io import StringIO

from rich.console import Console

from seatrial.report.terminal import ProgressView, print_summary
from seatrial.spec.result import Progress
from tests.report.helpers import result_of


def test_the_summary_shows_evidence_and_warnings_as_text(tmp_path):
    (log := tmp_path / "log").write_text("early\n" * 50 + "\x1b]0;title\x07[/red] :smile: \x9b2J\n")
    results = [
        result_of("good", warnings=["cleanup failed"]),
        result_of("[/b]", "failed", log=str(log), output="/out/"),
    ]
    print_summary(Console(file=(out := StringIO()), width=30), results)
    assert out.getvalue().strip().splitlines() == [
        "failed    [/b]: why",
        *["  | early"] * 9,
        "  | [/red] :smile: \ufffd2J",
        f"  log: {log}",
        "  output: /out/",
        "",
        "warning: good: cleanup failed",
        "sample: 1 failed, 1 passed",
    ]


def test_a_pipe_gets_one_line_for_each_change():
    view = ProgressView(Console(file=(out := StringIO()), force_interactive=False))
    with view.showing("sample", 1):
        for news in [
            ("waiting",),
            *[("waiting", "quota")] * 2,
            ("running", "1"),
            ("running", "2"),
            ("judging",),
        ]:
            view.update(Progress("t", *news))
        view.update(Progress("t", "done", result=result_of("t")))
    assert out.getvalue() == "sample: 1 test\nwaiting   t: quota\nrunning   t\npassed    t: why\n"


def test_300_tests_fit_the_screen_with_the_running_ones_first():
    console = Console(file=(out := StringIO()), width=60, height=24, force_interactive=True)
    view = ProgressView(console)
    for n in range(300):
        view.update(Progress(f"t{n}", "running" if n == 299 else "waiting", "[/b]\x1b[2J\n" * 50))
    console.print(view)
    lines = out.getvalue().splitlines()
    assert len(lines) < 24
    assert max(map(len, lines)) <= 60
    assert lines[0].startswith("running   t299")
    assert lines[-1].endswith("279 more under way")
    assert "\x1b" not in out.getvalue()
