import asyncio
import datetime as dt
import math
import socket
from uuid import uuid4

import pytest
from google.cloud.bigquery import Client, SchemaField, Table

from seatrial import BadInput, BigQueryHistory, Site
from seatrial.history import bigquery as module
from seatrial.history.base import parse
from seatrial.history.bigquery import BigQueryStore
from seatrial.history.tables import rows_of
from seatrial.spec.errors import InfraError
from seatrial.spec.result import Measurement
from tests.history.contract import AWKWARD, DAY, NOON, HistoryContract, result

# As xlml's deployment/schema has them.
XLML = {
    "job_history": "uuid:STRING timestamp:TIMESTAMP owner:STRING job_name:STRING job_status:INTEGER",
    "metric_history": "job_uuid:STRING metric_key:STRING metric_value:FLOAT",
    "metadata_history": "job_uuid:STRING metadata_key:STRING metadata_value:STRING",
}
MEASURED = result(
    accelerator="v4-8",
    measurements=[
        Measurement(metric="latency", value=1.5, dimensions={"model": "bert"}),
        Measurement(metric="latency", value=2.5, dimensions={"model": AWKWARD}),
        Measurement(metric="memory", value=math.inf, dimensions={"model": "bert"}),
    ],
)


@pytest.fixture
def credentials(bigquery):
    return asyncio.run(bigquery.tokens.credentials())


@pytest.fixture
def connect(bigquery, credentials):
    return lambda url=bigquery.url: BigQueryStore("sample", bigquery.dataset, lambda: credentials, url)


@pytest.fixture
def client(bigquery, credentials):
    with Client("sample", credentials, client_options={"api_endpoint": bigquery.url}) as client:
        yield client


@pytest.fixture
def as_xlml(bigquery, client):
    """Writes one job as xlml does."""
    client.create_dataset(bigquery.dataset)
    tables = [
        client.create_table(
            Table(
                f"sample.{bigquery.dataset}.{name}",
                [SchemaField(*column.split(":"), mode="REQUIRED") for column in columns.split()],
            )
        )
        for name, columns in XLML.items()
    ]

    def write(name, metrics, *metadata, status=0, at=NOON):
        uuid = uuid4().hex
        job = [(uuid, at.replace(tzinfo=None), "training", name, status)]
        metadata = [("run_id", f"scheduled__{at.date()}"), ("accelerator", "v4-8"), *metadata]
        rows = [job, [(uuid, *pair) for pair in metrics.items()], [(uuid, *pair) for pair in metadata]]
        assert not any(client.insert_rows(table, its) for table, its in zip(tables, rows, strict=True))

    return write


def counts(bigquery):
    return [len(bigquery.rows(table)) for table in XLML]


@pytest.mark.slow  # the emulator takes seconds over each test
class TestBigQuery(HistoryContract):
    @pytest.fixture
    def connect(self, connect):
        return connect


class TestQuickly:
    test_every_field_comes_back = HistoryContract.test_every_field_comes_back
    test_values_that_are_not_finite_come_back = HistoryContract.test_values_that_are_not_finite_come_back
    kept = HistoryContract.kept


def test_dashboards_see_xlmls_tables_and_a_job_for_each_row(bigquery, connect, client):
    connect().record(MEASURED)
    assert bigquery.queries == []
    for name, columns in XLML.items():
        table = client.get_table(f"{bigquery.dataset}.{name}")
        assert " ".join(f"{column.name}:{column.field_type}" for column in table.schema) == columns
        assert {column.mode for column in table.schema} == {"REQUIRED"}
        assert (table.time_partitioning.type_, table.time_partitioning.field) == ("MONTH", None)
    dashboard = f"""SELECT job_name, job_status, metadata_value, metric_key, metric_value
        FROM {bigquery.dataset}.job_history JOIN {bigquery.dataset}.metric_history m ON m.job_uuid = uuid
        JOIN {bigquery.dataset}.metadata_history d ON d.job_uuid = uuid AND metadata_key = 'model'"""
    assert sorted(row.values() for row in client.query_and_wait(dashboard)) == [
        ("train", 0, "bert", "latency", 1.5),
        ("train", 0, AWKWARD, "latency", 2.5),
    ]
    assert connect().read(since=DAY) == [MEASURED]


@pytest.mark.slow
def test_only_final_results_are_in_xlmls_tables(bigquery, connect):
    aside = [result(id="retried", verdict="error"), result(1, id="tried", trial=True)]
    connect().record(aside[0], retried=True)
    connect().record(aside[1])
    assert (counts(bigquery), connect().read(since=DAY)) == ([0, 0, 0], aside)
    for verdict in ("passed", "failed", "error", "skipped", "cancelled"):
        connect().record(result(id=verdict, verdict=verdict))
    statuses = {row["job_name"]: int(row["job_status"]) for row in bigquery.rows("job_history")}
    assert statuses == {"passed": 0, "failed": 1, "error": 2, "skipped": 2, "cancelled": 2}


