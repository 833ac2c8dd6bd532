"""`completion_of` as a table: the objects that a cluster shows, and how the workload has ended."""

from datetime import UTC, datetime, timedelta

import pytest

from seatrial import GkeOptions
from seatrial.backends.kubernetes.completion import RESTART_SECONDS, SETTLE_SECONDS, completion_of
from seatrial.backends.kubernetes.hosts import HostGroup
from seatrial.backends.kubernetes.manifests import labels, render
from seatrial.backends.kubernetes.watch import ObjectCache
from seatrial.spec.events import Started
from tests.backends.gke.test_manifests import workload

START = datetime(2026, 3, 14, tzinfo=UTC)
USING = "Container jax-tpu was using 400Gi, request is 0, has larger consumption."


def at(second):
    return (START + timedelta(seconds=second)).isoformat()


def holds(type, second, reason="", status="True"):
    return {"type": type, "status": status, "reason": reason, "lastTransitionTime": at(second)}


def pod(code=None, ended=10, *conditions, deleted=None, reason="", evicted="", message=""):
    """A host's pod. It started at second 0, and with a `code` it has ended."""
    state = {"running": {"startedAt": at(0)}}
    if code is not None:
        times = {"startedAt": at(0), "finishedAt": at(ended)}
        state = {"terminated": {"exitCode": code, "reason": reason, "message": message, **times}}
    status = {"phase": "Running" if code is None else "Failed" if code else "Succeeded"}
    status["conditions"] = list(conditions)
    status["containerStatuses"] = [{"name": "jax-tpu", "state": state, "ready": code is None}]
    if evicted:
        status = {"phase": "Failed", "reason": "Evicted", "message": evicted}
    return {"metadata": {"deletionTimestamp": at(deleted)} if deleted else {}, "spec": {}, "status": status}


def disrupted(second, reason="PreemptionByScheduler"):
    return holds("DisruptionTarget", second, reason)


RUNS, PASSED = pod(), pod(0)
NODE_LOST = pod(None, 0, holds("Ready", 5, status="False"))
UNSCHEDULED = {
    "metadata": {},
    "spec": {},
    "status": {"conditions": [holds("PodScheduled", 0, "Unschedulable", "False")]},
}
KILL = f'{{"host": 1, "pod": "pod-1", "attempt": 0, "at": "{at(9)}"}}'


def ending(*pods, restarts=0, job=None, jobset=None, suspend=False, deleted=False, kill=False, earlier=False):
    """Return in a word how a workload of two hosts has ended, and for how long that must stay true."""
    made, now = workload("v4-16", options=GkeOptions(max_restarts=restarts)), START + timedelta(hours=2)
    cache = ObjectCache(made.name, "JobSet", queued=True)

    def show(kind, name, body, **metadata):
        metadata |= {"uid": name, "name": name, "resourceVersion": "1", "creationTimestamp": at(0)}
        cache.update(kind, body | {"metadata": body.get("metadata", {}) | metadata})

    [owner] = render(made)
    owner["spec"]["suspend"] = suspend
    owner["metadata"]["annotations"] |= {labels.KILL: KILL} if kill else {}
    owner["metadata"] |= {"deletionTimestamp": at(20)} if deleted else {}
    show("JobSet", "owner", owner | {"status": {"conditions": [jobset] if jobset else []}})
    show("Job", "job", {"status": {"startTime": at(0), "conditions": [job] if job else []}})
    for index, body in enumerate(pods):
        show("Pod", f"pod-{index}", body, labels={labels.COMPLETION_INDEX: str(index)})
    group = HostGroup(made, cache)
    group.update(True, now)
    started, logs = Started(START, 2) if pods else None, ["host-0-earlier"] * earlier
    if not (found := completion_of(made, cache, group, started, logs, now)):
        return None
    if found.interrupted:
        word = found.interrupted.cause + ", final" * (not found.interrupted.retry)
    elif found.failed_host:
        word = f"host {found.failed_host.index}"
    else:
        word = "passed" if found.is_pass else (found.killed or found.rest).reason
    return (word, found.settle_seconds) if found.settle_seconds else word


