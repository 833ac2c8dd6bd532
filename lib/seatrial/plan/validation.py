"""Find all that is wrong with a suite before anything starts, and what its tests have to tell whoever plans them."""

import re
import subprocess
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from itertools import islice, pairwise
from pathlib import Path

from cronsim import CronSim, CronSimError

from seatrial import clock, storage
from seatrial.backends.registry import is_reference
from seatrial.judge.verdict import format_duration
from seatrial.plan.definition import BUILT_IN, Definition
from seatrial.records.curves import read_curves
from seatrial.site.model import EMBEDDED, Site, dataset_name
from seatrial.spec.accelerators import parse_accelerator
from seatrial.spec.base import MAX_ENV_BYTES
from seatrial.spec.errors import BadInput, suggest
from seatrial.spec.test import Test
from seatrial.spec.workload import PLACEHOLDER


def in_settings(suite: Definition) -> Iterator[str]:
    for name in suite.own_parameters.keys() & BUILT_IN.keys():
        yield f"{name!r} is a built-in parameter; give the function's argument another name"
    if suite.max_parallel is not None and not (
        isinstance(suite.max_parallel, int) and suite.max_parallel > 0
    ):
        yield f"max_parallel is {suite.max_parallel!r}; make it 1 or more, or leave it out"
    if suite.dataset is not None:
        try:
            dataset_name(suite.dataset)
        except BadInput as error:
            yield str(error)
    if suite.cron is not None:
        try:
            if len(str(suite.cron).split()) != 5:
                raise CronSimError("it does not have five fields")
            next(CronSim(suite.cron, clock.now()))
        except (CronSimError, StopIteration) as error:
            why = str(error).lower() or "it never fires"
            yield f"bad cron {suite.cron!r}: {why}; write minute, hour, day, month and weekday, as in '0 4 * * *'"


def between_tests(tests: Sequence[Test]) -> Iterator[str]:
    counts = Counter(test.id for test in tests)
    for id, count in counts.items():
        if count > 1:
            yield f"test {id!r}: duplicate id, used {count} times; give each test its own name"
    for test in tests:
        for id in test.predecessors:
            if id not in counts:
                yield f"test {test.id!r}: it follows {id!r}, which the suite does not yield; {suggest(id, counts)}"
    try:
        TopologicalSorter({test.id: test.predecessors for test in tests}).prepare()
    except CycleError as error:
        cycle = error.args[1]
        yield f"test {cycle[0]!r}: cycle {' → '.join(cycle)}; remove one of these from after or needs"


def in_test(test: Test, site: Site) -> Iterator[str]:
    for problem in _in_test(test.on(site.accelerators), site):
        yield f"test {test.id!r}: {problem}"


def _in_test(test: Test, site: Site) -> Iterator[str]:
    if test.target not in site.targets:
        fix = suggest(test.target, site.targets)
        if site.name == EMBEDDED:
            fix += " (or name your site, as in --site blocks/prod.py)"
        yield f"site {site.name!r} has no target {test.target!r}; {fix}"
    elif test.hardware or not test.accelerator:
        target = site.targets[test.target]
        yield from target.problems(test)
        if target.capacity and test.size > target.capacity:
            yield (
                f"it takes {test.size}, and target {test.target!r} has a capacity of {target.capacity}, "
                "so it can never run; raise the capacity, or choose another target"
            )
        files = [each.path for each in test.metrics if each.path and not each.path.startswith("/")]
        files = [path for path in files if not storage.is_url(path)]
        if files and not (storage.is_url(site.output_root) or target.can_write(test, site.output_root)):
            yield (
                f"it reads {files[0]} from its output, and target {test.target!r} cannot write to the local folder "
                f"{site.output_root}; give the site a gs:// or s3:// output, or a folder that the target shares, "
                "or print the metrics and use LogPattern"
            )
        if target.pulls_images and test.image and not is_reference(PLACEHOLDER.sub("0", test.image)):
            yield f"image {test.image!r} is not an image's name; write HOST/PATH:TAG, with a path in lower case"
    if test.accelerator and not test.hardware:
        try:
            parse_accelerator(test.accelerator, site.accelerators)
        except BadInput as unknown:
            yield site.in_commands(str(unknown))
    for field, script in (("setup", test.setup), ("run", test.run)):
        if script and (error := _syntax_error(script)):
            yield f"{field} fails `bash -n`: {error}; correct the script"
    if (size := sum(len(f"{name}={value}".encode()) + 9 for name, value in test.env.items())) > MAX_ENV_BYTES:
        yield f"env takes {size:,} bytes, and the limit is {MAX_ENV_BYTES:,}; move the large values into files"
    if test.metric_checks and not test.metrics:
        yield "it has checks but no metrics to check; add metrics=[TensorBoard(…)] or another source"
    for path in _golden_files(test):
        try:
            read_curves(path)
        except (BadInput, OSError) as error:
            yield str(error)
    if len(test.needs) != 1 and any("needs" in PLACEHOLDER.findall(text) for text in test.templates):
        yield f"{{needs}} is the output of one needed test, and it needs {len(test.needs)}; use $SEATRIAL_NEEDS"
    if set(PLACEHOLDER.findall(test.image or "")) - {"date"}:
        yield "only {date} can be filled in an image, since all attempts run the same one; remove the others"


