import json
import re
import tracemalloc
from collections import Counter
from pathlib import Path

import pytest

from seatrial import BadInput, Rule, Site, triage
from seatrial.triage import root_cause
from seatrial.triage.diagnosis import around_step, examine

STEPS = "".join(f"step {n}, loss: 2.5\n" for n in range(5))
DNS = "socket.gaierror: [Errno -3] Temporary failure in name resolution\n"
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered\n"
SIGTERM = "W0304 preemption_notifier.cc:90] SIGTERM caught at 02:11\n"
ECHO = "F0304 client.h:80] Terminating process because the JAX distributed service detected fatal errors.\n"


def hosts(*logs, code=1, **options):
    return examine({f"host-{n}": [log.encode()] for n, log in enumerate(logs)}, code, **options)


@pytest.mark.parametrize("place", [None, 0, 600, -20, 10_000], ids=["bare", "top", "middle", "late", "end"])
def test_the_labelled_cases(shared, place):
    healthy = [] if place is None else (shared / "data/maxtext/passed.log").read_text().splitlines()
    cases = [json.loads(line) for line in (shared / "data/failures/cases.jsonl").read_text().splitlines()]
    right = dict.fromkeys(["cause", "blame", "retry", "headline"], 0)
    for case in cases:
        evidence = case["evidence"]
        log = healthy[: place or 0] + evidence["log"] + healthy[place or 0 :]
        found = triage("\n".join(log), evidence["exit_code"], evidence["pod_reason"])
        right = {name: count + (getattr(found, name) == case[name]) for name, count in right.items()}
        assert case["blame"] != "test" or (found.blame != "infra" and not found.retry), case["id"]
    assert min(right.values()) >= 0.9 * len(cases), right


def score(file):
    """Count the right answers on labelled cases, and the test's faults that were retried or excused."""
    counts = Counter()
    for case in map(json.loads, file.read_text().splitlines()):
        evidence = case["evidence"]
        found = triage(evidence["log"], evidence["exit_code"], evidence["pod_reason"])
        right = {name: getattr(found, name) == case[name] for name in ("cause", "blame", "retry")}
        right["headline"] = case["headline"] is None or any(
            line.strip()[:40] in found.headline or (len(found.headline) >= 20 and found.headline in line)
            for line in [case["headline"], *case["also_fine"]]
        )
        counts.update(name for name in right if right[name])
        counts["infra"] += case["blame"] == found.blame == "infra"
        counts["excused"] += case["blame"] == "test" and (found.blame == "infra" or found.retry)
    return counts


def test_the_reported_cases(shared):
    counts = score(shared / "data/failures/reported.jsonl")
    assert min(counts["cause"], counts["blame"], counts["retry"]) >= 30, counts
    assert (counts["headline"] >= 33, counts["infra"] >= 8, counts["excused"]) == (True, True, 0), counts


@pytest.mark.parametrize(
    ("name", "cause", "words"),
    [("diverged", "numerics", "due to NaN loss"), ("bad-option", "config", "'no_such_option' not in")],
)
def test_real_logs(shared, name, cause, words):
    found = triage((shared / f"data/maxtext/{name}.log").read_text(), 1)
    assert (found.cause, found.blame, found.retry) == (cause, "test", False)
    assert words in found.headline
    assert len(found.headline) <= 400


REGRESSIONS = {
    "trained on": (DNS + STEPS, 1),
    "trained on, then failed": (ECC + STEPS + "accuracy too low\n", 1),
    "ended otherwise": (DNS + "using the mirror\naccuracy too low\n", 1),
    "a warning": ("WARNING: Quota exceeded for logging\n", 1),
    "a retry": ("503 Service Unavailable, retrying in 1 s\n", 1),
    "then an exception": (DNS + "KeyError: 'x'\n", 1),
    "an exception first": ("KeyError: 'x'\n" + DNS, 1),
    "then a crash": (DNS + "Segmentation fault (core dumped)\n", 139),
    "a crash first": ("Fatal Python error: Segmentation fault\n" + SIGTERM, 1),
    "its launcher's signal": ("Sending process 7 closing signal SIGTERM\n" + SIGTERM, 1),
    "its own time limit": (SIGTERM, 124),
    "a traced command": ("+ grep 'uncorrectable ECC error' dmesg.txt\n", 1),
    "a quoted message": ("AssertionError: expected 'quota exceeded' in the reply\n", 1),
    "its own quota": ("ValueError: token quota exceeded for expert 3\n", 1),
    "its own files": ("OSError: [Errno 122] Disk quota exceeded\n", 1),
    "a failed test's name": ("FAILED test_quota.py::test_quota_exceeded - assert 1 == 2\n", 1),
}


@pytest.mark.parametrize(("log", "code"), REGRESSIONS.values(), ids=REGRESSIONS)
def test_in_doubt_it_is_not_the_infrastructure(log, code):
    assert triage(log, code).blame != "infra"


