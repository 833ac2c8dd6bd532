"""Choose the line that explains one host's failure, and decide whose fault it is.

Where no pattern does, it is one near the log's end that is new since the last pass.
"""

import re
from collections import deque
from collections.abc import Container, Iterable
from dataclasses import dataclass, replace

from seatrial.spec.errors import Blame, Cause
from seatrial.spec.outcome import ScriptEnd
from seatrial.triage import patterns
from seatrial.triage.matches import SERVICE_CLIENT, Matches, pattern_of
from seatrial.triage.patterns import LAUNCHER, PROGRESS, REASONS, WARNING, Priority
from seatrial.triage.scan import LINE_BYTES, Line, blocks, contains

STEPS_TO_RECOVER = 3  # fewer may have been in flight
MESSAGE_LINES = 3  # how many lines of unknown words the message of a failed transfer may go on for
# A program cannot recover from these, as it can from a full quota or a lost connection.
FATAL = ("hardware", "preempted", "node_lost")
TIMED_OUT = 124  # the status that timeout(1) uses, and that a result has after any timeout
KILLED, TERMINATED = 137, 143
_CRASH_CODES = (132, 134, 135, 136, 139)

# What a tool goes on to say about a transfer or a request that failed.
_ABOUT_THE_TRANSFER = (
    r"^(E|W|fatal|error|code|message|reason):( |$)|^error: subprocess|download|fetch|connect|network|clone|install"
    r"|\bpull|upload|container|caused by|\brequest"
    r"|https?://|deadline exceeded|offline|try again|reading package|repository|quota|\bzone\b"
)
_TRANSFER_FAILED = (
    r"\b(failed|unable|could not) (to )?(download|upload|fetch|clone|pull|provision|acquire res)|download failed"
    r"|OSError: can't load (the )?(tokenizer|model|config)"
)
_TRANSFER_COMMAND = re.compile(
    r"\b(pip3? (install|download)|git (clone|fetch|pull|submodule)|apt(-get)? |gsutil |wget |curl "
    r"|uv sync|(conda|mamba|npm) (install|create)|docker pull|(hf|huggingface-cli) download|aws s3|gcloud storage)"
)
_CHECK_COMMAND = re.compile(r"(test|\[\[?|\(\(|grep|diff|cmp|false)(\s|$)")


@dataclass(frozen=True)
class RootCause:
    """The line that explains a failure. It has no pattern if it is only the best lead."""

    line: Line
    cause: Cause
    blame: Blame
    retry: bool = False


@dataclass(frozen=True)
class Ending:
    """The facts of a host's failure besides its log."""

    exit_code: int | None = None
    reason: str | None = None  # of its pod
    script: ScriptEnd | None = None


def find_root_cause(evidence: Matches, ending: Ending, known: Container[bytes] | None) -> RootCause:
    """Return the root cause in one log. `known` holds the lines of the last passing log."""
    hits = _unrecovered(evidence)
    if told := REASONS.get((ending.reason or "").lower()):
        if agreeing := [hit for hit in evidence.hits if pattern_of(hit).cause == told[0]]:
            return RootCause(_most_telling(agreeing, evidence), *told)
        if not hits or (told[0] in (*FATAL, "out_of_memory") and not _own_faults(hits)):
            return RootCause(_most_telling(hits, evidence) if hits else last_line(evidence), *told)
    if not hits:
        return _without_a_pattern(evidence, ending, known)
    hit = _most_telling(hits, evidence)
    pattern = pattern_of(hit)
    if pattern.blame == "infra":
        return _verify_infrastructure(hit, hits, evidence, ending)
    if pattern.priority == Priority.FOLLOW_ON:
        return _from_follow_on(hits, evidence, ending, known)
    if pattern is patterns.CRASHED and ending.script and ending.exit_code in _CRASH_CODES and len(hits) == 1:
        return RootCause(hit, "code", "test")  # the script's own command crashed, and nothing else went wrong
    return RootCause(hit, pattern.cause, pattern.blame, pattern.retry)


