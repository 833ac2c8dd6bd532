"""Holds what Seatrial told against the ledger."""

from collections import Counter, namedtuple
from datetime import datetime
from math import inf

from seatrial.spec.names import workload_name

Violation = namedtuple("Violation", "promise subject words")
# The one excuse for running a pass again: it was cancelled when a flow had had less than this to see its end.
UNSEEN_SECONDS = 10
STATES = {
    "passed": "Completed",
    "failed": "Failed",
    "error": "Error",
    "skipped": "Skipped",
    "cancelled": "Cancelled",
}
CAUSES = {"preempt": ("preempted", "node_lost"), "hardware": ("hardware",)}
CAUSES |= {"preempt job": ("preempted",), "node down": ("node_lost",)}
# Slurm saves its state every few seconds, and kills the jobs that started since when it comes back.
UNSAVED_SECONDS = 10


class Audit:
    def __init__(self, plan, ledger, told, left):
        self._plan, self._ledger, self._told = plan, ledger, told
        self.excused = {attempt.name for attempt in ledger.attempts.values() if self._passed_unseen(attempt)}
        found = {
            "verdicts": [*self._verdicts(), *self._last_words(), *self._final_states()],
            "leaks": [(it, "is left after the janitor") for it in left] + [*self._kept()],
            "reruns": [*self._reruns(), *self._reused()],
            "rows": [*self._rows(), *self._attempts_recorded()],
        }
        self.violations = [Violation(promise, *each) for promise, its in found.items() for each in its]

    def _verdicts(self):
        for result in self._told.results:
            case, attempt = self._plan.cases[result["id"]], self._ledger.attempts.get(result["name"])
            if not getattr(self, f"_is_{result['verdict']}")(result, case, attempt):
                yield (
                    case.id,
                    f"attempt {result['attempts']} is {result['verdict']}, for no cause in the ledger",
                )

    def _is_passed(self, result, case, attempt):
        return (
            attempt
            and attempt.passed
            and [each["value"] for each in result["measurements"]] == [attempt.loss]
        )

    def _is_failed(self, result, case, attempt):
        if {"timeout", "stall"} & set(case.fates):  # its clock may run out before its first line
            return result["cause"] == "hang" and not (attempt and attempt.ends)
        if not attempt or attempt.fate in CAUSES:
            return False
        if attempt.fate == "oom":
            return result["cause"] == "out_of_memory"
        if attempt.ended_well:
            return not attempt.passed and result["cause"] == "check"
        return result["exit_code"] in attempt.exit_codes

    def _is_error(self, result, case, attempt):
        if case.target == "slurm" and result["cause"] == "node_lost":
            for kill in self._ledger.find("fault", kind="kill slurmctld"):
                if kill["at"] < result["at"] and (
                    not attempt or abs(kill["at"] - attempt.at) < UNSAVED_SECONDS
                ):
                    return True
        if attempt:
            return result["cause"] in CAUSES.get(attempt.fate, ())
        if result["cause"] == "node_lost":  # its flow was stopped as it was about to make it
            blows = [self._ledger.find("fault", kind=kind, suite=case.suite) for kind in ("kill", "evict")]
            return any(line["at"] < result["at"] for lines in blows for line in lines)
        return result["cause"] == "capacity" and self._ledger.find("fault", kind="no stock", test=case.id)

    def _is_cancelled(self, result, case, attempt):
        # A process that is cut short leaves the result to the next.
        return bool(self._cancels(case, *self._round(case.suite, attempt.at if attempt else result["at"])))

    def _is_skipped(self, result, case, attempt):
        return not attempt and any(not self._has_passed(need, result["at"]) for need in case.needs)

    def _last_words(self):
        """In the end a test stands as passed if, and only if, it did pass. Its last subflow says the same."""
        for id, case in self._plan.cases.items():
            results, states = self._told.of(id), self._told.subflows.get(id, [])
            last = max(results, key=lambda it: (it["verdict"] == "passed", it["at"]), default={}).get(
                "verdict"
            )
            if unfinished := set(states) - {*STATES.values(), "Crashed"}:
                yield id, f"a subflow is still {unfinished.pop()}"
            if "stay" in case.fates:
                continue
            if not last or (last == "passed") != self._has_passed(id):
                yield id, f"its last verdict is {last}"
            elif states[-1:] != [STATES[last]]:
                yield id, f"it is {last}, and its subflows are {states}"
            attempts = self._ledger.of(id)
            if any(not self._has_passed(need, attempt.at) for attempt in attempts for need in case.needs):
                yield id, "it ran before all that it needs had passed"
            if last == "failed" and self._round(case.suite, results[-1]["judged"])[1] < inf:
                yield id, "it failed, and Retry did not run it again"
            failed = {it["name"] for it in results if it["verdict"] == "failed"}
            for one, other in zip(attempts, attempts[1:], strict=False):  # noqa: RUF007
                if one.name in failed and other.at < self._round(case.suite, one.at)[1]:
                    yield id, "it failed, and got another try without a Retry"

    def _final_states(self):
        for ended in self._ledger.find("ended"):
            suite, at = ended["suite"], ended["at"]
            cancels = self._ledger.find("fault", kind="cancel run", suite=suite)
            if self._plan.suites[suite].doomed:
                due = "CRASHED"
            elif any(self._round(suite, at)[0] < cancel["at"] < at for cancel in cancels):
                due = "CANCELLED"
            else:
                due = (
                    "COMPLETED"
                    if all(self._has_passed(it.id, at) for it in self._plan.of(suite))
                    else "FAILED"
                )
            if ended["state"] != due:
                yield suite, f"it ended {ended['state']}, not {due}: {ended['message']}"

    def _reruns(self):
        for attempt in self._ledger.attempts.values():
            if len(attempt.starts) > len({start["host"] for start in attempt.starts}):
                yield attempt.case.id, f"{attempt.name} was started twice"
            if attempt.passed and attempt.name not in self.excused:
                for other in self._ledger.of(attempt.case.id):
                    if other.at > attempt.at:
                        yield attempt.case.id, f"{attempt.name} passed, and {other.name} was started"

    def _kept(self):
        """With `keep`, every failure and nothing else is kept, and its hardware stays until its expiry."""
        for result in self._told.results:
            id, until = result["id"], result.get("kept_until")
            suite = self._plan.suites[self._plan.cases[id].suite]
            has_keep = suite.keeps and self._round(suite.name, result["at"])[0] == 0
            if bool(until) != (has_keep and result["verdict"] == "failed"):
                yield id, f"it is {result['verdict']}, and {'kept' if until else 'not kept'}"
            name = workload_name(result["run_id"], id, result["attempts"])
            for line in self._ledger.find("gone", workload=name) if until else ():
                if line["at"] < datetime.fromisoformat(until).timestamp():
                    yield id, f"{name} went before its expiry"

    def _reused(self):
        """An attempt gets the output of a pass of what it needs, and says so if that is another run's."""
        results = {result["name"]: result for result in self._told.results}
        for attempt in self._ledger.attempts.values():
            for need in attempt.case.needs if attempt.starts else ():
                given = self._ledger.attempts.get(attempt.starts[0]["needs"])
                if not (given and given.case.id == need and given.passed):
                    yield attempt.case.id, f"it was not given the output of a pass of {need}"
                elif (own := results.get(attempt.name)) and (other := results.get(given.name)):
                    due = None if own["run_id"] == other["run_id"] else other["output"]
                    if own["reused"].get(need, {}).get("output") != due:
                        yield attempt.case.id, f"it says that it reused {own['reused']}, not {due}"

    def _rows(self):
        tables, results = self._told.tables, self._told.results
        due = Counter()
        for result in results:
            due[result["table"], result["uuid"], None] = 1
            if result["table"] == "job_history":
                keys = ["run_id", "dag_id", "seatrial_verdict", "seatrial_attempt", "seatrial_result"]
                due |= Counter(("metadata_history", result["uuid"], key) for key in keys)
                due |= Counter(
                    ("metric_history", result["uuid"], it["metric"]) for it in result["measurements"]
                )
        found = Counter(
            (table, row.get("uuid") or row["job_uuid"], row.get("metric_key") or row.get("metadata_key"))
            for table, rows in tables.items()
            for row in rows
        )
        tests = {result["uuid"]: result["id"] for result in results}
        for table, uuid, key in found.keys() | due.keys():
            count, optional = found[table, uuid, key], table == "metadata_history" and uuid in tests
            if count != (1 if optional else due[table, uuid, key]):
                yield tests.get(uuid, uuid), f"{table} has {count} rows for {key or 'it'} of {uuid[:8]}"
        statuses = {row["uuid"]: int(row["job_status"]) for row in tables["job_history"]}
        for result in results:
            status = {"passed": 0, "failed": 1}.get(result["verdict"], 2)
            if statuses.get(result["uuid"], status) != status:
                yield result["id"], f"it is {result['verdict']}, with job_status {statuses[result['uuid']]}"

    def _attempts_recorded(self):
        """Each attempt has one result in the history, and the same in its result.json."""
        results = self._told.results
        times = Counter((it["id"], it["run_id"], it["attempts"] or it["verdict"]) for it in results)
        for (id, _, attempt), count in times.items():
            if count > 1:
                yield id, f"attempt {attempt} has {count} results"
        by_name = {result["name"]: result for result in results if result["name"]}
        for name in by_name.keys() | self._told.files.keys() | self._ledger.attempts.keys():
            id, told = name.partition("-")[0], [by_name.get(name), self._told.files.get(name)]
            said = [it and (it["verdict"], it["attempts"], it["measurements"]) for it in told]
            if "stay" not in self._plan.cases[id].fates and (said[0] != said[1] or not said[0]):
                yield id, f"{name} is {said[0]} in the history, and {said[1]} in its result.json"

    def _has_passed(self, test, by=inf):
        its = [it for it in self._ledger.of(test) if it.passed and it.name not in self.excused]
        return any(attempt.ends[-1]["at"] < by for attempt in its)

    def _passed_unseen(self, attempt):
        verdicts = [it["verdict"] for it in self._told.of(attempt.case.id) if it["name"] == attempt.name]
        if not attempt.passed or verdicts != ["cancelled"]:
            return False
        processes = [line["at"] for line in self._ledger.find("process", suite=attempt.case.suite)]
        return any(
            at - max(attempt.ends[-1]["at"], *(began for began in processes if began < at)) < UNSEEN_SECONDS
            for at in self._cancels(attempt.case, *self._round(attempt.case.suite, attempt.at))
        )

    def _round(self, suite, at):
        """The times of the Retries before and after."""
        retries = [line["at"] for line in self._ledger.find("fault", kind="retry", suite=suite)]
        return max([0, *(it for it in retries if it < at)]), min([inf, *(it for it in retries if it >= at)])

    def _cancels(self, case, since, until):
        cancels = self._ledger.find("fault", kind="cancel run", suite=case.suite)
        cancels += self._ledger.find("fault", kind="cancel subflow", test=case.id)
        return [line["at"] for line in cancels if since < line["at"] < until]
