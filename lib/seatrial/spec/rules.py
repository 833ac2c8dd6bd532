"""What a line of a failed log means."""

from typing import Any

from pydantic import Field, field_validator

from seatrial.spec.base import Spec
from seatrial.spec.errors import Blame, Cause


class Rule(Spec):
    """A line in which `pattern` is found, in any letter case, shows a failure of this kind."""

    pattern: str = Field(max_length=1000)
    cause: Cause
    blame: Blame
    retry: bool = False

    @field_validator("pattern")
    @classmethod
    def _is_usable(cls, pattern: str) -> str:
        import re2

        try:
            compiled = re2.compile(pattern.encode(), search_options())
        except re2.error as error:
            why = error.args[0].decode(errors="replace")
            raise ValueError(f"{pattern!r} is not a regular expression of RE2: {why}") from None
        if compiled.search(b""):
            raise ValueError(f"{pattern!r} matches every line; give the words of the message")
        return pattern


def search_options() -> Any:
    """RE2 looks for hundreds of phrases in one pass, and no pattern can make it stall."""
    import re2

    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1  # a log need not be UTF-8
    options.case_sensitive = False
    options.never_capture = True
    options.log_errors = False
    options.max_mem = 32 << 20
    return options
