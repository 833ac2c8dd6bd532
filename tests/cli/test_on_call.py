"""From a failure to a tried fix, with the real command."""

import json
import os
import re
import time
from datetime import UTC, datetime
from pathlib import Path
from unittest.mock import AsyncMock, Mock

import pytest

from seatrial import Test
from seatrial.backends.base import Resource
from seatrial.backends.kubernetes.manifests.labels import SITE
from seatrial.backends.local.backend import LocalBackend
from tests.backends.contract import enter
from tests.backends.gke.on_cluster import target_on
from tests.cli.helpers import finish, start, strict_json, write_suite
from tests.engine.running import processes_of, subflows
from tests.helpers import wait_for, workload_of

IMAGE = "gcr.io/sample/trainer:1"


class Desk:
    """A repository whose site has one target, and a person at its command line."""

    def __init__(self, request, kind):
        self.folder, self._get = request.getfixturevalue("tmp_path"), request.getfixturevalue
        self.env, self.person_env = {"PREFECT_API_URL": self._get("prefect_url")}, None
        self.site = {"name": "desk", "output": str(self.folder / "output"), "janitor_grace": "PT0.001S"}
        self.vms, self.cluster, self.fields = None, None, {"target": "there"}
        if kind == "local":
            target = {"kind": "local"}
        else:
            self.vms = self._get("vms")  # for Google's credentials, too
            target = self._on_cluster(kind) if kind in ("jobset", "job") else self._on_vms(kind)
        self.site["targets"] = {"there": target | {"capacity": 8}}
        (self.folder / "site_file.py").write_text(f"from seatrial import Site\nsite = Site(**{self.site!r})")

    def _on_cluster(self, kind):
        self.cluster, registry = self._get("cluster"), self._get("registry")
        self.cluster.add_nodes("v4-8", 3)
        self.cluster.add_image(IMAGE)
        registry.push(IMAGE)
        self.site["endpoints"], self.env["KUBECONFIG"] = registry.endpoints, str(self.cluster.kubeconfig_file)
        self.fields |= {"accelerator": "v4-8", "image": IMAGE}
        self.person_env = self.cluster.kubectl_env("gke_sample_us-central2_sample")
        return target_on(
            self.cluster, **{"jobset": False, "queue": None} if kind == "job" else {}
        ).model_dump(mode="json")

    def _on_vms(self, kind):
        self.site["endpoints"] = self.vms.endpoints
        self.fields["accelerator"] = "v4-8" if kind == "tpu" else "l4-1"
        return (self.vms.tpu_target() if kind == "tpu" else self.vms.gpu_target()).model_dump(mode="json")

    def start(self, *words, **env):
        return start(self.folder, *words, "--site", "site_file.py", **self.env | env)

    def call(self, *words, status=0, **env):
        ended = finish(self.start(*words, **env))
        assert ended["status"] == status, ended
        return ended["out"]

    def states(self):
        return {row["id"]: row["state"] for row in strict_json(self.call("status", "--json"))}

    def left(self):
        kinds = ("JobSet", "Job", "Pod", "ConfigMap") if self.cluster else ()
        found = [it["metadata"]["name"] for kind in kinds for it in self.cluster.list(kind, f"{SITE}=desk")]
        found += self.vms.left() if self.vms else []
        found += [*self.folder.glob("home/local/*/*"), *self.folder.glob("output/records/kept/*/*")]
        return found + processes_of(self.folder)


