"""Run the job that comes on stdin, detached, with a thread for each host."""

import json
import os
import select
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

folder, job = Path(sys.argv[1]), json.load(sys.stdin)
failures = []


def copy(output, log, quiet):
    """Copy what comes within so many seconds, and say whether anything did."""
    data = select.select([output], [], [], quiet)[0] and os.read(output, 1 << 16)
    return data and log.write(data)


def why_stop():
    if (folder / "deleted").exists():
        return "deleted"
    return "deadline" if time.monotonic() > deadline else "stopped" if failures else None


def members(groups):
    for process in psutil.process_iter(["name", "cmdline"]):
        with suppress(OSError):
            if os.getpgid(process.pid) in groups and (words := process.info["cmdline"]):
                yield " ".join([process.info["name"], *(Path(w).name for w in words if w.endswith(".py"))])


def run_host(host):
    env = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ} | job["env"]
    env |= {"SEATRIAL_HOST_INDEX": str(host), "SEATRIAL_HOST_COUNT": str(job["hosts"])}
    if job["archive"]:
        env["SEATRIAL_WORKDIR"] = str(folder / f"workdir-{host}")
        Path(env["SEATRIAL_WORKDIR"]).mkdir()
        subprocess.run(["tar", "-xzf", job["archive"], "-C", env["SEATRIAL_WORKDIR"]], check=True)
    (output, sink), groups, reason = os.pipe(), [], None
    streams = {"stdin": subprocess.DEVNULL, "stdout": sink, "stderr": sink}
    with (folder / f"host-{host}").open("ab", buffering=0) as log:
        for phase, script in job["scripts"].items():
            command = ["bash", "-euo", "pipefail", "-c", script, phase]
            bash = subprocess.Popen(
                command, env=env, cwd=env.get("SEATRIAL_WORKDIR"), process_group=0, **streams
            )
            groups.append(bash.pid)
            while bash.poll() is None and not (reason := why_stop()):
                copy(output, log, 0.02)
            if bash.returncode != 0:
                failures.append(host)
                break
        (folder / f"ended-{host}").touch()
        os.close(sink)
        for number, quiet in ((signal.SIGTERM if reason else 0, 0.5 if reason else 2), (signal.SIGKILL, 0)):
            killed = [] if reason else sorted(set(members(groups)))
            for group in groups:
                with suppress(ProcessLookupError):
                    os.killpg(group, number)
            end = time.monotonic() + 60
            while copy(output, log, quiet) and time.monotonic() < end:
                pass
    if reason != "deleted":
        code = bash.wait()
        draft = folder / f"draft-{host}"
        draft.write_text(json.dumps([code if code >= 0 else 128 - code, phase, reason, killed]))
        draft.rename(folder / f"exit-{host}")


if not os.fork():
    try:
        for host in range(job["hosts"]):
            (folder / f"host-{host}").touch()
        (folder / "started").touch()
        deadline = time.monotonic() + job["timeout"]
        with ThreadPoolExecutor(job["hosts"]) as pool:
            list(pool.map(run_host, range(job["hosts"])))
    finally:
        (folder / "running").unlink()
