"""DistributedDataParallel under torchrun. Each rank writes its own JSON Lines."""

import json
from pathlib import Path

import torch
import torch.distributed as dist
from task import FEATURES, OUTPUT, STEPS, batch, has_fault

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(FEATURES, 1))
with Path(OUTPUT, f"rank-{rank}.jsonl").open("w", buffering=1) as metrics:
    for step in range(1, STEPS + 1):
        if has_fault("exit", step):
            break
        inputs, targets = map(torch.from_numpy, batch(step, rank))
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        for weights in model.parameters():
            weights.data -= 0.2 * weights.grad
        model.zero_grad()
        print(json.dumps({"step": step, "loss": loss.item()}), file=metrics)
dist.destroy_process_group()
