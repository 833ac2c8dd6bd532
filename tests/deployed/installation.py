"""A team's repository, deployed with `seatrial deploy` and the shipped files onto the test cluster."""

import json
import shutil
import subprocess
import sys
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import yaml
from prefect.client.orchestration import SyncPrefectClient

from tests.deployed.runs import FlowRun
from tests.deployed.servers import PREFECT, Process

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
BIN = Path(sys.executable).parent
SITE = "nightly"
IMAGE = "gcr.io/ml-nightly/maxtext"
FLOW_IMAGE = "gcr.io/ml-nightly/flows:1"
BLOCKS = """
import sys, json
from prefect.blocks.system import Secret
from prefect_gcp import GcpCredentials
Secret(value="hf_0123456789").save("hf-token")
GcpCredentials(service_account_info=json.loads(sys.argv[1])).save("google")
"""


def shipped(name):
    return yaml.safe_load((ROOT / f"deployments/{name}.yaml").read_text())


def share_with_flow_pods(repository, folder):
    """Have the job templates mount a folder of this machine at its own path."""
    pools = shipped("work-pools")
    for template in pools.values():
        pod = template["job_configuration"]["job_manifest"]["spec"]["template"]["spec"]
        pod["volumes"] = [{"name": "shared", "hostPath": {"path": str(folder)}}]
        pod["containers"][0]["volumeMounts"] = [{"name": "shared", "mountPath": str(folder)}]
    (repository / "deployments/work-pools.yaml").write_text(json.dumps(pools))


