"""Run a trainer, and make one of its ranks fail at a step: inject.py FAULT RANK STEP TRAINER [ARGUMENTS]"""

import ctypes
import itertools
import os
import resource
import runpy
import signal
import sys
import time
from pathlib import Path

import numpy as np
import task

FAULT, RANK, STEP, TRAINER, *ARGUMENTS = sys.argv[1:]
USES_TORCH = TRAINER in ("with_torchrun", "with_trainer")


def exception():
    if USES_TORCH:
        sys.modules["torch"].ones(2, 3) @ sys.modules["torch"].ones(4, 5)
    sys.modules["jax"].numpy.ones((2, 3)).reshape(4, 5)


def segfault():
    ctypes.string_at(0)


def sigkill():
    os.kill(os.getpid(), signal.SIGKILL)


def memory_limit():
    limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + (1 << 29)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    float(sys.modules["torch" if USES_TORCH else "jax.numpy"].ones(1 << 29).sum())


def full_disk():
    if USES_TORCH:
        sys.modules["torch"].save(sys.modules["torch"].ones(1 << 16), "/dev/full")
    with Path("/dev/full").open("wb") as checkpoint:
        np.save(checkpoint, np.ones(1 << 16))


def sleep():
    time.sleep(3600)


def mismatched_collectives():
    if USES_TORCH:
        sys.modules["torch.distributed"].barrier()
    else:
        sys.modules["jax.experimental.multihost_utils"].process_allgather(np.ones(1000))


def dead_worker():
    load = sys.modules["torch"].utils.data.DataLoader
    list(load(range(8), num_workers=1, collate_fn=lambda rows: sigkill() if rows[0] == 5 else np.array(rows)))


def missing_package():
    import flash_attention_kernels  # noqa: F401


def with_fault(load, steps):
    def load_batch(*arguments, **options):
        rank = os.environ.get("RANK", os.environ["SEATRIAL_HOST_INDEX"])
        if (rank, next(steps)) == (RANK, int(STEP)):
            Path(task.OUTPUT, "injected").touch()
            globals()[FAULT]()
        return load(*arguments, **options)

    return load_batch


task.batch = with_fault(task.batch, itertools.count(1))
if TRAINER.startswith("maxtext"):
    from maxtext.common.data_loader import DataLoader

    DataLoader.load_next_batch = with_fault(DataLoader.load_next_batch, itertools.count(1))
sys.argv[1:] = ARGUMENTS
runpy.run_module(TRAINER, run_name="__main__", alter_sys=True)
