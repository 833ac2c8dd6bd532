"""Storage, a provider and Prefect, in memory."""

import asyncio
import io
import re
from contextlib import asynccontextmanager, suppress
from contextvars import Context, ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from types import SimpleNamespace
from uuid import UUID

import httpx
from prefect.states import Crashed, Running

from seatrial import storage
from seatrial.backends.base import Resource
from seatrial.spec.errors import InfraError
from seatrial.spec.events import HostExit, Interrupted, Output, Started, Tick
from tests.simulator.ledger import Attempt
from tests.simulator.processes import call

unreachable = partial(InfraError, cause="network", retry=True)
LOGS = {"crash": b"ValueError: shapes\n", "ecc": b"CUDA error: uncorrectable ECC error encountered\n"}
enclosing = ContextVar("flows", default=())


class Files:
    """The functions of `seatrial.storage`."""

    def __init__(self, now, on_write):
        self.files, self._now, self._on_write = {}, now, on_write

    def write(self, url, data, durable=False):
        call(lambda: self.files.update({url: (data, self._now())}) or self._on_write(url, data), OSError)

    def append(self, url, data):
        self.write(url, self.files.get(url, [b""])[0] + data)

    def remove(self, url):
        call(lambda: self.files.pop(url, None), OSError)

    def remove_folder(self, url):
        for file in self.find(url):
            self.remove(file.url)

    def read(self, url):
        return self.files.get(url, [None])[0]

    def size(self, url):
        return len(self.read(url) or b"")

    def open_file(self, url):
        if url not in self.files:
            raise FileNotFoundError(url)
        return io.BytesIO(self.read(url))

    def find(self, pattern):
        start, star, rest = pattern.partition("*")
        urls = sorted(url for url in self.files if url.startswith(start))
        urls = [url for url in urls if not star or _glob(rest).fullmatch(url, len(start))]
        return [storage.File(url, len(self.files[url][0]), self.files[url][1]) for url in urls]


@cache
def _glob(rest):
    return re.compile("[^/]*".join(map(re.escape, f"*{rest}".split("*"))))


@dataclass
class Job:
    attempt: Attempt
    resource: Resource
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class Provider:
    """The backend of one site. Each attempt meets the fate that the world draws for it."""

    def __init__(self, world, site):
        self._world, self._site, self._jobs = world, site, world.jobs

    async def provision(self, workload, secrets):
        await self._request(lambda: workload.name in self._jobs or self._create(workload))

    def _create(self, workload):
        world, env = self._world, workload.env
        fate, seconds = world.fate_of(workload.test.id)
        attempt = Attempt(
            *(workload.name, self._site, workload.run_id, workload.test.id, workload.attempt, env["WORK"]),
            inputs=tuple(world.files.read(f"{folder}ckpt") for folder in workload.needs),
            fate=fate,
            began=world.now(),
        )
        job = self._jobs[workload.name] = Job(attempt, Resource.of(workload))
        world.model.runs[workload.run_id].date = workload.date  # --failed runs as the night that is red
        world.model.created(attempt)

        def end():
            if self._jobs.get(workload.name) is job and fate != "hang":
                attempt.ended = world.now()
                world.files.files[f"{workload.output}ckpt"] = (workload.name.encode(), attempt.ended)
                job.changed.set()

        world.loop.call_later(seconds, end, context=Context())

    async def follow(self, workload, cursors):
        now, job = self._world.now, call(lambda: self._jobs.get(workload.name))
        if job:
            yield Started(job.attempt.began, 1)
        while job and not job.changed.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(15):
                    await job.changed.wait()
            if not call(job.changed.is_set):
                yield Tick(now())
        if not (job and job.attempt.ended):
            yield Interrupted(now(), "node_lost", "it is gone", retry=True)
        elif (attempt := job.attempt).fate == "preempted":
            yield Interrupted(attempt.ended, "preempted", "its node was taken", retry=True)
        else:
            if "host-0" not in cursors:
                yield Output(
                    attempt.ended, "host-0", LOGS.get(attempt.fate) or b"loss %d\n" % attempt.fate, "end"
                )
            yield HostExit(attempt.ended, 0, "host-0", code=int(attempt.fate in LOGS))
            yield Tick(now())

    async def stop(self, workload, cursors):
        return
        yield

    async def keep(self, workload, until):
        def keep():
            if job := self._jobs.get(workload.name):
                job.attempt.kept_until = until
            return ["enter"] if job else []

        return await self._request(keep)

    async def delete(self, name):
        def delete():
            if job := self._jobs.pop(name, None):
                job.attempt.deleted = self._world.now()
                job.changed.set()

        await self._request(delete)

    async def owned(self):
        return await self._request(
            lambda: [j.resource for j in self._jobs.values() if j.attempt.site == self._site]
        )

    async def release_idle(self, dry_run=False):
        return []

    async def close(self):
        pass

    async def _request(self, effect):
        value = call(effect, unreachable)
        await asyncio.sleep(0.05)
        return value


