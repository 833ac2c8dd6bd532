"""`seatrial ui`."""

import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from seatrial.cli.embedded import UI_PORT, EmbeddedServer
from seatrial.spec.errors import BadInput


def ui(*, port: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))] = UI_PORT) -> None:
    """Serve Prefect's UI on this folder's local runs, until Ctrl-C.

    Parameters
    ----------
    port
        The port on 127.0.0.1, or 0 for any that is free. Default: 4200.
    """
    try:
        server = EmbeddedServer(port)
    except OSError as error:
        raise BadInput(
            f"cannot listen on port {port}: {error.strerror}; choose another with --port"
        ) from None
    server.start(ui=True)
    server.wait_until_ready()
    print(f"Prefect's UI is at {server.url}. Press Ctrl-C to stop it.")
    print(f"Its password, until then, is {server.password}", flush=True)
    try:
        raise server.wait_until_stopped()
    except KeyboardInterrupt:
        return


def own_command() -> str:
    """Return how this user can call Seatrial, whether or not its environment is active."""
    script = Path(sys.executable).with_name("seatrial")
    if shutil.which("seatrial"):
        return "seatrial"
    if not script.exists():
        return f"{shlex.quote(sys.executable)} -m seatrial"
    return shlex.quote(str(script.relative_to(Path.cwd()) if script.is_relative_to(Path.cwd()) else script))
