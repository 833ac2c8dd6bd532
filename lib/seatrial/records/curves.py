"""Store an attempt's checked curves, read those that its checks compare with, and record golden ones."""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from seatrial.judge.curves import MAX_GOLDEN_POINTS
from seatrial.metrics.curve_files import read_curves, write_curves
from seatrial.records import paths
from seatrial.records.run_record import RunRecord
from seatrial.spec.checks import Check
from seatrial.spec.errors import BadInput, InfraError
from seatrial.spec.masking import Masker
from seatrial.spec.names import workload_name
from seatrial.spec.result import Result
from seatrial.spec.series import Reading, Series
from seatrial.spec.test import Test
from seatrial.spec.workload import Workload


async def reference_curves(record: RunRecord, workload: Workload, check: Check) -> list[Series] | str:
    """Return the curves that a check compares with, or the reason why there are none."""
    try:
        if check.golden_file:
            return await asyncio.to_thread(_golden, check.golden_file, f"{workload.suite} {workload.test.id}")
        return await _of_other_test(record, check.other_test or "")
    except OSError as error:
        why = f"a curve to compare with cannot be read: {error}"
        if not await _succeeded(record, workload.test.id):
            return why  # the verdict does not depend on it
        raise InfraError(f"it ran, but {why}; Retry judges it again") from error


async def _succeeded(record: RunRecord, id: str) -> Workload | None:
    entry = await record.entry(id)
    return entry.workload if entry and entry.outcome and entry.outcome.succeeded else None


def _golden(path: str, arguments: str) -> list[Series] | str:
    try:
        return read_curves(path) or f"there is no {path}; record it with `seatrial golden {arguments}`"
    except BadInput as error:
        return str(error)


async def _of_other_test(record: RunRecord, id: str) -> list[Series] | str:
    if not (workload := await _succeeded(record, id)):
        return f"{id} did not run to its end"
    curves = await asyncio.to_thread(read_curves, paths.curves(record.root, record.run_id, workload.name))
    if curves is None:
        raise FileNotFoundError(f"those of {id} were not kept")
    return curves or f"{id} has no values"


def save_curves(
    workload: Workload, readings: Sequence[Reading], tests: Iterable[Test] | None, masker: Masker
) -> None:
    """Store the curves that a check of these tests names, or all curves if the run's tests are not known.

    A later test may overwrite the files that they were read from.
    """
    wanted = {check.metric for check in workload.test.metric_checks}
    for test in tests or ():
        wanted |= {c.metric for c in test.metric_checks if c.other_test == workload.test.id}
    curves = [
        replace(series, metric=masker.text(series.metric), dimensions=masker.mapping(series.dimensions))
        for reading in readings
        for series in reading.series
        if tests is None or series.metric in wanted
    ]
    # Also if there are no curves, so that a missing file means that a write failed.
    if wanted or tests is None:
        write_curves(paths.curves(workload.output_root, workload.run_id, workload.name), curves)


def record_golden(test: Test, result: Result, output_root: str) -> list[str]:
    """Write the test's curves to its golden files, beside other curves there. Return a line for each."""
    checks = [(check, check.golden_file) for check in test.metric_checks if check.golden_file]
    if not checks:
        raise BadInput(f"test {test.id!r} has no Golden check; add Golden(METRIC, PATH) to its checks")
    if result.exit_code != 0 or result.verdict not in ("passed", "failed"):
        raise BadInput(f"the run of {result.date} did not reach its end ({result.headline}); run it again")
    name = workload_name(result.run_id, result.id, result.attempts)
    measured = read_curves(paths.curves(output_root, result.run_id, name)) or []
    files = {path: read_curves(path) or [] for _, path in checks}
    written = []
    for check, path in checks:
        skipped = getattr(check, "skip_first", 0)
        curves = [_thinned(series, skipped) for series in check.among(measured)]
        if not curves:
            raise BadInput(
                f"the run of {result.date} kept no {check.metric}; run the test with this check once"
            )
        for series in curves:
            if series.without_first(skipped).first_not_finite() is not None:
                raise BadInput(f"{series.label} is not finite in the run of {result.date}; record a good run")
            written.append(f"{path}: {series.label}, {len(series.values)} points")
        files[path] = [series for series in files[path] if not check.among([series])] + curves
    for path, curves in files.items():
        write_curves(path, sorted(curves, key=lambda series: series.label))
    return written


def _thinned(whole: Series, skipped: int) -> Series:
    """Thin a series to MAX_GOLDEN_POINTS. The warm-up stays whole, since `skip_first` counts points."""
    series = whole.numbered().by_step()
    if (count := len(series.steps)) - skipped <= MAX_GOLDEN_POINTS or series.first_not_finite() is not None:
        return series
    kept = np.r_[:skipped, np.linspace(skipped, count - 1, MAX_GOLDEN_POINTS).round().astype(int)]
    return replace(series, steps=series.steps[kept], values=series.values[kept])
