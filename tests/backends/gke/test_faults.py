"""An API server that misbehaves."""

import asyncio
import base64
import resource
import traceback
from datetime import UTC, datetime, timedelta

import pytest

from seatrial import LogPattern
from seatrial.backends.kubernetes import api, logs, monitor, watch
from seatrial.backends.kubernetes.logs import GAP
from seatrial.spec.errors import InfraError
from seatrial.spec.events import Tick
from tests.backends.contract import codes, follow, only, printed, until
from tests.backends.gke.on_cluster import OnCluster, ruling, verdict
from tests.standins.cluster.api import age, now


def numbers(last):
    return "".join(f"{n}\n" for n in range(1, last + 1)).encode()


def sent(cluster, method):
    return [
        request
        for request in cluster.proxy.requests
        if request.method == method and "dryRun" not in request.query
    ]


class TestFaults(OnCluster):
    async def beats(self, count):
        def made():
            return sum(request.path == "/version" for request in self.cluster.proxy.requests)

        wanted = made() + count
        await until(lambda: made() >= wanted, "the clock to be read")

    async def test_creates_whose_replies_are_lost_run_once(self, cluster, backend, start):
        lost = [cluster.proxy.lose_reply(method="POST", path=kind) for kind in ("jobsets", "secrets")]
        workload = await start('echo "$TOKEN"', secrets={"TOKEN": "hunter2"})
        assert [request.status for request in sent(cluster, "POST")] == [201, 409, 201, 409]
        assert printed(await follow(backend, workload)) == b"hunter2\n"
        assert ([rule.hits for rule in lost], len(cluster.runs)) == ([1, 1], 1)

    async def test_a_conflict_over_a_quota_is_not_taken_for_an_earlier_create(self, cluster, start):
        said = 'Operation cannot be fulfilled on resourcequotas "gke-resource-quotas"'
        for kind in ("jobsets", "secrets"):
            cluster.proxy.answer(409, said, method="POST", path=kind)
        workload = await start("true", secrets={"TOKEN": "hunter2"})
        assert cluster.get("JobSet", workload.name) and cluster.get("Secret", workload.name)

    async def test_a_create_in_flight_does_not_outlive_the_delete(
        self, cluster, backend, describe, monkeypatch
    ):
        send, arrive, workload = api.Kube.send, asyncio.Event(), describe("true")
        posted = asyncio.Event()

        async def slow_to_arrive(self, method, *rest, **request):
            if method == "POST" and rest[0].endswith("jobsets"):
                posted.set()
                await arrive.wait()
            return await send(self, method, *rest, **request)

        monkeypatch.setattr(api.Kube, "send", slow_to_arrive)
        provision = asyncio.create_task(backend.provision(workload, {}))
        await posted.wait()
        provision.cancel()
        deletion = asyncio.create_task(backend.delete(workload.name))
        await until(lambda: [r for r in sent(cluster, "DELETE") if r.status == 404], "the first delete")
        arrive.set()
        await deletion
        await until(lambda: [r for r in sent(cluster, "POST") if r.status == 201], "the create")
        assert not cluster.list("JobSet")

    async def test_400_is_final_quoted_and_free_of_secrets(self, cluster, start):
        secret = "hunter" + "2\nmore"
        encoded = base64.b64encode(secret.encode()).decode()
        rule = cluster.proxy.answer(400, f"denied: {secret!r} {encoded}", path="secrets", times=None)
        with pytest.raises(InfraError, match="400: denied") as raised:
            await start("true", secrets={"TOKEN": secret})
        shown = "".join(traceback.format_exception(raised.value))
        assert "hunter2" not in shown and encoded not in shown
        assert (raised.value.cause, raised.value.retry, rule.hits) == ("config", False, 1)

    async def test_401_429_and_5xx_pass_at_every_step(self, cluster, backend, start):
        steps = [("POST", ""), ("GET", "pods.*watch"), ("GET", "jobs.label"), ("GET", "/log"), ("DELETE", "")]
        rules = [
            cluster.proxy.answer(s, method=m, path=path) for m, path in steps for s in (429, 500, 401, 503)
        ]
        workload = await start("echo whole")
        events = await follow(backend, workload)
        await backend.delete(workload.name)
        assert (printed(events), codes(events), cluster.list("JobSet")) == (b"whole\n", {0: 0}, [])
        assert all(rule.hits for rule in rules)

    @pytest.mark.slow
    @pytest.mark.parametrize("step", ["POST", "GET .*limit=1", "GET /jobs.label", "GET /log", "DELETE"])
    async def test_403_of_a_server_that_is_starting_passes(self, cluster, backend, start, step):
        method, _, path = step.partition(" ")
        forbidden = cluster.proxy.answer(403, method=method, path=path, times=None)
        cluster.proxy.answer(403, path="readyz")
        starting = cluster.proxy.answer(500, path="readyz", times=None)

        async def life():
            workload = await start("echo whole")
            events = await follow(backend, workload)
            await backend.delete(workload.name)
            return printed(events), codes(events), await backend.owned()

        living = asyncio.create_task(life())
        await until(lambda: starting.hits or living.done(), "a second look at the server")
        forbidden.release()
        starting.release()
        assert await living == (b"whole\n", {0: 0}, [])

    async def test_403_of_a_server_that_is_ready_is_final_at_once(self, cluster, backend):
        cluster.proxy.answer(403, path="jobsets", times=2)
        with pytest.raises(InfraError, match=r"403.*rbac/target\.yaml") as raised:
            await backend.owned()
        assert (raised.value.cause, raised.value.retry) == ("config", False)
        assert [request.status for request in cluster.proxy.requests] == [403, 200, 403]

    async def test_403_for_everything_is_final_in_the_end(self, cluster, backend, monkeypatch):
        monkeypatch.setattr(api, "STARTING_SECONDS", 0.1)
        cluster.proxy.answer(403, times=None)
        with pytest.raises(InfraError, match="jobsets with 403") as raised:
            await backend.owned()
        cluster.proxy.clear()
        assert (raised.value.cause, raised.value.retry) == ("config", False)

    @pytest.mark.parametrize(("status", "cause", "retry"), [(401, "config", False), (503, "network", True)])
    async def test_errors_that_last_are_raised(self, cluster, start, status, cause, retry):
        cluster.proxy.answer(status, "the server's words", method="POST", times=None)
        with pytest.raises(InfraError, match=f"{status}: the server's words") as raised:
            await start("true")
        assert (raised.value.cause, raised.value.retry) == (cause, retry)

    async def test_an_end_that_falls_in_a_410_is_not_missed(self, cluster, start, follow, gate):
        follower = await follow(await start(gate.wait)).started()
        await until(lambda: len(cluster.proxy.open_watches) == 3, "the watches")
        gone = cluster.proxy.answer(410, path="pods.*watch")
        listing = cluster.proxy.hang(path="limit=1", times=None)
        cluster.proxy.cut_watches(expired=True)
        await until(lambda: listing.hits == 3, "the lists")
        gate.open()
        await until(lambda: cluster.list("JobSet")[0]["status"].get("terminalState"), "the end")
        listing.release()
        assert codes(await follower.end) == {0: 0}
        await until(lambda: gone.hits and len(cluster.proxy.open_watches) == 3, "the watches again")

    @pytest.mark.slow
    async def test_many_workloads_share_three_watches_and_do_not_read_each_other(
        self, cluster, start, follow
    ):
        cluster.hold()
        for follower in [follow(await start("true")) for _ in range(8)]:
            await follower.sees(lambda events: only(Tick, events))
        await until(lambda: len(cluster.proxy.open_watches) == 3, "the watches")
        assert sum("watch" in request.query for request in cluster.proxy.requests) == 3
        lists = [r.query for r in sent(cluster, "GET") if r.path.endswith(("/jobsets", "/workloads"))]
        assert all(query.keys() & {"fieldSelector", "resourceVersion", "limit"} for query in lists)

    @pytest.mark.slow
    async def test_a_server_that_restarts_costs_no_line(self, cluster, start, follow, gate):
        follower = follow(await start(f"for n in $(seq 100); do echo $n; sleep 0.02; done\n{gate.wait}"))
        await follower.sees(printed)
        await asyncio.to_thread(cluster.restart_api_server)
        gate.open()
        events = await follower.end
        assert (printed(events), codes(events)) == (numbers(100), {0: 0})

    @pytest.mark.slow
    async def test_a_server_that_never_answers_stops_the_ticks_then_gives_up(
        self, cluster, start, follow, monkeypatch
    ):
        monkeypatch.setattr(api, "REQUEST_SECONDS", 1)
        follower = await follow(await start("sleep 300")).started()
        await follower.sees(lambda events: isinstance(events[-1], Tick))
        cluster.proxy.hang(times=None)
        await self.beats(2)
        ticks = len(only(Tick, follower.events))
        await self.beats(1)
        monkeypatch.setattr(watch, "UNREACHABLE_SECONDS", 0)
        with pytest.raises(InfraError, match=r"out of reach.*did not answer") as raised:
            await follower.end
        assert (raised.value.cause, raised.value.retry) == ("network", False)
        assert len(only(Tick, follower.events)) == ticks

    async def test_a_log_out_of_reach_is_not_silence(self, cluster, start, follow, monkeypatch):
        monkeypatch.setattr(logs, "QUIET_SECONDS", 1)
        rule = cluster.proxy.hang(path="/log", times=None)
        follower = await follow(await start("echo late; sleep 300")).started()
        ticks = len(only(Tick, follower.events))
        await until(lambda: rule.hits > 1, "a second try")
        assert len(only(Tick, follower.events)) == ticks
        rule.release()
        await follower.sees(lambda events: printed(events) and isinstance(events[-1], Tick))

    @pytest.mark.slow
    async def test_a_log_out_of_reach_does_not_put_off_the_timeout(self, cluster, start, follow, monkeypatch):
        monkeypatch.setattr(monitor, "HELD_SECONDS", 0.3)
        cluster.proxy.answer(500, "No agent available", path="/log", times=None)
        workload = await start("sleep 300", timeout=timedelta(seconds=1))
        follower = follow(workload)
        await follower.sees(lambda events: events and ruling(workload, events).cause == "hang")
        assert b"No agent available" in printed(follower.events)

    @pytest.mark.slow
    async def test_the_clocks_stand_still_while_a_node_is_lost(self, cluster, start, follow):
        follower = await follow(await start("sleep 300")).started()
        lost = {"type": "Ready", "status": "False", "lastTransitionTime": now()}
        [pod] = await self.pods()
        cluster.patch("Pod", f"{pod['metadata']['name']}/status", {"status": {"conditions": [lost]}})
        await until(lambda: age(lost["lastTransitionTime"]) > 1.5, "the clock to move")
        ticks = len(only(Tick, follower.events))
        await follower.sees(lambda events: len(only(Tick, events)) > ticks + 2)
        assert len({tick.at for tick in only(Tick, follower.events)[ticks:]}) == 1
        assert (datetime.now(UTC) - follower.events[-1].at).total_seconds() > 1

    @pytest.mark.slow
    async def test_streams_are_not_held_to_the_soft_limit_on_files(self, run):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard // 2 if hard < 2048 else 1024, hard))
        await run("true")
        raised = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        assert raised == min(hard, 65_536)

    async def test_dropped_log_streams_lose_and_double_nothing(self, cluster, start, follow):
        script = "for n in $(seq 0 19); do seq $((n * 500 + 1)) $((n * 500 + 500)); sleep 0.1; done"
        follower = follow(await start(script))
        await follower.sees(printed)
        for cleanly in (False, False, False, True):
            cluster.drop_log_streams(cleanly)
            await self.beats(1)
        assert printed(await follower.end) == numbers(10000)

    async def test_a_rotation_while_away_is_marked(self, cluster, backend, start, gate):
        workload = await start(f"echo before\n{gate.wait}\necho after", metrics=[LogPattern(r"(?P<n>\d)")])
        output = (await follow(backend, workload, stop=printed))[-1]
        cluster.rotate_log((await self.pods())[0])
        gate.open()
        events = await follow(backend, workload, {output.log: output.cursor})
        assert printed(events) == GAP + b"after\n"
        assert verdict(workload, events) == ("error", "network", False) and "rotated" in events[-1].message

    @pytest.mark.slow
    @pytest.mark.parametrize(
        ("rotations", "last", "expected"),
        [
            (0, "echo 3", ("passed", None, False)),
            (1, "echo 3", ("error", "network", False)),
            (1, "true", ("error", "network", False)),
        ],
    )
    async def test_a_file_that_the_node_skips_for_a_slow_reader_gives_no_verdict(
        self, cluster, start, follow, tmp_path, monkeypatch, rotations, last, expected
    ):
        monkeypatch.setattr(logs, "BEHIND", timedelta(seconds=1))
        turns = [tmp_path / f"turn-{n}" for n in range(3)]
        waits = [f"until [ -e {turn} ]; do sleep 0.02; done" for turn in turns]
        script = "echo 0; {}; echo 1; {}; echo 2; {}; {}".format(*waits, last)
        workload = await start(script, metrics=[LogPattern(r"(?P<n>\d)")])
        follower, [pod] = follow(workload), await self.pods()
        await follower.sees(printed)
        cluster.hold_log(pod)
        for turn, line in zip(turns, (b"1\n", b"2\n"), strict=False):
            turn.touch()
            await until(lambda line=line: cluster.logs(pod).endswith(line), "its line")
            for _ in range(rotations):
                cluster.rotate_log(pod)
        since = now()
        await until(lambda: age(since) > 3, "the reader to be behind")
        cluster.hold_log(pod, held=False)
        await follower.sees(lambda events: b"1\n" in printed(events))
        turns[2].touch()
        events = await follower.end
        assert verdict(workload, events) == expected
        assert (GAP in printed(events), b"2\n" in printed(events)) == (bool(rotations), not rotations)

    @pytest.mark.parametrize("rest", ["after\n", ""])
    async def test_a_start_that_was_rotated_away_gives_no_verdict(self, cluster, backend, start, gate, rest):
        workload = await start(f"echo 9\n{gate.wait}\nprintf '{rest}'", metrics=[LogPattern(r"(?P<n>\d)")])
        [pod] = await self.pods()
        await until(lambda: cluster.logs(pod).endswith(b"9\n"), "its first line")
        cluster.rotate_log(pod)
        gate.open()
        events = await follow(backend, workload)
        assert printed(events) == (GAP + rest.encode() if rest else b"")
        assert verdict(workload, events) == ("error", "network", False) and "rotated" in events[-1].message

    @pytest.mark.slow
    async def test_a_log_that_cannot_be_read_says_so(self, cluster, run, monkeypatch):
        monkeypatch.setattr(logs, "NEEDED_SECONDS", 1)
        cluster.proxy.answer(500, "No agent available", path="/log", times=None)
        events = await run("exit 3")
        assert codes(events) == {0: 3}
        assert b"could not be read" in printed(events) and b"No agent available" in printed(events)

    async def test_a_name_that_is_no_workloads_deletes_nothing(self, cluster, backend):
        for name in ("", "..", "a/../b", "?labelSelector="):
            await backend.delete(name)
        assert not sent(cluster, "DELETE")
