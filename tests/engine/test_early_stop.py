"""A test that can no longer pass is ended, and no other."""

import asyncio
from datetime import timedelta
from pathlib import Path

import pytest
from prefect import flow

from seatrial import (
    JsonLines,
    LogPattern,
    NoRegression,
    TensorBoard,
    Test,
    Threshold,
    provision,
    run_test,
    run_workload,
)
from seatrial.engine import early_stop
from seatrial.engine.logs import LogWriter
from seatrial.metrics.sources import Scan
from seatrial.spec.masking import Masker
from tests.backends.contract import until
from tests.backends.gke.on_cluster import IMAGE, target_on
from tests.engine.running import processes_of, run_tests
from tests.helpers import workload_of
from tests.metrics.event_files import event

PATTERN = [LogPattern(r"step (?P<step>\d+) loss (?P<loss>[\d.]+)")]
ROWS = [JsonLines("m.jsonl")]
DIVERGE = "echo step 1 loss 3; echo step 2 loss nan; sleep 600"


def checked(name, run, metrics=PATTERN, **check):
    checks = [Threshold("loss", at_most=5, **check)]
    return Test(name=name, run=run, metrics=metrics, checks=checks, timeout=timedelta(hours=2))


def rows(*lines):
    return "".join(f"echo '{line}' >> $SEATRIAL_OUTPUT/m.jsonl; " for line in lines)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(early_stop, "LOCAL_SECONDS", 0.05)


def assert_stopped(result, found):
    assert (result.verdict, result.cause, result.blame, result.attempts) == ("failed", "numerics", "test", 1)
    assert result.headline.startswith(f"{found}; stopped after ")
    assert result.headline.endswith(("saving 2 h of its 2 h timeout", "saving 1 h 59 min of its 2 h timeout"))


def test_every_kind_of_source_stops_it(prefect, home, tmp_path, monkeypatch):
    monkeypatch.setattr(LogWriter, "due", False)  # as on Cloud Storage, where a flush is long in coming
    (tmp_path / "tfevents").write_bytes(event(7, tag="loss", simple_value=float("-inf")))
    cut_off = """printf '{"lo' >> $SEATRIAL_OUTPUT/m.jsonl; """
    night = run_tests(
        checked("log", DIVERGE),
        checked("rows", rows('{"step": 4, "loss": Infinity}') + cut_off + "sleep 600", ROWS),
        checked("events", f"cp {tmp_path}/tfevents $SEATRIAL_OUTPUT; sleep 600", [TensorBoard(".")]),
    )
    assert_stopped(night.results["log"], "loss is NaN at step 2")
    assert_stopped(night.results["rows"], "loss is inf at step 4")
    assert_stopped(night.results["events"], "loss is -inf at step 7")
    assert not processes_of(home)


def test_what_would_pass_is_left_alone(prefect, tmp_path, monkeypatch):
    look, looks = early_stop.EarlyStop._read, tmp_path / "looks"
    looks.mkdir()

    def counted(self, *arguments):
        with (looks / self._workload.test.name).open("a") as file:
            file.write("\n")
        return look(self, *arguments)

    monkeypatch.setattr(early_stop.EarlyStop, "_read", counted)

    def seen(name):
        """Goes on, through ticks, until it has been looked at twice more."""
        file = looks / name
        return f": > {file}; until [ $(wc -l < {file}) -ge 3 ]; do echo .; sleep 0.1; done; sleep 1.2"

    warm = "echo step 0 loss nan; echo step 1 loss 1; "
    other = rows(*(f'{{"step": {n}, "loss": {loss}, "run_name": "a"}}' for n, loss in enumerate(["NaN", 9])))
    other += rows('{"step": 0, "loss": 1, "unchecked": NaN, "run_name": "b"}')
    night = run_tests(
        checked("warm-up", warm + seen("warm-up"), skip_first=1),
        checked("where", other + seen("where"), ROWS, where={"run_name": "b"}),
        Test(name="unchecked", run=warm, metrics=PATTERN),
    )
    assert set(night.verdicts.values()) == {"passed"}, night.results
    assert not (looks / "unchecked").exists()


