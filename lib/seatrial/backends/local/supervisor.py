"""Runs one workload, detached from the flow. A script for `python -I -S`: it imports only what is quick.

    supervisor            stops all hosts when one fails, and starts them over if the test allows that
      runner, one a host  copies the log, keeps the deadline, and inherits the host's orphans
        guard             leads the host's process group, and kills it if the runner dies
        bash              setup, then run

Each cleans up after the death of the others. Only an unreaped child, or the group that one leads, is ever
signalled, so no recycled pid can be. The job comes on stdin; stdout is the lock, held by all but bash.
"""
# ruff: noqa: PTH108, PTH123, PTH208 (pathlib is slow to import)

import _socket
import errno
import marshal
import os
import select
import signal
import sys
import time
from contextlib import suppress

GRACE = 2.0  # seconds from SIGTERM to SIGKILL
# After a script has ended, its output is read until it closes or is quiet for so long, and no longer than so.
QUIET, DRAIN = 5.0, 60.0
DUMP = 7.0  # for taking the stacks, before SIGTERM at the deadline
EXITING = 0.25  # for a process that has closed its output to end too
GIVE_UP = 2.0  # on what SIGKILL does not end: another user's process, or one stuck in a driver
PASSED, FAILED, STOPPED, RESTARTABLE, INTERRUPTED = RESULTS = (0, 10, 11, 12, 13)  # a runner's exit codes
GUARD = "trap '' TERM INT HUP QUIT USR1 USR2; read _; kill -s KILL 0"
PR_SET_CHILD_SUBREAPER = 36
PORTS = range(20000, 30000)  # below those that the kernel gives to clients

if sys.platform == "linux":
    import ctypes


def claim_port() -> tuple[int, _socket.socket]:
    """Return a free TCP port, and the socket that keeps other workloads from choosing it.

    A script may take minutes to bind its port, so the claim is the UDP port of that number.
    """
    for step in range(len(PORTS)):
        port = PORTS[(os.getpid() + step) % len(PORTS)]
        claim, probe = _socket.socket(type=_socket.SOCK_DGRAM), _socket.socket()
        try:
            probe.bind(("", port))  # as torchrun and JAX do; it never listens
            claim.bind(("127.0.0.1", port))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:  # a machine with no network runs tests all the same
                continue
        finally:
            probe.close()
        return port, claim
    raise OSError(f"no port from {PORTS[0]} to {PORTS[-1]} is free")


