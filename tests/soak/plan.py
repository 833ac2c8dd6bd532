"""What a seed decides: the tests, the fate of each attempt, and when each fault comes."""

import random
from dataclasses import dataclass, field

LIMIT = 2.7  # of the loss
# For each target, the accelerators with one host and with two.
HARDWARE = {
    "local": (None, None),
    "jobset": ("v4-8", "v4-16"),
    "shared": ("v4-8", "v4-16"),  # JobSets too, under a capacity
    "job": ("v5litepod-4", None),
    "tpu": ("v4-8", "v4-16"),
    "gpu": ("l4-1", None),
    "slurm": (None, None),
}
GKE, VMS = ("jobset", "shared", "job"), ("tpu", "gpu")
BACKENDS = ("local", "jobset", "job", *VMS, "slurm")
# These hold for all of a test's attempts, since they need a short clock.
LASTING = ("timeout", "stall", "no stock")
FAILURES = ("exit", "one host", "threshold", "no metric")
# Where a fate is possible, if not everywhere.
PLACES = {
    "one host": ("local", "jobset", "shared", "tpu", "slurm"),
    "preempt job": ("slurm",),
    "node down": ("slurm",),
    "preempt": GKE + VMS,
    "oom": GKE,
    "stock-out": VMS,
    "no stock": ("jobset", *VMS),
}


@dataclass
class Case:
    """One test. Each attempt meets the next of its fates, and after the last one it passes."""

    id: str
    suite: str
    target: str
    fates: list
    hosts: int = 1
    seconds: float = 0
    steps: str | None = None  # the name of a function in the suites' file
    after: list = field(default_factory=list)
    needs: list = field(default_factory=list)


@dataclass
class Fault:
    """It comes once the ledger has `count` starts or ends in the suite, or else in all suites."""

    kind: str
    count: int
    what: str = "start"
    suite: str | None = None


@dataclass
class Suite:
    name: str
    in_pod: bool  # or else under a process worker, where local workloads outlive their flow
    max_parallel: int
    doomed: bool = False  # it is killed, and never comes back
    keeps: bool = False  # it runs with `keep`, and in the morning with `failed` in place of a Retry


class Plan:
    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        self.suites, self.cases, self.faults = {}, {}, []
        self.in_bucket = seed % 2 == 0  # the output is on the Cloud Storage emulator, or else in a folder

    def add(self, suite, tests):
        """Each is a target and its fates. A test that meets a fault needs no other, so it is never skipped."""
        self.suites[suite.name], pick, earlier = suite, self.random, []
        for target, *fates in tests:
            case = Case(f"t{len(self.cases):03}", suite.name, target, fates, seconds=pick.uniform(0, 1.5))
            if "one host" in fates or (target in PLACES["one host"] and pick.random() < 0.15):
                case.hosts = 2
            if len(self.cases) % 3 == 1 and not suite.doomed:
                can_restart = target in ("local", "jobset", "shared") and case.hosts == 1 and not fates
                case.steps = "interrupted_once" if can_restart else "watched"
            if suite.doomed:
                case.after = [other.id for other in earlier if fates and not other.fates]
            elif earlier and pick.random() < 0.3:
                other = pick.choice(earlier[-8:])
                (case.after if fates or pick.random() < 0.3 else case.needs).append(other.id)
            earlier.append(case)
            self.cases[case.id] = case

    def doom(self, passing):
        tests = [[target] for target in passing] + [[target, "stay"] for target in BACKENDS]
        self.add(Suite("doomed", False, len(tests), doomed=True), tests)
        self.faults.append(Fault("kill", len(tests), suite="doomed"))

    def keep_and_reuse(self, failing):
        """Add a suite in which each of these tests needs one that passes."""
        self.add(Suite("teal", False, 4, keeps=True), [["local"], *failing])
        first, *others = self.of("teal")
        for case in others:
            case.after, case.needs = [], [first.id]

    def of(self, suite):
        return [case for case in self.cases.values() if case.suite == suite]


