"""Read each line that matched a pattern in its context.

A phrase that is only quoted or suggested is dropped, and a failed connection is blamed by what is at its other end.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import Literal

from seatrial.spec.outcome import ScriptEnd
from seatrial.triage import patterns
from seatrial.triage.patterns import Pattern, Priority
from seatrial.triage.scan import Line, PatternTable, contains, is_exception

_CONNECTIONS = (
    patterns.HTTP_STATUS,
    patterns.CONNECTION_FAILED,
    patterns.CONNECTION_CLOSED,
    patterns.INDEX_UNREACHABLE,
)
_SERVICE_DOWN = Pattern("network", "infra", True, Priority.CAUSE, "")
# This is below an exception, so that the server's own traceback is the headline if the log has it.
_OWN_SERVER = Pattern("code", "test", False, Priority.SYMPTOM, "")
_OWN_PROCESS = Pattern("code", "test", False, Priority.CAUSE, "")
_NUMERIC_ASSERTION = replace(patterns.PROGRAMMING_ERROR, cause="numerics")

_HINT = re.compile(
    r"\b(potential root causes|possible (causes|reasons)).*"
    r"|\b(may|might|could be|(this|it) can|possibl[ey]|perhaps|maybe|likely|if (you|this|the)|make sure|hint:)"
    r"\s.*?([.?!] |$)",
    re.IGNORECASE,
)
_EXPECTATION = re.compile(r"(?<!un)\b(expected|should|wanted|did not (raise|match))\b.*['\"]", re.IGNORECASE)
_QUOTED = re.compile(r"'[^']*'|\"[^\"]*\"")
_ASSERTION = re.compile(r"(E +)?\s*(AssertionError|assert |Failed: (?!Timeout))")
_PYTEST_SUMMARY = re.compile(r"(FAILED|ERROR) \S+(::|\.py(?!:\d)).*?( - (?P<reason>.*))?$")
# bash follows this with the text of the command that a signal ended.
_BASH_JOB_REPORT = re.compile(r"\S+: line \d+: +\d+ .*?  +\S+ ")
_ABOUT_NUMBERS = re.compile(
    r"(?<![a-z])(loss|accuracy|perplexity|logits?|logprobs?|golden|tolerance|[ar]tol|allclose|isclose|approx|nan"
    r"|not close|max(imum)? (abs\w* )?diff\w*|cosine|gsm8k|mmlu|bleu)(?![a-z])|!= .* within ",
    re.IGNORECASE,
)
_RANK_FINISHED = re.compile(
    r"(rank|worker|host|process) ?\d+\W+(\w+ )?(complete|finished|done|exiting)\W*$|\bfinish(ed)? (rank )?\d+$",
    re.IGNORECASE,
)
_CHILD_PROCESS = re.compile(r"multiprocessing/|concurrent/futures/process|/xdist/")
_PIPE_TO_CHILD = re.compile(r"multiprocessing/(connection|reduction)\.py")
_TERMINAL = re.compile(
    r"\b(pty|pexpect|termios)|os\.read\(|\b(print|input)\("
)  # which gives EIO once it is closed
# How torchrun lists the ranks that failed, the first to end last; and how torch.multiprocessing and mpirun name that.
_FAILED_RANK = re.compile(r"^ *rank *: (\d+) .*\n *exitcode *: (-?\d+)", re.MULTILINE)
_FIRST_TO_END = re.compile(r"\bprocess (?:rank )?(\d+) (?:terminated with|with PID .* exited on) signal")


@dataclass(frozen=True)
class Matches:
    """The lines of one log that report a failure, and the log's last lines."""

    hits: list[Line]
    tail: list[Line]
    chains: dict[int, list[Line]]  # by a hit's offset: all the hits of its exception chain

    @cached_property
    def first_to_end(self) -> str | None:
        """The rank that a launcher saw end first."""
        text = "\n".join(line.message for line in self.tail)
        failed = _FAILED_RANK.findall(text)[::-1]
        # Between two of its looks a survivor may end too, by an exception or an abort. It kills one that lingers.
        signals = ("-4", "-7", "-8", "-11", *(() if "forcefully exiting" in text else ("-9",)))
        ranks = [rank for rank, code in failed if code in signals] or [rank for rank, _ in failed]
        return next(iter(ranks or _FIRST_TO_END.findall(text)), None)

    def chain(self, hit: Line) -> list[Line]:
        return self.chains.get(hit.offset, [hit])


def pattern_of(hit: Line) -> Pattern:
    assert hit.pattern
    return hit.pattern


