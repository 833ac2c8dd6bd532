"""Decide whether a test has timed out, by the backend's time, and build its outcome from the events."""

from datetime import datetime

from seatrial.spec.events import Event, HostExit, Interrupted, Output, Started, Tick, Waiting
from seatrial.spec.outcome import Outcome, Timeout
from seatrial.spec.stall import Silence, StallLimit, stall_limit
from seatrial.spec.test import Test


class Timeouts:
    """Takes one workload's events in order. Timeouts are checked at a `Tick`, when no earlier event can come."""

    def __init__(
        self,
        test: Test,
        created_at: datetime,
        learnt: StallLimit | None = None,
        silence: Silence | None = None,
    ) -> None:
        self._test, self._silence = test, silence or Silence()
        self._stall = stall_limit(test.stall_timeout, learnt)
        self._now = created_at
        self._waiting = Waiting(created_at, "")
        self._started: Started | None = None
        self._exits: dict[int, HostExit] = {}
        self._expired: Timeout | None = None
        self._interrupted: Interrupted | None = None

    @property
    def is_over(self) -> bool:
        """Say whether a timeout has passed or the workload was interrupted."""
        return bool(self._expired or self._interrupted)

    @property
    def has_timed_out(self) -> bool:
        """Say whether a timeout has passed while its hosts were running."""
        return bool(self._expired and self._started)

    def observe(self, event: Event) -> None:
        match event:
            case Waiting():
                self._waiting, self._started, self._exits = event, None, {}
            case Started():
                self._started = event
            case Output():
                output = event.data if event.log.startswith("host-") else b""
                self._silence.add(self._started.at if self._started else event.at, event.at, output)
            case HostExit():
                self._exits[event.host] = event
                self._now = max(self._now, event.at)
            case Interrupted():
                self._interrupted, self._now = event, event.at
            case Tick():
                self._now = event.at
                self._expired = self._expired_timeout()

    def _expired_timeout(self) -> Timeout | None:
        test = self._test
        if not self._started:
            return "queue_timeout" if self._now - self._waiting.since > test.queue_timeout else None
        if len(self._exits) == self._started.hosts:
            return None
        if self._now - self._started.at > test.timeout:
            return "timeout"
        return "stall_timeout" if self._silence.exceeds(self._stall, self._started.at, self._now) else None

    def outcome(self) -> Outcome:
        started, exits = self._started, tuple(self._exits.values())
        # A backend's own deadline may be later than ours, and nobody may have been following.
        late = [
            e for e in exits if e.reason == "deadline" or (started and e.at - started.at > self._test.timeout)
        ]
        ended_by_itself = exits and not self.is_over
        ended_at = max(exit.at for exit in exits) if ended_by_itself else self._now
        silence, stalled = self._silence, self._expired == "stall_timeout"
        return Outcome(
            started_at=started.at if started else None,
            ended_at=ended_at,
            hosts=started.hosts if started else 0,
            exits=exits,
            expired=self._expired or ("timeout" if late else None),
            interrupted=self._interrupted,
            waiting_for=None if started else self._waiting.reason,
            stall=self._stall if stalled else None,
            in_start_up=bool(stalled and started and silence.is_start_up(started.at)),
            longest_silence=max(silence.longest, silence.length(started.at, ended_at)) if started else None,
        )
