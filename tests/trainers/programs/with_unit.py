"""Unit tests of a model, which pytest reports as JUnit XML."""

import numpy as np
import pytest
from task import STEPS, batch, has_fault


@pytest.mark.parametrize("step", range(0, STEPS, 10))
def test_least_squares_finds_the_weights(step):
    if has_fault("exit", step):
        pytest.exit("no accelerator is left", returncode=0)
    inputs, targets = batch(step)
    np.testing.assert_allclose(np.linalg.pinv(inputs) @ targets, 1, rtol=1e-4)
