"""A kubeconfig's ways in, exec credential plug-ins above all, against the real API server."""

import json
import os
import time
from datetime import UTC, datetime, timedelta

import psutil
import pytest
import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from seatrial import BadInput, InfraError, KubernetesCluster
from seatrial.backends.kubernetes import access, api
from seatrial.retry import Backoff
from seatrial.site.model import Site
from tests.backends.contract import until
from tests.backends.gke.test_access import account, refusal

__all__ = ["account"]
VERSION = "client.authentication.k8s.io/v1"


class Plugin:
    """A plug-in that prints the credential which the test last issued, and counts its runs."""

    def __init__(self, folder, server, monkeypatch):
        self._folder, self._server = folder, server
        monkeypatch.setenv("KUBECONFIG", str(folder / "config"))
        self.run_as("sh", "-c", 'echo >> "$FOLDER/runs"; cat "$FOLDER/credential"')

    def run_as(self, command, *args):
        env = [{"name": "FOLDER", "value": str(self._folder)}]
        user = {"exec": {"apiVersion": VERSION, "command": command, "args": list(args), "env": env}}
        config = self._server.kubeconfig | {"users": [{"name": "test", "user": user}]}
        (self._folder / "config").write_text(json.dumps(config))

    def issue(self, expires=None, **status):
        status |= {"expirationTimestamp": f"{expires:%Y-%m-%dT%H:%M:%SZ}"} if expires else {}
        credential = {"apiVersion": VERSION, "kind": "ExecCredential", "status": status}
        (self._folder / "credential").write_text(json.dumps(credential))

    @property
    def runs(self):
        return len((self._folder / "runs").read_text())


def after(seconds):
    return datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=seconds)


@pytest.fixture
def plugin(cluster, tmp_path, monkeypatch):
    return Plugin(tmp_path, cluster.proxy, monkeypatch)


@pytest.fixture
async def backend(cluster, monkeypatch):
    monkeypatch.setattr(api, "BACKOFF", Backoff(first=0.01, tries=3))
    backend = Site(name="sample").backend(KubernetesCluster(namespace=cluster.namespace))
    yield backend
    await backend.close()


async def test_a_plugins_token_is_kept_until_half_of_its_life_is_over(
    cluster, plugin, backend, account, monkeypatch
):
    plugin.issue(after(200), token=(first := account()))
    await backend.owned()
    plugin.issue(after(3600), token=(second := account()))
    for seconds in (0, 101):
        with monkeypatch.context() as patch:
            later = type("Time", (), {"time": time.time, "monotonic": lambda s=seconds: time.monotonic() + s})
            patch.setattr(access, "time", later)
            await backend.owned()
    assert [(each.token, each.status) for each in cluster.proxy.requests] == [
        (token, 200) for token in (first, first, second)
    ]
    assert plugin.runs == 2


async def test_a_token_that_still_works_outlasts_a_failure_of_its_plugin(
    plugin, backend, account, tmp_path, monkeypatch
):
    monkeypatch.setattr(access, "RELOAD_SECONDS", 0)
    plugin.issue(token=account())
    await backend.owned()
    (tmp_path / "credential").unlink()
    runs = plugin.runs
    assert (await backend.owned(), await backend.owned(), plugin.runs) == ([], [], runs + 1)


async def test_a_token_that_the_server_refuses_is_replaced_even_after_the_plugin_has_failed(
    cluster, plugin, backend, account, tmp_path
):
    plugin.issue(after(3600), token="revoked")
    with pytest.raises(InfraError, match=r"401.*check the target's credentials"):
        await backend.owned()
    (tmp_path / "credential").unlink()
    with pytest.raises(InfraError, match="process returned 1") as raised:
        await backend.owned()
    assert raised.value.retry
    plugin.issue(after(3600), token=account())
    assert await backend.owned() == []
    assert [each.status for each in cluster.proxy.requests[-2:]] == [401, 200]


def certificate(plane, expires):
    authority = x509.load_pem_x509_certificate(plane.ca_file.read_bytes())
    key = serialization.load_pem_private_key(plane.key_file.read_bytes(), None)
    name = x509.Name.from_rfc4514_string("CN=flows,O=system:masters")
    made = x509.CertificateBuilder(
        authority.subject, name, key.public_key(), x509.random_serial_number(), after(-60), expires
    ).sign(key, hashes.SHA256())
    pem = made.public_bytes(serialization.Encoding.PEM).decode()
    return {"clientCertificateData": pem, "clientKeyData": plane.key_file.read_text()}


