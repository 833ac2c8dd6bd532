"""Results in one BigQuery dataset, in xlml's tables. Any thread may make these calls."""

import datetime as dt
import json
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from google.api_core.exceptions import BadRequest, ClientError, GoogleAPIError, NotFound, TooManyRequests
from google.auth.credentials import Credentials
from google.auth.exceptions import GoogleAuthError, TransportError
from google.cloud import bigquery
from google.cloud.bigquery.retry import DEFAULT_JOB_RETRY

from seatrial.history import queries, tables
from seatrial.history.base import History, parse
from seatrial.history.tables import COLUMNS, JOBS, OWN_TABLE, XLML_TABLES, TableRow, XlmlJob
from seatrial.spec.errors import BadInput, InfraError, explain
from seatrial.spec.result import Result
from seatrial.spec.text import one_line
from seatrial.storage.store import Damaged

# Left alone, the client tries for ten minutes, and waits for each answer for ever.
REQUEST_SECONDS = 15.0
RETRY_SECONDS, FIRST_PAUSE_SECONDS = 5.0, 1.0
QUERY_SECONDS = 60.0
MAX_GIB = 100  # that one query may bill
BATCH_ROWS, BATCH_BYTES = 5000, 1_000_000
EPOCH = dt.datetime.fromtimestamp(0, dt.UTC)
_WRITE = "bigquery.tables.updateData"
# The reasons for a refusal, of a request or of one row, that are worth a retry.
_TRANSIENT = {"backendError", "internalError", "timeout", "rateLimitExceeded", "quotaExceeded"}