async def found_in(logs, folder, test=None, then=lambda early: None):
    """What one look finds in logs that were stored before a re-attach."""
    for name, text in logs.items():
        (folder / name).write_text(text)
    workload = workload_of(test or checked("t", "true"), folder)
    early = early_stop.EarlyStop(workload, Masker(), {name: str(folder / name) for name in logs})
    look, looks = early._read, []
    early._read = lambda *arguments: looks.append(look(*arguments)) or looks[-1]
    then(early)
    early.start()
    await until(lambda: looks, "a look")
    early.close()
    return looks[0][0] and looks[0][0].series


async def test_only_each_hosts_present_log_is_followed(tmp_path):
    good, bad = "step 1 loss 1\n", "step 1 loss nan\n"
    assert await found_in({"host-00-a": good, "host-01-b": bad}, tmp_path) == "loss{log=host-1}"
    assert not await found_in({"host-0": good, "side-proxy": bad}, tmp_path)
    assert not await found_in({"host-0-lost": bad}, tmp_path, then=lambda early: early.reset())
    both = {"host-0-b": good, "host-0-a": bad}
    assert not await found_in(both, tmp_path)
    assert not await found_in(both, tmp_path, then=lambda early: early.on_output("host-0-b", b"."))
    assert await found_in(both, tmp_path, then=lambda early: early.on_output("host-0-a", b".")) == "loss"


@pytest.mark.parametrize(("source", "stops"), [({}, True), ({"skip_first": 1}, False)])
async def test_no_regression_goes_by_its_sources_warm_up(tmp_path, source, stops):
    metrics, checks = [LogPattern(PATTERN[0].regex, **source)], [NoRegression("loss", better="lower")]
    test = Test(name="t", run="true", metrics=metrics, checks=checks)
    assert bool(await found_in({"host-0": "step 1 loss nan\n"}, tmp_path, test)) == stops


def test_trouble_in_it_changes_no_verdict(prefect, tmp_path, monkeypatch):
    def broken(*_):
        (tmp_path / "tried").touch()
        raise RuntimeError("broken")

    monkeypatch.setattr(Scan, "series", broken)
    script = rows('{"loss": 1}') + f"until [ -e {tmp_path}/tried ]; do sleep 0.1; done"
    assert run_tests(checked("t", script, ROWS)).verdicts == {"t": "passed"}


def test_it_survives_a_re_attach_and_needs_no_second_read(prefect, home, monkeypatch):
    test = checked("t", DIVERGE)
    monkeypatch.setattr(LogPattern, "read", lambda *_, **__: Path("/absent/file").read_text())

    @flow
    async def interrupted():
        workload = await provision(test)
        with monkeypatch.context() as patch:
            patch.setattr(early_stop, "LOCAL_SECONDS", 600)
            first = asyncio.create_task(run_workload.fn(workload))
            log = Path(workload.output[:-1] + ".logs/host-0.log")
            while not (log.exists() and "nan" in log.read_text()):
                await asyncio.sleep(0.05)
            first.cancel()
            await asyncio.wait([first])
        assert (await run_workload(workload)).diverged
        return await run_test(test, raise_on_failure=False)  # takes the outcome from the record

    assert_stopped(asyncio.run(interrupted()), "loss is NaN at step 2")
    assert not processes_of(home)


@pytest.mark.slow
def test_on_the_cluster_it_frees_the_hardware(prefect, cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(cluster.proxy.kubeconfig_file))
    cluster.add_image(IMAGE)
    cluster.add_nodes("v4-8")
    site = tmp_path / "early_site.py"
    target = f"GkeCluster.model_validate_json({target_on(cluster).model_dump_json()!r})"
    site.write_text(f"from seatrial import *\nsite = Site(name='early', targets={{'gke': {target}}})")
    test = checked("t", DIVERGE).replace(target="gke", accelerator="v4-8", image=f"{IMAGE}@sha256:{'0' * 64}")
    assert_stopped(run_tests(test, site=str(site)).results[test.id], "loss is NaN at step 2")
    assert not cluster.list("JobSet")