def full(seed):
    plan = Plan(seed)
    pick = plan.random
    suites = [
        (Suite("red", False, 12), {"local": 62, "slurm": 10, "shared": 6, "tpu": 5, "gpu": 5}),
        (Suite("blue", False, 10), {"local": 48, "slurm": 8, "shared": 4, "job": 5, "gpu": 5}),
        (Suite("green", False, 6), {"local": 34, "jobset": 2, "job": 2, "tpu": 2}),
        (Suite("amber", True, 8), {"jobset": 16, "slurm": 4, "shared": 8, "job": 8, "tpu": 6, "gpu": 4}),
        (Suite("violet", True, 8), {"jobset": 12, "slurm": 4, "shared": 6, "job": 10, "tpu": 6, "gpu": 6}),
    ]
    tests = {suite.name: [[t] for t, n in counts.items() for _ in range(n)] for suite, counts in suites}
    deck = [[fate] for fate in (*FAILURES, "hardware")] * 5 + [[fate, fate] for fate in FAILURES] * 2
    deck += [["preempt"]] * 8 + [["preempt", "exit"], ["preempt"] * 3, ["hardware", "threshold"]]
    deck += [[fate] for fate in (*LASTING, "oom", "stock-out", "cancel", "preempt job", "node down")] * 3
    for fates in sorted(deck, key=lambda fates: fates[0] not in PLACES):
        # The green suite passes, at the latest on Retry.
        mends = len(fates) == 1 and fates[0] not in LASTING
        free = [
            test for name, its in tests.items() for test in its if not test[1:] and (mends or name != "green")
        ]
        pick.choice([test for test in free if test[0] in PLACES.get(fates[0], HARDWARE)]).extend(fates)

    blows = pick.sample([["kill", "kill"], ["kill", "cancel run"], ["kill"]], 3)
    blows += pick.sample([["evict", "kill"], pick.choice([["evict", "cancel run"], ["kill", "evict"]])], 2)
    for (suite, _), kinds in zip(suites, blows, strict=True):
        pick.shuffle(its := tests[suite.name])
        plan.add(suite, its)
        for kind, (low, high) in zip(kinds, [(0.08, 0.2), (0.45, 0.55)], strict=False):
            count = round(len(its) * pick.uniform(low, high))
            plan.faults.append(Fault(kind, count, pick.choice(["start", "end"]), suite.name))
    plan.doom(BACKENDS)
    for kind in ["lose kubernetes", "lose tpu", "lose compute", "lose bigquery"] * 3:
        plan.faults.append(Fault(kind, pick.randrange(120)))
    for kind in ("restart prefect", "restart kubernetes", "full queue"):
        plan.faults.append(Fault(kind, pick.randrange(20, 200), "end"))
    plan.faults += [Fault("kill slurmctld", pick.randrange(2, 18), "start on slurm") for _ in range(2)]
    # Late, since the next minute's results are all left to the janitor, which adds them one by one.
    plan.faults.append(Fault("bigquery outage", pick.randrange(180, 260), "end"))
    plan.keep_and_reuse([[target, pick.choice(["exit", "threshold"])] for target in BACKENDS])
    plan.faults.append(Fault("kill", pick.randrange(2, 5), "start", "teal"))
    if plan.in_bucket:
        plan.faults += [Fault("lose storage", pick.randrange(240)) for _ in range(8)]
    return plan


def short(seed):
    """One of each fault that takes seconds."""
    plan = Plan(seed)
    local = [["local", fate] for fate in ("cancel", "exit", "one host", "threshold", "hardware", "stall")]
    plan.add(Suite("red", False, 6), [*local, ["tpu", "no stock"], ["local"], ["local"], ["gpu"]])
    remote = [["jobset"], ["tpu", "preempt"], ["job", "oom"], ["shared", "preempt"], ["shared"], ["job"]]
    plan.add(Suite("amber", True, 3), [*remote, ["jobset", "no metric"], ["shared", "exit"], ["gpu"]])
    plan.doom([])
    plan.faults += [Fault("kill", 2, "end", "red"), Fault("bigquery outage", 10, "end")]
    plan.faults += [Fault("evict", 2, suite="amber"), Fault("cancel run", 7, suite="amber")]
    plan.faults += [Fault(f"lose {api}", 0) for api in ("kubernetes", "tpu", "compute", "bigquery")]
    plan.keep_and_reuse([["jobset", "exit"], ["tpu", "threshold"], ["job"]])
    return plan


def on_slurm(seed):
    """Each of Slurm's faults, with a flow that is killed and one that is evicted."""
    plan = Plan(seed)
    fates = ["preempt job", "node down", "exit", "one host", "stall", "timeout", "cancel", "threshold"]
    for suite in (Suite("red", False, 4), Suite("amber", True, 4)):
        plan.random.shuffle(tests := [["slurm", fate] for fate in fates] + [["slurm"] for _ in range(6)])
        plan.add(suite, tests)
    plan.faults += [Fault("kill", 3, "end", "red"), Fault("evict", 4, suite="amber")]
    plan.faults += [Fault("kill slurmctld", plan.random.randrange(2, 24), "start on slurm") for _ in range(2)]
    plan.keep_and_reuse([["slurm", "exit"]])
    return plan


def tiny(seed):
    """Just enough to break each promise."""
    plan = Plan(seed)
    plan.add(Suite("red", False, 3), [["gpu"], ["local", "exit"], ["local", "threshold"]])
    return plan