def test_a_recovered_fault_is_not_the_headline():
    assert triage(DNS + STEPS + "accuracy too low\n", 1).headline == "accuracy too low"


def test_the_first_failure_is_found_behind_its_echo():
    found = hosts(STEPS + ECHO, STEPS + SIGTERM, STEPS + ECC, code=134)
    assert (found.log, found.blame, found.retry, found.headline) == ("host-2", "infra", True, ECC.strip())
    assert hosts(ECHO, ECC, "MemoryError\n").cause == "out_of_memory"
    assert hosts(ECC, "KeyError: 'x'\n").blame == "unclear"


def test_only_the_backend_reports_a_preemption():
    for line in (SIGTERM, "slurmstepd: error: *** JOB 1 ON a CANCELLED AT 02:00 DUE TO PREEMPTION ***\n"):
        assert hosts(line, code=143).cause == "preempted"
        found = hosts(line, code=143, has_backend=True)
        assert (found.blame, found.retry) == ("unclear", False)


def test_what_peers_raise_after_a_hardware_fault_does_not_clear_it():
    assert hosts(ECC, "RuntimeError: the group is gone\n", "Segmentation fault\n").blame == "infra"


def test_what_stopped_hosts_say_is_not_the_infrastructure():
    assert hosts("", SIGTERM, DNS, code=137).blame == "unclear"
    assert hosts(SIGTERM, DNS, code=124, timed_out=True).priority is None
    assert hosts(STEPS, ECC, code=124, timed_out=True).blame == "infra"


@pytest.mark.parametrize(
    "log",
    [
        f"\ufeff{ECC}".replace("\n", "\r\n"),
        f"10%\r20%\r\x1b[31m{ECC.strip()}\x1b[0m\n\n",
        b"\xff\x00\n" + ECC.encode(),
        ["one", ECC.strip()],
    ],
)
def test_a_log_reads_the_same_in_any_form(log):
    assert triage(log, 1) == triage(ECC, 1)


def test_no_log():
    assert (triage("", 137, "OOMKilled").cause, triage("").blame) == ("out_of_memory", "unclear")
    with pytest.raises(BadInput, match="give the log's text"):
        triage(None)


def test_where_chunks_end_does_not_matter():
    log = (STEPS + ECC + "  more\n").encode()
    assert examine({"": [log[n : n + 7] for n in range(0, len(log), 7)]}, 1).headline == ECC.strip()


