"""The programs that run on a test's hosts to report Python's packages and stacks. They need only bash and /proc.

The hook is a `sitecustomize` module, so it runs in whichever Python a script starts. It has `faulthandler` write
the stacks on SIGURG, which ends no process, to a file with no name. The dump script finds that by its descriptor.
"""

DUMP_SECONDS = 7

# It reads the names of folders, since importlib.metadata takes seconds in a large image.
HOOK = """\
import os, sys
HERE, FD, env = os.path.dirname(__file__), 217, os.environ.get

def open_dump(is_fork=True):
    if is_fork and not os.readlink("/proc/self/fd/%d" % FD).startswith(os.path.realpath(HERE)):
        return
    path = "%s/%d" % (HERE, os.getpid())
    with open(path, "a") as file:
        os.unlink(path)
        rank = env("RANK") or env("OMPI_COMM_WORLD_RANK") or "-"
        file.write("%s %s %s\\n" % (env("SEATRIAL_RUN_NAME"), env("SEATRIAL_HOST_INDEX"), rank))
        os.dup2(file.fileno(), FD, inheritable=False)

def allow_dumps():
    import _signal, faulthandler
    faulthandler.enable()
    if not os.path.exists("/dev/fd/%d" % FD):
        open_dump(False)
        faulthandler.register(_signal.SIGURG, FD)
        os.register_at_fork(after_in_child=lambda: quietly(open_dump))

def open_log():
    with open(HERE + "/log") as file:
        script, parent, log = file.read().rstrip("\\n").split(" ", 2)
    for fd in (2, 1):
        if os.path.realpath("/proc/self/fd/%d" % fd).endswith(log):
            return os.dup(fd)
    for pid in (script, parent) if log.startswith("pipe:") else ():
        for path in ["/proc/%s/fd/%s" % (pid, fd) for fd in os.listdir("/proc/%s/fd" % pid)]:
            if os.path.realpath(path).endswith(log):
                return os.open(path, os.O_WRONLY)

def list_packages():
    with os.fdopen(open_log(), "wb", 0) as log:
        import zlib
        found = {"python": sys.version.split()[0]}
        for folder in filter(os.path.isdir, sys.path):
            for entry in sorted(os.listdir(folder)) if os.access(folder, os.R_OK) else ():
                stem, kind = os.path.splitext(entry)
                if kind in (".dist-info", ".egg-info") and "-" in stem:
                    name, version = stem.split("-")[:2]
                    found.setdefault(name.lower().replace("_", "-"), version)
        pins, python = ["==".join(pair) for pair in found.items()], zlib.crc32(os.fsencode(sys.prefix))
        os.mkdir("%s/listed-%d" % (HERE, zlib.crc32(repr(pins).encode(), python)))  # so only once
        for at in range(0, len(pins), 25):
            log.write(("\\x1eseatrial packages %d %s\\n" % (python, " ".join(pins[at : at + 25]))).encode())

def quietly(work):
    try:
        work()
    except Exception:
        pass

quietly(allow_dumps)
sys.path[:] = [folder for folder in sys.path if folder != HERE]
hook = sys.modules.pop("sitecustomize")
try:
    import sitecustomize  # the one that this one hides; Python ignores that there is none
finally:
    sys.modules.setdefault("sitecustomize", hook)
    quietly(list_packages)
"""

# It prints a line for each process, with the frames of its main thread, which faulthandler writes last.
DUMP = r"""exec 2>/dev/null
for file in /proc/[0-9]*/fd/217; do
  [[ -f $file ]] && read -rn 300 name host rank <"$file" || continue
  pid=${file#/proc/}
  [[ "$name $host" == "$SEATRIAL_RUN_NAME $SEATRIAL_HOST_INDEX" ]] && ranks[${pid%%/*}]=$rank
done
((${#ranks[@]})) || exit 0
kill -URG "${!ranks[@]}"
for pid in "${!ranks[@]}"; do
  until { read -r && read -r; } <"/proc/$pid/fd/217" || ((SECONDS > 3)); do sleep 0.1; done
done
sleep 0.3
for pid in "${!ranks[@]}"; do
  frames=
  while read -r line; do
    [[ $line == *"(most recent call first):" ]] && frames=
    [[ $line == File* ]] && line=${line#File } frames+=$'\t'${line/#*-packages/\"site-packages}
  done <"/proc/$pid/fd/217"
  [[ -e /proc/$pid/fd/217 ]] &&
    printf '\036seatrial stack %s %s %s %.3800s\n' "$SEATRIAL_HOST_INDEX" "$pid" "${ranks[pid]}" "$frames"
done
"""
