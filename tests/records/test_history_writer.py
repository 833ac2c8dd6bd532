"""Suites that record in BigQuery, with credentials from a block."""

import asyncio
from datetime import date

import pytest
from prefect import flow
from prefect.runtime import flow_run
from prefect_gcp import GcpCredentials

from seatrial import BigQueryHistory, LogPattern, Site, Test, Threshold, janitor, run_test, storage
from seatrial.backends.local.backend import LocalBackend
from seatrial.flows.janitor import sweep
from seatrial.report.build import write_report
from seatrial.spec.errors import InfraError
from tests.engine.running import run_tests

SINCE = date(2020, 1, 1)


@pytest.fixture
def site(prefect, bigquery):
    GcpCredentials(service_account_info=bigquery.tokens.key).save("recorder", overwrite=True)
    site = Site(
        name="recording",
        history=BigQueryHistory(project="sample", dataset="own", prefix=bigquery.dataset),
        gcp_credentials="recorder",
        endpoints={"bigquery.googleapis.com": bigquery.url},
        retries=1,
    )
    site.save(site.name, overwrite=True)
    return site


def jobs(bigquery, dataset):
    rows = bigquery.rows("job_history", bigquery.dataset + dataset)
    return sorted((row["job_name"], int(row["job_status"])) for row in rows)


@pytest.mark.slow
def test_an_automatic_retry_adds_no_failure_and_is_not_lost(site, bigquery, monkeypatch):
    real = LocalBackend.provision

    async def provision(self, workload, secrets):
        if workload.test.id == "always" or workload.attempt == 1:
            raise InfraError("no room", "capacity", retry=True)
        await real(self, workload, secrets)

    monkeypatch.setattr(LocalBackend, "provision", provision)
    tests = [Test(name=name, run="true") for name in ("once", "always")]
    night = run_tests(*tests, site=site.name, dataset="chosen")
    assert bigquery.queries == []
    assert (jobs(bigquery, "chosen"), jobs(bigquery, "own")) == ([("always", 2), ("once", 0)], [])
    aside = bigquery.rows("seatrial_history", bigquery.dataset + "chosen")
    assert sorted(row["job_name"] for row in aside) == ["always", "once"]
    for dataset, suite in [("chosen", "sample"), (None, "sample"), (None, None)]:
        assert {r.id: r for r in site.open_history(dataset).read(since=SINCE, suite=suite)} == night.results


def test_in_an_outage_the_verdict_stands_and_the_janitor_records_it(site, bigquery, monkeypatch):
    monkeypatch.setattr("seatrial.history.bigquery.RETRY_SECONDS", 0.001)
    bigquery.forgets_insert_ids = True
    bigquery.fail(503, "it is down", "job_history/insertAll", times=2)
    first = Test(name="first", run="true")
    night = run_tests(first, Test(name="second", run="true", after=[first]), site=site.name, dataset="chosen")
    assert night.state.is_completed()
    for result in night.results.values():
        assert "it is down" in result.warnings[0] and "the janitor will add it" in result.warnings[0]
    assert sum("job_history/insertAll" in request.path for request in bigquery.requests) == 1

    report = asyncio.run(sweep(site, dry_run=False))
    assert report.removed == [] and len(report.problems) == 1 and "it is down" in report.problems[0]
    assert [each.reason for each in asyncio.run(sweep(site, dry_run=True)).removed] == [
        f"sample/{id}: its result would be in the history" for id in ("first", "second")
    ]
    assert jobs(bigquery, "chosen") == []

    state = asyncio.run(janitor(site.name, return_state=True))
    assert state.is_completed() and "unrecorded/recording/second" in state.message
    assert jobs(bigquery, "chosen") == [("first", 0), ("second", 0)]
    metadata = bigquery.rows("metadata_history", bigquery.dataset + "chosen")
    assert [row["metadata_key"] for row in metadata].count("seatrial_result") == 2
    assert asyncio.run(sweep(site, dry_run=False)).removed == []


def test_a_later_try_asks_nothing_about_attempts_that_it_began(site, bigquery):
    @flow(retries=1)
    async def second_time():
        assert flow_run.run_count == 2
        return await run_test(Test(name="new", run="true"), site.name)

    assert asyncio.run(second_time()).passed
    assert (jobs(bigquery, "own"), bigquery.queries) == ([("new", 0)], [])


def test_a_bad_dataset_is_refused_before_anything_starts(prefect):
    night = run_tests(Test(name="fine", run="true"), dataset="my-project.results")
    assert night.results == {} and "not a dataset's name" in night.state.message


@pytest.mark.slow
def test_the_report_is_read_from_bigquery_and_written_to_cloud_storage(site, gcs):
    endpoints = site.endpoints | {"storage.googleapis.com": gcs.url}
    site = site.model_copy(update={"output": f"{gcs.bucket('reports')}/out", "endpoints": endpoints})
    site.save(site.name, overwrite=True)
    checked = {"metrics": [LogPattern(r"loss (?P<loss>\S+)")], "checks": [Threshold("loss", at_most=2)]}
    run_tests(
        Test(name="high", run="echo loss 4; echo loss 3", **checked),
        Test(name="fine", run="true"),
        site=site.name,
    )
    run_tests(Test(name="t", run="true", secrets=["ABSENT"]), site=site.name, name="unstarted")
    summary = write_report(site, "gs://reports/report.html")
    assert summary == "1 new failure; 1 suite did not run; 1 failed, 1 passed"
    page = storage.read("gs://reports/report.html").decode()
    assert '"points":[[0,4.0],[1,3.0]]' in page and '"excerpt":"loss 4\\nloss 3"' in page
    assert "https://console.cloud.google.com/storage/browser/reports/out/sample/high-" in page
