"""A plan's site and suites, deployed beside those of an installation, with a cloud of their own."""

import json
import shutil
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from prefect.client.schemas.actions import DeploymentUpdate, WorkPoolCreate
from prefect.workers.process import ProcessWorker

from seatrial.backends.kubernetes.manifests.labels import SITE
from tests.deployed.installation import BIN, ROOT, share_with_flow_pods, shipped
from tests.deployed.servers import PREFECT, Process
from tests.engine.running import processes_of
from tests.helpers import wait_for
from tests.soak.cloud import FaultyBigQuery, FaultyStorage, FaultyVms
from tests.soak.ledger import Ledger
from tests.soak.plan import GKE, HARDWARE, LIMIT
from tests.standins.cluster.api import name_of
from tests.standins.slurm import KEY
from tests.standins.vms.fixtures import Vms

HERE = Path(__file__).parent
POOL, IMAGE = "processes", "gcr.io/ml-nightly/soak:1"
CLOCKS = {"timeout": "timeout", "stall": "stall_timeout", "no stock": "queue_timeout"}
SHORT_CLOCK = "PT5S"
NO_SUCH_NODES = "v6e-4"


@contextmanager
def prepared(installation):
    """Adds what all soaks share: nodes, an image and a process worker."""
    template = ProcessWorker.get_default_base_job_template()
    installation.client.create_work_pool(
        WorkPoolCreate(name=POOL, type="process", base_job_template=template)
    )
    env = installation.env | {"HOME": str(installation.folder / POOL), "PREFECT_WORKER_QUERY_SECONDS": "1"}
    env |= {"PREFECT_API_URL": installation.server.url, "PREFECT_CLIENT_MAX_RETRIES": "10"}
    argv = [*PREFECT, "worker", "start", "--pool", POOL]
    worker = Process(argv, env, installation.folder, installation.folder / f"{POOL}-worker.log")
    try:
        for accelerator, count in {"v4-8": 12, "v4-16": 4, "v5litepod-4": 8}.items():
            installation.cluster.add_nodes(accelerator, count)
        installation.cluster.add_image(IMAGE)
        installation.registry.push(IMAGE)
        yield installation
    finally:
        worker.kill()


