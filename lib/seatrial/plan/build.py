"""Build the plan of a run: the tests that a suite and its parameters select, validated."""

import asyncio
import datetime as dt
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from seatrial import clock
from seatrial.judge.pairs import MIN_PAIRS, paired_checks
from seatrial.plan import validation
from seatrial.plan.definition import MAX_PAIRS, OPTIONS, Definition, RunOptions, parse_keep
from seatrial.plan.rerun import Failures, Reuse, latest_failures
from seatrial.records.run_record import Header
from seatrial.records.starts import NIGHT, PATCH, TRIAL
from seatrial.site.model import Site
from seatrial.spec.errors import BadInput, suggest
from seatrial.spec.names import fingerprint, pick, repository, split_globs
from seatrial.spec.result import Result, Reused, Verdict
from seatrial.spec.target import settle_ids
from seatrial.spec.test import Test
from seatrial.spec.workload import Workdir, Workload, dated

_LABELLING = ("keep", "workdir", "base_workdir", "pairs", "label")  # the options that are labels too


class RunLabels(BaseModel):
    """The labels that all results of a run share. Those from `suite` on are fields of `Result`."""

    file: Path  # that defines the flow
    dataset: str | None = None  # of the history, if not the site's own
    all_ids: frozenset[str] = frozenset()  # of the suite, selected or not; none for a flow of the user's
    all_secrets: frozenset[str] = frozenset()  # the names of those that any test of the suite declares
    all_needed: frozenset[str] = frozenset()  # the ids of those that any test of the suite needs
    keep: dt.timedelta | None = None
    workdir: Workdir | None = None
    reused: dict[str, Reused] = {}  # by the id of each needed test that is not run
    left_red: dict[str, str] = {}  # the tests that `failed` was to run and cannot, each with the reason
    inputs: dict[str, str] = {}  # for each test that needs others, a fingerprint of their definitions
    bases: dict[str, str | None] = {}  # for each test that is judged against a base, that one's image
    base_workdir: Workdir | None = None
    pairs: int = MAX_PAIRS
    variant: str = ""  # a fingerprint of the parameters, if they are changed
    suite: str
    team: str | None = None
    owner: str | None = None
    code_version: str | None = None
    trial: bool = False
    unrecorded: bool = False
    label: str | None = None
    link: str | None = None
    embedded: bool = False
    started_by: str | None = None
    commit: str | None = None
    dirty: bool = False

    @property
    def of_results(self) -> dict[str, Any]:
        """The labels that are fields of every `Result`."""
        names = list(type(self).model_fields)
        return self.model_dump(include=set(names[names.index("suite") :]))

    @property
    def is_suite(self) -> bool:
        return bool(self.all_ids)

    @property
    def series(self) -> str:
        """The name that the run shares with those whose failures `failed` would take."""
        return self.variant or (TRIAL if self.unrecorded else PATCH if self.trial else NIGHT)

    @property
    def argument(self) -> str:
        """What a command takes for the suite: its name or, outside ./flows, its file."""
        return self.suite if self.file.absolute().is_relative_to(Path.cwd() / "flows") else str(self.file)

    def with_whole_commands(self, site: Site, test_id: str, message: str) -> str:
        """Give their arguments to the commands that a check advises, since it knows neither its test nor its site."""
        golden = f"`{site.command('golden', self.argument, test_id)}`"
        accept = f"`{site.command('accept', test_id, suite=self.suite)}`"
        accept += " after a recorded run" * self.trial  # it reads no trial
        return message.replace("`seatrial golden`", golden).replace("`seatrial accept`", accept)

    def under(self, site: Site, options: RunOptions) -> "RunLabels":
        """Return the labels of a run with these options. This is the one rule for what a trial is."""
        is_changed = bool(self.variant or options.workdir or options.against)
        unrecorded = site.production and not (is_changed or options.deployed or options.record)
        labels = {"trial": is_changed or unrecorded, "unrecorded": unrecorded}
        return self.model_copy(update=labels | {name: getattr(options, name) for name in _LABELLING})


