"""Gating a change or a release, by the real command."""

import subprocess

import pytest

from seatrial import LogPattern, NoRegression, Site, Test, clock, results
from seatrial.plan.build import prepare, with_image
from seatrial.plan.definition import RunOptions
from seatrial.records.run_record import Entry, RunRecord
from seatrial.report.markdown import summary_page
from seatrial.spec.errors import BadInput
from seatrial.spec.result import CheckResult, Measurement
from tests.cli.helpers import finish, start, strict_json, write_suite
from tests.engine.running import night_of, suite_of
from tests.helpers import pretend_to_pull_images, workload_of
from tests.report.helpers import result_of
from tests.report.pages import nights

SITE = Site(name="embedded")
TIMED = {"metrics": [LogPattern(r"time (?P<time>\d+)")], "checks": [NoRegression("time", better="lower")]}


def commit(folder, message, **files):
    for name, text in files.items():
        (folder / name).write_text(str(text))
    identity = ["-c", "user.name=team", "-c", "user.email=team@example.com"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", message, "--allow-empty"]):
        subprocess.run(["git", *command], cwd=folder, check=True)
    return subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=folder, text=True).strip()


def call(folder, url, *arguments, status):
    ended = finish(start(folder, *arguments, PREFECT_API_URL=url))
    assert ended["status"] == status, ended
    return ended


def test_an_installed_copy_leaves_a_comparison_undecided(tmp_path, prefect_url):
    for folder in ("tree/src/pkg", "installed/pkg"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "__init__.py").touch()
    commit(tmp_path / "tree", "base")
    env = {"PYTHONPATH": str(tmp_path / "installed")}
    write_suite(tmp_path, f"""yield Test(name="a", run="python3 -c 'import pkg'", env={env})""")
    flags = ["--workdir", "tree", "--against", "HEAD", "--json"]
    [test] = strict_json(call(tmp_path, prefect_url, "run", "sample", *flags, status=1)["out"])["tests"]
    assert test["against"]["verdict"] == "undecided" and "the package pkg" in test["headline"]


def test_a_change_is_judged_against_its_base(tmp_path, prefect_url):
    (tree := tmp_path / "tree").mkdir()
    commit(tree, "base", slow=100, steady=100, new=0, old=1)
    for name, text in {"slow": 115, "new": 1}.items():
        (tree / name).write_text(str(text))
    write_suite(
        tmp_path,
        f"""
        timed = dict(metrics=[LogPattern(r"time (?P<time>\\d+)")], checks=[NoRegression("time", better="lower")])
        yield Test(name="convert", run='cp slow "$SEATRIAL_OUTPUT"')
        run = 'echo time $(cat "$SEATRIAL_NEEDS/slow") | tee -a {tmp_path}/order'
        yield Test(name="slow", run=run, needs=["convert"], **timed)
        yield Test(name="steady", run="echo time $(cat steady)", **timed)
        yield Test(name="new|<b>", run="exit $(cat new)")
        yield Test(name="old", run="exit $(cat old)")
        """,
    )
    flags = ["--workdir", "tree", "--against", "HEAD", "--json", "--markdown", "summary.md"]
    ended = call(tmp_path, prefect_url, "run", "sample", *flags, status=1)
    tests = {test["id"]: test for test in strict_json(ended["out"])["tests"]}
    assert {id: (test["verdict"], *test["against"].values()) for id, test in tests.items()} == {
        "convert": ("passed", "not compared", 0),
        "slow": ("failed", "worse", 2),
        "steady": ("passed", "same", 2),
        "new|<b>": ("failed", "worse", 1),
        "old": ("failed", "fails on the base too", 1),
    }
    assert tests["slow"]["headline"] == "time is 15% worse (10 to 20%), over 2 pairs"
    assert (tmp_path / "order").read_text().split()[1::2] == ["115", "100", "100", "115"]
    assert (
        "at most 38 runs" in ended["err"]
        and "| `new¦<b>` | failed | worse |" in (tmp_path / "summary.md").read_text()
    )
    assert all(result.trial for result in results()) and (tree / "slow").read_text() == "115"


@pytest.mark.parametrize(
    ("old_image", "verdict", "against"), [(100, "failed", "worse"), (110, "passed", "same")]
)
async def test_a_slow_night_is_settled_against_the_last_good_image(
    prefect, monkeypatch, old_image, verdict, against
):
    pretend_to_pull_images(monkeypatch)
    script = f"case $SEATRIAL_RUN_NAME in *base*) echo time {old_image};; *) echo time 110;; esac"
    test = Test(
        name="a",
        run=script,
        image="new",
        **TIMED | {"checks": [NoRegression("time", better="lower", confirm=True)]},
    )
    first = (await night_of(suite_of(test, name="other"))).results["a"]
    same = first.model_dump(include={"definition", "target", "placement"})
    for night in nights("a", "." * 12 + " ", metrics=["time"], image="old", **same):
        SITE.open_history().record(night)
    result = (await night_of(suite_of(test))).results["a"]
    assert (result.verdict, result.against.verdict, result.trial, result.doubts) == (
        verdict,
        against,
        False,
        [],
    )
    extra = [each for each in results() if each.extra_of]
    assert len(extra) == 2 * result.against.pairs and all(each.trial for each in extra)
    assert {each.image for each in extra} == {"old", "new"}
    assert result.extra_seconds == pytest.approx(sum(each.duration.total_seconds() for each in extra))


