"""Shapes of the infrastructure's own faults, and of test faults that look like them. Model-written and tuned on."""

import pytest

from seatrial import triage

STEPS = "".join(f"step {n}, loss: 2.5\n" for n in range(5))


def raised(module, message):
    return f'Traceback (most recent call last):\n  File "/site-packages/{module}", line 9, in f\n    g()\n{message}\n'


def then(first, second):
    return f"{first}\nThe above exception was the direct cause of the following exception:\n\n{second}"


URL = "https://files.example.com/a.bin"
HUB = "huggingface_hub/file_download.py"
HARDWARE = [
    "+ nvidia-smi\nNo devices were found",
    "NVRM: GPU 0000:3b:00.0: RmInitAdapter failed! (0x26:0xffff:1127)",
    "NVRM: Xid (PCI:0000:3b:00): 154, GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)",
    "NVRM: Timeout waiting for RPC from GSP",
    "pynvml.NVMLError_GpuIsLost: GPU is lost",
    "pynvml.NVMLError_DriverNotLoaded: Driver Not Loaded",
    "Unable to determine the device handle for GPU0: Unknown Error",
    "RuntimeError: CUDA error: system not yet initialized",
    "torch.AcceleratorError: CUDA error: CUDA-capable device(s) is/are busy or unavailable",
    "RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized",
    "CUDA error: cudaErrorDevicesUnavailable",
    "RuntimeError: HIP error: uncorrectable ECC error encountered",
    "amdgpu 0000:05:00.0: amdgpu: 2 uncorrectable hardware errors detected in umc block",
    "ROCk module is NOT loaded, possibly no GPU devices",
    "ERROR NRT:nrt_execute Failed to execute, status=NRT_EXEC_HW_ERR_HBM_UE",
    "RuntimeError: npuSynchronizeDevice failed: HBM MULTI BIT ECC ERROR",
    "EDAC MC0: 1 UE memory read error on CPU_SrcID#0",
    "mce: [Hardware Error]: CPU 3: Machine Check: 0 Bank 7",
    "pcieport 0000:00:03.0: AER: Uncorrected (Fatal) error received: 0000:03:00.0",
    "blk_update_request: I/O error, dev nvme0n1, sector 912",
    "Error response from daemon: OCI runtime create failed: open /run/nvidia-persistenced/socket: no such file\n"
    "Error response from daemon: No such container: 4be1c07a9d32",
    'docker: Error response from daemon: could not select device driver "" with capabilities: [[gpu]].',
    "RuntimeError: Unable to initialize backend 'tpu': INTERNAL: SLICE_FAILURE_INIT_ERROR on worker 3",
    "E0511 18:18:50.7 915 driver.cc:82] [/dev/accel0 tpu1:pe1:0] !!!! FATAL ERROR !!!! ICI link is down",
]
LOST = [
    "start-worker GCP Metadata Service says termination is imminent\nsystemd-logind Power key pressed.",
    '{"level":"warn","message":"Spot interruption payload received"}',
    "##[error]The runner has received a shutdown signal. This can happen when the runner service is stopped.\n"
    "##[error]The operation was canceled.",
    "INFO:tensorflow:ShutdownHook: lame workers found: HeartbeatManager(/job:worker/task:0)",
    "Connection to 10.0.0.4 closed by remote host.\nBroadcast message: The system is going down for poweroff NOW!",
    "ray.exceptions.RaySystemError: Task failed because the node it was running on is dead or unavailable.",
    "WARNING worker.py:17 -- The node with client ID 6a16 has been marked dead because it missed heartbeats",
    "srun: error: Task launch for StepId=96.0 failed on node n2: Communication connection failure\n"
    "srun: Job step aborted",
    "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 02:00 DUE TO NODE FAILURE, SEE SLURMCTLD LOG ***",
    "ORTE has lost communication with a remote daemon.",
]
STORAGE = [
    raised("torch/serialization.py", "OSError: [Errno 116] Stale file handle"),
    raised("os.py", "OSError: [Errno 107] Transport endpoint is not connected"),
    raised("os.py", "OSError: [Errno 112] Host is down: '/mnt/data/a'"),
    raised("os.py", "OSError: [Errno 117] Structure needs cleaning: '/scratch/a'"),
    raised("os.py", "BrokenPipeError: [Errno 108] Cannot send after transport endpoint shutdown: '/fsx/a'"),
    raised(
        "safetensors/torch.py", "safetensors_rust.SafetensorError: I/O error: Input/output error (os error 5)"
    ),
    "cp: error reading '/data/a.tar': Input/output error",
    "ls: cannot access '/mnt/bucket': Transport endpoint is not connected",
    "nfs: server 10.0.0.9 not responding, timed out",
    "LustreError: 167-0: fs-OST0001-osc: This client was evicted by fs-OST0001; in progress operations will fail.",
]
SERVICES = [
    f"Error: Action '{URL}' download has timed out.",
    f"curl: (22) The requested URL returned error: 503\nERROR: could not download {URL}",
    f"--2026-01-01-- {URL}\nHTTP request sent, awaiting response... 504 Gateway Time-out\nERROR 504: Gateway Time-out.",
    f"error: Failed to fetch: `{URL}`\n  Caused by: HTTP status server error (500 Internal Server Error) for url",
    f"error: Failed to fetch: `{URL}`\n  Caused by: Request failed after 3 retries\n"
    f"  Caused by: error sending request for url ({URL})\n"
    "  Caused by: client error (Connect)\n"
    "  Caused by: received fatal alert: HandshakeFailure",
    f"  × Failed to download `torch`\n  ├─▶ Failed to fetch: `{URL}`\n  ╰─▶ stream closed because of a broken pipe",  # noqa: RUF001
    f"npm error code ECONNRESET\nnpm error network request to {URL} failed, reason: socket hang up",
    f"ERROR: Error downloading [{URL}] to /cache/a.bin: GET returned 502 Bad Gateway\n"
    "ERROR: Build did NOT complete successfully",
    f'Error response from daemon: Get "{URL}": context deadline exceeded',
    f'Error response from daemon: Get "{URL}": dial tcp: lookup files.example.com on 10.0.0.2:53: server misbehaving',
    f'ERROR: failed to solve: failed to do request: Head "{URL}": EOF',
    f"error pulling image configuration: download failed after attempts=6: Get {URL}: unexpected EOF",
    f"slurmstepd: error: pyxis:     [ERROR] URL {URL} returned error code: 502\n"
    "slurmstepd: error: pyxis: couldn't start container\nsrun: error: n0: task 0: Exited with exit code 1",
    f"fatal: unable to access '{URL}': The requested URL returned error: 500",
    f"Cloning into 'a'...\nremote: Internal Server Error\nfatal: unable to access '{URL}': OpenSSL SSL_read: error",
    f'error from the hub, response code: 429, url {URL}, data: {{"error":"We had to rate limit your IP"}}',
    raised("torchvision/datasets/utils.py", "urllib.error.HTTPError: HTTP Error 503: Service Unavailable"),
    raised("torch/hub.py", "urllib.error.HTTPError: HTTP Error 403: rate limit exceeded"),
    raised("keras/src/utils/file_utils.py", f"Exception: URL fetch failure on {URL}: 522 -- Origin Time-out"),
    raised(HUB, f"httpx.HTTPStatusError: Server error '504 Gateway Timeout' for url '{URL}'"),
    raised(HUB, f"requests.exceptions.HTTPError: 408 Client Error: Request Timeout for url: {URL}"),
    raised(HUB, "httpx.ReadError: [Errno 104] Connection reset by peer"),
    raised(HUB, "OSError: Consistency check failed: file should be of size 900 but has size 311 (a.bin)."),
    raised(
        HUB, "requests.exceptions.SSLError: [SSL: UNEXPECTED_EOF_WHILE_READING] EOF occurred in violation"
    ),
    raised(HUB, f"huggingface_hub.errors.HfHubHTTPError: 429 Client Error: Too Many Requests for url: {URL}")
    + raised("transformers/utils/hub.py", "OSError: Can't load tokenizer for 'gpt2'."),
    then(
        raised(HUB, f"requests.exceptions.HTTPError: 502 Server Error: Bad Gateway for url: {URL}"),
        raised(HUB, "huggingface_hub.errors.LocalEntryNotFoundError: We cannot find the requested files."),
    ),
    raised(
        "botocore/httpsession.py",
        f'botocore.exceptions.EndpointConnectionError: Could not connect to: "{URL}"',
    ),
    raised(
        "botocore/client.py",
        "botocore.exceptions.ClientError: An error occurred (InternalError) when calling the GetObject operation",
    ),
    raised(
        "botocore/client.py",
        "botocore.exceptions.ClientError: An error occurred (503) when calling HeadObject: Service Unavailable",
    ),
    raised("botocore/response.py", "botocore.exceptions.ResponseStreamingError: Connection broken"),
    raised("pyarrow/fs.py", "OSError: AWS Error NETWORK_CONNECTION during GetObject operation: curlCode: 28"),
    raised("gcsfs/retry.py", "gcsfs.retry.HttpError: Backend Error, 503"),
    raised("google/api_core/retry.py", "google.api_core.exceptions.RetryError: Timeout of 120.0s exceeded"),
    raised(
        "orbax/a.py", 'ValueError: UNAVAILABLE: Error writing "gs://runs/a": CURL error Timeout was reached'
    ),
    raised(
        "azure/core/a.py", "azure.core.exceptions.HttpResponseError: The server is busy. ErrorCode:ServerBusy"
    ),
    raised("aiohttp/client.py", f"aiohttp.ClientResponseError: 503, message='Slow Down', url='{URL}'"),
    raised(
        "wandb/sdk/wandb_init.py", "wandb.errors.CommError: Run initialization has timed out after 90.0 sec."
    ),
    raised("socket.py", "urllib.error.URLError: <urlopen error [Errno -3] Try again>"),
    "Error: getaddrinfo EAI_AGAIN files.example.com",
    "E0624 03:10:44.5 22 worker_pool.cpp:294] Worker: mlx5_2 port 1 link is down",
    "n1:7:9 [3] NCCL WARN NET/IB : mlx5_4:1 Got async event : local catastrophic error",
    "srun: error: Munge encode failed: Failed to access the socket",
    "srun: error: Prolog failed on node n3",
]
LOOKALIKES = [
    raised("datasets/utils/py_utils.py", "TimeoutError: timed out"),
    raised("datasets/arrow_dataset.py", "RuntimeError: the map timed out; see https://docs.example.com/map"),
    raised(
        HUB, f"huggingface_hub.errors.EntryNotFoundError: 404 Client Error. Entry Not Found for url: {URL}"
    ),
    raised(HUB, f"ValueError: invalid timeout value for {URL}"),
    raised(HUB, f"TypeError: fetch() got an unexpected keyword argument 'timeout' for {URL}"),
    raised("app/client.py", "RuntimeError: the request to http://localhost:8000/generate timed out"),
    raised("app/client.py", "RuntimeError: the request to http://worker-3:8000/generate timed out"),
    raised("app/train.py", "RuntimeError: timed out waiting for the barrier before saving gs://runs/a"),
    raised("app/train.py", "RuntimeError: 503 samples of gs://runs/data are empty"),
    raised("app/train.py", "EOFError: unexpected EOF in the record at gs://runs/data/a.rec"),
    raised("app/train.py", "OSError: [Errno 30] Read-only file system: '/data'"),
    raised("app/train.py", "RuntimeError: No CUDA GPUs are available"),
    f"curl: (22) The requested URL returned error: 404\nERROR: could not download {URL}",
    f"Downloading {URL} with a timeout of 500 s\naccuracy too low",
    f"the download of {URL} timed out\n{STEPS}accuracy too low",
    f"the download of {URL} timed out\nKeyError: 'x'",
    f"{raised(HUB, 'httpx.ReadTimeout: timed out')}{raised('app/train.py', 'ValueError: shapes do not match')}",
    "No devices were found to shard over, so the mesh is empty",
    "HW Exception by GPU node-3 (Agent handle: 0x19a5a420) reason :GPU Hang",
    "NVRM: Xid (PCI:0000:3b:00): 31, pid=7, MMU Fault",
    "Volatile Uncorr. ECC: 0, uncorrectable errors: 0\naccuracy too low",
    'Error response from daemon: OCI runtime create failed: exec: "trian": executable file not found in $PATH',
]


@pytest.mark.parametrize("log", HARDWARE + LOST + STORAGE + SERVICES)
def test_a_fault_of_the_infrastructure(log):
    found = triage(STEPS + log, 1)
    assert (found.blame, found.retry) == ("infra", True), found


@pytest.mark.parametrize("log", LOOKALIKES)
def test_a_failure_that_only_looks_like_one(log):
    found = triage(STEPS + log, 1)
    assert found.blame != "infra", found
