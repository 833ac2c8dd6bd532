from collections.abc import Iterator
from datetime import timedelta

from blocks import images
from seatrial import Test, suite

ENV = {
    "PRE_TRAINED_MODEL": "llama2-7b",
    "PRE_TRAINED_MODEL_TOKENIZER": "meta-llama/Llama-2-7b-hf",
    "PRE_TRAINED_MODEL_CKPT_PATH": "gs://maxtext-model-checkpoints/llama2-7b/2025-01-23-19-26/scanned/0/items",
    # A folder each, since the script decodes from the newest checkpoint that it finds.
    "BASE_OUTPUT_DIRECTORY": "gs://ml-auto-solutions/output/maxtext_sft_trainer/{run_name}",
    "STEPS": "2500",
    "PROMPT": "Suggest some famous landmarks in London.",
    "RTOL": "1e-05",
    "ATOL": "0.09",
    "KL_DIV": "7e-05",
}


@suite(
    team="multipod",
    cron="0 10 * * *",
    work_pool="tpu",
    tags=["multipod_team", "maxtext", "stable", "nightly", "mlscale_devx"],
    max_parallel=2,
)
def maxtext_sft_trainer() -> Iterator[Test]:
    """Supervised fine-tuning of Llama 2 7B, on stable and on nightly JAX."""
    for build, image in {"stable": images.MAXTEXT_TPU_STABLE, "nightly": images.MAXTEXT_TPU_NIGHTLY}.items():
        yield Test(
            name=f"sft-trainer-{build}",
            target="v4-8",
            accelerator="v4-8",
            image=image,
            env=ENV,
            secrets=["HF_TOKEN"],
            run="bash end_to_end/tpu/test_sft_trainer.sh",
            timeout=timedelta(hours=1),
        )
