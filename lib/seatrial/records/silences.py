"""The longest silence of each of a test's latest passes, from which its stall limit is learnt. These calls block."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta

from pydantic import BaseModel

from seatrial.site.model import Site
from seatrial.spec.errors import InfraError
from seatrial.spec.names import file_name, fingerprint
from seatrial.spec.stall import LEARNT_FACTOR, MIN_LEARNT, PASSES_TO_LEARN, StallLimit
from seatrial.spec.test import Test
from seatrial.spec.workload import Workload
from seatrial.storage.store import Damaged, Store


class Silences(BaseModel):
    """The latest passes of one definition of a test. This is a stored format."""

    definition: str
    longest: dict[str, timedelta] = {}  # by the name of the workload, oldest first


def learnt_limit(site: Site, suite: str, test: Test) -> StallLimit | None:
    """Return the limit that a test's passes give it, if it learns one. With no record there is none."""
    with suppress(InfraError):
        return _limit(_load(site, suite, test)) if _learns(site, test) else None
    return None


def learnt_limits(site: Site, suite: str, tests: Iterable[Test]) -> dict[tuple[str, str], timedelta]:
    """Return the limits of those of a suite's tests that have learnt one, by suite and test."""
    with suppress(InfraError):
        if learners := [test for test in tests if _learns(site, test)]:
            stored = _store(site, suite).list()
            limits = {test.id: _limit(_of(test, stored.get(file_name(test.id)))) for test in learners}
            return {(suite, id): stall.limit for id, stall in limits.items() if stall}
    return {}


def add_pass(site: Site, workload: Workload, longest: timedelta) -> None:
    if _learns(site, test := workload.test):
        known = _load(site, workload.suite, test)
        known.longest = dict(list((known.longest | {workload.name: longest}).items())[-PASSES_TO_LEARN:])
        _store(site, workload.suite).put(file_name(test.id), known)


def _learns(site: Site, test: Test) -> bool:
    is_on = site.learn_stall_timeout and test.learn_stall_timeout
    return is_on and not test.stall_timeout and test.timeout > MIN_LEARNT


def _limit(known: Silences) -> StallLimit | None:
    if len(known.longest) < PASSES_TO_LEARN:
        return None
    longest = max(known.longest.values())
    return StallLimit(limit=max(LEARNT_FACTOR * longest, MIN_LEARNT), learnt_from=longest)


def _load(site: Site, suite: str, test: Test) -> Silences:
    with suppress(Damaged):
        return _of(test, _store(site, suite).get(file_name(test.id)))
    return _of(test, None)


def _of(test: Test, stored: Silences | None) -> Silences:
    definition = fingerprint(test.fingerprint, test.target)
    return stored if stored and stored.definition == definition else Silences(definition=definition)


def _store(site: Site, suite: str) -> Store[Silences]:
    return Store(
        f"{site.output_root}records/silences/{site.name}/{file_name(suite)}/", Silences, durable=False
    )
