"""One suite of ways to pass and to fail, through real processes and a real Prefect server."""

import json
import os
from datetime import timedelta
from pathlib import Path

from seatrial import JsonLines, LogPattern, Site, TensorBoard, Test, Threshold
from tests.engine.running import logged, processes_of, run_tests, subflows
from tests.helpers import result_file, wait_for

LOSS = {"metrics": [LogPattern(r"loss: (?P<loss>\S+)")], "checks": [Threshold("loss", at_most=2)]}


def test_scripts_fail_with_their_own_exit_code(prefect, home):
    night = run_tests(
        Test(name="masked", run="false\ntrue"),
        Test(name="piped", run="(exit 7) | tee /dev/null"),
        Test(
            name="one-host",
            replicas=4,
            run='[ "$SEATRIAL_HOST_INDEX" != 2 ] || { echo oops; exit 3; }; sleep 600',
        ),
        Test(name="stubborn", timeout=timedelta(seconds=1), run="(trap '' TERM; sleep 600) & wait"),
        Test(
            name="silent",
            stall_timeout=timedelta(seconds=1),
            run="python -c 'import time; print(1); time.sleep(600)'",
        ),
        Test(name="bad-setup", setup="exit 9", run="true"),
    )
    assert {id: (r.verdict, r.exit_code, r.cause, r.attempts) for id, r in night.results.items()} == {
        "masked": ("failed", 1, "code", 1),
        "piped": ("failed", 7, "code", 1),
        "one-host": ("failed", 3, "code", 1),
        "stubborn": ("failed", 124, "hang", 1),
        "silent": ("failed", 124, "hang", 1),
        "bad-setup": ("failed", 9, "code", 1),
    }
    assert night.results["one-host"].headline == "host 2: exited 3: oops"
    assert night.results["bad-setup"].headline == "setup exited 9"
    assert (
        night.results["silent"].headline == "silent for 1 s: host 0 is in <module> (<string>:1); last line: 1"
    )
    assert night.results["silent"].stacks == ("host 0: <module> (<string>:1)",)
    assert night.state.is_failed()
    assert not processes_of(home)


def test_metrics_decide_when_the_script_exits_0(prefect, tmp_path):
    stale = tmp_path / "metrics.jsonl"
    stale.write_text('{"step": 1, "loss": 0.1}\n')
    os.utime(stale, (1e9, 1e9))
    night = run_tests(
        Test(name="good", run="echo loss: 3; echo loss: 1.5", **LOSS),
        Test(name="high", run="echo loss: 2.5", **LOSS),
        Test(name="nan", run="echo loss: 1; echo loss: nan", **LOSS),
        Test(name="stale", run="true", metrics=[JsonLines(str(stale))], checks=LOSS["checks"]),
        Test(name="no-events", run="true", metrics=[TensorBoard("tb")]),
        Test(name="optional", run="true", metrics=[TensorBoard("tb", required=False)]),
    )
    assert {id: (r.verdict, r.cause) for id, r in night.results.items()} == {
        "good": ("passed", None),
        "high": ("failed", "check"),
        "nan": ("failed", "numerics"),
        "stale": ("failed", "check"),
        "no-events": ("failed", "check"),
        "optional": ("passed", None),
    }
    assert night.results["good"].metrics == {"loss": 1.5}
    assert f"{night.results['no-events'].output}tb" in night.results["no-events"].headline


