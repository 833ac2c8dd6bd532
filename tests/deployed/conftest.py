"""These tests run one at a time, on an installation on GKE and then on one with nothing of Google's."""

import os
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.helpers import wait_for

HERE = Path(__file__).parent


@pytest.hookimpl(tryfirst=True)  # before xdist reads the marks
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(HERE):
            item.add_marker(pytest.mark.xdist_group("deployed"))
            item.add_marker(pytest.mark.timeout(1200))


def pytest_generate_tests(metafunc):
    if "deployed" in metafunc.fixturenames:
        mark = metafunc.definition.get_closest_marker("only_on")
        metafunc.parametrize("installation", mark.args if mark else ["gke", "kubernetes"], indirect=True)


@pytest.fixture(scope="package")
def installation(request, tmp_path_factory):
    from tests.deployed.installation import BIN, OnGoogle, OnOwnHardware
    from tests.deployed.servers import DeadEnd, PrefectServer, serving
    from tests.standins.cluster.cluster import Cluster
    from tests.standins.gcs import emulator
    from tests.standins.google_auth import TokenServer
    from tests.standins.registry import Registry

    folder = tmp_path_factory.mktemp("deployed")
    with ExitStack() as stack:
        enter = stack.enter_context
        dead_end = enter(serving(DeadEnd()))
        env = dead_end.env | {"PATH": f"{BIN}:{os.defpath}"}
        server = enter(PrefectServer(folder, env))
        plane, background = map(request.getfixturevalue, ["control_plane", "cluster_background"])
        cluster = Cluster(plane, background, tmp_path_factory.mktemp("cluster"))
        stack.callback(cluster.close)
        common = folder, server, cluster, enter(serving(Registry())), env
        if getattr(request, "param", "gke") == "gke":
            installation = OnGoogle(*common, gcs=enter(emulator()), google_key=enter(TokenServer()).key)
        else:
            s3, postgres = map(request.getfixturevalue, ["s3_server", "postgres_server"])
            installation = OnOwnHardware(*common, s3=s3, postgres=postgres)
        enter(installation.client)
        stack.callback(installation.api.close)
        installation.write_repository()
        installation.prepare_cluster()
        server.wait_until_ready()
        installation.deploy()
        enter(installation.worker(installation.pool, server.url))
        yield installation
    assert not dead_end.asked, "something tried to reach beyond loopback"


@pytest.fixture
def deployed(installation):
    """A test must leave nothing on the cluster. One that fails shows what its flow pods said."""
    from seatrial.backends.kubernetes.manifests.labels import SITE

    cluster = installation.cluster
    installation.runs.clear()
    installation.push_image()
    yield installation
    for run in installation.runs:
        for state in sorted(installation.client.read_flow_run_states(run.id), key=lambda s: s.timestamp):
            print(f"{state.timestamp:%X} {state.name}: {state.message}")
        for pod in run.pods:
            container = cluster.agent.find(pod.pod).mains[0]
            print(b"".join(entry.data for entry in container.logs[-1].files[-1]).decode()[-6000:])
            if container.process:
                installation.client.delete_flow_run(run.id)
                cluster.remove_pod(pod.pod)
    try:
        kinds = ("JobSet", "Job", "Secret", "Service", "Pod")
        wait_for(lambda: not any(cluster.list(kind, SITE) for kind in kinds), "all of ours to go", 60)
    finally:
        cluster.delete("JobSet", "")
        for job in cluster.list("Job", SITE):
            cluster.delete("Job", job, propagationPolicy="Background")


@pytest.fixture
def desk(deployed, tmp_path):
    from tests.deployed.runs import Desk

    desk = Desk(deployed.cluster, tmp_path, deployed.kind)
    deployed.cluster.add_image(deployed.image, HERE, env={"DESK": str(tmp_path)})
    deployed.cluster.watcher.listeners.append(desk.notice)
    yield desk
    deployed.cluster.watcher.listeners.remove(desk.notice)
