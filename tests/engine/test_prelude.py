"""The prelude, in real bash."""

import os
import shutil
import subprocess
import sys
import venv
from datetime import UTC, datetime
from pathlib import Path

import pytest

from seatrial import Accelerator, KubernetesCluster, Local, Test
from seatrial.engine.logs import LogWriter
from seatrial.engine.prelude import Reports, with_prelude
from seatrial.spec.events import Output
from seatrial.spec.masking import Masker
from seatrial.spec.workload import Workload
from seatrial.triage.diagnosis import examine

PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"


def bash(script, workdir=None, gpu=None, target=KubernetesCluster(), accelerators=(), **env):  # noqa: B008
    test = Test(name="a", run=script, accelerator=gpu).on(accelerators)
    test = with_prelude(Workload.model_construct(test=test, target=target, workdir=workdir)).test
    env = {"PATH": PATH, "SEATRIAL_HOST_INDEX": "0"} | test.env | env
    command = ["bash", "-euo", "pipefail", "-c", "--", test.run, "run"]
    done = subprocess.run(
        command, env=env, cwd=workdir, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False
    )
    reports = Reports()
    output, _ = reports.take("log", done.stdout, str)
    return done.returncode, output.decode(), reports


@pytest.mark.parametrize(
    ("script", "code", "output", "failed"),
    [
        ("echo a\ntest -e /missing\necho b", 1, "a\n", ("test -e /missing", 2)),
        ("f() {\n  grep -q x /dev/null\n}\nf", 1, "", ("grep -q x /dev/null", 2)),
        ("set -x\nfalse", 1, "+ false\n", ("false", 2)),
        ("trap 'echo bye' EXIT\nset +e\ncmp -s a b\nset -e\nx=$(false)", 1, "bye\n", ("x=$(false)", 5)),
        ("trap 'echo mine' ERR\nx=$(false; echo y)\nfalse", 1, "mine\n", ("false", None)),
        ("printf part; exit 3", 3, "part", ("exit 3", None)),
        ("#!/bin/bash\n(false) & wait; env | grep -c SEATRIAL_; echo $# $0", 0, "1\n0 run\n", None),
    ],
)
def test_a_script_runs_as_it_would_and_its_failed_command_is_reported(script, code, output, failed):
    status, printed, reports = bash(script)
    end = reports.scripts.get("log")
    assert (status, printed, end and (end.command, end.line)) == (code, output, failed)


@pytest.mark.parametrize(
    ("gpu", "nvidia_smi", "fields", "runs"),
    [
        ("h100-80gb-8", "echo NVIDIA A100-SXM4-80GB", {}, False),
        ("l4-1", "echo NVIDIA L40S", {}, False),
        ("b200-8", "echo NVIDIA GB200", {}, False),
        ("a100-80gb-1", "echo NVIDIA A100-SXM4-40GB", {}, False),
        ("a100-80gb-1", "echo NVIDIA A100 80GB PCIe", {}, True),
        ("h100-80gb-8", "echo NVIDIA H100 80GB HBM3", {}, True),
        ("h100-mega-80gb-8", "echo NVIDIA T400; echo NVIDIA H100 80GB HBM3", {}, True),
        ("t4-1", "echo Tesla T4; echo Tesla T4", {}, True),
        ("v100-1", "echo Tesla V100-SXM2-16GB", {}, True),
        ("gb300-4", "echo NVIDIA Graphics Device", {}, True),  # as an older driver names a new chip
        ("t4-1", "echo NVML library version: 535.1; exit 18", {}, True),
        ("t4-1", "echo NVIDIA L4", {"target": Local()}, True),
        ("t4-1", "echo NVIDIA L4", {"accelerators": [Accelerator(name="t4-1")]}, True),
    ],
)
def test_a_script_does_not_run_on_another_gpu_than_its_own(tmp_path, gpu, nvidia_smi, fields, runs):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{nvidia_smi}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    code, output, _ = bash("echo ran", gpu=gpu, PATH=f"{tmp_path}:{PATH}", **fields)
    if runs:
        assert (code, output) == (0, "ran\n")
    else:
        found = examine({"host-0": [output.encode()]}, code, None)
        assert (code, found.cause, found.blame, found.retry) == (1, "config", "infra", False)
        assert f"asks for {gpu}, and its host has {nvidia_smi[5:]};" in found.headline


def test_packages_are_listed_on_one_host_with_the_test_s_variables(tmp_path):
    (tmp_path / "Py_Test-0.7.1.dist-info").mkdir()
    (tmp_path / "pytest-0.1.dist-info").mkdir()
    packages = bash("python -c pass", PYTHONPATH=str(tmp_path))[2].packages
    assert (packages["py-test"], packages["pytest"]) == ("0.7.1", "0.1")
    assert packages["python"] == sys.version.split()[0]
    assert bash("python -c pass", SEATRIAL_HOST_INDEX="1")[2].packages == {}


