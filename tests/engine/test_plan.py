import asyncio
import itertools
import sys
from collections.abc import Sequence
from datetime import UTC, date, datetime, timedelta
from uuid import uuid4

import pytest

from seatrial import (
    BadInput,
    GkeCluster,
    GkeOptions,
    Json,
    Local,
    LogPattern,
    Site,
    TensorBoard,
    Test,
    Threshold,
    suite,
)
from seatrial.flows.discover import find_suites
from seatrial.plan import validation
from seatrial.plan.build import make_plan, prepare
from seatrial.plan.validation import in_test
from tests.engine.running import suite_of

SITE = Site(name="testing")


def plan(function, settings=None, **parameters):
    flow = suite(team="testing", name="sample", **settings or {})(function)
    return make_plan(flow.definition, SITE, parameters)


def problems(function, settings=None, **parameters):
    with pytest.raises(BadInput) as raised:
        plan(function, settings, **parameters)
    return raised.value.problems


def chain(steps: int = 10):
    yield Test(name="build", run="true", image="a")
    yield Test(name="pinned", run="true", image="a", needs=["build"], env={"STEPS": steps})
    yield Test(name="stable", run="true", image="b", after=["pinned"])


def test_all_problems_come_at_once(monkeypatch):
    monkeypatch.delenv("NO_SUCH", raising=False)

    @suite(team="testing", cron="61 * * * *")
    def broken():
        yield Test(name="twin", run="true")
        yield Test(name="twin", run="true")
        yield Test(name="hen", run="true", after=["egg"])
        yield Test(name="egg", run="true", needs=["hen"])
        yield Test(name="typo", run="true", imge="x")
        yield Test(name="lost", run="true", target="locl")
        yield Test(name="chip", run="true", accelerator="v4-9")
        yield Test(name="locked", run="true", secrets=["NO_SUCH"])
        yield Test(name="tuple", run=("a", "b"))
        yield Test(name="number", run="true", timeout=90)
        yield Test(name="syntax", run="if true; then")
        yield Test(name="orphan", run="true", after=["twim"])
        yield Test(name="blind", run="true", checks=[Threshold("loss", at_most=1)])
        yield Test(name="vague", run="true", env={"FROM": "{needs}"})

    with pytest.raises(BadInput) as raised:
        asyncio.run(prepare(broken.definition, SITE, {}))
    expected = [
        ("bad cron", "0 4 * * *"),
        ("'twin'", "duplicate id"),
        ("hen → egg", "remove one"),
        ("'typo'", "did you mean 'image'?"),
        ("'lost'", "did you mean 'local'?"),
        ("'chip-v4-9'", "did you mean 'v4-8'?"),
        ("'locked'", "export it"),
        ("'tuple'", "join"),
        ("'number'", "timedelta(minutes=90)"),
        ("'syntax'", "bash -n"),
        ("'orphan'", "did you mean 'twin'?"),
        ("'blind'", "add metrics="),
        ("'vague'", "$SEATRIAL_NEEDS"),
    ]
    for words in expected:
        assert any(all(word in problem for word in words) for problem in raised.value.problems), words
    assert len(raised.value.problems) == len(expected)


def test_plan_loads_no_secret():
    assert plan(lambda: [Test(name="locked", run="true", secrets=["NO_SUCH"])]).tests


def test_an_env_that_no_process_could_be_given_is_refused():
    def problems(count):
        test = Test(name="a", run="true", env={f"V{n}": "x" * 90_000 for n in range(count)})
        return list(in_test(test, Site(name="any")))

    assert problems(11) == []
    assert "the limit is 1,000,000; move the large values into files" in problems(34)[0]


def test_no_tests_and_too_many():
    assert "no tests" in problems(lambda: [])[0]
    assert "over 5,000" in problems(lambda: (Test(name=f"t{n}", run="true") for n in itertools.count()))[0]


@pytest.mark.parametrize("cron", ["0 0 30 2 *", "daily", "* * * * * *", ""])
def test_bad_crons(cron):
    assert "bad cron" in problems(chain, {"cron": cron})[0]


def test_only_brings_in_needs_and_not_after():
    assert [test.id for test in plan(chain, only=["pin*"]).tests] == ["build", "pinned"]
    assert [(test.id, test.after) for test in plan(chain, only="stable").tests] == [("stable", ())]
    assert "did you mean '*tab*'?" in problems(chain, only=["pinned", "tab"])[0]


def test_a_changed_parameter_or_image_makes_a_trial():
    assert not plan(chain, steps="10", date="2026-01-02", only=["build"]).trial
    assert plan(chain, date="2026-01-02").date == date(2026, 1, 2)
    changed = plan(chain, steps="3")
    assert (changed.trial, changed.tests[1].env) == (True, {"STEPS": "3"})
    replaced = plan(chain, only=["pinned"], image="c")
    assert (replaced.trial, {test.image for test in replaced.tests}) == (True, {"c"})


def test_a_default_given_in_json_is_no_trial():
    def sweep(sizes: Sequence[int] = (1, 2)):
        return chain()

    assert (plan(sweep, sizes="[1, 2]").trial, plan(sweep, sizes="[2, 1]").trial) == (False, True)


def test_mistakes_that_would_show_only_later():
    def untrue_default(steps: int = None):  # noqa: RUF013
        return chain()

    def reading(path):
        return lambda: [Test(name="t", run="true", metrics=[TensorBoard(path)])]

    assert "steps=None" in problems(untrue_default)[0]
    assert "SystemExit" in problems(lambda: sys.exit(0))[0]
    assert "changes from call to call" in problems(lambda: [Test(name=uuid4().hex, run="true")])[0]
    assert "use a local path, gs:// or s3://" in problems(reading("az://bucket/tb"))[0]
    assert "** must stand alone" in problems(reading("**.tfevents"))[0]


