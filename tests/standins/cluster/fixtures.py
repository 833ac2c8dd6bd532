"""The fixtures. They import late, so that tests with no cluster do not pay for it."""

import pytest


@pytest.fixture(scope="session")
def control_plane(tmp_path_factory):
    from tests.standins.cluster.control_plane import ControlPlane

    plane = ControlPlane(tmp_path_factory.mktemp("control-plane"))
    try:
        plane.start()
        yield plane
    finally:
        plane.stop()


@pytest.fixture(scope="session")
def cluster_background(control_plane):
    from tests.standins.cluster.background import Background

    background = Background(control_plane)
    yield background
    background.close()


@pytest.fixture
def cluster(control_plane, cluster_background, tmp_path_factory):
    from tests.standins.cluster.cluster import Cluster

    cluster = Cluster(control_plane, cluster_background, tmp_path_factory.mktemp("cluster"))
    yield cluster
    cluster.close()
