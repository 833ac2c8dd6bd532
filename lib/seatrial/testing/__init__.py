"""The tests that a new backend must pass. They need `seatrial[testing]`, and pytest's `asyncio_mode = "auto"`."""

import pytest

pytest.register_assert_rewrite("seatrial.testing.contract")

from seatrial.testing.contract import BackendContract, InterruptContract  # noqa: E402

__all__ = ["BackendContract", "InterruptContract"]
