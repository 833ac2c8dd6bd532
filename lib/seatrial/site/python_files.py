"""Import a user's Python file, with errors that point into it."""

import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType

from pydantic import ValidationError

from seatrial.spec.errors import BadInput
from seatrial.spec.names import fingerprint


def import_file(path: Path) -> ModuleType:
    """Import a file, with the current folder on `sys.path` as it is for a Prefect worker."""
    if not path.is_file():
        raise BadInput(f"there is no file {path}; check the path, which is relative to {Path.cwd()}")
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    spec = importlib.util.spec_from_file_location(
        f"_seatrial_{fingerprint(path.absolute())}", path.absolute()
    )
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise BadInput(*problems_in_file(error, path)) from error
    return module


def problems_in_file(error: BaseException, path: Path) -> list[str]:
    """Describe an error in a user's code, with the last line of their file that led to it."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if Path(frame.filename).absolute() == path.absolute()]
    where = f"{path}:{lines[-1]}" if lines else str(path)
    if isinstance(error, BadInput):
        return [f"{where}: {problem}" for problem in error.problems]
    if isinstance(error, ValidationError):
        return [f"{where}: {problem}" for problem in invalid_fields(error)]
    return [f"{where}: {type(error).__name__}: {error}"]


def invalid_fields(error: ValidationError) -> list[str]:
    return [
        f"{'.'.join(map(str, e['loc']))}: {e['msg'].removeprefix('Value error, ')}" for e in error.errors()
    ]
