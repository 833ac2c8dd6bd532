"""The repository that `init` writes, with two teams' eight nights, and one browser to read its report in."""

import datetime as dt
import os
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import pytest

from seatrial import Site, cli
from seatrial.history.nights import SuiteStart
from seatrial.records import quarantine, starts
from seatrial.records.hardware import Released, releases
from seatrial.spec.names import workload_name
from seatrial.spec.result import CheckResult
from tests.deployed.test_retry import browser_page
from tests.report.pages import NOW, nights, store_curve

HOUR = dt.timedelta(hours=1)
SUBFLOW = "http://127.0.0.1:4200/runs/flow-run/subflow"


@dataclass
class Repository:
    folder: Path

    def call(self, command, **variables):
        """Runs a command line in a thread, since the browser has this one's event loop."""
        program, *arguments = shlex.split(command)
        assert program == "seatrial"
        environment = {"SEATRIAL_HOME": str(self.folder / ".seatrial")} | variables
        with (
            patch.dict(os.environ, environment),
            patch("sys.path", [*sys.path]),
            chdir(self.folder),
            redirect_stdout(out := StringIO()),
            redirect_stderr(err := StringIO()),
            ThreadPoolExecutor(1) as thread,
        ):
            assert thread.submit(cli.main, arguments).exception().code == 0, err.getvalue()
        return out.getvalue()


def changed(results, first=0, **fields):
    return results[:first] + [result.model_copy(update=fields) for result in results[first:]]


def training(site):
    of = {"site": site.name, "team": "training", "suite": "nightly", "accelerator": "v4-8", "attempts": 1}
    output = Path(site.output_root, "nightly", "diverges-1")
    (log := output / "logs" / "host-0.log").parent.mkdir(parents=True)
    log.write_text("step 3 loss 9\n")
    diverges = changed(
        nights("diverges", ".......F", **of),
        -1,
        headline="loss is 9 at step 3; it must be at most 2",
        cause="check",
        excerpt=log.read_text(),
        output=f"{output}/",
        log=str(log),
        link="http://127.0.0.1:4200/runs/flow-run/suite",
        subflow_link=SUBFLOW,
    )
    imports = changed(
        nights("imports", "...FFFFE", **of),
        3,
        headline="exited 1: ModuleNotFoundError: No module named 'orbax'",
        excerpt="import orbax\nModuleNotFoundError",
        changes=("changed since its last pass: orbax was removed",),
    )
    ecc = {"headline": "exited 1: uncorrectable ECC error", "cause": "hardware", "excerpt": "Xid 48"}
    imports = changed(imports, -1, changes=(), **ecc)
    slow = {"metric": "speed", "regressed": "speed", "message": "speed is 93, -7.0% on its baseline of 100"}
    slower = nights("slower", ".......F", lambda ago: 93 if ago < 3 else 100, **of)
    suspect = (CheckResult(passed=True, suspect=True, **slow),)
    slower = changed(slower, 5, checks=suspect)
    failed = (CheckResult(passed=False, **slow),)
    slower = changed(slower, -1, checks=failed, cause="check", headline=slow["message"])
    for result in (diverges[-1], imports[-2]):
        store_curve(site, result)
    return [*diverges, *imports, *slower, *changed(nights("drifts", "." * 8, **of), -1, checks=suspect)]


def costs(site):
    """One test with 8 nights, a trial, a day of `bisect`, and hardware that was kept twice, all on 32 chips."""
    of = {"site": site.name, "team": "training", "suite": "nightly", "accelerator": "v4-64", "attempts": 1}
    whole, cut = nights("large", "FF ", trial=True, **of)
    kept = [
        each.model_copy(update={"run_id": f"trial-{n}", "kept_until": each.ended_at + 2 * HOUR})
        for n, each in enumerate([whole, cut])
    ]
    name = workload_name("trial-1", "large", 1)
    releases(site, "trial-1").put(name, Released(at=cut.ended_at + HOUR / 2))
    return [*nights("large", "." * 8, **of), *kept, *nights("large@2026-01-12", ".", trial=True, **of)]


def serving(site):
    of = {"site": site.name, "team": "serving", "accelerator": "v5litepod-4", "attempts": 1}
    missed = [night for n in range(62) for night in nights(f"decode-{n:02}", ". ", suite="decode", **of)]
    missed += nights("stale", "......F ", suite="decode", headline="exited 1: KeyError: 'cache'", **of)
    ids = sorted({result.id for result in missed})
    start = {"suite": "decode", "team": "serving", "date": NOW.date(), "at": NOW, "tests": ids}
    starts.save_suite(site, SuiteStart(failure="secret HF_TOKEN is missing", **start))
    until = NOW.date() + dt.timedelta(9)
    for glob, ticket in (("hangs", "BUG-123"), ("mended", "BUG-456")):
        known = quarantine.Quarantine(suite="latency", glob=glob, reason="known", until=until, ticket=ticket)
        quarantine.add(site, known)
    of["suite"] = "latency"
    passing = [night for n in range(55) for night in nights(f"prefill-{n:02}", ".", **of)]
    hangs = changed(nights("hangs", ".SS.FFFF", **of), 4, headline="timed out after 1h", cause="hang")
    return [*missed, *passing, *hangs, *nights("mended", "F.......", **of)]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    import prefect.main  # noqa: F401  Imported later, it would keep a command's settings for other tests.

    (folder := tmp_path_factory.mktemp("report") / "acme").mkdir()
    (repository := Repository(folder)).call("seatrial init")
    with patch.dict(os.environ, SEATRIAL_HOME=str(folder / ".seatrial")):
        history = (site := Site(name="acme")).open_history()
        for result in [*training(site), *costs(site), *serving(site)]:
            history.record(result)
    repository.call("seatrial report", SEATRIAL_SITE="blocks/prod.py")
    return repository


@pytest.fixture(scope="module")
def tab():
    with browser_page() as page:
        page.context.grant_permissions(["clipboard-read"])
        yield page


@pytest.fixture
def visit(repository, tab):
    """Loads the report afresh, at an address and in a window of this size."""

    def visit(address="", size=(1280, 720), scheme="light"):
        tab.goto("about:blank")
        tab.set_viewport_size({"width": size[0], "height": size[1]})
        tab.emulate_media(color_scheme=scheme)
        tab.goto(f"{(repository.folder / 'report.html').as_uri()}#{address}")
        return tab

    errors = []
    tab.on("pageerror", note := lambda error: errors.append(error))
    yield visit
    tab.remove_listener("pageerror", note)
    assert not errors
