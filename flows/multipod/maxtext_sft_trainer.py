from collections.abc import Iterator
from datetime import timedelta

from blocks import images, maxtext
from seatrial import Test, suite

STEPS = 1000
ENV = {
    "PRE_TRAINED_MODEL": "llama2-7b",
    "PRE_TRAINED_MODEL_TOKENIZER": "meta-llama/Llama-2-7b-chat-hf",
    "PRE_TRAINED_MODEL_CKPT_PATH": "gs://maxtext-model-checkpoints/llama2-7b-chat/scanned/0/items",
    # A folder each, since the script decodes from the newest checkpoint that it finds.
    "BASE_OUTPUT_DIRECTORY": "gs://ml-auto-solutions/output/maxtext_sft_trainer/{run_name}",
    "STEPS": str(STEPS),
    "PROMPT": "Suggest some famous landmarks in London.",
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
            setup="pip install transformers==4.57.3",
            run=f"bash {maxtext.SCRIPTS}/tpu/test_sft_trainer.sh",
            timeout=timedelta(hours=1),
            checks=[maxtext.trains_to(STEPS - 1), maxtext.DECODED],
        )