class Stage(ExitStack):
    def __init__(self, installation, emulator, slurm, folder, plan, sabotage):
        super().__init__()
        self.slurm = slurm
        self.installation, self.cluster, self.client = installation, installation.cluster, installation.client
        self.folder, self.plan, self._emulator, self._sabotage = folder, plan, emulator, sabotage
        self.site, self.repository = f"soak-{uuid4().hex[:6]}", folder / "repository"

    def __enter__(self):
        with ExitStack() as on_error:
            on_error.push(self)
            self.ledger = Ledger(self.folder / "ledger", self.plan)
            self.vms = Vms(self.folder, self)
            self.orders = self.vms.folder("orders")
            self.apis = {api: FaultyVms(self, api) for api in ("tpu", "compute")}
            self.bigquery = self.enter_context(FaultyBigQuery(self.vms.tokens, self._emulator, self.ledger))
            self.apis["bigquery"] = self.bigquery
            self.output = str(self.folder / "output")
            if self.plan.in_bucket:
                self.output = self.installation.gcs.bucket(self.site)
                self.apis["storage"] = self.enter_context(FaultyStorage(self.installation.gcs, self.ledger))
            (key := self.folder / "google-key.json").write_text(json.dumps(self.vms.tokens.key))
            self.env = {
                "GOOGLE_APPLICATION_CREDENTIALS": str(key),
                "SEATRIAL_HOME": str(self.folder / "home"),
                KEY: self.slurm.key,
            }
            self.callback(self._clear)
            self._write_repository()
            self._deploy()
            on_error.pop_all()
        return self

    def _write_repository(self):
        shutil.copytree(HERE / "repository", self.repository)
        for name in ("deployments", "flows/upkeep"):
            shutil.copytree(ROOT / name, self.repository / name)
        variables = {"image": f"registry.example/flows/{self.site}", "namespace": self.cluster.namespace}
        (self.repository / "deployments/job-variables.yaml").write_text(json.dumps(variables))
        self.installation.registry.push(variables["image"])
        share_with_flow_pods(self.repository, self.folder.parent)  # the same for every soak, as the pools are
        copy = ["sh", "-c", 'cp -R "$0"/* . && exec "$@"', str(self.repository)]
        self.cluster.add_image(variables["image"], entrypoint=copy, env=self.installation.env | self.env)
        suites = [
            {
                "name": name,
                "max_parallel": suite.max_parallel,
                "tests": list(map(self._test, self.plan.of(name))),
            }
            for name, suite in self.plan.suites.items()
        ]
        plan = {"suites": suites, "ledger": str(self.ledger.file), "limit": LIMIT, "sabotage": self._sabotage}
        (self.repository / "plan.json").write_text(json.dumps(plan))
        gke = {"kind": "gke", "project": "sample", "location": "us-east5", "name": "soak", "in_cluster": True}
        gke["namespace"] = self.cluster.namespace
        targets = {"local": {"kind": "local"}, "jobset": gke, "shared": gke | {"capacity": 16}}
        targets |= {"job": gke | {"jobset": False, "queue": None}}
        targets |= {"tpu": self.vms.tpu_target().model_dump(mode="json")}
        targets |= {"gpu": self.vms.gpu_target().model_dump(mode="json")}
        slurm = self.slurm.target(self.folder / "slurm", sbatch=["--exclusive"])
        targets |= {"slurm": slurm.model_dump(mode="json")}
        endpoints = self.installation.registry.endpoints | self.vms.endpoints
        endpoints |= {"storage.googleapis.com": self.installation.gcs.url}
        site = {
            "name": self.site,
            "output": self.output,
            "history": {"kind": "bigquery", "project": "sample", "dataset": self.bigquery.dataset},
            "targets": targets,
            "endpoints": endpoints | {"bigquery.googleapis.com": self.bigquery.url},
            "janitor_grace": "PT1S",
        }
        (self.repository / "site_file.py").write_text(f"from seatrial import Site\nsite = Site(**{site!r})")

    def _test(self, case):
        accelerator, on_gke = HARDWARE[case.target][case.hosts - 1], case.target in GKE
        return {
            "id": case.id,
            "name": case.id,
            "target": case.target,
            "accelerator": NO_SUCH_NODES if on_gke and "no stock" in case.fates else accelerator,
            "replicas": 1 if accelerator else case.hosts,
            "image": IMAGE if on_gke else None,
            "run": (HERE / "workload.sh").read_text(),
            "env": {"DESK": str(self.folder), "TEST": case.id, "STEPS": case.steps or ""},
            "steps": case.steps,
            "options": {"kind": "gke", "max_restarts": 1} if case.steps == "interrupted_once" else None,
            "after": case.after,
            "needs": case.needs,
        } | {CLOCKS[fate]: SHORT_CLOCK for fate in case.fates if fate in CLOCKS}

    def _deploy(self):
        cluster = self.cluster
        cluster.url_for_pods, cluster.max_grace = cluster.proxy.url, None
        kubeconfig = cluster.plane.kubeconfig(
            cluster.proxy.url, cluster.token_for("seatrial-flow"), cluster.namespace
        )
        (file := self.folder / "kubeconfig").write_text(json.dumps(kubeconfig))
        self.env["KUBECONFIG"] = str(file)
        done = self.seatrial("deploy")
        assert done.returncode == 0, done.stdout + done.stderr
        # The janitor makes one pass, at the end, whatever the time of day.
        janitor = self.client.read_deployment_by_name(f"seatrial-janitor/{self.site}")
        self.client.update_deployment_schedule(janitor.id, janitor.schedules[0].id, active=False)
        env = shipped("work-pools")["tpu"]["job_configuration"]["env"] | self.env
        self.deployments = {}
        for name, suite in self.plan.suites.items():
            self.deployments[name] = id = self.client.read_deployment_by_name(f"{name}/{self.site}").id
            if not suite.in_pod:
                variables = {"working_dir": str(self.repository), "env": env}
                update = DeploymentUpdate(
                    work_pool_name=POOL, job_variables=variables, path=str(self.repository)
                )
                self.client.update_deployment(id, update)
            if suite.doomed:  # without its tags, no automation brings it back
                self.client.update_deployment(id, DeploymentUpdate(tags=[]))

    def seatrial(self, *words):
        env = self.installation.env | self.env | {"PREFECT_API_URL": self.installation.server.url}
        argv = [BIN / "seatrial", *words, "--site", "site_file.py"]
        env["HOME"] = str(self.folder)
        return subprocess.run(argv, env=env, cwd=self.repository, capture_output=True, text=True)

    def documents(self, pattern):
        """Each JSON file of the output that fits a pattern, by its path."""
        if self.plan.in_bucket:
            found = self.installation.gcs.read_all(self.site, suffix=pattern.rpartition("*")[2])
            return {Path(name): json.loads(data) for name, data in found.items() if Path(name).match(pattern)}
        return {file: json.loads(file.read_text()) for file in Path(self.output).glob(pattern)}

    def left(self):
        """All that exists on any backend, as the cluster, the stand-ins and the kernel have it."""
        kinds = ("JobSet", "Job", "Pod", "Service", "Secret")
        found = [
            f"{kind} {name_of(it)}" for kind in kinds for it in self.cluster.list(kind, f"{SITE}={self.site}")
        ]
        found += [f"TPU {name}" for name in list(self.vms.tpu.queued)]
        found += [f"GPU {name}" for name in list(self.vms.compute.instances)]
        found += [f"Slurm job {name}" for name in self.slurm.jobs() if self.site in name]
        found += [f"Slurm folder {path.name}" for path in self.folder.glob("slurm/*/*")]
        found += [f"local {path.name}" for path in self.folder.glob("home/local/*/*")]
        return found + [
            f"process of {process.info['environ'].get('TEST')}" for process in processes_of(self.folder)
        ]

    def left_for_good(self):
        """Kubernetes takes a moment to collect what a deleted object owned."""
        with suppress(AssertionError):
            wait_for(
                lambda: not [it for it in self.left() if not it.startswith(("TPU", "GPU"))], "nothing", 45
            )
        return self.left()

    def _clear(self):
        self.cluster.url_for_pods = self.cluster.url
        self.cluster.proxy.clear()
        self.cluster.proxy.rules.clear()
        self.cluster.proxy.requests.clear()
        self.cluster.admit()
        self.slurm.run("scancel", "--me")
        for automation in self.installation.automations():
            if self.site in automation["name"]:
                self.client.delete_automation(automation["id"])
        for kind in ("JobSet", "Job"):
            for thing in self.cluster.list(kind, f"{SITE}={self.site}"):
                self.cluster.delete(kind, name_of(thing))
