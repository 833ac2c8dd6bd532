import numpy as np
import pytest

from seatrial.demo.train import CONTEXT, EMBEDDING, loss_and_gradients


def test_the_gradients_are_those_of_the_loss():
    random = np.random.default_rng(0)
    shapes = {"embed": (5, EMBEDDING), "hidden": (CONTEXT * EMBEDDING, 7), "out": (7, 5)}
    weights = {name: random.normal(0, 0.3, shape) for name, shape in shapes.items()}
    windows = random.integers(5, size=(9, CONTEXT + 1))
    loss, gradients = loss_and_gradients(weights, windows)
    for name, shape in shapes.items():
        step = random.normal(0, 1e-7, shape)
        moved, _ = loss_and_gradients(weights | {name: weights[name] + step}, windows)
        assert moved - loss == pytest.approx((gradients[name] * step).sum(), rel=1e-3)
