"""Turn the recorded DAGs into suites, and note all that does not carry over."""

import re
from collections import defaultdict
from pathlib import PurePath
from statistics import mode

from seatrial.plan import validation
from seatrial.site.model import Site
from seatrial.spec.names import slug
from seatrial.spec.target import Target
from seatrial.spec.test import Test
from seatrial.xlml import steps
from seatrial.xlml.child.marks import in_words, mark
from seatrial.xlml.convert import Call, Json
from seatrial.xlml.environment import NO_CONCURRENCY
from seatrial.xlml.graph import Graph
from seatrial.xlml.scripts import Unportable

_UNSTABLE = "it differs from one import to the next, by the clock or by chance"


class Suite:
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
        self.suites: list[Suite] = []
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
                self._add(Suite(dag, file), dag, again.get(dag["id"]), first)
        calls = [call for suite in self.suites for call in suite.calls.values()]
        # For each secret, its Airflow Variable.
        self.secrets = {name: key for call in calls for name, key in call.secrets.items()}
        self.secrets |= {name: slug(name, 99) for target in self.targets.values() for name in target.secrets}
        self.project = mode(call.gcp["dataset_project"] for call in calls) if calls else ""
        for suite in self.suites:
            suite.choose_dataset(self.project)

    def _add(self, suite: Suite, dag: Json, again: Json | None, execution: Json) -> None:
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
                checks = [check for step in graph.steps_after(index) for check in steps.checks_for(step)]
                needs = [ids[i] for i in sorted(earlier) if graph.needs(index, i)]
                if lost := set(needs) - suite.tests.keys():
                    raise Unportable(f"it needs {min(lost)}, which is left out")
                suite.interruptions[id] = steps.interruption(call)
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
