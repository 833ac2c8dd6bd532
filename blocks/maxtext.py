"""MaxText's paths and log lines, as they are at its revision e591f30c, of August 2026."""

import math
import re
from collections.abc import Callable
from functools import partial

from seatrial import Evidence, LogContains

CONFIGS = "src/maxtext/configs"
ASSETS = "src/maxtext/assets"
SCRIPTS = "tests/end_to_end"
TRAIN = f"python3 -m maxtext.trainers.pre_train.train {CONFIGS}/base.yml"
DECODE = f"python3 -m maxtext.inference.decode {CONFIGS}/base.yml"

DECODED = LogContains(r"^Input `.*` -> `")
_STEP = re.compile(r"completed step: (\d+),.* loss: ([^,\s]+)")


def trains_to(*last_steps: int) -> Callable[[Evidence], None]:
    """Return a check that each training of a script reaches its last step. MaxText counts them from 0."""
    return partial(trains_with_a_finite_loss, last_steps=last_steps)


def trains_with_a_finite_loss(evidence: Evidence, last_steps: tuple[int, ...]) -> None:
    for host in range(evidence.hosts):
        due, seen = list(last_steps), "no step"
        for step, loss in (found.groups() for found in map(_STEP.search, evidence.log(host)) if found):
            assert math.isfinite(float(loss)), f"the loss is {loss} at step {step} on host {host}"
            due, seen = due[1:] if due[:1] == [int(step)] else due, f"step {step} last"
        assert not due, f"a training did not reach step {due[0]}; host {host} completed {seen}"


def on_devices(count: int) -> LogContains:
    """Return a check that all hosts found each other. One that did not may train alone, and exit 0."""
    check: LogContains = LogContains(rf"Num_devices: {count},", hosts="all")
    return check


def link(path: str, target: str) -> str:
    """Return a set-up for a script that names a path from before MaxText moved it."""
    return f"[ -e {path} ] || ln -s {target} {path}"