def gather(table: PatternTable, hits: list[Line], tail: list[Line], script: ScriptEnd | None) -> Matches:
    """Return the evidence in a scanned log. `script` is what bash reported when the script failed."""
    indexes = "".join(hit.message for hit in hits if hit.pattern is patterns.PACKAGE_INDEX)
    has_details = any(hit.message.startswith("E  ") for hit in hits)
    hits = [
        replace(hit, pattern=pattern)
        for hit in hits
        if hit.pattern is not patterns.PACKAGE_INDEX and (pattern := _reclassify(table, hit, has_details))
    ]
    hits = _explain_missing_packages(hits)
    chains = _chains(hits)
    hits = [
        replace(hit, pattern=_assign_blame(hit, chains[hit.offset], tail, indexes, script)) for hit in hits
    ]
    hits = [hit for hit in hits if hit.pattern is not patterns.TRANSFER_BROKE]
    return Matches(hits, tail, _chains(hits))


def _reclassify(table: PatternTable, hit: Line, has_details: bool) -> Pattern | None:
    """Return the pattern of what the line itself reports, or None if it reports nothing."""
    pattern, message = pattern_of(hit), hit.message
    if summary := _PYTEST_SUMMARY.match(message):
        message = summary["reason"] or ""
        if has_details or not (is_exception(message) or _ASSERTION.match(message)):
            return patterns.TEST_FAILED
        pattern = table.match(message.encode()) or patterns.EXCEPTION
    elif hit.is_source_code or hit.is_ignored:
        return None
    elif (job := _BASH_JOB_REPORT.match(message)) and pattern.blame == "infra":
        return table.match(job[0].encode())
    raised = bool(summary) or hit.is_raised
    exception = message if summary else hit.exception if raised or message.startswith("E ") else ""
    if _ASSERTION.match(exception):
        if pattern.cause == "numerics" or (raised and _ABOUT_NUMBERS.search(_QUOTED.sub("", message))):
            return patterns.WRONG_NUMBERS if pattern.cause == "numerics" else _NUMERIC_ASSERTION
        if pattern.blame == "test" and pattern.priority == Priority.CAUSE and not _QUOTED.search(message):
            return pattern
        return patterns.PROGRAMMING_ERROR if raised else None
    if pattern.from_site or (pattern.blame == "test" and pattern.cause != "out_of_memory"):
        return pattern
    if pattern.cause != "out_of_memory" and patterns.PROGRAMMING_ERROR in table.all_matches(message.encode()):
        return patterns.PROGRAMMING_ERROR
    stated = _HINT.sub("", _QUOTED.sub("", message) if _EXPECTATION.search(message) else message)
    if stated == message or (pattern.priority <= Priority.AMBIGUOUS and not _EXPECTATION.search(message)):
        return pattern
    prefix = b"" if summary else hit.text[: hit.text.find(message[:20].encode())]
    return table.match(prefix + stated.encode())


def _explain_missing_packages(hits: list[Line]) -> list[Line]:
    """Keep an unreachable index or a missing package, not both: pip and apt report the first as the second."""
    kept: list[Line] = []
    for hit in hits:
        if hit.pattern is patterns.INDEX_UNREACHABLE:
            rest = " ".join(hit.below[:8])
            if not re.search(
                r"from versions: none|unable to locate|no installation cand", rest, re.IGNORECASE
            ):
                continue
        elif hit.pattern is patterns.PACKAGE_NOT_FOUND:
            unreachable = [
                each
                for each in kept
                if pattern_of(each).cause == "network" and each.message in hit.above[:10]
            ]
            if unreachable and not re.search(r"from versions: \d", " ".join([hit.message, *hit.above[:1]])):
                hit = replace(hit, pattern=patterns.WRAPPER)
        kept.append(hit)
    return kept


def _chains(hits: list[Line]) -> dict[int, list[Line]]:
    """Group the hits that are one failure: an exception, its message's lines and the exceptions it led to."""
    chains: dict[int, list[Line]] = {}
    latest: dict[bytes, list[Line]] = {}
    for hit in hits:
        chain = latest.get(hit.writer, [])
        raised = [link for link in chain if link.is_raised]
        if hit.is_raised:
            # A traceback can also be part of a message, as when pytest or a launcher quotes a child's.
            joins = bool(raised) and (raised[-1].is_chained or raised[-1].message in hit.above[:1])
        else:
            joins = bool(raised) and hit.exception == raised[-1].message
        if not joins:
            chain = latest[hit.writer] = []
        chain.append(hit)
        chains[hit.offset] = chain
    return chains


