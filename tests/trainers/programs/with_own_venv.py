"""Gradient descent in NumPy alone, so that its venv is quick to make."""

import numpy as np
from task import FEATURES, STEPS, batch, has_fault

weights = np.zeros((FEATURES, 1))
for step in range(1, STEPS + 1):
    if has_fault("exit", step):
        break
    inputs, targets = batch(step)
    errors = inputs @ weights - targets
    weights -= 0.4 * inputs.T @ errors / len(inputs)
    print(f"step {step} loss {np.mean(errors**2):.6f}", flush=True)
