"""The verdict on one attempt. This is a stored format: add fields with defaults, and remove none."""

import datetime as dt
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from seatrial.spec.errors import Blame, Cause

Verdict = Literal["passed", "failed", "error", "skipped", "cancelled"]


class _Stored(BaseModel):
    # JSON has no NaN or infinity, so they are written as "NaN", "Infinity" and "-Infinity".
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")


class Measurement(_Stored):
    """One series, reduced to the number that is recorded."""

    metric: str
    value: float
    dimensions: dict[str, str] = {}
    unit: str | None = Field(default=None, exclude_if=lambda unit: unit is None)  # if its row has one

    @property
    def label(self) -> str:
        inside = ",".join(f"{name}={value}" for name, value in sorted(self.dimensions.items()))
        return f"{self.metric}{{{inside}}}" if inside else self.metric


class CheckResult(_Stored):
    metric: str
    passed: bool
    message: str  # one line: the value, the limit and the step
    value: float | None = None
    regressed: str | None = None  # the label of the series, if it was slow against its baseline
    judged: bool = True  # false if it passed only for want of history
    suspect: bool = False  # whether it was slow, but not yet on enough nights to fail
    # What the report draws the value against.
    reduce: str | None = None  # of a threshold
    series: str | None = None  # the label of the series that was held against a baseline
    baseline: float | None = None
    limits: dict[str, float] = {}  # by "at least" and "at most"

    @property
    def state(self) -> Literal["passed", "failed", "suspect", "not_judged"]:
        if not self.passed:
            return "failed"
        return "suspect" if self.suspect else "passed" if self.judged else "not_judged"


class Reused(_Stored):
    """An earlier pass of a needed test, whose output is used in place of running it again."""

    run_id: str
    date: dt.date
    output: str
    trial: bool = False


class Against(_Stored):
    """How a test compares with its base."""

    verdict: Literal["worse", "undecided", "same", "better", "fails on the base too", "not compared"]
    pairs: int = 0


class Result(_Stored):
    format: int = 1
    suite: str
    id: str
    run_id: str
    date: dt.date
    verdict: Verdict
    headline: str
    ended_at: dt.datetime
    started_at: dt.datetime | None = None
    cause: Cause | None = None
    blame: Blame | None = None
    retry: bool = False  # whether running it again unchanged is worth the cost
    exit_code: int | None = None
    attempts: int = 0  # the number of this attempt; 0 if the test never had one
    flaky: bool = False
    trial: bool = False
    unrecorded: bool = False  # a trial only because it was started by hand, with no parameter changed
    revision: int = 0  # how often this attempt was judged again, after its checks had changed
    measurements: tuple[Measurement, ...] = ()
    checks: tuple[CheckResult, ...] = ()
    texts: dict[str, str] = {}
    warnings: tuple[str, ...] = ()  # trouble that did not change the verdict
    output: str | None = None
    log: str | None = None  # the stored log to read first
    site: str = ""
    target: str = ""
    project: str | None = None  # the target's, on Google Cloud
    accelerator: str | None = None
    # Of one replica, if the site defined the accelerator.
    chips: int | None = Field(default=None, exclude_if=lambda chips: chips is None)
    replicas: int = 1
    image: str | None = None
    group: str | None = None
    owner: str | None = None
    dimensions: dict[str, str] = {}
    team: str | None = None
    quarantine: str | None = None  # the reason, if it was in quarantine that night
    excerpt: str = ""  # the log around the failure
    new_lines: tuple[str, ...] = ()  # near the end of a failed log, and not in the last passing log
    stacks: tuple[str, ...] = ()  # after a timeout: each group of processes, and its frames
    link: str | None = None  # to its suite's run in Prefect's UI
    subflow_link: str | None = None  # to its own subflow there
    embedded: bool = False  # whether those links answer only while `seatrial ui` runs
    after: tuple[str, ...] = ()  # the tests that came before it in its chain
    lost_seconds: float = 0  # for which this run's earlier attempts ran
    definition: str | None = None  # a fingerprint of the test as it was written
    placement: str | None = None  # a fingerprint of its target, and of the site's own accelerator
    spec: dict[str, str] = {}  # each field of the test that is set: its JSON, or a long one's fingerprint
    started_by: str | None = None
    commit: str | None = None  # of the suite's repository
    dirty: bool = False  # whether that had uncommitted changes
    code_version: str | None = None  # of the suite's file and of Seatrial
    changes: tuple[str, ...] = ()  # of a failure: what is different since the last pass, in words
    reused: dict[str, Reused] = {}  # by the id of the needed test
    workdir: str | None = None  # the digest of the local tree that it ran with
    inputs: str | None = None  # a fingerprint of the definitions of the tests that it needs
    # A fingerprint of the golden files and the other tests that its checks compared it with.
    references: str | None = Field(default=None, exclude_if=lambda references: references is None)
    revised_at: dt.datetime | None = None  # when its checks changed, after it had run
    paused: bool = False  # cancelled only because its run was paused
    label: str | None = None  # of its run
    against: Against | None = None
    extra_of: str | None = None  # the test whose comparison with its base this is one more run for
    extra_seconds: float = 0  # for which those runs ran
    kept_until: dt.datetime | None = None  # when its hardware is given back
    enter: tuple[str, ...] = ()  # until then, the command that opens a shell on each host
    release: str | None = None  # and the one that gives it back earlier

    @property
    def passed(self) -> bool:
        return self.verdict == "passed"

    @property
    def order(self) -> tuple[dt.date, dt.datetime]:
        """The key by which a later verdict on a test follows an earlier one."""
        return self.date, max(self.ended_at, self.revised_at or self.ended_at)

    @property
    def doubts(self) -> list[CheckResult]:
        """The checks that passed, but are suspect or were not judged."""
        return [check for check in self.checks if check.state in ("suspect", "not_judged")]

    @property
    def metrics(self) -> dict[str, float]:
        return {measurement.label: measurement.value for measurement in self.measurements}

    @property
    def duration(self) -> dt.timedelta | None:
        return self.ended_at - self.started_at if self.started_at else None


class TestFailed(Exception):
    """A test did not pass. `result` says why."""

    __test__ = False  # not for pytest to collect

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return f"{self.result.id} {self.result.verdict}: {self.result.headline}"

    def __repr__(self) -> str:
        return f"TestFailed({str(self)!r})"


@dataclass(frozen=True)
class Progress:
    """An update on one test, for the terminal's live view."""

    id: str
    phase: Literal["waiting", "running", "judging", "done"]
    detail: str = ""  # why it waits, or its latest line of output
    result: Result | None = None  # when done
