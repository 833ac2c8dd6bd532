"""BigQuery's queries. Only the dataset's checked name is put into their text: all else is a parameter."""

from collections.abc import Collection

from seatrial.history.tables import JOBS, METADATA, METRICS, OWN_TABLE

# This bounds what is billed. It is NULL for rows that were streamed in the last minutes.
RECENT_PARTITIONS = "(_PARTITIONTIME IS NULL OR _PARTITIONTIME >= @month)"

_KEYS = {
    JOBS: ("uuid", "''"),
    OWN_TABLE: ("uuid", "''"),
    METRICS: ("job_uuid", "metric_key"),
    METADATA: ("job_uuid", "metadata_key"),
}


def stored_keys(dataset: str, tables: Collection[str]) -> str:
    return " UNION ALL ".join(
        f"SELECT '{table}' AS kind, {uuid} AS uuid, {key} AS name FROM `{dataset}.{table}` "
        f"WHERE {RECENT_PARTITIONS} AND {uuid} IN UNNEST(@uuids)"
        for table, (uuid, key) in _KEYS.items()
        if table in tables
    )


def ids(dataset: str, tables: Collection[str]) -> str:
    return " UNION DISTINCT ".join(
        f"SELECT DISTINCT job_name AS name FROM `{dataset}.{table}` "
        f"WHERE {RECENT_PARTITIONS} AND timestamp >= @start"
        for table in sorted(tables)
    )


def first_rows(dataset: str, tables: Collection[str]) -> str:
    return " UNION ALL ".join(
        f"SELECT UNIX_MICROS(MIN(timestamp)) AS micros FROM `{dataset}.{table}` "
        f"WHERE {RECENT_PARTITIONS} AND timestamp >= @start AND job_name IN UNNEST(@ids)"
        for table in sorted(tables)
    )


def results(dataset: str, tables: Collection[str], by_suite: bool, by_id: bool) -> str:
    """Return the query for results. A row's `kind` is `result`, or `job`, `metadata` or `metric` for xlml's."""
    wanted = f"{RECENT_PARTITIONS} AND timestamp >= @start"
    wanted += " AND job_name IN UNNEST(@ids)" if by_id else ""
    own_table = f"""
        SELECT 'result' AS kind, uuid, '' AS name, result AS text, 0.0 AS number, 0 AS micros
        FROM `{dataset}.{OWN_TABLE}` WHERE {wanted} {"AND suite = @suite" if by_suite else ""}"""
    if JOBS not in tables:
        return own_table
    of_suite = """HAVING COUNTIF(metadata_key = 'dag_id') = 0
        OR COUNTIF(metadata_key = 'dag_id' AND metadata_value = @suite) > 0"""
    return f"""
        WITH jobs AS (
            SELECT uuid, timestamp, owner, job_name, job_status FROM `{dataset}.{JOBS}` WHERE {wanted}),
        metadata AS (
            SELECT job_uuid, metadata_key, metadata_value FROM `{dataset}.{METADATA}`
            WHERE {RECENT_PARTITIONS}),
        metrics AS (
            SELECT job_uuid, metric_key, metric_value FROM `{dataset}.{METRICS}` WHERE {RECENT_PARTITIONS}),
        chosen AS (
            SELECT uuid, COUNTIF(metadata_key = 'seatrial_verdict') AS ours,
                COUNTIF(metadata_key = 'metric_aggregation_strategy') AS tensorboard
            FROM jobs LEFT JOIN metadata ON job_uuid = uuid GROUP BY uuid {of_suite if by_suite else ""})
        SELECT 'result' AS kind, uuid, '' AS name, metadata_value AS text, 0.0 AS number, 0 AS micros
        FROM chosen JOIN metadata ON job_uuid = uuid WHERE COALESCE(ours, 0) > 0
            AND metadata_key = 'seatrial_result'
        UNION ALL SELECT 'job', uuid, job_name, owner, CAST(job_status AS FLOAT64), UNIX_MICROS(timestamp)
        FROM chosen JOIN jobs USING (uuid) WHERE COALESCE(ours, 0) = 0
        UNION ALL SELECT 'metadata', uuid, metadata_key, metadata_value, 0.0, 0
        FROM chosen JOIN metadata ON job_uuid = uuid WHERE COALESCE(ours, 0) = 0
            AND (COALESCE(tensorboard, 0) = 0 OR metadata_key IN UNNEST(@xlml_keys))
        UNION ALL SELECT 'metric', uuid, metric_key, '', metric_value, 0
        FROM chosen JOIN metrics ON job_uuid = uuid WHERE COALESCE(ours, 0) = 0
        {f"UNION ALL {own_table}" if OWN_TABLE in tables else ""}"""