@pytest.mark.parametrize("table", XLML)
def test_a_write_that_failed_half_way_is_finished_once(bigquery, connect, table):
    bigquery.forgets_insert_ids = True
    bigquery.fail(403, "no access", f"{table}/insertAll")
    with pytest.raises(InfraError, match=r"BigQuery.*no access"):
        connect().record(MEASURED)
    assert (connect().read(since=DAY), bigquery.rows("job_history")) == ([], [])
    connect().record(MEASURED, again=True)
    connect().record(MEASURED.model_copy(update={"ended_at": NOON + dt.timedelta(hours=1)}), again=True)
    assert (counts(bigquery), connect().read(since=DAY)) == ([2, 2, 17], [MEASURED])


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr(module, "RETRY_SECONDS", 120)
    monkeypatch.setattr(module, "FIRST_PAUSE_SECONDS", 0.001)


def test_a_write_whose_reply_is_lost_is_not_doubled(bigquery, connect, patient):
    bigquery.forgets_insert_ids = True
    bigquery.lose_reply("job_history/insertAll")
    connect().record(MEASURED)
    assert counts(bigquery) == [2, 2, 17]


@pytest.mark.parametrize(
    ("reply", "passing"),
    [
        ({"insertErrors": [{"index": 0, "errors": [{"reason": "timeout"}]}]}, True),
        ({"insertErrors": [{"index": 0, "errors": [{"reason": "invalid"}, {"reason": "stopped"}]}]}, False),
        ((403, {"error": {"message": "too fast", "errors": [{"reason": "quotaExceeded"}]}}), True),
        ((403, {"error": {"message": "no", "errors": [{"reason": "accessDenied"}]}}), False),
        ((404, {"error": {"message": "a new table is not known yet"}}), True),
    ],
)
def test_which_refusals_pass(bigquery, connect, monkeypatch, reply, passing):
    monkeypatch.setattr(module, "RETRY_SECONDS", 0)
    monkeypatch.setattr(BigQueryStore, "_create_missing", lambda *_: None)
    monkeypatch.setattr(bigquery, "_forward", lambda _: reply)
    with pytest.raises(InfraError) as raised:
        connect().record(result())
    assert raised.value.retry == passing


@pytest.mark.slow
def test_duplicate_rows_are_read_once(bigquery, connect):
    bigquery.forgets_insert_ids = True
    connect().record(MEASURED)
    connect().record(MEASURED)
    assert (counts(bigquery)[0], connect().read(since=DAY)) == (4, [MEASURED])


def test_what_xlml_wrote_is_history(bigquery, connect, as_xlml):
    later = NOON + dt.timedelta(minutes=1)
    as_xlml("bench-v4-8", {"latency": 9.0, "junk": 1.0}, ("model", "bert"), status=1)
    as_xlml("bench-v4-8", {"latency": 1.5}, ("model", "bert"), at=later)
    as_xlml("bench-v4-8", {"latency": 2.5}, ("model", AWKWARD), ("accelerator", "tpu"), at=later)
    as_xlml("bench-v4-8", {"latency": 7.0}, at=NOON - dt.timedelta(days=1))
    tensorboard = [("metric_aggregation_strategy", "MEDIAN"), ("run_name", "new every night")]
    as_xlml("train", {"loss": 2.0}, ("dag_id", "nightly"), ("num_slices", "2"), *tensorboard, status=1)
    as_xlml("train", {"loss": 3.0}, ("dag_id", "weekly"))
    connect().record(result(9))
    train, bench, ours = connect().read(since=DAY, suite="nightly")
    assert (train.suite, train.verdict, train.replicas) == ("nightly", "failed", 2)
    assert (train.metrics, train.owner, train.accelerator) == ({"loss": 2.0}, "training", "v4-8")
    assert (bench.suite, bench.id, bench.verdict, bench.ended_at) == ("", "bench-v4-8", "passed", later)
    assert bench.metrics == {"latency{model=bert}": 1.5, f"latency{{accelerator=tpu,model={AWKWARD}}}": 2.5}
    assert ours == result(9)
    assert connect().read(since=DAY, suite=AWKWARD, ids=["bench-v4-8", AWKWARD]) == [bench]
    assert len(bigquery.queries) == 3 and not any("DROP" in query["query"] for query in bigquery.queries)


