"""Tests that lack a file or an image. They say so in `plan`, and fail at once without taking hardware."""

from seatrial import Test


def lacking(test: Test, what: str, setting: str) -> Test:
    return test.replace(
        steps=fail_before_provisioning, notes=[*test.notes, f"cannot run without {what}: {setting}"]
    )


async def fail_before_provisioning(test: Test) -> None:
    raise ValueError("; ".join(test.notes))
