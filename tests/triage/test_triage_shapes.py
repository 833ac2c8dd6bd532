"""Each kind of failure, in the shapes that programs print it. The line marked with @ is the headline."""

import pytest

from seatrial import triage

TB = 'Traceback (most recent call last):\n  File "/app/train.py", line 9, in <module>\n    main()\n'
DURING = "\nDuring handling of the above exception, another exception occurred:\n\n"
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered\n"
SIGTERM = "W0304 02:11:09.1 77 preemption_notifier.cc:90] SIGTERM caught at 02:11\n"
FAILURES = "======= FAILURES =======\n_______ test_a _______\n\n"
SUMMARY = (
    "======= short test summary info =======\nFAILED t.py::test_a - {}\n======= 1 failed in 1.0s =======\n"
)
TORCHRUN = f"""W0304 02:41:10.1 301 torch/distributed/elastic/multiprocessing/api.py:897] Sending process 4 closing signal SIGTERM
E0304 02:41:10.7 301 torch/distributed/elastic/multiprocessing/api.py:869] failed (exitcode: -6) local_rank: 1 (pid: 5)
{TB}torch.distributed.elastic.multiprocessing.errors.ChildFailedError:
=========
train.py FAILED
Failures:
  <NO_OTHER_FAILURES>
Root Cause (first observed failure):
[0]:
  exitcode  : -6 (pid: 5)
  traceback : Signal 6 (SIGABRT) received by PID 5
=========
"""  # noqa: E501
PIP = """Looking in indexes: http://{host}/simple
{mark}WARNING: Retrying (Retry(total=0, connect=None)) after connection broken by 'NewConnectionError('refused')': /simple/a/
ERROR: Could not find a version that satisfies the requirement a (from versions: {versions})
ERROR: No matching distribution found for a
"""  # noqa: E501
GIT = "Cloning into 'a'...\n@fatal: unable to access 'http://{0}/a.git/': Failed to connect to {0} port 80\n"
HARDWARE, SERVICE = ("hardware", "infra", True), ("network", "infra", True)
CODE, HANG = ("code", "test", False), ("hang", "unclear", True)