@dataclass(frozen=True)
class Plan:
    definition: Definition
    site: Site
    date: dt.date
    tests: list[Test]
    labels: RunLabels
    unstable: tuple[str, ...] = ()  # the tests whose definition differs from call to call
    wanted: frozenset[str] = frozenset()  # the selected tests that `reuse` cannot spare
    options: RunOptions = field(default_factory=RunOptions)
    notes: tuple[str, ...] = ()  # what `failed` and `reuse` have found

    @property
    def warnings(self) -> list[str]:
        cron = self.definition.cron
        overruns = validation.overruns(cron, self.tests) if cron and self.tests else ()
        of_tests = (
            self.labels.with_whole_commands(self.site, test.id, warning)
            for test in self.tests
            for warning in validation.warnings(test)
        )
        unstable = [
            f"test {id!r}: its definition changes from call to call, so Retry runs it again even after a pass; "
            "keep times and random text out of it, and use {date} or {run_name}"
            for id in self.unstable[:3]
        ]
        notes = validation.merged_notes(self.tests, lambda test: self.site.targets[test.target].notes(test))
        return [*unstable, *overruns, *notes, *of_tests]

    @property
    def trial(self) -> bool:
        return self.labels.trial

    @property
    def left_red(self) -> list[Result]:
        """A result, which is not stored, for each red test that `failed` cannot run."""
        return [self.unstored(id, "skipped", why) for id, why in self.labels.left_red.items()]

    def unstored(self, test_id: str, verdict: Verdict, headline: str) -> Result:
        """Return a result for a test to which no run gave one."""
        labels = self.labels.of_results | {"run_id": "", "date": self.date, "ended_at": clock.now()}
        return Result(id=test_id, verdict=verdict, headline=headline, **labels)

    def labelled(self, **labels: Any) -> "Plan":
        return replace(self, labels=self.labels.model_copy(update=labels))

    def preview(self, test: Test) -> Workload:
        """Return a first attempt as it would be, in a run whose id is not known yet."""
        root = self.site.output_root
        return Workload(
            test=test,
            target=self.site.targets[test.target],
            site=self.site.name,
            suite=self.definition.name,
            run_id="00000000-0000-0000-0000-000000000000",
            attempt=1,
            date=self.date,
            created_at=clock.now(),
            output_root=root,
            image=dated(test.image, self.date),
            needs=tuple(f"{root}{self.definition.name}/{id}/" for id in test.needs),
        )


def make_plan(definition: Definition, site: Site, parameters: dict[str, Any]) -> Plan:
    plan, problems = _draft(definition, site, parameters, RunOptions(deployed=True))
    _refuse(definition, problems)
    return plan


async def prepare(
    definition: Definition,
    site: Site,
    parameters: dict[str, Any],
    options: RunOptions | None = None,
    resumed: Header | None = None,
) -> tuple[Plan, dict[str, str]]:
    """Return the plan, and the values of the secrets that its tests name.

    With `failed` it may have no test. A run that is `resumed` keeps what it chose to run and to reuse.
    """
    options, failures = options_of(definition, parameters, options), None
    if resumed and options.reuse:
        failures = Failures(dict.fromkeys(resumed.tests, resumed.date), resumed.date, resumed.left_red)
    elif options.failed:
        values, labels = definition.bind(parameters)[0], labels_of(definition, site, parameters, options)
        until = values["date"] or dt.date.max
        failures = await asyncio.to_thread(latest_failures, site, definition, labels.series, until)
    plan, problems = _draft(
        definition, site, parameters, options, failures, is_settled=bool(resumed and failures)
    )
    if options.record and plan.trial:
        problems.append(
            "a run with a changed image or parameter, or a base, is a trial; leave out that, or record (--record)"
        )
    problems += _option_problems(options)
    if options.reuse and not problems:
        plan = await _reusing(plan, resumed.reused if resumed else None)
    if options.against and plan.tests:
        plan = _against(plan, options.against, problems)
    secrets, missing = await load_secrets(plan.tests, site)
    _refuse(definition, problems + missing + _workdir_problems(plan))
    return plan, secrets


