"""The `seatrial` command. Prefect is imported only inside a command, after its settings are made."""

import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from cyclopts import App, CycloptsError, Parameter

from seatrial.spec.errors import BadInput, InfraError
from seatrial.spec.text import printable

app = App(
    name="seatrial",
    help="Run ML tests on TPUs, GPUs or this machine, and judge them.",
    default_parameter=Parameter(negative=(), show_default=False, json_list=False),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
COMMANDS = [
    *("demo", "run", "plan", "status", "logs", "cancel", "compare", "history", "report", "metrics", "accept"),
    *("quarantine", "bisect", "golden", "accelerators", "ui", "init", "import-xlml", "deploy"),
    *("doctor", "janitor"),
]
# The module of each command that has none of its own name.
MODULES = {"demo": "run", "bisect": "run", "status": "live", "cancel": "live", "janitor": "live"}
MODULES |= {"compare": "history", "report": "history", "golden": "accept", "doctor": "plan"}
MODULES |= {"init": "deploy", "import-xlml": "deploy", "ui": "embedded"}
for position, name in enumerate(COMMANDS):  # by name, so that only the chosen one is imported
    app.command(
        f"seatrial.cli.{MODULES.get(name, name)}:{name.replace('-', '_')}", name=name, sort_key=position
    )


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Exit with 0 if all is well, 1 if something did not pass, and 2 on bad input."""
    os.environ.setdefault("DO_NOT_TRACK", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a locale that lacks a character is no reason to stop
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = app(arguments, exit_on_error=False, print_error=False)
        sys.stdout.flush()
    except CycloptsError as error:
        status = _refuse([f"{error} See `seatrial --help`."], 2)
    except BadInput as error:
        status = _refuse(error.problems, 2)
    except InfraError as error:
        status = _refuse([str(error)], 1)
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 1
    sys.exit(status or 0)


def _refuse(problems: list[str], status: int) -> int:
    for problem in problems:
        print(f"error: {printable(problem)}", file=sys.stderr)
    return status
