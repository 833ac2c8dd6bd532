"""Fill the page. Users' text reaches it by Jinja's escaping, or as JSON that the script shows as text."""

import base64
import datetime as dt
import hashlib
import json
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from importlib.resources import files
from typing import Any

import jinja2

from seatrial import clock
from seatrial.records.logs import browser_link
from seatrial.report import markdown, text
from seatrial.report.page.charts import Curve, Trend
from seatrial.report.page.hours import Hours, by_chip
from seatrial.report.page.rows import NO_TEAM, SECTIONS, Row, days_between
from seatrial.spec.result import Result
from seatrial.spec.text import one_line, printable

# The first tests have more room for their text, which keeps the page small on a night when all fail.
TESTS_IN_FULL = 150
RECENT_NIGHTS = 14  # for which a change of level moves a test to its own section
EMBEDDED_UI = "http://127.0.0.1:4200/"  # nothing answers there until someone starts it
_MARKS = {"passed": "p", "failed": "f", "error": "e", "skipped": "s", "cancelled": "c", "flaky": "k"}


def summary(rows: Sequence[Row], absent: Sequence[object]) -> str:
    missed = f"{text.count(len(absent), 'suite')} did not run; " if absent else ""
    if not rows:
        return f"{missed}no results".capitalize()
    new = sum(row.section == "New failures" for row in rows)
    recent = [row.latest for row in rows if row.is_current]
    line = f"{missed}{text.count(new, 'new failure') if new else 'no new failures'}".capitalize()
    line += f"; {markdown.summary(recent)}" if recent else ""
    if quarantined := sum(row.section == "In quarantine" for row in rows):
        line += f" ({quarantined} in quarantine)"
    not_run = sum(bool(row.not_run) for row in rows)
    line += f"; {not_run} not run" if not_run else ""
    return line + (f"; {old} with no recent result" if (old := len(rows) - len(recent) - not_run) else "")


def render(
    site: str,
    hours: Mapping[tuple[str, str], Hours],
    rows: Sequence[Row],
    curves: Mapping[int, list[Curve]],
    incidents: Sequence[str],
    advice: Sequence[tuple[str, str, str]],
    absent: Sequence[tuple[str, str]],
) -> str:
    """Return the page. `curves` go by a row's index. Advice and absent suites each begin with their team."""
    days = {date for row in rows for date in row.verdicts}
    dates = days_between(min(days), max(days)) if days else []
    tests = [_test(row, dates, curves.get(n, []), n < TESTS_IN_FULL) for n, row in enumerate(rows)]
    tests.sort(key=lambda test: SECTIONS.index(test["section"]))
    data = {"dates": [date.isoformat() for date in dates], "tests": tests}
    script = _file("page.js")
    hours = {(one_line(team), chip): used for (team, chip), used in sorted(hours.items())}
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.from_string(_file("page.html")).render(
        site=site,
        summary=summary(rows, absent),
        absent=[(one_line(team), one_line(line, 600)) for team, line in absent],
        dates=dates,
        written=clock.now(),
        teams=sorted(
            {test["team"] for test in tests}
            | {team for team, _ in hours}
            | {one_line(team) for team, _ in absent}
        ),
        incidents=[one_line(line) for line in incidents],
        advice=[[one_line(part) for part in piece] for piece in advice],
        hours=hours,
        hours_by_chip=by_chip(hours),
        style=_file("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # Without a "<", nothing in it can end the element that holds it.
        data=json.dumps(data, separators=(",", ":"), ensure_ascii=False).replace("<", "\\u003c"),
    )


def _file(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def _test(row: Row, dates: list[dt.date], curves: list[Curve], in_full: bool) -> dict[str, Any]:
    latest, failure = row.latest, row.last_failure
    link = latest.link if latest.link and re.fullmatch(r"https?://[!-~]+", latest.link) else ""
    width, lines = (500, 6) if in_full else (160, 2)
    marks = {date: _MARKS[verdict] for date, verdict in row.verdicts.items()}
    checks = [check.message for check in latest.checks if not check.passed]
    notes = [message for message in checks if message not in latest.headline]
    notes += [*text.doubts(latest), *latest.warnings]
    facts = [
        latest.accelerator and latest.accelerator + (f" x {latest.replicas}" if latest.replicas > 1 else ""),
        text.duration(latest.duration),
        latest.attempts > 1 and f"{latest.attempts} attempts",
        latest.owner and f"owner: {latest.owner}",
        latest.quarantine is not None and f"in quarantine: {latest.quarantine}",
    ]
    drawn = [_shifted(trend, (min(row.verdicts) - dates[0]).days, len(dates)) for trend in row.trends]
    moved = any(at >= len(dates) - RECENT_NIGHTS for trend in drawn for at, _, _ in trend.changes)
    return {
        "id": one_line(latest.id),
        "suite": one_line(latest.suite),
        "team": one_line(latest.team or NO_TEAM),
        "section": "Passing, but a metric moved" if moved and row.section == "Passing" else row.section,
        "date": latest.date.isoformat(),
        "verdict": latest.verdict,
        "flaky": latest.flaky,
        "flakyLately": row.is_flaky,
        "blame": latest.blame,
        "cause": latest.cause,
        "since": row.since and row.since.isoformat(),
        "lastPass": row.last_pass and row.last_pass.isoformat(),
        "headline": one_line(latest.headline, width),
        "changes": [one_line(line, width) for line in latest.changes[:lines]],
        "notes": [one_line(line, width) for line in notes[:lines]],
        "facts": [one_line(fact, width) for fact in facts if fact],
        "excerpt": _cut(printable(latest.excerpt), 4000 if in_full else 300),
        "stacks": [
            one_line(line, 1000 if in_full else 200) for line in latest.stacks[: None if in_full else 1]
        ],
        "newLines": [one_line(line, 200) for line in latest.new_lines[: None if in_full else 2]],
        "prefect": link if link and not link.startswith(EMBEDDED_UI) else None,
        "log": browser_link(latest.log) if latest.log else None,
        "commands": _commands(latest, link),
        "owner": one_line(latest.owner or ""),
        "notRun": row.not_run and one_line(row.not_run, width),
        "lastFailure": failure
        and {"date": failure.date.isoformat(), "headline": one_line(failure.headline, width)},
        "nights": "".join(marks.get(date, "-") for date in dates),
        "curves": [asdict(curve) for curve in curves],
        "trends": [vars(trend) for trend in drawn],
    }


def _shifted(trend: Trend, start: int, count: int) -> Trend:
    """Place a trend among the page's `count` dates, from the index `start`."""
    values = [*[None] * start, *trend.values, *[None] * (count - start - len(trend.values))]
    return replace(trend, values=values, changes=[(at + start, old, new) for at, old, new in trend.changes])


def _cut(excerpt: str, limit: int) -> str:
    return excerpt if len(excerpt) <= limit else f"{excerpt[: limit // 2]}\n…\n{excerpt[-limit // 2 :]}"


def _commands(result: Result, link: str) -> list[tuple[str, str]]:
    """Return what to type, each with what it is for, where no link would work."""
    commands = []
    if result.log:
        site = [] if result.site in ("", "embedded") else ["--site", result.site]
        words = ["seatrial", "logs", "--suite", result.suite, "--date", str(result.date), *site]
        commands.append(("Whole log", shlex.join([*words, *["--"] * result.id.startswith("-"), result.id])))
    if link.startswith(EMBEDDED_UI):
        commands.append((f"Prefect, at /{link.removeprefix(EMBEDDED_UI)}", "seatrial ui"))
    return [(one_line(purpose), printable(command)) for purpose, command in commands]
