"""The recipes through the real engine: a healthy run passes, and a NaN or an early exit does not."""

import os
from pathlib import Path
from shlex import quote

import pytest

from tests.engine.running import run_tests
from tests.programs import program
from tests.trainers.suite import BIN, recipe, recipes

ENDS_EARLY = "it must reach step"
# By recipe: what the headline of a NaN says, and what that of an early exit says.
FAULTS = {
    "trainer": ("grad_norm is NaN at step 25, and is never finite again", ENDS_EARLY),
    "torchrun": ("is NaN at step 20", ENDS_EARLY),
    "lightning": ("val_loss is NaN", ENDS_EARLY),
    "jax": ("is NaN at step 20", ENDS_EARLY),
    "unit": ("2 of 4 cases failed", "the run ended in the middle of it"),
    "own_venv": ("is NaN at step 20", ENDS_EARLY),
}
IN_CI = ("trainer", "torchrun")
TINY_MAXTEXT = """
hardware=cpu skip_jax_distributed_system=true enable_goodput_recording=false monitor_goodput=false
dataset_type=synthetic enable_checkpointing=false attention=dot_product dtype=float32 override_model_config=true
base_emb_dim=64 base_mlp_dim=128 base_num_decoder_layers=2 base_num_query_heads=2 base_num_kv_heads=2 head_dim=32
vocab_size=256 max_target_length=64 max_prefill_predict_length=16 per_device_batch_size=2 log_period=10
learning_rate=0.003"""


def assert_only_the_healthy_run_passes(tests, nan, early):
    night = run_tests(*tests, max_parallel=3)
    headlines = {id: result.headline for id, result in night.results.items()}
    assert night.verdicts == {"none": "passed", "nan": "failed", "exit": "failed"}, headlines
    assert (night.results["nan"].cause, nan in headlines["nan"]) == ("numerics", True), headlines
    assert early in headlines["exit"]


def test_every_recipe_is_run_here():
    assert recipes().keys() == {*FAULTS, "maxtext"}


@pytest.mark.parametrize(
    "name", [n if n in IN_CI else pytest.param(n, marks=pytest.mark.slow) for n in FAULTS]
)
def test_only_a_healthy_run_passes(prefect, name, tmp_path):
    program(str(BIN / "torchrun"))
    tests = [recipe(name, tmp_path / f, FAULT=f).replace(name=f) for f in ("none", "nan", "exit")]
    for test in tests:
        (tmp_path / test.name / "requirements.txt").write_text("numpy\n")
    assert_only_the_healthy_run_passes(tests, *FAULTS[name])


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_only_a_healthy_run_of_maxtext_passes(prefect, tmp_path):
    if not os.environ.get("MAXTEXT"):
        pytest.skip("set MAXTEXT to a checkout of MaxText; see docs/from-xlml.md")
    checkout = Path(os.environ["MAXTEXT"])
    settings = [f"base_config={checkout}/src/maxtext/configs/base.yml", *TINY_MAXTEXT.split()]
    (tmp_path / "model.yml").write_text("\n".join(settings).replace("=", ": "))
    test = recipe(
        "maxtext", tmp_path, checkout / ".venv/bin", PYTHONPATH=f"{checkout}/src", NO_GCE_CHECK="true"
    )
    faults = {"none": "", "nan": "learning_rate=1e18 gradient_clipping_threshold=0", "exit": "steps=50"}
    # In a network namespace of its own, MaxText cannot look for Google's credentials.
    tests = [
        test.replace(name=name, run=f"unshare --map-root-user --net bash -ec {quote(test.run + flags)}")
        for name, flags in faults.items()
    ]
    assert_only_the_healthy_run_passes(tests, "NaN", ENDS_EARLY)
