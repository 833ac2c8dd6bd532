"""The task that every trainer learns, and the fault that $FAULT plants half way: `nan` or `exit`."""

import os

import numpy as np

STEPS, BATCH, FEATURES = 40, 16, 4
OUTPUT = os.environ["SEATRIAL_OUTPUT"]


def batch(step, rank=0):
    """Return inputs, and the targets that a linear model gives for them."""
    inputs = np.random.default_rng([step, rank]).normal(size=(BATCH, FEATURES)).astype(np.float32)
    targets = inputs.sum(axis=1, keepdims=True)
    return inputs, targets * np.nan if has_fault("nan", step) else targets


def has_fault(fault, step):
    return os.environ.get("FAULT") == fault and step >= STEPS // 2
