"""What a function in `checks` may return."""

from datetime import timedelta

import numpy as np
import pytest

from seatrial import Evidence, Test
from seatrial.judge.own_checks import check_function


class Tensor:
    """Like an array of JAX, PyTorch or pandas, which is no `ndarray`."""

    def __init__(self, *values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return np.array(self.values)


@pytest.mark.parametrize(
    ("returned", "passed"),
    [
        *((each, True) for each in (None, True, "fine", Tensor(True), [True, True], (True, "fine"))),
        *((each, False) for each in (False, np.False_, np.array([True, False]), Tensor(True, False))),
        *((each, False) for each in ([True, False], (False, "too slow"), [np.False_])),
    ],
)
async def test_false_fails_in_any_array_or_list(returned, passed):
    [check] = Test(name="a", run="true", checks=[lambda _: returned]).checks
    result = await check_function(check, Evidence(), timedelta(minutes=1))
    assert result.passed is passed