@pytest.mark.parametrize("kind", ["jobset", "job", "tpu", "gpu", "local"])
@pytest.mark.slow
def test_a_failure_is_kept_entered_patched_and_passes(request, kind, tmp_path):
    desk = Desk(request, kind)
    (notes := tmp_path / "notes").mkdir()
    notes.chmod(0o777)
    (tree := tmp_path / "tree").mkdir()
    suite = f"""
        yield Test(name="convert", id="convert", run="echo ran >> {notes}/convert", **{desk.fields})
        script = 'echo "$SEATRIAL_NEEDS" >> {notes}/needs; echo clue > "$HOME/clue"; bash train.sh'
        yield Test(name="train", id="train", needs=["convert"], run=script, **{desk.fields})
    """
    write_suite(tmp_path, suite)
    desk.env["HOME"] = str(tmp_path)
    out = desk.call("run", "sample", "--keep", "30m", status=1)
    night = desk.call("history", "--json")
    record = {file: file.read_bytes() for file in (tmp_path / "output").glob("sample/*.result.json")}
    assert desk.states() == {"train": "kept"}
    line = re.search(r"To enter it:\n +(.*)", out)[1]
    assert line.startswith({"job": "kubectl exec ", "tpu": "ssh ", "gpu": "ssh ", "loc": "env "}[kind[:3]])
    assert enter(line, 'cat "$HOME/clue"', desk.person_env or os.environ | desk.env).endswith("clue\n")
    assert strict_json(desk.call("janitor", "--json"))["removed"] == []

    (tree / "train.sh").write_text("echo patched")
    [test] = strict_json(desk.call("run", "sample", "--failed", "--workdir", "tree", "--json"))["tests"]
    assert (test["id"], test["verdict"], test["trial"]) == ("train", "passed", True)
    assert (notes / "convert").read_text() == "ran\n"
    assert (notes / "needs").read_text().split() == [test["reused"]["convert"]["output"]] * 2
    assert [it for it in strict_json(desk.call("history", "--json")) if not it["trial"]] == strict_json(night)
    assert record == {file: file.read_bytes() for file in record}
    desk.call("cancel", "train")
    wait_for(lambda: not desk.left(), "nothing to be left")
    assert not list(Path(os.environ["XDG_STATE_HOME"]).glob("seatrial/ssh/train-*"))


@pytest.mark.parametrize("kind", ["jobset", "tpu", "gpu", "local"])
@pytest.mark.slow
def test_after_kill_9_kept_hardware_stays_until_its_expiry_and_no_longer(request, kind, tmp_path):
    desk = Desk(request, kind)
    suite = f"""
        yield Test(name="broken", id="broken", run="false", **{desk.fields})
        yield Test(name="long", id="long", run="touch {tmp_path}/began; sleep 600", **{desk.fields})
    """
    write_suite(tmp_path, suite)
    run = desk.start("run", "sample", "--keep", "40s")
    try:
        wait_for((tmp_path / "began").exists, "the long test to begin")
        [file] = wait_for(lambda: list(tmp_path.glob("output/sample/broken-*.result.json")), "the verdict")
    finally:
        run.kill()
        finish(run)
    until = datetime.fromisoformat(json.loads(file.read_text())["kept_until"])
    removed = strict_json(desk.call("janitor", "--json"))["removed"]
    if datetime.now(UTC) < until:  # unless this machine is very busy
        assert [each["name"].partition("-")[0] for each in removed] == ["long"]
        assert any("broken" in str(each) for each in desk.left())
    time.sleep(max(0, (until - datetime.now(UTC)).total_seconds()))
    if desk.cluster:
        wait_for(lambda: not processes_of(tmp_path), "the cluster to end it")
    desk.call("janitor")
    wait_for(lambda: not desk.left(), "nothing to be left")


