"""etcd, the API server, the controller manager and the scheduler: real, on loopback, one set for each process."""

import json
import secrets
import socket
import ssl
import subprocess
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

import httpx
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.helpers import wait_for
from tests.programs import program
from tests.standins.cluster.api import KINDS, Admin, base64_of
from tests.standins.cluster.init import launch

PUBLISHED = Path(__file__).parents[4] / "shared" / "data" / "crds"
CRDS = {"JobSet": "jobset.yaml", "Workload": "kueue-workload.yaml"}
CRDS |= dict.fromkeys(["LocalQueue", "ClusterQueue", "GKENetworkParamSet"])
PRIORITIES = {"very-low": 100, "low": 250, "medium": 500, "high": 750, "very-high": 1000}
AS_CLIENT = (
    "--kubeconfig=kubeconfig --leader-elect=false --secure-port=0 --kube-api-qps=500 --kube-api-burst=500"
)


class ControlPlane:
    def __init__(self, folder):
        self.folder, self.processes = folder, {}
        self.ca_file, self.key_file = folder / "ca.crt", folder / "server.key"
        self.token = secrets.token_hex(16)
        self.published_crds = PUBLISHED.is_dir()
        write_certificate(self.ca_file, self.key_file)
        self.client_tls = ssl.create_default_context(cafile=self.ca_file)
        self.server_tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.server_tls.load_cert_chain(self.ca_file, self.key_file)
        self.reserved = ExitStack()
        self.etcd_port, self.peer_port, self.port = (self.reserve_port() for _ in range(3))
        self.url = f"https://127.0.0.1:{self.port}"
        headers = {"Authorization": f"Bearer {self.token}"}
        self.api = httpx.Client(
            base_url=self.url, headers=headers, verify=self.client_tls, timeout=60, trust_env=False
        )

    def reserve_port(self):
        """A socket that is bound but does not listen keeps others away, and lets a Go server in."""
        holder = self.reserved.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return holder.getsockname()[1]

    def start(self):
        etcd, peer = (f"http://127.0.0.1:{port}" for port in (self.etcd_port, self.peer_port))
        self.spawn(
            "etcd",
            f"--data-dir=etcd --unsafe-no-fsync --listen-client-urls={etcd} --advertise-client-urls={etcd}",
            f"--listen-peer-urls={peer} --initial-advertise-peer-urls={peer} --initial-cluster=default={peer}",
            "--heartbeat-interval=50 --election-timeout=250",
        )
        (self.folder / "tokens.csv").write_text(f"{self.token},admin,admin,system:masters\n")
        self.start_api_server()
        self.install()
        (self.folder / "kubeconfig").write_text(json.dumps(self.kubeconfig(self.url, self.token, "default")))
        controllers = "job,garbagecollector,ttl-after-finished,serviceaccount,namespace,podgc,pvc-protection"
        self.spawn("kube-controller-manager", AS_CLIENT, f"--controllers={controllers}")
        self.spawn("kube-scheduler", AS_CLIENT)

    def start_api_server(self):
        self.spawn(
            "kube-apiserver",
            f"--etcd-servers=http://127.0.0.1:{self.etcd_port} --secure-port={self.port} --cert-dir=.",
            "--bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none",
            "--tls-cert-file=ca.crt --tls-private-key-file=server.key --token-auth-file=tokens.csv",
            "--client-ca-file=ca.crt",
            "--authorization-mode=RBAC --allow-privileged=true --service-cluster-ip-range=10.96.0.0/16",
            "--service-account-key-file=server.key --service-account-signing-key-file=server.key",
            "--service-account-issuer=https://127.0.0.1 --kubelet-preferred-address-types=InternalIP",
            "--disable-admission-plugins=TaintNodesByCondition --enable-priority-and-fairness=false",
            # So that `kubectl exec` reaches the stand-in kubelet as a WebSocket, and not as SPDY.
            "--feature-gates=TranslateStreamCloseWebsocketRequests=false",
        )
        wait_for(lambda: self.answers("/readyz"), "the API server")

    def answers(self, path):
        for name, process in self.processes.items():
            assert process.poll() is None, (self.folder / f"{name}.log").read_text()[-4000:]
        with suppress(httpx.TransportError):
            return self.api.get(path).is_success

    def restart_api_server(self):
        # The scheduler's watch on nodes may be slow to come back, and it would use those of an earlier test.
        self.end("kube-scheduler")
        self.end("kube-apiserver")
        self.start_api_server()
        self.wait_for_crds()
        self.spawn("kube-scheduler", AS_CLIENT)

    def install(self):
        for kind, file in CRDS.items():
            published = file and self.published_crds
            crd = (PUBLISHED / file).read_bytes() if published else json.dumps(bare_crd(kind))
            version, plural, _ = KINDS[kind]
            self.api.patch(
                f"/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{plural}.{version.split('/')[0]}",
                params={"fieldManager": "tests"},
                headers={"Content-Type": "application/apply-patch+yaml"},
                content=crd,
            ).raise_for_status()
        admin = Admin(self.api, "default")
        for name, value in PRIORITIES.items():
            admin.create({"kind": "PriorityClass", "metadata": {"name": name}, "value": value})
        self.wait_for_crds()

    def wait_for_crds(self):
        paths = [f"/apis/{KINDS[kind][0]}/{KINDS[kind][1]}" for kind in CRDS]
        wait_for(lambda: all(map(self.answers, paths)), "the CRDs")

    def kubeconfig(self, url, token, namespace):
        server = {"server": url, "certificate-authority-data": base64_of(self.ca_file.read_bytes())}
        return {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [
                {"name": "test", "context": {"cluster": "test", "user": "test", "namespace": namespace}}
            ],
        }

    def spawn(self, name, *flags):
        command, order = launch([program(name), *" ".join(flags).split()], {}, self.folder)
        with (self.folder / f"{name}.log").open("ab") as log:
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, bufsize=0, start_new_session=True
            )
        process.stdin.write(order)
        self.processes[name] = process

    def end(self, name):
        self.processes.pop(name).communicate()

    def stop(self):
        for name in reversed(list(self.processes)):
            self.end(name)
        self.api.close()
        self.reserved.close()


def bare_crd(kind):
    api_version, plural, namespaced = KINDS[kind]
    group, version = api_version.split("/")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    served = {"name": version, "served": True, "storage": True, "subresources": {"status": {}}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "names": {"kind": kind, "plural": plural},
            "scope": "Namespaced" if namespaced else "Cluster",
            "versions": [served | {"schema": schema}],
        },
    }


def write_certificate(certificate_file, key_file):
    """One self-signed certificate serves every server here, and is its own authority."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=test-cluster")
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=7))
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False)
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
        .add_extension(x509.KeyUsage(True, False, False, False, False, True, False, False, False), True)
        .sign(key, hashes.SHA256())
    )
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    certificate_file.write_bytes(certificate.public_bytes(pem))
    key_file.write_bytes(key.private_bytes(pem, serialization.PrivateFormat.TraditionalOpenSSL, plain))
