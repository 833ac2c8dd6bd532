from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from blocks import images, maxtext
from blocks.maxtext import CONFIGS, DECODED, SCRIPTS, trains_to
from seatrial import Test, suite

LOGS = "gs://runner-maxtext-logs"
DATA = "gs://maxtext-dataset"
TWO_STEPS = f"base_output_directory={LOGS} dataset_path={DATA} steps=2 enable_checkpointing=false attention=dot_product"
RUN_NAME = "run_name=$SEATRIAL_RUN_NAME"
TRAIN = f"{maxtext.TRAIN} {TWO_STEPS} {RUN_NAME}"
DECODE = f"{maxtext.DECODE} {TWO_STEPS} max_target_length=128 per_device_batch_size=1 {RUN_NAME}"
GENERATE = f"bash {SCRIPTS}/test_generate_param_only_checkpoint.sh -r $SEATRIAL_RUN_NAME -o {LOGS} -d {DATA}"
# Under a name that was used before, MaxText would resume from an earlier night's checkpoint.
RESUME = f"$SEATRIAL_RUN_NAME {LOGS} {DATA}"
ENV = {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.65", "TF_FORCE_GPU_ALLOW_GROWTH": "true", "M_HARDWARE": "gpu"}

TRAININGS = {
    "train-c4-data": TRAIN,
    "train-synthetic-data": f"{TRAIN} dataset_type=synthetic",
    "train-flash": f"{TRAIN} attention=cudnn_flash_te",
    "train-quarter-batch-size": f"{TRAIN} per_device_batch_size=0.25 ici_tensor_parallelism=4",
    "train-int8": f"{TRAIN} quantization=int8",
    "train-fp8": f"{TRAIN} quantization=fp8",
}
DECODINGS = {
    "decode": DECODE,
    "decode-quarter-batch-size": f"{DECODE} per_device_batch_size=.25 ici_tensor_parallelism=4",
}
CONVERSIONS = {
    "generate-param-only-checkpoint": f"{GENERATE} -i 4 -a dot_product",
    "generate-param-only-checkpoint-int8": f"{GENERATE} -i 4 -q int8 -a dot_product",
}


@suite(
    team="multipod",
    cron="0 4 * * *",
    work_pool="gpu",
    tags=["multipod_team", "maxtext", "stable", "nightly", "mlscale_devx"],
)
def maxtext_gpu_end_to_end() -> Iterator[Test]:
    """Training, decoding and checkpoints on H100s."""
    for runs, checks in (
        (TRAININGS, [trains_to(1)]),
        (DECODINGS, [DECODED]),
        (CONVERSIONS, [trains_to(4), DECODED]),
    ):
        for name, run in runs.items():
            yield from on_a3_then_a3plus(name, run, env=ENV, checks=checks)
    # The script compares its two trainings' losses, so the second must repeat the first one's last step.
    yield from on_a3_then_a3plus(
        "grain-checkpoint-determinism",
        f"bash {SCRIPTS}/test_checkpointing.sh {RESUME} grain dot_product",
        env=ENV | {"M_SAVE_CHECKPOINT_ON_COMPLETION": "false"},
        checks=[trains_to(4, 4, 9)],
    )
    run = f"bash {SCRIPTS}/test_checkpoint_compatibility.sh {RESUME} dot_product"
    yield from on_a3_then_a3plus("checkpoint-compatibility", run, env=ENV, checks=[trains_to(2, 4, 6)])
    for nodes in (1, 2):
        yield from on_a3_then_a3plus(
            f"llama2-7b-train-{nodes}node",
            f"bash {CONFIGS}/gpu/a3/llama_2_7b/{nodes}vm.sh",
            setup=maxtext.link(f"{CONFIGS}/models/gpu", "../gpu/models"),
            replicas=nodes,
            checks=[trains_to(29), maxtext.on_devices(8 * nodes)],
        )
    run = f"bash {SCRIPTS}/gpu/a3/test_llama2_7b.sh"
    yield from on_a3_then_a3plus("llama2-7b", run, checks=[trains_to(29), DECODED])


def on_a3_then_a3plus(name: str, run: str, **fields: Any) -> list[Test]:
    a3 = Test(
        name=f"maxtext-stable-stack-{name}",
        target="a3",
        accelerator="h100-80gb-8",
        image=images.MAXTEXT_GPU_STABLE,
        run=run,
        timeout=timedelta(hours=5),
        **fields,
    )
    return [a3, a3.replace(target="a3plus", accelerator="h100-mega-80gb-8", after=[a3])]
