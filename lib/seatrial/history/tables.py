"""How results map to the rows of xlml's tables, and back. This is a stored format."""

import datetime as dt
import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from seatrial.spec.errors import BadInput
from seatrial.spec.result import Measurement, Result, Verdict

TableRow = dict[str, Any]

JOBS, METRICS, METADATA = "job_history", "metric_history", "metadata_history"
OWN_TABLE = "seatrial_history"  # what xlml's dashboards must not count
# In the order of writing: a job row, which is what readers go by, means that the rest is there.
XLML_TABLES = (METRICS, METADATA, JOBS)
COLUMNS = {
    METRICS: {"job_uuid": "STRING", "metric_key": "STRING", "metric_value": "FLOAT"},
    METADATA: {"job_uuid": "STRING", "metadata_key": "STRING", "metadata_value": "STRING"},
    JOBS: {
        "uuid": "STRING",
        "timestamp": "TIMESTAMP",
        "owner": "STRING",
        "job_name": "STRING",
        "job_status": "INTEGER",
    },
    OWN_TABLE: {
        "uuid": "STRING",
        "timestamp": "TIMESTAMP",
        "suite": "STRING",
        "job_name": "STRING",
        "result": "STRING",
    },
}
# What xlml says of every job. Any other key is a dimension, or a text summary of TensorBoard's.
XLML_KEYS = (
    "run_id", "dag_id", "prev_start_date_success", "airflow_dag_run_link", "accelerator", "project",
    "num_slices", "multislice_topology", "metric_aggregation_strategy",
)  # fmt: skip
MAX_RESULT_BYTES = 8_000_000  # BigQuery takes 10 MB in a request


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def identity(result: Result) -> str:
    """Return a hash of an attempt and its verdict, which stays the same when it is judged again."""
    revised = [result.revision] if result.revision else []
    return digest(result.run_id, result.suite, result.id, result.attempts, result.verdict, *revised)


def rows_of(result: Result, retried: bool) -> dict[str, list[TableRow]]:
    """Return a result's rows by table, in the order in which they must be written."""
    result, whole = _fitted(result)
    attempt = identity(result)
    job = {"timestamp": result.ended_at.astimezone(dt.UTC).isoformat(), "job_name": result.id}
    if retried or result.trial:
        return {OWN_TABLE: [{"uuid": attempt, **job, "suite": result.suite, "result": whole}]}
    job_status = {"passed": 0, "failed": 1}.get(result.verdict, 2)
    groups: dict[tuple[tuple[str, str], ...], list[Measurement]] = defaultdict(list)
    for measurement in result.measurements:
        groups[tuple(sorted(measurement.dimensions.items()))].append(measurement)
    rows: dict[str, list[TableRow]] = {table: [] for table in XLML_TABLES}
    # The job with the fewest dimensions holds the whole result, so it comes last.
    jobs = sorted(groups or [()], key=lambda dimensions: (len(dimensions), dimensions), reverse=True)
    for dimensions in jobs:
        uuid, last = digest(attempt, dimensions), dimensions == jobs[-1]
        given = [*(result.dimensions | dict(dimensions)).items(), *(result.texts.items() if last else ())]
        pairs = [*_labels(result), *(pair for pair in given if not pair[0].startswith("seatrial_"))]
        pairs += [("seatrial_result", whole)] if last else []
        rows[METRICS] += [
            {"job_uuid": uuid, "metric_key": each.metric, "metric_value": each.value}
            for each in groups[dimensions]
            if math.isfinite(each.value)  # as in xlml: one NaN would spoil a dashboard's averages
        ]
        rows[METADATA] += [
            {"job_uuid": uuid, "metadata_key": key, "metadata_value": value}
            for key, value in dict.fromkeys(pairs)
        ]
        rows[JOBS].append({"uuid": uuid, **job, "owner": result.owner or "", "job_status": job_status})
    return rows


