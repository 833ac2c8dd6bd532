"""The test cluster behaves as the tests of the product rely on it to."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import httpx
import psutil
import pytest

from tests.helpers import wait_for
from tests.programs import program
from tests.standins.cluster.api import condition, labels_of, name_of, path_of
from tests.standins.cluster.environment import expand

WAIT = "trap 'exit 143' TERM; echo up; sleep 300 & wait"


def container(script, name="main", **fields):
    return {"name": name, "image": "image:nightly", "command": ["bash", "-c", script]} | fields


def pod(name, *containers, **spec):
    spec |= {"restartPolicy": "Never", "containers": list(containers)}
    return {"kind": "Pod", "metadata": {"name": name}, "spec": spec}


def jobset(name, script, slices=1, hosts=1, labels=None, **spec):
    main = container(script, resources={"limits": {"google.com/tpu": 4}})
    template = {"spec": pod("", main, tolerations=[{"key": "google.com/tpu", "operator": "Exists"}])["spec"]}
    job = {"parallelism": hosts, "completions": hosts, "backoffLimit": 0, "template": template}
    metadata = {"name": name, "labels": {"kueue.x-k8s.io/queue-name": "multislice-queue"} | (labels or {})}
    metadata["annotations"] = {"alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"}
    spec["replicatedJobs"] = [{"name": "slice-job", "replicas": slices, "template": {"spec": job}}]
    return {"kind": "JobSet", "metadata": metadata, "spec": spec}


@pytest.fixture(autouse=True)
def image(request):
    if "cluster" in request.fixturenames:
        request.getfixturevalue("cluster").add_image("image")


def shows(cluster, kind, text, labels=""):
    return wait_for(
        lambda: [x for x in cluster.list(kind, labels) if text in json.dumps(x.get("status"))], text
    )[0]


def ending(pod):
    return pod["status"]["containerStatuses"][0]["state"]["terminated"]


def test_a_missing_program_skips_but_fails_in_ci(monkeypatch):
    monkeypatch.delenv("SEATRIAL_REQUIRE_PROGRAMS", raising=False)
    with pytest.raises(pytest.skip.Exception, match="install-programs"):
        program("no-such-program")
    monkeypatch.setenv("SEATRIAL_REQUIRE_PROGRAMS", "1")
    with pytest.raises(pytest.fail.Exception):
        program("no-such-program")


def test_variables_expand_as_in_kubernetes():
    assert (
        expand("$(A) $$(A) $$$(A) $(B) $(B$$) $A $$ $( $$", {"A": "$$"})
        == "$$ $(A) $$$ $(B) $(B$$) $A $ $( $"
    )


@pytest.mark.slow
def test_a_jobset_runs_a_slice_to_a_pool_and_expires(cluster):
    nodes = cluster.add_nodes("v4-16", 2)
    cluster.create(jobset("two", "true", slices=2, hosts=2))
    assert condition(shows(cluster, "JobSet", "Completed"), "Completed")["reason"] == "AllJobsCompleted"
    pools = {(run.pod[: len("two-slice-job-0")], nodes.index(run.node) // 2) for run in cluster.runs}
    assert (len(cluster.runs), len(pools)) == (4, 2)
    assert {"JobSet/two", "Job/two-slice-job-1", "Service/two"} < set(cluster.leftovers())
    cluster.patch("JobSet", "two", {"spec": {"ttlSecondsAfterFinished": 0}})
    wait_for(lambda: not cluster.leftovers(), "the garbage collector")
    cluster.create(jobset("a" * 43, "true"), dry_run=True)
    with pytest.raises(httpx.HTTPStatusError, match="name is too long"):
        cluster.create(jobset("a" * 44, "true"))


@pytest.mark.slow
def test_a_pod_gets_its_secret_volume_and_token_and_leaves_no_process(cluster, tmp_path):
    cluster.add_nodes("n2-standard-64-1")
    env = [{"name": "A", "valueFrom": {"secretKeyRef": {"name": "late", "key": "a"}}}]
    env.append({"name": "B", "value": "$(A)!"})
    mounts = {"volumeMounts": [{"name": "share", "mountPath": "/share"}]}
    script = f"setsid sleep 300 & echo $! > {tmp_path}/pid; cat /share/x; printf %s $B $(A)"
    script += f"; cp $KUBECONFIG {tmp_path}; echo why > /dev/termination-log; exit 3"
    first = [
        container("echo first > /share/x", "init", **mounts),
        container(WAIT, "side", restartPolicy="Always"),
    ]
    volumes = [{"name": "share", "emptyDir": {}}]
    cluster.create(pod("one", container(script, env=env, **mounts), initContainers=first, volumes=volumes))
    cluster.create(pod("other", container("true", image="unknown")))
    shows(cluster, "Pod", "CreateContainerConfigError")
    cluster.create({"kind": "Secret", "metadata": {"name": "late"}, "stringData": {"a": "x"}})
    [failed] = cluster.wait_for_pods(phase="Failed")
    assert (ending(failed)["exitCode"], ending(failed)["message"]) == (3, "why\n")
    assert cluster.logs("one", "main") == b"first\nx!x"
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))
    assert name_of(shows(cluster, "Pod", "ImagePullBackOff")) == "other"
    token = json.loads((tmp_path / "kubeconfig").read_text())["users"][0]["user"]["token"]
    refusal = cluster.api.get("/api/v1/nodes", headers={"Authorization": f"Bearer {token}"})
    assert f"system:serviceaccount:{cluster.namespace}:default" in refusal.json()["message"]


@pytest.mark.slow
def test_logs_are_followed_dropped_and_rotated(cluster):
    cluster.add_nodes("n2-standard-64-1")
    cluster.create(pod("one", container(f"printf '%040000d\\n' 0; {WAIT}")))
    cluster.wait_for_pods()
    url = path_of("Pod", cluster.namespace, "one/log")
    with cluster.api.stream("GET", url, params={"follow": True, "timestamps": True}) as reply:
        lines = reply.iter_lines()
        assert re.fullmatch(r"\S+:\d\d\.\d{9}Z 0{40000}", next(lines))
        assert next(lines).endswith("Z up")
        cluster.drop_log_streams()
        assert list(lines) == []
    assert cluster.logs("one", tailLines=1) == b"up\n"
    assert cluster.logs("one", sinceTime=f"{datetime.now(UTC).year + 1}-12-31T00:00:00Z") == b""
    cluster.rotate_log("one")
    assert cluster.logs("one") == b""


@pytest.mark.slow
def test_each_fault_shows_in_a_pods_status(cluster):
    nodes = cluster.add_nodes("n2-standard-64-2")
    cluster.max_grace = 0.2
    for name, script in {"oom": WAIT, "spot": WAIT, "deaf": "sleep 300", "lost": WAIT}.items():
        cluster.create(pod(name, container(script), nodeName=nodes[name == "lost"]))
    cluster.wait_for_pods(4)
    wait_for(lambda: cluster.logs("spot"), "its trap")
    cluster.oom_kill("oom")
    cluster.preempt("spot", "TerminationByKubelet")
    cluster.preempt("deaf", "TerminationByKubelet")
    cluster.lose_node(nodes[1])
    deaf, oom, spot = cluster.wait_for_pods(3, "Failed")
    assert [(ending(p)["exitCode"], ending(p)["reason"]) for p in (deaf, oom, spot)] == [
        (137, "Error"),
        (137, "OOMKilled"),
        (143, "Error"),
    ]
    assert condition(spot, "DisruptionTarget") and not condition(oom, "DisruptionTarget")
    [lost] = cluster.wait_for_pods()
    assert not condition(lost, "Ready")
    cluster.remove_node(nodes[1])
    wait_for(lambda: cluster.leftovers() == ["Pod/deaf", "Pod/oom", "Pod/spot"], "the lost pod to go")


@pytest.mark.slow
def test_kueue_waits_evicts_and_admits_again(cluster):
    cluster.add_nodes("v4-8")
    cluster.set_quota({"google.com/tpu": 4})
    cluster.create(jobset("first", WAIT))
    [before] = cluster.wait_for_pods()
    cluster.create(jobset("busy", WAIT))
    cluster.create(jobset("huge", WAIT, slices=2))
    cluster.create(jobset("astray", WAIT, labels={"kueue.x-k8s.io/queue-name": "none"}))
    for name, text in {"busy": "unused quota", "huge": "maximum capacity", "astray": "Inadmissible"}.items():
        shows(
            cluster,
            "Workload",
            text,
            f"kueue.x-k8s.io/job-uid={cluster.get('JobSet', name)['metadata']['uid']}",
        )
        cluster.delete("JobSet", name)
    cluster.evict("first")
    assert condition(shows(cluster, "Workload", "Evicted"), "Evicted")["reason"] == "Preempted"
    wait_for(lambda: not cluster.list("Pod"), "the evicted pod to go")
    cluster.admit()
    [after] = cluster.wait_for_pods()
    assert name_of(after) != name_of(before)
    assert labels_of(after)["jobset.sigs.k8s.io/restart-attempt"] == "0"


@pytest.mark.slow
def test_a_jobset_restarts_outlives_a_pod_and_the_api_server_and_fails(cluster):
    cluster.add_nodes("v4-8")
    cluster.create(jobset("one", WAIT, failurePolicy={"maxRestarts": 1}))
    cluster.remove_pod(cluster.wait_for_pods()[0])
    cluster.preempt(cluster.wait_for_pods(labels="jobset.sigs.k8s.io/restart-attempt=0")[0])
    [last] = cluster.wait_for_pods(labels="jobset.sigs.k8s.io/restart-attempt=1")
    cluster.restart_api_server()
    cluster.oom_kill(last)
    assert condition(shows(cluster, "JobSet", "Failed"), "Failed")["reason"] == "ReachedMaxRestarts"
    assert len(cluster.runs) == 3


@pytest.mark.slow
def test_kueue_deactivates_a_workload_that_runs_too_long(cluster):
    cluster.add_nodes("v4-8")
    cluster.create(jobset("one", WAIT, labels={"kueue.x-k8s.io/max-exec-time-seconds": "2"}))
    assert shows(cluster, "Workload", "MaximumExecutionTimeExceeded")["spec"]["active"] is False
    wait_for(lambda: condition(cluster.get("JobSet", "one"), "Suspended"), "the suspension")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "accelerator", "count"),
    [
        ("pathways-2x-v5p-8", "v5p-8", 2),
        ("2x-v5p-8-ramdisk", "v5p-8", 2),
        ("tpu7x-16", "tpu7x-16", 1),
        ("v4-128", "v4-128", 1),
        ("h100-80gb-8-x2", "h100-80gb-8", 2),
        ("h100-mega-80gb-8-x2", "h100-mega-80gb-8", 2),
        ("n2-standard-64-1", "n2-standard-64-1", 1),
    ],
)
def test_what_xpk_submits_completes(cluster, shared, file, accelerator, count):
    cluster.add_nodes(accelerator, count)
    cluster.add_nodes("n2-standard-64-1", pool="cpu-np")
    cluster.add_image("USER_IMAGE", command=["true"])
    cluster.create({"kind": "ServiceAccount", "metadata": {"name": "xpk-sa"}})
    cluster.create(json.loads((shared / "data" / "manifests" / f"{file}.json").read_text()))
    assert shows(cluster, "JobSet", "terminalState")["status"]["terminalState"] == "Completed"
    wait_for(lambda: not [left for left in cluster.leftovers() if left.startswith("process")], "the sidecars")


@pytest.mark.slow
def test_the_proxy_misbehaves_as_told(cluster):
    proxy, path, start = cluster.proxy, path_of("Secret", cluster.namespace), time.time()
    with httpx.Client(
        base_url=proxy.url, verify=cluster.plane.client_tls, headers=cluster.api.headers
    ) as client:
        proxy.answer(429, method="GET", path="secrets", times=2)
        assert [client.get(path).status_code for _ in range(3)] == [429, 429, 200]
        replies = []
        for name, fault in {
            "lost": proxy.lose_reply,
            "unheard": proxy.hang,
            "held": proxy.hold_reply,
        }.items():
            rule = fault(method="POST")
            with ThreadPoolExecutor() as pool:
                reply = pool.submit(client.post, path, json={"metadata": {"name": name}}, timeout=60)
                wait_for(lambda rule=rule: rule.hits, "the request")
                assert name == "lost" or not reply.done()
                rule.release()
            replies.append(isinstance(reply.exception(), httpx.TransportError) or reply.result().status_code)
        assert replies == [True, True, 201]
        with client.stream("GET", path, params={"watch": True}) as reply:
            lines = reply.iter_lines()
            assert {name_of(json.loads(next(lines))["object"]) for _ in range(2)} == {"lost", "held"}
            proxy.cut_watches(expired=True)
            assert [json.loads(line)["object"]["code"] for line in lines] == [410]
        with client.stream("GET", path, params={"watch": True}) as reply, pytest.raises(httpx.TransportError):
            proxy.cut_watches()
            reply.read()
    assert [request.method for request in proxy.requests if request.at >= start].count("POST") == 3
