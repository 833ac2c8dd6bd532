"""Apply the checks that read more than metrics: `LogContains`, and functions of the user's. These calls block."""

import asyncio
import inspect
import re
import threading
import traceback
from concurrent.futures import Future
from contextvars import copy_context
from datetime import timedelta
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from seatrial.judge.verdict import format_duration
from seatrial.spec.base import Regex, positional
from seatrial.spec.checks import BaseCheck
from seatrial.spec.errors import InfraError
from seatrial.spec.functions import Function
from seatrial.spec.result import CheckResult
from seatrial.spec.series import Evidence
from seatrial.spec.text import one_line


class LogContains(BaseCheck):
    """A line of the log matches a regular expression, or with `absent` no line does."""

    kind: Literal["log_contains"] = "log_contains"
    regex: Regex = Field(min_length=1)
    absent: bool = False
    hosts: Literal["any", "all"] = "any"

    _placeholders: ClassVar[dict[str, Any]] = {"regex": "."}
    __init__ = positional("regex")

    @model_validator(mode="after")
    def _is_unambiguous(self) -> Self:
        if self.absent and self.hosts == "all":
            raise ValueError("absent=True already means that no host prints it; leave out hosts=")
        return self

    def judge(self, evidence: Evidence) -> CheckResult:
        search, wanted = re.compile(self.regex).search, f"matches {self.regex}"

        def result(passed: bool, message: str) -> CheckResult:
            return CheckResult(metric="log", passed=passed, message=one_line(message))

        for host in range(evidence.hosts):
            line = next(filter(search, evidence.log(host)), None)
            if line is not None and self.absent:
                return result(False, f"no line may match {self.regex}, and host {host} printed: {line}")
            if line is not None and self.hosts == "any":
                return result(True, f"a line of host {host} {wanted}")
            if line is None and self.hosts == "all":
                return result(False, f"no line of host {host} {wanted}")
        if self.hosts == "all":
            return result(True, f"a line of every host {wanted}")
        return result(self.absent, f"no line of the log {wanted}")


class CheckFunction(Function, BaseCheck):
    """A function of the user's in a test's `checks`."""


async def check_function(check: Function, evidence: Evidence, limit: timedelta) -> CheckResult:
    """Call a function in a thread of its own, which is left behind if it has not returned within the limit."""
    failure: Future[str | None] = Future()
    failure.set_running_or_notify_cancel()

    def call() -> None:
        try:
            failure.set_result(_failure(check, evidence))
        except InfraError as error:
            failure.set_exception(error)

    threading.Thread(target=copy_context().run, args=[call], daemon=True).start()
    try:
        why = await asyncio.wait_for(asyncio.wrap_future(failure), limit.total_seconds())
    except TimeoutError:
        why = f"it did not return within {format_duration(limit)}"
    message = f"{check.name}: {why}" if why else f"{check.name} holds"
    return CheckResult(metric=check.name, passed=not why, message=one_line(message))


def _failure(check: Function, evidence: Evidence) -> str | None:
    assert check.call
    try:
        returned = check.call(evidence)
        if inspect.iscoroutine(returned):
            returned = asyncio.run(returned)
        is_false = _holds_false(returned)
    except InfraError:
        raise
    except BaseException as error:  # sys.exit and pytest.fail too
        return describe_exception(error)
    return "it returned False" if is_false else None


def _holds_false(value: object) -> bool:
    """Return whether a value is False, or is a list, a tuple or any library's array that holds a False."""
    if isinstance(value, list | tuple):
        return any(map(_holds_false, value))
    if isinstance(value, bool) or hasattr(value, "__array__"):
        return any(each is False for each in np.asarray(value).ravel().tolist())
    return False


def describe_exception(error: BaseException) -> str:
    """Describe an exception of the user's code. A bare `assert` is shown by its line."""
    if isinstance(error, AssertionError):
        frames = traceback.extract_tb(error.__traceback__)
        return str(error) or (frames and frames[-1].line) or "an assertion failed"
    return f"{type(error).__name__}: {error}".removesuffix(": ")
