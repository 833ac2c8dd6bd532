"""Store each host's whole log, masked, with no byte lost or doubled when another process takes over."""

import asyncio
import json
import threading
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field

from seatrial import clock, storage
from seatrial.backends.base import Backend
from seatrial.engine.prelude import Reports
from seatrial.records.logs import format_1_folder, log_folder, log_url, logs_among, masks_url
from seatrial.spec.events import Output
from seatrial.spec.masking import Masker
from seatrial.spec.stall import Silence
from seatrial.spec.workload import Workload
from seatrial.storage import parts

FLUSH_BYTES = 4 << 20
# Past this much that storage would not take, a log is cut short, so that memory stays bounded.
MAX_UNSTORED_BYTES = 64 << 20
CHECKPOINT_SECONDS = 2  # Cloud Storage takes one write a second to an object
STOP_SECONDS = 10  # for which the logs of a workload that is being deleted are still read


@dataclass
class _StoredFile:
    """One stored file, to which a replay adds only what is not there yet."""

    url: str
    length: int = 0  # of the stream so far
    stored: int = 0  # may be ahead of `length`, while a replay catches up
    unstored: bytearray = field(default_factory=bytearray)

    def add(self, data: bytes) -> None:
        self.unstored += data[max(0, self.stored - self.length) :]
        self.length += len(data)

    def mark_stored(self, count: int) -> None:
        self.stored += count
        del self.unstored[:count]


@dataclass
class _Log:
    text: _StoredFile
    masks: _StoredFile  # see records/logs.py
    resume: tuple[int, str, int] | None = None  # the text's length, the backend's cursor, the masks' length
    held: bytes = b""  # what may be the start of a secret or of a report
    cut_short: bool = False