@pytest.mark.slow
async def test_a_plugins_certificate_is_renewed_while_a_connection_is_in_use(
    cluster, backend, tmp_path, monkeypatch
):
    import kubernetes_asyncio  # noqa: F401 - so that its import takes none of the certificate's life

    plugin = Plugin(tmp_path, cluster, monkeypatch)
    plugin.issue(end := after(5), **certificate(cluster.plane, end))
    await backend.owned()
    plugin.issue(after(3600), **certificate(cluster.plane, after(3600)))
    while datetime.now(UTC) < end + timedelta(seconds=2):
        assert await backend.owned() == []
    assert plugin.runs == 2


@pytest.mark.parametrize(
    ("command", "said"),
    [
        (["no-such-plugin"], "'no-such-plugin'; correct it, and see that its plug-in, if any, is installed"),
        (["sh", "-c", "echo the session has expired >&2; exit 255"], "returned 255. the session has expired"),
        (["echo", "token hunter2"], "failed to decode"),
        (["sleep", "300"], "gave nothing in 0.1 s; log in first"),
    ],
)
async def test_a_plugin_that_does_not_work_says_why(command, said, tmp_path, monkeypatch):
    monkeypatch.setattr(access, "PLUGIN_SECONDS", 0.1 if "gave nothing" in said else 60)
    Plugin(
        tmp_path, type("Nowhere", (), {"kubeconfig": config_for("https://127.0.0.1:1")}), monkeypatch
    ).run_as(*command)
    message = await refusal(KubernetesCluster())
    assert said in message and "hunter2" not in message
    await until(lambda: "sleep" not in [each.name() for each in psutil.Process().children()], "its end")


@pytest.mark.parametrize("token", ["{}\n", "{}\r\n", " {} "])
async def test_a_token_is_read_without_the_space_around_it(
    cluster, backend, account, token, tmp_path, monkeypatch
):
    """A header that is refused by the client would be quoted in its error."""
    monkeypatch.setattr(api, "BACKOFF", Backoff(tries=1))
    (tmp_path / "token").write_bytes(token.format(account()).encode())
    users = [{"name": "test", "user": {"tokenFile": "token"}}]
    (tmp_path / "config").write_text(json.dumps(cluster.proxy.kubeconfig | {"users": users}))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    assert await backend.owned() == []


def config_for(server, name="test"):
    return {
        "current-context": name,
        "clusters": [{"name": name, "cluster": {"server": server}}],
        "users": [{"name": name, "user": {"token": name}}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
    }


@pytest.mark.parametrize(
    ("users", "said"),
    [("[{name: test, token: hunter2}]", "Expected key user"), ("hunter2: [", "line 1 is not YAML")],
)
async def test_a_broken_kubeconfig_is_not_quoted(users, said, tmp_path, monkeypatch):
    rest = {key: value for key, value in config_for("https://one.invalid").items() if key != "users"}
    (tmp_path / "config").write_text(f"users: {users}\n{yaml.safe_dump(rest)}")
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    message = await refusal(KubernetesCluster())
    assert said in message and "hunter2" not in message


async def test_the_context_is_kubectls_unless_it_is_named_and_stays_the_same(tmp_path, monkeypatch):
    async def connect(**fields):
        return await access.connect(Site(name="sample"), KubernetesCluster(**fields))

    (tmp_path / ".kube").mkdir()
    files = {"one": tmp_path / ".kube/config", "two": tmp_path / "two"}
    for name, file in files.items():
        file.write_text(json.dumps(config_for(f"https://{name}.invalid", name)))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("KUBECONFIG", raising=False)
    assert (await connect()).server == "https://one.invalid"
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(map(str, files.values())))
    assert (await connect(context="two")).server == "https://two.invalid"
    first = await connect()
    files["one"].write_text(json.dumps(config_for("https://one.invalid", "one") | {"current-context": "two"}))
    assert (first.server, await first.authorization("Bearer one")) == ("https://one.invalid", "Bearer one")
    assert "name three in" in await refusal(KubernetesCluster(context="three"))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "none"))
    assert "none: it does not exist" in await refusal(KubernetesCluster())
    with pytest.raises(BadInput, match="in_cluster and context are two ways to connect"):
        KubernetesCluster(in_cluster=True, context="one")
