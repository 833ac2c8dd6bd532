"""Read a site's results from Python, as in a notebook."""

import asyncio
import datetime as dt
import warnings
from concurrent.futures import ThreadPoolExecutor

from seatrial import clock
from seatrial.site.block import load_site
from seatrial.spec.result import Result


def results(site: str | None = None, suite: str | None = None, days: int = 14) -> list[Result]:
    """Return the last attempt of each test in each run, trials too, oldest first. `site` is as for `--site`."""
    with ThreadPoolExecutor(1) as thread:  # a notebook's own thread has an event loop already
        history = thread.submit(asyncio.run, load_site(site)).result().open_history()
    found = history.read(since=clock.today() - dt.timedelta(days), suite=suite)
    for line in history.left_out(bool(found)):
        warnings.warn(line, stacklevel=2)
    ids = {result.id for result in found if result.suite}  # xlml's rows that name no suite belong to it by id
    return [result for result in found if suite is None or result.id in ids]
