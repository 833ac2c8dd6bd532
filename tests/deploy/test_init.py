import asyncio
import json
import re
import subprocess
import sys
import tomllib
from importlib.metadata import PathDistribution, version
from pathlib import Path

import pytest
import yaml

from seatrial import Site
from seatrial.cli import main
from seatrial.deploy import starter
from seatrial.deploy.project import pool_type, read_project
from seatrial.site.block import load_site
from tests.cli.helpers import finish, start
from tests.programs import program

ROOT = Path(__file__).parents[2]
GIT = {"vcs_info": {"vcs": "git", "commit_id": "abc123", "requested_revision": "main"}}


@pytest.fixture
def init(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(starter, "distribution", lambda name: PathDistribution(tmp_path))

    def call(folder, record={"url": "https://example.com/s.git"} | GIT, target="gke"):
        if record:
            (tmp_path / "direct_url.json").write_text(json.dumps(record))
        with pytest.raises(SystemExit) as exit:
            main(["init", str(folder), *(["--target", target] if target else [])])
        return exit.value.code, *capfd.readouterr()

    return call


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {str(path.relative_to(folder)): path.read_text() for path in files}


@pytest.mark.slow
def test_the_new_repository_runs_at_once(init, tmp_path, prefect_url):
    folder = tmp_path / "Vision Team"
    assert init(folder)[0] == 0
    assert "parameters: {site: vision-team}" in (folder / "prefect.yaml").read_text()
    assert contents(folder / "deployments").keys() == contents(ROOT / "deployments").keys()
    ended = finish(start(folder, "run", "smoke", "--json", PREFECT_API_URL=prefect_url))
    assert ended["status"] == 0, ended
    assert json.loads(ended["out"])["tests"][0]["metrics"] == {"loss": 1}


@pytest.mark.parametrize(
    ("target", "pools", "extra"),
    [("gke", ["tpu", "gpu"], ""), ("kubernetes", ["kubernetes"], "[s3]"), ("slurm", ["slurm"], "")],
)
def test_a_target_gets_its_site_and_only_the_files_that_it_needs(
    init, tmp_path, monkeypatch, target, pools, extra
):
    status, out, err = init(folder := tmp_path / "team", target=target)
    assert (status, err, "docker" in out) == (0, "", target != "slurm")
    written = contents(folder)
    monkeypatch.chdir(folder)
    project = read_project(asyncio.run(load_site("blocks/prod.py")))
    assert [each.kind for each in project.site.targets.values()] == ["local", target]
    assert (list(project.pools), {entry.pool for entry in project.entries}) == (pools, {pools[0]})
    assert f"seatrial{extra} @ git+" in written["pyproject.toml"]
    if target == "slurm":
        deployed = [name for name in written if name.startswith(("deployments/", ".docker"))]
        assert sorted(deployed) == ["deployments/automations.yaml", "deployments/work-pools.yaml"]
        assert project.warnings == []
    else:
        assert f"workPool: {pools[0]}\n" in written["deployments/worker-values.yaml"]
    del written["requirements.lock"]
    assert bool(re.search(r"(?i)google|gke|gs://|bigquery|\btpu", str(written))) == (target == "gke")


def test_the_default_fits_one_machine_and_warns_of_nothing(init, tmp_path, monkeypatch):
    status, out, err = init(folder := tmp_path / "team", {"url": "file:///code/s"}, target=None)
    assert (status, err, "docker" in out.lower()) == (0, "", False)
    monkeypatch.chdir(folder)
    project = read_project(asyncio.run(load_site("blocks/prod.py")))
    assert (list(project.site.targets), project.warnings) == (["local"], [])
    assert {name: pool_type(template) for name, template in project.pools.items()} == {"local": "process"}


def test_an_unknown_target_is_refused(init, tmp_path):
    status, _, err = init(tmp_path / "team", target="eks")
    assert status == 2 and "kubernetes" in err and not (tmp_path / "team").exists()


def test_the_image_is_built_on_the_tested_versions(init, tmp_path):
    init(folder := tmp_path / "team")
    pins = re.findall(r"(?m)^[^#].*", (folder / "requirements.lock").read_text())
    assert pins == re.findall(r"(?m)^[^#].*", (ROOT / "requirements.lock").read_text())
    assert f"prefect=={version('prefect')}" in pins
    installs = re.findall(r"pip install .*", (folder / "deployments/Dockerfile").read_text())
    assert installs and all("--constraint requirements.lock" in line for line in installs)


def test_the_workflow_passes_actionlint_and_names_no_secret(init, tmp_path):
    init(folder := tmp_path / "team")
    workflow = folder / ".github/workflows/seatrial.yml"
    subprocess.run([program("actionlint"), "-shellcheck", program("shellcheck"), workflow], check=True)
    assert "secrets." not in workflow.read_text() and "on: pull_request\n" in workflow.read_text()


def test_a_second_push_does_not_kill_a_run_that_holds_hardware():
    workflow = starter.files("team", "file:///unused", "local")[starter.WORKFLOW_PATH]
    assert yaml.safe_load(workflow)["concurrency"]["cancel-in-progress"] is False


def test_it_overwrites_nothing(init, tmp_path):
    init(folder := tmp_path / "team")
    for name in contents(folder):
        (folder / name).write_text("mine")
    (folder / "README.md").unlink()
    status, out, _ = init(folder)
    assert (status, out.count("created")) == (0, 1)
    assert [name for name, text in contents(folder).items() if text != "mine"] == ["README.md"]


@pytest.mark.parametrize(
    ("record", "source"),
    [
        ({"url": "https://me:p@ss@example.com/s.git"} | GIT, "git+https://example.com/s.git@abc123"),
        ({"url": "https://token@example.com:8/s.whl?signature=x"}, "https://example.com:8/s.whl"),
        (
            {"url": "ssh://git:secret@example.com/s", "subdirectory": "a"} | GIT,
            "git+ssh://git@example.com/s@abc123#subdirectory=a",
        ),
        ({"url": "file:///my%20code/s", "dir_info": {"editable": True}}, "file:///my%20code/s"),
        ({"url": "file:///code/s"} | GIT, "git+file:///code/s@abc123"),
    ],
)
def test_it_depends_on_seatrial_by_its_address_without_credentials(init, tmp_path, record, source):
    _, out, err = init(tmp_path / "team", record)
    pyproject = tomllib.loads((tmp_path / "team/pyproject.toml").read_text())
    assert pyproject["project"]["dependencies"] == [f"seatrial @ {source}"]
    assert ("cannot reach" in err) == ("file:" in source)
    assert ("--ssh default" in err, "--secret id=netrc" in out) == ("ssh:" in source, "https:" in source)


def test_an_unknown_origin_is_refused_before_anything_is_written(init, tmp_path):
    status, _, err = init(tmp_path / "team", None)
    assert status == 2 and "install it from a git URL" in err
    assert not (tmp_path / "team").exists()


def test_a_file_is_no_folder(init, tmp_path):
    (tmp_path / "file").touch()
    status, _, err = init(tmp_path / "file")
    assert status == 2 and "choose another folder" in err


@pytest.mark.parametrize("folder", ["2024", "日本", "embedded", "a" * 39 + "-b", '"; x', "/"])
def test_any_folder_gives_a_site_that_can_be_deployed(folder):
    assert Site(name=starter.site_name(Path(folder))).name != "embedded"


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_wheel_starts_a_repository_that_installs_and_runs(tmp_path):
    def run(*command, cwd=tmp_path):
        subprocess.run(command, cwd=cwd, check=True)

    uv = [sys.executable, "-m", "uv", "--quiet"]
    run(*uv, "build", "--wheel", "--out-dir", tmp_path, ROOT)
    [wheel] = tmp_path.glob("*.whl")
    run(*uv, "venv", "--python", sys.executable, "venv")
    run(*uv, "pip", "install", "--compile-bytecode", "--python", "venv", wheel)
    run(tmp_path / "venv/bin/seatrial", "init", "team")
    assert wheel.as_uri() in (tmp_path / "team/pyproject.toml").read_text()
    run(*uv, "pip", "install", "--python", "venv", "--constraint", "team/requirements.lock", "./team")
    run(tmp_path / "venv/bin/seatrial", "run", "smoke", cwd=tmp_path / "team")
