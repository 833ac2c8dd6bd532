"""Have a test's scripts report their Python packages and the command that failed.

A prelude of bash runs before each script. The log is the only channel that every backend has, so the prelude
prints its reports there as marked lines, which `Reports` takes out before the log is stored.
"""

import re
import shlex
from collections.abc import Callable

from pydantic import BaseModel

from seatrial.spec.outcome import ScriptEnd
from seatrial.spec.workload import Workload

MAX_PACKAGES = 5000
MAX_REPORT_BYTES = 4096  # a pipe never mixes a write of this size with another process's
_MARK = b"\x1eseatrial "
_REPORT = re.compile(re.escape(_MARK) + rb"(packages|failed|elsewhere) ([^\n\x1e]*)\n")
_FAILED = re.compile(r"(\d{1,9}) (\d{1,9}) (\d{1,9}) (.*)")

# Stderr is moved to 9, so that `set -x` traces none of this. ERR knows the line; EXIT also sees an `exit`.
_PRINT = (
    r"""printf '\036seatrial failed %s %s %s %.500s\n' {line} $PPID "$(echo ${{BASHPID:-0}})" """
    r""""${{BASH_COMMAND//[[:cntrl:]]/ }}" >&9"""
)
_ON_ERROR = (
    f"{{ [[ $- != *e* ]] || ((BASH_SUBSHELL)) || {_PRINT.format(line='$LINENO')} || :; }} 9>&2 2>/dev/null"
)
_ON_EXIT = f"{{ (($? == 0)) || {_PRINT.format(line=0)} || :; }} 9>&2 2>/dev/null"

# It reads the names of folders, since importlib.metadata takes seconds in a large image.
_LIST_PACKAGES = """\
import os, sys
found = {"python": sys.version.split()[0]}
for folder in filter(os.path.isdir, sys.path):
    for entry in sorted(os.listdir(folder)) if os.access(folder, os.R_OK) else ():
        stem, kind = os.path.splitext(entry)
        if kind in (".dist-info", ".egg-info") and "-" in stem:
            name, version = stem.split("-")[:2]
            found.setdefault(name.lower().replace("_", "-"), version)
pins = ["==".join(pair) for pair in found.items()]
for at in range(0, len(pins), 25):
    os.write(9, ("\\x1eseatrial packages %s\\n" % " ".join(pins[at : at + 25])).encode())
"""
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
    programs = {_LIST_PACKAGES: 0.8} | ({_FIND_ELSEWHERE: 10} if workload.workdir else {})
    calls = "".join(
        f'timeout -s KILL {limit} "$1" -c {shlex.quote(code)}; ' for code, limit in programs.items()
    )
    packages = (
        f"[[ $SEATRIAL_HOST_INDEX != 0 ]] || (set -- $(type -P {pythons}); {calls}:) "
        "9>&2 </dev/null >/dev/null 2>&1 || :"
    )

    def prefixed(script: str, variables: str) -> str:
        # -E passes the trap into functions, and would do the same to an ERR trap of the script's own.
        inherit = "" if re.search(r"\bERR\b", script) else "set -E; "
        return f'{inherit}eval "{variables}"; {script}'

    forget = "unset SEATRIAL_TRAPS SEATRIAL_PACKAGES"
    changes = {
        "env": test.env | {"SEATRIAL_TRAPS": f"{traps}; {forget}", "SEATRIAL_PACKAGES": packages},
        "setup": test.setup and prefixed(test.setup, "$SEATRIAL_TRAPS"),
        "run": prefixed(test.run, "$SEATRIAL_PACKAGES; $SEATRIAL_TRAPS"),
    }
    return workload.model_copy(update={"test": test.model_copy(update=changes)})


class Reports(BaseModel):
    """What the preludes of one attempt have reported. This is a stored format."""

    packages: dict[str, str] = {}
    scripts: dict[str, ScriptEnd] = {}  # by the name of the log
    elsewhere: dict[str, str] = {}  # where Python finds each package of the workdir, if not in the workdir

    @property
    def warnings(self) -> list[str]:
        return [
            f"the workdir has the package {name}, but the host's Python finds it in {folder}, so the patch may "
            "not have run; add `pip install -e .` to setup, or put its folder in PYTHONPATH in env"
            for name, folder in self.elsewhere.items()
        ]

    def take(self, log: str, data: bytes, mask: Callable[[str], str]) -> tuple[bytes, bytes]:
        """Record the reports in some output. Return the other output, and the start of an unfinished report."""
        if _MARK[:1] not in data:
            return data, b""
        for kind, payload in _REPORT.findall(data):
            text = mask(payload.decode(errors="replace").rstrip("\r"))
            if kind == b"packages" and len(self.packages) < MAX_PACKAGES:
                self.packages |= dict(re.findall(r"(\S+)==(\S+)", text))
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
