"""`seatrial plan` and `seatrial doctor`, which check suites without taking hardware."""

import asyncio
import datetime as dt
import multiprocessing
import os
from dataclasses import asdict
from multiprocessing.pool import ThreadPool
from typing import TYPE_CHECKING, Any

from seatrial import clock, storage
from seatrial.cli import options, output
from seatrial.cli.embedded import EmbeddedServer, choose_server, open_site
from seatrial.records.silences import learnt_limit
from seatrial.report import text
from seatrial.report.page.hours import chips_of, planned_hours
from seatrial.site.model import Site
from seatrial.spec.errors import BadInput, InfraError
from seatrial.spec.result import Result
from seatrial.spec.test import Test
from seatrial.spec.text import one_line

if TYPE_CHECKING:
    from seatrial.plan.build import Plan

HISTORY_DAYS, HISTORY_SECONDS = 14, 15
Learnt = dict[tuple[str, str], dt.timedelta]  # stall limits, by suite and test


def plan(
    suite: options.Suites = None,
    /,
    *,
    only: options.Only = (),
    assignments: options.Assignments = (),
    site: options.SiteRef = None,
    manifests: bool = False,
    json: options.Json = False,
) -> None:
    """Check suites and list their tests and chip-hours. This takes no hardware and loads no test's secret.

    Parameters
    ----------
    manifests
        Show, as JSON, the requests that would be sent for each test.
    """
    parameters = options.parameters(only, assignments)
    if suite is None and (manifests or parameters):
        raise BadInput("--manifests, -k and -p apply to one suite; name it: seatrial plan SUITE")
    for name in ("NO_GCE_CHECK", "AWS_EC2_METADATA_DISABLED"):  # a laptop would wait for a metadata server
        os.environ.setdefault(name, "true")
    server = choose_server(site)
    opened = open_site(site, server, to_use=False)
    plans = make_plans(suite, opened, parameters)
    output.warn(*(warning for planned in plans for warning in planned.warnings))
    if manifests:
        output.print_json(_manifests(plans))
        return
    has_credentials = not (opened.reads_by_blocks and isinstance(server, EmbeddedServer))
    # JSON needs no network.
    may_read = not storage.is_url(opened.output_root) or (has_credentials and not json)
    learnt = _learnt_limits(opened, plans) if may_read else {}
    if json:
        output.print_json([_describe(planned, test, learnt) for planned in plans for test in planned.tests])
    else:
        history = _history(opened, plans) if has_credentials else []
        for planned in plans:
            _show(planned, [each for each in history if each.suite in (planned.definition.name, "")], learnt)


def _learnt_limits(site: Site, plans: "list[Plan]") -> Learnt:
    """Return the stall limits that are learnt, as far as they can be read in a few seconds."""
    learnt: Learnt = {}

    def read(suite: str, test: Test) -> None:
        if stall := learnt_limit(site, suite, test):
            learnt[suite, test.id] = stall.limit

    with ThreadPool(16) as pool:  # whose threads are not waited for
        tests = [(planned.definition.name, test) for planned in plans for test in planned.tests]
        pool.starmap_async(read, tests).wait(HISTORY_SECONDS)
    return learnt


def _history(site: Site, plans: "list[Plan]") -> list[Result]:
    """Return the recent results of the tests that use chips. A plan does not wait long for them, or need them."""
    ids = {test.id for planned in plans for test in planned.tests if chips_of(test)[1]}
    since = clock.today() - dt.timedelta(HISTORY_DAYS)
    with ThreadPool(1) as pool:
        reading = pool.apply_async(lambda: site.open_history().read(since=since, ids=ids) if ids else [])
        try:
            return reading.get(HISTORY_SECONDS)
        except (BadInput, InfraError, OSError, multiprocessing.TimeoutError) as error:
            why = str(error) or f"no answer in {HISTORY_SECONDS} s"
    output.warn(one_line(f"chip-hours go by timeouts alone, since the history cannot be read: {why}", 300))
    return []


@output.stdout_reserved()
def make_plans(ref: str | None, site: Site, parameters: dict[str, Any]) -> "list[Plan]":
    from seatrial.flows.discover import find_suites
    from seatrial.plan.build import make_plan
    from seatrial.plan.definition import OPTIONS

    suites = find_suites(ref)
    plans, problems = [], []
    for suite in suites:
        own = suite.definition.own_parameters
        if unplanned := (parameters.keys() & OPTIONS.keys()) - own.keys():
            raise BadInput(f"-p {min(unplanned)} applies only to a run; leave it out")
        if ref is None and (required := suite.definition.required_parameters):
            given = " ".join(f"-p {name}=…" for name in required)
            command = f"{site.command('plan', suite.name)} {given}"
            output.warn(f"{suite.name} is left out, since it needs parameters; see `{command}`")
            continue
        try:
            plans.append(make_plan(suite.definition, site, parameters))
        except BadInput as error:
            problems += error.problems
    if problems:
        raise BadInput(*problems)
    return plans


