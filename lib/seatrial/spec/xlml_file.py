"""Read a compiled config. `Test.from_xlml` needs it, so this is the one file in `spec` that does I/O."""

import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

from seatrial.spec.errors import BadInput, suggest

MAX_BYTES = 1_000_000
_COMPILE = "give a file that `jsonnet --multi` wrote"


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    data = _bytes_of(Path(path))
    try:
        # Given bytes, json takes UTF-8, 16 and 32, with or without a BOM.
        config = json.loads(data, object_pairs_hook=_without_twins)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not Unicode text at byte {error.start}; save it as UTF-8") from None
    except RecursionError:
        raise BadInput(f"{path} is nested too deeply for a config; {_COMPILE}") from None
    except ValueError as error:
        raise BadInput(f"{path} is not JSON ({error}); {_COMPILE}") from None
    if not isinstance(config, dict):
        raise BadInput(f"{path} does not hold one JSON object; {_COMPILE}")
    return config


def _bytes_of(path: Path) -> bytes:
    try:
        if not path.exists():
            names = [other.name for other in path.parent.glob("*")]
            fix = suggest(path.name, names) if names else f"check the path, which is relative to {Path.cwd()}"
            raise BadInput(f"there is no file {path}; {fix}")
        if not path.is_file():
            raise BadInput(f"{path} is not a file; give one config at a time")
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}; check its path and permissions") from None
    if len(data) > MAX_BYTES:
        raise BadInput(f"{path} is over {MAX_BYTES:,} bytes, which no config is; {_COMPILE}")
    return data


def _without_twins(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise BadInput(f"{key[:80]!r} is given {count} times in one object; keep one")
    return dict(pairs)
