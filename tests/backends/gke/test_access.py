"""The ways into a cluster, and the permissions that the docs ask for."""

import asyncio
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml

from seatrial import GkeOptions
from seatrial.backends.gke.backend import GKE_API
from seatrial.backends.google import Google
from seatrial.backends.kubernetes import access, api
from seatrial.retry import Backoff
from seatrial.site.block import Site
from seatrial.spec.errors import InfraError
from tests.backends.contract import codes, follow
from tests.backends.gke.on_cluster import OnCluster, target_on
from tests.backends.gke.test_custom import CLAIM, config_map
from tests.helpers import backend_for
from tests.standins.gke_api import GkeApi
from tests.standins.google_auth import TokenServer

ROLES = Path(__file__).parents[3] / "deployments/rbac/target.yaml"


@pytest.fixture
def account(cluster):
    """Makes tokens for a service account that has the shipped role, and no more."""
    role = next(yaml.safe_load_all(ROLES.read_text()))
    cluster.create(role)
    subject = {"kind": "ServiceAccount", "name": "default", "namespace": cluster.namespace}
    binding = {"roleRef": {"kind": "Role", "name": role["metadata"]["name"]}, "subjects": [subject]}
    cluster.create({"kind": "RoleBinding", "metadata": role["metadata"], **binding})
    return lambda: cluster.token_for("default")


class TestInCluster(OnCluster):
    @pytest.fixture
    def token(self, cluster, quick, account, monkeypatch, tmp_path):
        monkeypatch.delenv("KUBECONFIG")
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(urlsplit(cluster.proxy.url).port))
        monkeypatch.setattr(access, "SERVICE_ACCOUNT", tmp_path)
        (tmp_path / "ca.crt").write_bytes(cluster.ca_file.read_bytes())
        (tmp_path / "token").write_text(account())
        return tmp_path / "token"

    async def test_the_documented_role_is_enough_and_the_token_may_rotate(
        self, cluster, token, account, backend, start
    ):
        workload = await start(
            "sleep 300", secrets={"TOKEN": "hunter2"}, options=GkeOptions(objects=[config_map(), CLAIM])
        )
        token.write_text(rotated := account())
        await self.pods()
        assert await backend.interrupt(workload, 0)
        assert codes(await follow(backend, workload)) == {0: 137}
        await backend.delete(workload.name)
        assert cluster.proxy.requests[-1].token == rotated != cluster.proxy.requests[0].token
        assert not [request for request in cluster.proxy.requests if request.status in (401, 403)]

    @pytest.mark.slow
    async def test_a_restart_is_not_taken_for_a_missing_permission(
        self, cluster, token, backend, monkeypatch
    ):
        monkeypatch.setattr(api, "BACKOFF", Backoff(first=0.005, factor=1, tries=10_000))
        for _ in range(10):  # most restarts have a moment in which all is forbidden
            restart = asyncio.create_task(asyncio.to_thread(cluster.restart_api_server))
            try:
                while not restart.done():
                    assert await backend.owned() == []
            finally:
                await restart
            if any(request.status == 403 for request in cluster.proxy.requests):
                return
        pytest.skip("no request met that moment")

    @pytest.mark.slow
    async def test_a_missing_permission_is_final(self, cluster, start, backend):
        workload = await start("sleep 300")
        cluster.proxy.answer(403, 'cannot get resource "pods/log"', path="/log", times=None)
        with pytest.raises(InfraError, match=r"pods/log.*rbac/target\.yaml") as raised:
            await follow(backend, workload)
        assert not raised.value.retry


async def refusal(target):
    backend = Site(name="sample").backend(target)
    with pytest.raises(InfraError) as raised:
        await backend.owned()
    await backend.close()
    assert (raised.value.cause, raised.value.retry) == ("config", False)
    return str(raised.value)


async def test_outside_a_pod_and_with_a_broken_kubeconfig(cluster, monkeypatch, tmp_path):
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.setattr(access, "SERVICE_ACCOUNT", tmp_path)
    assert "no service account here" in await refusal(target_on(cluster))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    (tmp_path / "config").write_text("token: hunter2: [")
    message = await refusal(target_on(cluster))
    assert "cannot use the kubeconfig" in message and "hunter2" not in message


@pytest.mark.slow
async def test_a_credentials_block(cluster, prefect):
    from prefect_kubernetes.credentials import KubernetesClusterConfig, KubernetesCredentials

    target = target_on(cluster, in_cluster=False, credentials=cluster.namespace)
    assert "create the KubernetesCredentials block" in await refusal(target)
    config = cluster.proxy.kubeconfig
    saved = KubernetesClusterConfig(config=config, context_name=config["current-context"])
    await KubernetesCredentials(cluster_config=saved).asave(cluster.namespace)
    backend = Site(name="sample").backend(target)
    assert await backend.owned() == []
    await backend.close()
    assert [request.status for request in cluster.proxy.requests] == [200]


@pytest.mark.parametrize("by_name", [False, True])
async def test_the_gke_api_and_a_token_that_is_refreshed(cluster, account, by_name, monkeypatch):
    with TokenServer(account) as tokens, GkeApi(tokens, cluster.proxy.url, cluster.ca_file) as gke:
        if by_name:
            monkeypatch.setenv("SSL_CERT_FILE", str(cluster.ca_file))
            gke.dns["allowExternalTraffic"], gke.endpoint = True, None
        google = Google(tokens.credentials, {GKE_API: gke.url, gke.dns["endpoint"]: cluster.proxy.url})
        backend = backend_for("sample", target_on(cluster, in_cluster=False), lambda: google)
        await backend.owned()
        tokens.lifetime = 60  # google-auth takes that for expired
        cluster.proxy.answer(401)
        await backend.owned()
        await backend.owned()
        await backend.close()
    first, second, third = tokens.issued
    assert [request.token for request in cluster.proxy.requests] == [first, first, second, third]
