import pytest

from seatrial import GkeCluster, GpuVms, Test
from seatrial.spec.target import settle_ids

TARGETS = {
    "jobset": GkeCluster(project="p", location="l", name="n"),
    "job": GkeCluster(project="p", location="l", name="n", jobset=False),
    "vm": GpuVms(project="p", zone="us-east5-b"),
}


def on(target, name="t", accelerator="v100-2", **fields):
    return Test(name=name, run="true", target=target, accelerator=accelerator, **fields)


@pytest.mark.parametrize(
    ("test", "id"),
    [
        (on("jobset"), "t-v100-2"),
        (on("job"), "t-nvidia-tesla-v100"),
        (on("vm"), "t-nvidia-tesla-v100"),
        (on("vm", id="mine"), "mine"),
        (on("job", accelerator="v4-8"), "t-v4-8"),
        (on("unknown"), "t-v100-2"),
    ],
)
def test_the_id_is_xlmls_for_the_target(test, id):
    (settled,), problems = settle_ids([test], TARGETS)
    assert (settled.id, problems) == (id, [])


def test_after_and_needs_follow_by_test_or_by_final_id():
    first = on("vm", "a")
    second = on("job", "b", after=[first], needs=["a-nvidia-tesla-v100"])
    (_, second), problems = settle_ids([first, second], TARGETS)
    assert (second.after, second.needs, problems) == (("a-nvidia-tesla-v100",), ("a-nvidia-tesla-v100",), [])


def test_twins_may_follow_each_other_but_a_third_test_must_say_which():
    first = on("vm")
    twin = first.replace(target="jobset", after=[first])
    (_, settled), problems = settle_ids([first, twin], TARGETS)
    assert (settled.after, problems) == (("t-nvidia-tesla-v100",), [])
    _, (problem,) = settle_ids([first, twin, on("vm", "third", needs=[first])], TARGETS)
    assert "may be 't-nvidia-tesla-v100' or 't-v100-2'" in problem
