"""The starts of runs, by which a test that did not run is told from one that passed. These are stored formats."""

import datetime as dt

from pydantic import AwareDatetime, BaseModel


class RunStart(BaseModel):
    """A run that has begun. It is stored before any of its tests starts."""

    run_id: str
    suite: str = ""
    label: str | None = None
    date: dt.date
    at: AwareDatetime
    tests: list[str]  # the ids of those that were selected
    is_whole: bool  # whether that is all of the suite's
    pruned_on: dt.date | None = None  # when the janitor last removed the outputs that it could

    @property
    def order(self) -> tuple[dt.date, dt.datetime]:
        return self.date, self.at


class SuiteStart(BaseModel):
    """The latest run of a whole suite, which began or could not."""

    suite: str
    team: str | None = None
    date: dt.date
    at: AwareDatetime
    run_id: str | None = None
    file: str | None = None  # that defines it
    tests: list[str] = []  # the ids of the latest run that did begin
    failure: str | None = None  # why this one could not
    seen_at: AwareDatetime | None = None  # when the digest last found that failure in Prefect
    next_due: AwareDatetime | None = None
    scheduled: bool = False  # whether a schedule of Prefect's is going to start the next run
