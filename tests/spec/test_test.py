import pickle
from datetime import timedelta

import pytest
from pydantic import ValidationError

from seatrial import JsonLines, LogPattern, TensorBoard, Threshold
from seatrial.spec.base import gathering_problems
from seatrial.spec.errors import BadInput
from seatrial.spec.test import Test


def make(**fields):
    return Test(**{"name": "train", "run": "true"} | fields)


REFUSED = [
    ({"timout": timedelta(hours=1)}, "unknown field 'timout'; did you mean 'timeout'?"),
    ({"run": ("a", "b")}, "run: must be one bash script, not a tuple; join"),
    ({"setup": ["a"]}, "setup: must be one bash script, not a list"),
    ({"run": " \n"}, "run: is empty"),
    ({"run": "a\0"}, "NUL"),
    ({"run": "é" * 50_001}, "over 100,000 bytes"),
    ({"timeout": 60}, "timeout: 60 has no unit; add one, as in 60m, or in Python timedelta(minutes=60)"),
    ({"queue_timeout": 1.5}, "has no unit"),
    ({"stall_timeout": "60"}, "has no unit"),
    ({"timeout": timedelta(0)}, "timeout: Input should be greater than 0"),
    ({"timeout": timedelta(days=31)}, "30 days"),
    ({"replicas": 0}, "replicas: "),
    ({"replicas": 1025}, "1024"),
    ({"env": {"A-B": "1"}}, "is not a variable's name"),
    ({"env": {"SEATRIAL_OUTPUT": "x"}}, "Seatrial sets SEATRIAL_OUTPUT"),
    ({"env": {"PATH": "/opt/bin:$PATH"}}, "put `export PATH=…` in the script"),
    ({"env": {"DATA": "~/data"}}, "no shell expands"),
    ({"env": {"TOKEN": "x"}, "secrets": ["TOKEN"]}, "TOKEN is in both env and secrets"),
    ({"secrets": "TOKEN"}, "secrets: must be a list"),
    ({"after": "other"}, "after: must be a list"),
    ({"needs": make(name="other")}, "needs: must be a list"),
    ({"metrics": TensorBoard("tb")}, "metrics: must be a list"),
    ({"checks": Threshold("loss", at_most=1)}, "checks: must be a list"),
    ({"owner": "two\nlines"}, "on one line"),
    ({"id": "x" * 201}, "1 to 200"),
]


@pytest.mark.parametrize(("fields", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_a_refusal_names_the_test_and_the_fix_and_is_the_same_when_gathered(fields, message):
    with pytest.raises(BadInput) as raised:
        make(**fields)
    [problem] = raised.value.problems
    assert problem.startswith("test 'train': ") and message in problem
    with gathering_problems() as problems:
        salvaged = make(**fields)
    assert problems == [problem]
    assert salvaged.id == "train"


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Test(name="train"), "run is required"),
        (lambda: Test(run="true"), "a test with no name: name is required"),
        (lambda: Threshold("loss"), "'loss' has no limit"),
        (lambda: Threshold("loss", at_least=2, at_most=1), "swap them"),
        (lambda: Threshold("loss", at_most=float("nan")), "finite"),
        (lambda: Threshold("loss", at_most=1, reduce="avg"), "'mean'"),
        (lambda: Threshold("loss", atmost=1), "did you mean 'at_most'"),
        (lambda: LogPattern("("), "not a regular expression"),
        (lambda: LogPattern(r"(?P<step>\d+)"), "no named group"),
        (lambda: JsonLines(), "path is required"),
        (lambda: TensorBoard("tb", include="loss"), "must be a list"),
    ],
)
def test_parts_are_refused_too(build, message):
    with pytest.raises(BadInput, match=message):
        build()
    with gathering_problems() as problems:
        build()
    assert len(problems) == 1 and message in problems[0]


def test_all_problems_are_gathered_each_under_its_own_test():
    with gathering_problems() as problems:
        first = make(name="a", timeout=5, replicas=0, checks=[Threshold("loss")], owner="training")
        make(name="good", after=[first])
        make(name="b", metrics=[LogPattern("(")])
        Threshold("stray")
    owners = [problem.split(":")[0] for problem in problems]
    assert owners == ["test 'a'"] * 3 + ["test 'b'", "Threshold"]
    assert first.owner == "training"
    with pytest.raises(BadInput):
        make(timeout=5)


def test_one_mistake_gives_no_false_second_one():
    with gathering_problems() as problems:
        a = make(name="a", env={"T": "x"}, secrets=["T"])
        b = make(name="b", env={"T": "x"}, secrets=["T"], accelerator="v4-8")
    assert (a.id, b.id, len(problems)) == ("a", "b-v4-8", 2)


@pytest.mark.parametrize(
    ("fields", "id"),
    [
        ({}, "train"),
        ({"replicas": 4}, "train"),
        ({"accelerator": "v4-8"}, "train-v4-8"),
        ({"accelerator": "v4-8", "replicas": 2}, "train-2xv4-8"),
        ({"accelerator": "h100-80gb-8", "replicas": 2}, "train-h100-80gb-8"),
        ({"accelerator": "v4-8", "id": "mine"}, "mine"),
    ],
)
def test_ids(fields, id):
    assert make(**fields).id == id


def test_replace_validates_and_drops_an_id_that_no_longer_fits():
    test = make(id="mine", accelerator="v4-8", checks=[Threshold("loss", at_most=1)])
    assert test.replace() == test
    assert test.replace(run="false", accelerator="v4-8").id == "mine"
    assert test.replace(name="eval").id == "eval-v4-8"
    assert test.replace(accelerator="v4-16").id == "train-v4-16"
    assert test.replace(replicas=2).id == "train-2xv4-8"
    assert test.replace(replicas=2, id="two").id == "two"
    with pytest.raises(BadInput, match="has no unit"):
        test.replace(timeout=5)
    with pytest.raises(ValidationError, match="frozen"):
        test.run = "false"


def test_predecessors_are_ids_each_once():
    other = make(name="other", accelerator="v4-8")
    assert make(needs=[other], after=["first", other]).predecessors == ("other-v4-8", "first")


def test_a_script_saved_on_windows_reads_as_a_clean_one():
    assert make(run="\ufeffa\r\nb\r\n").run == "a\nb\n"


@pytest.mark.parametrize(
    "script",
    ["echo a\rexit 3", "# it's\rexit 3 # it's", "true\necho 'a' \\\r b", "a\r\r\nb", 'echo \\"\r\\"'],
)
@pytest.mark.parametrize("field", ["setup", "run"])
def test_lines_that_end_in_a_lone_cr_are_refused(field, script):
    with pytest.raises(BadInput, match=rf"{field}: line \d holds a lone carriage return"):
        make(**{field: script})


def test_a_quoted_cr_is_kept():
    assert make(run="printf '1\r' \"2\r\"").run == "printf '1\r' \"2\r\""


def test_numbers_in_env_become_text():
    assert make(env={"STEPS": 10}).env == {"STEPS": "10"}


def test_it_survives_json_and_pickle():
    sources = [TensorBoard("tb"), JsonLines("m.jsonl", reduce="mean"), LogPattern("(?P<loss>.+)")]
    test = make(id="mine", metrics=sources, checks=[Threshold("loss", at_most=1)], timeout=timedelta(days=2))
    assert Test.model_validate_json(test.model_dump_json()) == test
    assert pickle.loads(pickle.dumps(test)) == test
