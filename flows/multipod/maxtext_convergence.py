from collections.abc import Iterator
from datetime import timedelta

from blocks import images, maxtext
from seatrial import TensorBoard, Test, Threshold, suite

RESULTS = "gs://ml-auto-solutions/output/maxtext/stable/automated"
MAX_LOSS = 2.7
STEPS = 10_200  # MaxText counts them from 0
TRAIN = (
    f"bash {maxtext.SCRIPTS}/tpu/test_convergence_1b_params.sh OUTPUT_PATH={RESULTS}/$SEATRIAL_DATE"
    f" DATASET_PATH=gs://max-datasets-rogue LOSS_THRESHOLD={MAX_LOSS} STEPS={STEPS} EVAL_INTERVAL=5000"
)


@suite(
    team="multipod",
    cron="0 6 * * *",
    work_pool="tpu",
    tags=["multipod_team", "maxtext", "stable", "mlscale_devx"],
    max_parallel=2,
)
def maxtext_convergence() -> Iterator[Test]:
    """A model of 1B parameters must reach its loss, in each precision and with each input pipeline."""
    bf16 = Test(
        name="maxtext-convergence-bf16",
        target="v4-128",
        accelerator="v4-128",
        image=images.MAXTEXT_TPU_STABLE,
        env={"M_RUN_NAME": "{run_name}"},
        run=f"{TRAIN} DATASET_TYPE=tfds",  # the default is grain, which has its own test
        timeout=timedelta(hours=5),
        metrics=[TensorBoard(RESULTS + "/{date}/{run_name}/tensorboard/{run_name}/events.out.tfevents.*")],
        checks=[Threshold("learning/loss", at_most=MAX_LOSS, min_step=STEPS - 1), maxtext.on_devices(64)],
    )
    yield bf16
    yield bf16.replace(name="maxtext-convergence-int8", env=bf16.env | {"M_QUANTIZATION": "int8"})
    yield bf16.replace(
        name="maxtext-convergence-subset-hosts",
        env=bf16.env | {"M_EXPANSION_FACTOR_REAL_DATA": "2"},
        after=[bf16],
    )
    for dataset in ("grain", "hf"):
        yield bf16.replace(name=f"maxtext-convergence-{dataset}", run=f"{TRAIN} DATASET_TYPE={dataset}")