def options_of(
    definition: Definition, parameters: dict[str, Any], given: RunOptions | None = None
) -> RunOptions:
    """Return the command line's options joined with those among the flow's parameters."""
    values, given = definition.bind(parameters)[0], given or RunOptions()
    ours = {name: values[name] for name in OPTIONS.keys() - definition.own_parameters.keys()}
    ours["keep"] = parse_keep(ours["keep"]) if ours.get("keep") else None
    usual = RunOptions()
    options = replace(
        given, **{name: value for name, value in ours.items() if value not in (getattr(usual, name), "")}
    )
    return replace(options, reuse=options.reuse or options.failed)


def labels_of(
    definition: Definition, site: Site, parameters: dict[str, Any], options: RunOptions
) -> RunLabels:
    """Return the labels that are known without a suite's tests."""
    return RunLabels(
        file=definition.file,
        dataset=definition.dataset,
        variant=definition.variant(definition.bind(parameters)[0]),
        suite=definition.name,
        team=definition.team,
        owner=definition.owner,
        code_version=definition.code_version,
    ).under(site, options)


async def _reusing(plan: Plan, settled: Mapping[str, Reused] | None) -> Plan:
    reuse = Reuse(plan.site, plan.tests, plan.date, plan.trial, plan.options.workdir, plan.definition)
    to_run, reused = await reuse.choose(plan.wanted, settled)
    notes = [f"{id} is not run again: its output of {each.date} is reused" for id, each in reused.items()]
    notes += [f"{id} cannot be reused, so it runs: {why}" for id, why in reuse.refused.items()]
    return replace(plan, tests=_only(plan.tests, to_run), notes=(*plan.notes, *notes)).labelled(reused=reused)


def _option_problems(options: RunOptions) -> Iterator[str]:
    if options.label and not re.fullmatch(r"(?!\d{4}-\d\d-\d\d$)\w[\w.+/-]{0,99}", options.label, re.ASCII):
        yield f"label {options.label!r} must be up to 100 letters, digits and _.+/-, and no date"
    if not MIN_PAIRS <= options.pairs <= 50:
        yield f"pairs is {options.pairs}; choose from {MIN_PAIRS} to 50"
    if options.against and options.keep:
        yield "a test's hardware is needed for its base, so against cannot keep it; leave out one of them"


def _against(plan: Plan, base: str, problems: list[str]) -> Plan:
    """Give each test its base, and say the most that this can cost."""
    options = plan.options
    tests = plan.tests if options.workdir else with_image(plan.tests, base, options.is_one_of_many, problems)
    bases = {
        test.id: other.image
        for test, other in zip(plan.tests, tests, strict=True)
        if options.workdir or other is not test
    }
    problems += [each for test in tests if test.id in bases for each in validation.in_test(test, plan.site)]
    problems += [
        f"test {test.id!r}: target {test.target!r} ignores images, so its base would be the same program; "
        "compare with a git revision (--workdir), or leave the test out with only (-k)"
        for test in tests
        if test.id in bases and not options.workdir
        if (target := plan.site.targets.get(test.target)) and not target.pulls_images
    ]
    runs = [
        (test, 2 * options.pairs if paired_checks(test) else 2) for test in plan.tests if test.id in bases
    ]
    runs += [(test, 1) for test in plan.tests if test.id not in bases]
    hours = sum(count * test.size * test.timeout.total_seconds() / 3600 for test, count in runs)
    most = sum(count for _, count in runs)
    cost = f"against {base}: at most {most:,} runs and, by their timeouts, {hours:,.1f} hours"
    return replace(plan, notes=(*plan.notes, f"{cost} of chips or hosts")).labelled(bases=bases)


