"""Judge a test against its base, run beside it: for `against`, and to confirm a slow night."""

import asyncio
import re
import tarfile
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from contextvars import copy_context
from functools import partial

from seatrial.engine.lifecycle import add_tests
from seatrial.engine.prelude import Reports
from seatrial.engine.results import in_slow_thread
from seatrial.engine.run import Run
from seatrial.flows.test import run_test
from seatrial.history.nights import ran_to_the_end
from seatrial.judge import pairs
from seatrial.judge.regression import NoRegression
from seatrial.orchestration.signals import uninterrupted
from seatrial.records import packages
from seatrial.spec.errors import InfraError
from seatrial.spec.names import image_digest
from seatrial.spec.result import Against, CheckResult, Result
from seatrial.spec.test import Test
from seatrial.spec.text import one_line
from seatrial.spec.workload import Workdir

_NO_VERDICT = ("error", "cancelled")
# A run of the old image has tonight's of these, so it cannot tell a change in them from a slow machine.
_BESIDE_THE_IMAGE = ("definition", "commit", "inputs", "target", "placement")


class Comparisons:
    """Makes a suite's extra runs. Each is a test of its own in the record, so none that has ended runs again."""

    def __init__(self, run: Run) -> None:
        self._run, self._context = run, copy_context()  # the suite's, so that they are its subflows
        self._locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        for test in run.tests.values():
            if test.id in run.labels.bases:
                run.baselines.unused.add(test.id)
                run.test_runs[test.id].settle = partial(self._against, test)
            elif not run.labels.trial and any(check.confirm for check in pairs.paired_checks(test)):
                run.test_runs[test.id].settle = partial(self._confirm, test)

    async def _against(self, test: Test, result: Result) -> Result:
        image = self._run.labels.bases[test.id]
        if result.passed and (hidden := await self._hidden_packages(test)):
            failed = _failed(result, Reports(elsewhere=hidden).warnings[0])
            return failed.model_copy(update={"against": Against(verdict="undecided")})
        if result.passed and (checks := pairs.paired_checks(test)):
            return await self._in_pairs(test, result, checks, image, first=result)
        if result.verdict != "failed":
            return result.model_copy(update={"against": Against(verdict="not compared")})
        base = await self._base(test, test, image, 1)
        if base.passed:
            against, words = Against(verdict="worse", pairs=1), "the base passes"
        elif base.verdict == "failed":
            against, words = Against(verdict="fails on the base too", pairs=1), "fails on the base too"
        else:
            against, words = Against(verdict="undecided"), f"the base has no verdict: {base.headline}"
        changes = {"against": against, "headline": one_line(f"{one_line(result.headline, 300)}; {words}")}
        return result.model_copy(update=changes | {"extra_seconds": _seconds([base])})

    async def _hidden_packages(self, test: Test) -> dict[str, str]:
        """Return the workdir's packages in whose place an installed copy may have run, and where that is."""
        entry, workdir = await self._run.record.entry(test.id), self._run.labels.workdir
        elsewhere = entry.outcome.elsewhere if entry and entry.outcome else {}
        return {
            name: folder
            for name, folder in elsewhere.items()
            if workdir is None or not await in_slow_thread(_runs_from_the_top, test, workdir, name)
        }

    async def _confirm(self, test: Test, result: Result) -> Result:
        """Settle a night that is only slow, if the last good one had another image and nothing else."""
        doubted = [each for each in result.checks if each.suspect or not each.passed]
        paired = pairs.paired_checks(test)
        # A result names only its metric, so all the checks on one are settled together.
        metrics = {check.metric for check in paired if check.confirm and _among(check, doubted)}
        checks = [check for check in paired if check.metric in metrics]
        only_slow = ran_to_the_end(result) and all(_is_slow(each) or each.passed for each in doubted)
        if not (checks and only_slow):
            return result
        if not self._run.site.targets[test.target].pulls_images:
            return _unconfirmed(result, "its target ignores images")
        nights = await in_slow_thread(self._run.baselines.past, test)
        good = next(
            (
                night
                for night in reversed(nights)
                # Not a confirmed one, or small losses would each be held against the one before.
                if night.passed
                and not night.against
                and not any(c.suspect or c.regressed for c in night.checks)
            ),
            None,
        )
        if not (
            good and good.image and result.image and image_digest(good.image) != image_digest(result.image)
        ):
            return _unconfirmed(result, "the last good night had no other image")
        for workload in self._run.workloads.live_of(test):  # it was held in case it failed
            await self._run.workloads.delete(workload)
        settled = await self._in_pairs(test, result, checks, good.image)
        if settled.passed and not await self._leaves_only_the_machine(test, good, result):
            return result.model_copy(
                update={"against": settled.against, "extra_seconds": settled.extra_seconds}
            )
        return settled

    async def _leaves_only_the_machine(self, test: Test, good: Result, result: Result) -> bool:
        """Say whether tonight's run of the old image repeats the good night in all that is recorded."""
        has_changed = any(getattr(good, name) != getattr(result, name) for name in _BESIDE_THE_IMAGE)
        if has_changed or good.dirty or result.dirty:
            return False
        base = await self._base(test, test, good.image, 1)  # it has ended, and does not run again
        load = partial(in_slow_thread, packages.load, self._run.site.output_root)
        return await load(good) == await load(base)

    async def _in_pairs(
        self,
        test: Test,
        result: Result,
        checks: list[NoRegression],
        image: str | None,
        first: Result | None = None,
    ) -> Result:
        """Run pairs until every check is decided. Their order alternates, so that a drift cancels out."""
        done: list[tuple[Result, Result]] = []
        extra: list[Result] = []
        judged: list[tuple[pairs.Standing, CheckResult]] = []
        for number in range(1, self._run.labels.pairs + 1):
            base = None if number % 2 else await self._base(test, test, image, number)
            if not (change := first if number == 1 else None):
                extra.append(change := await self._extra(test, _copy(test, f"change-{number}")))
            extra.append(base := base or await self._base(test, test, image, number))
            for side, each in (("change", change), ("base", base)):
                if each.verdict in _NO_VERDICT:  # what has ended is on record
                    raise InfraError(
                        f"a run of its {side} has no verdict: {each.headline}; Retry goes on from there"
                    )
            if not (change.passed and ran_to_the_end(base)):
                side, broken = ("base", base) if change.passed else ("change", change)
                against = Against(verdict="undecided" if change.passed else "worse", pairs=number)
                changes = {"against": against, "extra_seconds": _seconds(extra), "log": broken.log}
                return _failed(result, f"its {side} fails in pair {number}: {broken.headline}").model_copy(
                    update=changes
                )
            done.append((change, base))
            judged = [pairs.judge(check, done) for check in checks]
            verdict = min((each for each, _ in judged), key=pairs.WORST_FIRST.index)
            if number >= pairs.MIN_PAIRS and verdict != "undecided":
                break
        others = [each for each in result.checks if not _is_of_history(each, checks)]
        new = [each for _, each in sorted(judged, key=lambda pair: pairs.WORST_FIRST.index(pair[0]))]
        changes = {"checks": (*new, *others), "against": Against(verdict=verdict, pairs=len(done))}
        result = result.model_copy(update=changes | {"extra_seconds": _seconds(extra)})
        if failure := next((each for each in result.checks if not each.passed), None):
            return _failed(result, failure.message)
        return result.model_copy(
            update={"verdict": "passed", "headline": new[0].message, "cause": None, "blame": None}
        )

    async def _base(self, of: Test, test: Test, image: str | None, number: int) -> Result:
        """Run a test's base, on the outputs of the bases of the tests that it needs.

        If one of those has no verdict, its result is returned, since a skip would be held against the test.
        """
        bases = self._run.labels.bases
        needed = [id for id in test.needs if id in bases]
        for id in needed:
            if (need := await self._base(of, self._run.tests[id], bases[id], 1)).verdict in _NO_VERDICT:
                return need
        copy = _copy(test, f"base-{number}").model_copy(
            update={"image": image, "needs": test.tagged("base-1", needed).needs}
        )
        self._run.test_runs[copy.id].workdir = self._run.labels.base_workdir
        return await self._extra(of, copy)

    async def _extra(self, of: Test, test: Test) -> Result:
        run, test_run = self._run, self._run.test_runs[test.id]
        run.live.set(of.id, "queued", f"test {test.id}")
        async with self._locks[test.id]:  # several tests may need the base of one
            if test_run.result:
                return test_run.result
            test_run.extra_of = of.id
            run.baselines.unused.add(test.id)
            await add_tests(run, [test], {})
            task = asyncio.create_task(run_test(test, raise_on_failure=False), context=self._context.copy())
            try:
                return await asyncio.shield(task)
            except asyncio.CancelledError:
                run.cancel_test(test.id) if run.test_runs[of.id].is_cancelled else task.cancel()
                await uninterrupted(asyncio.wait([task]))
                raise


