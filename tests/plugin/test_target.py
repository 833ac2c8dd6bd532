"""A target from another package is as good as one of ours."""

import pytest

from seatrial import Site
from seatrial.deploy.doctor import grants_script
from seatrial.testing import BackendContract
from tests.cli.helpers import finish, start, strict_json, write_suite


@pytest.fixture
def target(installed, tmp_path):
    from acme_trials.spool import Spool

    return Spool(folder=str(tmp_path / "spool"))


class TestSpool(BackendContract):
    @pytest.fixture
    def make_backend(self, target):
        return lambda site: target.backend(Site(name=site))

    @pytest.fixture
    def workload_fields(self, target):
        return {"target": target}


def test_it_is_stored_in_the_block_and_has_a_schema_and_grants(prefect, target):
    site = Site(name="acme", targets={"batch": target})
    site.save("acme", overwrite=True)
    try:
        assert Site.load("acme").targets == {"batch": target}
    finally:
        Site.delete("acme")
    assert "nodes" in Site.model_json_schema()["definitions"]["Spool"]["properties"]
    assert f'setfacl -m "u:$ACCOUNT:rwx" {target.folder}' in grants_script(site, [])


def test_it_runs_a_suite(prefect_url, installed, tmp_path):
    (tmp_path / "acme.py").write_text(
        "from acme_trials.spool import Spool\nfrom seatrial import Site\n"
        f"site = Site(name='acme', targets={{'batch': Spool(folder='{tmp_path}/spool', nodes=2)}})"
    )
    suite = """
        checked = {"metrics": [Json("m.json")], "checks": [Threshold("tps", at_least=100)], "target": "batch"}
        for name, tps in (("quick", 900), ("slow", 9)):
            yield Test(name=name, run=f'''echo '{{"tps": {tps}}}' > $SEATRIAL_OUTPUT/m.json''', **checked)
        yield Test(name="crash", run="exit $SEATRIAL_HOST_INDEX", replicas=hosts, target="batch")
    """
    write_suite(tmp_path, suite, arguments="hosts: int = 2")

    def seatrial(*arguments):
        settings = {"PREFECT_API_URL": prefect_url, "PYTHONPATH": str(installed)}
        return start(tmp_path, *arguments, "--site", "acme.py", **settings)

    run, plan = seatrial("run", "sample", "--json"), seatrial("plan", "sample", "-p", "hosts=3")
    ran, refused = finish(run), finish(plan)
    verdicts = {test["id"]: test["verdict"] for test in strict_json(ran["out"])["tests"]}
    assert verdicts == {"quick": "passed", "slow": "failed", "crash": "failed"}, ran
    assert not list(tmp_path.glob("spool/acme/*"))
    assert (refused["status"], "the spool has 2 nodes" in refused["err"]) == (2, True)
