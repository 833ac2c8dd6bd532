import pytest

from seatrial.backends.kubernetes import pending
from seatrial.backends.kubernetes.watch import CachedObject, ObjectCache

METADATA = {"uid": "1", "name": "sample", "resourceVersion": "1"}
POD_SET = "couldn't assign flavors to pod set"
TOO_BIG = "insufficient quota for google.com/tpu in flavor a, request > maximum capacity (8 > 4)"


@pytest.mark.parametrize(
    ("reason", "message", "cause"),
    [
        ("Pending", TOO_BIG, "capacity"),
        ("Pending", "flavor a doesn't match node affinity", "capacity"),
        ("Pending", "untolerated taint {spot true NoSchedule <nil>} in flavor a", "capacity"),
        ("Pending", 'Flavor "a" supports only TopologyAwareScheduling', "capacity"),
        ("Pending", "resource google.com/tpu unavailable in ClusterQueue", "capacity"),
        ("Pending", "flavor c doesn't match node affinity", None),
        ("Pending", "flavor b doesn't match node affinity, flavor c doesn't match node affinity", "capacity"),
        ("Pending", "; ".join(f"{POD_SET} {n}: flavor {n} doesn't match node affinity" for n in "bc"), None),
        (
            "Pending",
            f"{TOO_BIG.replace('flavor a', 'flavor c')}, insufficient unused quota for cpu in flavor b",
            None,
        ),
        (
            "Pending",
            'flavor c doesn\'t match node affinity, topology "b" allows to fit only 1 out of 2',
            None,
        ),
        ("Inadmissible", "LocalQueue nightly doesn't exist", "config"),
        ("Misconfigured", "LocalQueue nightly doesn't exist", "config"),  # from Kueue 0.19
        ("ExceedsMaxQuota", TOO_BIG, "capacity"),
        ("Pending", "resources validation failed: spec.podSets[0]: Invalid value", "config"),
        ("Misconfigured", "resources didn't satisfy LimitRange constraints: spec.podSets[0]", "config"),
        ("Pending", "workload namespace doesn't match ClusterQueue selector", "config"),
        ("Inadmissible", "ClusterQueue cluster-queue is inactive", None),
    ],
)
def test_only_what_no_flavor_can_take_is_hopeless(reason, message, cause):
    quota = {"type": "QuotaReserved", "status": "False", "reason": reason, "message": message}
    cache = ObjectCache("sample", "JobSet", queued=True)
    cache.update("Workload", {"metadata": dict(METADATA), "spec": {}, "status": {"conditions": [quota]}})
    assert [blocker.cause for blocker in pending.blockers(cache, [], "", [{"a"}, {"b", "c"}])] == [
        cause
    ] * bool(cause)


@pytest.mark.parametrize(
    ("reason", "message", "grace"),
    [
        ("InvalidImageName", "couldn't parse image name", 0),
        ("ErrImagePull", 'failed to resolve reference "r/timeout-test:1": not found', 30),
        ("ErrImagePull", "unexpected status: 403 Forbidden", 30),
        ("ErrImagePull", "unexpected status: 503 Service Unavailable", 600),
        ("ErrImagePull", "dial tcp: i/o timeout", 600),
        ("ErrImagePull", "pull QPS exceeded", 600),
        ("ErrImagePull", "context deadline exceeded", 600),
        ("RegistryUnavailable", "image pull failed for r/a because the registry is unavailable", 600),
        ("CreateContainerConfigError", 'secret "a" not found', 30),
        (
            "CreateContainerConfigError",
            "failed to sync secret cache: timed out waiting for the condition",
            600,
        ),
        ("CreateContainerError", 'failed to reserve container name "a": name "a" is reserved for "b"', 600),
    ],
)
def test_a_busy_registry_or_node_gets_more_time_than_what_is_missing(reason, message, grace):
    status = {"name": "main", "state": {"waiting": {"reason": reason, "message": message}}}
    pod = CachedObject({"metadata": METADATA, "status": {"containerStatuses": [status]}})
    [blocker] = pending.blockers(ObjectCache("sample", "Job", queued=False), [pod], "")
    assert (blocker.cause, blocker.grace) == ("config" if reason.startswith("Create") else "image", grace)