def _fitted(result: Result) -> tuple[Result, str]:
    """Return a result that fits in one row, and its JSON. Its result file keeps whatever is left out."""
    checked = {check.metric for check in result.checks}
    measurements = tuple(each for each in result.measurements if each.metric in checked)
    cuts: dict[str, dict[str, Any]] = {
        "": {},
        "text summaries": {"texts": {}},
        "text summaries and unchecked metrics": {"texts": {}, "measurements": measurements},
        "text summaries and metrics": {"texts": {}, "measurements": ()},
    }
    for what, cut in cuts.items():
        warning = f"the history leaves out its {what}, which are too large for BigQuery; see its result file"
        fitted = result.model_copy(update=cut | {"warnings": (*result.warnings, warning)}) if cut else result
        if len(json.dumps(whole := fitted.model_dump_json())) <= MAX_RESULT_BYTES:
            return fitted, whole
    raise BadInput(f"the result is over the {MAX_RESULT_BYTES:,} bytes that BigQuery takes; use fewer checks")


def key_of(table: str, row: TableRow) -> tuple[str, str, str]:
    """Return the key by which a row that is already stored is recognised."""
    return table, row.get("uuid") or row["job_uuid"], row.get("metric_key") or row.get("metadata_key") or ""


def _labels(result: Result) -> list[tuple[str, str]]:
    labels = {
        "run_id": result.run_id,
        "dag_id": result.suite,
        "accelerator": result.accelerator,
        "project": result.project,
        "num_slices": result.accelerator and result.replicas,
        "multislice_topology": result.accelerator and f"{result.replicas}x{result.accelerator}",
        "seatrial_verdict": result.verdict,
        "seatrial_attempt": result.attempts,
        "seatrial_cause": result.cause,
    }
    return [(key, str(value)) for key, value in labels.items() if value is not None]


@dataclass
class XlmlJob:
    """A job row that xlml wrote, with the rows that point to it."""

    uuid: str
    name: str
    owner: str
    status: int
    timestamp: dt.datetime
    metrics: dict[str, float] = field(default_factory=dict)
    metadata: list[tuple[str, str]] = field(default_factory=list)

    def split(self) -> tuple[dict[str, str], dict[str, str]]:
        """Return xlml's labels and the dimensions. Of two `accelerator`s, xlml's ends the job's name."""
        labels: dict[str, str] = {}
        dimensions: dict[str, str] = {}
        for key, value in sorted(set(self.metadata), key=lambda p: (not self.name.endswith(p[1]), p)):
            (labels if key in XLML_KEYS and key not in labels else dimensions)[key] = value
        return labels, dimensions


def from_xlml(jobs: Iterable[XlmlJob]) -> list[Result]:
    """Merge xlml's jobs into results. It writes one for each JSON Lines row, and all again on a retry."""
    runs: dict[tuple[str, str, str], list[XlmlJob]] = defaultdict(list)
    for job in sorted(jobs, key=lambda job: (job.timestamp, job.uuid)):
        labels, _ = job.split()
        runs[labels.get("dag_id", ""), labels.get("run_id", job.uuid), job.name].append(job)
    return [_merged(suite, run_id, found) for (suite, run_id, _), found in runs.items()]


def _merged(suite: str, run_id: str, jobs: list[XlmlJob]) -> Result:
    last = jobs[-1]
    measurements: dict[str, Measurement] = {}
    for job in jobs:
        if job.status == last.status:  # the numbers of a try that failed are not those of the pass
            _, dimensions = job.split()
            for metric, value in sorted(job.metrics.items()):
                measurement = Measurement(metric=metric, value=value, dimensions=dimensions)
                measurements[measurement.label] = measurement
    verdicts: dict[int, Verdict] = {0: "passed", 1: "failed"}
    labels, _ = last.split()
    slices = labels.get("num_slices", "")
    return Result(
        suite=suite,
        id=last.name,
        run_id=run_id,
        date=last.timestamp.date(),
        verdict=verdicts.get(last.status, "error"),
        headline="recorded by xlml",
        ended_at=last.timestamp,
        attempts=1,
        measurements=tuple(measurements.values()),
        accelerator=labels.get("accelerator"),
        project=labels.get("project"),
        replicas=int(slices) if slices.isdecimal() else 1,
        owner=last.owner or None,
    )
