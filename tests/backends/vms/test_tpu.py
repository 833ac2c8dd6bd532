"""Queued resources: what is asked for, each way not to get it, and giving it back."""

import asyncio
from contextlib import suppress
from datetime import timedelta

import pytest

from seatrial.backends.vms import worker
from seatrial.backends.vms.provider import ApiPauses, NotReady
from seatrial.backends.vms.tpu import Tpus
from seatrial.retry import Backoff
from seatrial.spec.errors import InfraError
from seatrial.spec.events import Started, Waiting
from seatrial.spec.options import VmOptions
from tests.backends.contract import codes, follow, only, printed, until
from tests.backends.vms.on_vms import OnTpus, deletes, interruption, outcome_of, waiting_for
from tests.helpers import workload_of
from tests.standins.google_auth import Request
from tests.standins.vms import discovery
from tests.standins.vms.tpu_api import STOCK_OUT, quota


def creates(vms):
    return [r for r in vms.tpu.requests if r.method == "POST" and r.path.endswith("/queuedResources")]


class TestAsking(OnTpus):
    @pytest.mark.parametrize(
        ("fields", "wanted"),
        [
            ({}, {}),
            ({"billing": "spot"}, {"spot": {}}),
            (
                {"billing": "flex_start"},
                {"provisioningModel": "FLEX_START", "runDuration": {"maxRunDuration": "7200s"}},
            ),
            (
                {"billing": "reserved", "reservation": "ours"},
                {
                    "guaranteed": {"reserved": True},
                    "reservationName": "projects/sample/locations/us-central2-b/reservations/ours",
                },
            ),
        ],
    )
    async def test_the_request_is_the_rendered_one(self, vms, describe, tmp_path, fields, wanted):
        vms.tpu.first_state = "ACCEPTED"
        target = vms.tpu_target(subnetwork="inner", service_account="tests@sample.example", **fields)
        workload = workload_of(describe("true", replicas=2).test, tmp_path, target=target)
        backend = vms.backend("testing", target)
        await backend.provision(workload, {})
        await backend.close()
        sent, [rendered] = vms.tpu.created[workload.name], backend.render(workload)
        for body in (sent, rendered):
            node = body["tpu"]["nodeSpec"][0]["node"]
            assert node["metadata"].pop("ssh-keys").startswith("seatrial:ssh-ed25519 ")
        assert sent == rendered
        assert {key: sent[key] for key in sent.keys() - {"tpu", "queueingPolicy"}} == wanted
        assert node["networkConfig"] == {
            "network": "default",
            "subnetwork": "inner",
            "enableExternalIps": True,
        }
        expiry = str(int(workload.expires_at.timestamp()))
        assert node["labels"] == {"seatrial-site": "testing", "seatrial-expires": expiry}

    def test_the_stand_in_knows_a_wrong_request(self):
        body = b'{"name": "x", "labels": {}, "queueingPolicy": {"validUntilDuration": "1h"}}'
        request = Request("POST", "/v2alpha1/projects/p/locations/z/queuedResources", {"id": "x"}, "", body)
        assert len(discovery.problems(discovery.DOCUMENTS / "tpu.v2alpha1.json", request)) == 4

    @pytest.mark.slow
    async def test_slices_are_numbered_in_order(self, vms, start, backend):
        workload = await start(
            'echo "$SEATRIAL_HOST_INDEX/$SEATRIAL_HOST_COUNT" > place', hosts=2, replicas=2
        )
        assert codes(await follow(backend, workload)) == dict.fromkeys(range(4), 0)
        assert [(w.home / "place").read_text() for w in vms.workers] == [f"{n}/4\n" for n in range(4)]

    async def test_a_lost_reply_makes_no_second_request_for_hardware(self, vms, run):
        answer = vms.tpu.answer

        def lose_the_reply(request):
            reply = answer(request)
            return (None, None) if [request] == creates(vms) else reply

        vms.tpu.answer = lose_the_reply
        assert codes(await run("true")) == {0: 0}
        assert (len(creates(vms)), len(vms.workers)) == (2, 1)

    @pytest.mark.parametrize(("code", "meaning"), [(3, ("config", False)), (13, ("hardware", True))])
    async def test_an_operation_that_fails_inside_a_200(self, vms, run, code, meaning):
        vms.tpu.operation_errors = [{"code": code, "message": "no such runtime"}]
        events = await run("true")
        assert interruption(events) == meaning
        assert "no such runtime" in events[-1].message

    @pytest.mark.slow
    @pytest.mark.parametrize(
        ("fault", "error", "words"),
        [
            ("failures", STOCK_OUT, "stock-out: There is no more capacity"),
            ("operation_errors", {"code": 8, "message": "Insufficient reserved capacity"}, "stock-out: Ins"),
            ("refusals", quota(32), "out of quota: Quota limit"),
        ],
    )
    async def test_scarcity_is_waited_out(self, vms, backend, start, monkeypatch, fault, error, words):
        monkeypatch.setattr(Tpus, "backoff", Backoff(first=0.05, factor=1))
        setattr(vms.tpu, fault, [error] * 10_000)
        workload = await start("echo ran")
        await waiting_for(backend, workload, words)
        await until(lambda: len(creates(vms)) >= 2, "a second request")
        setattr(vms.tpu, fault, [])
        assert printed(await follow(backend, workload)) == b"ran\n"

    async def test_a_full_quota_is_not_asked_again_at_once_and_a_rate_limit_is(self, vms, backend, start):
        vms.tpu.refusals = ["Quota exceeded for quota metric 'Requests' per minute", quota(32), quota(32)]
        workload = await start("true")
        await waiting_for(backend, workload, "out of quota")
        assert len(creates(vms)) == 2
        assert [resource.name for resource in await backend.owned()] == [workload.name]

    @pytest.mark.parametrize("message", [quota(0), "Quota 'TPUV5P' exhausted. Limit 0 in zone us-east5-a"])
    async def test_no_quota_at_all_is_not_waited_for(self, vms, start, message):
        vms.tpu.refusals = [message]
        with pytest.raises(InfraError, match=r"no quota: .*ask for quota") as raised:
            await start("true")
        assert (raised.value.cause, raised.value.retry) == ("config", False)

    async def test_a_cancel_that_httpx_swallows_holds_up_no_delete(self, vms, backend, start, monkeypatch):
        machines, asking = Tpus.machines, asyncio.Event()

        async def swallowing(*arguments):
            if not asking.is_set():
                asking.set()
                with suppress(asyncio.CancelledError):
                    await asyncio.Future()
            return await machines(*arguments)

        monkeypatch.setattr(Tpus, "machines", swallowing)
        vms.tpu.first_state = "WAITING_FOR_RESOURCES"
        workload = await start("true")
        await asking.wait()
        await asyncio.wait_for(backend.delete(workload.name), 30)
        assert await backend.owned() == []

    async def test_waiting_past_the_queue_clock(self, vms, backend, start):
        vms.tpu.first_state = "WAITING_FOR_RESOURCES"
        outcome, _ = await outcome_of(backend, await start("true", queue_timeout=timedelta(seconds=0.1)))
        assert (outcome.expired, outcome.started_at) == ("queue_timeout", None)
        assert "WAITING_FOR_RESOURCES" in outcome.waiting_for

    @pytest.mark.slow
    async def test_waiting_is_not_running(self, vms, backend, start):
        vms.tpu.first_state = "PROVISIONING"
        workload = await start("true")
        waited = await waiting_for(backend, workload, "being made")
        vms.tpu.become(workload.name, "ACTIVE")
        [started] = only(Started, await follow(backend, workload))
        assert only(Waiting, waited)[0].since == workload.created_at
        assert started.at.timestamp() >= vms.tpu.queued[workload.name].active_at