def _assign_blame(
    hit: Line, chain: list[Line], tail: list[Line], indexes: str, script: ScriptEnd | None
) -> Pattern:
    """Return the line's pattern, with the blame that its context shows."""
    pattern = pattern_of(hit)
    if hit.is_raised and hit.is_chained and any(map(_PIPE_TO_CHILD.search, hit.frames[:3])):
        return patterns.WRAPPER  # the exception that follows says what became of the child
    if pattern is patterns.STORAGE_FAILED and any(map(_TERMINAL.search, hit.frames)):
        return patterns.EXCEPTION
    if pattern is patterns.DEVICE_IN_USE and _holder_is_own(hit, tail, script):
        return _OWN_PROCESS
    if pattern is patterns.CRASHED and any("(most recent call first)" in line for line in hit.below[:3]):
        return replace(pattern, blame="test")  # faulthandler shows the program's own stack
    if pattern.cause in ("hang", "network") and pattern.blame == "unclear" and _peer_finished(hit, tail):
        return replace(
            pattern, cause="hang" if pattern.cause == "hang" else "code", blame="test", retry=False
        )
    is_vague = pattern in (patterns.EXCEPTION, patterns.TRANSFER_BROKE) or pattern.cause == "hang"
    if is_vague and not pattern.from_site and _is_broken_transfer(hit, chain):
        return _SERVICE_DOWN
    timed_out = pattern.cause == "hang" and re.search(r"https?://|host='", hit.message)
    if pattern not in _CONNECTIONS and pattern is not patterns.NAME_SERVER_DOWN and not timed_out:
        return pattern
    endpoint = endpoint_of(hit, chain, indexes, script.command if script else "")
    if endpoint == "service":
        return _SERVICE_DOWN
    refused = endpoint is None and "refused" in hit.message.lower() and _is_http_client(hit, chain)
    # With no service named, an HTTP error comes from the server under test.
    return _OWN_SERVER if endpoint == "own" or refused or pattern is patterns.HTTP_STATUS else pattern


def _is_broken_transfer(hit: Line, chain: list[Line]) -> bool:
    """Return whether a line says that a transfer broke, and names a service or is raised by a client of one."""
    if not contains(patterns.TRANSFER_BROKE.regex, hit.message.encode()):
        return False
    if _HTTP_EXCEPTION.match(name := hit.message.removeprefix("E ").lstrip()):
        return endpoint_of(hit, chain, "", "") == "service"
    if endpoint := _named_in([hit.message], by_tool=False):
        return endpoint == "service"
    return hit.is_raised and bool(SERVICE_CLIENT.search(name.partition(":")[0]))


def _is_http_client(hit: Line, chain: list[Line]) -> bool:
    return any(re.search(r"urllib|http", line.message, re.IGNORECASE) for line in (hit, *chain))


def _peer_finished(hit: Line, tail: list[Line]) -> bool:
    """Return whether another rank had just finished, which leaves this one waiting by the program's mistake."""
    earlier = [line for line in tail if line.offset < hit.offset][-25:]
    for line in reversed(earlier):
        text = line.text[:200].decode(errors="replace").rstrip()
        if _RANK_FINISHED.search(text):
            return True
        if re.search(patterns.PROGRESS, text, re.IGNORECASE):
            break
    return False


def _holder_is_own(hit: Line, tail: list[Line], script: ScriptEnd | None) -> bool:
    """Return whether the process that holds the accelerator is one of the test's."""
    holder = re.search(r"in use by (?:process|pid)\D{0,12}(\d{1,10})", hit.message)
    if holder and script:
        return script.started(int(holder[1]))
    if any(map(_CHILD_PROCESS.search, hit.frames)):
        return True  # the parent took the device before it started this child
    if not holder:
        return False
    named = re.compile(rb"(?i)(pid|process)\W{0,3}%s\b" % holder[1].encode())
    return any(named.search(line.text) and b"in use" not in line.text for line in tail)


# "own": the test's own server. "service": a package index, git server, model hub or cloud API.
# "peer": another host of the workload, or an address that does not show what it is.
Endpoint = Literal["own", "service", "peer"]

