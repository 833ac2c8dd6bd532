"""The table of log patterns: the messages that programs print for each kind of failure.

The first row that matches a line classifies it, and `evidence` then corrects that from the line's context.
A row that blames the infrastructure holds only messages in the form that a runtime, driver or tool prints.
"""

from dataclasses import dataclass
from enum import IntEnum

from seatrial.spec.errors import Blame, Cause


class Priority(IntEnum):
    """How well a line explains a failure. The line with the highest priority is the headline."""

    FOLLOW_ON = 0  # printed after any failure, such as a launcher's report
    PEER_LOST = 1  # printed by a host when another host has gone
    AMBIGUOUS = 2  # may be the failure, or the result of one on another host
    CRASH = 3
    SYMPTOM = 4
    EXCEPTION = 5  # an exception of no known kind
    CAUSE = 6


@dataclass(frozen=True)
class Pattern:
    """A row of the table: a regular expression, and what a line that matches it means."""

    cause: Cause
    blame: Blame
    retry: bool
    priority: Priority
    regex: str
    in_warnings: bool = False  # whether it counts in a line that is logged as a warning or as information
    from_site: bool = False


def _any_of(phrases: str) -> str:
    return "|".join(line.strip() for line in phrases.strip().splitlines())


def _row(
    cause: Cause, blame: Blame, retry: bool, priority: Priority, phrases: str, in_warnings: bool = False
) -> Pattern:
    in_warnings |= cause in ("numerics", "preempted", "node_lost", "hang")
    return Pattern(cause, blame, retry, priority, _any_of(phrases), in_warnings)


_FOLLOW_ON, _PEER_LOST, _AMBIGUOUS, _CRASH, _SYMPTOM, _EXCEPTION, _CAUSE = Priority
_TAG = r"^(\[\S+\]:? ?)?"
# Where a message can start: at the start of the line, or after a tag, a time or a logger's prefix.
_START = r"(^\s*|[\]:)|Z] +|\bE {2,}| - |^#\d+ [\d.]+ +)"
EXCEPTION_NAME = r"([\w.]*[a-zA-Z](Error|Exception)(\(\w+\))?|([a-z_]\w*\.)+[A-Z]\w*[a-z]\w*)"

# fmt: off
HARMLESS = _any_of(rf"""
    \bretrying\b|will retry|will be retried|trying again|falling back|continuing (with|anyway)|\bignoring\b
    unable to register cu|config param |exception ignored|{_TAG}\s*(raise |assert |except |\++ )
    \b(XFAIL|(?-i:PASSED|SKIPPED))\b|failed call to cuInit|TF-TRT|computation placer already
    dependency resolver does not currently|coredump_hook\.cc""")
WARNING = _any_of(rf"""
    (?-i:{_TAG}[IW](\d{{4}})? |\b[IW]\d{{3,4}} \d\d:|: [IW] |\[W\w* \S+:\d+\])
    (?-i:(^|[^=\w])(WARNING|INFO|DEBUG)\b|\wWarning: |^\s*[Ww]arning: )""")
# An uncaught exception counts whatever words its message has.
UNCAUGHT = rf"(?-i:{_TAG}(E +)?[\w.]*(Error|Exception): )"
PROGRESS = r"\b(steps?|iter|iteration|epoch|batch)\b\W{0,3}\d|\bloss\W{1,3}\d|\d(it/s|s/it)"
LAUNCHER = r"ChildFailedError|ProcessExitedException|killing subprocess|closing signal"

# The rows that have a name are treated specially by `evidence` or `triage`.
PACKAGE_INDEX = _row("code", "unclear", False, _FOLLOW_ON, r"looking in (indexes|links): ", in_warnings=True)
INDEX_UNREACHABLE = _row("network", "unclear", True, _AMBIGUOUS, r"""
    Retry\(total=0,.*after connection broken|could not fetch url \S+ (connection error|.*too many (429|50\d))
    W: Failed to fetch \S+ +(could not|cannot|unable|temporary|connection|50\d)""", in_warnings=True)