DEADLINE, DONE, FAILED = "DeadlineExceeded", holds("Completed", 20), holds("Failed", 20)
CASES = {
    "all run": ([RUNS, RUNS], {}, None),
    "one has passed": ([PASSED, RUNS], {}, None),
    "all have passed": ([PASSED, PASSED], {}, "passed"),
    "an eviction after a pass": ([PASSED, PASSED], {"suspend": True}, "passed"),
    "the first failure is blamed": ([pod(1, 12), pod(3, 11)], {}, "host 1"),
    "out of memory": ([RUNS, pod(137, reason="OOMKilled")], {}, "host 1"),
    "evicted for its memory": ([pod(evicted=f"low on resource: memory. {USING}"), RUNS], {}, "host 0"),
    "evicted for /dev/shm": ([pod(evicted='Usage of EmptyDir volume "dshm" exceeds'), RUNS], {}, "host 0"),
    "evicted for a full disk": ([pod(evicted="low on resource: ephemeral-storage"), RUNS], {}, "preempted"),
    "preempted, and it exits 0": ([PASSED, pod(0, 10, disrupted(5))], {}, "preempted"),
    "a preemption, then an error": ([pod(1), pod(143, 12, disrupted(5))], {}, "preempted"),
    "a kubelet tells late": (
        [pod(1, 11), pod(143, 10, disrupted(30, "TerminationByKubelet"))],
        {},
        "preempted",
    ),
    "an error, then a preemption": ([pod(3), pod(143, 13, disrupted(12))], {}, "host 0"),
    "a mark of disruption alone": ([RUNS, pod(None, 0, disrupted(5))], {}, None),
    "a lost node alone": ([RUNS, NODE_LOST], {}, None),
    "a lost node, then an error": ([pod(1), NODE_LOST], {}, "node_lost"),
    "a pod is removed": ([RUNS, pod(143, 10, deleted=5)], {}, ("node_lost", SETTLE_SECONDS)),
    "an error removes its peer": ([pod(3), pod(143, 12, deleted=11)], {}, "host 0"),
    "it cannot start": ([pod(128, reason="StartError"), RUNS], {}, "config, final"),
    "it waited long for a peer": ([pod(1, 300), UNSCHEDULED], {}, "capacity"),
    "it did not wait for a peer": ([pod(1, 30), UNSCHEDULED], {}, "host 0"),
    "its set-up failed meanwhile": ([pod(1, 300, message="setup"), UNSCHEDULED], {}, "host 0"),
    "evicted": ([RUNS, RUNS], {"suspend": True}, "preempted"),
    "still queued": ([], {"suspend": True}, None),
    "deleted by someone": ([RUNS, RUNS], {"deleted": True}, "preempted"),
    "the deadline, after its timeout": ([RUNS, RUNS], {"job": holds("Failed", 3600, DEADLINE)}, "deadline"),
    "the deadline, before it": ([RUNS, RUNS], {"job": holds("Failed", 60, DEADLINE)}, "capacity, final"),
    "completed, with no pod left": ([], {"jobset": DONE}, "passed"),
    "completed, with a watch behind": ([PASSED, RUNS], {"jobset": DONE}, ("passed", SETTLE_SECONDS)),
    "failed, with no pod left": ([], {"jobset": FAILED}, "node_lost"),
    "interrupted": ([RUNS, pod(deleted=9)], {"kill": True}, "interrupted"),
    "interrupted, but not yet": ([RUNS, RUNS], {"kill": True}, None),
    "a restart may come": ([pod(42), RUNS], {"restarts": 1}, ("host 0", RESTART_SECONDS)),
    "its code allows none": (
        [pod(1), RUNS],
        {"restarts": 1, "job": holds("Failed", 11, "PodFailurePolicy")},
        "host 0",
    ),
    "evicted in a restart": ([pod(42), RUNS], {"restarts": 1, "suspend": True}, "preempted"),
    "evicted after an interrupt": (
        [RUNS, pod(deleted=9)],
        {"restarts": 1, "suspend": True, "kill": True},
        "preempted",
    ),
    "evicted after a final code": ([pod(1), RUNS], {"restarts": 1, "suspend": True}, "host 0"),
    "evicted with no restart left": ([pod(42), RUNS], {"suspend": True}, "host 0"),
    "an unseen eviction": ([RUNS, RUNS], {"restarts": 1, "earlier": True}, ("preempted", SETTLE_SECONDS)),
}


@pytest.mark.parametrize(("pods", "others", "expected"), CASES.values(), ids=CASES)
def test_how_it_has_ended(pods, others, expected):
    assert ending(*pods, **others) == expected
