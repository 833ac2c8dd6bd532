"""Slurm's commands and the jobs' folders, for one site. All its workloads share each look at either."""

import asyncio
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from shlex import join

from seatrial.backends.remote.ssh import LoadSecret
from seatrial.backends.slurm.shell import Shell
from seatrial.backends.slurm.target import Slurm
from seatrial.spec.errors import InfraError
from seatrial.spec.names import fingerprint

SQUEUE_SECONDS = 10.0
LONGEST_PAUSE = 5.0
# The controller is away or busy, or the user has as many jobs as they may.
_TRANSIENT = re.compile(
    r"timed out|unable to contact|connect(ion)? (failure|refused|reset)|temporarily|try again|zero bytes|standby"
    r"|communication|MaxSubmit|GrpSubmit",
    re.IGNORECASE,
)
SHARE_IT = "give the target a folder that you can write, and that all nodes share"
_COLUMNS = "JobID:|,State:|,exit_code:|,PreemptTime:|,Reason:|,Name:"
_ROW = re.compile(r"(?m)^(\d+)\|(\w+)\|(-?\d+)?(:\d+)?\|(.*?)\|(.*?)\|(.*)")

Notes = dict[str, str]  # the line in each file of a workload's notes/, by the file's name


@dataclass(frozen=True)
class Job:
    id: str
    state: str
    code: int
    was_preempted: bool
    reason: str


@dataclass(frozen=True)
class Listing:
    """One answer of `squeue`: the jobs by their name, as they were after `began`."""

    began: float
    jobs: dict[str, list[Job]]


def parse_squeue(text: str) -> dict[str, list[Job]]:
    jobs = defaultdict(list)
    for id, state, code, signal, preempted, reason, name in _ROW.findall(text):
        code = int(code or 0) >> (0 if signal else 8)  # 22.05 prints 768 where later versions print 3:0
        jobs[name.strip()].append(Job(id, state, code, preempted[:1].isdigit(), reason))
    return dict(jobs)


class Cluster:
    def __init__(self, site: str, target: Slurm, load_secret: LoadSecret) -> None:
        self._site, self._folder, self.root = site, target.folder, f"{target.folder}/seatrial-{site}"
        # Two, so that logs and exits are still read while the controller does not answer.
        self._files, self._commands = Shell(target, load_secret), Shell(target, load_secret)
        self._turn = asyncio.Lock()
        self._refusals: dict[str, tuple[float, InfraError]] = {}  # by program
        self._followed: Counter[str] = Counter()
        self._joined = 0.0
        self._look: asyncio.Task[dict[str, Notes | None]] | None = None
        self._squeue: asyncio.Task[None] | None = None
        self.listing = Listing(0, {})

    def job_name(self, name: str) -> str:
        return f"{name}.{self._site}.seatrial-{fingerprint(self._folder, length=6)}"

    async def slurm(self, *argv: str, data: bytes = b"") -> str:
        """Run one of Slurm's programs. One that has just met an outage is not tried again for a while."""
        async with self._turn:
            until, refusal = self._refusals.get(argv[0], (0, None))
            if refusal and time.monotonic() < until:
                raise refusal.with_traceback(None)
            code, output = await self._commands.run(join(argv), data)
            text = output.decode(errors="replace")
            if not code:
                return text
            message = " ".join(text.replace(f"{argv[0]}: error: ", "").split())[-600:]
            if code == 127:
                raise InfraError(f"{argv[0]} is not on the PATH; name a login node in login", "config")
            if not _TRANSIENT.search(message):
                raise InfraError(f"{argv[0]} says: {message}", "config")
            refusal = InfraError(f"{argv[0]} says: {message}", retry=True)
            self._refusals[argv[0]] = time.monotonic() + SQUEUE_SECONDS, refusal
            raise refusal

    async def files(self, command: str, data: bytes = b"") -> bytes:
        """Run a command in the site's folder, which is made if it is missing. Only its owner can enter it."""
        make = f"[ -d {self.root} ] || {{ mkdir {self._folder} 2>/dev/null; mkdir -m 700 {self.root}; }}"
        inside = f"{make}; if cd {self.root} 2>/dev/null && [ -O . ]; then {command}; else (exit 66); fi"
        code, output = await self._files.run(inside, data)
        if code == 66:
            why = output.decode(errors="replace").strip().rpartition(": ")[2] or "it is another user's"
            raise InfraError(f"cannot use {self.root}: {why}; {SHARE_IT}", "config")
        if code:
            raise InfraError(f"in {self.root}: {output[-300:].decode(errors='replace').strip()}", retry=True)
        return output

    async def write(self, path: str, data: bytes) -> None:
        """Write a file that only its owner can read. It appears whole, or not at all."""
        draft = f"{path.partition('/')[0]}/.draft-$$"
        for offset in range(0, len(data), chunk := 1 << 20):
            await self.files(
                f"umask 077; cat {'>>' if offset else '>'}{draft}", data[offset : offset + chunk]
            )
        await self.files(f'[ "$(wc -c <{draft})" = {len(data)} ] && mv {draft} {path}')

    async def notes(self, patterns: Sequence[str]) -> dict[str, Notes | None]:
        """Read these files of notes. A workload with one that exists and cannot be read gets None."""
        output = await self.files(f"LC_ALL=C grep -aH '' {' '.join(patterns)}; [ $? -le 2 ]")
        found: dict[str, Notes | None] = {}
        for failed, name, note, text in re.findall(
            r"(?m)^(grep: )?([^/\s]+)/notes/([^:]+):(.*)", output.decode(errors="replace")
        ):
            if not failed and (notes := found.setdefault(name, {})) is not None:
                notes[note] = text
            elif failed and "No such file" not in text:
                found[name] = None
        return found

    @contextmanager
    def following(self, name: str) -> Iterator[None]:
        self._followed[name] += 1
        self._joined = time.monotonic()
        try:
            yield
        finally:
            self._followed -= Counter([name])

    async def next_look(self, name: str) -> Notes | None:
        """Wait for the next look at all workloads that are followed, and return this one's notes."""
        if not self._look:
            self._look = asyncio.create_task(self._look_at_all())
            self._look.add_done_callback(lambda task: task.cancelled() or task.exception())
        return (await asyncio.shield(self._look)).get(name, {})

    async def _look_at_all(self) -> dict[str, Notes | None]:
        # Often at first, since many tests fail at once, and less often the more there are.
        quiet = min(1, 0.03 + (time.monotonic() - self._joined) / 20)
        await asyncio.sleep(min(LONGEST_PAUSE, quiet + len(self._followed) / 75))
        self._look = None  # whoever asks from now on needs a later look
        if not self._squeue or self._squeue.done():
            self._squeue = asyncio.create_task(self._list_and_rest())
        return await self.notes([f"{name}/notes/*" for name in self._followed]) if self._followed else {}

    async def list_jobs(self) -> None:
        began = time.monotonic()
        text = await self.slurm("squeue", "--me", "--all", "--states=all", "-h", f"--Format={_COLUMNS}")
        self.listing = Listing(began, parse_squeue(text))

    async def _list_and_rest(self) -> None:
        with suppress(InfraError):  # the last listing stands
            await self.list_jobs()
        await asyncio.sleep(SQUEUE_SECONDS)

    async def close(self) -> None:
        for task in filter(None, [self._look, self._squeue]):
            task.cancel()
        self._look = self._squeue = None
        await asyncio.gather(self._files.close(), self._commands.close())