def _workdir_problems(plan: Plan) -> list[str]:
    targets, workdir = plan.site.targets, plan.options.workdir
    limits = [
        limit for test in plan.tests if (limit := getattr(targets.get(test.target), "workdir_limit", 0))
    ]
    if not (workdir and limits) or len(limits) * workdir.size <= min(limits):
        return []
    return [
        f"its {len(limits)} tests would each store the workdir on their target, and the limit for all is "
        f"{min(limits) >> 20} MiB; select fewer with -k, or send a smaller folder"
    ]


async def load_secrets(tests: Sequence[Test], site: Site) -> tuple[dict[str, str], list[str]]:
    secrets, problems = {}, []
    for name in dict.fromkeys(name for test in tests for name in site.secrets_for(test)):
        try:
            secrets[name] = await site.load_secret(name)
        except BadInput as error:
            problems += [f"test {test.id!r}: {error}" for test in tests if name in site.secrets_for(test)]
    return secrets, problems


def _refuse(definition: Definition, problems: list[str]) -> None:
    if problems:
        raise BadInput(*(f"{definition.name}: {problem}" for problem in dict.fromkeys(problems)))


def _draft(
    definition: Definition,
    site: Site,
    parameters: dict[str, Any],
    options: RunOptions,
    failures: Failures | None = None,
    is_settled: bool = False,
) -> tuple[Plan, list[str]]:
    values, problems = definition.bind(parameters)
    problems += validation.in_settings(definition)
    own, labels = definition.own_parameters, labels_of(definition, site, parameters, options)
    tests: list[Test] = []
    unstable: set[str] = set()
    if own.keys() <= values.keys():
        arguments = {name: values[name] for name in own}
        tests, refused = definition.collect(arguments)
        again = {test.id: test for test in definition.collect(arguments)[0]}
        differs = [test.id in again and not test.has_definition_of(again[test.id]) for test in tests]
        if unstable_ids := {test.id for test in tests} - again.keys():
            fix = "keep times and random text out of it, since Retry and the history go by it"
            problems.append(f"test {min(unstable_ids)!r}: its id changes from call to call; {fix}")
        tests, unclear = settle_ids([test.on(site.accelerators) for test in tests], site.targets)
        unstable = {test.id for test, differing in zip(tests, differs, strict=True) if differing}
        problems += [*refused, *unclear, *validation.between_tests(tests)]
    all_ids = frozenset(test.id for test in tests)
    of_all: dict[str, Any] = {
        "all_ids": all_ids,
        "all_secrets": frozenset(name for test in tests for name in test.secrets),
        "all_needed": frozenset(id for test in tests for id in test.needs),
        "inputs": {} if problems else _inputs(tests),
    }
    known = all_ids | {*failures.red, *failures.blocked} if failures else all_ids
    globs = [] if failures and is_settled else split_globs(values["only"], known)
    unmatched: list[str] = [] if options.is_one_of_many else problems
    picked = _picked(known, globs, unmatched) if tests and globs else set(known)
    if options.where and tests and not (picked := picked & _where(tests, definition.owner, options.where)):
        asked = " and ".join(map("=".join, options.where))
        unmatched.append(f"no selected test has {asked}; see `{site.command('plan', labels.argument)}`")
    night = failures.date_of(picked) if failures else clock.today()
    if failures:
        of_all["left_red"] = failures.left_red(picked, all_ids)
        picked = (picked & failures.red.keys()) - of_all["left_red"].keys()
    if globs or failures or options.where:
        tests = _select(tests, picked, problems, with_references=bool(failures))
    needed = {id for test in tests for id in test.needs} - set(globs)
    wanted = picked if failures else picked - needed
    wanted |= {id for test in tests for id in test.compared_with}
    if tests and values["image"]:
        tests = with_image(tests, values["image"], options.is_one_of_many, problems)
    problems += [
        labels.with_whole_commands(site, test.id, problem)
        for test in tests
        for problem in validation.in_test(test, site)
    ]
    today = clock.today()
    date = values["date"] or night
    if date > today + dt.timedelta(days=1):  # it is tomorrow already east of UTC
        problems.append(
            f"date {date} is in the future, and would stay the latest result; today is {today} in UTC"
        )
    changing = tuple(test.id for test in tests if test.id in unstable)
    labels = labels.model_copy(update=of_all)
    notes = tuple(failures.damaged if failures else ())
    return Plan(definition, site, date, tests, labels, changing, frozenset(wanted), options, notes), problems


