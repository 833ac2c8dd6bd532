"""One attempt at a test, with everything resolved and named."""

import datetime as dt
import re

from pydantic import BaseModel

from seatrial.spec.names import distinct_slug, fingerprint, workload_name
from seatrial.spec.sources import Source
from seatrial.spec.stall import StallLimit
from seatrial.spec.target import AnyTarget
from seatrial.spec.test import Test

PLACEHOLDER = re.compile(r"(?<!\$)\{(date|run_name|output|needs|run_id|shared)\}")
# Time to start, to collect files and to clean up, beyond the test's own timeouts.
EXPIRY_MARGIN = dt.timedelta(minutes=30)


class Workdir(BaseModel, frozen=True):
    """A local tree for every host, packed into a .tar.gz on the machine that runs the flow."""

    archive: str
    size: int  # of the archive, in bytes
    digest: str  # of the files' names, modes and contents


class Workload(BaseModel, frozen=True):
    test: Test
    target: AnyTarget
    site: str
    suite: str
    run_id: str  # of the run's record: the flow run's own id, unless another flow called that
    flow_run_id: str | None = None  # of the flow run that created it, whose end the janitor goes by
    attempt: int  # from 1, counted over automatic and manual retries
    date: dt.date
    created_at: dt.datetime
    output_root: str  # the site's output, ending in /
    image: str | None = None  # filled in, and pinned to a digest where the target pulls it
    needs: tuple[str, ...] = ()  # output folders of the needed tests
    withheld: tuple[str, ...] = ()  # the names of secrets, which it must not inherit from the flow
    scheduled: bool = False  # whether a schedule began the run
    trial: bool = False
    extra_of: str | None = None  # as in `Result`
    workdir: Workdir | None = None
    keep: dt.timedelta | None = None  # how long its hardware is held if it fails
    learnt_stall: StallLimit | None = None

    @property
    def name(self) -> str:
        return workload_name(self.run_id, self.test.id, self.attempt)

    @property
    def run_name(self) -> str:
        unique = fingerprint(self.run_id, self.test.id, self.attempt, length=6)
        return f"{distinct_slug(self.test.id, 100)}-{self.created_at:%Y-%m-%d-%H-%M-%S}-{unique}"

    @property
    def output(self) -> str:
        return f"{self.output_root}{self.suite}/{self.run_name}/"

    @property
    def result_file(self) -> str:
        return result_file(self.output)

    @property
    def shared(self) -> str:
        """Return the folder that all tests of the run have in common."""
        return f"{self.output_root}{self.suite}/shared-{self.date}-{fingerprint(self.run_id)}/"

    @property
    def expires_at(self) -> dt.datetime:
        return self.created_at + self.test.queue_timeout + self.test.timeout + EXPIRY_MARGIN + self.extra_time

    @property
    def extra_time(self) -> dt.timedelta:
        """The time that `keep` adds to every limit on the workload's life."""
        return self.keep or dt.timedelta(0)

    @property
    def env(self) -> dict[str, str]:
        """The variables of every host. A backend adds SEATRIAL_HOST_INDEX, _HOST_COUNT and _COORDINATOR."""
        return {name: self.fill(value) for name, value in self.test.env.items()} | {
            "SEATRIAL_OUTPUT": self.output,
            "GCS_OUTPUT": self.output,
            "SEATRIAL_NEEDS": "\n".join(self.needs),
            "SEATRIAL_RUN_NAME": self.run_name,
            "SEATRIAL_RUN_ID": self.run_id,
            "SEATRIAL_SHARED": self.shared,
            "SEATRIAL_DATE": self.date.isoformat(),
        }

    @property
    def sources(self) -> list[Source]:
        return [
            source.model_copy(update={"path": self.fill(source.path)}) if source.path else source
            for source in self.test.metrics
        ]

    def fill(self, text: str) -> str:
        values = {
            "date": self.date.isoformat(),
            "run_name": self.run_name,
            "run_id": self.run_id,
            "output": self.output,
            "shared": self.shared,
            "needs": "".join(self.needs[:1]),
        }
        return PLACEHOLDER.sub(lambda match: values[match[1]], text)


def result_file(output: str) -> str:
    """Return where an attempt's result goes: beside its output folder, which is its script's alone."""
    return f"{output.removesuffix('/')}.result.json"


def dated(image: str | None, date: dt.date) -> str | None:
    return image and image.replace("{date}", date.isoformat())