@pytest.mark.slow
def test_bisect_finds_a_commit_and_leaves_the_checkout_alone(tmp_path, prefect_url):
    (tree := tmp_path / "tree").mkdir()
    commits = [commit(tree, f"change {n}", time=100 + 15 * (n >= 2), code=int(n >= 5)) for n in range(7)]
    (tree / "time").write_text("not committed")
    write_suite(tmp_path, """
        yield Test(name="fails", run="exit $(cat code)")
        yield Test(name="slows", run="echo time $(cat time)", metrics=[LogPattern(r"time (?P<time>\\d+)")])
    """)  # fmt: skip
    index = (tree / ".git/index").read_bytes()
    for arguments, first_bad in ((["fails"], 5), (["slows", "--metric", "time"], 2)):
        flags = ["--workdir", "tree", "--good", commits[0], "--json"]
        ended = call(tmp_path, prefect_url, "bisect", "sample", *arguments, *flags, status=0)
        assert strict_json(ended["out"])["first_bad"] == commits[first_bad]
    assert ((tree / "time").read_text(), (tree / ".git/index").read_bytes()) == ("not committed", index)


@pytest.mark.slow
def test_every_suite_runs_under_a_label_with_one_image_replaced(tmp_path, prefect_url):
    write_suite(tmp_path, """
        yield Test(name="pinned", run="true", image="repo/pinned:1", group="a")
        yield Test(name="stable", run="true", image="repo/stable:1", group="a")
    """)  # fmt: skip
    write_suite(tmp_path, 'yield Test(name="x", run="true", image="repo/other:1", group="b")', name="other")
    call(tmp_path, prefect_url, "run", "--all", "--label", "v1", status=0)
    flags = ["--all", "--label", "v2", "-p", "image=repo/stable:2", "--where", "group=a", "--json"]
    assert [
        each["suite"] for each in strict_json(call(tmp_path, prefect_url, "run", *flags, status=0)["out"])
    ] == ["sample"]
    assert {each.image for each in results() if each.label == "v2"} == {"repo/pinned:1", "repo/stable:2"}
    rows = strict_json(
        call(tmp_path, prefect_url, "compare", "--runs", "v1", "v2", "--json", status=1)["out"]
    )
    assert [(row["id"], row["change"]) for row in rows] == [
        ("x", "missing"),
        ("pinned", "same"),
        ("stable", "same"),
    ]
    call(tmp_path, prefect_url, "run", "--all", "-p", "image=repo/typo:2", status=2)


def test_two_runs_are_compared_worst_first(seatrial, tmp_path):
    stories = {"broke": (1, "failed"), "slower": (100, 106), "cut": (1, "cancelled"), "gone": (1, None)}
    stories |= {"added": (None, 1), "faster": (100, 90), "mended": ("failed", 1), "level": (100, 104)}
    for id, pair in stories.items():
        for label, what in zip(("v1", "v2"), pair, strict=True):
            fields = {"label": label, "run_id": label, "date": clock.today(), "trial": True}
            if isinstance(what, int):
                fields |= {"measurements": [Measurement(metric="time", value=what)]}
                fields |= {"checks": [CheckResult(metric="time", passed=True, message="")]}
                entry = Entry(workload=workload_of(Test(name=id, run="true", **TIMED), tmp_path), round=1)
                RunRecord(SITE.output_root, label).entries.put(id, entry)
            if what:
                SITE.open_history().record(
                    result_of(id, what if isinstance(what, str) else "passed", **fields)
                )
    status, out, _ = seatrial("compare", "--runs", "v1", "v2", "--json", "--markdown", "table.md")
    assert status == 1 and [(row["id"], row["change"]) for row in strict_json(out)] == [
        *[("broke", "worse"), ("slower", "worse"), ("cut", "missing"), ("gone", "missing")],
        *[("added", "new"), ("faster", "better"), ("mended", "better"), ("level", "same")],
    ]
    assert "time 100 → 106 (+6.0%)" in (tmp_path / "table.md").read_text()
    assert "did you mean 'v1'" in seatrial("compare", "--runs", "v1.0", "v2")[2]
    assert "1 failed" in seatrial("report", "--label", "v2")[1]
    [row, *_] = strict_json(seatrial("history", "--json")[1])
    assert {"image", "accelerator", "seconds", "dimensions", "run_id", "label"} <= row.keys()


@pytest.mark.parametrize(
    ("where", "ids"),
    [
        ([("size", "7b")], "ab"),
        ([("size", "7b"), ("group", "x")], "a"),
        ([("size", "7b"), ("size", "7*")], "abc"),
    ],
)
async def test_where_picks_by_dimensions_and_labels(where, ids):
    sizes = {"a": ("7b", "x"), "b": ("7b", None), "c": ("70b", "x")}
    sample = suite_of(
        *(Test(name=id, run="true", dimensions={"size": s}, group=g) for id, (s, g) in sizes.items())
    )
    plan, _ = await prepare(sample.definition, SITE, {}, RunOptions(where=tuple(where)))
    assert "".join(test.id for test in plan.tests) == ids
    with pytest.raises(BadInput, match="no selected test has size=1b"):
        await prepare(sample.definition, SITE, {}, RunOptions(where=(("size", "1b"),)))


@pytest.mark.parametrize(
    ("image", "images"),
    [("h:5/b:2", ["h:5/a:1", "h:5/b:2"]), ("h:5/a=c@sha256:1", ["c@sha256:1", "h:5/b:1"]), ("c:1", None)],
)
def test_one_image_of_two_is_replaced(image, images):
    tests, problems = [Test(name=name, run="true", image=f"h:5/{name}:1") for name in "ab"], []
    replaced = [test.image for test in with_image(tests, image, False, problems)]
    assert (replaced == images and not problems) if images else "OLD=NEW" in problems[0]


def test_a_summary_keeps_names_and_log_lines_as_text():
    page = summary_page([result_of("a|b", "failed", headline="[x](http://x) <img>\n@team ```")])
    assert page.splitlines()[-1] == "| a¦b | failed | ```` [x](http://x) <img> @team ``` ```` |"
