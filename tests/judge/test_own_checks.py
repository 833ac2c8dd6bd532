"""What a function in `checks` may return, and what is in its fingerprint."""

import re
import sys
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from random import random
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

from seatrial import Test
from seatrial.judge.checks import guarded
from tests.judge.test_checks import reading, series
from tests.metrics.reading import judge


class Tensor:
    """Like an array of JAX, PyTorch or pandas, which is no `ndarray`."""

    def __init__(self, *values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return np.array(self.values)


def checks_of(*functions):
    return Test(name="a", run="true", checks=functions).checks


@pytest.mark.parametrize(
    ("returned", "passed"),
    [
        *(
            (each, True)
            for each in (True, np.True_, Tensor(True), [True, True], {1: True}, re.search("", ""))
        ),
        *(
            (each, False)
            for each in (False, np.False_, np.array([True, False]), Tensor(True, False), Tensor())
        ),
        *(
            (each, False)
            for each in ([True, False], (False, "too slow"), (True, "fine"), [np.False_], {1: False})
        ),
        *(
            (each, False)
            for each in (None, 0, 1, "fine", [], ["too slow"], iter([False]), iter([]), Tensor(0.5))
        ),
        (iter([True]), True),
    ],
)
def test_only_what_says_true_passes(returned, passed):
    [result] = judge(checks_of(lambda _: returned), [])
    assert result.passed is passed
    assert passed or returned is False or "`assert`" in result.message


def asserts(evidence, limit=1):
    assert limit


async def false_or_nothing(evidence):
    if evidence.hosts > 1:
        return False
    return None


def true_or_nothing(evidence):
    if evidence.hosts > 1:
        return True
    return None


def searches(evidence):
    return re.search("a", "b") if evidence.hosts else None


class Asserts:
    def __call__(self, evidence):
        assert evidence


@pytest.mark.parametrize(
    ("function", "passed"),
    [
        *((each, True) for each in (asserts, partial(asserts, limit=2), false_or_nothing, Asserts())),
        *((each, False) for each in (true_or_nothing, searches)),
    ],
)
def test_none_passes_only_from_a_function_that_returns_nothing_else_but_false(function, passed):
    assert judge(checks_of(function), [])[0].passed is passed


def test_no_check_can_change_anothers_evidence():
    def empties(evidence):
        evidence.metrics["loss"].clear()

    def is_low(evidence):
        assert all(value < 2 for _, value in evidence.metrics["loss"])

    with pytest.raises(AssertionError):
        judge(checks_of(empties, is_low), [reading(series(9))])


async def test_an_exit_is_only_a_reason():
    assert await guarded(lambda: sys.exit(0), timedelta(minutes=1)) == "SystemExit: 0"


@dataclass
class Limits:
    loss: float


def looped(limit):
    limits = [limit]
    limits.append(limits)
    return limits


@pytest.mark.parametrize(
    "holder",
    [
        *(lambda n: {"loss": n}, lambda n: [n], lambda n: {n, "a"}, lambda n: {"a": [{"b": n}]}),
        *(lambda n: SimpleNamespace(loss=n), lambda n: np.array([n]), Limits, looped),
    ],
)
def test_a_limit_in_a_container_is_part_of_the_fingerprint(holder):
    def in_closure(limits):
        return lambda evidence: limits

    def in_default(limits):
        return lambda evidence, limits=limits: limits

    def in_global(limits):
        return eval("lambda evidence: LIMITS", {"LIMITS": limits})

    for make in (in_closure, in_default, in_global):
        first, same, tighter = checks_of(*(make(holder(limit)) for limit in (2.5, 2.5, 1.5)))
        assert first == same != tighter


def in_module(limit):
    vars(module := ModuleType("limits")).update(loss=limit, unread=random())
    return module


def in_object(limit):
    vars(limits := type("Limits", (), {})()).update(loss=limit, unread=random())
    return limits


@pytest.mark.parametrize("holder", [in_module, in_object, lambda n: type("Limits", (), {"loss": n})])
def test_so_is_one_that_it_reads_from_a_module_an_object_or_a_class(holder):
    for inner in (holder, lambda limit: in_object(holder(limit))):
        check = "lambda evidence: LIMITS.loss"
        first, same, tighter = checks_of(*(eval(check, {"LIMITS": inner(n)}) for n in (2.5, 2.5, 1.5)))
        assert first == same != tighter


def test_a_list_that_it_adds_to_is_not():
    seen = []

    def notes(evidence):
        seen.append(evidence.hosts)

    before = checks_of(notes)
    judge(before, [])
    assert seen and checks_of(notes) == before
