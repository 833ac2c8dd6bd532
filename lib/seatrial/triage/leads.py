"""Find the lines worth reading when no pattern explains a failure: near the end, and new since the last pass."""

import re
from collections import deque
from collections.abc import Container, Iterable
from dataclasses import replace

from seatrial.triage import patterns
from seatrial.triage.matches import Matches
from seatrial.triage.patterns import PROGRESS, WARNING
from seatrial.triage.scan import LINE_BYTES, Line, blocks, contains

NEAR_THE_END = 40  # lines

# What programs, launchers and scripts print on their way out, whatever went wrong.
_SHUTDOWN_NOISE = (
    r"^(\s|[\]})>*=+^|-]|File |Traceback |Normal |Warning \w+:|frame #|Extension modules|(Current )?Thread 0x|Stack \()"
    r"|^(wandb|srun|make|note|hint|\[notice\])\W|^\S*[0-9a-f]{8}\S*$|^\W*$|\b0x[0-9a-f]{6}|during handling|direct cause"
    r"|\bexit|clean(ing|ed)? ?up|shut(ting)? ?down|tear(ing)? ?down|\bstopp|terminat|abort|\bleaked\b|giving up"
    r"|^(\S+ FAILED|Failures:|Root Cause .*|Reading .*\.\.\..*|Building dependency .*|real\s.*|user\s.*|sys\s.*)$"
    r"|^\w+=\S*$|\b(end|ended|elapsed|duration)\b.*\d"
    r"|\battempts?\b|for simplicity, jax|HYDRA_FULL_ERROR|\b(uploading|copying|collecting) (the )?(logs|artifacts)"
)
# A script's own statement that its result is wrong.
OWN_VERDICT = (
    r"accuracy|\bexpected\b|mismatch|too (low|high|slow)|threshold|regress|differ|\bwrong\b|incorrect"
)
ERROR_WORDS = (
    r"\b(error|fatal|fail(ed|ure)?|cannot|can't|could not|unable|invalid|denied|no such|not found|missing)\b"
)
ERROR_LEVEL = r"(?-i:\bE\d{4} |: E |\b(ERROR|FATAL|CRITICAL)\b|(^|: )(error|fatal|Error): |^E: )"


def new_lines(evidence: Matches, known: Container[bytes]) -> list[Line]:
    """Return the lines near the end of the log that the last passing log did not have."""
    return [line for line in evidence.tail[-NEAR_THE_END:] if line.text not in known]


def best_lead(evidence: Matches, known: Container[bytes] | None) -> Line:
    """Return the line near the end that most likely says what failed, when no pattern does."""
    near = evidence.tail[-NEAR_THE_END:]
    steps = [
        index for index, line in enumerate(near) if is_step(line) and (known is None or line.text in known)
    ]
    follow_on = {hit.offset for hit in evidence.hits}
    lines = [
        line
        for line in near[steps[-1] + 1 if steps else 0 :]
        if line.offset not in follow_on
        and line.text not in (known or ())
        and not contains(patterns.HARMLESS, line.text)
    ]
    stated = [line for line in lines if not is_noise(line)]
    errors = [line for line in lines if contains(ERROR_LEVEL, line.text) and not contains(WARNING, line.text)]
    errors = [line for line in errors if not line.message.startswith(("  File ", "    "))]
    if known is not None:
        leads = (
            errors
            or [line for line in stated if contains(ERROR_WORDS, line.text)]
            or _last_run(stated or lines, near, known)
        )
    elif stated and (contains(OWN_VERDICT, stated[-1].text) or not errors):
        leads = stated[-1:]
    else:
        leads = errors
    return _with_context(leads[0], evidence) if leads else last_line(evidence)


def _last_run(new: list[Line], near: list[Line], known: Container[bytes]) -> list[Line]:
    """Return the last of the new lines that no known line separates."""
    gaps = [line.offset for line in near if new and line.offset < new[-1].offset and line.text in known]
    return [line for line in new if not gaps or line.offset > gaps[-1]]


def last_line(evidence: Matches) -> Line:
    """Return the last line of the log, or an empty line."""
    return _with_context(evidence.tail[-1], evidence) if evidence.tail else Line(0, b"")


def _with_context(line: Line, evidence: Matches) -> Line:
    before = [other.text[:200] + b"\n" for other in evidence.tail if other.offset < line.offset][-12:]
    after = [other.text[:200] + b"\n" for other in evidence.tail if other.offset > line.offset][:5]
    return replace(line, before=b"".join(before), after=b"".join(after))


def is_step(line: Line) -> bool:
    """Return whether a line reports a training step."""
    return contains(PROGRESS, line.text)


def is_noise(line: Line) -> bool:
    """Return whether a line is a warning, or something that is printed after any failure."""
    return contains(WARNING, line.text) or contains(_SHUTDOWN_NOISE, line.message.encode())


# Past this many different lines, only the end of the log is added, which bounds memory and time.
MAX_LINES = 100_000

_HEX = b"0123456789abcdef"
_VARYING = re.compile(
    rb"/tmp/\S+|\xe2[\x94-\x96].|\b(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun|Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec|[AP]M)\b"
    rb"|(?<=-)[a-z0-9]{5}\b|\b[a-f]{4,}\b"
)
_WORD = re.compile(rb"[\w\x80-\xff]+")
_DIGIT = re.compile(rb"\d")


def form_of(line: bytes) -> int:
    """Return a hash of a line's words, without its numbers, times, ids and temporary paths."""
    words = _WORD.findall(_VARYING.sub(b" ", line[:LINE_BYTES]))
    return hash(b" ".join([word for word in words if word.isalpha() or not _DIGIT.search(word)]))


class PassedLog:
    """The set of the forms of a log's lines, read in one pass and in bounded memory."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._forms: set[int] = set()
        self._seen: set[int] = set()
        unread: deque[bytes] = deque(maxlen=2)
        for block in blocks(chunks):
            if len(self._seen) < MAX_LINES:
                self._add(block)
            else:
                unread.append(block)
        for block in unread:
            self._add(block)

    def _add(self, block: bytes) -> None:
        # Most lines repeat an earlier one but for their digits, and this finds those without a regex.
        keys = block.translate(None, _HEX).split(b"\n")
        if new := [key for key in set(keys) if hash(key) not in self._seen]:
            lines = dict(zip(keys, block.split(b"\n"), strict=True))
            self._seen.update(map(hash, new))
            self._forms.update(form_of(lines[key]) for key in new)

    def __contains__(self, line: object) -> bool:
        return isinstance(line, bytes) and form_of(line) in self._forms
