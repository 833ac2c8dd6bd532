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
}


def read_suites(shared):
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
    return {suite["suite"]: suite for suite in suites}