def is_check(script: ScriptEnd) -> bool:
    """Return whether the failed command is one that fails silently because of what it finds, such as `test`."""
    return bool(_CHECK_COMMAND.match(script.command))


def has_recovered(hit: Line, evidence: Matches) -> bool:
    """Return whether the line's writer went on training. Steps that show a failure do not count."""
    failing = {other.offset for other in evidence.hits}
    later = _later(hit, evidence)
    if later and later[-1].offset in failing and pattern_of(hit).cause == "numerics":
        return False
    steps = [line for line in later if line.offset not in failing and is_step(line)]
    return len(steps) >= STEPS_TO_RECOVER


def _unrecovered(evidence: Matches) -> list[Line]:
    hits = [hit for hit in evidence.hits if not (has_recovered(hit, evidence) or _is_remark(hit, evidence))]
    if hits or not (evidence.tail and is_step(evidence.tail[-1])):
        return hits
    # The log ends in the middle of training with no message, so an earlier one is the best there is.
    errors = [
        hit for hit in evidence.hits if pattern_of(hit).cause in FATAL or not contains(WARNING, hit.text)
    ]
    return errors or [hit for hit in evidence.hits if pattern_of(hit).cause == "numerics"]


def _is_remark(hit: Line, evidence: Matches) -> bool:
    """Return whether a line only mentions a missing library or file, and the program went on to fail otherwise."""
    pattern = pattern_of(hit)
    if (
        pattern.cause not in ("image", "config")
        or pattern.blame == "infra"
        or pattern.from_site
        or hit.exception
    ):
        return False
    later = [other for other in evidence.hits if other.offset > hit.offset and other.writer == hit.writer]
    is_error = contains(f"{ERROR_LEVEL}|{patterns.ABORTED.regex}", hit.text)
    return not is_error and any(other.is_raised and pattern_of(other).priority for other in later)


def _most_telling(hits: list[Line], evidence: Matches) -> Line:
    def priority(hit: Line) -> Priority:
        pattern = pattern_of(hit)
        if pattern.priority == Priority.CRASH and pattern.cause in ("code", "out_of_memory"):
            # A process often crashes, or is killed by its launcher, after it has lost a peer.
            earlier = [
                other for other in hits if other.offset < hit.offset and _may_cause(other, hit, evidence)
            ]
            if any(
                pattern_of(other).priority in (Priority.PEER_LOST, Priority.AMBIGUOUS) for other in earlier
            ):
                return Priority.FOLLOW_ON
        if pattern is patterns.EXCEPTION and len(evidence.chain(hit)) > 1 and _only_wraps(hit, evidence):
            return Priority.FOLLOW_ON
        return pattern.priority

    first = max(hits, key=priority)
    same = [hit for hit in hits if priority(hit) == priority(first) and hit.writer == first.writer]
    if priority(first) == Priority.EXCEPTION and not first.message.startswith("E "):
        return same[-1]  # the earlier ones were caught
    # Of a chain, the last exception has the fullest message.
    alike = [hit for hit in same if hit.pattern == first.pattern and hit.is_raised]
    if alike and pattern_of(first).cause in ("code", "network"):
        return [hit for hit in alike if hit in evidence.chain(alike[0])][-1]
    return first


def _may_cause(earlier: Line, crash: Line, evidence: Matches) -> bool:
    """Return whether a crash may follow from a line. One with no tag is of the rank that a launcher saw end first."""
    if earlier in evidence.chain(crash):
        return False  # the last exception of a chain knows more
    if crash.writer or not (rank := evidence.first_to_end):
        return earlier.writer == crash.writer or not crash.writer
    if tagged := re.fullmatch(rb"\[rank(\d+)\]", earlier.writer):
        return tagged[1].decode() == rank
    # A process that has lost a peer raises or aborts, so the first to end in another way is that peer.
    return pattern_of(earlier).cause != "network" or crash.pattern is patterns.ABORTED


