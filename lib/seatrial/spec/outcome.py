"""How a workload ended, before anyone judges it."""

from datetime import datetime, timedelta
from typing import Literal

from pydantic import BaseModel

from seatrial.spec.events import HostExit, Interrupted, host_of
from seatrial.spec.stall import StallLimit
from seatrial.spec.text import one_line

Timeout = Literal["timeout", "queue_timeout", "stall_timeout"]


class Divergence(BaseModel, frozen=True):
    """A checked value that is not finite."""

    series: str
    value: str  # NaN, inf or -inf, which JSON has no number for
    step: int


class ScriptEnd(BaseModel, frozen=True):
    """The failed command of a host's script, as bash reported it."""

    command: str  # as it is written in the script, before expansion
    line: int | None = None  # not known after an `exit`
    first_pid: int = 0  # the script's processes have ids from this one to `last_pid`
    last_pid: int = 0

    def started(self, pid: int) -> bool:
        """Return whether a process was started while the script ran. Ids wrap around."""
        if self.first_pid <= self.last_pid:
            return self.first_pid <= pid <= self.last_pid
        return not self.last_pid < pid < self.first_pid


class StackGroup(BaseModel, frozen=True):
    """The Python processes of a workload that had the same stack when it timed out."""

    who: str  # such as "ranks 0, 2"
    count: int
    summary: str  # who is where, in a few words
    frames: tuple[str, ...] = ()  # innermost first
    waits: bool = False  # for its peers
    is_helper: bool = False  # a launcher, or a loader's worker

    def __str__(self) -> str:
        return f"{self.who}{' (helper)' * self.is_helper}: {' < '.join(self.frames) or 'no answer'}"


class Outcome(BaseModel, frozen=True):
    ended_at: datetime
    started_at: datetime | None = None
    hosts: int = 0
    exits: tuple[HostExit, ...] = ()
    expired: Timeout | None = None
    interrupted: Interrupted | None = None
    diverged: Divergence | None = None  # why it was stopped early
    waiting_for: str | None = None  # the provider's last reason, if it was not running
    logs: dict[str, str] = {}  # a log's name to its stored file
    scripts: dict[str, ScriptEnd] = {}  # by the name of the log of each script that failed
    log_trouble: str | None = None  # why the stored logs are not whole
    stall: StallLimit | None = None  # the limit that it exceeded
    in_start_up: bool = False  # whether its script had then printed nothing
    longest_silence: timedelta | None = None
    stacks: tuple[StackGroup, ...] = ()
    elsewhere: dict[str, str] = {}  # where Python finds each package of the workdir, if not in the workdir

    @property
    def host_logs(self) -> dict[str, str]:
        """The hosts' logs, without those of sidecars and other helpers."""
        return {name: url for name, url in self.logs.items() if name.startswith("host-")}

    def logs_of(self, host: int) -> list[str]:
        """Return a host's stored logs, one for each of its starts, oldest first."""
        return [url for name, url in self.host_logs.items() if host_of(name) == host]

    @property
    def first_failure(self) -> HostExit | None:
        """The host that failed by itself before the others."""
        failed = [exit for exit in self.exits if exit.code != 0]
        return min(failed, key=lambda exit: (exit.reason == "stopped", exit.at), default=None)

    @property
    def killed_warning(self) -> str | None:
        """The warning that names the processes which scripts left in the background."""
        names = ", ".join(sorted({name for exit in self.exits for name in exit.killed}))
        return one_line(f"killed what the script left running in the background: {names}") if names else None

    @property
    def succeeded(self) -> bool:
        clean = {exit.host for exit in self.exits if exit.code == 0 and exit.reason is None}
        cut_short = self.expired or self.interrupted or self.diverged or self.first_failure
        return 0 < self.hosts == len(clean) and not cut_short
