"""Notify teams of what has changed, once, in a message that fits the service behind a Prefect block.

What has been sent is kept under the site's output.
"""

import asyncio
import datetime as dt
import html
import re
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence

import httpx
from prefect.blocks.abstract import NotificationBlock
from pydantic import BaseModel

from seatrial import clock, storage
from seatrial.history.nights import is_suspect
from seatrial.judge import incidents
from seatrial.records import paths
from seatrial.report.markdown import literal
from seatrial.report.text import count
from seatrial.site.model import Site
from seatrial.spec.errors import InfraError
from seatrial.spec.names import file_name
from seatrial.spec.result import Result
from seatrial.spec.text import one_line
from seatrial.storage.store import Store

SEND_SECONDS = 60
FAILING, BLOCKED, RECOVERED, LEAKED = "Newly failing", "Could not run", "Recovered", "Not deleted"
_SAVING = threading.Lock()


class NotifiedState(BaseModel):
    """The state of a test in the last notification of its team."""

    date: dt.date
    failing: bool = False
    blocked: bool = False  # by the infrastructure, which does not make a failure new again


class SentNotifications(BaseModel):
    """The notifications that were sent for a suite. This is a stored format."""

    team: str | None = None
    tests: dict[str, NotifiedState] = {}


async def of_suite(
    site: Site, team: str | None, results: Sequence[Result], leaks: Sequence[str] = ()
) -> None:
    """Send one message for a run, if anything has changed. What could not be sent is sent by the next run."""
    results = [result for result in results if not result.trial]
    if not (site.notify and results):
        return
    suite = results[0].suite
    notifications, states = _notifications(await asyncio.to_thread(_read_sent, site, suite), results)
    leaks = [name for name in leaks if not await _was_sent(site, stuck(name))]
    sections = {
        FAILING: [_failure(result) for result in notifications[FAILING]],
        BLOCKED: _faults(notifications[BLOCKED], results),
        RECOVERED: [plain(result.id) for result in notifications[RECOVERED]],
        LEAKED: [f"{plain(name)} may still hold hardware; the janitor will try again" for name in leaks],
    }
    counts = {heading: len(leaks if heading == LEAKED else notifications[heading]) for heading in sections}
    if any(counts.values()) and (name := _block_for(site, team)):
        block = await site.load_notifier(name)
        if pages(block):  # a recovery must wake nobody
            del sections[RECOVERED], counts[RECOVERED]
        if totals := ", ".join(f"{number} {heading.lower()}" for heading, number in counts.items() if number):
            await _send(block, name, f"{suite}, {results[0].date}: {totals}", sections)
    await asyncio.to_thread(_save_sent, site, suite, team, states)
    for name in leaks:
        await _mark_sent(site, stuck(name))


async def once(site: Site, team: str | None, subject: str, lines: Mapping[str, str]) -> None:
    """Send the lines whose keys have not been sent before."""
    if not (name := _block_for(site, team)):
        return
    if new := {key: line for key, line in lines.items() if not await _was_sent(site, key)}:
        await _send(await site.load_notifier(name), name, subject, {"": list(map(plain, new.values()))})
    for key in new:
        await _mark_sent(site, key)


async def forget(site: Site, key: str) -> None:
    """Forget that a key was sent, so that the next time it happens is sent again."""
    if await _was_sent(site, key):
        await asyncio.to_thread(storage.remove, paths.notified_event(site.output_root, site.name, key))


async def team_of(site: Site, suite: str) -> str | None:
    """Return the team of a suite, as of its latest run."""
    return (await asyncio.to_thread(_read_sent, site, suite)).team


def stuck(workload_name: str) -> str:
    """Return the key of a failed delete, which a run and the janitor may both meet."""
    return f"stuck-{workload_name}"


def plain(text: str) -> str:
    """Escape text: Slack reads mentions even in a code span, and a custom webhook fills in {{its secrets}}."""
    text = re.sub(r"<(?=[^\s=])", "\N{SINGLE LEFT-POINTING ANGLE QUOTATION MARK}", one_line(text))
    return literal(re.sub(r"@|\{(?=\{)", "\\g<0>\N{ZERO WIDTH SPACE}", text.replace("`", "'")))


def _notifications(
    sent: SentNotifications, results: Sequence[Result]
) -> tuple[dict[str, list[Result]], dict[str, NotifiedState]]:
    """Return the results to send, by heading, and the states to store once they are sent."""
    notifications, states = defaultdict(list), {}
    tomorrow = clock.today() + dt.timedelta(1)
    for result in results:
        before = sent.tests.get(result.id) or NotifiedState(date=result.date)
        # A mistyped date far ahead must not make every later night look old.
        outdated = result.date < before.date <= tomorrow
        if outdated or is_suspect(result) or result.verdict in ("skipped", "cancelled"):
            continue
        now = NotifiedState(date=result.date)
        if result.quarantine is None:
            now.blocked = result.verdict == "error"
            now.failing = before.failing if now.blocked else not result.passed
            if now.failing and not before.failing:
                notifications[FAILING].append(result)
            elif now.blocked and not before.blocked:
                notifications[BLOCKED].append(result)
            elif result.passed and (before.failing or before.blocked):
                notifications[RECOVERED].append(result)
        states[result.id] = now
    return notifications, states


