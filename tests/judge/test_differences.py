import json
from datetime import UTC, date, datetime

import pytest

from seatrial import Result
from seatrial.judge import differences
from seatrial.judge.differences import compare_with_earlier_images, first_bad_night
from seatrial.report import compare
from seatrial.report.page.rows import rows_of
from seatrial.spec.result import CheckResult, Measurement


def night(day, verdict="passed", **fields):
    same = {"id": "t", "image": "gcr.io/p/i:1@sha256:aa", "definition": "d", "target": "a", "placement": "p"}
    when = {"date": date(2026, 1, day), "ended_at": datetime.now(UTC)}
    return Result(suite="s", run_id="r", verdict=verdict, headline="", **when, **same | fields)


def since_last_pass(result, past, packages=None):
    return differences.since_last_pass(result, past, lambda night: (packages or {}).get(night.date.day, {}))


def test_the_culprits_are_named():
    before = night(
        1, commit="a" * 40, code_version="1.0+x", spec={"run": "#1", "env.A": '"1"', "timeout": "5"}
    )
    spec = {"run": "#2", "env.A": '"2"', "env.B": '"3"', "timeout": "5"}
    after = night(2, "failed", commit="b" * 40, code_version="1.1+y", definition="new", spec=spec)
    packages = {
        1: {"absl": "1", "jax": "0.7.1", "six": "1"},
        2: {"absl": "2", "jax": "0.7.2", "six": "1", "a": "1"},
    }
    assert since_last_pass(after, [before], packages) == [
        "changed since its last pass, on 2026-01-01: packages (jax 0.7.1 → 0.7.2, absl 1 → 2, a 1 added); "
        'the test\'s definition (env.A "1" → "2", env.B "3" added, run); '
        "the code (commits aaaaaaaaaaaa..bbbbbbbbbbbb); Seatrial (1.0 → 1.1)"
    ]
    assert "packages" not in since_last_pass(after, [before], {2: packages[2]})[0]
    many = {1: {f"p{n}": "1" for n in range(20)}, 2: {f"p{n}": "2" for n in range(20)}}
    assert "and 12 more)" in since_last_pass(after, [before], many)[0]


def test_a_script_with_quotes_is_named_and_not_shown_escaped():
    before = night(1, spec={"run": '"true"'})
    after = night(2, "failed", definition="new", spec={"run": r'"echo \"a\""'})
    assert since_last_pass(after, [before], {1: {}, 2: {}})[0].endswith("the test's definition (run)")


def speeds(marks, image_from=0):
    """Nights that are good (g), slow and suspect (s), slow and not judged (u), an error (e), or failed (F)."""
    for day, mark in enumerate(marks, 1):
        checks = [CheckResult(metric="speed", passed=mark == "s", message="", regressed="speed")] * (
            mark in "sF"
        )
        measurements = [Measurement(metric="speed", value=100 if mark == "g" else 90)] * (mark != "e")
        verdict, image = (
            {"F": "failed", "e": "error"}.get(mark, "passed"),
            "new" if day > image_from else "old",
        )
        yield night(day, verdict, checks=checks, measurements=measurements, image=image)


@pytest.mark.parametrize(
    ("marks", "first"),
    [("gggF", 3), ("gggsF", 3), ("ggguF", 3), ("gggseFF", 3), ("gggsgsgF", 3), ("gsggsF", 4), ("ggugsF", 4)],
)
def test_a_regression_begins_on_its_first_slow_night(marks, first):
    nights = list(speeds(marks))
    assert first_bad_night(nights) == first
    assert rows_of(nights, lambda _: {})[0].since == nights[first].date


def test_an_image_that_changed_on_the_first_slow_night_is_named():
    *past, tonight = speeds("gggsF", image_from=3)
    assert since_last_pass(tonight, past) == [
        "changed between its last good night, 2026-01-03, and its first slow night, 2026-01-04: "
        "the image (old → new)"
    ]


def test_what_changed_since_the_last_pass():
    past = [night(1, definition="older"), night(2), night(3, "failed", definition="new")]
    tonight = night(4, "failed", image="gcr.io/p/i:2@sha256:bb", definition="new", placement="moved")
    assert since_last_pass(tonight, past) == [
        "changed since its last pass, on 2026-01-02: the image (i:1@aa → i:2@bb); the test's definition; "
        "the target's settings"
    ]
    assert "are the same" in since_last_pass(night(4, "failed", image="gcr.io/p/i:2@sha256:aa"), past)[0]
    assert "not recorded" in since_last_pass(tonight, [night(1, definition=None)])[0]
    assert since_last_pass(tonight, past[2:]) == []


def test_what_a_pair_means():
    stable = night(1, "failed", image="stable")
    assert "this image's dependencies" in compare_with_earlier_images(stable, [night(1)])[0]
    assert "what they share" in compare_with_earlier_images(stable, [night(1, "failed")])[0]
    assert compare_with_earlier_images(stable, [night(1, "error"), night(1, image="stable")]) == []


def test_packages_that_were_not_listed_are_unknown():
    [line] = since_last_pass(night(2, "failed"), [night(1)], {1: {"jax": "1"}})
    assert line.startswith("the image, definition")
    assert line.endswith("its packages are unknown")


def trained(day, rate, **texts):
    name = f"t-{day}abc"
    arguments = {"lr": rate, "logs": f"runs/Jan0{day}_02-00-0{day}_vm{day}", "run_name": "x" * day}
    texts |= {"args/text_summary": json.dumps(arguments), "file/text_summary": f"gs://b/{name}/m.txt"}
    return night(day, texts=texts, output=f"gs://b/s/{name}/")


def test_a_trainer_s_settings_are_compared_less_what_differs_on_every_run():
    passes = [trained(1, 0.1, seed="11", remat="full"), trained(2, 0.1, seed="22", remat="full")]
    assert differences.settings_since_last_pass(trained(3, 0.2, seed="33", remat="none"), passes) == [
        "its trainer's settings changed since 2026-01-02: args.lr 0.1 → 0.2, remat full → none"
    ]
    assert differences.settings_since_last_pass(trained(3, 0.1), [trained(2, 0.1)]) == []
    assert differences.settings_since_last_pass(trained(3, 0.1), [night(2)]) == []
    assert differences.all_changes(trained(1, 1), trained(2, 2), lambda _: {}) == ["setting args.lr 1 → 2"]


def test_compare_puts_checked_metrics_first():
    measured = [Measurement(metric=name, value=1, dimensions={"a": "b"}) for name in ("age", "loss", "zeal")]
    run = night(1, measurements=measured, checks=[CheckResult(metric="loss", passed=True, message="")])
    assert [row[""] for row in compare.rows(run, run)][-3:] == ["loss{a=b}", "age{a=b}", "zeal{a=b}"]
