"""Results and progress for a terminal or a pipe. Users' text goes in as `Text`, which rich never reads as markup."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta

from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.text import Text

from seatrial import clock
from seatrial.history.nights import is_red
from seatrial.records.logs import is_in_parts, last_lines
from seatrial.report import text
from seatrial.report.markdown import summary, worst_first
from seatrial.spec.errors import InfraError
from seatrial.spec.result import Progress, Result
from seatrial.spec.text import one_line, printable

LOG_LINES = 10
COLOURS = {"passed": "green", "failed": "red", "error": "magenta", "skipped": "yellow", "cancelled": "yellow"}


def verdict_line(result: Result) -> Text:
    notes = ", ".join(filter(None, [text.duration(result.duration), result.cause, *text.marks(result)]))
    return Text.assemble(
        (f"{result.verdict:<9} ", COLOURS[result.verdict]),
        (one_line(result.id), "bold"),
        (f" ({notes})" if notes else "", "dim"),
        f": {one_line(result.headline, 2000)}",
    )


def evidence(result: Result) -> list[str]:
    """Return what follows the headline: other failed checks, the log's end, and where the rest is."""
    lines = [c.message for c in result.checks if not c.passed and c.message not in result.headline]
    lines = [one_line(line) for line in lines[:LOG_LINES]]
    lines += map(one_line, result.changes)
    lines += [f"stack of {one_line(line, 600)}" for line in result.stacks]
    lines += [f"new: {one_line(line)}" for line in result.new_lines]
    if result.quarantine:
        lines.append(one_line(f"in quarantine: {result.quarantine}"))
    if result.log:
        try:
            lines += [f"| {printable(line)[:500]}" for line in last_lines(result.log, LOG_LINES)]
        except (OSError, InfraError) as error:
            lines.append(one_line(f"cannot read the log: {error}"))
        lines.append(f"log: {printable(result.log)}{'/*' if is_in_parts(result.log) else ''}")
    if result.output:
        lines.append(f"output: {printable(result.output)}")
    lines += [
        one_line(f"reused: {id} of {each.date}, in {each.output}", 2000) for id, each in result.reused.items()
    ]
    if result.kept_until:
        until = f"{result.kept_until:%Y-%m-%d %H:%M:%S} UTC"
        lines.append(printable(f"kept until {until}, or until `{result.release}`. To enter it:"))
        lines += [f"  {printable(command)}" for command in result.enter[:LOG_LINES]]
    return lines


def print_summary(console: Console, results: Sequence[Result]) -> None:
    console.print()
    for result in worst_first(results):
        if not result.passed:
            console.print(verdict_line(result), soft_wrap=True)
            if lines := evidence(result):
                console.print(Text("".join(f"  {line}\n" for line in lines)), soft_wrap=True)
    for result in results:
        for check in result.doubts:
            line = one_line(f"{check.state}: {result.id}: {check.message}")
            console.print(Text(line, "yellow"), soft_wrap=True)
        for warning in result.warnings:
            console.print(Text(one_line(f"warning: {result.id}: {warning}"), "yellow"), soft_wrap=True)
    colour = "red" if any(map(is_red, results)) else "green"
    console.print(Text(f"{one_line(results[0].suite)}: {summary(results)}", f"bold {colour}"))


class ProgressView:
    """A live view on a terminal, and a line for each change in a pipe."""

    def __init__(self, console: Console) -> None:
        self.results: dict[str, Result] = {}
        self._console = console
        self._total = 0
        self._active: dict[str, tuple[Progress, float]] = {}  # with the time at which its phase began

    @contextmanager
    def showing(self, suite: str, tests: int, trial: bool = False) -> Iterator[None]:
        self._total = tests
        title = f"{one_line(suite)}: {text.count(tests, 'test')}{' (a trial)' if trial else ''}"
        self._print(Text(title, "bold"))
        with (
            Live(self, console=self._console, transient=True)
            if self._console.is_interactive
            else nullcontext()
        ):
            yield

    def note(self, *lines: str) -> None:
        for line in lines:
            self._print(Text(one_line(line, 2000), "dim"))

    def update(self, progress: Progress) -> None:
        if progress.result:
            self._active.pop(progress.id, None)
            if not progress.result.extra_of:
                self.results[progress.id] = progress.result
            self._print(verdict_line(progress.result))
            for command in progress.result.enter[:1]:  # now, since the run may outlast the hardware
                self._print(Text(f"kept      {one_line(progress.id)}: {printable(command)}"))
            return
        before, since = self._active.get(progress.id, (None, 0.0))
        new_phase = before is None or before.phase != progress.phase
        self._active[progress.id] = (progress, clock.monotonic() if new_phase else since)
        if self._console.is_interactive:
            return
        if progress.phase == "running" and new_phase:
            self._print(Text(f"running   {one_line(progress.id)}"))
        elif progress.phase == "waiting" and progress.detail and progress != before:
            self._print(Text(f"waiting   {one_line(progress.id)}: {one_line(progress.detail)}"))

    def _print(self, line: Text) -> None:
        with suppress(OSError):  # a terminal that has gone is no reason to stop a test
            self._console.print(line, soft_wrap=True)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        # Copies, since rich draws from its own thread.
        active = sorted(self._active.copy().values(), key=lambda entry: entry[0].phase == "waiting")
        results = list(self.results.copy().values())
        shown = active[: max(0, console.height - 3)]
        for progress, since in shown:
            elapsed = text.duration(timedelta(seconds=clock.monotonic() - since))
            yield Text.assemble(
                (f"{progress.phase:<9} ", "dim" if progress.phase == "waiting" else "cyan"),
                (one_line(progress.id), "bold"),
                (f" ({elapsed}) {one_line(progress.detail)}", "dim"),
                no_wrap=True,
                overflow="ellipsis",
            )
        status = f"{len(results)} of {self._total} done" + (f": {summary(results)}" if results else "")
        if hidden := len(active) - len(shown):
            status += f"; {hidden} more under way"
        yield Text(status, no_wrap=True, overflow="ellipsis")
