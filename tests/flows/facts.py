"""The suites as they are recorded in ../shared, with the few changes that we made on purpose."""

import json
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PYTORCH = "pytorchxla-r2-7"
WORDS = {
    r"runner-\{timestamp\}-\d": "{run_name}",
    r"\$\(MODEL_DIR\)": "{output}",
    r"\$\(JOB_COMPLETION_INDEX\)": "{host}",
    r"\$\(JOB_NAME\)-0.headless-svc": "{first_pod}",
    r"stabilityai/stable-diffusion-2-base": "ours/diffusion",
    # The facts are of spring 2025. MaxText has moved these since.
    r"^MaxText\.train$": "maxtext.trainers.pre_train.train",
    r"^MaxText\.decode$": "maxtext.inference.decode",
    r"^MaxText/configs/a3/": "src/maxtext/configs/gpu/a3/",
    r"^MaxText/": "src/maxtext/",
    r"^end_to_end/": "tests/end_to_end/",
    r"^runner$": "{run_name}",
    r"^c4-array_record$": "grain",
}
PINNED = "maxtext-pinned-"  # these take no hardware, since their image is gone


def read_suites(shared, follow_maxtext=True):
    suites = [json.loads(path.read_text()) for path in sorted((shared / "suites").glob("*.json"))]
    for test in (test for suite in suites for test in suite["tests"]):
        # These two were shared between tests that may run at the same time.
        if "BASE_OUTPUT_DIRECTORY" in test["env"]:
            test["env"]["BASE_OUTPUT_DIRECTORY"] += "/{run_name}"
        if test["kind"] == "gke_job":
            test["accelerator"] = f"v100-{test['gpus_per_node']}"
        if test["kind"] == "tpu_vm":
            test["subnetwork"] = test["subnetwork"].replace("/global/networks/mas-test/regions/", "/regions/")
        # Only a shell can expand this one, so it is exported in the script.
        test["exports"] = {"PATH": test["env"].pop("PATH")} if "PATH" in test["env"] else {}
        words = [test["command"]["program"], *test["command"]["args"]]
        for old, new in WORDS.items():
            words = [re.sub(old, new, word) for word in words]
        test["words"] = words
        if follow_maxtext and "maxtext" in (test["image"] or ""):
            _follow_maxtext(test)
    return {suite["suite"]: suite for suite in suites}


def _follow_maxtext(test):
    words, env = test["words"], test["env"]
    test["image"] = test["image"].replace("_stack", "").replace("pinned", "stable")
    if test["cluster"] == "a3plus-benchmark":
        test["zone"] = "us-east5-a"
    if "TF_FORCE_GPU_ALLOW_GROWTH" in env:
        env["M_HARDWARE"] = "gpu"
    if "convergence" in words[1]:
        dataset = words.pop() if "DATASET_TYPE" in words[-1] else "DATASET_TYPE=tfds"
        words += ["EVAL_INTERVAL=5000", dataset]
    elif "test_checkpointing" in words[1]:
        words.remove("False")
        env["M_SAVE_CHECKPOINT_ON_COMPLETION"] = "false"
    elif "mixtral" in words[1]:
        env["BASE_OUTPUT_PATH"] = "gs://runner-maxtext-logs/{run_name}"
    elif "sft" in words[1]:
        del env["RTOL"], env["ATOL"], env["KL_DIV"]
        env["PRE_TRAINED_MODEL_TOKENIZER"] = "meta-llama/Llama-2-7b-chat-hf"
        env["PRE_TRAINED_MODEL_CKPT_PATH"] = "gs://maxtext-model-checkpoints/llama2-7b-chat/scanned/0/items"
        env["STEPS"] = "1000"
    test["setup"] = bool(re.search(r"sft|mixtral|vm\.sh", words[1]))
