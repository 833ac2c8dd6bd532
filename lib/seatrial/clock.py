"""The time. It comes from the clock in the context, which is the system's unless a caller sets another."""

import datetime as dt
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import NamedTuple


class Clock(NamedTuple):
    now: Callable[[], dt.datetime]
    monotonic: Callable[[], float]


SYSTEM = Clock(lambda: dt.datetime.now(dt.UTC), time.monotonic)
current: ContextVar[Clock] = ContextVar("seatrial_clock", default=SYSTEM)


def now() -> dt.datetime:
    return current.get().now()


def today() -> dt.date:
    return now().date()


def monotonic() -> float:
    return current.get().monotonic()
