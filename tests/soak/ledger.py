"""What really happened. The scripts, the stand-ins and the injector write it; Seatrial does not know of it.

Each line has a time `at` and a `what`. One that is about an attempt has its `name`, as in $SEATRIAL_RUN_NAME.
"""

import json
import time
from dataclasses import dataclass, field

from tests.soak.plan import LIMIT, Case


@dataclass
class Attempt:
    name: str
    case: Case
    starts: list = field(default_factory=list)
    ends: list = field(default_factory=list)
    fate: str | None = None

    @property
    def at(self):
        return self.starts[0]["at"]

    @property
    def all_started(self):
        return len({start["host"] for start in self.starts}) == self.case.hosts

    @property
    def ended_well(self):
        return len({end["host"] for end in self.ends}) == self.case.hosts and not self.exit_codes

    @property
    def exit_codes(self):
        return {end["code"] for end in self.ends} - {0}

    @property
    def loss(self):
        return next((end["loss"] for end in self.ends if end["host"] == 0), None)

    @property
    def passed(self):
        return self.ended_well and self.loss is not None and self.loss <= LIMIT


class Ledger:
    def __init__(self, file, plan):
        self.file, self._plan, self._read = file, plan, 0
        self.lines, self.attempts = [], {}
        file.touch()
        file.chmod(0o666)

    def note(self, what, **fields):
        with self.file.open("a") as file:
            file.write(json.dumps({"at": time.time(), "what": what, **fields}) + "\n")

    def catch_up(self):
        with self.file.open("rb") as file:
            file.seek(self._read)
            whole = b"".join(file.read().rpartition(b"\n")[:2])
        self._read += len(whole)
        for line in map(json.loads, whole.splitlines()):
            self.lines.append(line)
            if name := line.get("name"):
                attempt = self.attempts.setdefault(name, Attempt(name, self._plan.cases[line["test"]]))
                attempt.fate = line.get("fate", attempt.fate)
                {"start": attempt.starts, "end": attempt.ends}.get(line["what"], []).append(line)

    def find(self, what, **fields):
        return [line for line in self.lines if line["what"] == what and fields.items() <= line.items()]

    def of(self, test):
        return [attempt for attempt in self.attempts.values() if attempt.case.id == test]

    def progress(self, what, suite=None):
        """How many attempts have started, or ended, on some host. `what` may name a target, as in "end on gpu"."""
        its = [attempt for attempt in self.attempts.values() if suite in (None, attempt.case.suite)]
        what, _, target = what.partition(" on ")
        its = [attempt for attempt in its if target in ("", attempt.case.target)]
        return sum(bool(attempt.all_started if what == "start" else attempt.ends) for attempt in its)
