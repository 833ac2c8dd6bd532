"""The longest silence of each of a test's latest passes, from which its stall limit is learnt. These calls block."""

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
        if _learns(site, test) and len(known := _load(site, suite, test).longest) >= PASSES_TO_LEARN:
            longest = max(known.values())
            return StallLimit(limit=max(LEARNT_FACTOR * longest, MIN_LEARNT), learnt_from=longest)
    return None


def add_pass(site: Site, workload: Workload, longest: timedelta) -> None:
    if _learns(site, test := workload.test):
        known = _load(site, workload.suite, test)
        known.longest = dict(list((known.longest | {workload.name: longest}).items())[-PASSES_TO_LEARN:])
        _store(site, workload.suite).put(file_name(test.id), known)


def _learns(site: Site, test: Test) -> bool:
    is_on = site.learn_stall_timeout and test.learn_stall_timeout
    return is_on and not test.stall_timeout and test.timeout > MIN_LEARNT


def _load(site: Site, suite: str, test: Test) -> Silences:
    definition = fingerprint(test.fingerprint, test.target)
    with suppress(Damaged):
        if (known := _store(site, suite).get(file_name(test.id))) and known.definition == definition:
            return known
    return Silences(definition=definition)


def _store(site: Site, suite: str) -> Store[Silences]:
    folder = f"{site.output_root}records/silences/{site.name}/{file_name(suite)}/"
    return Store(folder, Silences, durable=False)