class LogWriter:
    """Buffers and stores the logs of one attempt. Its plain methods block, except `add`."""

    def __init__(self, output: str, checkpoint: str, masker: Masker) -> None:
        self._output, self._folder = output, log_folder(output)
        self._checkpoint = checkpoint
        self._masker = masker
        self._logs: dict[str, _Log] = {}
        self._interval = 30 if storage.is_url(output) else 1
        self._flushed_at = clock.monotonic()
        self._next_checkpoint = 0.0
        self._added = 0
        self._failed = False
        self._storing = threading.Lock()  # a follower that was cancelled may still be flushing
        self.cursors: dict[str, str] = {}  # of what has been added, whether or not it is stored
        self.silence = Silence()  # which `Timeouts` keeps up to date
        self.reports = Reports()

    def resume(self) -> dict[str, str]:
        """Load the state of the logs that are stored already. Return the cursors to follow from."""
        saved = {}
        with suppress(ValueError):  # without its cursors, each log is replayed from its start
            saved = json.loads(storage.read(self._checkpoint) or "{}")
        self.silence = Silence.model_validate(saved)
        self.reports = Reports.model_validate(saved.get("reports", {}))
        if saved.get("logs"):
            self._folder = saved.get("folder", format_1_folder(self._output))
        sizes = parts.sizes(self._folder)
        files, cursors = logs_among(sizes), saved.get("logs", {})
        for name in dict.fromkeys([*cursors, *files]):  # in the order of their first output
            log = self._open(name)
            log.masks.stored = sizes.get(log.masks.url, 0)
            if name in files:
                log.text.stored = sizes[files[name]]
                if cursors.get(name):
                    log.text.length, cursor, *masks = cursors[name]  # format 1 has no masks
                    log.masks.length = sum(masks)
                    log.resume = (log.text.length, cursor, log.masks.length)
        self.cursors = {name: log.resume[1] for name, log in self._logs.items() if log.resume}
        return dict(self.cursors)

    def add(self, output: Output) -> bytes:
        """Buffer some output, and return it masked and without the prelude's reports."""
        log = self._logs.get(output.log) or self._open(output.log)
        self.cursors[output.log] = output.cursor
        data, unfinished = self.reports.take(output.log, log.held + output.data, self._masker.text)
        safe, held = self._masker.split(data)
        log.held = held + unfinished
        masked = self._take(log, safe)
        if not log.held and not log.cut_short:
            log.resume = (log.text.length, output.cursor, log.masks.length)
        return masked

    def _open(self, name: str) -> _Log:
        url = log_url(self._folder, name)
        self._logs[name] = _Log(_StoredFile(url), _StoredFile(masks_url(url)))
        return self._logs[name]

    def _take(self, log: _Log, data: bytes) -> bytes:
        masked = self._masker.data(data)
        if not log.cut_short:
            for offset, key in self._masker.masks(data) if masked is not data else ():
                log.masks.add(f"{log.text.length + offset} {key}\n".encode())
            log.text.add(masked)
            self._added += len(masked)
            log.cut_short = len(log.text.unstored) > MAX_UNSTORED_BYTES
        return masked

    @property
    def due(self) -> bool:
        waited = clock.monotonic() - self._flushed_at > self._interval
        return self._added >= FLUSH_BYTES or (waited and (self._added > 0 or self._failed))

    def flush(self, routine: bool = False) -> None:
        """Store what is buffered, and then the cursors. After an OSError it can be called again.

        A routine flush leaves out the cursors if a bucket has only just taken them.
        """
        self._flushed_at, self._added = clock.monotonic(), 0
        with self._storing:
            self._store()
        if routine and storage.is_url(self._checkpoint) and clock.monotonic() < self._next_checkpoint:
            return
        saved = {
            "folder": self._folder,
            **self.silence.model_dump(mode="json"),
            "logs": {name: log.resume for name, log in self._logs.items()},
            "reports": self.reports.model_dump(),
        }
        storage.write(self._checkpoint, json.dumps(saved).encode())
        self._next_checkpoint = clock.monotonic() + CHECKPOINT_SECONDS

    def _store(self) -> None:
        masks, texts = [log.masks for log in self._logs.values()], [log.text for log in self._logs.values()]
        if self._failed:  # a part may have landed all the same
            sizes = parts.sizes(self._folder)
            for file in masks + texts:
                file.mark_stored(max(0, sizes.get(file.url, 0) - file.stored))
        self._failed = True
        for files in (masks, texts):  # a text is never stored without its masks
            new = {file.url: parts.Part(file.stored, bytes(file.unstored)) for file in files if file.unstored}
            parts.append(new)
            for file in files:
                file.mark_stored(len(file.unstored))
        self._failed = False

    def finish(self) -> str | None:
        """Store the rest. Say what went wrong, if the logs are not whole."""
        for log in self._logs.values():
            self._take(log, log.held)
            log.held = b""
        try:
            self._store()
            # Parts cannot be changed, and a reader notices one that is missing.
            files = () if storage.is_url(self._folder) else (log.text for log in self._logs.values())
            if any(parts.size(file.url) != file.stored for file in files):
                raise OSError("something else changed them; keep the script out of that folder")
        except OSError as error:
            return f"the logs in {self._folder} are not whole: {error}"
        if any(log.cut_short for log in self._logs.values()):
            return f"the logs in {self._folder} are cut short: storage was failing for too long"
        return None

    async def read_to_end(
        self, backend: Backend, workload: Workload, delete: Callable[[], Awaitable[None]]
    ) -> None:
        """Stop a workload, delete it, and only then store what it printed last, since storage may be slow."""
        outputs: list[Output] = []
        room = MAX_UNSTORED_BYTES

        def store() -> None:
            with self._storing:
                for output in outputs:
                    self.add(output)
                self.finish()

        with suppress(Exception):  # whatever goes wrong, the delete must follow
            async with asyncio.timeout(STOP_SECONDS), aclosing(backend.stop(workload, self.cursors)) as rest:
                async for output in rest:
                    outputs.append(output)
                    if (room := room - len(output.data)) < 0:
                        break
        try:
            await delete()
        finally:
            await asyncio.to_thread(store)

    @property
    def urls(self) -> dict[str, str]:
        """The stored logs by name. Those of one host are in the order of its starts."""
        logs = sorted(self._logs.items(), key=lambda pair: pair[0].split("-")[:2])
        return {name: log.text.url for name, log in logs if log.text.stored}

    @property
    def lengths(self) -> dict[str, int]:
        """How much of each log comes before the output that is still to be added."""
        return {name: log.text.length for name, log in self._logs.items()}
