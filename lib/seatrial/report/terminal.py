"""Results for a terminal or a pipe. Users' text goes in as `Text`, which rich never reads as markup."""

import shlex
from collections.abc import Mapping, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from seatrial.history.nights import is_red
from seatrial.records.logs import is_in_parts, last_lines
from seatrial.report import text
from seatrial.report.markdown import summary, worst_first
from seatrial.spec.errors import InfraError
from seatrial.spec.result import Result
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
        lines.append(
            one_line(f"kept until {until}, or until `seatrial cancel {shlex.quote(result.id)}`. To enter it:")
        )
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


def print_table(console: Console, rows: Sequence[Mapping[str, str]]) -> None:
    """Print one line a row, never cut, so that an id can be copied. Empty columns are left out."""
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    lines = [columns, *([one_line(row[name]) for name in columns] for row in rows)]
    widths = [min(100, max(map(cell_len, column))) for column in zip(*lines, strict=True)]
    table = Text()
    for cells in lines:
        for name, cell, width in zip(columns, cells, widths, strict=True):
            colour = COLOURS.get(cell.partition(" ")[0]) if name == "verdict" else None
            table.append(cell, "dim" if cells is columns else colour)
            table.append("\n" if name == columns[-1] else " " * max(2, width - cell_len(cell) + 2))
    console.print(table, soft_wrap=True, end="")
