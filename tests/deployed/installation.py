"""A team's repository, deployed with `seatrial deploy` and the shipped files onto the test cluster."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest.mock import patch

import httpx
import yaml
from prefect.client.orchestration import SyncPrefectClient

from seatrial.backends.kubernetes.manifests import labels
from seatrial.history.postgres import PostgresStore
from seatrial.history.sqlite import SqliteStore
from seatrial.storage import parts
from tests.deployed.runs import FlowRun
from tests.deployed.servers import PREFECT, Process

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
BIN = Path(sys.executable).parent
SITE = "nightly"
BLOCKS = """
import json, sys
from prefect.blocks.system import Secret
for name, value in json.loads(sys.argv[1]).items():
    if name == "google":
        from prefect_gcp import GcpCredentials
        GcpCredentials(service_account_info=value).save(name)
    else:
        Secret(value=value).save(name)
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
    """What all sites have. A subclass gives the cluster's kind, the hardware and the stores."""

    def __init__(self, folder, server, cluster, registry, env):
        self.folder, self.server, self.cluster, self.registry = folder, server, cluster, registry
        self.env, self.operator_env, self.repository = env, {}, folder / "repository"
        self.image, self.flow_image = f"{self.images}/maxtext", f"{self.images}/flows:1"
        self.client = SyncPrefectClient(server.url)
        self.api = httpx.Client(base_url=server.url, timeout=60, trust_env=False)
        self.api.event_hooks["response"].append(httpx.Response.raise_for_status)
        self.runs = []

    def write_repository(self):
        shutil.copytree(HERE / "repository", self.repository)
        site = {"name": SITE, "production": True} | self.write_the_rest()
        site["secrets"] = {"HF_TOKEN": "hf-token"} | site.get("secrets", {})
        variables = self.repository / "deployments/job-variables.yaml"
        variables.write_text(json.dumps({"image": self.flow_image, "namespace": self.cluster.namespace}))
        self.registry.push(self.flow_image)
        (self.repository / "blocks/hardware.py").write_text(
            f"ACCELERATOR, IMAGE = {self.accelerator, self.image}"
        )
        (self.repository / f"blocks/{SITE}.py").write_text(
            f"from seatrial import Site\nsite = Site(**{site!r})"
        )

    def deploy(self):
        self.command("python", "-c", BLOCKS, json.dumps({"hf-token": "hf_0123456789"} | self.blocks))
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
        for file in sorted((self.repository / "deployments/rbac").glob("*.yaml")):
            for thing in yaml.safe_load_all(file.read_text()):
                cluster.create(thing)
        who = [{"kind": "User", "name": f"system:serviceaccount:{cluster.namespace}:seatrial-flow"}]
        for kind, name in (("Role", "seatrial-workloads"), ("ClusterRole", "seatrial-cluster-reader")):
            binding = {"metadata": {"name": name}, "roleRef": {"kind": kind, "name": name}, "subjects": who}
            cluster.create({"kind": f"{kind}Binding"} | binding)
        # Each pod works in a copy of its own.
        copy = ["sh", "-c", 'cp -R "$0/flows" "$0/blocks" . && exec "$@"', str(self.repository)]
        cluster.add_image(self.flow_image, entrypoint=copy, env=self.env)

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
        env = self.env | self.operator_env | {"HOME": str(self.folder / "operator")}
        env["PREFECT_API_URL"] = self.server.url
        done = subprocess.run(
            [BIN / program, *words], env=env, cwd=self.repository, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def push_image(self, name=None):
        """The digest for each date. A new day may begin before the run does."""
        days = [datetime.now(UTC).date() + timedelta(days) for days in (0, 1)]
        return {day: self.registry.push(f"{name or self.image}:{day}") for day in days}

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

    def workloads(self):
        return self.cluster.list(self.kind, labels.SITE)


class OnGoogle(Installation):
    """GKE as xpk makes it, Cloud Storage, and SQLite on a volume."""

    kind, pool, accelerator, images = "JobSet", "tpu", "v5p-8", "gcr.io/ml-nightly"

    def __init__(self, *common, gcs, google_key):
        super().__init__(*common)
        self.gcs, self.blocks, self.history = gcs, {"google": google_key}, self.folder / "history.db"
        self.store = SqliteStore(self.history)

    def write_the_rest(self):
        """Write the repository's other files, and return the site's fields."""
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
        share_with_flow_pods(self.repository, self.folder)
        here = {"kind": "gke", "project": "ml-nightly", "location": "us-east5", "name": "nightly"}
        here |= {"in_cluster": True, "namespace": self.cluster.namespace}
        gpus = here | {"legacy_gpu_layout": True}
        return {
            "output": self.gcs.bucket("ml-nightly"),
            "history": {"kind": "sqlite", "path": str(self.history)},
            "targets": {"cluster": here, "two-slices": here | {"capacity": 8}, "a3": gpus, "a3plus": gpus},
            "gcp_credentials": "google",
            "endpoints": self.registry.endpoints | {"storage.googleapis.com": self.gcs.url},
        }

    def prepare_cluster(self):
        super().prepare_cluster()
        self.cluster.add_nodes("n2-standard-8-1", 2)
        self.cluster.add_nodes("v5p-8", 4)

    def query(self, statement):
        with closing(sqlite3.connect(self.history)) as database:
            return database.execute(statement.format(table="results")).fetchall()

    def read(self, url):
        """Return a log, joined from its parts."""
        bucket, _, key = url.removeprefix("gs://").partition("/")
        return b"".join(self.gcs.read_all(bucket, prefix=f"{key}/").values()).decode()


class OnOwnHardware(Installation):
    """What `init --target kubernetes` writes, with S3 and PostgreSQL. Nothing of Google's is there."""

    kind, pool, accelerator, images = "Job", "kubernetes", "mi300x-4", "registry.example/ml-nightly"

    def __init__(self, *common, s3, postgres):
        super().__init__(*common)
        self.s3, self._postgres, self.blocks = s3, postgres, {"history-url": postgres.database()}
        self.operator_env = s3.env | {"KUBECONFIG": str(self.cluster.kubeconfig_file)}
        self.store = PostgresStore("HISTORY_URL", lambda _: self.blocks["history-url"])

    def write_the_rest(self):
        self.command("seatrial", "init", "--target", "kubernetes")
        here = {"kind": "kubernetes", "namespace": self.cluster.namespace}
        here["pod_secrets"] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"]
        gpus = {
            "name": self.accelerator,
            "chips": 4,
            "resource": "amd.com/gpu",
            "node_selector": {"gpu": "mi300x"},
        }
        return {
            "output": f"{self.s3.bucket()}/seatrial",
            "history": {"kind": "postgres", "secret": "HISTORY_URL"},
            "secrets": {"HISTORY_URL": "history-url"},
            "accelerators": [gpus],
            "targets": {"cluster": here, "two-slices": here | {"capacity": 8}, "local": {"kind": "local"}},
            "endpoints": {"registry.example": self.registry.endpoints["registry.example"]},
        }

    def prepare_cluster(self):
        super().prepare_cluster()
        self.cluster.create(
            {"kind": "Secret", "metadata": {"name": "seatrial-env"}, "stringData": self.s3.env}
        )
        for _ in range(2):
            self.cluster.add_node({})
            self.cluster.add_node({"amd.com/gpu": "8"}, {"gpu": "mi300x"})

    def query(self, statement):
        statement = statement.format(table="seatrial_results")
        return list(map(tuple, self._postgres.query(statement, self.blocks["history-url"])))

    def read(self, url):
        with patch.dict(os.environ, self.s3.env):
            return b"".join(parts.chunks(url)).decode()
