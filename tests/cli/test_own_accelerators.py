from pathlib import Path

import pytest

from seatrial import Accelerator, GpuVms, Site, Test, TpuVms, VmOptions
from seatrial.plan.validation import in_test
from seatrial.records.run_record import Entry
from seatrial.report.page.hours import Hours
from seatrial.testing.contract import workload_of
from tests.cli.helpers import strict_json, write_suite
from tests.engine.running import run_tests

SITE = """
from seatrial import Accelerator, Local, Site
amd = Accelerator(name="mi300x-8", chips=8, resource="amd.com/gpu")
site = Site(name="lab", accelerators=[amd], targets={"local": Local(capacity=16)})
"""


@pytest.fixture
def site(tmp_path):
    (tmp_path / "lab.py").write_text(SITE)
    return str(tmp_path / "lab.py")


def test_plan_and_the_list_go_by_the_site(seatrial, tmp_path, site):
    test = 'yield Test(name="t", run="true", accelerator=name, replicas=n)'
    write_suite(tmp_path, test, arguments='name: str = "mi300x-8", n: int = 2')
    assert "mi300x chip-hours with no retry: at most 16.0" in seatrial("plan", "--site", site)[1]
    for arguments, message in [
        (["--site", site, "-p", "n=3"], "it takes 24"),
        (["--site", site, "-p", "name=mi300x-4"], "did you mean 'mi300x-8'"),
        ([], "Site(accelerators="),
    ]:
        status, _, err = seatrial("plan", "sample", *arguments)
        assert status == 2 and message in err
    [row] = strict_json(seatrial("accelerators", "mi300x", "--site", site, "--json")[1])
    assert (row["name"], row["chips"]) == ("mi300x-8", 8)


def test_the_record_and_the_result_keep_the_shape(prefect, site, home):
    night = run_tests(Test(name="t", run="true", accelerator="mi300x-8", replicas=2), site=site)
    [stored] = Site(name="lab").open_history().read(since=night.results["t-mi300x-8"].date)
    (hours := Hours(lambda _: 0)).add([stored])
    assert hours.document()["by_team"]["testing"]["mi300x"]["used"] == pytest.approx(
        16 * stored.duration.total_seconds() / 3600
    )
    [file] = Path(home).glob("output/records/*/tests/*.json")
    assert Entry.model_validate_json(file.read_text()).workload.test.hardware.resource == "amd.com/gpu"


def test_vms_take_only_what_google_sells(tmp_path):
    where = {"project": "a-project", "zone": "us-east5-a"}
    gpus = GpuVms(**where, options=VmOptions(boot_image="projects/p/global/images/i"))
    tpus = TpuVms(**where, options=VmOptions(runtime_version="v2-alpha-tpuv6e"))
    site = Site(name="lab", targets={"vms": gpus}, accelerators=[Accelerator(name="a40", chips=1)])
    for name, is_sold in {"h100-80gb-1": True, "t4-1": True, "b200-1": False, "a40": False}.items():
        problems = list(in_test(Test(name="t", run="true", target="vms", accelerator=name), site))
        assert ["no machine of" in each for each in problems] == ([] if is_sold else [True])
    one_host = Test(name="t", run="true", accelerator="v6e-8-1host")
    [request] = site.backend(tpus).render(workload_of(one_host, tmp_path, target=tpus))
    assert "'acceleratorType': 'v6e-8'" in str(request)