def test_bad_parameters():
    assert "not a dataset" in problems(chain, {"dataset": "project.data"})[0]
    assert "these tests have: a, b" in problems(chain, image="c")[0]
    assert "valid integer" in problems(chain, steps="many")[0]
    assert "did you mean 'steps'?" in problems(chain, step="1")[0]
    assert "built-in" in problems(lambda image="a": chain())[0]
    assert "-p path=" in problems(lambda path: chain())[0]


def test_a_bare_placeholder_in_a_script_is_warned_of():
    [warning] = plan(lambda: [Test(name="t", run="date=1; echo {date} ${date}; echo ${output:-}")]).warnings
    assert "$SEATRIAL_DATE" in warning


def test_a_test_that_can_never_fit_is_refused():
    site = Site(name="small", targets={"local": Local(capacity=8)})
    tests = [Test(name="t", run="true", accelerator="v5p-8", replicas=slices) for slices in (2, 3)]
    with pytest.raises(BadInput) as raised:
        make_plan(suite(team="testing", name="sample")(lambda: tests).definition, site, {})
    [problem] = raised.value.problems
    assert "'t-3xv5p-8': it takes 12, and target 'local' has a capacity of 8" in problem


def test_a_chain_longer_than_the_period_is_warned_of():
    assert not plan(chain, {"cron": "0 */3 * * *"}).warnings
    [warning] = plan(chain, {"cron": "0 4,6 * * *"}).warnings
    assert "'stable': the timeouts of its chain add up to 3 h, and the suite runs every 2 h" in warning


def test_the_flow_shows_its_own_and_the_built_in_parameters():
    schema = suite(team="testing")(chain).parameters
    assert list(schema.properties) == [
        "steps",
        "only",
        "date",
        "image",
        "site",
        "failed",
        "reuse",
        "keep",
        "label",
        "against",
        "pairs",
        "record",
    ]
    assert (schema.properties["steps"]["type"], schema.required) == ("integer", [])


def test_suites_are_found_by_name_in_spite_of_a_broken_neighbour(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "flows/team").mkdir(parents=True)
    source = "\ufefffrom seatrial import suite\r\n@suite(team='t')\r\ndef nightly(): yield\r\n"
    (tmp_path / "flows/team/good.py").write_text(source)
    with pytest.raises(BadInput, match="did you mean 'nightly'"):
        find_suites("nighty")
    (tmp_path / "flows/team/bad.py").write_text("from seatrial import Test\nundefined\n")
    assert [found.name for found in find_suites("nightly")] == ["nightly"]
    with pytest.raises(BadInput, match=r"bad\.py:2: NameError"):
        find_suites(None)


def test_a_date_after_tomorrow_is_refused():
    definition, today = suite_of(Test(name="a", run="true")).definition, datetime.now(UTC).date()
    assert make_plan(definition, Site(name="any"), {"date": today + timedelta(1)}).date > today
    with pytest.raises(BadInput, match="is in the future"):
        make_plan(definition, Site(name="any"), {"date": today + timedelta(3)})


def test_a_definition_that_changes_from_call_to_call_gets_a_warning():
    @suite(team="testing")
    def stamped():
        yield Test(name="a", run="true", env={"ID": uuid4().hex})
        yield Test(name="b", run="true", dimensions={"label": uuid4().hex})

    [warning] = make_plan(stamped.definition, SITE, {}).warnings
    assert warning.startswith("test 'a': its definition changes from call to call")


MOUNTED = {"spec": {"containers": [{"volumeMounts": [{"name": "nfs", "mountPath": "/shared"}]}]}}


@pytest.mark.parametrize(
    ("output", "source", "patch", "is_refused"),
    [
        ("/shared/out", Json("result.json"), None, True),
        ("/shared/out", Json("{shared}result.json"), None, True),
        ("/shared-not/out", Json("{output}result.json"), MOUNTED, True),
        ("/shared/out", Json("result.json"), MOUNTED, False),
        ("/shared/out", Json("gs://bucket/{run_name}.json"), None, False),
        ("/shared/out", LogPattern(r"loss (?P<loss>\S+)"), None, False),
        ("gs://bucket/out", Json("result.json"), None, False),
    ],
)
def test_files_in_an_output_that_no_pod_can_write_are_refused(output, source, patch, is_refused):
    site = Site(name="a", output=output, targets={"c": GkeCluster(project="p1", location="l1", name="c")})
    where = {
        "target": "c",
        "accelerator": "v4-8",
        "image": "example/image",
        "options": GkeOptions(pod_patch=patch),
    }
    problems = validation.in_test(Test(name="a", run="true", metrics=[source], **where), site)
    assert ["cannot write to the local folder" in problem for problem in problems] == [True] * is_refused


def test_what_a_target_notes_of_its_tests_is_one_warning():
    cluster = GkeCluster(project="p1", location="l1", name="c", service_account="tests")
    tests = [Test(name=name, run="true", target="c", accelerator="v4-8", image="a/b") for name in "xy"]
    plan = make_plan(
        suite(team="a", name="s")(lambda: tests).definition, Site(name="a", targets={"c": cluster}), {}
    )
    assert ["and 1 more: its pods use the node's network" in warning for warning in plan.warnings] == [True]
