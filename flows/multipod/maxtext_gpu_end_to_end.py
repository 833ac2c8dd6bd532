from collections.abc import Iterator
from datetime import timedelta

from blocks import images
from seatrial import Test, suite

LOGS = "gs://runner-maxtext-logs"
DATA = "gs://maxtext-dataset"
TWO_STEPS = (
    f"MaxText/configs/base.yml base_output_directory={LOGS} dataset_path={DATA}"
    " steps=2 enable_checkpointing=false attention=dot_product"
)
RUN_NAME = "run_name=$SEATRIAL_RUN_NAME"
TRAIN = f"python3 -m MaxText.train {TWO_STEPS} {RUN_NAME}"
DECODE = f"python3 -m MaxText.decode {TWO_STEPS} max_target_length=128 per_device_batch_size=1 {RUN_NAME}"
GENERATE = f"bash end_to_end/test_generate_param_only_checkpoint.sh -r $SEATRIAL_RUN_NAME -o {LOGS} -d {DATA}"
SPARE_MEMORY = {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.65", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}

SMALL_MODEL = {
    "train-c4-data": TRAIN,
    "train-synthetic-data": f"{TRAIN} dataset_type=synthetic",
    "train-flash": f"{TRAIN} attention=cudnn_flash_te",
    "train-quarter-batch-size": f"{TRAIN} per_device_batch_size=0.25 ici_tensor_parallelism=4",
    "train-int8": f"{TRAIN} quantization=int8",
    "train-fp8": f"{TRAIN} quantization=fp8",
    "decode": DECODE,
    "decode-quarter-batch-size": f"{DECODE} per_device_batch_size=.25 ici_tensor_parallelism=4",
    "generate-param-only-checkpoint": f"{GENERATE} -i 4 -a dot_product",
    "generate-param-only-checkpoint-int8": f"{GENERATE} -i 4 -q int8 -a dot_product",
    "grain-checkpoint-determinism": (
        f"bash end_to_end/test_checkpointing.sh runner {LOGS} {DATA} False c4-array_record dot_product"
    ),
    "checkpoint-compatibility": (
        f"bash end_to_end/test_checkpoint_compatibility.sh runner {LOGS} {DATA} dot_product"
    ),
}


@suite(
    team="multipod",
    cron="0 4 * * *",
    work_pool="gpu",
    tags=["multipod_team", "maxtext", "stable", "nightly", "mlscale_devx"],
)
def maxtext_gpu_end_to_end() -> Iterator[Test]:
    """Training, decoding and checkpoints on H100s."""
    for name, run in SMALL_MODEL.items():
        yield from on_a3_then_a3plus(name, run, env=SPARE_MEMORY)
    for nodes in (1, 2):
        run = f"bash MaxText/configs/a3/llama_2_7b/{nodes}vm.sh"
        yield from on_a3_then_a3plus(f"llama2-7b-train-{nodes}node", run, nodes=nodes)
    yield from on_a3_then_a3plus("llama2-7b", "bash end_to_end/gpu/a3/test_llama2_7b.sh")


def on_a3_then_a3plus(name: str, run: str, nodes: int = 1, env: dict[str, str] | None = None) -> list[Test]:
    a3 = Test(
        name=f"maxtext-stable-stack-{name}",
        target="a3",
        accelerator="h100-80gb-8",
        replicas=nodes,
        image=images.MAXTEXT_GPU_STABLE,
        env=env or {},
        run=run,
        timeout=timedelta(hours=5),
    )
    return [a3, a3.replace(target="a3plus", accelerator="h100-mega-80gb-8", after=[a3])]
