"""What must hold, going only by what happened and what Seatrial said. It imports nothing of Seatrial's."""

import datetime as dt

from tests.simulator.ledger import Row

GRACE = dt.timedelta(minutes=2)  # the janitor's, for a run that has crashed
LAPSE = dt.timedelta(minutes=3)  # for which a process that died in a pod may pass for alive
RETENTION = dt.timedelta(1)  # of outputs


class Model:
    def __init__(self, capacity):
        self.capacity, self.violations = capacity, []
        self.runs, self.attempts, self.rows = {}, [], []
        self.repeats = {}  # when a run last said again that a test had no attempt, by the ids of both

    def require(self, holds, promise, what):
        if not holds:
            self.violations.append((promise, what))

    def standing(self, run, test):
        rows = [row for row in self.rows if row.run is run and row.test == test]
        return max(
            rows, key=lambda r: (r.key[0], r.verdict not in ("skipped", "cancelled"), r.at), default=None
        )

    def is_revised(self, row):
        return any(
            (r.run, r.test, r.key[0]) == (row.run, row.test, row.key[0]) and r.key > row.key
            for r in self.rows
        )

    def last(self, run, test):
        return next((a for a in reversed(self.attempts) if (a.run, a.test) == (run.id, test)), None)

    def definition(self, run, test):
        """What a test runs, and on what; then its own limit; then the limits of the tests that it needs."""
        work, limit, needs = run.tests[test]
        of_needs = [(need, self.definition(run, need)) for need in needs]
        return (work, [(need, each[0]) for need, each in of_needs]), limit, [each[1:] for _, each in of_needs]

    def is_good(self, attempt, run):
        """Whether an attempt is of the test as a run has it, and ended well on good inputs."""
        work, limit, needs = run.tests[attempt.test]
        origins = [
            next((a for a in self.attempts if a.name.encode() == name), None) for name in attempt.inputs
        ]
        fed = [
            a.test for a in origins if a and a.site == run.site and a.test in needs and self.is_good(a, run)
        ]
        within = isinstance(attempt.fate, int) and attempt.fate <= limit
        return bool(attempt.ended and attempt.work == work and within and fed == list(needs))

    def events(self, site, series, test, now):
        """Yield (passed, earliest, latest, is sure) for each word on a test. Runs that overlap have no order."""
        for run in self.runs.values():
            if (run.site, run.series) != (site, series):
                continue
            is_over = run.ended and not (run.deployed and now - run.ended < LAPSE)
            if row := self.standing(run, test):
                yield row.verdict == "passed", (run.date, run.began), (run.date, row.at), True
            elif test in run.may_run:
                is_sure = self.has_begun(run) and is_over and test in run.must_pass
                yield False, (run.date, run.began), (run.date, run.ended or now), is_sure
            if again := self.repeats.get((run.id, test)):
                yield False, (run.date, run.began), (run.date, again), False
            is_whole = test not in run.may_run or run.tests.keys() <= run.may_run
            if test not in run.tests and is_whole:  # a later run may have done with its old name
                yield True, (run.date, run.began), (run.date, run.ended or now), False

    def started(self, run, now):
        """Work out what a run must pass and may run. One that got nowhere may choose again when it is retried."""
        must, may = set(run.selected or ()), set(run.selected or ())
        for test in {t for each in [run, *self.runs.values()] for t in each.tests if run.only in (None, t)}:
            if run.selected is None and not self.has_begun(run):
                night = list(self.events(run.site, "night", test, now))
                trial = list(self.events(run.site, run.series, test, now)) if run.series != "night" else []
                by_hand = run.series == "trial"
                is_red = _is_red(night, night if by_hand else night + trial) or _is_red(
                    trial, trial + night * by_hand
                )
                must |= {test} if is_red else set()
                may |= set() if _is_green(night) and _is_green(trial) else {test}
        for test in reversed(run.tests):  # a needed test comes before those that need it
            may |= set(run.tests[test][2] if test in may else ())
        if not self.has_begun(run):
            run.must_pass = must & run.must_pass if run.id in self.runs else must
        run.may_run |= may
        self.runs[run.id] = run

    def repeated(self, run, test, now):
        self.repeats[run.id, test] = now
        for other in list(self.runs.values()):
            if not (other.ended or self.has_begun(other)):
                self.started(other, now)

    def has_begun(self, run):
        return any(a.run == run.id for a in self.attempts) or any(row.run is run for row in self.rows)

    def created(self, new):
        run = self.runs[new.run]
        row, before = self.standing(run, new.test), self.last(run, new.test)
        is_same = before and (before.work, before.inputs) == (new.work, new.inputs)
        had_passed = row and row.verdict == "passed" and before and row.key[0] == before.number
        if had_passed and row.definition != self.definition(run, new.test):
            had_passed = new.began - before.began < RETENTION  # a new limit needs the output
        self.require(not (had_passed and is_same), "reruns", f"{new.name} runs after a pass")
        self.require(
            new.test in run.may_run, "reruns", f"{new.name} runs, though it was not red or not selected"
        )
        self.require(all(a.name != new.name for a in self.attempts), "reruns", f"{new.name} starts twice")
        held = sum(a.site == new.site and not a.deleted for a in self.attempts)
        self.require(held < self.capacity, "leaks", f"{new.name} is over the capacity")
        self.attempts.append(new)

    def recorded(self, run, test, key, verdict, flaky, now):
        row = Row(
            run, test, key, verdict, flaky, now, self.definition(run, test) if test in run.tests else ()
        )
        twins = [r for r in self.rows if (r.run, r.test, r.key, r.verdict) == (run, test, key, verdict)]
        self.require(not twins, "rows", f"{test} of {run.id} has {verdict} twice")
        attempt = next(
            (a for a in self.attempts if (a.run, a.test, a.number) == (run.id, test, key[0])), None
        )
        good = attempt and self.is_good(attempt, run)
        self.require(verdict != "passed" or good, "verdicts", f"{test} passed on {attempt}")
        blamed = attempt and not good and attempt.fate not in ("ecc", "preempted")
        self.require(verdict != "failed" or blamed, "verdicts", f"{test} failed on {attempt}")
        failures = [r for r in self.rows if (r.run.site, r.run.date, r.test) == (run.site, run.date, test)]
        failures = [r for r in failures if r.verdict == "failed" and r.definition[:2] == row.definition[:2]]
        known = [r for r in failures if r.run is not run and r.run.series == "night" and r.at < run.began]
        known = [r for r in known if r.definition == row.definition and not self.is_revised(r)]
        self.require(not flaky or failures, "verdicts", f"{test} is flaky with no failure")
        self.require(
            flaky or verdict != "passed" or not known, "verdicts", f"{test} failed before, and is not flaky"
        )
        self.rows.append(row)

    def exited(self, run, is_green, is_clean):
        """`is_clean`: the process was left to end by itself, and got every reply."""
        ran = {test for test in run.tests if self.last(run, test)}
        bad = {t for t in run.must_pass if t not in ran or not self.is_good(self.last(run, t), run)}
        self.require(not (is_green and bad), "verdicts", f"{run.id} is green without {sorted(bad)}")
        if run.selected is not None and not run.is_disturbed:
            self.require(is_green or bad, "verdicts", f"{run.id} is red, though all its tests did well")
        for attempt in self.attempts if is_clean else ():
            if attempt.run == run.id and not attempt.deleted:
                row = next(
                    (
                        r
                        for r in self.rows
                        if (r.run, r.test, r.key[0]) == (run, attempt.test, attempt.number)
                    ),
                    None,
                )
                self.require(attempt.kept_until and row, "leaks", f"{attempt.name} outlasts its run")

    def swept(self, site, began):
        for attempt in self.attempts:
            run, is_kept = self.runs[attempt.run], attempt.kept_until and attempt.kept_until > began
            if attempt.site == site and not attempt.deleted and run.ended and not is_kept:
                is_due = began - run.ended > (GRACE + LAPSE if run.deployed else dt.timedelta(0))
                self.require(not is_due, "leaks", f"the janitor leaves {attempt.name}")

    def removed_by_janitor(self, attempt, now):
        is_free = self.runs[attempt.run].ended or (attempt.kept_until and attempt.kept_until <= now)
        self.require(
            is_free or self.runs[attempt.run].since > attempt.began, "reruns", f"{attempt.name} is in use"
        )


def _is_red(own, answers):
    return any(
        sure and not ok and not any(p and last >= first for p, _, last, _ in answers)
        for ok, first, _, sure in own
    )


def _is_green(events):
    return all(
        ok or any(p and sure and first > last for p, first, _, sure in events) for ok, _, last, _ in events
    )