async def test_many_waits_ask_google_no_more_often_than_a_few(monkeypatch):
    pauses, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: pauses.append(seconds) or sleep(0))
    await asyncio.gather(*(ApiPauses().pause() for _ in range(300)))
    await ApiPauses().pause()
    assert 300 / pauses[-2] < 16 and pauses[-1] < 1


class TestLosing(OnTpus):
    async def test_one_slice_is_preempted(self, vms, backend, start, sleepers):
        workload = await start(sleepers.command, replicas=2)
        await sleepers.reach(2)
        vms.tpu.preempt(workload.name, slice=1)
        assert interruption(await follow(backend, workload)) == ("preempted", True)

    async def test_a_script_that_fails_as_its_tpu_is_taken_has_no_verdict(self, vms, backend, start, gate):
        workload = await start(f"{gate.wait}; exit 1")
        await follow(backend, workload, stop=lambda events: only(Started, events))
        vms.tpu.queued[workload.name].body["state"] = {"state": "SUSPENDING", "stateInitiator": "SERVICE"}
        gate.open()
        assert interruption(await follow(backend, workload)) == ("node_lost", True)
        vms.tpu.become(workload.name, "SUSPENDED")


class TestDeleting(OnTpus):
    @pytest.mark.parametrize("state", ["ACCEPTED", "WAITING_FOR_RESOURCES", "ACTIVE", "SUSPENDED", "FAILED"])
    async def test_a_cancel_sends_the_delete_first(self, vms, backend, start, state):
        vms.tpu.first_state = state
        workload = await start("sleep 300")
        await backend.delete(workload.name)
        assert (vms.left(), len(deletes(vms.tpu))) == ([], 1)
        assert not any(worker.running for worker in vms.workers)

    @pytest.mark.parametrize(
        ("state", "then"),
        [
            ("CREATING", "ACCEPTED"),
            ("PROVISIONING", "ACTIVE"),
            ("SUSPENDING", "SUSPENDED"),
            ("DELETING", None),
        ],
    )
    async def test_a_refused_delete_is_sent_again(self, vms, backend, start, tmp_path, state, then):
        vms.tpu.first_state = state
        workload = await start(f"touch {tmp_path}/ran")
        deleting = asyncio.create_task(backend.delete(workload.name))
        await until(lambda: len(deletes(vms.tpu)) >= 2, "a second delete")
        vms.tpu.become(workload.name, then) if then else vms.tpu.vanish(workload.name)
        await deleting
        assert vms.left() == []
        assert not (tmp_path / "ran").exists()

    async def test_a_cancel_while_the_request_is_on_its_way(self, vms, backend, describe):
        workload, answer, loop = describe("true"), vms.tpu.answer, asyncio.get_running_loop()
        asking = asyncio.create_task(backend.provision(workload, {}))

        def cancel_first(request):
            if [request] == creates(vms):
                loop.call_soon_threadsafe(asking.cancel)
            return answer(request)

        vms.tpu.answer = cancel_first
        await asyncio.wait([asking])
        await backend.delete(workload.name)
        assert (list(vms.tpu.created), vms.left()) == ([workload.name], [])

    async def test_a_cancel_while_out_of_quota_asks_no_more(self, vms, backend, start):
        vms.tpu.refusals = [quota(32)]
        await backend.delete((await start("true")).name)
        assert (await backend.owned(), len(creates(vms))) == ([], 1)

    async def test_it_is_owned_and_waited_for_until_it_is_gone(self, vms, connect, start):
        vms.tpu.first_state, vms.tpu.slow_delete = "ACCEPTED", True
        workload, janitor = await start("true"), connect()
        deleting = asyncio.create_task(janitor.delete(workload.name))
        await until(lambda: vms.tpu.queued[workload.name].state == "DELETING", "the delete")
        assert [resource.name for resource in await janitor.owned()] == [workload.name]
        assert not deleting.done()
        vms.tpu.vanish(workload.name)
        await deleting
        assert (await janitor.owned(), len(deletes(vms.tpu))) == ([], 1)

    async def test_one_that_is_gone_already(self, vms, backend, start):
        vms.tpu.first_state = "ACCEPTED"
        workload = await start("true")
        vms.tpu.vanish(workload.name)
        assert interruption(await follow(backend, workload)) == ("node_lost", True)
        await backend.delete(workload.name)
        await backend.delete("../nodes/other")
        assert (len(deletes(vms.tpu)), len(creates(vms))) == (1, 1)

    @pytest.mark.parametrize("whole", [True, False])
    async def test_a_listing_of_several_pages(self, vms, connect, start, whole):
        vms.tpu.first_state, vms.tpu.page_size, vms.tpu.lists_nodes = "ACCEPTED", 2, whole
        names = [(await start("true")).name for _ in range(5)]
        assert [resource.name for resource in await connect().owned()] == names


