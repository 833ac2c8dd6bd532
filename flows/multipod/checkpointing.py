import re
from collections.abc import Iterator
from datetime import timedelta
from functools import partial
from typing import Literal

from blocks import images, maxtext
from seatrial import (
    Evidence,
    GkeOptions,
    LogContains,
    LogPattern,
    Result,
    Test,
    interrupt,
    provisioned,
    run_workload,
    suite,
    validate_metrics,
    wait_for_log,
)

# These fit MaxText's lines, and those of the demo's trainer.
STEP = r"step:? (?P<step>\d+)[,:].* loss:? (?P<loss>[^,\s]+)"
SAVED = r"Saved a checkpoint at step (\d+)"
RESTORED = r"[Rr]estoring from .*step \d+"

MAXTEXT = (
    f"{maxtext.TRAIN} run_name=$SEATRIAL_RUN_NAME"
    " base_output_directory=$SEATRIAL_OUTPUT dataset_type=synthetic"
    " steps=1000 checkpoint_period=200 async_checkpointing=false"
)


async def lose_a_host(test: Test) -> Result:
    async with provisioned(test) as workload:
        await wait_for_log(workload, r"Saved a checkpoint at step 200\b", host=0)
        await interrupt(workload, host=1)
        outcome = await run_workload(workload)
    return await validate_metrics(workload, outcome)


def resumes_without_a_gap(evidence: Evidence, steps: range) -> None:
    saved, seen = 0, set()
    for line in evidence.log(host=0):
        if checkpoint := re.search(SAVED, line):
            saved = int(checkpoint[1])
        elif trained := re.search(STEP, line):
            seen.add(step := int(trained["step"]))
            # MaxText prints a step's loss one step late.
            assert step >= saved - 1, (
                f"it went back to step {step}, though it had a checkpoint of step {saved}"
            )
    missing = sorted(set(steps) - seen)
    assert not missing, f"{len(missing)} steps are missing, from step {missing[0]}"


@suite(team="multipod", cron="0 8 * * *", work_pool="tpu", tags=["multipod_team", "maxtext", "stable"])
def checkpointing(trainer: Literal["maxtext", "demo"] = "maxtext") -> Iterator[Test]:
    """A run that loses a host must resume from its last checkpoint. With `demo`, it runs on this machine."""
    steps = range(1000) if trainer == "maxtext" else range(100, 1501, 100)
    here = Test(
        name="resume-after-losing-a-host",
        replicas=2,
        run="python -P -m seatrial.demo.train --learning-rate 0.3 --checkpoints --pause 1",
        env={"OMP_NUM_THREADS": "1"},
        options=GkeOptions(max_restarts=1),
        timeout=timedelta(minutes=45),
        steps=lose_a_host,
        metrics=[LogPattern(STEP)],
        checks=[partial(resumes_without_a_gap, steps=steps), LogContains(RESTORED)],
    )
    on_tpus = {"target": "v4-8", "accelerator": "v4-8", "image": images.MAXTEXT_TPU_STABLE}
    checks = [*here.checks, maxtext.trains_to(steps[-1]), maxtext.on_devices(8)]
    yield here if trainer == "demo" else here.replace(**on_tpus, run=MAXTEXT, env={}, checks=checks)
