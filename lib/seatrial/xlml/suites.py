"""Turn the recorded DAGs, with their edges and custom steps, into suites, and note all that does not carry over."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from graphlib import TopologicalSorter
from pathlib import PurePath
from statistics import mode

from seatrial.judge.checks import LogContains
from seatrial.plan import validation
from seatrial.site.model import Site
from seatrial.spec.names import slug
from seatrial.spec.target import Target
from seatrial.spec.test import Test
from seatrial.xlml.child.marks import MARK, in_words, mark
from seatrial.xlml.convert import Call, Json, Unportable
from seatrial.xlml.environment import NO_CONCURRENCY

# The tasks in xlml's own package whose work Seatrial does itself.
_USUAL = re.compile(
    r"generate_\w+|(create|delete)_\w+_request|wait_for_(ready_queued_resource|\w+_(deletion|creation))"
    r"|wait_for_workload_(start|completion)|ssh_(tpu|host)|run_workload|clean_up_\w+|process_metrics"
    r"|get_(ip_address|existing_resource)|obtain_persist_ssh_keys|xplane_to_metrics|deploy_job"
    r"|wait_all_pods_ready|stream_logs|task_path_decider"
)
_INTERRUPTION = ("wait_for_workload_reach_step", "wait_for_file_to_exist", "delete_node")
_CLEAN_UP = re.compile(
    r"(?!.*(valid|check|verif|assert))(scale_down|clean_?up|tear_?down|wait_for_cpc_deletion)"
)
_TERM = re.compile(r'(?:(?:textPayload|jsonPayload\.message)(:|=~))?"([^"\\]*(?:\\[^"][^"\\]*)*)"')


def is_usual(task: Json) -> bool:
    is_xlmls = task["call"] is not None and task["module"].startswith("xlml.")
    if task["name"] in ("EmptyOperator", "generate_timestamp"):
        return True
    return is_xlmls and bool(_USUAL.fullmatch(task["name"]) or task["name"] in _INTERRUPTION)


def is_clean_up(task: Json) -> bool:
    return bool(task["is_teardown"] or _CLEAN_UP.match(task["name"]))


def prepares(task: Json) -> bool:
    return not is_clean_up(task) and not task["name"].startswith(("validate", "check"))


def interruption(call: Call) -> tuple[int, bool] | None:
    """Return the step at which xlml deletes a node of the test, and whether that is the last node."""
    if not call.named(*_INTERRUPTION):
        return None
    reach, delete = call.named("wait_for_workload_reach_step"), call.named("delete_node")
    if len(reach) != 1 or len(delete) != 1 or call.settings.get("check_file_exists"):
        raise Unportable(
            "it deletes a node once a checkpoint's file exists, and steps cannot wait for a file"
        )
    call.notes.append("its steps kill a pod, where xlml deleted the pod's node")
    return int(reach[0]["args"]["expect_reach_to_step"]), bool(delete[0]["args"].get("last_node"))


def checks_for(task: Json) -> list[LogContains]:
    """Return the checks that do what a step did, if it is one of xlml's helpers that search the test's log."""
    args, regexes = task["args"], []
    is_helper = task["module"].endswith(("validation_util", "xlml.utils.xpk")) and not MARK.search(repr(args))
    if is_helper and task["name"] == "validate_checkpoint_at_steps_are_saved":
        regexes = [
            _on_one_line(["'event_type': 'save'", rf"'step': {step}\b"]) for step in args["steps_to_validate"]
        ]
    elif is_helper and task["name"] == "validate_log_exist" and args.get("namespace", "default") == "default":
        regexes = [_on_one_line(list(_terms(args["text_filter"] or "")))]
    elif is_helper and "expect_log_contains" in args and args.get("expected_count", 1) == 1:
        texts = args["expect_log_contains"]
        regexes = [re.escape(text) for text in ([texts] if isinstance(texts, str) else texts)]
    if not regexes:
        raise Unportable(f"the step {task['name']} may decide its verdict, and has no counterpart here")
    return [LogContains(regex) for regex in regexes]


def _terms(query: str) -> Iterator[str]:
    """Yield a regular expression for each condition of a Cloud Logging query, if they are joined by AND."""
    for condition in query.split(" AND "):
        terms = [
            _TERM.fullmatch(term) for term in condition.removeprefix("(").removesuffix(")").split(" OR ")
        ]
        if not all(terms):
            raise Unportable(f"the log query {query} decides its verdict, and cannot be translated")
        yield "|".join(dict.fromkeys(_as_regex(term[1], term[2]) for term in terms if term))


def _as_regex(operator: str | None, text: str) -> str:
    """Return the regular expression for a term. Cloud Logging ignores letter case, except with `=~`."""
    return text if operator == "=~" else "(?i:{})".format(re.escape(text).replace("\\ ", " "))


def _on_one_line(regexes: list[str]) -> str:
    return regexes[0] if len(regexes) == 1 else "^" + "".join(f"(?=.*(?:{regex}))" for regex in regexes)


class Graph:
    """Tests are known by their index in `calls`, and tasks by their id."""

    def __init__(self, dag: Json) -> None:
        self.calls, tasks = [Call(dag, index) for index in range(len(dag["calls"]))], dag["tasks"]
        edges = {id: task["upstream"] for id, task in tasks.items()}
        self.tasks = [tasks[id] for id in TopologicalSorter(edges).static_order()]
        self.custom = [t for t in self.tasks if not is_usual(t) and t["id"] not in dag["evaluated"]]
        # For each task, all the tasks before it back to the nearest other tests, and one or more of those tests'.
        self._near: dict[str, dict[str, int | None]] = {}
        self._tests_before: dict[str, set[int | None]] = {}
        for task in self.tasks:
            near = self._near.setdefault(task["id"], {})
            tests = self._tests_before.setdefault(task["id"], set())
            for id in task["upstream"]:
                call = near[id] = tasks[id]["call"]
                near |= self._near[id] if call in (None, task["call"]) else {}
                tests |= {call, *self._tests_before[id]}

    def in_order(self) -> list[int]:
        last = {task["id"]: place for place, task in enumerate(self.tasks)}
        return sorted(range(len(self.calls)), key=lambda index: last[self.calls[index].deciding["id"]])

    def follows(self, index: int) -> set[int]:
        """Return the tests that come directly before a test."""
        near = self._near[self.calls[index].deciding["id"]]
        return {call for call in near.values() if call is not None} - {index}

    def needs(self, index: int, earlier: int) -> bool:
        """Return whether a test shares a folder with an earlier one, or Airflow skips it when that one fails."""
        failed = {self.calls[earlier].deciding["id"]}
        for task in self.tasks:
            if task["rule"] in ("all_success", "none_failed") and failed.intersection(task["upstream"]):
                failed.add(task["id"])
        call = self.calls[index]
        return call.deciding["id"] in failed or bool(call.shared & self.calls[earlier].shared)

    def steps_before(self, index: int) -> list[str]:
        near = self._near[self.calls[index].deciding["id"]]
        return sorted({step["name"] for step in self.custom if step["id"] in near and prepares(step)})

    def steps_after(self, index: int) -> list[Json]:
        """Return the steps that may decide a test's verdict.

        Those lie within it, follow it directly, or follow it and take an input from before it.
        """
        near = self._near[self.calls[index].deciding["id"]]
        return [
            step
            for step in self.custom
            if not is_clean_up(step)
            if step["call"] == index
            or (step["call"] is None and index in self._near[step["id"]].values())
            or (index in self._tests_before[step["id"]] and not near.keys().isdisjoint(step["upstream"]))
        ]

    def ids(self) -> list[str]:
        """Return each test's id. Airflow tells equal ones apart by their groups, and then by a number."""
        counts, seen, ids = Counter(call.id for call in self.calls), Counter[str](), []
        for call in self.calls:
            group = call.group.rpartition(".")[2]
            id = f"{group}-{call.id}" if counts[call.id] > 1 and group else call.id
            seen[id] += 1
            ids.append(id if seen[id] == 1 else f"{id}__{seen[id] - 1}")
        return ids