_LOOPBACK = re.compile(r"\blocalhost\b|(?<![\w.])(127\.\d+\.\d+\.\d+|0\.0\.0\.0)\b|(?<![\w:])::1\b")
_ADDRESS = re.compile(
    r"""(?:\b(?:https?|git|ssh)://(?:[^/@\s]{1,200}@)?|host=\\?'|resolve\ (?:host:?\ |')|resolving\ '?|lookup\ (?=\S+\.)
        |connect(?:ion|ing)?\ to\ (?:host\ )?'?)
        (?P<host>[\w-]{1,63}(?:\.[\w-]{1,63}){0,8})(?:(?::|\\?',\ port=|\ port\ )(?P<port>\d+))?""",
    re.VERBOSE | re.IGNORECASE,
)
_LINK_TO_DOCS = re.compile(r"\b(see|check|visit|refer to|report)\b[^/]{0,60}https?://\S+", re.IGNORECASE)
_COLLECTIVE = re.compile(r"nccl|gloo|c10d|TCPStore|rendezvous|coordinat|megascale|/job:", re.IGNORECASE)
# Package tools and git talk only to services, on any host and port.
_PACKAGE_TOOL = re.compile(
    r"pip[./]_(vendor|internal)|after connection broken|could not fetch url|could not install packages|CondaHTTP"
    r"|failed to (fetch|download)\W+(http|`)|^\s*Err:\d|mirror sync|hash sum mismatch|while getting http"
    r"|^\s*(fatal: (unable to (access|connect)|early eof|the remote end)|error: rpc failed|fetch-pack: )",
    re.IGNORECASE,
)
SERVICE_CLIENT = re.compile(
    r"\b(gs|s3|hf)://|huggingface_hub|HfHub|on the Hub|google[./](api_core|cloud|auth|resumable_media)|gcsfs|botocore"
    r"|torch/hub\.py|tensorflow_datasets|(torchvision|-packages)/datasets/|^ServiceException|\(gcloud\.(?!compute\.(ssh|tpus))"
    r"|response from daemon|\bminio[./]|^wandb[.:]|\bazure[./](core|storage)|\bs3(fs|transfer)\b|\bAWS Error"
)
_HTTP_EXCEPTION = re.compile(r"(requests|urllib3?|httpx|httpcore|http|aiohttp|ssl)\.")
_FETCHING = re.compile(
    r"download|fetch|clon(e|ing)|connecting|curl|wget|^--\d|^(Get|Err):|copying|pulling", re.IGNORECASE
)
_FETCHED = re.compile(r"success|saved|\bdone\b|complete", re.IGNORECASE)


def endpoint_of(hit: Line, chain: Sequence[Line], indexes: str, command: str) -> Endpoint | None:
    """Return what the connection on this line was to, or None if the log does not say.

    `chain` is the line's exception chain, `indexes` is pip's list of indexes, and `command` is the one that failed.
    """
    if (
        _COLLECTIVE.search(hit.message)
        and not _PACKAGE_TOOL.search(hit.message)
        and "http" not in hit.message
    ):
        return "peer"
    messages = [hit.message, hit.exception, *(link.message for link in chain)]
    frames = [frame for line in (hit, *chain) for frame in line.frames if frame.lstrip().startswith("File ")]
    first = min([hit, *chain], key=lambda line: line.offset)
    earlier = (
        first.above[len(first.frames) + 1 :][:2] if first.frames and first.exception else first.above[:5]
    )
    earlier = list(takewhile(lambda line: not _FETCHED.search(line), earlier))
    by_tool = any(map(_PACKAGE_TOOL.search, [*messages, *frames]))
    # The nearest text that names an endpoint decides.
    for texts in (
        messages,
        [indexes] if by_tool else [],
        [line for line in hit.below[:4] if _PACKAGE_TOOL.search(line) or (by_tool and "://" in line)],
        [line for line in earlier if _FETCHING.search(line)],
        [command] if by_tool or _FETCHING.search(command) else [],
        [line for line in hit.below[:1] if _FETCHING.search(line) and not hit.is_raised],
    ):
        if found := _named_in(texts, by_tool):
            return found
    if by_tool and "HTTPConnection" in hit.message:
        return None  # pip's default index uses HTTPS, so this is one that the test chose and the log hides
    rest = [line for line in hit.below[:1] if hit.is_raised and line[0].isspace()]  # of its message
    return "service" if by_tool or any(map(SERVICE_CLIENT.search, [*messages, *frames, *rest])) else None


def _named_in(texts: Iterable[str], by_tool: bool) -> Endpoint | None:
    text = _LINK_TO_DOCS.sub("", "\n".join(texts))
    if _LOOPBACK.search(
        re.sub(r" on 127\S+:53\b", "", text)
    ):  # a name server on loopback is not the endpoint
        return "own"
    addresses = [
        found for found in _ADDRESS.finditer(text) if "." in found["host"] or "/" in found[0] or found["port"]
    ]
    if not addresses:
        return None
    return (
        "service" if by_tool or any(_is_public(each["host"], each["port"]) for each in addresses) else "peer"
    )


def _is_public(host: str, port: str | None) -> bool:
    """Return whether an address looks like a service: a full domain name on a standard port."""
    domain, _, suffix = host.rpartition(".")
    return (
        bool(domain)
        and suffix.isalpha()
        and suffix not in ("local", "svc")
        and port in (None, "22", "80", "443")
    )
