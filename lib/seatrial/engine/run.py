"""One run of a suite, a bisect or a flow of the user's: its identity, and the objects that its tests share."""

import datetime as dt
from collections import defaultdict

from prefect import get_run_logger
from prefect.client.schemas.objects import FlowRun

from seatrial.engine.capacity import CapacityQueue
from seatrial.engine.images import Images
from seatrial.engine.progress import Warnings
from seatrial.engine.results import Results
from seatrial.engine.test_run import TestRun
from seatrial.engine.workloads import Workloads
from seatrial.orchestration import compat
from seatrial.orchestration.cancellation import Cancellation
from seatrial.orchestration.subflows import Subflows
from seatrial.plan.build import RunLabels
from seatrial.records.baselines import Baselines
from seatrial.records.hardware import Leases
from seatrial.records.live import LiveTests
from seatrial.records.run_record import RunRecord
from seatrial.site.model import Site
from seatrial.spec.masking import Masker
from seatrial.spec.result import Result
from seatrial.spec.test import Test


class Run:
    def __init__(self, flow_run: FlowRun, site: Site, labels: RunLabels, record: RunRecord) -> None:
        self.flow_run, self.site, self.labels, self.record = flow_run, site, labels, record
        self.id = record.run_id  # the flow run's own id, unless another flow called that
        self.tests: dict[str, Test] = {}  # by id; a flow of the user's adds each as it comes to it
        self.test_runs: dict[str, TestRun] = defaultdict(TestRun)
        self.masker = Masker()
        self.warnings = Warnings(self.masker, get_run_logger())
        self.workloads = Workloads(site, self.masker.secrets, self.warnings)
        self.baselines = Baselines(site, labels.suite, labels.dataset, record, self.tests)
        self.live = LiveTests(site, labels.suite, labels.trial, str(flow_run.id), record, self.tests)
        self.results = Results(self)
        self.capacity = CapacityQueue(site, self.id, self.workloads, self.live)
        self.images = Images(site, record)
        self.subflows = Subflows()
        self.cancellation = Cancellation(flow_run, self.cancel_test)
        # Prefect hears of a deployed run's death.
        self.leases = None if compat.is_deployed() else Leases(site, self.id, str(flow_run.id))

    @property
    def date(self) -> dt.date:
        return self.record.header.date

    @property
    def latest(self) -> dict[str, Result]:
        """The result of each test that has one."""
        return {
            id: result for id in self.tests if (result := self.test_runs[id].result) and not result.extra_of
        }

    def cancel_test(self, test_id: str) -> None:
        """Cancel a test, from any thread."""
        self.test_runs[test_id].cancel()
        if not self.test_runs[test_id].work:
            self.live.remove(test_id)