class LocalJob:
    def __init__(self) -> None:
        job = marshal.loads(sys.stdin.buffer.read())
        self.folder: str = job["folder"]
        self.bash: str = job["bash"]
        self.hosts: int = job["hosts"]
        self.scripts: dict[str, str] = job["scripts"]
        self.env: dict[str, str] = job["env"]
        port, self.port_claim = claim_port()
        self.env["SEATRIAL_COORDINATOR"] = f"127.0.0.1:{port}"
        self.timeout: float = job["timeout"]
        self.max_restarts: int = job["max_restarts"]
        self.restart_codes: list[int] = job["restart_codes"]
        self.has_workdir: bool = job["has_workdir"]
        self.journal = os.open(f"{self.folder}/journal", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self.deleted = os.open(f"{self.folder}/deleted", os.O_RDWR)  # never read, so that all runners see it
        self.epoch = time.time() - time.monotonic()

    def now(self) -> float:
        """Return the workload's own time. It starts as the wall clock's, but neither steps nor runs in sleep."""
        return self.epoch + time.monotonic()

    def begin(self) -> None:
        started = self.now()
        self.deadline = started + self.timeout
        self.record("started", started, self.deadline, self.hosts, "\nepoch", self.epoch)

    def is_removed(self) -> bool:
        return not os.access(f"{self.folder}/journal", os.F_OK)

    def record(self, *words: object) -> None:
        os.write(self.journal, f"{' '.join(map(str, words))}\n".encode())


class HostRunner:
    def __init__(self, job: LocalJob, host: int, orders: int) -> None:
        self.job, self.host, self.orders = job, host, orders
        self.log = os.open(f"{job.folder}/host-{host}.log", os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        self.last_output = 0.0
        if (size := os.fstat(self.log).st_size) and os.pread(self.log, 1, size - 1) != b"\n":
            os.write(self.log, b"\n")  # the last start was killed in the middle of a line
        # A new pipe for each start, since a slow sender keeps its byte in the old one.
        interrupt = f"{job.folder}/interrupt-{host}"
        with suppress(FileNotFoundError):
            os.unlink(interrupt)
        os.mkfifo(interrupt, 0o600)
        self.interrupt = os.open(interrupt, os.O_RDWR)
        # Not the file itself, which `echo > /dev/stderr` would truncate.
        self.output, self.script_output = os.pipe()
        self.output_open = True
        self.child_ended, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        adopt_orphans()
        lifeline, _held_until_death = os.pipe()
        stdin = [(os.POSIX_SPAWN_DUP2, lifeline, 0)]
        self.guard = os.posix_spawn("/bin/sh", ["sh", "-c", GUARD], {}, file_actions=stdin, setpgroup=0)
        self.script = 0  # like the guard, a pid until it is reaped
        self.code = 0
        self.reason: str | None = None

    def run(self) -> int:
        for phase, script in self.job.scripts.items():
            self.watch(seconds=0)
            if not self.reason:
                self.start(phase, script)
            while self.script and not self.reason:
                # Short waits, to see if the folder is removed.
                self.watch(min(2, self.job.deadline - self.job.now()))
            if self.code or self.reason:
                break
        at = self.job.now()
        self.job.record("ending", self.host)
        if self.reason == "deadline" and self.script:
            self.take_stacks()
        os.close(self.script_output)
        if not self.reason:
            self.drain()
        elif not self.script:
            self.code = 128 + signal.SIGTERM  # it was told to end before it began
        self.shut_down()
        if self.reason == "interrupted":
            self.code = 128 + signal.SIGKILL
        if self.reason == "abandoned":
            self.job.record("gone", self.host)
        else:
            self.job.record("exit", self.host, at, self.code, phase, self.reason or "-")
        if self.reason:
            return {"stopped": STOPPED, "interrupted": INTERRUPTED}.get(self.reason, FAILED)
        return RESTARTABLE if self.code in self.job.restart_codes else FAILED if self.code else PASSED

    def take_stacks(self) -> None:
        import subprocess

        env = self.job.env | {"SEATRIAL_HOST_INDEX": str(self.host)}
        command = [self.job.bash, "-c", env.get("SEATRIAL_STACKS", "")]
        with suppress(OSError, subprocess.TimeoutExpired):
            done = subprocess.run(command, env=env, capture_output=True, timeout=DUMP, check=False)
            self.write(done.stdout)

    def start(self, phase: str, script: str) -> None:
        env = self.job.env | {"SEATRIAL_HOST_INDEX": str(self.host)}
        try:
            if self.job.has_workdir:
                env["SEATRIAL_WORKDIR"] = env["PWD"] = f"{self.job.folder}/workdir-{self.host}"
                os.chdir(env["PWD"])
            self.script = os.posix_spawn(
                self.job.bash,
                ["bash", "-euo", "pipefail", "-c", "--", script, phase],
                env,
                file_actions=[
                    (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                    (os.POSIX_SPAWN_DUP2, self.script_output, 1),
                    (os.POSIX_SPAWN_DUP2, self.script_output, 2),
                ],
                setpgroup=self.guard,
                setsigdef=signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP},
            )
        except (OSError, ValueError) as error:
            self.write(f"seatrial: cannot start bash: {error}\n".encode())
            self.code = 126

    def watch(self, seconds: float) -> None:
        """Copy output for a while, and set `reason` if a host that is still running must be stopped."""
        running = self.script
        ready = self.pump(seconds, self.orders, self.job.deleted, self.interrupt)
        if running and not self.script:
            return
        if self.is_deleted(ready) or (self.orders in ready and not os.read(self.orders, 1)):
            self.reason = "abandoned"
        elif self.job.now() >= self.job.deadline:
            self.reason = "deadline"
        elif self.orders in ready:
            self.reason = "stopped"
        elif self.interrupt in ready:
            self.reason = "interrupted"

    def is_deleted(self, ready: list[int]) -> bool:
        return self.job.deleted in ready or self.job.is_removed()

    def pump(self, seconds: float, *others: int) -> list[int]:
        """Wait for one event, copy any output to the log, and reap children. Return what is readable."""
        sources = [self.child_ended, *others] + [self.output] * self.output_open
        ready = select.select(sources, [], [], max(0, seconds))[0]
        if self.output in ready:
            data = os.read(self.output, 1 << 20)
            self.output_open = bool(data)
            self.last_output = time.monotonic()
            self.write(data)
        if self.child_ended in ready:
            os.read(self.child_ended, 4096)
            for pid, code in reap().items():
                if pid == self.script:
                    self.script, self.code = 0, code
                elif pid == self.guard:
                    self.guard = 0
        return ready

    def write(self, data: bytes) -> None:
        try:
            while data:
                data = data[os.write(self.log, data) :]
        except OSError as error:
            if self.reason != "abandoned":
                self.job.record("unwritable", error.errno)
            self.reason = "abandoned"

    def drain(self) -> None:
        """Read what a filter such as `tee` still prints, and record the processes that stay after that."""
        began = self.last_output = time.monotonic()
        while self.output_open and not self.reason:
            if (left := min(self.last_output + QUIET, began + DRAIN) - time.monotonic()) <= 0:
                break
            if self.is_deleted(self.pump(left, self.job.deleted)):
                self.reason = "abandoned"
        if self.leftovers():
            time.sleep(EXITING)
            for name in self.leftovers():
                self.job.record("killed", self.host, *name.split())

    def leftovers(self) -> set[str]:
        parents, found = parent_ids(), [os.getpid()]
        for parent in found:
            found += [pid for pid in parents if parents[pid] == parent and pid != self.guard]
        return set(filter(None, map(process_name, found[1:])))

    def shut_down(self) -> None:
        self.signal_group(signal.SIGTERM)
        self.wait_for_quiet(GRACE)
        self.signal_group(signal.SIGKILL)
        if self.script:
            self.code = 128 + signal.SIGKILL
        if self.guard:
            os.waitpid(self.guard, 0)
        kill_descendants()
        self.pump(seconds=0)

    def wait_for_quiet(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (self.script or self.output_open) and (left := end - time.monotonic()) > 0:
            self.pump(left)

    def signal_group(self, number: int) -> None:
        if self.guard:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.guard, number)


def adopt_orphans() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def reap() -> dict[int, int]:
    codes = {}
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            code = os.waitstatus_to_exitcode(ended[1])
            codes[ended[0]] = code if code >= 0 else 128 - code
    return codes


def parent_ids() -> dict[int, int]:
    """Return the parent of each process. Without /proc, there are none."""
    parents = {}
    with suppress(FileNotFoundError):
        for pid in filter(str.isdecimal, os.listdir("/proc")):
            with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as stat:
                parents[int(pid)] = int(stat.read().rpartition(b")")[2].split()[1])
    return parents


def process_name(pid: int) -> str | None:
    """Return a live process's name, with its Python file. Other arguments may hold secrets."""
    with (
        suppress(OSError),
        open(f"/proc/{pid}/comm", "rb") as comm,
        open(f"/proc/{pid}/cmdline", "rb") as line,
    ):
        if words := line.read():
            files = [word.rpartition(b"/")[2] for word in words.split(b"\0") if word.endswith(b".py")]
            return b" ".join([comm.read().strip(), *files[:1]]).decode(errors="replace")[:80]
    return None


def kill_descendants() -> None:
    """Kill all descendants. Orphans become our children, so none escapes by leaving its group."""
    end = time.monotonic() + GIVE_UP
    with suppress(ChildProcessError):  # none is left
        while time.monotonic() < end:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            if not (parents := parent_ids()):
                return
            for pid in (pid for pid in parents if parents[pid] == os.getpid()):
                with suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.002)


def run_hosts(job: LocalJob) -> set[int]:
    """Run all hosts to their end, and return their runners' exit codes."""
    # A runner that reads a byte stops its host. One that reads the end knows that the workload is lost.
    orders, give_orders = os.pipe()
    runners, codes = set(), set[int]()
    for host in range(job.hosts):
        if not (pid := os.fork()):
            os.close(give_orders)
            os._exit(HostRunner(job, host, orders).run())
        runners.add(pid)
    with os.fdopen(give_orders, "wb", buffering=0) as to_runners:
        while runners:
            pid, status = os.wait()
            if pid not in runners:
                continue
            runners.remove(pid)
            code = os.waitstatus_to_exitcode(status)
            if code not in RESULTS:
                to_runners.close()
            elif code != PASSED and codes <= {PASSED}:
                to_runners.write(b"s" * job.hosts)
            codes.add(code)
    os.close(orders)
    kill_descendants()
    return codes


def should_restart(codes: set[int]) -> bool:
    """Decide as JobSet does, except that what an interrupted host's peers exit with never counts."""
    return codes <= set(RESULTS) and (INTERRUPTED in codes or (RESTARTABLE in codes and FAILED not in codes))


def supervise(job: LocalJob) -> None:
    adopt_orphans()
    restarts = 0
    while should_restart(run_hosts(job)) and restarts < job.max_restarts:
        restarts += 1
        job.record("restart", job.now(), restarts)
        job.begin()
    job.record("end")


def main() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    job = LocalJob()
    # From this line on no `provision` starts it again.
    job.begin()
    if not os.fork():
        supervise(job)
    os._exit(0)


if __name__ == "__main__":
    main()
