"""Results in one BigQuery dataset, in xlml's tables. Any thread may make these calls."""

import datetime as dt
import json
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from typing import Any

from google.api_core.exceptions import BadRequest, ClientError, GoogleAPIError, NotFound, TooManyRequests
from google.auth.credentials import Credentials
from google.auth.exceptions import GoogleAuthError, TransportError
from google.cloud import bigquery

from seatrial.history import queries, tables
from seatrial.history.base import is_judged, oldest_first, parse
from seatrial.history.tables import ASIDE, COLUMNS, JOBS, XLML_TABLES, Row, XlmlJob
from seatrial.spec.errors import InfraError
from seatrial.spec.result import Result

# Left alone, the client tries for ten minutes, and waits for each answer for ever.
REQUEST_SECONDS = 15.0
RETRY_SECONDS = 5.0
QUERY_SECONDS = 60.0
BATCH_ROWS, BATCH_BYTES = 5000, 1_000_000
EPOCH = dt.datetime.fromtimestamp(0, dt.UTC)


class BigQueryStore:
    def __init__(
        self, project: str, dataset: str, credentials: Callable[[], Credentials], endpoint: str | None
    ) -> None:
        self._project, self._dataset = project, f"{project}.{dataset}"
        self._credentials, self._endpoint = credentials, endpoint
        self._retry = bigquery.DEFAULT_RETRY.with_timeout(RETRY_SECONDS)
        self._limits: dict[str, Any] = {"retry": self._retry, "timeout": REQUEST_SECONDS}

    def record(self, result: Result, *, retried: bool = False, again: bool = False) -> None:
        rows = tables.rows_of(result, retried)
        with self._client() as client:
            # Insert ids stop a duplicate for a minute only, and xlml's dashboards would count it.
            stored = self._stored(client, rows, min(result.date, result.ended_at.date())) if again else set()
            for table, its in rows.items():
                for batch in _batches([row for row in its if tables.key_of(table, row) not in stored]):
                    try:
                        self._insert(client, table, batch)
                    except NotFound:
                        self._create(client, XLML_TABLES if table in XLML_TABLES else [table])
                        self._insert(client, table, batch)

    def read(
        self, *, since: dt.date, suite: str | None = None, ids: Collection[str] | None = None
    ) -> list[Result]:
        if ids is not None and not ids:
            return []
        with self._client() as client:
            if not (present := self._tables(client)) & {JOBS, ASIDE}:
                return []
            query = queries.results(self._dataset, present, suite is not None, ids is not None)
            rows = self._query(client, query, since, suite=suite, ids=ids, xlml_keys=tables.XLML_KEYS)
        ours = [parse(row["text"], self._dataset) for row in rows if row["kind"] == "result"]
        ours.sort(key=lambda result: (result.attempts, is_judged(result), result.ended_at))
        last = {(result.run_id, result.suite, result.id): result for result in ours}
        found = [*last.values(), *tables.from_xlml(_xlml_jobs(rows))]
        return sorted((result for result in found if result.date >= since), key=oldest_first)

    @contextmanager
    def _client(self) -> Iterator[bigquery.Client]:
        try:
            options = {"api_endpoint": self._endpoint.rstrip("/")} if self._endpoint else None
            client = bigquery.Client(self._project, self._credentials(), client_options=options)
            with closing(client):
                yield client
        except (GoogleAPIError, GoogleAuthError, OSError) as error:
            refused = isinstance(error, ClientError | GoogleAuthError)
            refused &= not isinstance(error, TooManyRequests | TransportError)
            why = " ".join(str(error).split())[:500] or type(error).__name__
            message = f"cannot use the history in BigQuery's {self._dataset}: {why}"
            raise InfraError(message, "config" if refused else "network", retry=not refused) from error

    def _tables(self, client: bigquery.Client) -> set[str]:
        try:
            return {table.table_id for table in client.list_tables(self._dataset, **self._limits)}
        except NotFound:
            return set()

    def _create(self, client: bigquery.Client, names: Collection[str]) -> None:
        try:
            client.get_dataset(self._dataset, **self._limits)  # few accounts may create one
        except NotFound:
            client.create_dataset(self._dataset, exists_ok=True, **self._limits)
        for name in names:
            schema = [bigquery.SchemaField(*column, mode="REQUIRED") for column in COLUMNS[name].items()]
            table = bigquery.Table(f"{self._dataset}.{name}", schema)
            table.time_partitioning = bigquery.TimePartitioning("MONTH")
            client.create_table(table, exists_ok=True, **self._limits)

    def _insert(self, client: bigquery.Client, table: str, rows: list[Row]) -> None:
        ids = [tables.digest(row) for row in rows]
        # A refusal of rows comes with HTTP 200.
        if refused := client.insert_rows_json(f"{self._dataset}.{table}", rows, ids, **self._limits):
            reasons = {error.get("message") or error.get("reason") for r in refused for error in r["errors"]}
            why = ", ".join(sorted(map(str, reasons))[:3])
            raise InfraError(f"BigQuery's {self._dataset}.{table} refused rows: {why}", "config")

    def _stored(self, client: bigquery.Client, rows: dict[str, list[Row]], since: dt.date) -> set[Any]:
        if not (present := self._tables(client) & rows.keys()):
            return set()
        uuids = [row["uuid"] for row in rows.get(JOBS) or rows[ASIDE]]
        found = self._query(client, queries.stored_keys(self._dataset, present), since, uuids=uuids)
        return {(row["kind"], row["uuid"], row["name"]) for row in found}

    def _query(
        self, client: bigquery.Client, query: str, since: dt.date, **given: str | Collection[str] | None
    ) -> list[Any]:
        # A day early, since a run may be given tomorrow's date by someone east of UTC.
        start = dt.datetime.combine(since - dt.timedelta(days=1), dt.time(), dt.UTC)
        parameters = [
            bigquery.ScalarQueryParameter("start", "TIMESTAMP", start),
            bigquery.ScalarQueryParameter("month", "TIMESTAMP", start.replace(day=1)),
            *(
                bigquery.ScalarQueryParameter(name, "STRING", value)
                if isinstance(value, str)
                else bigquery.ArrayQueryParameter(name, "STRING", list(value))
                for name, value in given.items()
                if value is not None
            ),
        ]

        def run(text: str) -> list[Any]:
            used = [parameter for parameter in parameters if f"@{parameter.name}" in text]
            rows = client.query_and_wait(
                text,
                job_config=bigquery.QueryJobConfig(query_parameters=used),
                api_timeout=REQUEST_SECONDS,
                wait_timeout=QUERY_SECONDS,
                retry=self._retry,
                job_retry=self._retry,
            )
            return list(rows)

        try:
            return run(query)
        except BadRequest as error:
            if "_partitiontime" not in str(error).lower():
                raise
            # A copy made with CREATE TABLE AS has no partitions by time of ingestion.
            return run(query.replace(queries.RECENT_PARTITIONS, "TRUE"))


def _batches(rows: list[Row]) -> Iterator[list[Row]]:
    batch: list[Row] = []
    room = BATCH_BYTES
    for row in rows:
        size = len(json.dumps(row))
        if batch and (size > room or len(batch) == BATCH_ROWS):
            yield batch
            batch, room = [], BATCH_BYTES
        batch.append(row)
        room -= size
    if batch:
        yield batch


def _xlml_jobs(rows: list[Any]) -> list[XlmlJob]:
    jobs = {
        row["uuid"]: XlmlJob(
            row["uuid"],
            row["name"],
            row["text"],
            int(row["number"]),
            EPOCH + dt.timedelta(microseconds=row["micros"]),
        )
        for row in rows
        if row["kind"] == "job"
    }
    for row in rows:
        if row["kind"] == "metric":
            jobs[row["uuid"]].metrics[row["name"]] = row["number"]
        elif row["kind"] == "metadata":
            jobs[row["uuid"]].metadata.append((row["name"], row["text"]))
    return list(jobs.values())
