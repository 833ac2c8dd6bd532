from tests.backends.contract import BackendContract
from tests.backends.vms.on_vms import OnTpus


class TestTpuVms(OnTpus, BackendContract):
    pass