SHAPES = {
    # Shutdown noise after a hardware fault.
    "an ignored exception": (
        f"{TB}@{ECC}Exception ignored in: <function A.__del__>\n{TB}AttributeError: 'NoneType' has no x\n",
        HARDWARE,
    ),
    "an abort and a launcher": (
        f"{TB}@{ECC}terminate called after throwing an instance of 'c10::Error'\n"
        f"  what():  CUDA error: unknown\nFatal Python error: Aborted\n{TORCHRUN}",
        HARDWARE,
    ),
    "a logger's goodbye": (f"{TB}@{ECC}wandb: Synced 4 files\nRun finished at 02:00\n", HARDWARE),
    "a parent's exception": (f"{TB}@{ECC}{TB}RuntimeError: the trainer is gone\n", HARDWARE),
    "hardware under pytest": (
        f"{FAILURES}>       step()\n@E       {ECC}\nt.py:3: RuntimeError\n"
        + SUMMARY.format("RuntimeError: CU..."),
        HARDWARE,
    ),
    "a bug before the hardware": (f"{TB}@KeyError: 'x'\n{TB}{ECC}", CODE),
    # Words that are not the runtime's.
    "its own preemption": ("@RuntimeError: request 7 was preempted\n", CODE),
    "its own capacity": ("@RuntimeError: no more capacity in the expert; quota exceeded\n", CODE),
    "its own node": ("@RuntimeError: graph node is not ready\n", CODE),
    "a hint": (
        f"{TB}@RuntimeError: no result. This may be a 503 Service Unavailable or the GPU is lost\n",
        CODE,
    ),
    "an expectation": (f"{TB}@RuntimeError: expected 'GPU is lost' in the report\n", CODE),
    "quoted source": (f'{TB}  File "a.py", line 2, in f\n    check("GPU is lost")\n@ValueError: no\n', CODE),
    "pytest's listing": (
        f'{FAILURES}    def test_a():\n        text = "Xid 79: fallen off the bus"\n>       assert parse(text)\n'
        "@E       assert None\nE        +  where None = parse('Xid 79: fallen off the bus')\n"
        + SUMMARY.format("assert None"),
        CODE,
    ),
    "a hung program under timeout -k": (f"step 1\n@{SIGTERM}", HANG, 137),
    "the same, without -k": (f"step 1\n@{SIGTERM}", HANG, 124),
    # The other end of the connection.
    "its own server": (
        f"{TB}@requests.exceptions.HTTPError: 503 Server Error: x for url: http://localhost:80/a\n",
        CODE,
    ),
    "its server on another host": (
        f"{TB}@requests.exceptions.HTTPError: 500 Server Error: x for url: http://job-0.job:8000/v1\n",
        CODE,
    ),
    "its server's own traceback": (
        f"{TB}@KeyError: 'x'\n{TB}openai.InternalServerError: Error code: 500\n",
        CODE,
    ),
    "a refused request": (
        f"{TB}ConnectionRefusedError: [Errno 111] Connection refused\n{DURING}{TB}"
        "@urllib.error.URLError: <urlopen error [Errno 111] Connection refused>\n",
        CODE,
    ),
    "a download": (
        f'Downloading: "https://models.example/a.pth" to /cache\n{TB}'
        "@urllib.error.HTTPError: HTTP Error 503: Service Unavailable\n",
        SERVICE,
    ),
    "a chain that ends in other words": (
        f"{TB}socket.timeout: timed out\n{DURING}{TB}@requests.exceptions.ConnectionError: "
        f"HTTPSConnectionPool(host='hub.example', port=443): Max retries exceeded\n{DURING}{TB}"
        "OSError: There was a problem with the model.\nSee the guide to offline mode.\n" + TORCHRUN,
        SERVICE,
    ),
    "a bug in the handler": (
        f"{TB}requests.HTTPError: 502 Server Error: x for url: https://hub.example/a\n{DURING}{TB}@KeyError: 'x'\n",
        CODE,
    ),
    "an exception that restates it": (
        f"@curl: (28) Failed to connect to data.example port 443\n{TB}RuntimeError: Failed to download the data\n",
        SERVICE,
    ),
    "an outage under pytest": (
        f"{FAILURES}>       get()\n@E       httpx.ConnectError: could not reach https://hub.example/a\n"
        + SUMMARY.format("httpx.ConnectError: cou...")
        + "the report is in /out\n",
        SERVICE,
    ),
    "a cloud service": (f"{TB}@google.api_core.exceptions.ServiceUnavailable: 503 try later\n", SERVICE),
    "a bucket": (f"{TB}@ValueError: UNAVAILABLE: All 32 retry attempts failed: reading gs://a/b\n", SERVICE),
    "pip and a remote index": (PIP.format(host="index.example", versions="none", mark="@"), SERVICE),
    "pip and its own index": (PIP.format(host="127.0.0.1:9", versions="none", mark="@"), CODE),
    "pip and a bad version": (
        PIP.format(host="index.example", versions="1.0", mark="").replace("ERROR: C", "@ERROR: C"),
        ("image", "test", False),
    ),
    "git and a remote server": (GIT.format("git.example"), SERVICE, 128),
    "git and its own server": (GIT.format("127.0.0.1"), CODE, 128),
    "git over ssh": (
        "@ssh: connect to host git.example port 22: Connection timed out\nfatal: Could not read from remote "
        "repository.\n\nPlease make sure you have the correct access rights\nand the repository exists.\n",
        SERVICE,
        128,
    ),
    "apt without a name server": (
        "Err:1 http://apt.example/ubuntu jammy InRelease\n@  Temporary failure resolving 'apt.example'\n"
        "Reading package lists...\nW: Failed to fetch http://apt.example/InRelease  Temporary failure resolving "
        "'apt.example'\nW: Some index files failed to download.\nReading package lists...\nBuilding dependency "
        "tree...\nReading state information...\nE: Unable to locate package git\n",
        SERVICE,
        100,
    ),
    "curl": (
        "+ curl -fO https://data.example/a\n@curl: (22) The requested URL returned error: 502\n",
        SERVICE,
        22,
    ),
    "wget": (
        "--2030-03-04 02:00:00--  https://data.example/a.tar\nConnecting to data.example|192.0.2.1|:443... connected."
        "\n@HTTP request sent, awaiting response... 503 Service Unavailable\n"
        "2030-03-04 02:00:01 ERROR 503: Service Unavailable.\n",
        SERVICE,
        8,
    ),
    "uv": (
        "error: Failed to fetch: `https://index.example/simple/a/`\n  Caused by: Request failed after 3 retries\n"
        "@  Caused by: error sending request for url (https://index.example/simple/a/)\n",
        SERVICE,
        2,
    ),
    "a peer": (
        f"{TB}@RuntimeError: [gloo/pair.cc:598] Connection closed by peer [192.0.2.3]:1\n{TORCHRUN}",
        ("network", "unclear", True),
    ),
    # The accelerator's holder.
    "a stray process": (f"{TB}@RuntimeError: The TPU is already in use by process with pid 77.\n", HARDWARE),
    "its own process": (
        f"started the server, pid 77\n{TB}@RuntimeError: The TPU is already in use by process with pid 77.\n",
        CODE,
    ),
    # Structure.
    "a C++ exception": (
        "terminate called after throwing an instance of 'std::out_of_range'\n@  what():  map::at\nAborted\n",
        CODE,
        134,
    ),
    "a faulthandler dump": (
        '@Fatal Python error: Illegal instruction\n\nThread 0x7f (most recent call first):\n  File "a.py", line 1 in f'
        "\n\nExtension modules: numpy._core (total: 1)\n",
        CODE,
        132,
    ),
    "a worker's exception": (
        f"{TB}ValueError: Caught ValueError in DataLoader worker process 0.\nOriginal {TB}@ValueError: empty\n",
        CODE,
    ),
    "a loader that fills shared memory": (
        f"{TB}@RuntimeError: DataLoader worker (pid 5) is killed by signal: Bus error.\n",
        ("config", "test", False),
    ),
    "an optional library": (f"apex is off: No module named 'apex'\n{TB}@ValueError: shapes\n", CODE),
    "a caught exception": (f"{TB}OSError: no cache\nbuilding it\n{TB}@ValueError: shapes\n{TORCHRUN}", CODE),
    "an exception of any name": (f"{TB}@flax.errors.ScopeParamShapeMismatch: (2,) and (3,)\nbye\n", CODE),
    "a logged error": (f"@E0304 02:00:00.1 7 load.py:3] The vocabulary is empty\n{TORCHRUN}", CODE),
    "a score under its limit": (f"{TB}@AssertionError: accuracy 0.41 < 0.7\n", ("numerics", "test", False)),
    "a request that timed out": (f"{TB}@TimeoutError: timed out waiting for the engine\n", HANG),
}
PREFIXES = [
    "",
    "[rank3]: ",
    "2030-03-04T06:11:52.685300953Z ",
    "(Trainer pid=7, ip=192.0.2.1) ",
    "worker-1: ",
    "#8 1.25 ",
]


