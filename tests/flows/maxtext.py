"""Stands for every program in a MaxText image. It fails unless it was started as `expected.json` says."""

import json
import os
import sys
from pathlib import Path
from urllib.parse import quote
from urllib.request import urlopen

# By a word of the command: the steps that its trainings print.
STEPS = {"test_checkpointing": [4, 4, 9], "compat": [2, 4, 6], "generate": [4], "mixtral": [4, 4]}
STEPS |= {"llama": [29], "sft": [999], "pre_train": [0, 1]}

if gone := [word for word in sys.argv[1:] if word.startswith(("MaxText", "end_to_end/"))]:
    sys.exit(f"MaxText no longer has {gone[0]}")
env = os.environ
expected = json.loads(Path("expected.json").read_text())
(test,) = [test for test in expected["tests"] if env["SEATRIAL_RUN_NAME"].startswith(f"{test['id']}-2")]


def fill(text):
    return text.replace("{date}", expected["date"]).replace("{run_name}", env["SEATRIAL_RUN_NAME"])


assert sys.argv[1:] == [fill(word) for word in test["words"]], sys.argv
assert env["IMAGE"] == fill(test["image"])
for name, value in test["env"].items():
    assert env[name] == fill(value), name
assert env.get("HF_TOKEN") == (expected["token"] if test["secrets"] else None)
if test["accelerator"].startswith("h100"):
    assert (env["NNODES"], env["NODE_RANK"]) == (str(test["slices_or_nodes"]), env["SEATRIAL_HOST_INDEX"])
    assert env["JAX_COORDINATOR_IP"]
print(f"host {env['SEATRIAL_HOST_INDEX']} of {env['SEATRIAL_HOST_COUNT']}, token {env.get('HF_TOKEN')}")
print(f"Num_devices: {int(env['SEATRIAL_HOST_COUNT']) * int(env.get('GPUS_PER_NODE', 4))}, shape (1,)")
for step in next((steps for word, steps in STEPS.items() if word in " ".join(sys.argv[1:4])), []):
    print(f"completed step: {step}, seconds: 0.3, loss: 10.8, lm_loss: 10.8")
print("Input `I love to` -> ` read`")

if test["metrics"]["format"] and env["SEATRIAL_HOST_INDEX"] == "0":
    bucket, name = fill(test["metrics"]["file"]).replace("*", "1").removeprefix("gs://").split("/", 1)
    url = f"{expected['gcs']}/upload/storage/v1/b/{bucket}/o?uploadType=media&name={quote(name, safe='')}"
    urlopen(url, Path("events").read_bytes()).close()