@pytest.mark.parametrize(
    ("script", "version"),
    [
        ("$OWN -c pass", "0.1"),
        ("x=$($OWN -c pass 2>&1); [[ -z $x ]]", "0.1"),
        ("python -c pass; $OWN -c pass", f"0.1,{pytest.__version__}"),
        ("python -c pass; PYTHONPATH=src $OWN -c pass", None),
        ("python -c pass; $OWN/../python -I -c pass || :", None),
        ("PYTHONPATH=src:$PYTHONPATH $OWN -c pass", "0.1"),
        ("true", None),
    ],
)
def test_packages_are_those_of_the_python_that_ran(tmp_path, script, version):
    venv.create(tmp_path, symlinks=True)
    (next(tmp_path.glob("lib/*/site-packages")) / "pytest-0.1.dist-info").mkdir()
    status, _, reports = bash(script, OWN=f"{tmp_path}/bin/python")
    assert (status, reports.packages.get("pytest")) == (0, version)


def test_the_hook_hides_no_other_and_leaves_nothing(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('mine')")
    script = "python -c 'import sitecustomize, sys; print(sitecustomize.__file__, sys.path[1])'"
    (temporary := tmp_path / "tmp").mkdir()
    output = bash(script, PYTHONPATH=str(tmp_path), TMPDIR=str(temporary))[1]
    assert (output, list(temporary.iterdir())) == (f"mine\n{tmp_path}/sitecustomize.py {tmp_path}\n", [])


@pytest.mark.parametrize(
    ("value", "folder"),
    [
        ("${PYTHONPATH:-src}", "src"),
        ("${PYTHONPATH:-}:/opt", "."),
        ("/opt:${PYTHONPATH-}", "."),
        ("src${PYTHONPATH:+:$PYTHONPATH}", "src"),
    ],
)
def test_a_script_that_finds_no_pythonpath_imports_what_it_would(tmp_path, value, folder):
    for each in ("src", "bin"):
        (tmp_path / each).mkdir()
    for each in ("src", "."):
        (tmp_path / each / "model.py").write_text(f"print({each!r})")
    (tmp_path / "bin/train.py").write_text("import model")
    script = f"cd {tmp_path}; export PYTHONPATH={value}; python bin/train.py"
    assert bash(script)[:2] == (0, f"{folder}\n")


def test_a_segfault_has_a_stack():
    status, output, _ = bash("ulimit -c 0; python -c 'import ctypes; ctypes.string_at(0)'")
    assert (status, "in string_at" in output) == (139, True)


@pytest.mark.parametrize("folder", ["tree", "tree/src"])
@pytest.mark.parametrize(
    ("path", "is_hidden"), [(["installed"], True), (["own", "installed"], False), ([], False)]
)
def test_a_package_of_the_workdir_that_python_finds_elsewhere_is_reported(tmp_path, folder, path, is_hidden):
    places = {"own": tmp_path / folder, "installed": tmp_path / "site packages"}
    for place in places.values():
        (place / "trainer").mkdir(parents=True)
        (place / "trainer/__init__.py").write_text("raise SystemExit('it is not to be imported')")
    reports = bash("true", tmp_path / "tree", PYTHONPATH=":".join(str(places[each]) for each in path))[2]
    assert reports.elsewhere == ({"trainer": f"{places['installed']}/trainer"} if is_hidden else {})


@pytest.mark.parametrize("python", ["echo broken; exit 9", "sleep 600", None])
def test_a_python_that_is_broken_or_missing_does_not_fail_the_test(tmp_path, python):
    for program in ("bash", "timeout", "sleep"):
        (tmp_path / program).symlink_to(shutil.which(program))
    if python:
        (tmp_path / "python").write_text(f"#!/bin/sh\n{python}\n")
        (tmp_path / "python").chmod(0o755)
    assert bash("echo ran", PATH=str(tmp_path)) == (0, "ran\n", Reports())


def test_reports_are_kept_out_of_the_log_wherever_a_takeover_cuts_it(tmp_path):
    stream = b"a\x1eb s3\x1eseatrial packages jax==1\ncret\n\x1eseatrial failed 2 1 9 echo s3cret\nend"
    for cut in range(1, len(stream)):
        arguments = (f"{tmp_path}/{cut}/", f"{tmp_path}/{cut}/cursors", Masker({"KEY": "s3cret"}))
        first, second = LogWriter(*arguments), LogWriter(*arguments)
        first.add(Output(datetime.now(UTC), "host-0", stream[:cut], str(cut)))
        first.flush()
        second.add(
            Output(datetime.now(UTC), "host-0", stream[int(second.resume().get("host-0", 0)) :], "end")
        )
        assert second.finish() is None
        assert Path(second.urls["host-0"]).read_bytes() == b"a\x1eb ***\nend"
        assert (second.reports.packages, second.reports.scripts["host-0"].command) == (
            {"jax": "1"},
            "echo ***",
        )
