"""A site whose block is refused still has its hardware removed."""

import asyncio
import json
from datetime import timedelta
from uuid import uuid4

import pytest
from prefect.client.schemas.actions import BlockDocumentUpdate

from seatrial import Local, Site, Test, clock, janitor
from seatrial.records.hardware import UsedTarget, name_of_place, used_targets
from seatrial.site.block import DamagedSite
from tests.cli.helpers import finish, start
from tests.helpers import workload_of


@pytest.fixture
def site(home):
    """It has an expired workload."""
    site = Site(name=f"s{uuid4().hex[:8]}", output=str(home / "elsewhere"))
    test, long_ago = Test(name="left", run="sleep 600"), clock.now() - timedelta(1)
    workload = workload_of(test, home / "elsewhere", site=site.name, created_at=long_ago)
    asyncio.run(site.backend("local").provision(workload, {}))
    yield site
    asyncio.run(site.backend("local").delete(workload.name))


def save(prefect, site, without=None, **wrong):
    id = site.save(site.name)
    data = {name: value for name, value in prefect.read_block_document(id).data.items() if name != without}
    prefect.update_block_document(id, BlockDocumentUpdate(data=data | wrong, merge_existing_data=False))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [({"without": "targets"}, "has lost its targets"), ({"retries": 99}, "retries: Input should be less")],
)
def test_the_janitor_removes_its_hardware_and_fails_with_the_cause(prefect, site, damage, cause):
    save(prefect, site, **damage)
    state = asyncio.run(janitor(site.name, return_state=True))
    assert state.is_failed() and cause in state.message and "Removed left-" in state.message
    assert asyncio.run(site.backend("local").owned()) == []


@pytest.mark.slow
def test_so_does_the_command(prefect, prefect_url, site, home):
    save(prefect, site, without="notify")
    variables = {"PREFECT_API_URL": prefect_url, "SEATRIAL_HOME": str(home)}
    ended = finish(start(home, "janitor", "--site", site.name, "--json", **variables))
    report = json.loads(ended["out"])
    assert (ended["status"], len(report["removed"])) == (1, 1)
    assert "has lost its notify" in report["problems"][0]


def test_its_remains_find_the_targets_that_its_runs_noted(tmp_path):
    site, target = Site(name="prod", output=str(tmp_path), retries=5), Local(capacity=3)
    used_targets(site).put(name_of_place(target), UsedTarget(name="big", target=target))
    data = site.model_dump(mode="json") | {"name": "Not a name", "targets": {"big": {"kind": "lokal"}}}
    remains = DamagedSite("prod", data).remains()
    assert remains == site
    assert [each.name for each in used_targets(remains).list().values()] == ["big"]
