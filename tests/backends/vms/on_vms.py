import pytest

from tests.backends.contract import BackendFixtures


class OnVms(BackendFixtures):
    @pytest.fixture
    def make_backend(self, vms, target):
        return lambda site: vms.backend(site, target)

    @pytest.fixture
    def workload_fields(self, target):
        return {"target": target}


class OnTpus(OnVms):
    @pytest.fixture
    def target(self, vms):
        return vms.tpu_target()

    def fields_for(self, hosts):
        return {"accelerator": f"v4-{8 * hosts}"}
