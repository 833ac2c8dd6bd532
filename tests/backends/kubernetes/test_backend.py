"""A cluster of no particular provider: its secrets, its checks, its ports and its imports."""

import asyncio
import json
import subprocess
import sys

from tests.backends.contract import codes, follow, printed
from tests.backends.gke.on_cluster import IMAGE
from tests.backends.kubernetes.on_cluster import OnAnyCluster
from tests.backends.kubernetes.test_manifests import GOOGLE, ON_THE_NODE

PROGRAM = """
import asyncio, sys
from seatrial import KubernetesCluster, Test
from seatrial.site.model import Site
from seatrial.testing.contract import codes, follow, workload_of

async def main(namespace, image):
    target = KubernetesCluster(namespace=namespace)
    workload = workload_of(Test(name="a", run="true", image=image), "s3://bucket", target=target, site="a")
    backend = Site(name="a", targets={"a": target}).backend("a")
    assert not any(finding.problem for finding in await backend.check([workload]))
    await backend.provision(workload, {})
    assert codes(await follow(backend, workload)) == {0: 0}
    await backend.delete(workload.name)
    await backend.close()

asyncio.run(main(*sys.argv[1:]))
print(*sys.modules)
"""


class TestAnyCluster(OnAnyCluster):
    async def test_nothing_of_googles_is_imported_or_asked_for(self, cluster):
        cluster.add_node({})
        argv = [sys.executable, "-c", PROGRAM, cluster.namespace, IMAGE]
        done = await asyncio.to_thread(subprocess.run, argv, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        googles = ("google.", "gcsfs", "prefect_gcp", "seatrial.backends.gke", "seatrial.backends.google")
        assert [name for name in done.stdout.split() if name.startswith(googles)] == []
        sent = json.dumps([[each.path, each.query, str(each.body)] for each in cluster.proxy.requests])
        assert "selfsubjectaccessreviews" in sent
        assert not GOOGLE.findall(sent) and "x-k8s.io" not in sent

    async def test_on_the_nodes_network_each_pod_has_the_coordinators_port_to_itself(
        self, cluster, start, backend, gate
    ):
        self.fields_for(2)
        cluster.add_node({"nvidia.com/gpu": "1"})
        workload = await start(gate.wait, hosts=2, options=ON_THE_NODE)
        first, second = await self.pods(2)
        [service] = cluster.list("Service")
        [container] = first["spec"]["containers"]
        address = next(each["value"] for each in container["env"] if each["name"] == "SEATRIAL_COORDINATOR")
        hostname, subdomain = first["spec"]["hostname"], service["metadata"]["name"]
        assert address == f"{hostname}.{subdomain}:{container['ports'][0]['hostPort']}"
        assert first["metadata"]["labels"].items() >= service["spec"]["selector"].items()
        assert (first["spec"]["subdomain"], hostname) == (subdomain, f"{workload.name}-0")
        assert first["spec"]["nodeName"] != second["spec"]["nodeName"]
        gate.open()
        assert codes(await follow(backend, workload)) == {0: 0, 1: 0}


class TestPodSecrets(OnAnyCluster):
    settings = {"pod_secrets": ["AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"]}  # noqa: RUF012

    async def test_every_test_gets_them_and_no_manifest_does(self, cluster, start, backend, monkeypatch):
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
        monkeypatch.setenv("AWS_ENDPOINT_URL", "the site's")
        script = 'echo "$AWS_SECRET_ACCESS_KEY $AWS_ENDPOINT_URL $TOKEN"'
        workload = await start(script, secrets={"TOKEN": "hunter3"}, env={"AWS_ENDPOINT_URL": "its own"})
        assert printed(await follow(backend, workload)) == b"hunter2 its own hunter3\n"
        assert "hunter" not in json.dumps(
            [backend.render(workload), cluster.list("Job"), cluster.list("Pod")]
        )
