"""Have a test's scripts report their Python packages, their stacks and the command that failed.

A prelude of bash runs before each script. The log is the only channel that every backend has, so the prelude
prints its reports there as marked lines, which `Reports` takes out before the log is stored.
"""

import re
import shlex
from collections.abc import Callable

from pydantic import BaseModel

from seatrial.engine.hook import DUMP, HOOK
from seatrial.spec.outcome import ScriptEnd
from seatrial.spec.workload import Workload
from seatrial.triage.stacks import Stack

MAX_PACKAGES, MAX_PYTHONS, MAX_STACKS = 5000, 20, 20_000
MAX_REPORT_BYTES = 4096  # a pipe never mixes a write of this size with another process's
_MARK = b"\x1eseatrial "
_REPORT = re.compile(re.escape(_MARK) + rb"(packages|failed|elsewhere|stack|run) ([^\n\x1e]*)\n")
_FAILED = re.compile(r"(\d{1,9}) (\d{1,9}) (\d{1,9}) (.*)")
_STACK = re.compile(r"(\d{1,9}) (\d{1,9}) (?:(\d{1,9})|\S*) (.*)")
# A Python that is started so does not load the hook. Others might, and be taken for the one that trains.
_WITHOUT_HOOK = re.compile(r"\bPYTHONPATH=(?!\S*\$\{?PYTHONPATH)|\bpython[\d.]* +-\w*[IES]\b")
# A default for the variable is taken only while that is empty, so such a script gets no hook.
_HAS_DEFAULT = re.compile(r"\$\{PYTHONPATH:?[-=][^}]")
# Joined to an empty variable, a colon puts the current folder on the path.
_JOINS = re.compile(
    r"\$(PYTHONPATH|\{PYTHONPATH(:?-)?\})\"?:|(?<!:\+):\"?\$(PYTHONPATH\b|\{PYTHONPATH(:?-)?\})"
)

# Stderr is moved to 9, so that `set -x` traces none of this. ERR knows the line; EXIT also sees an `exit`.
_PRINT = (
    r"""printf '\036seatrial failed %s %s %s %.500s\n' {line} $PPID "$(echo ${{BASHPID:-0}})" """
    r""""${{BASH_COMMAND//[[:cntrl:]]/ }}" >&9"""
)
_ON_ERROR = (
    f"{{ [[ $- != *e* ]] || ((BASH_SUBSHELL)) || {_PRINT.format(line='$LINENO')} || :; }} 9>&2 2>/dev/null"
)
_REMOVE_HOOK = '[[ -z ${_seatrial_hook:-} ]] || rm -rf "$_seatrial_hook" || :'
_ON_EXIT = f"{{ (($? == 0)) || {_PRINT.format(line=0)} || :; {_REMOVE_HOOK}; }} 9>&2 2>/dev/null"
# A backend that sets _SEATRIAL_FOLDER removes it, and so the hook of a script that was killed.
_ADD_HOOK = (
    '_seatrial_hook=$(mktemp -d "${_SEATRIAL_FOLDER:-${TMPDIR:-/tmp}}/seatrial-XXXXXX") && '
    'printf %s "$SEATRIAL_HOOK" >"$_seatrial_hook/sitecustomize.py"'
)
# Only a host whose hook knows where the log is lists packages.
_NAME_LOG = (
    "[[ $SEATRIAL_HOST_INDEX == 0 ]] && _seatrial_log=$(readlink /proc/$$/fd/1) && "
    'echo "$$ $PPID $_seatrial_log" >"$_seatrial_hook/log"'
)

# Python looks beside a script, and not in the current folder, so an installed copy may hide the workdir's.
_FIND_ELSEWHERE = """\
import sys
sys.path = [folder for folder in sys.path if folder]
import glob, importlib.util, os
here = os.path.realpath(".") + "/"
for path in glob.glob("*/__init__.py") + glob.glob("src/*/__init__.py") + glob.glob("lib/*/__init__.py"):
    name = path.split("/")[-2]
    spec = name.isidentifier() and name not in ("test", "tests") and importlib.util.find_spec(name)
    if spec and spec.has_location and not os.path.realpath(spec.origin).startswith(here):
        os.write(9, ("\\x1eseatrial elsewhere %s %s\\n" % (name, os.path.dirname(spec.origin))).encode())
"""


