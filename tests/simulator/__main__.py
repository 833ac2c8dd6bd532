"""Play a range of seeds: python -m tests.simulator FIRST LAST."""

import sys
import time

from tests.simulator.seeds import STEPS, failures

seeds, began = range(int(sys.argv[1]), int(sys.argv[2]) + 1), time.process_time()
found = 0
for failure in failures(seeds):
    found += 1
    print(failure, flush=True)
rate = len(seeds) * STEPS / (time.process_time() - began)
print(f"{len(seeds):,} seeds of {STEPS} steps, {found} with a violation, {rate:.0f} steps a second of CPU")
sys.exit(bool(found))
