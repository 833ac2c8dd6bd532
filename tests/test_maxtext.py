r"""Real MaxText as a suite, on the CPU: one test learns, one diverges, and one exits 0 with no event file.

It needs Linux with `unshare`, and a 1.9 GB environment of its own:

    uv venv --python 3.12 ~/maxtext-env
    export MAXTEXT_PYTHON=~/maxtext-env/bin/python
    uv pip install --python "$MAXTEXT_PYTHON" --no-deps maxtext==0.2.7
    "$MAXTEXT_PYTHON" -c 'import importlib.metadata as m; print(*m.requires("maxtext"), sep="\n")' |
      sed -nE 's/(;| and) extra == .tpu.$//p' |
      grep -vE '^(libtpu|nvidia-|pynvml|pytype|httpx2-jsfetch)' |
      uv pip install --python "$MAXTEXT_PYTHON" --no-deps --resolution lowest-direct -r -
    .venv/bin/pytest -m slow tests/test_maxtext.py
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import result_file

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(
        not os.environ.get("MAXTEXT_PYTHON"),
        reason="set MAXTEXT_PYTHON to a Python that has MaxText; see this file's docstring",
    ),
]

SUITE = r'''
import os

from seatrial import LogPattern, TensorBoard, Test, Threshold, suite

# In a network namespace of its own, MaxText cannot look for Google credentials.
TRAIN = r"""
package=$("$PYTHON" -c 'from importlib.util import find_spec; print(find_spec("maxtext").origin)')
unshare --map-root-user --net "$PYTHON" -m maxtext.trainers.pre_train.train "${package%/*}/configs/base.yml" \
  run_name="$SEATRIAL_RUN_NAME" base_output_directory="$SEATRIAL_OUTPUT" \
  hardware=cpu skip_jax_distributed_system=true enable_goodput_recording=false monitor_goodput=false \
  dataset_type=synthetic enable_checkpointing=false attention=dot_product dtype=float32 \
  override_model_config=true base_emb_dim=64 base_mlp_dim=128 base_num_decoder_layers=2 \
  base_num_query_heads=2 base_num_kv_heads=2 head_dim=32 vocab_size=256 max_target_length=64 \
  max_prefill_predict_length=16 per_device_batch_size=2 steps=60 log_period=10 """


@suite(team="testing", max_parallel=2)
def maxtext():
    events = TensorBoard("{run_name}/tensorboard")
    good = Test(
        name="good",
        run=TRAIN + "learning_rate=3e-3",
        env={"PYTHON": os.environ["MAXTEXT_PYTHON"], "JAX_PLATFORMS": "cpu", "NO_GCE_CHECK": "true"},
        metrics=[events],
        checks=[Threshold("learning/loss", at_most=2.7)],
    )
    log = LogPattern(r"completed step: (?P<step>\d+),.* loss: (?P<loss>[\d.]+)")
    yield good.replace(metrics=[events, log])
    yield good.replace(name="diverging", run=TRAIN + "learning_rate=1e18 gradient_clipping_threshold=0")
    yield good.replace(name="no-events", env=good.env | {"DECOUPLE_GCLOUD": "TRUE"})
'''


@pytest.mark.long
def test_only_the_run_that_learns_and_shows_it_passes(tmp_path):
    (tmp_path / "maxtext_suite.py").write_text(SUITE)
    command = [Path(sys.executable).with_name("seatrial"), "run", "maxtext_suite.py", "--json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 1, done.stderr
    tests = {test["id"]: test for test in json.loads(done.stdout)["tests"]}
    good, diverging, silent = tests["good"], tests["diverging"], tests["no-events"]

    assert good["verdict"] == "passed", good["headline"]
    assert good["metrics"]["learning/loss"] == pytest.approx(good["metrics"]["loss"], abs=0.001)

    assert (diverging["verdict"], diverging["cause"]) == ("failed", "numerics")
    assert "NaN at step 2" in diverging["headline"]

    assert silent["verdict"] == "failed"
    assert json.loads(result_file(silent["output"]).read_text())["exit_code"] == 0
    assert silent["output"] in silent["headline"]
    assert "/tensorboard (no event file)" in silent["headline"]
