"""A real Slurm of four nodes, and a real SSH server as its login node.

The daemons authenticate nobody, so they live in namespaces of their own, with only a loopback network. They
have no capability and no cgroup plugin, and if the tests run as root, they run as `nobody`.
"""

import os
import shlex
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from seatrial import Slurm
from tests.helpers import wait_for
from tests.programs import TOOLS, program
from tests.standins.vms.sshd import NOBODY, new_host_key

NODES = ("n1", "n2", "n3", "n4")
USER, KEY = "trainer", "SLURM_TEST_KEY"
UID, GID = (NOBODY, NOBODY) if os.getuid() == 0 else (os.getuid(), os.getgid())
CLIENTS = ("sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun")

CONFIG = """\
ClusterName=trial
SlurmctldHost=login(127.0.0.1)
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
MpiDefault=none
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
PluginDir={plugins}
MailProg=/bin/true
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
KillWait=5
MessageTimeout=4
SlurmdTimeout=20
ReturnToService=2
DebugFlags=NO_CONF_HASH
Include {folder}/ids.conf
NodeName=DEFAULT CPUs={cpus} Gres=gpu:h100:2
NodeName=n[1-4] NodeHostname=n[1-4] Port=[17001-17004]
PartitionName=batch Nodes=ALL Default=YES MaxTime=600
PartitionName=gentle Nodes=ALL GraceTime=20
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
# It lives until its stdin closes, so it cannot outlive the tests. The first line says that its ids are mapped.
BOOT = r"""
set -e
folder=$1 programs=$2
shift 2
ip link set lo up
ip address add 127.0.0.2/8 dev lo
hostname login
mount --bind "$folder/passwd" /etc/passwd
mount --bind "$folder/hosts" /etc/hosts
# Folders under one that only its owner may enter, as pairs of that one and the folder.
for ((i = 2; i <= $#; i += 2)); do exec {fd}<"${!i}"; fds[i]=$fd; done
mount --bind "$programs" /usr/sbin # slurmd knows no other place for slurmstepd
for ((i = 1; i <= $#; i += 2)); do mountpoint -q "${!i}" || mount -t tmpfs -o mode=755 tmpfs "${!i}"; done
for i in "${!fds[@]}"; do mkdir -p "${!i}" && mount --no-canonicalize --rbind "/proc/$$/fd/${fds[i]}" "${!i}"; done
echo up
read -r
"""


def _closed_ancestor(path):
    return next((each for each in reversed(path.parents) if not each.stat().st_mode & 0o001), None)


class Cluster(ExitStack):
    """`shared` is the folder under which tests' files are visible to jobs."""

    def __init__(self, folder, shared, cpus=64):
        super().__init__()
        self.folder, self._shared, self._cpus = folder, shared, cpus
        self.root = Path(program(str(TOOLS.parent / "slurm/usr/bin/sbatch"))).resolve().parents[2]
        self._sshd, self._daemons, self.sessions = os.path.realpath(program("sshd")), {}, []
        self.bin, self.home, self.calls = folder / "bin", folder / "home", folder / "calls"
        self.is_reachable, self._first_id = True, 0

    def __enter__(self):
        with ExitStack() as on_error:
            on_error.push(self)
            self._write_files()
            self._boot()
            self.start_controller()
            for node in NODES:
                self.start_node(node)
            self.await_idle()
            self._listen()
            on_error.pop_all()
        return self

    def _write_files(self):
        folder, [libraries] = self.folder, self.root.glob("usr/lib/*-linux-gnu")
        for name in ("bin", "sbin", "home", "state", "spool"):
            (folder / name).mkdir(parents=True)
        plugins = libraries / "slurm-wlm"
        (folder / "slurm.conf").write_text(
            CONFIG.format(user=USER, folder=folder, plugins=plugins, cpus=self._cpus)
        )
        (folder / "gres.conf").write_text(
            "Name=gpu Type=h100 File=/dev/zero\nName=gpu Type=h100 File=/dev/full\n"
        )
        (folder / "passwd").write_text(
            f"root:*:0:0::/:/bin/false\n{USER}:*:{UID}:{GID}::{self.home}:/bin/bash\n"
        )
        (folder / "hosts").write_text(
            "".join(f"127.0.0.1 {name}\n" for name in ("localhost", "login", *NODES))
        )
        env = f"LD_LIBRARY_PATH={plugins}:{libraries} SLURM_CONF={folder}/slurm.conf"
        for name in CLIENTS:
            self.program(name, f'echo {name} >>{self.calls}\n{env} exec {self.root}/usr/bin/{name} "$@"')
        for name in ("slurmctld", "slurmd", "slurmstepd"):  # each goes by its name
            self.program(f"../sbin/{name}", f'{env} exec -a {name} {self.root}/usr/sbin/{name}-wlm "$@"')
        shutil.copy(self._sshd, folder / "sbin/sshd")
        self.path = f"{self.bin}:/usr/local/bin:/usr/bin:/bin"
        (self.home / ".profile").write_text(f"echo Welcome; export PATH={self.path}\n")
        private, public = new_host_key()
        (folder / "host_key").touch(0o600)
        (folder / "host_key").write_bytes(private)
        self.host_key = " ".join(public)
        private, public = new_host_key()
        self.key = private.decode()
        (folder / "authorized_keys").write_text(" ".join(public))
        (folder / "sshd_config").write_text(
            f"HostKey {folder}/host_key\nAuthorizedKeysFile {folder}/authorized_keys\n"
            "UsePAM no\nStrictModes no\nPasswordAuthentication no\nDisableForwarding yes\n"
        )
        for path in [folder, *folder.rglob("*")]:
            os.chown(path, UID, GID)

    def program(self, name, text):
        """Add a command, on the login node and on the others."""
        (draft := self.bin / ".draft").write_text(f"#!/bin/bash\n{text}\n")
        draft.chmod(0o755)
        draft.replace(self.bin / name)

    def _boot(self):
        self._shared.chmod(0o755)
        needed = {self._shared, self.root, Path(sys.base_prefix), Path(__file__).resolve().parents[2]}
        hidden = [(closed, path) for path in sorted(needed) if (closed := _closed_ancestor(path))]
        pairs = [each for pair in hidden for each in pair] if os.getuid() == 0 else []
        apart = "unshare --mount --net --uts --pid --kill-child --mount-proc"
        argv = [
            "unshare",
            "--user",
            "--keep-caps",
            "bash",
            "-c",
            f'echo && read -r && exec {apart} "$@"',
            "-",
        ]
        argv += ["bash", "-c", BOOT, "boot", self.folder, self.folder / "sbin", *pairs]
        env, pipe = {"PATH": "/usr/bin:/bin:/usr/sbin"}, subprocess.PIPE
        machine = subprocess.Popen(argv, env=env, stdin=pipe, stdout=pipe, bufsize=0, start_new_session=True)
        self.callback(lambda: [each.wait() for each in [*self._daemons.values(), *self.sessions]])
        self.enter_context(machine)
        machine.stdout.readline()
        if os.getuid():
            Path(f"/proc/{machine.pid}/setgroups").write_text("deny")
        for file, ids in {"uid_map": {os.getuid(), UID}, "gid_map": {os.getgid(), GID}}.items():
            Path(f"/proc/{machine.pid}/{file}").write_text("".join(f"{id} {id} 1\n" for id in ids))
        machine.stdin.write(b"\n")
        assert machine.stdout.readline() == b"up\n"
        [init] = psutil.Process(machine.pid).children()
        self._enter = ["nsenter", "-t", str(init.pid), "-U", "-m", "-n", "-u", "-p", "--preserve-credentials"]
        self._drop = ["setpriv", "--no-new-privs", "--inh-caps=-all", "--ambient-caps=-all"]
        self._drop += [f"--reuid={UID}", f"--regid={GID}", "--clear-groups"] if os.getuid() == 0 else []
        self.inside = [*self._enter, *self._drop]
        self.env = {"PATH": self.path, "HOME": str(self.home), "USER": USER}

    def _start(self, name, argv):
        with (self.folder / f"{name}.log").open("ab") as log:
            self._daemons[name] = subprocess.Popen(
                [*self.inside, *argv], env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def start_controller(self):
        # One that was killed would give out ids again, for which nodes drain until a person resumes them.
        self._first_id += 1000
        (self.folder / "ids.conf").write_text(f"FirstJobId={self._first_id}\n")
        self._start("slurmctld", ["/usr/sbin/slurmctld", "-D"])

    def start_node(self, node, hidden=None):
        """A node has its own name and processes. It lacks the folder `hidden`."""
        hide = f"mount -t tmpfs tmpfs {hidden}; " if hidden else ""
        daemon = f"setpriv --inh-caps=-all --ambient-caps=-all /usr/sbin/slurmd -D -N {node}"
        own = ["unshare", "-c", "--keep-caps", "--uts", "--pid", "--kill-child", "--mount-proc"]
        name = f"/usr/bin/python3 -c 'import socket; socket.sethostname(\"{node}\")'"
        self._start(node, [*own, "bash", "-ec", f"{name}; {hide}{daemon} & wait"])

    def daemon(self, name):
        """The controller's process, or a node's first."""
        [process] = psutil.Process(self._daemons[name].pid).children()
        return process

    @contextmanager
    def frozen_controller(self):
        controller = self.daemon("slurmctld")
        controller.suspend()
        try:
            yield
        finally:
            controller.resume()
            controller.parent().resume()  # nsenter stops with its child

    def kill(self, name):
        """Kill the controller, or a node with all that runs on it."""
        self.daemon(name).kill()
        self._daemons[name].wait()

    def run(self, *argv, check=True):
        done = subprocess.run([*self.inside, *argv], env=self.env, capture_output=True, text=True)
        assert not (check and done.returncode), done
        return done.stdout

    def jobs(self, states="pending,running,completing,configuring,suspended"):
        """The ids of the jobs, by their names."""
        lines = self.run("squeue", "--noheader", f"--states={states}", "--format=%j %i").splitlines()
        return dict(line.split() for line in lines)

    def await_idle(self):
        def are_idle():
            for name, process in self._daemons.items():
                assert process.poll() is None, (self.folder / f"{name}.log").read_text()
            return self.run("sinfo", "-h", "-p", "batch", "-o", "%t %D", check=False).split() == ["idle", "4"]

        wait_for(are_idle, "idle nodes")

    def preempt(self, node):
        """Have an urgent job take all of a node."""
        options = ["--partition=urgent", f"--nodelist={node}", f"--cpus-per-task={self._cpus}"]
        self.run("sbatch", *options, "--job-name=urgent", "--output=/dev/null", "--wrap=true")

    def set_down(self, node):
        """It comes back by itself."""
        self.run("scontrol", "update", f"nodename={node}", "state=down", "reason=test")
        self.run("scontrol", "update", f"nodename={node}", "state=resume", check=False)

    def _listen(self):
        listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.port = listener.getsockname()[1]

        def serve():
            argv = [*self.inside, "/usr/sbin/sshd", "-i", "-f", self.folder / "sshd_config"]
            with suppress(OSError):  # the listener is closed
                while True:
                    with listener.accept()[0] as peer:
                        if self.is_reachable:
                            self.sessions.append(subprocess.Popen(argv, env={}, stdin=peer, stdout=peer))

        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        self.callback(thread.join)
        self.callback(listener.shutdown, socket.SHUT_RDWR)

    def cut(self):
        """End all SSH connections, and take no new one until `is_reachable` is set."""
        self.is_reachable = False
        for session in [each for each in self.sessions if each.poll() is None]:
            with suppress(psutil.Error):
                for process in psutil.Process(session.pid).children(recursive=True):
                    if process.name().startswith("sshd"):
                        process.kill()

    def target(self, folder, over_ssh=True, **fields):
        """Over SSH, the flow needs `self.key` in the variable KEY. Otherwise it needs `log_in`."""
        folder.mkdir(exist_ok=True)
        folder.chmod(0o777)
        login = {"login": f"{USER}@127.0.0.1:{self.port}", "ssh_key": KEY, "host_key": self.host_key}
        return Slurm(folder=str(folder), **(login if over_ssh else {}) | fields)

    def log_in(self, programs):
        """Return a PATH with which this machine is the login node: the backend's shell starts there."""
        programs.mkdir(exist_ok=True)
        inside = f"exec {shlex.join(self.inside)} env PATH={self.path} HOME={self.home}"
        texts = {"bash": f'[ "$3" != seatrial-slurm ] || {inside} bash "$@"\nexec /bin/bash "$@"'}
        texts["srun"] = f'{inside} srun "$@"'
        for name, text in texts.items():
            (programs / name).write_text(f"#!/bin/sh\n{text}\n")
            (programs / name).chmod(0o755)
        return f"{programs}:{os.environ['PATH']}"


@pytest.fixture(scope="session")
def slurm_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("slurm"), tmp_path_factory.getbasetemp()) as cluster:
        yield cluster


@pytest.fixture
def slurm(slurm_cluster, tmp_path, monkeypatch):
    tmp_path.chmod(0o777)
    monkeypatch.setenv(KEY, slurm_cluster.key)
    monkeypatch.setenv("PATH", slurm_cluster.log_in(tmp_path / "programs"))
    yield slurm_cluster
    slurm_cluster.is_reachable = True
    wait_for(lambda: not slurm_cluster.jobs(), "the test's jobs to end")