class TestChecking(OnTpus):
    async def test_it_names_what_is_missing_and_takes_nothing(self, vms, backend, describe):
        workloads = [describe("true"), describe("true", hosts=2, options=VmOptions(runtime_version="old"))]
        assert [finding.problem for finding in await backend.check(workloads)] == [None] * 7
        vms.tpu.not_offered, vms.compute.requires_os_login = {"v4-16", "old"}, True
        wrong = [
            finding.subject for finding in await backend.check(workloads) if finding.problem and finding.fix
        ]
        assert wrong == ["accelerator type v4-16", "runtime version old", "OS Login"]
        assert vms.tpu.created == {}

    async def test_a_closed_api_ends_it(self, vms, backend, describe):
        vms.tpu.fail(403, "Cloud TPU API has not been used in project sample")
        credentials, api = await backend.check([describe("true")])
        assert (credentials.problem, "has not been used" in api.problem) == (None, True)


class TestCoordinator(OnTpus):
    @pytest.fixture
    def target(self, vms):
        return vms.tpu_target(connect_by="external", external_ips=True)

    async def test_it_is_internal_and_the_same_on_a_host_that_starts_later(
        self, vms, backend, start, monkeypatch
    ):
        real, refusals = worker.start, [NotReady("the flow was killed")]

        async def start_one(shell, workload, options, secrets, host, *rest):
            if host and refusals:
                raise refusals.pop()
            await real(shell, workload, options, secrets, host, *rest)

        monkeypatch.setattr(worker, "start", start_one)
        first, second = printed(
            await follow(backend, await start("echo $SEATRIAL_COORDINATOR", hosts=2))
        ).split()
        host, port = first.decode().split(":")
        assert (second, host, refusals) == (first, vms.workers[0].internal, []) and 20000 <= int(port) < 30000
