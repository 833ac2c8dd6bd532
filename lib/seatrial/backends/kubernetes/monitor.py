"""Turn the changes in one workload's objects and logs into events, and say with a `Tick` how far they are complete."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial

from seatrial.backends.base import cancel_all
from seatrial.backends.kubernetes import pending
from seatrial.backends.kubernetes.api import Kube
from seatrial.backends.kubernetes.completion import Completion, completion_of
from seatrial.backends.kubernetes.hosts import Host, HostGroup, node_lost_at
from seatrial.backends.kubernetes.logs import LogReader
from seatrial.backends.kubernetes.manifests import labels
from seatrial.backends.kubernetes.watch import CachedObject, ObjectCache, Watch, give_up_after
from seatrial.retry import Backoff, with_retries
from seatrial.spec.errors import InfraError
from seatrial.spec.events import Event, HostExit, Interrupted, Output, Started, Tick, Waiting
from seatrial.spec.workload import Workload

# How long a log that is out of reach may put off a timeout. A node that is lost is marked so before that.
HELD_SECONDS = 90.0
# A lost node's pods are deleted after five minutes. One that is still here has got its node back.
_LOST_TIME = timedelta(minutes=6)
# A container outlives its script by about 6 s if that left a quiet process behind, and nothing shows that the
# script has ended. Ticks are this much behind, so that the wait is never taken for a timeout or a stall.
LAG = timedelta(seconds=10)
# How often to ask why pods are not being created, and to see that their node pool is up.
DIAGNOSIS_SECONDS = 15.0


class Monitor:
    def __init__(
        self,
        kube: Kube,
        watch: Watch,
        cache: ObjectCache,
        workload: Workload,
        cursors: Mapping[str, str],
        want_nodes: Callable[[], None],
    ) -> None:
        self._kube, self._watch, self._cache = kube, watch, cache
        self._workload, self._cursors, self._want_nodes = workload, cursors, want_nodes
        self._group = HostGroup(workload, cache)
        self._events: asyncio.Queue[Event | None] = asyncio.Queue(16)
        self._logs: dict[str, LogReader] = {}
        self._waiting: Waiting | None = None
        self._started: Started | None = None
        self._exited: set[int] = set()
        self._blockers: dict[str, tuple[float, pending.Blocker]] = {}
        self._completed_since: float | None = None
        self._refusal = ""
        self._flavors: list[set[str]] = []
        self._began = self._diagnosed_at = self._held_since = time.monotonic()
        self._heartbeat, self._ticked = watch.heartbeats, datetime.min.replace(tzinfo=UTC)

    async def events(self, deleting: Awaitable[None] | None = None) -> AsyncGenerator[Event]:
        """Yield the workload's events, or only the rest of its logs while `deleting` ends its pods."""
        with self._watch.subscribed(self._cache):
            producer = asyncio.create_task(self._read_to_end(deleting) if deleting else self._produce())
            # If the queue is full, the loop below finds the producer done without this.
            producer.add_done_callback(
                lambda _: None if self._events.full() else self._events.put_nowait(None)
            )
            try:
                while not (producer.done() and self._events.empty()):
                    if event := await self._events.get():
                        yield event
                producer.result()
            finally:
                await cancel_all([producer, *(log.task for log in self._logs.values())])

    @property
    def _now(self) -> datetime:
        return self._watch.now or datetime.now(UTC)

    async def _produce(self) -> None:
        await self._refresh(first=True)
        self._group.attempt = self._group.latest_attempt
        while True:
            self._cache.changed = False
            self._watch.check(self._began)
            if self._cache.stale:
                await self._refresh()
            completion = await self._read()
            if completion and (completion.rest or not completion.is_pass):
                await self._refresh()  # watches of different kinds keep no order between them
                completion = await self._read()
            self._completed_since = (self._completed_since or time.monotonic()) if completion else None
            settled_for = time.monotonic() - (self._completed_since or 0)
            if completion and settled_for >= completion.settle_seconds:
                return await self._report_end(completion)
            if completion:
                await asyncio.sleep(min(0.1 + settled_for / 4, 2))
            else:
                await self._report_progress()
                await self._tick_until_change()

    async def _read_to_end(self, deleting: Awaitable[None]) -> None:
        async def read() -> None:
            await self._cache.refresh(self._kube)
            self._group.attempt = self._group.latest_attempt
            self._group.update(True, self._now)
            self._open_logs()
            hosts = [host for host in self._group.hosts.values() if host.started_at]
            while not all(host.ended_at or host.pod.gone for host in hosts):
                self._cache.woken.clear()
                await self._cache.woken.wait()
            await self._drain(list(self._logs))

        await asyncio.gather(deleting, read(), return_exceptions=True)  # `delete` follows, and reports errors

    async def _refresh(self, first: bool = False) -> None:
        since = time.monotonic()

        def is_transient(error: Exception) -> bool:
            if not isinstance(error, InfraError) or (first and not error.retry):
                return False
            give_up_after(since, error)
            return True

        await with_retries(lambda: self._cache.refresh(self._kube), is_transient, Backoff(first=1, factor=1))

    async def _read(self) -> Completion | None:
        group, cache = self._group, self._cache
        if group.latest_attempt > group.attempt:
            await self._drain(list(self._logs))
            group.attempt, group.hosts = group.latest_attempt, {}
            self._started, self._exited, self._completed_since = None, set(), None
            await self._report_waiting(self._now, f"restart {group.attempt}: its pods are being replaced")
        group.update(bool(self._started), self._now)
        if not self._started:
            cache.suspended = bool(cache.owner and cache.owner.body["spec"].get("suspend"))
            if not cache.suspended:
                cache.eviction = {}
            if cache.owner and (at := group.started_at()) and (not cache.suspended or self._cursors):
                self._started = Started(at, group.size)
                group.update(True, self._now)
                await self._events.put(self._started)
            else:
                group.dismiss_withdrawn()
        if self._started:
            self._open_logs()
        completion = completion_of(self._workload, cache, group, self._started, self._cursors, self._now)
        return completion or self._fatal_blocker()

    def _fatal_blocker(self) -> Completion | None:
        before, self._blockers, now = self._blockers, {}, time.monotonic()
        for blocker in pending.blockers(self._cache, self._group.pods, self._refusal, self._flavors):
            since, earlier = before.get(blocker.key, (now, blocker))
            since, kept = self._blockers[blocker.key] = since, earlier if blocker.vague else blocker
            if now - since >= kept.grace:
                return Completion(Interrupted(self._now, kept.cause, kept.message, retry=False))
        return None

    async def _report_progress(self) -> None:
        group, owner = self._group, self._cache.owner
        assert owner
        if time.monotonic() - self._diagnosed_at > DIAGNOSIS_SECONDS:
            await self._diagnose_pending(owner)
        if not self._started:
            begun = [job.created_at for job in group.jobs] if group.attempt else [owner.created_at]
            since = self._waiting.since if self._waiting else min(begun, default=self._now)
            why = pending.reason(self._cache, group.pods, group.expected_pods, self._refusal)
            await self._report_waiting(since, why)
        for host in group.hosts.values():
            is_new = host.index not in self._exited and host.has_passed(self._now)
            if is_new and (log := self._logs.get(self._log_of(host))):
                log.finish(needed=True)
                if log.task.done():
                    await self._report_exit(host)

    async def _diagnose_pending(self, owner: CachedObject) -> None:
        self._diagnosed_at, self._refusal, pods = time.monotonic(), "", self._group.pods
        if pending.unscheduled(pods):
            self._want_nodes()
        if not pods and not self._cache.suspended:
            await self._refresh()  # a JobSet's Jobs are not watched
            self._refusal = await pending.refusal(self._kube, [*self._group.jobs[:1], owner])
        if self._cache.suspended and not self._cache.all("Workload"):
            self._refusal = await pending.missing_priority_class(self._kube, owner)
        self._flavors = await pending.flavor_groups(self._kube, self._cache)

    async def _report_waiting(self, since: datetime, reason: str) -> None:
        if (event := Waiting(since, reason, self._cache.suspended)) != self._waiting:
            self._waiting = event
            await self._events.put(event)

    async def _tick_until_change(self) -> None:
        """Emit ticks until an object changes. A quiet workload spends all its time here."""
        cache, hosts = self._cache, self._group.hosts.values()
        logs = [log for host in hosts if (log := self._logs.get(self._log_of(host)))]
        nodes_lost_at = [at for host in hosts if (at := node_lost_at(host.pod))]
        while not cache.changed:
            cache.woken.clear()
            if tick := self._tick(logs, nodes_lost_at):
                await self._events.put(tick)
            await cache.woken.wait()
            if self._blockers or time.monotonic() - self._diagnosed_at > DIAGNOSIS_SECONDS:
                return
            self._watch.check(self._began)

    def _tick(self, logs: list[LogReader], nodes_lost_at: list[datetime]) -> Tick | None:
        """Return a `Tick` if all the hosts' logs are up to date, at most once for each heartbeat."""
        now, started = self._watch.now, self._started
        if not (now and self._watch.fresh):
            self._held_since = time.monotonic()
            return None
        if self._heartbeat == self._watch.heartbeats:
            return None
        times = [now, *(log.reported_until(now) for log in logs)]
        times += [at for at in nodes_lost_at if now - at < _LOST_TIME]
        times += [max(started.at, now - LAG)] if started else []
        if all(times):
            self._heartbeat, self._held_since = self._watch.heartbeats, time.monotonic()
            self._ticked = max(self._ticked, min(filter(None, times)))
            return Tick(self._ticked)
        is_late = started and now > started.at + self._workload.test.timeout
        if is_late and time.monotonic() - self._held_since > HELD_SECONDS:
            for log in logs:
                log.finish(needed=False)
        return None

    def _log_of(self, host: Host) -> str:
        return self._group.log_name(host.pod, host.container)

    def _open_logs(self) -> None:
        for log in self._logs.values():
            if log.task.done():
                log.task.result()
        for pod in self._group.pods:
            for container, status in pod.containers.items():
                name = self._group.log_name(pod, container)
                if name not in self._logs and status["state"].keys() & {"running", "terminated"}:
                    self._open_log(pod, container, name)
                if name in self._logs and name.startswith("side-") and pod.state(container, "terminated"):
                    self._logs[name].finish(needed=False)

    def _open_log(self, pod: CachedObject, container: str, name: str) -> None:
        async def emit_sidecar(output: Output, /) -> None:
            # Dated at the start, so that a sidecar's chatter cannot hide a test's silence.
            await self._events.put(replace(output, at=self._started.at if self._started else pod.created_at))

        emit = emit_sidecar if name.startswith("side-") else self._events.put
        stall = self._workload.test.stall_timeout
        outlives = self._workload.keep and name.startswith("host-")
        on_end = partial(self._cache.end_script, pod, container) if outlives else None
        log = LogReader(
            self._kube, self._watch, pod, container, name, self._cursors.get(name), stall, emit, on_end
        )
        log.task.add_done_callback(lambda _: self._cache.touch())
        self._logs[name] = log

    async def _drain(self, names: list[str]) -> None:
        needed = {self._log_of(h) for h in self._group.hosts.values() if h.ended_by_itself(self._now)}
        for name in names:
            self._logs[name].finish(needed=name in needed)
        running = [self._logs[name].task for name in names]
        while running and (await asyncio.wait(running, timeout=1))[1]:
            self._watch.check(self._began)
        for task in running:
            task.result()

    async def _report_exit(self, host: Host, is_consequence: bool = False) -> None:
        code, is_oom = host.exit.get("exitCode", 0), host.exit.get("reason") == "OOMKilled"
        if not host.ended_by_itself(self._now):  # it was evicted for its own use of memory
            code, is_oom = code or 137, True
        event = HostExit(host.ended_at or self._now, host.index, self._log_of(host), code, killed=host.killed)
        if code and labels.SETUP_FAILED in host.message.splitlines():
            event = replace(event, phase="setup")
        if code and (is_consequence or is_oom):
            event = replace(event, reason="stopped" if is_consequence else "out_of_memory")
        self._exited.add(host.index)
        await self._events.put(event)

    async def _report_end(self, completion: Completion) -> None:
        self._open_logs()
        await self._drain(list(self._logs))
        if completion.interrupted:
            return await self._events.put(completion.interrupted)
        if not self._started:
            at = self._group.started_at() or completion.started_at or self._now
            await self._events.put(Started(at, self._group.size))
        hosts, failed = self._group.hosts, completion.failed_host
        if completion.is_pass and (why := self._unread_metrics()):
            return await self._events.put(Interrupted(self._now, "network", why, retry=False))
        if completion.killed:
            await self._report_unseen(completion.killed, completion.killed.host)
        for host in sorted(hosts.values(), key=lambda host: (host != failed, host.index)):
            if host.index not in self._exited and (host == failed or host.ended_by_itself(self._now)):
                await self._report_exit(host, is_consequence=host != failed)
        for index in range(self._group.size):
            if completion.rest and index not in self._exited:
                await self._report_unseen(completion.rest, index)
        return None

    async def _report_unseen(self, exit: HostExit, index: int) -> None:
        """Report the exit of a host whose pod may be gone, with the name of its latest log."""
        name = self._group.host_name(index)
        logs = [log for log in {*self._logs, *self._cursors} if log.startswith(f"{name}-")]
        self._exited.add(index)
        await self._events.put(replace(exit, host=index, log=max(logs, default=name)))

    def _unread_metrics(self) -> str | None:
        """Return why a log that holds metrics is incomplete. Half a log could give a false verdict."""
        if self._workload.test.is_judged_by_logs:
            for index in range(self._group.size):
                host = self._group.hosts.get(index)
                log = host and self._logs.get(self._log_of(host))
                if why := log.incomplete_reason if log else "its pod is gone":
                    return (
                        f"it exited 0, but its metrics are in host {index}'s log, which is not whole: {why}"
                    )
        return None
