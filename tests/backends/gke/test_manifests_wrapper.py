"""The container's command, run by bash as a kubelet would start it, with no other program on the PATH."""

import json
import re
import shlex
import shutil
import signal
import subprocess
from datetime import timedelta

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from seatrial import GkeOptions
from seatrial.backends.kubernetes.manifests import labels, render
from seatrial.backends.kubernetes.manifests.container import Shape
from tests.backends.gke.test_manifests import jobs, workload
from tests.helpers import wait_for

LEGACY = {"accelerator": "h100-80gb-8", "cluster": {"legacy_gpu_layout": True}}
AWKWARD = 'it\'s "so"\n$(HOME) $(GCS_OUTPUT) $$ $$$ $$(X) `id` \\ $é {x} %s\n'


def expand(text, env):
    """Kubernetes' rule."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[0] == "$$" else env.get(m[1], m[0]), text)


@pytest.fixture(scope="module")
def only_bash(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bin")
    (folder / "bash").symlink_to(shutil.which("bash"))
    return folder


def start(made, folder, path, name=None, job=0, pod=0):
    containers = jobs(render(made)[0])[0]["template"]["spec"]["containers"]
    container = next(c for c in reversed(containers) if name in (None, c["name"]))
    text = json.dumps(container).replace("/dev/termination-log", f"{folder}/message")
    container = json.loads(
        re.sub("/usr/share/workload|/usr/local/(nvidia/lib64|gib/scripts)", str(folder), text)
    )
    env = {"PATH": str(path)}
    for variable in container["env"]:
        index = job if labels.JOB_INDEX in str(variable) else pod
        env[variable["name"]] = expand(variable["value"], env) if "value" in variable else str(index)
    command = [expand(word, env) for word in container["command"] + container["args"]]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    process = subprocess.Popen(command, env=env, cwd=folder, start_new_session=True, bufsize=0, **pipes)
    assert process.stdout.readline().decode() == f"{labels.FIRST_LINE}\n"
    return process


@pytest.fixture
def run(tmp_path, only_bash):
    def run(made, **where):
        process = start(made, tmp_path, only_bash, **where)
        return process.communicate()[0].decode(), process.returncode

    return run


@settings(max_examples=30)
@given(st.text("$()'\"\\\n {}`#é-X"))
@example(AWKWARD)
def test_scripts_and_values_arrive_unchanged(only_bash, text):
    script = f"IFS= read -rd '' text <<'END' || :\n{text}\nEND\nprintf %s \"$text\""
    made = workload(
        setup=script, run=f'{script}; printf %s "$VALUE$code"', env={"X": "x", "VALUE": text, "code": "!"}
    )
    assert start(made, only_bash, only_bash).communicate()[0].decode() == f"{text}\n{text}\n{text}!"


@pytest.mark.parametrize(
    ("scripts", "out", "code", "message"),
    [
        ({"setup": "export A=1; echo a >file", "run": 'read b <file; echo "$b${A:-}"'}, "a\n", 0, None),
        ({"setup": "exit 7", "run": "echo no"}, "", 7, labels.SETUP_FAILED),
        ({"setup": "true", "run": "exit 42"}, "", 42, None),
        ({"setup": "false; echo no"}, "", 1, labels.SETUP_FAILED),
        ({"run": "false | true; echo no"}, "", 1, None),
        ({"run": "kill -KILL $$"}, "", 137, None),
        ({"run": "missing"}, "", 127, None),
    ],
)
def test_how_it_ends(run, tmp_path, scripts, out, code, message):
    assert run(workload(**scripts)) == (out, code)
    assert {path.read_text() for path in tmp_path.glob("message")} == {message} - {None}


@pytest.mark.parametrize("phase", ["setup", "run"])
@pytest.mark.parametrize(
    ("start_with", "own_code", "code"), [("", 0, 143), ("exec", 0, 143), ("exec", 42, 42)]
)
def test_sigterm_reaches_the_program_which_gets_to_finish(
    tmp_path, only_bash, phase, start_with, own_code, code
):
    sleep = shutil.which("sleep")
    (tmp_path / "train").write_text(
        f"trap '{sleep} 0.1; : >saved; exit {own_code}' TERM; : >ready; while :; do {sleep} 0.05; done"
    )
    made = workload(**{"run": "echo no", phase: f"{start_with} bash train; echo no"})
    with start(made, tmp_path, only_bash) as process:
        wait_for((tmp_path / "ready").exists, "the program")
        process.send_signal(signal.SIGTERM)
        assert process.wait() == code
        assert (tmp_path / "saved").exists()
        assert process.stdout.read() == b""


def test_each_host_knows_the_index_that_the_backend_gives_it(run):
    made = workload("tpu7x-16", replicas=2, run="echo $SEATRIAL_HOST_INDEX/$SEATRIAL_HOST_COUNT")
    indexes = []
    for job, pod in [(0, 0), (0, 1), (1, 0), (1, 1)]:
        marks = {labels.JOB_INDEX: str(job), labels.COMPLETION_INDEX: str(pod)}
        for name, index in Shape.of(made).hosts_in({"metadata": {"labels": marks}}).items():
            assert run(made, name=name, job=job, pod=pod) == (f"{index}/8\n", 0)
            indexes.append(index)
    assert indexes == list(range(Shape.of(made).hosts))


def test_a_plain_jobs_hosts_are_counted_too(run):
    made = workload(
        "l4-1", {"jobset": False}, replicas=3, run="echo $SEATRIAL_HOST_INDEX/$SEATRIAL_HOST_COUNT"
    )
    assert run(made, pod=2) == ("2/3\n", 0)


@pytest.mark.parametrize("scripts", [{"run": "exit 3"}, {"setup": "exit 3"}])
def test_the_legacy_daemon_is_told_to_end(run, tmp_path, scripts):
    assert run(workload(**LEGACY, **scripts)) == ("", 3)
    assert (tmp_path / "workload_terminated").exists()


def test_the_legacy_daemon_ends_too_when_a_kept_workload_starts_again(run, tmp_path):
    # Here every variable that the cluster would look up has a value, as SEATRIAL_KEPT has once it is kept.
    made = workload(**LEGACY, run="echo again").model_copy(update={"keep": timedelta(hours=1)})
    assert run(made) == ("seatrial: it was kept, so it does not run again\n", 1)
    assert (tmp_path / "workload_terminated").exists()


@pytest.mark.parametrize(("ending", "code"), [("true", 0), ("exit 3", 3), ("missing", 126)])
def test_the_legacy_layout_goes_through_the_images_launcher(run, tmp_path, ending, code):
    (tmp_path / "gpu_multi_process_run.sh").write_text(
        "set -eu; export NCCL=set VALUE=lost; eval $COMMAND & wait $!"
    )
    made = workload(**LEGACY, env={"VALUE": AWKWARD}, run=f'printf %s "$NCCL  $VALUE"\n{ending}')
    assert run(made) == (f"set  {AWKWARD}", code)


@pytest.mark.parametrize(
    ("accelerator", "profile"), [("h100-mega-80gb-8", "nccl-env-profile.sh"), ("b200-8", "set_nccl_env.sh")]
)
def test_nccls_variables_come_from_the_node_and_the_tests_own_win(run, tmp_path, accelerator, profile):
    script = 'printf %s "${NCCL_TUNER-none} $VALUE"'
    made = workload(accelerator, {"networks": ["default"]}, env={"VALUE": AWKWARD}, run=script)
    assert run(made)[0].endswith(f"so NCCL may not use GPUDirect\nnone {AWKWARD}")
    (tmp_path / profile).write_text("export NCCL_TUNER=$NCCL_LIB_DIR/tuner VALUE=lost")
    assert run(made) == (f"{tmp_path}/tuner {AWKWARD}", 0)


@pytest.mark.slow
@pytest.mark.parametrize("pathways", [False, True])
def test_the_longest_name_and_awkward_text_on_a_cluster(cluster, pathways):
    cluster.add_nodes("v5p-8")
    cluster.add_nodes("n2-standard-64-1", pool="cpu-np")
    cluster.add_image("image")
    fields = {"name": "Long_Name" * 8, "env": {"VALUE": AWKWARD}, "options": GkeOptions(pathways=pathways)}
    script = f'printf %s {shlex.quote(AWKWARD)} "$VALUE"'
    made = workload("v5p-8", {"namespace": cluster.namespace}, run=script, **fields)
    cluster.create(*render(made.model_copy(update={"attempt": 999})))
    (pod,) = cluster.wait_for_pods(
        phase="Succeeded", labels=f"{labels.SITE}=testing,{labels.REPLICATED_JOB}!=worker"
    )
    assert cluster.logs(pod, *Shape.of(made).hosts_in(pod)).decode() == f"{labels.FIRST_LINE}\n{2 * AWKWARD}"
