"""One run of a suite, a bisect or a flow of the user's: its identity, and the objects that its tests share."""

import datetime as dt
from dataclasses import dataclass

from prefect.client.schemas.objects import FlowRun

from seatrial.engine.capacity import CapacityQueue
from seatrial.engine.images import Images
from seatrial.engine.progress import Warnings
from seatrial.engine.results import Results
from seatrial.engine.workloads import Workloads
from seatrial.orchestration.cancellation import Cancellation
from seatrial.orchestration.subflows import Subflows
from seatrial.plan.build import RunLabels
from seatrial.records.baselines import Baselines
from seatrial.records.leases import Leases
from seatrial.records.live import LiveTests
from seatrial.records.run_record import RunRecord
from seatrial.site.model import Site
from seatrial.spec.masking import Masker
from seatrial.spec.test import Test


@dataclass
class Run:
    flow_run: FlowRun
    site: Site
    labels: RunLabels
    tests: dict[str, Test]  # by id; a flow of the user's adds each as it comes to it

    record: RunRecord
    masker: Masker
    warnings: Warnings
    workloads: Workloads
    results: Results
    capacity: CapacityQueue
    images: Images
    baselines: Baselines
    subflows: Subflows
    cancellation: Cancellation
    live: LiveTests
    leases: Leases | None  # a deployed run has none, since Prefect hears of its death

    @property
    def id(self) -> str:
        """The id of the run's record. It is the flow run's own id, unless another flow called that."""
        return self.record.run_id

    @property
    def date(self) -> dt.date:
        return self.record.header.date