_UNSTABLE = "it differs from one import to the next, by the clock or by chance"


class ImportedSuite:
    def __init__(self, dag: Json, file: str) -> None:
        self.file, self.params, self.name = file, dag["params"], re.sub(r"[^\w.-]", "_", dag["id"])
        folders, cron = PurePath(file).parts[1:-1], dag["schedule"] or ""
        self.settings: Json = {  # the arguments of @suite
            "team": re.sub(r"\W", "_", folders[0]) if folders else "xlml",
            "cron": cron if re.fullmatch(r"(\S+ +){4}\S+", cron) and dag["timezone"] == "UTC" else None,
            "tags": dag["tags"],
            "max_parallel": dag["concurrency"] if dag["concurrency"] != NO_CONCURRENCY else None,
        }
        self.tests: dict[str, Test] = {}
        self.calls: dict[str, Call] = {}
        self.interruptions: dict[str, tuple[int, bool] | None] = {}
        self.notes: dict[str, list[str]] = defaultdict(list)  # each with the ids that it concerns
        if cron and not self.settings["cron"]:
            self.notes[f"it has no cron, since {cron} ({dag['timezone']}) is not one in UTC"] = []

    def choose_dataset(self, project: str) -> None:
        """Take the dataset that most of the tests use, and note the tests whose history was elsewhere."""
        dataset = self.settings["dataset"] = mode(call.gcp["dataset_name"] for call in self.calls.values())
        for id, call in self.calls.items():
            if (was := "{dataset_project}.{dataset_name}".format(**call.gcp)) != f"{project}.{dataset}":
                self.notes[f"its history was in {was}, and goes on in {project}.{dataset}"].append(id)