PACKAGE_NOT_FOUND = _row("image", "test", False, _CAUSE, r"""
    no matching distribution found|could not find a version that satisfies|unable to locate package
    has no installation candidate""")
DEVICE_IN_USE = _row("hardware", "infra", True, _CAUSE, r"""
    (/dev/(vfio|accel)|iommu).*(resource busy|operation not permitted)|tpu is already in use
    libtpu.so (is )?already in use|cuda.capable devices?\S* (is/are|are) busy or unavailable
    cudaErrorDevicesUnavailable|CUDA_ERROR_DEVICE_UNAVAILABLE""")
SIGTERM_CAUGHT = _row("preempted", "infra", True, _CAUSE, r"preemption_notifier.*sigterm caught")
# Whose fault these three are depends on the other end of the connection, which `endpoints` finds.
HTTP_STATUS = _row("network", "unclear", True, _AMBIGUOUS, r"""
    \b(429|50[0234]),?:? \(?(server error|client error|too many req)
    \b50[234],?:? \(?(service (temporarily )?unav|bad gateway|gateway time)
    \b500,?:? internal (server )?error|too many (429|50\d) error responses|\(SlowDown\)|reduce your request rate
    (\bhttp|status|response|\berror)[ _]?(error|response|status|code)?( ?code)?\W{1,3}(429|50[0234]|52[0-4])\b
    (HTTP|Response|Status|Api|Server)\w*Error\W{1,3}(429|50[0234])\b|\b408:? (client error|request time)
    error occurred \((50[0234]|InternalError|ServiceUnavailable|RequestTimeout|Throttling\w*)\)
    (exceptions|errors?)\.(ServiceUnavailable|InternalServerError|GatewayTimeout|BadGateway|TooManyRequests)
    \bcode: (TooManyRequests|SlowDown|InternalError|ServiceUnavailable)\b|<Response \[(429|50[0234])\]>
    we encountered an internal error|Service\w*(Exception|Error): 50\d""")
CONNECTION_FAILED = _row("network", "unclear", True, _AMBIGUOUS, r"""
    connection reset by peer|packet_write_wait|client_loop: send disconnect|ssh: connect to host
    name or service not known|(could not|couldn't|unable to|failed to) resolve\b|network is unreachable
    no route to host|connection (to \S+ )?timed out|read (operation )?timed out|(Read|Connect)Timeout|i/o timeout
    IncompleteRead|ChunkedEncodingError|max retries exceeded|(couldn.{1,3}t|could not|cannot|can't) (connect to|reach)
    unable to connect to endpoint
    dns (resolution failed|error)|RemoteDisconnected|closed by remote host|no address associated with hostname
    got completion.*with (error|status)|IBV_WC_RETRY_EXC_ERR|ibv_\w+ failed|RemoteProtocolError|ProxyError
    rpc failed; (curl (6|7|18|28|35|5[256]|92)|result=)|remote end hung up|fatal: early eof|unexpected disconnect
    curl: \((6|7|18|28|35|5[256]|92)\)|gnutls(_handshake\(\) failed| recv error)|SSL_ERROR_SYSCALL|SSLEOFError
    empty reply from server|failed to connect to \S+ port|CondaHTTPError|error sending request for url
    mirror sync in progress|hash sum mismatch
    failed to fetch \S+ +(file has unexpected|connection failed|unable to con)
    \bE(CONNRESET|TIMEDOUT|AI_AGAIN|HOSTUNREACH)\b
    AWS Error (NETWORK_CONNECTION|SLOW_DOWN|INTERNAL_FAILURE|SERVICE_UNAVAILABLE)
    (curlCode:|curl returned error code) (6|7|18|28|35|5[256])\b|file should be of size \d+ but has size
    (request|operation) timed out|network timeout|retry attempts failed|retrieval incomplete|ServerDisconnected
    cas service error.*request failed after|error occurred while downloading using .hf_transfer""")
CONNECTION_CLOSED = _row("network", "unclear", True, _PEER_LOST, r"""
    connection (closed|refused|aborted)|socket closed|broken ?pipe|failed to connect to all addresses
    (?-i:UNAVAILABLE(: |$))|ncclRemoteError|remote process exit|socket recv failed|DistNetworkError|UnavailableError:
    \b\w*Connect(ion)?\w*Error|failed to meet rendezvous|transport endpoint is not connected""")
