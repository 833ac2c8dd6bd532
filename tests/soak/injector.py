"""Follows the ledger: gives each attempt its fate, and brings each fault when its turn has come."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx

from seatrial.backends.kubernetes.manifests.labels import WORKLOAD
from tests.helpers import wait_for
from tests.soak.plan import GKE, LASTING, LIMIT

# The exit code, and the last words.
ENDINGS = {
    "exit": (3, "ValueError: the shapes do not match"),
    "one host": (4, "AssertionError: the shards differ"),
    "hardware": (1, "RuntimeError: CUDA error: uncorrectable ECC error encountered"),
}
QUEUE_SECONDS = 6


class Injector(ThreadPoolExecutor):
    """What takes long is done in a thread, while the night goes on."""

    def __init__(self, stage, runs):
        super().__init__(8)
        self._stage, self._cluster, self._ledger, self._runs = stage, stage.cluster, stage.ledger, runs
        self._faults, self._fates = list(stage.plan.faults), {}
        self._ordered, self._hit, self._busy, self._rules, self._seen = set(), set(), [], [], set()
        self._held, self._controller = set(), threading.Lock()

    def step(self):
        for future in [future for future in self._busy if future.done()]:
            self._busy.remove(future)
            future.result()
        for fault in [fault for fault in self._faults if self._is_due(fault)]:
            self._faults.remove(fault)
            self._inject(fault)
        for rule in [rule for rule in self._rules if rule.hits]:
            self._rules.remove(rule)
            self._ledger.note("fault", kind="lose kubernetes", of=f"{rule.method} {rule.path}")
        self._note_jobsets_without_nodes()
        self._note_hardware_that_went()
        for attempt in self._ledger.attempts.values():
            run = self._runs[attempt.case.suite]
            # Workloads are kept alive for a cancel, or the run could end before it is heard.
            if attempt.name in self._ordered or not attempt.all_started or run.cancelling:
                continue
            if time.time() > attempt.at + attempt.case.seconds:
                self._ordered.add(attempt.name)
                if not [
                    line
                    for line in self._ledger.find("ended", suite=run.suite.name)
                    if line["at"] > attempt.at
                ]:
                    self._give_fate(attempt, run)

    def _is_due(self, fault):
        if self._ledger.progress(fault.what, fault.suite) < fault.count:
            return False
        if not fault.suite:
            return not (fault.kind == "kill slurmctld" and self._controller.locked())
        # Each process takes one blow at most, and only once it is at work.
        process = self._runs[fault.suite].process
        its = [attempt for attempt in self._ledger.attempts.values() if attempt.case.suite == fault.suite]
        return process and process["pid"] not in self._hit and any(it.at > process["at"] for it in its)

    def _inject(self, fault):
        kind, stage = fault.kind, self._stage
        if fault.suite:
            self._strike(fault)
        elif kind == "lose kubernetes":
            for method in ("POST", "DELETE"):
                self._rules += [
                    self._cluster.proxy.lose_reply(method=method, path=it) for it in ("/jobsets", "/jobs\\b")
                ]
        elif kind.startswith("lose"):
            stage.apis[kind.removeprefix("lose ")].lose_replies()
        elif kind == "bigquery outage":
            stage.bigquery.go_down()
        else:
            self._ledger.note("fault", kind=kind)
            acts = {"restart prefect": self._restart_prefect, "full queue": self._fill_queue}
            acts["kill slurmctld"] = self._kill_controller
            self._start(acts.get(kind, self._cluster.restart_api_server))

    def _strike(self, fault):
        kind, run = fault.kind, self._runs[fault.suite]
        if not (process := run.process):  # it has just ended, so the next one takes the blow
            self._faults.append(fault)
            return
        self._hit.add(process["pid"])
        if kind == "cancel run":
            run.cancel()
            return
        self._ledger.note("fault", kind=kind, suite=run.suite.name)
        if kind == "evict":
            self._start(self._evict, process["pod"])
        elif run.suite.in_pod:
            self._cluster.oom_kill(process["pod"])
        else:
            with suppress(ProcessLookupError):
                os.kill(process["pid"], signal.SIGKILL)

    def _give_fate(self, attempt, run):
        case, pick = attempt.case, self._stage.plan.random
        fates = self._fates.setdefault(case.id, [fate for fate in case.fates if fate != "stock-out"])
        fate = "pass" if not fates else fates[0] if fates[0] in LASTING else fates.pop(0)
        self._ledger.note("fate", test=case.id, name=attempt.name, fate=fate)
        if fate == "cancel":
            run.to_cancel.add(case.id)
        elif fate in ("preempt", "oom"):
            self._start(self._break_hardware, attempt, fate, pick.randrange(case.hosts))
        elif fate in ("preempt job", "node down"):
            self._start(self._take_node, attempt, fate, pick.choice(attempt.starts)["node"])
        elif fate not in (*LASTING, "stay"):
            # No two attempts have the same loss, so one cannot be given another's.
            loss = round(LIMIT + (1 if fate == "threshold" else -1) * (0.1 + len(self._ordered) / 1000), 3)
            culprit = pick.randrange(case.hosts)
            for host in range(case.hosts):
                spared = fate not in ENDINGS or (fate != "exit" and host != culprit)
                code, words = (0, "done") if spared else ENDINGS[fate]
                draft = self._stage.orders / "draft"
                draft.write_text(f"{code} {'null' if host or fate == 'no metric' else loss} {words}\n")
                draft.replace(self._stage.orders / f"{attempt.name}.{host}")

    def _break_hardware(self, attempt, fate, host):
        test, vms = attempt.case.id, self._stage.vms
        with suppress(LookupError):  # a cancel has just deleted it
            if attempt.case.target in GKE:
                its = [run for run in self._cluster.runs if run.env.get("SEATRIAL_RUN_NAME") == attempt.name]
                (self._cluster.oom_kill if fate == "oom" else self._cluster.preempt)(its[host].pod)
            elif attempt.case.target == "tpu":
                vms.tpu.preempt([name for name in list(vms.tpu.queued) if name.startswith(test)][-1])
            else:
                vms.compute.become(
                    [it for it in list(vms.compute.instances) if it.startswith(test)][-1], "TERMINATED"
                )

    def _take_node(self, attempt, fate, node):
        """Each job has its nodes to itself, so no other is hit."""
        slurm = self._stage.slurm
        with self._controller:
            if slurm.run("squeue", "-h", "-t", "running", "-w", node, "-o", "%j").startswith(attempt.case.id):
                (slurm.set_down if fate == "node down" else slurm.preempt)(node)

    def _kill_controller(self):
        slurm = self._stage.slurm
        with self._controller:
            slurm.kill("slurmctld")
            time.sleep(QUEUE_SECONDS)
            slurm.start_controller()
            wait_for(lambda: slurm.run("sinfo", "-h", check=False), "the controller")

    def _note_jobsets_without_nodes(self):
        for name in self._cluster.watcher.seen["JobSet"].copy().keys() - self._seen:
            self._seen.add(name)
            if (case := self._stage.plan.cases.get(name.partition("-")[0])) and "no stock" in case.fates:
                self._ledger.note("fault", kind="no stock", test=case.id)

    def _note_hardware_that_went(self):
        """Note when each workload of a suite with `keep` ceases to hold anything."""
        stage, cases = self._stage, self._stage.plan.cases
        running = [it for it in self._cluster.agent.containers() if it.process]
        held = {it.pod.object["metadata"].get("labels", {}).get(WORKLOAD, "") for it in running}
        held |= {*list(stage.vms.tpu.queued), *list(stage.vms.compute.instances)}
        held |= {path.name for path in stage.folder.glob("home/local/*/*")}
        held |= {path.name for path in stage.folder.glob("slurm/*/t*") if not (path / "notes/ended").exists()}
        for name in self._held - held:
            if (case := cases.get(name.partition("-")[0])) and stage.plan.suites[case.suite].keeps:
                self._ledger.note("gone", test=case.id, workload=name)
        self._held = held

    def _evict(self, pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        for _ in range(300):
            with suppress(httpx.HTTPError):  # the API server is restarting
                return self._cluster.request("POST", "Pod", f"{pod}/eviction", json=eviction)
            time.sleep(0.2)
        raise AssertionError(f"could not evict {pod}")

    def _restart_prefect(self):
        server = self._stage.installation.server
        server.kill()
        server.start()
        server.wait_until_ready()

    def _fill_queue(self):
        self._cluster.hold()
        time.sleep(QUEUE_SECONDS)
        self._cluster.admit()

    def _start(self, *work):
        self._busy.append(self.submit(*work))
