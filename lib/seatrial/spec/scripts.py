"""Text that is handed to a process."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

# Linux refuses one argument or variable of over 128 KiB.
MAX_TEXT_BYTES = 100_000


def _passable(text: str) -> str:
    if "\0" in text:
        raise ValueError("holds a NUL character, which no process can be given; remove it")
    if len(text.encode()) > MAX_TEXT_BYTES:
        raise ValueError(f"is over {MAX_TEXT_BYTES:,} bytes; move it into a file in the image")
    return text


def _one_script(value: Any) -> Any:
    if isinstance(value, tuple | list):
        kind = type(value).__name__
        raise ValueError(f'must be one bash script, not a {kind}; join the commands with "\\n".join(…)')
    # A script read from a file that was saved on Windows.
    return value.removeprefix("\ufeff").replace("\r\n", "\n") if isinstance(value, str) else value


Passable = Annotated[str, AfterValidator(_passable)]
Script = Annotated[Passable, BeforeValidator(_one_script)]
