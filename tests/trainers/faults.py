"""Inject faults into real trainers, and score what is said of them. It needs no Prefect server.

    MAXTEXT=CHECKOUT python -m tests.trainers.faults run FOLDER held-out 5
    python -m tests.trainers.faults score FOLDER

The rules were written on the `tuning` pairs of trainer and fault. Run MaxText in a network namespace of its own.
"""

import asyncio
import os
import random
import re
import sys
from contextlib import aclosing
from datetime import timedelta
from functools import partial
from pathlib import Path
from shlex import quote

from seatrial import Output, Test, Tick
from seatrial.backends.local.backend import LocalBackend
from seatrial.engine.hook import DUMP
from seatrial.engine.logs import LogWriter
from seatrial.engine.prelude import with_prelude
from seatrial.engine.timeouts import Timeouts
from seatrial.judge.verdict import decide
from seatrial.spec.masking import Masker
from seatrial.spec.outcome import Outcome
from seatrial.testing.contract import workload_of
from seatrial.triage.diagnosis import examine
from seatrial.triage.stacks import group
from tests.trainers.suite import BIN, ENV, PROGRAMS

# The right causes. Nothing tells a SIGKILL from the kernel's for lack of memory.
CAUSES = {
    "exception": {"code"},
    "segfault": {"code"},
    "sigkill": {"out_of_memory"},
    "memory_limit": {"out_of_memory"},
    "full_disk": {"config"},
    "sleep": {"hang"},
    "missing_package": {"image"},
    "mismatched_collectives": {"hang", "code"},
    "dead_worker": {"out_of_memory"},
}
RANKS = {"torchrun": 2, "jax": 2, "trainer": 1, "maxtext": 1}
MAXTEXT = (
    'maxtext.trainers.pre_train.train "$MAXTEXT/src/maxtext/configs/base.yml" run_name=a hardware=cpu steps=12'
    ' base_output_directory="$SEATRIAL_OUTPUT" skip_jax_distributed_system=true enable_goodput_recording=false'
    " monitor_goodput=false dataset_type=synthetic enable_checkpointing=false attention=dot_product dtype=float32"
    " override_model_config=true base_emb_dim=16 base_mlp_dim=16 base_num_decoder_layers=1 base_num_query_heads=2"
    " base_num_kv_heads=2 head_dim=8 vocab_size=32 max_target_length=16 max_prefill_predict_length=8"
    " per_device_batch_size=1"
)


def pairs(half):
    """Return every other pair, so that each trainer and each fault is in both halves."""
    return [
        (trainer, fault)
        for row, trainer in enumerate(RANKS)
        for column, fault in enumerate(CAUSES)
        if ("tuning", "held-out")[(row + row // 2 + column) % 2] == half
        and (fault != "mismatched_collectives" or RANKS[trainer] > 1)
        and (fault != "dead_worker" or trainer in ("torchrun", "trainer"))
    ]


def place(trainer, fault, seed):
    chance = random.Random(f"{trainer} {fault} {seed}")
    return chance.randrange(RANKS[trainer]), chance.randrange(2, 10)


def with_fault(trainer, fault, seed):
    rank, step = place(trainer, fault, seed)
    python, program = quote(str(BIN / "python")), f"with_{trainer}"
    if trainer == "torchrun":
        python += " -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    if trainer == "maxtext":
        python, program = 'PYTHONPATH=$PYTHONPATH:$MAXTEXT/src "$MAXTEXT/.venv/bin/python"', MAXTEXT
    return Test(
        name=f"{trainer}-{fault}-{seed}",
        run=f"cd {quote(str(PROGRAMS))} && {python} inject.py {fault} {rank} {step} {program}",
        replicas=RANKS[trainer] if trainer == "jax" else 1,
        env=ENV | {"NO_GCE_CHECK": "true"},
        timeout=timedelta(minutes=10),
        stall_timeout=timedelta(seconds=15),
    )


async def outcome_of(test, folder):
    workload, backend = workload_of(test, folder), LocalBackend("faults", folder / "state")
    logs = LogWriter(workload.output, f"{folder}/cursors", Masker({}))
    timeouts, injected = Timeouts(test, workload.created_at), False
    try:
        await backend.provision(with_prelude(workload), {})
        async with aclosing(backend.follow(workload, {})) as events:
            async for event in events:
                if isinstance(event, Output):
                    logs.add(event)
                if isinstance(event, Tick) and not injected:  # on a busy machine, a healthy run is silent too
                    injected = Path(workload.output, "injected").exists()
                    event = Output(event.at, "host-0", b"alive", "")
                timeouts.observe(event)
                if timeouts.is_over:
                    await backend.execute(workload, DUMP, partial(logs.reports.take, "", mask=str))
                    break
    finally:
        await logs.read_to_end(backend, workload, partial(backend.delete, workload.name))
    assert Path(workload.output, "injected").exists(), f"it ended before the fault; see {logs.urls}"
    ended = {"logs": logs.urls, "scripts": logs.reports.scripts}
    return timeouts.outcome().model_copy(
        update=ended | {"stacks": tuple(group(logs.reports.stacks.values()))}
    )


def run(folder, half, seeds, *trainers):
    """Store the outcome of each run that the folder lacks."""
    for seed in range(int(seeds)):
        for trainer, fault in pairs(half):
            file = Path(folder).absolute() / f"{trainer}-{fault}-{seed}.json"
            is_wanted = trainer in (trainers or RANKS) and (trainer != "maxtext" or "MAXTEXT" in os.environ)
            if is_wanted and not file.exists():
                outcome = asyncio.run(outcome_of(with_fault(trainer, fault, seed), file.parent))
                file.write_text(outcome.model_dump_json())


def decision_on(test, outcome):
    failure = None if outcome.expired else outcome.first_failure
    names = dict.fromkeys([*([failure.log] if failure else []), *outcome.logs])
    logs = {name: [Path(outcome.logs[name]).read_bytes()] if name in outcome.logs else [] for name in names}
    code = failure.code if failure else 124
    found = examine(logs, code, timed_out=not failure, scripts=outcome.scripts, has_backend=True)
    return decide(test, outcome, [], [], found)


def named_rank(trainer, headline):
    """Return the rank that a headline blames. Of hosts, that is the one whose line it quotes."""
    if trainer == "torchrun":
        return next(map(int, re.findall(r"rank:? ?(\d+)", headline)), None)
    return next(map(int, re.findall(r"host (\d+)", headline.split(";")[0])[::-1]), None)


def score(folder):
    """Print each run, and return how many were right, how many blamed the infrastructure, and how many there are."""
    right = excused = 0
    files = sorted(Path(folder).glob("*-*.json"))
    for file in files:
        trainer, fault, seed = file.stem.split("-")
        found = decision_on(with_fault(trainer, fault, seed), Outcome.model_validate_json(file.read_text()))
        # Of two ranks in different collectives, neither is the odd one.
        has_rank = RANKS[trainer] > 1 and fault != "mismatched_collectives"
        is_right = found.cause in CAUSES[fault] and (
            not has_rank or named_rank(trainer, found.headline) == place(trainer, fault, seed)[0]
        )
        right, excused = right + is_right, excused + (found.blame == "infra")
        print("right" if is_right else "WRONG", file.stem, found.cause, found.blame, found.headline[:250])
    return right, excused, len(files)


if __name__ == "__main__":
    print({"run": run, "score": score}[sys.argv[1]](*sys.argv[2:]) or "")
