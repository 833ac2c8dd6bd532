"""What the world notes for the model: the attempts that ran, the runs that began, and the rows of the history."""

import datetime as dt
from dataclasses import dataclass, field


@dataclass
class Attempt:
    name: str
    site: str
    run: str
    test: str
    number: int
    work: str  # the version of what it ran
    inputs: tuple  # the file that it found in each needed output: the name of the attempt that wrote it
    fate: object  # its loss, or what happened in place of that
    began: dt.datetime
    ended: dt.datetime | None = None
    deleted: dt.datetime | None = None
    kept_until: dt.datetime | None = None


@dataclass
class Run:
    id: str
    site: str
    date: dt.date
    series: str  # "night", "trial", or a changed parameter
    deployed: bool
    began: dt.datetime
    tests: dict  # by id, of the whole suite, as its latest process has them: work, limit, needs
    selected: set | None  # None: those that are red, among `only`
    only: str | None = None
    since: dt.datetime | None = None  # when its latest process began
    ended: dt.datetime | None = None  # when that ended
    is_disturbed: bool = False  # whether anything but its tests' fates can have made it red
    is_final: bool = False  # whether nobody will retry it
    must_pass: set = field(default_factory=set)
    may_run: set = field(default_factory=set)


@dataclass
class Row:
    run: Run
    test: str
    key: tuple  # attempt and revision
    verdict: str
    flaky: bool
    at: dt.datetime
    definition: tuple
