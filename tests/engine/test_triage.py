"""Triage and incidents, through real processes and a real Prefect server."""

import os
import socket
import sys
from datetime import UTC, date, datetime
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from seatrial import Result, Rule, Site, Test
from seatrial.engine.results import will_retry
from seatrial.engine.test_run import TestRun
from seatrial.engine.validate import _triage
from seatrial.judge.incidents import MANY_TESTS, describe
from seatrial.spec.events import HostExit
from seatrial.spec.masking import Masker
from seatrial.spec.outcome import Outcome
from tests.engine.running import run_tests

ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"


def test_only_the_infrastructure_s_faults_are_errors(prefect, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    rule = Rule(pattern="licence server", cause="config", blame="infra")
    Site(name="ruled", retries=1, rules=[rule]).save("ruled", overwrite=True)
    echo = f"""if [ "$SEATRIAL_HOST_INDEX" = 1 ]; then echo "{ECC}"; touch "$MARK"; sleep 600; fi
    until [ -e "$MARK" ]; do sleep 0.05; done; rm "$MARK"; echo "UNAVAILABLE: Socket closed"; exit 1"""
    night = run_tests(
        Test(name="echo", replicas=2, run=echo, env={"MARK": str(tmp_path / "mark")}),
        Test(name="hang", run="echo 'Barrier timed out'; exit 1"),
        Test(name="own", run='echo "key $TOKEN"; echo "no licence server"; exit 2', secrets=["TOKEN"]),
        site="ruled",
    )
    assert {id: (r.verdict, r.cause, r.retry, r.attempts) for id, r in night.results.items()} == {
        "echo": ("error", "hardware", True, 2),
        "hang": ("failed", "hang", True, 1),
        "own": ("error", "config", False, 1),
    }
    assert night.results["echo"].headline == f"host 0: exited 1: host 1: {ECC}"
    assert night.results["own"].excerpt == "key ***\nno licence server"


SERVER = """import http.server, threading, urllib.request
class Busy(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(503)
server = http.server.HTTPServer(("127.0.0.1", 0), Busy)
threading.Thread(target=server.serve_forever, daemon=True).start()
urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{server.server_port}")
"""
# JAX catches SIGTERM, logs this, and carries on.
HUNG = "trap 'echo W0304 preemption_notifier.cc:90] SIGTERM caught at 02:11' TERM; while :; do sleep 0.1 || :; done"
QUOTING = """def test_a():
    assert "ok" == "503 Service Unavailable for url: https://hub.example/a"
"""
PIP = "python -m pip --isolated download --disable-pip-version-check --retries 1 -i http://{}/simple a"
REMOTE_GIT = "fatal: unable to access 'http://git.example/a.git/': Failed to connect to git.example port 80"


def test_failures_that_a_test_causes_are_failed_in_one_attempt(prefect, tmp_path):
    (tmp_path / "test_quoting.py").write_text(QUOTING)
    Site(name="retrying", retries=1).save("retrying", overwrite=True)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        scripts = {
            "server": ('python -c "$SERVER"', "code", "HTTP Error 503"),
            "hang": ('timeout -k 0.5 0.5 bash -c "$HUNG"', "hang", "timeout -k"),
            "pip": (PIP.format(address), "code", "Connection refused"),
            "git": (f"git clone http://{address}/a.git {tmp_path}/a", "code", "unable to access"),
            "pytest": (f"python -m pytest -q {tmp_path}", "code", "E AssertionError"),
            "segfault": ("python -c 'import ctypes; ctypes.string_at(0)'", "code", "Segmentation fault"),
            "silent": (
                "echo checking\ntest -e missing",
                "code",
                "line 2, `test -e missing`; last line: checking",
            ),
            "pipe": ("yes | head -1", "code", "line 1, `yes | head -1`: a pipe was closed early"),
            "words": ('echo "RuntimeError: request 7 was preempted"; exit 1', "code", "request 7"),
            "holder": (
                ': & echo "The TPU is already in use by process with pid $!"; exit 1',
                "code",
                "in use",
            ),
        }
        env = {
            "SERVER": SERVER,
            "HUNG": HUNG,
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "no_proxy": "*",
            "PIP_CONFIG_FILE": os.devnull,
        }
        env["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        tests = [Test(name=id, run=run, env=env) for id, (run, _, _) in scripts.items()]
        results = run_tests(*tests, site="retrying").results
    for id, (_, cause, words) in scripts.items():
        result = results[id]
        blame = "unclear" if id == "hang" else "test"
        assert (result.verdict, result.attempts, result.cause, result.blame) == ("failed", 1, cause, blame), (
            result
        )
        assert words in result.headline


def test_a_pass_after_an_error_that_only_the_log_showed_is_not_flaky(prefect, tmp_path):
    Site(name="retrying", retries=1).save("retrying", overwrite=True)
    once = f'[ -e "$MARK" ] || {{ touch "$MARK"; echo "{REMOTE_GIT}"; exit 128; }}'
    test = Test(name="git", setup=once, run="true", env={"MARK": str(tmp_path / "mark")})
    result = run_tests(test, site="retrying").results["git"]
    assert (result.verdict, result.attempts, result.flaky) == ("passed", 2, False)


def fault(n, **fields):
    same = {"suite": "s", "run_id": "r", "date": date(2030, 1, 1), "target": "v5p", "headline": "no route"}
    error = {"verdict": "error", "cause": "network", "blame": "infra", "retry": True}
    return Result(id=f"t{n}", ended_at=datetime.fromtimestamp(n, UTC), **same | error | fields)


def test_retries_stop_during_an_incident():
    retries = partial(will_retry, test_runs={f"t{n}": TestRun(retries_left=2) for n in range(99)})
    assert [retries(fault(n)) for n in range(6)] == [True] * 4 + [False] * 2
    assert retries(fault(0))  # as the history was told
    assert retries(fault(6, target="h100"))
    assert all(retries(fault(n, cause="preempted")) for n in range(10, 20))
    for n in range(4):
        retries(fault(n, verdict="passed"))
    assert retries(fault(7))


def test_an_incident_is_told_once():
    faults = [fault(n) for n in range(MANY_TESTS)]
    assert describe([*faults[1:], faults[1], fault(9, verdict="failed", blame="unclear")]) == []
    assert describe(faults[::-1]) == [
        "5 tests on v5p hit one fault of the infrastructure (network); the first was t0: no route"
    ]


@pytest.mark.parametrize(
    ("line", "blame"),
    [("", "unclear"), ("uncorrectable ECC error encountered", "unclear"), ("ValueError: shapes", "test")],
)
def test_a_log_that_cannot_be_read_leaves_the_blame_open(tmp_path, line, blame):
    (tmp_path / "0.log").write_text(line)
    logs, now = {"host-0": str(tmp_path / "0.log"), "host-1": str(tmp_path)}, datetime.now(UTC)
    if not line:
        logs["host-0"] = logs["host-1"]
    outcome = Outcome(
        ended_at=now, hosts=2, exits=[HostExit(at=now, host=0, code=1, log="host-0")], logs=logs
    )
    run = SimpleNamespace(
        site=Site(name="any"), masker=Masker(), baselines=SimpleNamespace(past=lambda test: [])
    )
    found = _triage(run, None, outcome, [])
    assert (found.blame, found.retry) == (blame, False)