def _inputs(tests: Sequence[Test]) -> dict[str, str]:
    by_id, inputs = {test.id: test for test in tests}, dict[str, str]()
    for id in TopologicalSorter({test.id: test.needs for test in tests}).static_order():
        if needed := [by_id[need] for need in by_id[id].needs]:
            inputs[id] = fingerprint(
                *((each.fingerprint, each.image, inputs.get(each.id)) for each in needed)
            )
    return inputs


def _picked(ids: Collection[str], globs: list[str], problems: list[str]) -> set[str]:
    picked: set[str] = set()
    for glob in globs:
        if not (matches := pick(glob, ids)):
            fix = f"did you mean '*{glob}*'?" if any(glob in id for id in ids) else suggest(glob, ids)
            problems.append(f"no test's id matches {glob!r}; {fix}")
        picked.update(matches)
    return picked


def _where(tests: Sequence[Test], owner: str, where: Sequence[tuple[str, str]]) -> set[str]:
    """Return the tests that fit every key. Several values of one key are alternatives, and may be globs."""

    def fits(test: Test, key: str) -> bool:
        own = {"group": test.group, "owner": test.owner or owner, "accelerator": test.accelerator}.get(key)
        value = test.dimensions.get(key, own)
        return value is not None and any(pick(glob, [value]) for name, glob in where if name == key)

    return {test.id for test in tests if all(fits(test, key) for key, _ in where)}


def _select(tests: list[Test], picked: set[str], problems: list[str], with_references: bool) -> list[Test]:
    """Return the picked tests, all that they need, and perhaps those that their SameAs checks name."""
    by_id = {test.id: test for test in tests}
    wanted, chosen = list(picked), set()
    while wanted:
        if (id := wanted.pop()) in by_id and id not in chosen:
            chosen.add(id)
            wanted += by_id[id].needs + (by_id[id].compared_with if with_references else ())
    for id in sorted(chosen):
        for other in sorted((by_id.keys() & set(by_id[id].compared_with)) - chosen):
            problems.append(f"test {id!r}: SameAs cannot hold without {other!r}; select that too")
    return _only(tests, chosen)


def _only(tests: list[Test], chosen: set[str]) -> list[Test]:
    return [
        test.model_copy(update={"after": tuple(id for id in test.after if id in chosen)})
        for test in tests
        if test.id in chosen
    ]


def with_image(tests: list[Test], image: str, is_one_of_many: bool, problems: list[str]) -> list[Test]:
    """Return the tests, with this image in place of those of its repository, or else of the only one they have.

    `OLD=NEW` names another repository to replace. A test that keeps its image is returned as it is.
    """
    old, _, new = image.rpartition("=")
    images = {test.image for test in tests}
    replaced = {each for each in images if each and repository(each) == repository(old or new)}
    if not (replaced or old or is_one_of_many) and len(images) == 1 and None not in images:
        replaced = {each for each in images if each}
    if not (replaced or is_one_of_many):
        listed = ", ".join(sorted(each or "none" for each in images))
        problems.append(
            f"image replaces one image, and these tests have: {listed}; write OLD=NEW, or select fewer with only (-k)"
        )
    try:
        return [test.replace(image=new) if test.image in replaced else test for test in tests]
    except BadInput as error:
        problems += error.problems
        return tests
