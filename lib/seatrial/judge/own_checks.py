"""Apply the checks that read more than metrics: `LogContains`, and functions of the user's. These calls block."""

import asyncio
import dis
import inspect
import re
import threading
import traceback
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextvars import copy_context
from datetime import timedelta
from itertools import pairwise
from typing import Any, ClassVar, Literal, Self, TypeVar

import numpy as np
import regex
from pydantic import Field, model_validator

from seatrial.judge.verdict import format_duration
from seatrial.spec.base import Regex, positional
from seatrial.spec.checks import BaseCheck
from seatrial.spec.errors import InfraError
from seatrial.spec.functions import Function, unwrapped
from seatrial.spec.result import CheckResult
from seatrial.spec.search import Search, TooSlow
from seatrial.spec.series import Evidence
from seatrial.spec.text import one_line

T = TypeVar("T")


class LogContains(BaseCheck):
    """A line of the log matches a regular expression, or with `absent` no line does."""

    kind: Literal["log_contains"] = "log_contains"
    regex: Regex = Field(min_length=1)
    absent: bool = False
    hosts: Literal["any", "all"] = "any"

    _placeholders: ClassVar[dict[str, Any]] = {"regex": "."}
    is_bounded = True
    __init__ = positional("regex")

    @model_validator(mode="after")
    def _is_unambiguous(self) -> Self:
        if self.absent and self.hosts == "all":
            raise ValueError("absent=True already means that no host prints it; leave out hosts=")
        return self

    def judge(self, evidence: Evidence) -> CheckResult:
        search, wanted = Search(self.regex).matches, f"matches {self.regex}"

        def result(passed: bool, message: str) -> CheckResult:
            return CheckResult(metric="log", passed=passed, message=one_line(message))

        for host in range(evidence.hosts):
            try:
                line = next(filter(search, evidence.log(host)), None)
            except TooSlow as error:
                return result(False, f"{self.regex} cannot be judged: {error}")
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

    def judge(self, evidence: Evidence) -> CheckResult:
        returned = self.called(evidence)
        if _is_true(returned) or (returned is None and _only_asserts(self.call)):
            return CheckResult(metric=self.name, passed=True, message=f"{self.name} holds")
        fix = "" if returned is False else ", which is no pass; `assert` what must hold, or return True"
        message = f"{self.name}: it returned {one_line(repr(returned), 200)}{fix}"
        return CheckResult(metric=self.name, passed=False, message=one_line(message))


def _is_true(value: Any) -> bool:
    """Return whether a value is True, a match, or a collection or any library's array of them, and not empty."""
    if hasattr(value, "__array__"):
        value = np.asarray(value).tolist()
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return set(map(_is_true, value.values() if isinstance(value, Mapping) else value)) == {True}
    return value is True or isinstance(value, re.Match | regex.Match)


def _only_asserts(function: Any) -> bool:
    """Return whether a function can return nothing but None and False. Any other's None may be a failed search."""
    inner = unwrapped(function)
    if not (code := getattr(inner if inspect.isroutine(inner) else type(inner).__call__, "__code__", None)):
        return False
    for before, step in pairwise(dis.get_instructions(code)):
        if step.opname in ("RETURN_VALUE", "RETURN_CONST"):
            load = step if step.opname == "RETURN_CONST" else before
            is_constant = load is step or (load.opname == "LOAD_CONST" and not step.is_jump_target)
            if not is_constant or not (load.argval is None or load.argval is False):
                return False
    return True


async def guarded(call: Callable[[], T], limit: timedelta) -> T | str:
    """Return what a user's code returns, or why it did not. Its thread is left behind after the limit."""
    done: Future[T | str] = Future()
    done.set_running_or_notify_cancel()

    def run() -> None:
        try:
            done.set_result(call())
        except InfraError as error:
            done.set_exception(error)
        except BaseException as error:  # sys.exit and pytest.fail too
            done.set_result(describe_exception(error))

    threading.Thread(target=copy_context().run, args=[run], daemon=True).start()
    try:
        return await asyncio.wait_for(asyncio.wrap_future(done), limit.total_seconds())
    except TimeoutError:
        return f"it did not return within {format_duration(limit)}"


def describe_exception(error: BaseException) -> str:
    """Describe an exception of the user's code. A bare `assert` is shown by its line."""
    if isinstance(error, AssertionError):
        frames = traceback.extract_tb(error.__traceback__)
        return str(error) or (frames and frames[-1].line) or "an assertion failed"
    return f"{type(error).__name__}: {error}".removesuffix(": ")
