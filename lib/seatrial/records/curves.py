"""The files of curves: an attempt's own, those that its checks compare with, and golden ones. A stored format."""

import asyncio
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, StrictFloat, ValidationError

from seatrial import storage
from seatrial.judge.curves import MAX_GOLDEN_POINTS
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

MAX_BYTES = 256 << 20
Step = Annotated[int, Field(strict=True, ge=-(2**63), lt=2**63)]


class _Curve(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    metric: str
    dimensions: dict[str, str] = {}
    step_key: str | None = None
    points: list[tuple[Step, StrictFloat | Literal["NaN", "Infinity", "-Infinity"]]] = Field(min_length=1)


class _CurveFile(BaseModel):
    format: Literal[1]
    curves: list[_Curve]


def read_curves(url: str) -> list[Series] | None:
    """Return a file's curves, or None if there is no such file."""
    if storage.size(url) > MAX_BYTES:
        raise BadInput(f"{url} is over {MAX_BYTES >> 20} MB; record it again with `seatrial golden`")
    if (data := storage.read(url)) is None:
        return None
    try:
        curves = _CurveFile.model_validate_json(data.decode(json.detect_encoding(data))).curves
    except (ValidationError, UnicodeError) as error:
        why = str(error)
        if isinstance(error, ValidationError):
            first = error.errors()[0]
            why = f"{'.'.join(map(str, first['loc'][:5]))}: {first['msg']}".removeprefix(": ")
        fix = "correct it, or delete it and record it again with `seatrial golden`"
        raise BadInput(f"{url} is not a file of curves in format 1 ({why}); {fix}") from None
    return [
        Series(
            curve.metric,
            np.array([step for step, _ in curve.points], np.int64),
            np.array([float(value) for _, value in curve.points]),
            curve.dimensions,
            curve.step_key,
        )
        for curve in curves
    ]


def write_curves(url: str, curves: Sequence[Series]) -> None:
    """Write curves with one point a line, so that a change can be reviewed."""
    parts = []
    for series in curves:
        fields = {"metric": series.metric, "dimensions": series.dimensions, "step_key": series.step_key}
        head = json.dumps({name: value for name, value in fields.items() if value is not None})[:-1]
        points = ",\n".join(
            f"    [{step}, {value!r}]" if math.isfinite(value) else f'    [{step}, "{json.dumps(value)}"]'
            for step, value in zip(series.steps.tolist(), series.values.tolist(), strict=True)
        )
        parts.append(f'  {head}, "points": [\n{points}\n  ]}}')
    storage.write(url, ('{"format": 1, "curves": [\n' + ",\n".join(parts) + "\n]}\n").encode())


async def reference_curves(record: RunRecord, workload: Workload, check: Check) -> list[Series] | str:
    """Return the curves that a check compares with, or the reason why there are none."""
    try:
        if check.golden_file:
            return await asyncio.to_thread(_golden, check.golden_file)
        return await _of_other_test(record, check.other_test or "")
    except OSError as error:
        why = f"a curve to compare with cannot be read: {error}"
        if not await _succeeded(record, workload.test.id):
            return why  # the verdict does not depend on it
        raise InfraError(f"it ran, but {why}; Retry judges it again") from error


async def _succeeded(record: RunRecord, id: str) -> Workload | None:
    entry = await record.entry(id)
    return entry.workload if entry and entry.outcome and entry.outcome.succeeded else None


def _golden(path: str) -> list[Series] | str:
    try:
        return read_curves(path) or f"there is no {path}; record it with `seatrial golden`"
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