NAME_SERVER_DOWN = _row("network", "infra", True, _CAUSE, r"""
    (errno -3\]|: ) ?temporary failure in name resolution|temporary failure resolving '
    \[Errno -3\] try again|getaddrinfo EAI_AGAIN|lookup \S+ on \S+:53: (server misbehaving|.*i/o timeout)""")
STORAGE_FAILED = _row("network", "infra", True, _CAUSE, r"""
    (\[Errno \d+\]|:) (input/output error|remote i/o error|cannot send after transport endpoint shutdown)
    (\[Errno \d+\]|:) (host is down|structure needs cleaning)|stale (nfs )?file handle
    (OSError: \[Errno 107\]|(/\S+|directory):) transport endpoint is not connected|endpoint is not connected: '
    nfs: server \S+ not responding|LustreError: .*(evicted|connection to .* was lost)""")
# What any client says of a transfer that broke. It counts only where the other end is a service.
TRANSFER_BROKE = _row("network", "unclear", True, _FOLLOW_ON, r"""
    timed out|time-?out (of \S+ (\w+ )?)?(was reached|exceeded|elaps)|deadline exceeded|unexpected.eof|: EOF$|hang up
    connection (was )?(broken|lost|dropped|interrupted)|stream (error|closed)|SSL_(read|write|connect)|bad record mac
    handshake ?(fail|timeout|error)|rate.?limit(ed| exceeded| reached)|server (is busy|error)|temporarily unavailable
    service unavailable|backend error|try again later|: (429|50[0234]|52[0-4])\b""")
CRASHED = _row("code", "unclear", False, _CRASH, r"""
    segmentation fault|SIGSEGV|bus error|illegal instruction|double free|floating point exception
    (free|malloc)\(\): (invalid|corrupted)|corrupted (size|double-linked)|stack smashing
    DataLoader worker \(pid.*\) exited unexpectedly""")
ABORTED = _row("code", "test", False, _CRASH, rf"""
    check failed:|non-ok-status|LLVM ERROR|(?-i:(^|\] |: )F(\d{{4}})? \S)|{_START}what\(\): |panicked at""")
CHILD_KILLED = _row("out_of_memory", "test", False, _CRASH, r"""
    (exit ?code|return ?code)\W{1,4}-9\b|signal 9 \((SIGKILL|Killed)\)
    (with|by) (signal:? |<Signals\.)(SIGKILL|Killed)""")
TEST_FAILED = _row("code", "test", False, _FOLLOW_ON, rf"""
    (?-i:{_TAG}(FAILED|FAIL:|\[  FAILED  \]) )""")
# An exception or a report that only points to another failure.
WRAPPER = _row("code", "unclear", False, _FOLLOW_ON, r"""
    ChildFailedError|ProcessExitedException|ProcessRaisedException|SignalException|CalledProcessError
    BrokenProcessPool|_InactiveRpcError|KeyboardInterrupt|fatal python error|core dumped|\bKilled\b
    (exit(ed|s)?|terminated|failed).{0,30}(code|status)|BackoffLimitExceeded|entire process down
    CUDA_LAUNCH_BLOCKING|TORCH_USE_CUDA_DSA|asynchronously reported|killing subprocess|closing signal
    terminate called|(root cause|errors?|logs?|stack ?trace|messages?|printed) above|see above|RayTaskError
    (actor|worker|process|engine|server|child|loop)\w*( \S+){0,3} (died|is dead|crashed|exited unexpectedly)
    (engine|worker|server)\w*( \w+)? (failed to start|initialization failed)|EngineDead|_RemoteTraceback
    Caught \w+ in (DataLoader worker|replica|pin memory)|CheckpointException|CancelledError""")
# The exceptions that a mistake in a program raises. An infrastructure message in one is only quoted.
PROGRAMMING_ERROR = _row("code", "test", False, _EXCEPTION, rf"""
    (?-i:{_START}(Assertion|Type|Key|Attribute|Name|Index|ZeroDivision|UnboundLocal|Syntax)Error(:|$))
    (?-i:(\bE {{2,}}| - )(assert |Failed: ))""")