class FlowRun(SimpleNamespace):
    @property
    def state(self):
        return self.states[-1]

    @property
    def state_type(self):
        return self.state.type


class Prefect:
    """A server, and its client."""

    def __init__(self, now):
        self._now, self._count = now, 0
        self.runs, self._limits, self._listeners = {}, set(), []

    def create(self, name="run", parent=None, deployed=False):
        self._count += 1
        run = FlowRun(
            id=UUID(int=self._count), name=name, parent=parent, states=[], run_count=0, created=self._now()
        )
        vars(run).update(
            deployment_id=deployed or None, expected_start_time=run.created, auto_scheduled=False
        )
        vars(run).update(parent_task_run_id=None, work_pool_name=None, created_by=None)
        run.empirical_policy = SimpleNamespace(retries=0)
        self.runs[str(run.id)] = run
        return run

    def set_state(self, run, state):
        state.timestamp = self._now()
        run.states.append(state)
        run.run_count += state.is_running() and not run.parent

    def announce(self, run):
        for listener in self._listeners:
            listener.put_nowait(SimpleNamespace(resource=SimpleNamespace(id=str(run.id))))

    async def run(self, flow_run, function):
        """Run a flow's function, as Prefect's engine does."""
        call(lambda: self.set_state(flow_run, Running()))
        token = enclosing.set(((None, flow_run), *enclosing.get()))
        try:
            state = await function()
        except asyncio.CancelledError:
            if flow_run.parent:
                call(lambda: self.set_state(flow_run, Crashed()))
            raise
        finally:
            enclosing.reset(token)
        call(lambda: self.set_state(flow_run, state))
        return state

    def subflow(self, function, name, run_name):
        return lambda **_: self.run(self.create(run_name, parent=str(enclosing.get()[0][1].id)), function)

    @asynccontextmanager
    async def client(self):
        yield self

    @asynccontextmanager
    async def subscriber(self, *_, **__):
        async def events():
            while True:
                yield await queue.get()

        self._listeners.append(queue := asyncio.Queue())
        yield events()

    async def read_flow_run_states(self, id):
        return call(lambda: list(self.runs[str(id)].states))

    async def read_flow_runs(self, flow_run_filter, offset=0, **_):
        found, wanted = [run for run in self.runs.values() if run.states], flow_run_filter
        if wanted.id:
            found = [run for run in found if run.id in wanted.id.any_]
        if wanted.parent_flow_run_id:
            found = [run for run in found if run.parent == str(wanted.parent_flow_run_id.any_[0])]
        if wanted.state:
            found = [run for run in found if run.state_type in wanted.state.type.any_]
        return call(lambda: found[offset:])

    async def set_flow_run_state(self, id, state, force=False):
        call(lambda: self.set_state(self.runs[str(id)], state.model_copy()))

    async def increment_concurrency_slots(self, names, *_):
        if names[0] in self._limits:
            raise httpx.HTTPStatusError("", request=None, response=httpx.Response(423))
        call(lambda: self._limits.add(names[0]))

    async def release_concurrency_slots(self, names, *_):
        call(lambda: self._limits.discard(names[0]))

    async def update_global_concurrency_limit(self, name, _):
        call(lambda: self._limits.discard(name))
