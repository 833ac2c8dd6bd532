"""The shipped MaxText tests on this machine's CPU, with MaxText itself. `test_rehearsal.py` runs them.

Each keeps its scripts, variables and checks. A `python3` in front of MaxText's own adds the flags of a tiny
model with synthetic data, and puts folders in place of buckets. A host has fewer devices than it has chips.
"""

import os
from datetime import timedelta
from pathlib import Path

from blocks import maxtext, prod
from seatrial import TensorBoard, Threshold, suite
from seatrial.flows.discover import find_suites
from seatrial.plan.build import make_plan

LEFT_OUT = {
    "maxtext-stable-stack-llama2-7b": "it converts Meta's weights",
    "sft-trainer-stable": "it needs Llama's tokenizer, a data set from Hugging Face and gcloud",
    "sft-trainer-nightly": "as sft-trainer-stable",
    "maxtext-convergence-hf": "it copies a tokenizer with gcloud",
    "maxtext-convergence-subset-hosts": "it needs several hosts that read real data",
    "maxtext-pinned-mixtral-8x7b-1node": "its image is gone; its stable twin runs the same script",
    "maxtext-pinned-mixtral-8x7b-2node": "as maxtext-pinned-mixtral-8x7b-1node",
}
# With hardware=gpu, MaxText starts as it does in a GPU pod, whatever the devices are.
TINY = (
    'hardware=gpu dataset_type=synthetic attention=dot_product dtype=float32 weight_dtype=float32 profiler=""'
    " override_model_config=true base_emb_dim=64 base_mlp_dim=64 base_moe_mlp_dim=64 base_num_decoder_layers=1"
    " base_num_query_heads=4 base_num_kv_heads=4 head_dim=8 vocab_size=256 max_target_length=16"
    " max_prefill_predict_length=8 dcn_data_parallelism=1"
)
# By a part of a test's name. With 8 tokens, a model is under the limit on the loss from the start.
FLAGS = {
    "convergence": "vocab_size=8 per_device_batch_size=1",
    "decode": "vocab_size=32000",
    "generate": "vocab_size=32000",
    "llama2": "ici_fsdp_parallelism=-1 per_device_batch_size=1",
    "mixtral": 'load_parameters_path=""',
}
CONVERGENCE_STEPS = 12
PYTHON3 = """#!/bin/bash
set -- "${@//gs:\\/\\//$BUCKETS/}"
[[ $2 != maxtext.* ]] || set -- "$@" $FLAGS
unset XLA_FLAGS # for GPUs, and some are newer than the JAX that MaxText pins
exec "$MAXTEXT/.venv/bin/python" "$@"
"""
# The scripts write in their working folder, so each host has a copy of the checkout, made of links.
ENTER = """\
mkdir -p "$WORK/$SEATRIAL_RUN_NAME-$SEATRIAL_HOST_INDEX" && cd "$_"
if [ ! -e src ]; then
  cp -rs "$MAXTEXT/src" "$MAXTEXT/tests" .
  ln -sf /dev/null src/dependencies/scripts/setup_gcsfuse.sh
  mkdir bin && printf %s "$PYTHON3" >bin/python3 && chmod +x bin/python3
fi
export PATH=$PWD/bin:$PATH MAXTEXT_ASSETS_ROOT=$PWD/src/maxtext/assets
export NNODES=$SEATRIAL_HOST_COUNT NODE_RANK=$SEATRIAL_HOST_INDEX
"""


def shipped():
    """One test of each name: those on A3 and on A3+ differ only in their hardware."""
    plans = [make_plan(each.definition, prod.site, {}) for each in find_suites(None)]
    return {test.name: test for plan in plans for test in plan.tests if "maxtext" in (test.image or "")}


def rehearsed(test, flags=""):
    checkout, work = Path(os.environ["MAXTEXT"]).absolute(), os.environ["WORK"]
    own = [each for part, each in FLAGS.items() if part in test.name]
    devices = 4 if "quarter" in test.name or "generate" in test.name else 1  # on each host
    env = {name: value for name, value in test.env.items() if name != "M_HARDWARE"} | {
        "MAXTEXT": str(checkout),
        "PYTHONPATH": f"{checkout}/src",
        "PYTHON3": PYTHON3,
        "BUCKETS": f"{work}/buckets",
        "FLAGS": " ".join([TINY, *own, flags]),
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(devices),
        "JAX_COORDINATOR_IP": "127.0.0.1",
        "JAX_COORDINATOR_PORT": "6002",
        "NO_GCE_CHECK": "true",
    }
    shipped_count = maxtext.on_devices(test.hardware.chips * test.replicas)
    checks = [maxtext.on_devices(test.replicas) if each == shipped_count else each for each in test.checks]
    run, metrics = ENTER + test.run, test.metrics
    if "convergence" in test.name:
        run += f" STEPS={CONVERGENCE_STEPS}"
        last = {"min_step": CONVERGENCE_STEPS - 1}
        checks = [each.model_copy(update=last) if isinstance(each, Threshold) else each for each in checks]
        metrics = [TensorBoard(each.path.replace("gs://", f"{work}/buckets/")) for each in metrics]
    here = {"id": test.name, "target": "local", "after": (), "timeout": timedelta(minutes=20)}
    return test.replace(
        **here, env=env, setup=ENTER + (test.setup or ""), run=run, checks=checks, metrics=metrics
    )


@suite(team="testing", max_parallel=1)
def rehearsal():
    tests = shipped()
    yield from (rehearsed(test) for name, test in tests.items() if name not in LEFT_OUT)

    def broken(name, test, flags):
        return rehearsed(tests[test], flags).replace(id=name)

    train, two_nodes = (
        "maxtext-stable-stack-train-synthetic-data",
        "maxtext-stable-stack-llama2-7b-train-2node",
    )
    # MaxText would stop at a NaN by itself.
    yield broken(
        "diverges", train, "steps=5 learning_rate=1e30 gradient_clipping_threshold=0 abort_on_nan_loss=false"
    )
    yield broken("cut-short", train, "steps=1")
    alone = broken("alone", two_nodes, "")
    yield alone.replace(
        env={name: value for name, value in alone.env.items() if name != "JAX_COORDINATOR_IP"}
    )
