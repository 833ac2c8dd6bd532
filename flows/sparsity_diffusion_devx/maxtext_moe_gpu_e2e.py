from collections.abc import Iterator
from datetime import timedelta

from blocks import images, maxtext
from blocks.missing import lacking
from seatrial import Test, suite

SOURCE = (
    "gs://ml-auto-solutions/output/sparsity_diffusion_devx/maxtext"
    "/chained_tests_mixtral-8x7b_nightly-2025-01-09-05-00-18"
)
# The double slashes are part of the objects' names.
ENV = {
    "SCANNED_CHECKPOINT": f"{SOURCE}//8x7b/scanned_ckpt/0/items",
    "UNSCANNED_CKPT_PATH": f"{SOURCE}//unscanned_ckpt/checkpoints/0/items",
    # The script's own is one for each day, where a later test would find the first one's checkpoint.
    "BASE_OUTPUT_PATH": "gs://runner-maxtext-logs/{run_name}",
}


@suite(
    team="sparsity_diffusion_devx",
    cron="0 11 * * *",
    work_pool="gpu",
    tags=["sparsity_diffusion_devx", "multipod_team", "maxtext", "gpu", "stable", "nightly", "mlscale_devx"],
)
def maxtext_moe_gpu_e2e() -> Iterator[Test]:
    """Mixtral 8x7B end to end on A3+: the pinned image, then the stable one."""
    for nodes in (1, 2):
        pinned = Test(
            name=f"maxtext-pinned-mixtral-8x7b-{nodes}node",
            target="a3plus",
            accelerator="h100-mega-80gb-8",
            replicas=nodes,
            image=images.MAXTEXT_GPU_PINNED or images.MAXTEXT_GPU_STABLE,
            env=ENV,
            setup=maxtext.link(f"{maxtext.ASSETS}/tokenizer.mistral-v1", "tokenizers/tokenizer.mistral-v1"),
            run=f"bash {maxtext.SCRIPTS}/gpu/mixtral/test_8x7b.sh",
            timeout=timedelta(minutes=90),
            checks=[maxtext.trains_to(4, 4), maxtext.on_devices(8 * nodes)],
        )
        missing = lacking(pinned, "an image, from blocks/images.py", "MAXTEXT_GPU_PINNED")
        yield pinned if images.MAXTEXT_GPU_PINNED else missing
        yield pinned.replace(
            name=f"maxtext-stable-mixtral-8x7b-{nodes}node",
            image=images.MAXTEXT_GPU_STABLE,
            after=[pinned],
        )
