"""Real trainers through the real engine: a healthy run passes, and a NaN or an early exit does not."""

import socket

import pytest

from tests.engine.running import run_tests
from tests.programs import program
from tests.trainers.suite import BIN, trainers

ENDS_EARLY = "it must reach step"
# By trainer: the cause of a NaN, what its headline says, and what that of an early exit says.
FAULTS = {
    "trainer": ("numerics", "grad_norm is NaN at step 25, and is never finite again", ENDS_EARLY),
    "torchrun": ("numerics", "is NaN at step 20", ENDS_EARLY),
    "lightning": ("numerics", "val_loss is NaN", ENDS_EARLY),
    "jax": ("numerics", "is NaN at step 20", ENDS_EARLY),
    "pytest": ("numerics", "2 of 4 cases failed", "the run ended in the middle of it"),
}
IN_CI = ("trainer", "torchrun")


def with_fault(name, fault, taken):
    taken.append(probe := socket.create_server(("127.0.0.1", 0)))
    tests = trainers.definition.function(fault=fault, port=probe.getsockname()[1])
    return next(test for test in tests if test.name == name).replace(name=fault)


@pytest.mark.parametrize(
    "name", [n if n in IN_CI else pytest.param(n, marks=pytest.mark.slow) for n in FAULTS]
)
def test_only_a_healthy_run_passes(prefect, name):
    program(str(BIN / "torchrun"))
    taken = []
    tests = [with_fault(name, fault, taken) for fault in ("none", "nan", "exit")]
    for probe in taken:
        probe.close()
    night = run_tests(*tests)
    headlines = {id: result.headline for id, result in night.results.items()}
    assert night.verdicts == {"none": "passed", "nan": "failed", "exit": "failed"}, headlines
    cause, nan, early = FAULTS[name]
    assert (night.results["nan"].cause, nan in headlines["nan"]) == (cause, True), headlines
    assert early in headlines["exit"]