EXCEPTION = _row("code", "test", False, _EXCEPTION, rf"""
    (?-i:{_START}{EXCEPTION_NAME}: |{_START}[\w.]*[a-zA-Z](Error|Exception):?$)
    (?-i:{_TAG}(Exception|panic|StopIteration)(: |$))""")
WRONG_NUMBERS = _row("numerics", "test", False, _CAUSE, r"""
    not equal to tolerance|(arrays|tensor-likes|scalars) are not (almost )?(equal|close)|FloatingPointError
    (found|detected|encountered|due to|got|returned|contains?|has|had|result) (an? |either )?`?(nan|inf|non-?finite)s?\b
    \bnans? (loss|detected|encountered|found|values|in )|(loss|gradients?) (is|are|became) (nan|inf|not finite)\b
    invalid value \((nan|inf)\)|loss scale already at minimum|(loss|training) (has )?diverged|is non-finite""")

PATTERNS = (
    PACKAGE_INDEX,
    INDEX_UNREACHABLE,
    # These two would match causes further down, and are not causes.
    _row("hang", "unclear", True, _PEER_LOST, r"""
        allocate more than 1EB|failed to retrieve preemption notice|preemption.*(was cancelled|CANCELLED:)"""),
    _row("config", "unclear", False, _CAUSE, r"disk quota exceeded"),
    _row("config", "infra", False, _CAUSE, r"""
        shared memory segment.*no space left|/dev/shm.*no space left
        strict decoding error|no matches for kind|^seatrial: the test asks for \S+, and its host has
        server doesn't have a resource type|api has not been used in project|SERVICE_DISABLED
        billing (account )?.{0,40}(disabled|not enabled)|driver/library version mismatch
        system has unsupported display driver|invalid_grant|gke-gcloud-auth-plugin.*not found
        (cluster|local)queue \S+ (is inactive|is stopped)"""),
    _row("config", "infra", True, _CAUSE, r"""
        E: (could not get lock|unable to acquire the dpkg).*(held by|using it|11:)"""),
    DEVICE_IN_USE,
    _row("hardware", "infra", True, _CAUSE, r"""
        uncorrectable (ecc error encountered|nvlink error detected)
        (ECC|NVLINK)_UNCORRECTABLE|cudaError\w*Uncorrectable
        (cuda|nccl|nvml|nvrm|nvidia|hbm|tpu|gpu)\b.*(uncorrectable|uncontained|double.bit) (ecc|nvlink|error|hbm|memory)
        gpu is lost|fallen off the bus|\bxid\b( \(\S+\))?:? (48|6[234]|7[49]|9[245]|119|120|14[0359]|154)\b
        RmInitAdapter failed|waiting for (rpc from|\w+ response from gpu\d*) gsp|NV_ERR_(GPU_IS_LOST|\w*RESET)
        NVML_?Error_?(Gpu_?Is_?Lost|Driver_?Not_?Loaded|Reset_?Required)|^\S* ?No devices were found\W*$
        CUDA_ERROR_(CONTAINED|HARDWARE_\w+)|could not select device driver.*gpu|OCI runtime.*/(run|dev)/nvidia
        amdgpu.*(uncorrectable hardware error|gpu reset\S* failed)|ROCk module is not loaded
        hsa api call failure at.*rocminfo|NRT_EXEC_HW_ERR_\w*UE\b
        (multi|double).bit ecc error|ecc (uncorrectable|double.bit) error (was )?(detected|occurred|encountered)
        EDAC \w+: [1-9]\d* UE |mce: \[hardware error\]|AER: uncorrected|I/O error, dev \w+|EXT4-fs error
        unable to determine the device handle|gpu requires reset|row remapping fail|over nvlink or a hardware error
        (802|cuda\w* (error|failure))\W{1,3}system not yet initialized
        ERROR_SYSTEM_NOT_READY|nvidia-container-cli: .*error
        \bici (link|port).{0,40}(down|fail|error)|hbm (parity|ecc) error|chip.{0,20}(is unhealthy|not responding)
        no healthy devices|unhealthy devices|UNHEALTHY_TENSORFLOW|bad tpu chip|machine check exception
        couldn't communicate with the nvidia driver|slice_failure_(hw|chip|init)|failed to initialize nvml: unknown
        nvlink information as all links are inactive|failed to bind nvlink sharp
        START_SESSION failed|detected TPU session error|contact GCE with UUID|hardware stack error"""),
    _row("hardware", "unclear", True, _CRASH, r"TPU_RET_CHECK"),
    _row("out_of_memory", "test", False, _CAUSE, r"""
        out of memory|Out_?Of_?Memory|\b(_?Array)?MemoryError|OOMKilled|\boom[-_ ]kill|\bOOM when|std::bad_alloc
        cannot allocate memory|can't allocate memory
        _STATUS_ALLOC_FAILED|(not enough|insufficient) (\w+ )?memory (to|for)
        RESOURCE_EXHAUSTED.*(allocat|hbm|vmem|memory)|exceeded (hbm|vmem) capacity|exceeded.*scoped vmem
        low on resource: memory|node running low on memory|failed to cuda (host )?c?alloc|out of resource: shared mem
        (larger than|exceeds|no) (the )?available (\w+ ){0,2}memory|tokens that can be stored in kv cache
        free memory.{0,80}less than desired"""),
    _row("config", "test", False, _CAUSE, r"""
        unexpected bus error encountered in worker|DataLoader worker .*killed by signal: bus error
        low on resource: ephemeral|ephemeral local storage usage exceeds|usage of emptydir volume"""),
    SIGTERM_CAUGHT,
    _row("preempted", "infra", True, _CAUSE, r"""
        preempted (to accommodate a|in order to admit|by (a )?pod|by \S+ on node)|imminent node shutdown
        instances\.preempted|(?-i:[sS]tate\W{1,4}PREEMPTED|DUE TO PREEMPTION)|PreemptionByScheduler
        \b(instance|vm|tpu|node|slice|pod)\b( \S+)? (was|has been|is being) preempted|terminateOnHostMaintenance
        \b(instance|vm|tpu|node|host)\b.{0,60}(due to|undergoing|terminated by|hit by) (a )?(host )?maintenance
        termination is imminent|spot (instance )?(interruption|termination|eviction)|lame workers found
        runner has received a shutdown signal|system (is going down for|will) (power ?off|reboot|halt)
        actor's node was preempted|EvictionByEvictionAPI
        eviction api: evicting|deleting pod for node scale down|stateInitiator\W+SERVICE"""),
    _row("node_lost", "infra", True, _CAUSE, r"""
        NodeNotReady|node no longer exists|taint manager: deleting|TaintManagerEviction|kubelet stopped posting
        instances\.hostError|node \S+ which was running pod.{0,80}unresponsive|\bNodeLost\b|(?-i:DUE TO NODE FAILURE)
        ssh: connect to host \d.*no route to host|node with \w+ id.*marked dead|because its node has died
        NodeDiedError|srun: error: node failure|node it was running on is dead|lost communication with a remote daemon
        runner.{0,60} lost communication with the server"""),
    _row("capacity", "infra", True, _CAUSE, r"""
        no more capacity in the zone|RESOURCE_POOL_EXHAUSTED|does not have enough resources available|(?-i:STOCKOUT)
        insufficient (reserved capacity\. contact|(regional|project) quota to satisfy)|stockout.*\[EID:
        FailedScaleUp|insufficient capacity\. try|InsufficientInstanceCapacity|GCE (out of resources|quota exceeded)
        quota (limit )?'\w+'.{0,20}(exceeded|exhausted)
        quota exceeded for quota|exceed quota limits|(?-i:QUOTA_EXCEEDED)
        forbidden: exceeded quota|insufficient( unused)? quota for \S+ in flavor
        reached \w+ limit. please request an inc
        (ResourceExhausted|RESOURCE_EXHAUSTED|\(gcloud\.|googleapi|"message":).*(quota|insufficient capacity)
        reservation.{0,80}(not have (enough|avail|suff)|insufficient (capacity|resources))"""),
    _row("capacity", "infra", True, _CRASH, r"""
        nodes are available.*insufficient|max node group size reached|WAITING_FOR_RESOURCES"""),
    _row("config", "unclear", False, _AMBIGUOUS, r"""
        nodes are available.*(didn't match|untolerated taint)|FailedMount|MountVolume\.\w+ failed"""),
    NAME_SERVER_DOWN,
    STORAGE_FAILED,
    _row("network", "infra", True, _CAUSE, r"""
        net/http: tls handshake timeout|(?-i:toomanyrequests: )|failed calling webhook|etcdserver: request timed
        failed to pull image.*(i/o timeout|connection reset|unexpected eof|\b(429|50[0234]) [a-z])
        FailedCreatePodSandBox|unable to connect to the server: |IBV_WC_PORT_ERR
        \b(mlx5|ib|efa)_?\d.{0,20} link (is )?down
        got async (error )?event\b.{0,20}(port error|catastrophic|device fatal)
        \b(srun|sbatch|salloc): error: .*(communication connection failure|munge (en|de)code failed|prolog fail)
        \b(srun|sbatch|salloc): error: .*(socket timed out on send/recv|unable to contact slurm controller)"""),
    PACKAGE_NOT_FOUND,
    _row("image", "test", False, _CAUSE, r"""
        failed to pull image|manifest unknown|manifest for \S+ not found|InvalidImageName|exec format error
        \bImportError\b|ModuleNotFoundError|no module named|undefined symbol|cannot open shared object file
        GLIBC(XX)?_[\d.]+' not found|mismatched pjrt|pjrt.{0,40}version.*(mismatch|older|incompatible)
        jaxlib (is )?version.*(requires|incompatible)|no kernel image is available|unsupported ptx version
        ptx was compiled with an unsupported|driver version is insufficient|nvidia driver.{0,30}too old
        loaded runtime cudnn library|numpy.dtype size changed|compiled using numpy 1|ResolutionImpossible
        version (\w+ )?(mismatch|incompatib|does not match)
        (incompatible|different|unsupported) (\w+ ){0,2}versions?\b
        conflicting dependencies|requires a different python
        failed (building wheel|to build)|metadata-generation-failed
        executable file not found|: command not found|not compiled with cuda|libtpu.{0,40}(too old|out of date)
        requires a libtpu version|protobuf.{0,30}VersionError|descriptors cannot (not )?be created
        no solution found when resolving|unmet dependencies|E: failed to fetch \S+ +404|E: the repository '
        not a supported wheel|PackageNotFoundError|PackagesNotFoundError|operator \S+::\S+ does not exist
        libdevice not found|CUDA_HOME.{0,30}(not set|does not exist)"""),
    _row("image", "test", False, _AMBIGUOUS, r"ImagePullBackOff|ErrImagePull|back-off pulling image"),
    WRONG_NUMBERS,
    _row("numerics", "test", False, _SYMPTOM, r"""
        (loss|grad[ _]?norm)['"]?( ?[:=] ?| )[-+]?(nan|inf)\b"""),
    _row("config", "test", False, _CAUSE, r"""
        unknown flags? in|unknown command line flag|unrecognized (arguments|option|flag)|flags parsing error
        arguments are required|invalid choice:|no such option|UnrecognizedFlagError|IllegalFlagValue
        ValueError: '\w+' not in '|was passed at the command line but
        validation errors? for \w|not used by the \w+Parser
        (omegaconf|hydra)\.errors|could not override|denied the request|CreateContainerConfigError
        (secret|configmap|serviceaccount) "\S+" not found|localqueue \S+ doesn't exist|is invalid: (spec|metadata)
        invalid device ordinal|duplicate gpu detected|number of devices.*(must|does not|product)
        (accelerator.?type|runtime.?version|topology).{0,60}(not found|not supported|invalid)
        bucket does not exist|FileNotFoundError|can't open file|matched no objects|no urls matched
        GatedRepoError|RepositoryNotFoundError|gated repo|environment variable \S+ (expected|is not set)
        : unbound variable|must be divisible by|should be divisible by|api.?key (is )?not (configured|set)
        fatal: (repository \S+ not found|remote branch \S+ not found|could not read username|couldn't find remote ref)
        AccessDenied|does not have \S+ (access|permission)
        exceptions\.Forbidden|\b40[13]:? (forbidden|client|unauth)"""),
    _row("config", "unclear", False, _CAUSE, r"""
        PERMISSION_DENIED|PermissionDenied|is forbidden:|DefaultCredentialsError|UNAUTHENTICATED
        no space left on device|permission denied \(publickey|too many open files|certificate verify failed
        PytorchStreamWriter failed writing file|inline_container\.cc.*unexpected pos"""),
    _row("code", "test", False, _CAUSE, r"""
        assertion `.*failed|device-side assert triggered|illegal memory access|ERROR_ILLEGAL_ADDRESS
        misaligned address|mosaic failed to compile|RET_CHECK failure|core halted unexpectedly
        address already in use|EADDRINUSE"""),
    _row("hardware", "unclear", True, _CRASH, r"""
        tpu initialization failed|no (cuda-capable device|cuda gpus|tpu devices)|no jellyfish device|core halted
        cuda unknown error|cuda driver initialization failed|ERROR_NO_DEVICE|unspecified launch failure
        failed to get global tpu topology|failed to initialize nvml|program or fatal error occurred
        tpu system has not been initialized"""),
    _row("hang", "unclear", True, _AMBIGUOUS, r"""
        barrier timed out|collective operation timeout|detects a hang|hang detected|DEADLINE_EXCEEDED
        timed out (after|waiting|initializing)|(socket|wait|watchdog) timeout|RendezvousTimeout|DistStoreError
        watchdog got stuck|waiting for.{0,60}may be stuck|termination timeout for|DeadlineExceeded|TimeoutExpired
        active longer than specified deadline|^Timeout \(\d+:|Failed: Timeout|client socket has timed out
        (?-i:DUE TO TIME LIMIT)|^\++ timeout \++$|(Killed|Terminated) +timeout |timeout: sending signal"""),
    _row("node_lost", "unclear", True, _AMBIGUOUS, r"stopped sending heartbeats|heartbeat timeout"),
    HTTP_STATUS,
    CONNECTION_FAILED,
    CONNECTION_CLOSED,
    _row("code", "unclear", False, _PEER_LOST, r"""
        distributed service detected fatal|error from coordination service|stopping coordination service
        DistBackendError|nccl(Internal|System|UnhandledCuda)Error|nccl error|nccl operation.*failed
        test nccl failure
        another task (died|failed)|detected by watchdog|communicator was aborted|CoordinationService/"""),
    CRASHED,
    ABORTED,
    CHILD_KILLED,
    WRAPPER,
    PROGRAMMING_ERROR,
    EXCEPTION,
    TEST_FAILED,
    TRANSFER_BROKE,
)
# fmt: on

# The reasons that Kubernetes, Kueue or a backend gives for a whole pod or host, in lower case.
REASONS: dict[str, tuple[Cause, Blame, bool]] = {
    **dict.fromkeys(["oomkilled", "out_of_memory"], ("out_of_memory", "test", False)),
    **dict.fromkeys(
        ["preempted", "preempting", "preemptionbyscheduler", "terminated", "shutdown", "nodeshutdown"],
        ("preempted", "infra", True),
    ),
    "evictionbyevictionapi": ("preempted", "infra", True),
    **dict.fromkeys(
        ["nodelost", "nodenotready", "deletionbytaintmanager", "deletionbypodgc"],
        ("node_lost", "infra", True),
    ),
    "deletionbygcpcontrollermanager": ("node_lost", "infra", True),
    "unexpectedadmissionerror": ("hardware", "infra", True),
    "unschedulable": ("capacity", "infra", True),
    **dict.fromkeys(["errimagepull", "imagepullbackoff", "invalidimagename"], ("image", "test", False)),
    "createcontainerconfigerror": ("config", "test", False),
    "deadlineexceeded": ("hang", "unclear", True),
}