class Import:
    """The suites, targets and omissions that come from one checkout's recorded files."""

    def __init__(self, files: dict[str, list[Json]]) -> None:
        self.suites: list[ImportedSuite] = []
        self.targets: dict[str, Target] = {}
        self.left_out: list[dict[str, str]] = []
        self.custom_steps: dict[str, list[str]] = defaultdict(list)  # by file
        for file, (first, *second) in files.items():
            # A file that imports another DAG's file does not define that DAG again.
            dags = [dag for dag in first.get("dags", []) if dag["file"] == file or dag["file"] not in files]
            if not dags and (reason := first.get("error") or ", ".join(first["refused"])):
                self._leave_out(file, f"it could not be executed: {reason}")
            again = {dag["id"]: dag for run in second for dag in run.get("dags", [])}
            for dag in dags:
                self._add(ImportedSuite(dag, file), dag, again.get(dag["id"]), first)
        calls = [call for suite in self.suites for call in suite.calls.values()]
        # For each secret, its Airflow Variable.
        self.secrets = {name: key for call in calls for name, key in call.secrets.items()}
        self.secrets |= {name: slug(name, 99) for target in self.targets.values() for name in target.secrets}
        self.project = mode(call.gcp["dataset_project"] for call in calls) if calls else ""
        for suite in self.suites:
            suite.choose_dataset(self.project)

    def _add(self, suite: ImportedSuite, dag: Json, again: Json | None, execution: Json) -> None:
        if not dag["calls"] or any(other.name == suite.name for other in self.suites):
            why = "is defined twice" if dag["calls"] else "has no test that xlml's API made"
            return self._leave_out(suite.file, f"the DAG {dag['id']} {why}")
        graph, follows = Graph(dag), dict[int, set[int]]()
        ids, second = graph.ids(), Graph(again or dag | {"calls": []})
        others = dict(zip(second.ids(), second.calls, strict=True))
        for id in sorted(others.keys() - ids):
            self._leave_out(suite.file, _UNSTABLE, test=id)
        self.custom_steps[suite.file] += [f"{step['id']} ({step['name']})" for step in graph.custom]
        for index in graph.in_order():
            call, id, earlier = graph.calls[index], ids[index], graph.follows(index)
            # A test that is left out passes its place in the order on.
            follows[index] = {
                j for i in earlier for j in ([i] if ids[i] in suite.tests else follows.get(i, ()))
            }
            try:
                test, target = call.convert()
                if id not in others or others[id].convert() != (test, target):
                    raise Unportable(_UNSTABLE)
                checks = [check for step in graph.steps_after(index) for check in checks_for(step)]
                needs = [ids[i] for i in sorted(earlier) if graph.needs(index, i)]
                if lost := set(needs) - suite.tests.keys():
                    raise Unportable(f"it needs {min(lost)}, which is left out")
                suite.interruptions[id] = interruption(call)
                test = test.replace(
                    id=test.explicit_id if id == call.id else id,
                    checks=checks,
                    needs=needs,
                    after=[ids[i] for i in sorted(follows[index]) if ids[i] not in needs],
                    notes=[
                        f"xlml's step before it is not imported: {name}" for name in graph.steps_before(index)
                    ],
                )
                site = Site(name="prod", output="gs://bucket", targets={test.target: target})
                for problem in validation.in_test(test, site):
                    raise Unportable(f"Seatrial does not accept it: {problem}")
            except Unportable as why:
                self._leave_out(suite.file, str(why), test=id)
                continue
            suite.tests[id], suite.calls[id] = test.replace(target=self._name(target)), call
            renamed = ["it has a new id, since xlml gave its id to several tests"] * (id != call.id)
            for note in dict.fromkeys([*call.notes, *test.notes, *renamed]):
                suite.notes[note].append(id)
        suite.tests = {id: suite.tests[id] for id in ids if id in suite.tests}
        pasted = {key for call in graph.calls for key in (call.id, *call.secrets.values())}
        for key in sorted(set(execution["variables"]) - pasted - {"quarantine_patterns"}):
            suite.notes[f"its file reads the Variable {key}; check that no test depends on the value"] = []
        for name in (name for name in suite.params if mark("param", name) not in repr(suite.tests)):
            suite.notes[f"its parameter {name} is not imported, and has its default"] = []
        for what in execution["refused"]:
            suite.notes[f"its file {what} as it is imported, and went on without it"] = []
        return self.suites.append(suite) if suite.tests else None

    def _leave_out(self, file: str, reason: str, **test: str) -> None:
        entry = {"file": file, **test, "reason": reason}
        self.left_out.append({key: in_words(text) for key, text in entry.items()})

    def _name(self, target: Target) -> str:
        """Return a target's name, which follows from its settings as far as it can."""
        fields = target.model_dump(exclude_defaults=True)
        keys = ("name", "namespace") if "name" in fields else ("instance", "project", "zone", "billing")
        stem = slug("-".join([target.kind[:3], *(fields[key] for key in keys if key in fields)]), 80)
        names = (stem, *(f"{stem}-{number}" for number in range(2, len(self.targets) + 3)))
        return next(name for name in names if self.targets.setdefault(name, target) == target)