class Installation:
    def __init__(self, folder, server, cluster, registry, gcs, env):
        self.folder, self.server, self.cluster, self.registry, self.gcs = (
            folder,
            server,
            cluster,
            registry,
            gcs,
        )
        self.env, self.history, self.repository = env, folder / "history.db", folder / "repository"
        self.client = SyncPrefectClient(server.url)
        self.api = httpx.Client(base_url=server.url, timeout=60, trust_env=False)
        self.api.event_hooks["response"].append(httpx.Response.raise_for_status)
        self.runs = []

    def write_repository(self):
        shutil.copytree(HERE / "repository", self.repository)
        for name in (
            "deployments",
            "flows/upkeep",
            "blocks/images.py",
            "blocks/maxtext.py",
            "flows/multipod/maxtext_gpu_end_to_end.py",
        ):
            source, copy = ROOT / name, self.repository / name
            copy.parent.mkdir(exist_ok=True)
            (shutil.copytree if source.is_dir() else shutil.copy)(source, copy)
        variables = self.repository / "deployments/job-variables.yaml"
        variables.write_text(json.dumps({"image": FLOW_IMAGE, "namespace": self.cluster.namespace}))
        self.registry.push(FLOW_IMAGE)
        share_with_flow_pods(self.repository, self.folder)
        here = {"kind": "gke", "project": "ml-nightly", "location": "us-east5", "name": "nightly"}
        here |= {"in_cluster": True, "namespace": self.cluster.namespace}
        gpus = here | {"legacy_gpu_layout": True}
        site = {
            "name": SITE,
            "production": True,
            "output": self.gcs.bucket("ml-nightly"),
            "history": {"kind": "sqlite", "path": str(self.history)},
            "targets": {"v5p": here, "two-slices": here | {"capacity": 8}, "a3": gpus, "a3plus": gpus},
            "secrets": {"HF_TOKEN": "hf-token"},
            "gcp_credentials": "google",
            "endpoints": self.registry.endpoints | {"storage.googleapis.com": self.gcs.url},
        }
        (self.repository / f"blocks/{SITE}.py").write_text(
            f"from seatrial import Site\nsite = Site(**{site!r})"
        )

    def deploy(self, google_key):
        self.command("python", "-c", BLOCKS, json.dumps(google_key))
        self.command("seatrial", "deploy", "--site", f"blocks/{SITE}.py")
        deployments = self.client.read_deployments()
        self.deployments = {self.client.read_flow(each.flow_id).name: each for each in deployments}
        self.scheduled = {
            name for name, each in self.deployments.items() if any(s.active for s in each.schedules)
        }
        for name in self.scheduled:  # so that no test depends on the time of day
            self.set_schedule(name, active=False)
        for run in self.client.read_flow_runs():
            self.client.delete_flow_run(run.id)

    def prepare_cluster(self):
        """As the comments in the shipped files say, but with workers and workloads in one namespace."""
        cluster = self.cluster
        for file in sorted((ROOT / "deployments/rbac").glob("*.yaml")):
            for thing in yaml.safe_load_all(file.read_text()):
                cluster.create(thing)
        who = [{"kind": "User", "name": f"system:serviceaccount:{cluster.namespace}:seatrial-flow"}]
        for kind, name in (("Role", "seatrial-workloads"), ("ClusterRole", "seatrial-cluster-reader")):
            binding = {"metadata": {"name": name}, "roleRef": {"kind": kind, "name": name}, "subjects": who}
            cluster.create({"kind": f"{kind}Binding"} | binding)
        cluster.add_nodes("n2-standard-8-1", 2)
        cluster.add_nodes("v5p-8", 4)
        # Each pod works in a copy of its own.
        copy = ["sh", "-c", 'cp -R "$0/flows" "$0/blocks" . && exec "$@"', str(self.repository)]
        cluster.add_image(FLOW_IMAGE, entrypoint=copy, env=self.env)

    @contextmanager
    def worker(self, pool, api_url, hurried=True):
        kubeconfig = self.folder / f"{pool}.kubeconfig"
        values = shipped("worker-values")
        token = self.cluster.token_for(values["serviceAccount"]["name"])
        kubeconfig.write_text(
            json.dumps(self.cluster.plane.kubeconfig(self.cluster.url, token, self.cluster.namespace))
        )
        env = self.env | {
            "HOME": str(self.folder / pool),
            "KUBECONFIG": str(kubeconfig),
            "PREFECT_API_URL": api_url,
        }
        env["PREFECT_INTEGRATIONS_KUBERNETES_OBSERVER_NAMESPACES"] = self.cluster.namespace
        env |= {each["name"]: each["value"] for each in values["worker"]["extraEnvVars"]}
        if hurried:
            env["PREFECT_WORKER_QUERY_SECONDS"] = "1"
        argv = [
            *PREFECT,
            "worker",
            "start",
            "--type",
            "kubernetes",
            "--pool",
            pool,
            "--install-policy",
            "never",
        ]
        process = Process(argv, env, self.folder, self.folder / f"{pool}-worker.log")
        try:
            yield process
        finally:
            process.kill()

    def command(self, program, *words):
        """As an operator runs it, in the repository."""
        env = self.env | {"HOME": str(self.folder / "operator"), "PREFECT_API_URL": self.server.url}
        done = subprocess.run(
            [BIN / program, *words], env=env, cwd=self.repository, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def push_image(self, name=IMAGE):
        """The digest for each date. A new day may begin before the run does."""
        days = [datetime.now(UTC).date() + timedelta(days) for days in (0, 1)]
        return {day: self.registry.push(f"{name}:{day}") for day in days}

    def start(self, flow, **parameters):
        deployment = self.deployments[flow]
        return self.run(self.client.create_flow_run_from_deployment(deployment.id, parameters=parameters).id)

    def run(self, id):
        self.runs.append(FlowRun(self, id))
        return self.runs[-1]

    def set_schedule(self, flow, active):
        deployment = self.deployments[flow]
        for schedule in deployment.schedules:
            self.client.update_deployment_schedule(deployment.id, schedule.id, active=active)

    def automations(self):
        return self.api.post("/automations/filter").json()

    def replace_automation(self, automation, **changes):
        fields = {key: value for key, value in automation.items() if key not in ("id", "created", "updated")}
        self.api.put(f"/automations/{automation['id']}", json=fields | changes)

    @contextmanager
    def site_edited(self, **changes):
        block = self.api.get(f"/block_types/slug/seatrial-site/block_documents/name/{SITE}").json()
        path = f"/block_documents/{block['id']}"
        self.api.patch(path, json={"data": changes})
        yield
        self.api.patch(path, json={"data": block["data"]})

    def read(self, url):
        """Return a log, joined from its parts."""
        bucket, _, key = url.removeprefix("gs://").partition("/")
        return b"".join(self.gcs.read_all(bucket, prefix=f"{key}/").values()).decode()