def _failure(result: Result) -> str:
    lines = [f"{plain(result.id)} ({result.cause}, blame: {result.blame}): {plain(result.headline)}"]
    if result.changes:
        lines.append(
            plain("; ".join([result.changes[0][:1].upper() + result.changes[0][1:], *result.changes[1:]]))
        )
    if link := result.subflow_link or result.link:
        lines.append(one_line(link))
    return "\n  ".join(lines)


def _faults(new: Sequence[Result], results: Sequence[Result]) -> list[str]:
    """Describe new errors. An incident counts all the tests that it hit, those in quarantine too."""
    ids = {result.id for result in new}
    hit = [result for tests in incidents.find(results) if ids & {r.id for r in tests} for result in tests]
    alone = ids - {result.id for result in hit}
    return [*map(plain, incidents.describe(hit)), *(_failure(result) for result in new if result.id in alone)]


def _block_for(site: Site, team: str | None) -> str | None:
    return site.notify.get(team or "*") or site.notify.get("*")


async def _send(
    block: NotificationBlock, name: str, subject: str, sections: Mapping[str, Sequence[str]]
) -> None:
    """Send a message. A block's own errors quote its URL, which is a secret, so they are not passed on."""
    body = body_for(block, subject, sections)
    try:
        async with asyncio.timeout(SEND_SECONDS):
            with block.raise_on_failure():
                await block.notify(body, subject)
    except Exception as error:
        refused = isinstance(error, httpx.HTTPStatusError) and f"HTTP {error.response.status_code}"
        why = refused or type(error).__name__
        raise InfraError(f"the block {name!r} did not send ({why}); check its address") from None


def _store(site: Site) -> Store[SentNotifications]:
    return Store(f"{site.output_root}records/told/{site.name}/suites/", SentNotifications)


def _read_sent(site: Site, suite: str) -> SentNotifications:
    return _store(site).get(file_name(suite)) or SentNotifications()


def _save_sent(site: Site, suite: str, team: str | None, states: dict[str, NotifiedState]) -> None:
    """Store the states. The file is read again, since another run may have ended in the meantime."""
    with _SAVING:
        tests = _read_sent(site, suite).tests | states
        _store(site).put(file_name(suite), SentNotifications(team=team, tests=tests))


async def _was_sent(site: Site, key: str) -> bool:
    url = paths.notified_event(site.output_root, site.name, key)
    return await asyncio.to_thread(storage.read, url) is not None


async def _mark_sent(site: Site, key: str) -> None:
    url = paths.notified_event(site.output_root, site.name, key)
    await asyncio.to_thread(storage.write, url, key.encode())


MAX_ENTRIES = 10  # under each heading: a chat is no place for a list of 300
# These open an incident for every message.
_PAGERS = {"pager-duty-webhook", "opsgenie-webhook"}
# The most that a service takes in one message, subject included, in UTF-16 units.
_LIMITS = {"discord-webhook": 2000, "twilio-sms": 1600, "mattermost-webhook": 4000}
_USUAL_LIMIT = 8000  # Teams takes 28 KB, and a character may take several bytes


def pages(block: NotificationBlock) -> bool:
    """Return whether any message through this block alerts someone."""
    return block.get_block_type_slug() in _PAGERS


def body_for(block: NotificationBlock, subject: str, sections: Mapping[str, Sequence[str]]) -> str:
    """Return the entries under their headings, with as many of them as the service takes."""
    kind = block.get_block_type_slug()
    shown = {heading: min(len(entries), MAX_ENTRIES) for heading, entries in sections.items() if entries}
    while True:
        body = "\n\n".join(_section(heading, sections[heading], number) for heading, number in shown.items())
        length = len(f"{subject}\r\n{body}".encode("utf-16-le")) // 2
        if length <= _LIMITS.get(kind, _USUAL_LIMIT) or not any(shown.values()):
            break
        shown[max(reversed(shown), key=shown.__getitem__)] -= 1
    if kind == "sendgrid-email":  # it is sent as text/html
        return f'<div style="white-space: pre-wrap">{html.escape(body)}</div>'.replace("\n", "<br>")
    if kind == "pager-duty-webhook":  # Prefect passes it through a URL, and escapes only its spaces
        return body.replace("%", "%25")
    return body


def _section(heading: str, entries: Sequence[str], shown: int) -> str:
    rest = [f"and {count(len(entries) - shown, 'other')}"] if len(entries) > shown else []
    listed = "\n".join(f"- {entry}" for entry in [*entries[:shown], *rest])
    return f"{heading}:\n{listed}" if heading else listed