def _golden_files(test: Test) -> list[str]:
    return list(dict.fromkeys(check.golden_file for check in test.metric_checks if check.golden_file))


def warnings(test: Test) -> Iterator[str]:
    # Not refused, since a curve is recorded from a run.
    for path in _golden_files(test):
        if not Path(path).exists():
            yield f"test {test.id!r}: it fails without {path}; after a run, record that with `seatrial golden`"
    for name in sorted(set(PLACEHOLDER.findall(f"{test.setup or ''}\n{test.run}"))):
        yield f"test {test.id!r}: scripts are not templated, so {{{name}}} stays; use $SEATRIAL_{name.upper()}"


def overruns(cron: str, tests: Sequence[Test]) -> Iterator[str]:
    """Yield a warning if the longest chain of tests may still be running when the suite is next due."""
    period = min((b - a for a, b in pairwise(islice(CronSim(cron, clock.now()), 100))), default=timedelta.max)
    by_id = {test.id: test for test in tests}
    ends: dict[str, timedelta] = {}
    graph = {test.id: by_id.keys() & set(test.predecessors) for test in tests}  # a reused test takes no time
    for id in TopologicalSorter(graph).static_order():
        ends[id] = by_id[id].timeout + max((ends[other] for other in graph[id]), default=timedelta(0))
    last = max(ends, key=ends.__getitem__)
    if ends[last] > period:
        yield (
            f"test {last!r}: the timeouts of its chain add up to {format_duration(ends[last])}, "
            f"and the suite runs every {format_duration(period)}; a test that is still live then is skipped"
        )


@lru_cache(maxsize=1024)
def _syntax_error(script: str) -> str | None:
    bash = subprocess.run(["bash", "-n"], input=script.encode(), capture_output=True)
    if bash.returncode == 0:
        return None
    return re.sub(r"^\S*bash: ", "", bash.stderr.decode(errors="replace").partition("\n")[0])


MAX_ENDINGS = 60


def merged_notes(
    tests: Sequence[Test], of_target: Callable[[Test], Iterable[str]] = lambda _: ()
) -> Iterator[str]:
    """Return one line for all the notes that are the same up to their first colon."""
    ids: dict[str, dict[str, None]] = defaultdict(dict)
    endings: dict[str, set[str]] = defaultdict(set)
    for test in tests:
        for note in (*test.notes, *of_target(test)):
            start, _, ending = note.partition(": ")
            ids[start][test.id] = None
            endings[start].add(ending)
    for start, (first, *others) in ids.items():
        who = f"test {first!r}" + (f" and {len(others)} more" if others else "")
        listed = sorted(endings[start] - {""})
        ending = ", ".join(listed[:MAX_ENDINGS]) + (", …" if len(listed) > MAX_ENDINGS else "")
        yield f"{who}: {start}" + (f": {ending}" if ending else "")