def _only_wraps(hit: Line, evidence: Matches) -> bool:
    """Return whether an exception of no known kind is in a chain with a timeout or a failed connection."""
    kinds = [pattern_of(link) for link in evidence.chain(hit) if link.is_raised]
    return any(kind.cause in ("network", "hang") or kind.priority == Priority.SYMPTOM for kind in kinds)


def _verify_infrastructure(hit: Line, hits: list[Line], evidence: Matches, ending: Ending) -> RootCause:
    """Blame the infrastructure only if nothing else can be the failure: a mistake here hides a regression."""
    pattern = pattern_of(hit)
    fatal = pattern.cause in FATAL
    same = [each for each in hits if each.pattern == pattern]
    related = {link.offset for each in same for link in evidence.chain(each)}
    bugs = [each for each in hits if pattern_of(each).regex == patterns.PROGRAMMING_ERROR.regex]
    own = [each for each in _own_faults(hits) if each.offset not in related or each in bugs]
    # An exception such as "the download failed" restates the fault.
    own = [each for each in own if not (each.offset > hit.offset and _restates_a_transfer(each))]
    if fatal:
        # After a fatal fault, crashes and most exceptions are its consequences.
        own = [
            each
            for each in own
            if each.offset < hit.offset or each in bugs or pattern_of(each).priority == Priority.CAUSE
        ]
    if own:
        fault = _most_telling(own, evidence)
        if not fatal or own[0].offset < hit.offset or pattern_of(fault).priority == Priority.CAUSE:
            return RootCause(fault, pattern_of(fault).cause, "test")
        return RootCause(hit, pattern.cause, "unclear")
    crashes = [each for each in hits if each.pattern is patterns.CRASHED]
    if crashes and (crashes[0].offset < hit.offset or not fatal):
        return RootCause(crashes[0], "code", "unclear")
    if pattern is patterns.SIGTERM_CAUGHT:
        # timeout(1) and a launcher whose worker died send the same signal as a preemption.
        alone = all(each in same or pattern_of(each).priority == Priority.FOLLOW_ON for each in hits)
        by_timeout = any(
            contains(r"(Killed|Terminated) +timeout |timeout: sending", each.text) for each in hits
        )
        if ending.exit_code == TIMED_OUT or by_timeout or (ending.exit_code == KILLED and alone):
            return RootCause(hit, "hang", "unclear", True)
        if any(contains(LAUNCHER, each.text) for each in hits):
            return RootCause(hit, pattern.cause, "unclear", True)
    last = max((link for each in same for link in evidence.chain(each)), key=lambda link: link.offset)
    sure = ending.exit_code is None or _ended_the_script(last, fatal, evidence, ending)
    return RootCause(hit, pattern.cause, "infra" if sure else "unclear", pattern.retry)


def _restates_a_transfer(hit: Line) -> bool:
    says_so = contains(_TRANSFER_FAILED, hit.text) or bool(SERVICE_CLIENT.match(hit.message))
    return hit.pattern is patterns.EXCEPTION and says_so


def _ended_the_script(hit: Line, fatal: bool, evidence: Matches, ending: Ending) -> bool:
    """Return whether everything that the line's writer printed afterwards belongs to the same failure."""
    if has_recovered(hit, evidence):
        return False
    matched = {other.offset for other in evidence.hits}
    later = [line for line in _later(hit, evidence) if line.offset not in matched]
    unexplained = [line for line in later if not is_noise(line)]
    last = [
        line.message for line in unexplained[-1:] if not line.message.startswith("fatal: ")
    ]  # which is git's
    if last and contains(OWN_VERDICT, last[0].encode()):
        return False
    if fatal and (hit.exception or not ending.script):
        return True
    if ending.script and is_check(ending.script):
        return False
    if fatal or not unexplained or (ending.script and _TRANSFER_COMMAND.search(ending.script.command)):
        return True
    # An exception's message may run over many lines, and pytest prints its summary after it.
    by_pytest = any(
        other.pattern is patterns.TEST_FAILED for other in evidence.hits
    ) and hit.message.startswith("E ")
    other = [line for line in unexplained if not contains(_ABOUT_THE_TRANSFER, line.message.encode())]
    return by_pytest or (len(other) <= MESSAGE_LINES and unexplained[-1] not in other)