def _copy(test: Test, tag: str) -> Test:
    """Return a test for one more run, without the checks that compare it with other tests."""
    comparing = [check for check in test.metric_checks if check.other_test]
    checks = tuple(check for check in test.checks if check not in comparing)
    return test.model_copy(update={"checks": checks}).tagged(tag, ())


def _runs_from_the_top(test: Test, workdir: Workdir, package: str) -> bool:
    """Say whether `python -m` finds a package in the current folder, ahead of any installed copy. This blocks."""
    as_module = rf"\bpython[\d.]*( +-[uBO]+)* +-m +({re.escape(package)}|pytest|unittest)\b"
    if re.search(as_module, test.run) and not re.search(r"\b(cd|pushd)\s", test.run):
        with suppress(OSError, tarfile.TarError), tarfile.open(workdir.archive) as archive:
            return f"{package}/__init__.py" in archive.getnames()
    return False


def _is_slow(result: CheckResult) -> bool:
    """Say whether a check found a loss, and not a gain so large that the measurement must be broken."""
    if not result.regressed or result.value is None or result.baseline is None:
        return False
    return result.value < result.baseline if "at least" in result.limits else result.value > result.baseline


def _unconfirmed(result: Result, why: str) -> Result:
    return result.model_copy(update={"warnings": (*result.warnings, f"it is not confirmed, since {why}")})


def _among(check: NoRegression, results: Sequence[CheckResult]) -> bool:
    return any(_is_of_history(each, [check]) for each in results)


def _is_of_history(result: CheckResult, checks: Sequence[NoRegression]) -> bool:
    """Say whether a result is one of these checks', and not that of a threshold on the same metric."""
    return bool(result.series or not result.judged) and any(check.metric == result.metric for check in checks)


def _failed(result: Result, headline: str) -> Result:
    changes = {
        "verdict": "failed",
        "headline": one_line(headline),
        "cause": "check",
        "blame": "test",
        "flaky": False,
    }
    return result.model_copy(update=changes)


def _seconds(results: Sequence[Result]) -> float:
    return sum(
        each.lost_seconds + (each.duration.total_seconds() if each.duration else 0) for each in results
    )
