"""A test's own `objects` and `pod_patch`."""

import pytest

from seatrial import BadInput, GkeOptions
from seatrial.backends.kubernetes.manifests import render
from seatrial.spec.errors import InfraError
from seatrial.spec.workload import Workload
from tests.backends.contract import follow, printed, until
from tests.backends.gke.on_cluster import OnCluster
from tests.backends.gke.test_manifests import cluster_with, jobs, pod_spec, workload


def config_map(text="x", **metadata):
    metadata = {"name": "settings"} | metadata
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"text": text}}


CLAIM = {
    "apiVersion": "v1",
    "kind": "PersistentVolumeClaim",
    "metadata": {"name": "scratch"},
    "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}},
}
MOUNTED = {
    "spec": {
        "volumes": [{"name": "settings", "configMap": {"name": "settings"}}],
        "containers": [{"volumeMounts": [{"name": "settings", "mountPath": "/etc/settings"}]}],
    }
}


def containers(*given):
    return {"spec": {"containers": list(given)}}


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"objects": config_map()}, "objects"),
        ({"objects": [{"kind": "ConfigMap"}]}, "needs an apiVersion"),
        ({"objects": [config_map() | {"apiVersion": "../v1"}]}, "needs an apiVersion"),
        ({"objects": [config_map() | {"kind": "Secret"}]}, r"use Test\(secrets="),
        ({"objects": [config_map() | {"kind": "StorageClass"}]}, "in no namespace"),
        ({"objects": [config_map(name="Settings")]}, "needs a metadata.name"),
        ({"objects": [config_map(namespace="other")]}, "sets metadata.namespace"),
        ({"objects": [config_map(labels={"seatrial.dev/site": "other"})]}, "Seatrial's own"),
        ({"objects": [config_map(3)]}, "data that is not text"),
        ({"objects": [config_map("x" * 1_000_000)]}, "over 1,000,000 bytes"),
        ({"objects": [config_map(), config_map()]}, "ConfigMap 'settings' twice"),
        ({"pod_patch": {"volumes": []}}, "only metadata and spec"),
        ({"pod_patch": {"spec": None}}, "spec must be a dict"),
        ({"pod_patch": {"spec": {"template": {}}}}, "patch of a Job"),
        ({"pod_patch": {"spec": {"restartPolicy": "OnFailure"}}}, "hide a failure"),
        ({"pod_patch": {"spec": {"containers": None}}}, "list of dicts"),
        ({"pod_patch": {"spec": {"volumes": [{}]}}}, "each item of volumes needs a name"),
        ({"pod_patch": {"spec": {"priority": {1}}}}, "is not JSON"),
        ({"pod_patch": {"spec": nested(40)}}, "nested more than 32 deep"),
        ({"pod_patch": {"metadata": {"labels": None}}}, "must map names to text"),
        ({"pod_patch": containers({"env": [{"name": "SEATRIAL_OUTPUT"}]})}, "Seatrial's own"),
        ({"pod_patch": containers({"command": ["true"]})}, "sets command of the container"),
        ({"pod_patch": containers({"name": "jax-tpu", "image": "other"})}, "sets image of the container"),
        ({"pod_patch": containers({"name": "main"})}, "leave the name out or write 'jax-tpu'"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_sent(fields, problem):
    with pytest.raises(BadInput, match=problem):
        render(workload(options=GkeOptions(**fields)))


def test_a_patch_keeps_what_it_does_not_name():
    patch = {
        "spec": {
            "hostNetwork": None,
            "tolerations": [{"key": "mine"}],
            "volumes": [{"name": "dshm", "hostPath": {"path": "/dev/shm"}}, {"name": "more"}],
            "containers": [{"resources": {"limits": {"memory": "1Gi"}}}, {"name": "helper", "image": "i"}],
        }
    }
    plain, spec = pod_spec("tpu7x-8"), pod_spec("tpu7x-8", options=GkeOptions(pod_patch=patch))
    assert "hostNetwork" not in spec and spec["nodeSelector"] == plain["nodeSelector"]
    assert spec["tolerations"] == [*plain["tolerations"], {"key": "mine"}]
    assert spec["volumes"][::2] == patch["spec"]["volumes"]
    assert [each["name"] for each in spec["containers"]] == ["jax-tpu-1", "jax-tpu-2", "helper"]
    for own, before in zip(spec["containers"], plain["containers"], strict=False):
        assert own["resources"]["limits"] == before["resources"]["limits"] | {"memory": "1Gi"}
        assert own["command"] == before["command"]


def test_only_references_to_the_tests_objects_are_renamed_and_storing_changes_nothing():
    volumes = [
        {"name": "scratch", "persistentVolumeClaim": {"claimName": "scratch"}},
        {"name": "theirs", "secret": {"secretName": "settings"}},
    ]
    sources = [{"configMapRef": {"name": name}} for name in ("settings", "theirs")]
    patch = {"spec": {"hostNetwork": None, "volumes": volumes, "containers": [{"envFrom": sources}]}}
    made = workload(
        cluster={"options": GkeOptions(objects=[config_map(), CLAIM])}, options=GkeOptions(pod_patch=patch)
    )
    owner, *objects = render(made)
    spec = jobs(owner)[0]["template"]["spec"]
    settings, scratch = (each["metadata"]["name"] for each in objects)
    assert (settings, scratch) == (f"{made.name}-settings", f"{made.name}-scratch")
    assert spec["volumes"][1:] == [volumes[0] | {"persistentVolumeClaim": {"claimName": scratch}}, volumes[1]]
    assert spec["containers"][0]["envFrom"] == [{"configMapRef": {"name": settings}}, sources[1]]
    assert render(Workload.model_validate_json(made.model_dump_json())) == [owner, *objects]


def test_a_target_without_them_is_stored_as_before():
    """Fingerprints of targets are compared across nights and deploys."""
    assert not {"objects", "pod_patch"} & cluster_with().model_dump()["options"].keys()


class TestOnCluster(OnCluster):
    @pytest.mark.slow
    async def test_each_workload_has_its_own_objects_which_go_with_it(self, cluster, backend, start):
        made = {
            text: await start(
                "cat /etc/settings/text",
                options=GkeOptions(objects=[config_map(text), CLAIM], pod_patch=MOUNTED),
            )
            for text in ("one", "two")
        }
        assert len(cluster.list("PersistentVolumeClaim")) == 2
        for text, each in made.items():
            await backend.provision(each, {})
            assert printed(await follow(backend, each)) == text.encode()
            await backend.delete(each.name)
        await until(lambda: not cluster.leftovers(), "the garbage collector")

    @pytest.mark.parametrize(
        ("body", "problem"),
        [
            (config_map() | {"kind": "Gadget"}, "has no kind Gadget"),
            (config_map() | {"date": {}}, "unknown field"),
        ],
    )
    async def test_what_only_the_cluster_can_refuse_starts_nothing(
        self, cluster, backend, describe, body, problem
    ):
        made = describe("true", options=GkeOptions(objects=[body]))
        assert problem in (await backend.check([made]))[-1].problem
        with pytest.raises(InfraError, match=problem) as raised:
            await backend.provision(made, {})
        assert (raised.value.cause, raised.value.retry, cluster.leftovers()) == ("config", False, [])
