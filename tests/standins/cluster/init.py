"""Runs one command as a container runtime would, so that nothing it starts outlives it.

Standard input holds the order that `launch` wrote. A further byte asks for SIGTERM, and its end kills all,
which therefore also happens when the tests are killed. The exit code is the command's, or 128 + its signal.
"""

import ctypes
import json
import os
import select
import signal
import sys

PR_SET_CHILD_SUBREAPER = 36


def status(pid, field):
    try:
        with open(f"/proc/{pid}/status", "rb") as lines:  # noqa: PTH123 (pathlib is slow to import)
            return next((line.split()[1] for line in lines if line.startswith(field + b":")), b"0")
    except OSError:
        return b"0"


def handles_sigterm(pid):
    return int(status(pid, b"SigCgt"), 16) >> (signal.SIGTERM - 1) & 1


def start(order):
    if pid := os.fork():
        return pid
    try:
        os.setsid()
        os.chdir(order["cwd"])
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored, signal.SIG_DFL)
        os.execvpe(order["argv"][0], order["argv"], order["env"])
    except Exception as error:
        print(f"exec: {order['argv'][:1]}: {error}", file=sys.stderr, flush=True)
    os._exit(128)


def supervise(main, wakeups):
    stopping = False
    while True:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == main:
                code = os.waitstatus_to_exitcode(ended[1])
                return code if code >= 0 else 128 - code
        if stopping and handles_sigterm(main):
            os.kill(main, signal.SIGTERM)
            stopping = False
        for ready in select.select([0, wakeups], [], [], 0.05 if stopping else None)[0]:
            if not os.read(ready, 4096):
                os.kill(main, signal.SIGKILL)
                os.waitpid(main, 0)
                return 137
            stopping |= ready == 0


def kill_the_rest():
    """Orphans become this process's children, so killing children until there are none reaches all."""
    try:
        while True:
            os.waitpid(-1, os.WNOHANG)
            pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]  # noqa: PTH208
            children = [pid for pid in pids if int(status(pid, b"PPid")) == os.getpid()]
            for pid in children:
                os.kill(pid, signal.SIGKILL)
            for pid in children:
                os.waitpid(pid, 0)
    except ChildProcessError:
        return


def run():
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    wakeups, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    size = int(read_exactly(10))
    code = supervise(start(json.loads(read_exactly(size))), wakeups)
    kill_the_rest()
    os._exit(code)


def read_exactly(size):
    data = b""
    while len(data) < size:
        data += os.read(0, size - len(data)) or sys.exit(137)
    return data


def launch(argv, env, cwd):
    """The command that starts this script, and what to write to its standard input."""
    order = json.dumps({"argv": list(map(str, argv)), "env": env, "cwd": str(cwd)}).encode()
    return [sys.executable, "-I", "-S", __file__], b"%10d" % len(order) + order


if __name__ == "__main__":
    run()