def _manifests(plans: "list[Plan]") -> dict[str, Any]:
    first, *others = plans
    if others:
        raise BadInput("--manifests applies to one suite, and this file holds several; keep one suite a file")
    return {test.id: first.site.backend(test.target).render(first.preview(test)) for test in first.tests}


def _describe(planned: "Plan", test: Test, learnt: Learnt) -> dict[str, Any]:
    stall = test.stall_timeout or learnt.get((planned.definition.name, test.id))
    return {
        "suite": planned.definition.name,
        "team": planned.definition.team,
        "cron": planned.definition.cron,
        "id": test.id,
        "target": test.target,
        "accelerator": test.accelerator,
        "replicas": test.replicas,
        "image": test.image,
        "timeout_minutes": test.timeout.total_seconds() / 60,
        **({"stall_timeout_minutes": stall.total_seconds() / 60} if stall else {}),
        "after": test.after,
        "needs": test.needs,
        "env": test.env,
        "secrets": test.secrets,
        "run": test.run,
    }


def _show(planned: "Plan", history: list[Result], learnt: Learnt) -> None:
    suite = planned.definition
    schedule = f"cron {suite.cron}" if suite.cron else "no schedule"
    title = f"{suite.name}: {text.count(len(planned.tests), 'test')}, team {suite.team}, {schedule}"
    console = output.console()
    console.print(one_line(title) + (" (a trial)" if planned.trial else ""), style="bold")
    rows = [
        {
            "test": test.id,
            "target": test.target,
            "accelerator": test.accelerator,
            "replicas": test.replicas,
            "timeout": text.duration(test.timeout),
            "stall": f"{text.duration(limit)}, learnt"
            if (limit := learnt.get((suite.name, test.id)))
            else text.duration(test.stall_timeout),
            "after": ", ".join(test.after),
            "needs": ", ".join(test.needs),
        }
        for test in planned.tests
    ]
    output.print_table(rows)
    passed = {each.id for each in history if each.passed and each.duration is not None and not each.trial}
    for chip, (most, usual) in planned_hours(planned.tests, history).items():
        ids = {test.id for test in planned.tests if chips_of(test)[0] == chip}
        line = f"{chip} chip-hours with no retry: at most {most:,.1f}"
        if ids & passed:
            new = f" (counting the timeout of {text.count(len(ids - passed), 'test')} with no recent pass)"
            line += f", and about {usual:,.1f} as history suggests{new if ids - passed else ''}"
        console.print(line, soft_wrap=True)
    console.print()


def doctor(
    suite: options.Suites = None,
    /,
    *,
    site: options.SiteRef = None,
    grants: bool = False,
    json: options.Json = False,
) -> int:
    """Check, before the night, all that the suites need. This takes no hardware.

    Parameters
    ----------
    grants
        Only print the IAM and RBAC grants that the site needs, as commands. This needs no credentials.
    """
    if grants and json:
        raise BadInput("--grants prints commands; leave out --json")
    server = choose_server(site, by_profile=True)
    chosen = open_site(site, server, to_use=not grants)
    from seatrial.deploy.doctor import examine, grants_script
    from seatrial.flows.discover import FLOWS

    plans = make_plans(suite, chosen, {}) if suite or FLOWS.is_dir() or not grants else []
    if grants:
        print(grants_script(chosen, plans), end="")
        return 0
    with output.stdout_reserved():
        findings = asyncio.run(examine(chosen, plans, has_server=not isinstance(server, EmbeddedServer)))
    problems = sum(bool(finding.problem) for finding in findings)
    if json:
        output.print_json({"ok": not problems, "findings": [asdict(finding) for finding in findings]})
    else:
        for finding in findings:
            subject, problem = finding.subject, finding.problem
            output.say(f"FAIL  {subject}: {problem}" if problem else f"ok    {subject}")
            if finding.fix:
                output.say(f"      fix: {finding.fix}")
        print(f"{text.count(problems, 'problem')}." if problems else "All is well.")
    return 1 if problems else 0
