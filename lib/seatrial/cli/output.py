"""Print to standard output and standard error."""

import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from seatrial.report.terminal import COLOURS
from seatrial.spec.errors import BadInput
from seatrial.spec.text import one_line, printable

# Lines in a pipe are for grep, so none is wrapped.
PIPE_WIDTH = 10_000


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Discard further output once the reader has gone. Rich would exit, which must not happen to a run."""
        with open(os.devnull, "w") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), self.file.fileno())


def console(*, stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    terminal = stream.isatty()
    return _Console(
        file=stream,
        markup=False,
        emoji=False,
        highlight=False,
        width=None if terminal else PIPE_WIDTH,
        force_interactive=None if terminal else False,
    )


@contextmanager
def stdout_reserved() -> Iterator[None]:
    """Send to standard error whatever a suite's file or its child processes print meanwhile."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def print_table(rows: Sequence[Mapping[str, object]]) -> None:
    """Print one line a row, never cut, so that an id can be copied. Empty columns are left out."""
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    lines = [columns, *([one_line(str(row[name] or "")) for name in columns] for row in rows)]
    widths = [min(100, max(map(cell_len, column))) for column in zip(*lines, strict=True)]
    table = Text()
    for cells in lines:
        for name, cell, width in zip(columns, cells, widths, strict=True):
            colour = COLOURS.get(cell.partition(" ")[0]) if name == "verdict" else None
            table.append(cell, "dim" if cells is columns else colour)
            table.append("\n" if name == columns[-1] else " " * max(2, width - cell_len(cell) + 2))
    console().print(table, soft_wrap=True, end="")


def say(*lines: str) -> None:
    """Print lines that may hold users' text."""
    for line in lines:
        print(printable(line), flush=True)


def warn(*messages: str) -> None:
    for message in messages:
        print(f"warning: {printable(message)}", file=sys.stderr)


def truncate(file: Path | None, flag: str) -> None:
    """Check that a file can be written, and leave no earlier run's verdicts in it."""
    try:
        if file:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(b"")
    except OSError as error:
        raise BadInput(f"cannot write {flag} {file}: {error.strerror}; choose another file") from None