@pytest.mark.parametrize("prefix", PREFIXES, ids=["bare", "rank", "time", "ray", "pdsh", "docker"])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_shape(shape, prefix):
    text, expected, *code = SHAPES[shape]
    lines = text.splitlines()
    (headline,) = (line[1:] for line in lines if line.startswith("@"))
    found = triage([prefix + line.removeprefix("@") for line in lines], *code or [1])
    assert (found.cause, found.blame, found.retry, found.headline) == (*expected, prefix + headline)


def test_a_message_that_starts_on_the_next_line():
    assert triage(f"{TB}ValueError: \nThe mesh has 3 axes\n", 1).headline == "ValueError: The mesh has 3 axes"


def test_a_line_of_the_last_pass_is_not_the_failure():
    def log(run, pid, middle=""):
        return (
            f"run {run} in /tmp/{run[:3]}x on Mon\n{TB}ImportError: no profiler for pid {pid}\n{middle}"
            f"closing {pid} files of job-{run[:5]}\n"
        )

    passed, failed = log("ab12cd", 7), log("xqz9fe", 81234, "the tokenizer has 0 entries\nnothing to do\n")
    assert triage(failed, 1).cause == "image"
    found = triage(failed, 1, passed_log=passed)
    assert (found.cause, found.headline) == ("code", "the tokenizer has 0 entries")


def test_an_outage_that_the_last_pass_survived_is_not_the_failure():
    outage = "curl: (7) Failed to connect to stats.example port 443\n"
    assert triage(outage, 1).blame == "infra"
    assert triage(outage, 1, passed_log=[outage.strip(), "done"]).blame == "test"
