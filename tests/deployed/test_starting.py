import re

import pytest

from tests.deployed.runs import GEMMA, LLAMA, SFT
from tests.helpers import wait_for

pytestmark = pytest.mark.slow


def test_a_schedule_fires_by_itself(deployed, desk):
    desk.finish({"smoke": 1.0})
    assert "every_minute" in deployed.scheduled
    deployed.set_schedule("every_minute", active=True)
    try:
        wait_for(lambda: desk.ran, "the schedule", seconds=300)
    finally:
        deployed.set_schedule("every_minute", active=False)
    run = deployed.run(desk.run_ids[0])
    assert run.ended().is_completed()
    for other in deployed.client.read_flow_runs():  # the next minute's may have begun
        if other.auto_scheduled and not other.state.is_scheduled():
            deployed.run(other.id).ended()
    assert run.read().auto_scheduled
    assert run.results["smoke"].date == run.read().expected_start_time.date()


def from_the_command_line(deployed, parameter):
    name = f"maxtext_pretraining/{deployed.deployments['maxtext_pretraining'].name}"
    said = deployed.command("prefect", "deployment", "run", name, "-p", parameter)
    return deployed.run(re.search(r"UUID: (\S+)", said)[1])


def test_only_runs_those_tests_and_what_they_need(deployed, desk):
    desk.finish({"llama2-7b": 1.0, "llama2-7b-sft": 1.0})
    run = from_the_command_line(deployed, "only=*-sft")
    assert run.ended().is_completed()
    assert run.verdicts == {LLAMA: "passed", SFT: "passed"}
    assert desk.ran == ["llama2-7b", "llama2-7b-sft"]


def test_a_bad_parameter_fails_before_hardware_is_taken(deployed, desk):
    state = from_the_command_line(deployed, f'only=["{GEMMA}", "lamma2-7b"]').ended()
    assert state.is_failed()
    assert re.search(f"no test's id matches 'lamma2-7b'.*{LLAMA}", state.message)
    state = from_the_command_line(deployed, "date=yesterday").ended()
    assert state.is_failed()
    assert "valid date" in state.message
    assert not desk.created


def test_an_image_is_judged_against_another_by_a_deployments_parameters(deployed):
    images = {name: f"{deployed.images}/{name}:1" for name in ("candidate", "release")}
    for name, loss in (("candidate", "1.2"), ("release", "1.0")):
        deployed.registry.push(images[name])
        deployed.cluster.add_image(images[name].partition(":")[0], env={"LOSS": loss})
    base = f"{images['candidate']}={images['release']}"
    run = deployed.start("gated", image=images["candidate"], against=base, label="rc1")
    assert "loss is 20% worse" in run.ended().message
    result = run.results["timed"]
    assert (result.against.verdict, result.label, result.trial, len(run.results)) == ("worse", "rc1", True, 4)