def test_a_huge_line_takes_little_memory_and_the_excerpt_is_small():
    hosts("")
    chunks = [b"ValueError: ", *["é".encode() * 500_000] * 20, b"\n", *["  é".encode() * 300 + b"\n"] * 9]
    tracemalloc.start()
    found = examine({"": chunks}, 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6
    assert found.headline == "ValueError: " + "é" * 387 + "…"
    assert found.headline in found.excerpt
    assert len(found.excerpt.encode()) < 2000


@pytest.mark.parametrize("dots", [5000, 3_000_000])
def test_a_failure_at_the_end_of_a_long_line_is_found(dots):
    found = triage("." * dots + ECC, 1)
    assert (found.cause, found.blame) == ("hardware", "infra")
    assert found.headline.endswith(ECC.strip())


@pytest.mark.parametrize(("code", "words"), [(124, "timeout"), (137, "memory"), (141, "pipefail")])
def test_an_exit_code_is_explained_when_no_line_is(code, words):
    assert words in triage("loading\n", code).headline
    assert triage("KeyError: 'x'\n", code).headline == "KeyError: 'x'"


def test_a_passing_log_of_lines_that_all_differ_keeps_its_start_and_its_end(monkeypatch):
    monkeypatch.setattr(root_cause, "MAX_LINES", 2)
    words = [b"one", b"two", b"six", b"ten", b"last"]
    passed = root_cause.PassedLog((word + b"\n") * 20_000 for word in words)
    assert [word in passed for word in words] == [True, False, False, True, True]


def test_a_site_s_rule_comes_first_and_survives_saving():
    site = Site(name="a", rules=[Rule(pattern="LUSTRE.*evicted", cause="network", blame="infra", retry=True)])
    rules = Site(name="a", rules=json.loads(site.model_dump_json())["rules"]).rules
    assert hosts("OSError: lustre client evicted\n").blame == "test"
    assert hosts("OSError: lustre client evicted\n", rules=rules).blame == "infra"


@pytest.mark.parametrize(("pattern", "words"), [("(", "RE2"), ("(?=a)", "RE2"), ("a|", "every line")])
def test_a_bad_rule_is_refused(pattern, words):
    with pytest.raises(BadInput, match=words):
        Rule(pattern=pattern, cause="code", blame="test")


@pytest.mark.parametrize(
    ("name", "cause", "words"),
    [
        ("torchrun-segv", "code", r"rank 1: .*SIGSEGV"),
        ("dataloader-worker-killed", "out_of_memory", "worker .* killed"),
    ],
)
def test_a_real_crash_is_not_the_network(shared, name, cause, words):
    found = triage((shared / f"data/trainers/{name}.log").read_text(), 1)
    assert (found.cause, found.retry, bool(re.search(words, found.headline))) == (cause, False, True)


RESET = "RuntimeError: [gloo/pair.cc:537] Read error [10.0.0.1]:641: Connection reset by peer\n"
FIRST = "Root Cause (first observed failure):\n[0]:\n  rank      : 9 (local_rank: 1)\n  exitcode  : {}\n"
ALSO_KILLED = "Failures:\n[1]:\n  rank      : 3 (local_rank: 3)\n  exitcode  : -9 (pid: 4)\n"
ABORT = "E0304 02:41:10.7 301 api.py:869] failed (exitcode: -6) local_rank: 1\n" + FIRST.format("-6 (pid: 5)")
DUMP = (
    'Fatal Python error: {}\n\nCurrent thread 0x01 (most recent call first):\n  File "/a/b.py", line 3 in f\n'
)
PIPE = (
    'Traceback (most recent call last):\n  File "/lib/multiprocessing/connection.py", line 3, in _recv\n    read()\n'
    "ConnectionResetError: [Errno 104] Connection reset by peer\n\nDuring handling of the above exception, another\n"
)


@pytest.mark.parametrize(
    ("log", "cause", "headline"),
    [
        (RESET + FIRST.format("-9 (pid: 5) (SIGKILL)"), "out_of_memory", "rank 9: exitcode  : -9"),
        (f"[rank8]: {RESET}" + FIRST.format("-11 (SIGSEGV)"), "code", "rank 9: exitcode  : -11"),
        (f"[rank9]: {RESET}{ALSO_KILLED}" + FIRST.format(1), "out_of_memory", "rank 3: exitcode  : -9"),
        (f"[rank9]: {RESET}forcefully exiting via 9\n{ALSO_KILLED}" + FIRST.format(1), "network", "[rank9]"),
        (f"[rank9]: {RESET}" + FIRST.format("-11 (SIGSEGV)"), "network", "[rank9]: RuntimeError"),
        (f"[rank8]: {RESET}  what():  no such tile\n{ABORT}", "code", "rank 9: what():  no such tile"),
        (f"the tile is too wide\n{ABORT}", "code", "rank 9: the tile is too wide"),
        (f"the tile is too wide\n{DUMP.format('Aborted')}{ABORT}", "code", "rank 9: the tile is too wide"),
        (DUMP.format("Aborted") + ABORT, "code", "rank 9: Fatal Python error: Aborted in f (b.py:3)"),
        (
            DUMP.format("Bus error") + '  File "/a/b.py", line 9 in out_of_memory\n',
            "code",
            "Fatal Python error: Bus",
        ),
        (f"{PIPE}RuntimeError: the loader is broken\n", "code", "RuntimeError: the loader is broken"),
        (
            f"{PIPE}RuntimeError: DataLoader worker (pid(s) 7) exited unexpectedly\n",
            "code",
            "RuntimeError: Data",
        ),
    ],
)
def test_who_crashed_is_told_from_who_noticed(log, cause, headline):
    found = triage(STEPS + log, 1)
    assert (found.cause, found.headline[: len(headline)]) == (cause, headline)


def test_a_closed_terminal_is_no_broken_disk():
    log = '  File "/app/a.py", line 3, in f\n    {}\nOSError: [Errno 5] Input/output error\n'
    assert [triage(log.format(call), 1).blame for call in ("save(x)", "os.read(fd, 9)")] == ["infra", "test"]


def test_a_new_line_is_the_lead_however_many_usual_ones_follow():
    found = hosts("no checkpoint to save\n" + STEPS * 20, passed=root_cause.PassedLog([STEPS.encode()]))
    assert (found.headline, found.is_new, found.new_lines) == (
        "no checkpoint to save",
        True,
        (found.headline,),
    )


def test_an_excerpt_shows_the_step_that_went_wrong():
    log = ["warm-up ends at step 9", *(f"step {n} loss {'nan' if n >= 9 else 1}" for n in range(99))]
    assert around_step(log, 9).splitlines() == log[6:14]
    assert (around_step(log, 98).splitlines()[-1], around_step(log, 990)) == (log[-1], "")


@pytest.mark.parametrize(
    ("name", "least"),
    [("infra_tuning", 13), ("infra_held_out", 13), ("infra_second", 11), ("infra_third", 12)],
)
def test_the_infrastructure_s_own_faults(name, least):
    assert score(Path(__file__).with_name(f"{name}.jsonl"))["infra"] >= least


def test_a_fault_of_the_test_s_that_mentions_the_infrastructure_is_not_blamed_on_it():
    for line in Path(__file__).with_name("lookalikes_third.jsonl").read_text().splitlines():
        evidence = json.loads(line)["evidence"]
        assert triage(evidence["log"], evidence["exit_code"]).blame != "infra", line