class BigQueryStore(History):
    def __init__(
        self,
        project: str,
        dataset: str,
        credentials: Callable[[], Credentials],
        endpoint: str | None,
        max_gib: int | None = None,
    ) -> None:
        self._max_gib = max_gib or MAX_GIB
        self._project, self._dataset = project, f"{project}.{dataset}"
        self._credentials, self._endpoint = credentials, endpoint
        self._retry = bigquery.DEFAULT_RETRY.with_timeout(RETRY_SECONDS).with_delay(FIRST_PAUSE_SECONDS)
        self._limits: dict[str, Any] = {"retry": self._retry, "timeout": REQUEST_SECONDS}
        self._known: set[str] = set()  # the tables that were seen to exist

    def record(self, result: Result, *, retried: bool = False, again: bool = False) -> None:
        rows, since = tables.rows_of(result, retried), min(result.date, result.ended_at.date())

        def write(client: bigquery.Client) -> None:
            # A request that failed may have landed. Insert ids only might stop a duplicate, for a minute,
            # and xlml's dashboards would count it.
            nonlocal again
            # BigQuery goes on saying "not found" for a table that was streamed to before it existed.
            self._create_missing(client, XLML_TABLES if JOBS in rows else rows)
            stored, again = self._stored(client, rows, since) if again else set(), True
            for table, wanted in rows.items():
                for batch in _batches([row for row in wanted if tables.key_of(table, row) not in stored]):
                    self._insert(client, table, batch)

        with self._client() as client:
            self._retry.with_predicate(_is_transient)(write)(client)

    def rows(
        self, since: dt.date, suite: str | None, ids: Collection[str] | None
    ) -> Iterator[Result | Damaged]:
        if ids is not None and not ids:
            return
        xlml_rows = []
        with self._client() as client:
            if not (present := self._tables(client)) & {JOBS, OWN_TABLE}:
                return
            if not (start := since if ids is None else self._first_day(client, present, since, ids)):
                return
            query = queries.results(self._dataset, present, suite is not None, ids is not None)
            for row in self._query(client, query, start, suite=suite, ids=ids, xlml_keys=tables.XLML_KEYS):
                if row["kind"] != "result":
                    xlml_rows.append(row)
                    continue
                result = parse(row["text"], f"the row {row['uuid']} of {self._dataset}")
                if isinstance(result, Damaged) or result.date >= since:
                    yield result
        yield from (result for result in tables.from_xlml(_xlml_jobs(xlml_rows)) if result.date >= since)

    def ids(self, *, since: dt.date) -> set[str]:
        with self._client() as client:
            if not (present := self._tables(client) & {JOBS, OWN_TABLE}):
                return set()
            return {row["name"] for row in self._query(client, queries.ids(self._dataset, present), since)}

    def create_tables(self, *, dry_run: bool = False) -> list[str]:
        with self._client() as client:
            missing = sorted(COLUMNS.keys() - self._tables(client))
            if missing and not dry_run:
                self._create(client, missing)
        return [f"{self._dataset}.{name}" for name in missing]

    def check_writable(self) -> None:
        if missing := self.create_tables(dry_run=True):
            raise BadInput(f"BigQuery has no {', '.join(missing)}; run `seatrial deploy` for this site")
        with self._client() as client:
            for name in COLUMNS:
                table = f"{self._dataset}.{name}"
                if not client.test_iam_permissions(table, [_WRITE], **self._limits).get("permissions"):
                    raise BadInput(
                        f"the credentials lack {_WRITE} on {table}; see `seatrial doctor --grants`"
                    )

    @contextmanager
    def _client(self) -> Iterator[bigquery.Client]:
        try:
            options = {"api_endpoint": self._endpoint.rstrip("/")} if self._endpoint else None
            client = bigquery.Client(self._project, self._credentials(), client_options=options)
            with closing(client):
                yield client
        except (GoogleAPIError, GoogleAuthError, OSError) as error:
            transient, why = _is_transient(error), one_line(explain(error))
            if "limit for bytes billed" in why:  # which comes as a server's error
                transient = False
                why = f"a query would bill over {self._max_gib} GiB; read fewer days, or raise max_gib_billed"
            message = f"cannot use the history in BigQuery's {self._dataset}: {why}"
            raise InfraError(message, "network" if transient else "config", retry=transient) from error

    def _tables(self, client: bigquery.Client) -> set[str]:
        try:
            return {table.table_id for table in client.list_tables(self._dataset, **self._limits)}
        except NotFound:
            return set()

    def _create_missing(self, client: bigquery.Client, names: Collection[str]) -> None:
        if set(names) - self._known:
            if missing := sorted(set(names) - self._tables(client)):
                self._create(client, missing)
            self._known.update(names)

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

    def _insert(self, client: bigquery.Client, table: str, rows: list[TableRow]) -> None:
        name, ids = f"{self._dataset}.{table}", [tables.digest(row) for row in rows]
        once: dict[str, Any] = self._limits | {"retry": None}
        try:
            refused = client.insert_rows_json(name, rows, ids, **once)
        except NotFound as error:
            self._known.clear()  # it is very new, or has been deleted
            raise InfraError(f"BigQuery's {name} takes no rows yet", retry=True) from error
        # A refusal of rows comes with HTTP 200.
        if errors := [error for row in refused for error in row["errors"]]:
            transient = {error.get("reason") for error in errors} <= {*_TRANSIENT, "stopped"}
            why = ", ".join(
                sorted({str(error.get("message") or error.get("reason")) for error in errors})[:3]
            )
            raise InfraError(
                f"BigQuery's {name} refused rows: {why}", "network" if transient else "config", transient
            )

    def _stored(self, client: bigquery.Client, rows: dict[str, list[TableRow]], since: dt.date) -> set[Any]:
        if not (present := self._tables(client) & rows.keys()):
            return set()
        uuids = [row["uuid"] for row in rows.get(JOBS) or rows[OWN_TABLE]]
        found = self._query(client, queries.stored_keys(self._dataset, present), since, uuids=uuids)
        return {(row["kind"], row["uuid"], row["name"]) for row in found}

    def _first_day(
        self, client: bigquery.Client, present: set[str], since: dt.date, ids: Collection[str]
    ) -> dt.date | None:
        """Return the day of these tests' first row since then. The large tables are billed from its month on."""
        query = queries.first_rows(self._dataset, present & {JOBS, OWN_TABLE})
        times = [row["micros"] for row in self._query(client, query, since, ids=ids) if row["micros"]]
        return max(since, (EPOCH + dt.timedelta(microseconds=min(times))).date()) if times else None

    def _query(
        self, client: bigquery.Client, query: str, since: dt.date, **given: str | Collection[str] | None
    ) -> Iterable[Any]:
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

        def run(text: str) -> Iterable[Any]:
            used = [parameter for parameter in parameters if f"@{parameter.name}" in text]
            return client.query_and_wait(
                text,
                job_config=bigquery.QueryJobConfig(
                    query_parameters=used, maximum_bytes_billed=self._max_gib << 30
                ),
                api_timeout=REQUEST_SECONDS,
                wait_timeout=QUERY_SECONDS,
                retry=self._retry,
                job_retry=DEFAULT_JOB_RETRY.with_timeout(RETRY_SECONDS),
            )

        try:
            return run(query)
        except BadRequest as error:
            if "_partitiontime" not in str(error).lower():
                raise
            # A copy made with CREATE TABLE AS has no partitions by time of ingestion.
            return run(query.replace(queries.RECENT_PARTITIONS, "TRUE"))


def _is_transient(error: Exception) -> bool:
    if isinstance(error, InfraError):
        return error.retry
    if isinstance(error, ClientError):
        reasons = {each.get("reason") for each in error.errors if isinstance(each, dict)}
        return isinstance(error, TooManyRequests) or bool(reasons & _TRANSIENT)
    return isinstance(error, GoogleAPIError | TransportError | OSError)


def _batches(rows: list[TableRow]) -> Iterator[list[TableRow]]:
    batch: list[TableRow] = []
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