def test_chains_and_what_prefect_shows(prefect):
    broken = Test(name="broken", run="seq 1000; exit 1")
    maker = Test(name="maker <&/>", run='echo 42 > "$SEATRIAL_OUTPUT/answer"')
    night = run_tests(
        broken,
        Test(name="ordered", run="true", after=[broken]),
        Test(name="needy", run="true", needs=[broken]),
        Test(name="needier", run="true", needs=["needy"]),
        maker,
        Test(name="user", run='grep 42 "$FROM"', env={"FROM": "{needs}answer"}, needs=[maker]),
    )
    runs = {run.name: run for run in subflows(prefect, night.id)}
    assert {name: (run.state_type.value, run.state_name) for name, run in runs.items()} == {
        "broken": ("FAILED", "Failed"),
        "ordered": ("COMPLETED", "Completed"),
        "needy": ("CANCELLED", "Skipped"),
        "needier": ("CANCELLED", "Skipped"),
        maker.id: ("COMPLETED", "Completed"),
        "user": ("COMPLETED", "Completed"),
    }
    assert runs["broken"].state.message == night.results["broken"].headline == "exited 1: 1000"
    assert night.state.message.endswith("broken: exited 1: 1000")

    nodes = dict(
        prefect.request("GET", "/flow_runs/{id}/graph-v2", path_params={"id": night.id}).json()["nodes"]
    )
    assert nodes[str(runs["ordered"].id)]["parents"] == [{"id": str(runs["broken"].id)}]
    tables = [a for a in prefect.read_artifacts() if a.flow_run_id == night.id]
    assert tables[0].data.count("- **") == 6

    (ending,) = wait_for(
        lambda: [m for m in logged(prefect, night.id) if "\n1000" in m], "the end of the log"
    )
    assert "\n500\n" not in ending
    result = night.results["broken"]
    assert Path(result.log).read_text().split() == [str(n) for n in range(1, 1001)]
    assert json.loads(result_file(result.output).read_text())["exit_code"] == 1
    history = Site(name="embedded").open_history().read(since=result.date)
    assert {r.id: r.verdict for r in history} == night.verdicts


def test_max_parallel_counts_live_tests(prefect, tmp_path):
    script = 'mkdir "$LOCK"; sleep 0.3; rmdir "$LOCK"'
    tests = [Test(name=f"t{n}", run=script, env={"LOCK": str(tmp_path / "lock")}) for n in range(3)]
    assert run_tests(*tests, max_parallel=1).state.is_completed()


def test_a_printed_secret_is_masked_everywhere(prefect, home, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2's-value")
    script = """set -x; : "$TOKEN"
    echo '{"metrics": {"m": 1}, "dimensions": {"key": "'"$TOKEN"'"}}' > "$ELSEWHERE"; set +x
    echo "denied: $TOKEN"; exit 1"""
    elsewhere = str(home.parent / "metrics.jsonl")
    test = Test(name="leaky", run=script, secrets=["TOKEN"], env={"ELSEWHERE": elsewhere})
    night = run_tests(test.replace(metrics=[JsonLines(elsewhere)]))
    assert night.results["leaky"].headline == "exited 1: denied: ***"
    assert night.results["leaky"].metrics == {"m{key=***}": 1}
    wait_for(lambda: any("The end of" in m for m in logged(prefect, night.id)), "the logs")
    shown = [*logged(prefect, night.id), *subflows(prefect, night.id), *prefect.read_artifacts()]
    assert "hunter2" not in str(shown)
    assert not [file for file in home.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]


def test_a_lost_host_is_tried_again_twice(prefect, tmp_path):
    kill_supervisor = "kill -9 $PPID; sleep 600"
    once = f'if mkdir "$MARK"; then {kill_supervisor}; fi'
    night = run_tests(
        Test(name="once", run=once, env={"MARK": str(tmp_path / "mark")}),
        Test(name="always", run=kill_supervisor),
    )
    assert {id: (r.verdict, r.blame, r.attempts, r.flaky) for id, r in night.results.items()} == {
        "once": ("passed", None, 2, False),
        "always": ("error", "infra", 3, False),
    }


def test_a_broken_history_changes_no_verdict_and_is_not_silent(prefect, home):
    (home / "history.db").mkdir(parents=True)
    night = run_tests(Test(name="fine", run="true"))
    assert night.state.is_completed()
    assert "could not add the result to the history" in night.results["fine"].warnings[0]
    assert "1 with warnings" in night.state.message


def test_bad_input_fails_the_run_before_anything_starts(prefect, home):
    night = run_tests(Test(name="fine", run="true"), Test(name="locked", run="true", secrets=["NO_SUCH"]))
    assert night.state.is_failed()
    assert "secret NO_SUCH is missing" in night.state.message
    assert {file.parent.parent.name for file in home.rglob("*") if file.is_file()} == {"starts"}