def _from_follow_on(
    hits: list[Line], evidence: Matches, ending: Ending, known: Container[bytes] | None
) -> RootCause:
    """Explain a failure of which the patterns found only consequences, such as a launcher's report."""
    if failed := [hit for hit in hits if hit.pattern is patterns.TEST_FAILED]:
        return RootCause(failed[0], "code", "test")
    lead = _without_a_pattern(evidence, ending, known)
    if lead.cause == "hang":
        return lead
    if abort := next((hit for hit in hits if contains("fatal python error", hit.text)), None):
        dumped = any("(most recent call first)" in line for line in abort.below[:3])
        words = (
            _last_words(abort, evidence, known) if abort.message == "Fatal Python error: Aborted" else None
        )
        return RootCause(words or abort, "code", "test" if dumped else "unclear")
    if contains(f"{ERROR_WORDS}|{ERROR_LEVEL}", lead.line.text) and lead.line.offset not in {
        hit.offset for hit in hits
    }:
        return lead
    died = [
        hit
        for hit in hits
        if contains(r"\(exitcode: |return code|signal", hit.text) and not contains(WARNING, hit.text)
    ]
    if (
        died
        and contains(r"exitcode: -6\b", died[0].text)
        and (words := _last_words(died[0], evidence, known))
    ):
        return RootCause(words, "code", "test")
    if raised := died or [hit for hit in hits if hit.is_raised]:
        by_command = contains("CalledProcessError", raised[0].text)
        return RootCause(raised[0], "code", "test" if by_command else "unclear")
    return lead


def _last_words(abort: Line, evidence: Matches, known: Container[bytes] | None) -> Line | None:
    """Return the line that a program printed just before the report of its abort, unless that is a usual one."""
    earlier = [line for line in evidence.tail if line.offset < abort.offset and not is_noise(line)]
    if not earlier or is_step(earlier[-1]) or earlier[-1].text in (known or ()):
        return None
    return _with_context(earlier[-1], evidence)


def _without_a_pattern(evidence: Matches, ending: Ending, known: Container[bytes] | None) -> RootCause:
    code = ending.exit_code
    if code == TIMED_OUT or (
        code == KILLED and ending.script and re.search(r"\btimeout ", ending.script.command)
    ):
        return RootCause(last_line(evidence), "hang", "unclear", True)
    if code == KILLED:
        return RootCause(last_line(evidence), "out_of_memory", "unclear")
    unclear = code in (None, TERMINATED) or (code in _CRASH_CODES and not ending.script)
    return RootCause(best_lead(evidence, known), "code", "unclear" if unclear else "test")


def _own_faults(hits: list[Line]) -> list[Line]:
    """Return the hits that blame the test. A list of failed tests counts only if no exception says more."""
    has_details = any(hit.is_raised for hit in hits)
    own = [hit for hit in hits if pattern_of(hit).blame == "test"]
    return [hit for hit in own if not (has_details and hit.pattern is patterns.TEST_FAILED)]


def _later(hit: Line, evidence: Matches) -> list[Line]:
    return [line for line in evidence.tail if line.offset > hit.offset and line.writer == hit.writer]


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
    new = [line for line in evidence.tail if line.text not in known]
    return [line for line in new if line in evidence.tail[-NEAR_THE_END:]] or new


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
            or [line for line in new_lines(evidence, known) if line.offset not in follow_on and _states(line)]
        )
    elif stated and (contains(OWN_VERDICT, stated[-1].text) or not errors):
        leads = stated[-1:]
    else:
        leads = errors
    return _with_context(leads[0], evidence) if leads else last_line(evidence)


def _states(line: Line) -> bool:
    return not (is_step(line) or contains(patterns.HARMLESS, line.text))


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
