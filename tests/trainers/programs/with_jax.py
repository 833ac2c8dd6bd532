"""JAX on several hosts, which average their gradients and each print their loss."""

import os

import jax
import jax.numpy as jnp
from jax.experimental import multihost_utils
from task import FEATURES, STEPS, batch, has_fault

host, hosts = int(os.environ["SEATRIAL_HOST_INDEX"]), int(os.environ["SEATRIAL_HOST_COUNT"])
coordinator = os.environ["SEATRIAL_COORDINATOR"]
jax.distributed.initialize(coordinator, hosts, host, coordinator_bind_address=coordinator)


@jax.jit
@jax.value_and_grad
def loss_and_gradient(weights, inputs, targets):
    return jnp.mean((inputs @ weights - targets) ** 2)


weights = jnp.zeros((FEATURES, 1))
for step in range(1, STEPS + 1):
    if has_fault("exit", step):
        break
    loss, gradient = loss_and_gradient(weights, *batch(step, host))
    weights -= 0.2 * multihost_utils.process_allgather(gradient).mean(axis=0)
    print(f"step {step} loss {loss:.6f}", flush=True)