@pytest.mark.slow
def test_a_query_reads_only_recent_partitions_if_there_are_any(bigquery, connect):
    connect().record(result())
    bigquery.partitioned = False
    assert connect().read(since=DAY) == [result()]
    bounded, _ = bigquery.queries
    assert bounded["query"].count("_PARTITIONTIME >= @month") == bounded["query"].count("FROM `") == 3
    values = {each["name"]: each["parameterValue"].get("value") for each in bounded["queryParameters"]}
    assert values["month"].startswith("2026-03-01 00:00")


def test_ten_years_of_a_new_test_are_billed_from_its_first_month(bigquery, connect):
    connect().record(new := result())
    long_ago = DAY - dt.timedelta(days=3650)
    assert connect().read(since=long_ago, ids=["never-ran"]) == []
    assert connect().read(since=long_ago, ids=[new.id]) == [new]
    [large] = [query for query in bigquery.queries if "metadata_history" in query["query"]]
    values = {each["name"]: each["parameterValue"].get("value") for each in large["queryParameters"]}
    assert values["month"].startswith("2026-03-01 00:00")
    assert {int(query["maximumBytesBilled"]) for query in bigquery.queries} == {100 << 30}


def test_a_query_over_the_limit_of_bytes_billed_is_no_outage(bigquery, connect, monkeypatch):
    message = "Query exceeded limit for bytes billed: 107374182400. 214748364800 or higher required."
    refusal = 500, {"error": {"message": message, "errors": [{"reason": "bytesBilledLimitExceeded"}]}}
    monkeypatch.setattr(module, "RETRY_SECONDS", 0)
    monkeypatch.setattr(BigQueryStore, "_tables", lambda *_: {"job_history"})
    monkeypatch.setattr(bigquery, "_forward", lambda _: refusal)
    with pytest.raises(InfraError, match="over 100 GiB; read fewer days, or raise max_gib_billed") as raised:
        connect().read(since=DAY)
    assert (raised.value.cause, raised.value.retry) == ("config", False)


@pytest.mark.slow
def test_a_result_is_sent_in_batches_up_to_a_limit(bigquery, connect, monkeypatch):
    monkeypatch.setattr(module, "BATCH_ROWS", 5)
    connect().record(MEASURED)
    sent = [len(r.json()["rows"]) for r in bigquery.requests if "metadata_history/insertAll" in r.path]
    assert (sent, counts(bigquery)) == ([5, 5, 5, 2], [2, 2, 17])


def test_a_result_too_large_for_a_row_loses_its_texts_and_keeps_its_verdict():
    rows = rows_of(MEASURED.model_copy(update={"texts": {"long": "x" * 8_000_000}}), retried=False)
    [text] = [
        row["metadata_value"] for row in rows["metadata_history"] if row["metadata_key"] == "seatrial_result"
    ]
    stored = parse(text, "here")
    assert (stored.verdict, repr(stored.measurements), stored.texts) == (
        MEASURED.verdict,
        repr(MEASURED.measurements),
        {},
    )
    assert "leaves out its text summaries" in stored.warnings[-1]


def test_rows_that_a_table_refuses_are_an_error(bigquery, connect, client):
    client.create_dataset(bigquery.dataset)
    client.create_table(Table(f"sample.{bigquery.dataset}.job_history", [SchemaField("other", "STRING")]))
    with pytest.raises(InfraError, match="job_history refused rows"):
        connect().record(result())


def test_a_server_that_never_answers_is_given_up(connect, monkeypatch):
    monkeypatch.setattr(module, "REQUEST_SECONDS", 0.1)
    monkeypatch.setattr(module, "RETRY_SECONDS", 0.001)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(InfraError, match="timed out") as e:
        connect(f"http://127.0.0.1:{silent.getsockname()[1]}").record(result())
    assert e.value.retry


@pytest.mark.parametrize("name", ["", "project.dataset", "a`; DROP TABLE b", "a\n"])
def test_a_dataset_needs_a_plain_name(name):
    with pytest.raises(BadInput, match="not a dataset's name"):
        BigQueryHistory(project="sample", dataset=name)
    with pytest.raises(BadInput, match="not a dataset's name"):
        Site(name="any").open_history(name)


def test_a_first_write_streams_to_no_table_that_is_missing(bigquery, connect):
    store = connect()
    store.record(result())
    assert len(bigquery.rows("job_history")) == 1
    bigquery.requests.clear()
    store.record(result(id="another"))
    assert {request.path.rpartition("/")[2] for request in bigquery.requests} == {"insertAll"}


def test_a_history_is_writable_once_it_has_its_tables_and_the_right(bigquery, connect):
    with pytest.raises(BadInput, match="seatrial deploy"):
        connect().check_writable()
    assert len(connect().create_tables()) == 4
    assert connect().create_tables() == []
    connect().check_writable()
    bigquery.writable = False
    with pytest.raises(BadInput, match=r"lack bigquery\.tables\.updateData"):
        connect().check_writable()
