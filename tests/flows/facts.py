"""The suites as they are recorded in ../shared, with the few changes that we made on purpose."""

import json
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def read_suites(shared):
    suites = [json.loads(path.read_text()) for path in sorted((shared / "suites").glob("maxtext_*.json"))]
    for test in (test for suite in suites for test in suite["tests"]):
        # These two were shared between tests that may run at the same time.
        if "BASE_OUTPUT_DIRECTORY" in test["env"]:
            test["env"]["BASE_OUTPUT_DIRECTORY"] += "/{run_name}"
        words = [test["command"]["program"], *test["command"]["args"]]
        test["words"] = [re.sub(r"runner-\{timestamp\}-\d", "{run_name}", word) for word in words]
    return {suite["suite"]: suite for suite in suites}