def with_prelude(workload: Workload) -> Workload:
    """Return the workload to give to a backend. The prelude shares a script's first line, to keep its numbers."""
    test = workload.test
    pythons = "python3 python" if re.search(r"\bpython3\s", test.run) else "python python3"
    traps = f"trap {shlex.quote(_ON_ERROR)} ERR; trap {shlex.quote(_ON_EXIT)} EXIT"
    find = f'set -- $(type -P {pythons}); timeout -s KILL 10 "$1" -c {shlex.quote(_FIND_ELSEWHERE)}'
    rest = ":${PYTHONPATH:-}" if _JOINS.search(test.run) else "${PYTHONPATH:+:$PYTHONPATH}"
    hook = f'{_ADD_HOOK} && export PYTHONPATH="$_seatrial_hook{rest}"'
    hook += "" if _WITHOUT_HOOK.search(test.run) else f" && {_NAME_LOG}"
    steps = [
        _require_gpu_model(workload),
        workload.workdir and f"[[ $SEATRIAL_HOST_INDEX != 0 ]] || ({find}) 9>&2 </dev/null >/dev/null 2>&1",
        test.setup and r"printf '\036seatrial run \n' >&2",
        not _HAS_DEFAULT.search(test.run) and f"{{ {hook}; }} 2>/dev/null",
    ]

    def prefixed(script: str, variables: str) -> str:
        # -E passes the trap into functions, and would do the same to an ERR trap of the script's own.
        inherit = "" if re.search(r"\bERR\b", script) else "set -E; "
        return f'{inherit}eval "{variables}"; {script}'

    variables = {
        "SEATRIAL_PRELUDE": "; ".join(f"{step} || :" for step in steps if step) or ":",
        "SEATRIAL_HOOK": HOOK,
        "SEATRIAL_STACKS": DUMP,  # for a backend that ends a script at a timeout itself
    }
    variables["SEATRIAL_TRAPS"] = f"{traps}; unset SEATRIAL_TRAPS {' '.join(variables)}"
    changes = {
        "env": test.env | variables,
        "setup": test.setup and prefixed(test.setup, "$SEATRIAL_TRAPS"),
        "run": prefixed(test.run, "$SEATRIAL_PRELUDE; $SEATRIAL_TRAPS"),
    }
    return workload.model_copy(update={"test": test.model_copy(update=changes)})


def _require_gpu_model(workload: Workload) -> str | None:
    """Return bash that exits if the host has another model than the table's GPU that the test names.

    A cluster gives any GPU unless the site says how to choose, and a pass on another would be recorded as this one's.
    """
    gpu = workload.test.hardware
    if not gpu or gpu.kind != "gpu" or workload.test.site_accelerator or workload.target.is_local:
        return None
    # Only the A100 is always named with its memory.
    words = gpu.family.split("-")[: 2 if gpu.family.startswith("a100") else 1]
    model = shlex.quote(".*".join(rf"\b{word}\b" for word in words))
    fix = f"give the site Accelerator(name='{gpu.name}') with a node_selector or a gres"
    return (
        "{ _seatrial_gpus=$(timeout -s KILL 20 nvidia-smi --query-gpu=name --format=csv,noheader) && "
        f'[[ $_seatrial_gpus == *[0-9]* ]] && {{ grep -qi {model} <<<"$_seatrial_gpus"; (($? == 1)); }} && '
        f"""echo "seatrial: the test asks for {gpu.name}, and its host has ${{_seatrial_gpus%%$'\\n'*}}; {fix}" && """
        "exit 1; } </dev/null 2>/dev/null"
    )


class Reports(BaseModel):
    """What the preludes of one attempt have reported. This is a stored format."""

    packages: dict[str, str] = {}  # of all Pythons that ran; versions that differ are joined by commas
    pythons: dict[str, dict[str, str]] = {}  # the packages of each
    stacks: dict[str, Stack] = {}  # by host and process
    scripts: dict[str, ScriptEnd] = {}  # by the name of the log
    elsewhere: dict[str, str] = {}  # where Python finds each package of the workdir, if not in the workdir

    @property
    def warnings(self) -> list[str]:
        return [
            f"the workdir has the package {name}, but the host's Python finds it in {folder}, so the patch may "
            "not have run; add `pip install -e .` to setup, or put its folder in PYTHONPATH in env"
            for name, folder in self.elsewhere.items()
        ]

    def _add_packages(self, report: str) -> None:
        python, pins = report.partition(" ")[0], dict(re.findall(r"(\S+)==(\S+)", report))
        if python in self.pythons or len(self.pythons) < MAX_PYTHONS:
            self.pythons.setdefault(python, {}).update(pins)
            for name in pins:
                self.packages[name] = ",".join(
                    sorted({each[name] for each in self.pythons.values() if name in each})
                )

    def take(self, log: str, data: bytes, mask: Callable[[str], str]) -> tuple[bytes, bytes]:
        """Record the reports in some output. Return the other output, and the start of an unfinished report."""
        if _MARK[:1] not in data:
            return data, b""
        for kind, payload in _REPORT.findall(data):
            text = mask(payload.decode(errors="replace").rstrip("\r"))
            if kind == b"packages" and len(self.packages) < MAX_PACKAGES:
                self._add_packages(text)
            elif kind == b"stack" and len(self.stacks) < MAX_STACKS and (stack := _STACK.match(text)):
                host, pid, rank, frames = stack.groups()
                self.stacks[f"{host} {pid}"] = Stack(int(host), int(rank) if rank else None, frames)
            elif kind == b"elsewhere" and len(self.elsewhere) < 10:
                self.elsewhere |= dict(re.findall(r"(\S+) (.+)", text))
            elif kind == b"failed" and log not in self.scripts and (failed := _FAILED.match(text)):
                line, first_pid, last_pid = map(int, failed.groups()[:3])
                end = ScriptEnd(command=failed[4], line=line or None, first_pid=first_pid, last_pid=last_pid)
                self.scripts[log] = end
        data = _REPORT.sub(b"", data)
        start = data.rfind(_MARK[:1], -MAX_REPORT_BYTES)
        rest = data[start:] if start >= 0 else b""
        if rest and b"\n" not in rest and _MARK.startswith(rest[: len(_MARK)]):
            return data[:start], rest
        return data, b""
