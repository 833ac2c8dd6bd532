"""`seatrial logs`."""

import codecs
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import Annotated

from cyclopts import Parameter

from seatrial import storage
from seatrial.cli import history, options, output
from seatrial.cli.embedded import site_of
from seatrial.records import live
from seatrial.records.logs import read_log, stored_logs
from seatrial.site.model import Site
from seatrial.spec.errors import BadInput, InfraError, suggest
from seatrial.spec.events import host_of
from seatrial.spec.names import pick
from seatrial.spec.result import Result
from seatrial.spec.text import one_line, printable


def logs(
    test: options.Test,
    /,
    *,
    follow: Annotated[bool, Parameter(name=["--follow", "-f"])] = False,
    date: str | None = None,
    suite: options.SuiteOfTest = None,
    run: str = "",
    host: str | None = None,
    days: history.Days = 14,
    dataset: history.Dataset = None,
    site: options.SiteRef = None,
) -> None:
    """Print the log of a test's latest run, which may be live.

    Parameters
    ----------
    follow
        Follow a live test to its end, over all its attempts.
    date
        An earlier night, as YYYY-MM-DD.
    run
        The start of a run's id, to pick one of several runs of --date.
    host
        A host's number or a log's name. Default: the log to read first.
    """
    if follow and date:
        raise BadInput("-f follows a live test, and --date reads an earlier one; keep one of them")
    if run and not date:
        raise BadInput("--run picks among the runs of one night; add --date")
    night, opened = history.parse_date(date) if date else None, site_of(site)
    try:
        found = None if night else _live_test(opened, suite, test)
        if found and follow:
            _print(_following(opened, *found, host))
        elif found and (so_far := _live_logs(found[0].tests[found[1]].output, host)):
            _note(f"{found[1]} is live; -f follows it")
            _print(read_log(so_far[-1]))
        else:
            days = max(days, history.days_back_to(night)) if night else days
            if found and not history.read_history(opened, dataset, suite, days, [found[1]]):
                state = found[0].tests[found[1]].state
                raise BadInput(f"{found[1]!r} is {state}, and has no log yet; -f waits for it")
            results = history.read_test(opened, dataset, suite, days, test, run)
            last = results[-1]
            if found:
                _note(f"{last.id} is live with no log yet, so this is its run of {last.date}; -f waits")
            _print(read_log(_log_of(history.on_date(results, night) if night else last, host)))
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InfraError(f"cannot read {opened.output_root}: {error}") from error


def _live_test(site: Site, suite: str | None, test: str) -> tuple[live.LiveRun, str] | None:
    """Return the run and the id of the live test that is meant. Of several runs, the one that changed last counts."""
    runs = [run for run in live.runs(site).list().values() if run.is_alive and suite in (None, run.suite)]
    ids = pick(test, {id for run in runs for id in run.tests})
    found = [(run, id) for run in runs for id in ids if id in run.tests]
    history.require_one_test(test, [(run.suite, id) for run, id in found], "live tests")
    return max(found, key=lambda pair: pair[0].tests[pair[1]].since, default=None)


def _following(site: Site, run: live.LiveRun, id: str, host: str | None) -> Iterator[bytes]:
    """Yield one host's output as it is stored, until the test has ended."""
    offsets: dict[str, int] = {}
    outputs: list[str] = []
    said = None
    while True:
        # In this order: once the test is gone from its run's file, all its logs are stored.
        now = live.runs(site).get(run.run_id)
        test = now.tests.get(id) if now else None
        if test and test.output and test.output not in outputs:
            outputs.append(test.output)
        if test and test.waiting_for and test.waiting_for != said:
            _note(f"{id} is {test.state}: {(said := test.waiting_for)}")
        # A short test may come and go between two reads, and then only the record knows its output.
        result = None if test else _recorded(site.output_root, run.run_id, id)
        outputs += [result.output] if result and result.output and result.output not in outputs else []
        for url in (url for folder in outputs[-2:] for url in _live_logs(folder, host)):
            if url not in offsets and offsets:
                _note(f"it goes on in {url}")
            for data in read_log(url, offsets.setdefault(url, 0)):
                offsets[url] += len(data)
                yield data
        if not test:
            end = f"{result.verdict}: {result.headline}" if result else "has ended with no verdict of its own"
            _note(f"{id} {end}")
            return
        if now and not now.is_alive:
            raise InfraError(
                f"the process that stored the log of {id!r} is gone; see `{site.command('status')}`"
            )
        time.sleep(live.BUCKET_SECONDS if storage.is_url(site.output_root) else live.LOCAL_SECONDS)


def _recorded(root: str, run_id: str, id: str) -> Result | None:
    from seatrial.records.run_record import RunRecord  # it is slow to import

    entry = RunRecord(root, run_id).stored_entry(id)
    return entry.result if entry else None


def _live_logs(folder: str | None, host: str | None) -> list[str]:
    """Return the logs of one host, oldest first: it has one for each start."""
    stored = stored_logs(folder) if folder else {}
    return [stored[name] for name in _named(stored, host or "0")]


def _named(names: Iterable[str], host: str) -> list[str]:
    number = int(host) if host.isdecimal() and len(host) < 9 else -1
    matching = [name for name in names if host == name or number == host_of(name)]
    return sorted(matching, key=lambda name: ("restart" in name, name))


def _log_of(result: Result, host: str | None) -> str:
    stored = stored_logs(result.output) if result.output else {}
    if not stored:
        raise BadInput(
            f"the run of {result.id!r} of {result.date} has no log ({result.verdict}: {result.headline})"
        )
    if host is None:
        return stored.get(PurePosixPath(result.log or "").stem) or stored[min(stored)]
    if names := _named(stored, host):
        return stored[names[-1]]
    raise BadInput(f"{result.id!r} has no log {host!r}; {suggest('', stored)}")


def _print(chunks: Iterable[bytes]) -> None:
    stream, unfinished = output.console().file, ""
    for piece in codecs.iterdecode(chunks, "utf-8", errors="replace"):
        # Cut between lines where there are any, so that no escape sequence is cut in two.
        lines, newline, unfinished = (unfinished + piece).rpartition("\n")
        if not newline:
            lines, unfinished = unfinished, ""
        stream.write(printable(lines + newline))
        stream.flush()
    stream.write(printable(unfinished))


def _note(message: str) -> None:
    print(one_line(message), file=sys.stderr)
