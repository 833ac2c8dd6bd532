"""The earlier nights that `NoRegression` compares with, and the levels that people have accepted."""

import asyncio
import datetime as dt
from collections import defaultdict
from collections.abc import Sequence

from pydantic import BaseModel, TypeAdapter, ValidationError

from seatrial import storage
from seatrial.engine.run import Run
from seatrial.history.base import History
from seatrial.judge.regression import AcceptedNight, nightly
from seatrial.site.block import Site
from seatrial.spec.errors import BadInput, InfraError
from seatrial.spec.names import distinct_slug
from seatrial.spec.regression import NoRegression
from seatrial.spec.result import Result
from seatrial.spec.test import Test

RECENT = dt.timedelta(days=120)
# For a test that has failed for so long that its baseline lies further back.
DISTANT = dt.timedelta(days=3650)


class Acceptance(BaseModel):
    """The nights that show a metric's new level. This is a stored format."""

    metric: str
    first: dt.date
    last: dt.date


_ACCEPTANCES = TypeAdapter(list[Acceptance])


async def past(run: Run, test: Test) -> list[Result]:
    """The test's earlier nights, oldest first. The tests of a suite share one read of history."""
    if test.id not in run.pasts:
        ids = {test.id} | (run.tests.keys() - run.pasts.keys())
        run.pasts |= dict.fromkeys(ids, asyncio.create_task(asyncio.to_thread(_read, run, sorted(ids))))
    reading = run.pasts[test.id]
    try:
        nights = (await asyncio.shield(reading))[test.id]
        accepted = await asyncio.to_thread(_acceptances, _url(run.site, run.suite, test.id))
    except BadInput as error:
        raise InfraError(str(error), "config") from error
    finally:
        if reading.done() and not reading.cancelled() and reading.exception():
            # A test that ends hours from now may find the store back.
            run.pasts = {id: task for id, task in run.pasts.items() if task is not reading}
    return [_marked(night, accepted) for night in nights]


def accept(site: Site, suite: str, test_id: str, levels: Sequence[Acceptance]) -> str:
    """Returns the file that holds them. This blocks."""
    url = _url(site, suite, test_id)
    kept = [old for old in _acceptances(url) if old not in levels]
    try:
        storage.write(url, _ACCEPTANCES.dump_json([*kept, *levels], indent=2))
    except OSError as error:
        raise InfraError(f"cannot write {url}: {error}; check the site's output") from error
    return url


def _looks_back(test: Test) -> bool:
    return any(isinstance(check, NoRegression) for check in test.checks)


def _read(run: Run, ids: list[str]) -> dict[str, list[Result]]:
    store = run.site.open_history(run.dataset)
    nights = _nights(run, store, RECENT, ids)
    checked = [id for id in ids if id not in run.tests or _looks_back(run.tests[id])]
    if failing := [id for id in checked if 2 * sum(night.passed for night in nights[id]) < len(nights[id])]:
        nights |= _nights(run, store, DISTANT, failing)
    return nights


def _nights(run: Run, store: History, span: dt.timedelta, ids: list[str]) -> dict[str, list[Result]]:
    found = defaultdict(list)
    for result in store.read(since=run.date - span, suite=run.suite, ids=ids):
        if result.run_id != run.id and result.date <= run.date:
            found[result.id].append(result)
    return {id: nightly(found[id]) for id in ids}


def _url(site: Site, suite: str, test_id: str) -> str:
    return f"{site.output_root}accepted/{distinct_slug(suite, 100)}/{distinct_slug(test_id, 100)}.json"


def _acceptances(url: str) -> list[Acceptance]:
    try:
        data = storage.read(url)
        return [] if data is None else _ACCEPTANCES.validate_json(data.removeprefix(b"\xef\xbb\xbf"))
    except OSError as error:
        raise InfraError(f"cannot read {url}: {error}; check the site's output") from error
    except ValidationError as error:
        raise BadInput(f"{url} is damaged ({error.errors()[0]['msg']}); correct or delete it") from None


def _marked(night: Result, acceptances: Sequence[Acceptance]) -> Result:
    accepted = {level.metric: level.first for level in acceptances if level.first <= night.date <= level.last}
    return AcceptedNight(**dict(night), accepted=accepted) if accepted else night
