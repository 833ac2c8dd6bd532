"""What a test's checks compare with: golden files, other tests' curves, and its own history."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from seatrial.engine import attempts, baselines
from seatrial.engine.record import curves_url
from seatrial.engine.run import Run
from seatrial.judge.checks import References
from seatrial.metrics.curve_files import read_curves, write_curves
from seatrial.spec.checks import Golden, SameAs
from seatrial.spec.errors import BadInput, InfraError
from seatrial.spec.regression import NoRegression
from seatrial.spec.series import Reading, Series
from seatrial.spec.test import Test
from seatrial.spec.workload import Workload


async def references_for(run: Run, test: Test) -> References:
    references = References()

    async def recall() -> None:
        references.past = await baselines.past(run, test)

    if any(isinstance(check, NoRegression) for check in test.checks):
        await attempts.tolerate(
            run, test.id, "read the history, so NoRegression had nothing to go by", recall()
        )
    try:
        for check in test.checks:
            if isinstance(check, Golden):
                references.curves[check.reference] = await asyncio.to_thread(
                    _golden, check, f"{run.suite} {test.id}"
                )
            elif isinstance(check, SameAs):
                references.curves[check.reference] = await _other(run, check.test)
    except OSError as error:
        raise InfraError(
            f"it ran, but a curve to compare with cannot be read: {error}; Retry judges it again"
        ) from error
    return references


def _golden(check: Golden, arguments: str) -> list[Series] | str:
    try:
        return (
            read_curves(check.path)
            or f"there is no {check.path}; record it with `seatrial golden {arguments}`"
        )
    except BadInput as error:
        return str(error)


async def _other(run: Run, id: str) -> list[Series] | str:
    entry = await run.record.entry(id)
    if not (entry and entry.outcome and entry.outcome.succeeded):
        return f"{id} did not run to its end"
    url = curves_url(run.site.output_root, run.id, entry.workload.name)
    return await asyncio.to_thread(read_curves, url) or f"{id} has no values"


def keep_curves(run: Run, workload: Workload, readings: Sequence[Reading]) -> None:
    """Those that a check names. A later test may overwrite the files that they were read from."""
    id, masker = workload.test.id, run.masker
    wanted = {check.metric for check in workload.test.checks}
    for test in list(run.tests.values()):
        wanted |= {check.metric for check in test.checks if isinstance(check, SameAs) and check.test == id}
    curves = [
        replace(series, dimensions={name: masker.text(value) for name, value in series.dimensions.items()})
        for reading in readings
        for series in reading.series
        # In a flow of the user's, the tests to come are not known.
        if run.composed or series.metric in wanted
    ]
    if curves:
        write_curves(curves_url(workload.output_root, run.id, workload.name), curves)