@pytest.mark.slow
def test_live_tests_are_listed_followed_and_cancelled(request, prefect, seatrial, tmp_path):
    desk = Desk(request, "local")
    suite = """
        big = {"target": "there", "accelerator": "v4-16"}
        yield Test(name="first", id="first", run="echo one; until [ -e gate ]; do sleep 0.1; done; echo two", **big)
        yield Test(name="gate", id="gate", run="until [ -e began ]; do sleep 0.1; done", target="free")
        yield Test(name="second", id="second", run="sleep 600", after=["gate"], **big)
        yield Test(name="third", id="third", run="touch ran", after=["second"], **big)
    """
    write_suite(tmp_path, suite)
    with (tmp_path / "site_file.py").open("a") as file:
        file.write("\nfrom seatrial import Local\nsite.targets['free'] = Local()")
    site = ("--site", "site_file.py")

    def rows():
        return {row["id"]: row for row in strict_json(seatrial("status", "--json", *site)[1])}

    def states():
        return {id: row["state"] for id, row in rows().items()}

    run = desk.start("run", "sample", "--json")
    try:
        wait_for(lambda: states().get("first") == "running", "the first to run")
        (tmp_path / "began").touch()
        wait_for(lambda: "held by sample/first" in str(rows()["second"]["waiting_for"]), "the second to wait")
        assert (rows()["third"]["state"], rows()["third"]["waiting_for"]) == ("queued", "test second")
        assert ["there", "8", "8"] in [line.split() for line in seatrial("status", *site)[1].splitlines()]
        [published] = tmp_path.glob("output/records/live/desk/*.json")

        def shown():
            return {each.name: each.state_name for each in subflows(prefect, published.stem)}

        wait_for(lambda: shown()["second"] == "Queued", "Prefect to show the wait")
        assert shown()["first"] == "Running"
        following = desk.start("logs", "first", "-f", PREFECT_API_URL="http://127.0.0.1:9/api")
        assert following.stdout.readline() == "one\n"
        assert seatrial("cancel", "third", *site)[:2] == (0, "Cancelled sample/third.\n")
        (tmp_path / "gate").touch()
        assert finish(following) | {"err": ""} == {"status": 0, "out": "two\n", "err": ""}
        wait_for(
            lambda: shown()["second"] == "Running" and states() == {"second": "running"}, "the second to run"
        )
        assert seatrial("cancel", "sec*", *site)[0] == 0
    except BaseException:
        run.terminate()
        raise
    finally:
        ended = finish(run)
    verdicts = {test["id"]: test["verdict"] for test in strict_json(ended["out"])["tests"]}
    assert verdicts == {"first": "passed", "gate": "passed", "second": "cancelled", "third": "cancelled"}
    assert (shown()["second"], rows(), desk.left(), (tmp_path / "ran").exists()) == (
        "Cancelled",
        {},
        [],
        False,
    )
    assert seatrial("cancel", "first", *site)[0] == 2


def test_status_calls_no_flow_dead_while_the_output_cannot_be_read(seatrial, home, monkeypatch):
    resource = Resource.of(workload_of(Test(name="a", run="true"), f"{home}/"))
    monkeypatch.setattr(LocalBackend, "owned", AsyncMock(return_value=[resource]))
    monkeypatch.setattr("seatrial.storage.find", Mock(side_effect=OSError("denied")))
    status, out, _ = seatrial("status", "--json")
    assert (status, strict_json(out)[0]["waiting_for"]) == (1, "unknown, as its run's state cannot be read")


def test_status_reads_a_saved_site_from_its_file_while_prefect_is_down(tmp_path):
    (tmp_path / "blocks").mkdir()
    (tmp_path / "blocks/prod.py").write_text(
        "from seatrial import Site\nsite = Site(name='prod', secrets={'A': 'a'})"
    )
    ended = finish(start(tmp_path, "status", "--site", "prod", PREFECT_API_URL="http://127.0.0.1:9/api"))
    assert (ended["status"], "No test is live on the site 'prod'" in ended["out"]) == (0, True), ended


@pytest.mark.parametrize("command", [["status"], ["history"], ["logs", "a"]])
def test_reading_the_embedded_site_imports_nothing_heavy(tmp_path, command):
    ended = finish(start(tmp_path, *command, PYTHONPROFILEIMPORTTIME="1"))
    imported = {line.rpartition("|")[2].strip() for line in ended["err"].splitlines()}
    assert "seatrial.site.model" in imported
    assert not imported & {"prefect", "numpy", "httpx"}
