"""Fill the page. Users' text reaches it by Jinja's escaping, or as JSON that the script shows as text."""

import base64
import datetime as dt
import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from importlib.resources import files
from typing import Any

import jinja2

from seatrial import clock
from seatrial.judge import incidents
from seatrial.records.logs import browser_link
from seatrial.report import markdown, text
from seatrial.report.page.charts import Curve, Trend
from seatrial.report.page.rows import NEW, NO_TEAM, SECTIONS, Row, days_between
from seatrial.site.model import Site
from seatrial.spec.result import Result
from seatrial.spec.text import one_line, printable

# The first tests have more room for their text, which keeps the page small on a night when all fail.
TESTS_IN_FULL = 150
RECENT_NIGHTS = 14  # for which a change of level moves a test to its own section
_MARKS = {"flaky": "k", "suspect": "u"}  # a verdict's is its first letter


def summary(rows: Sequence[Row], absent: Sequence[object]) -> str:
    """Return one line. Its first part, up to a semicolon, is the page's heading."""
    missed = [f"{text.count(len(absent), 'suite')} did not run"] * bool(absent)
    new = sum(row.section == NEW for row in rows)
    none = "no new failures" if rows else "no results"
    line = "; ".join([text.count(new, "new failure"), *missed] if new else [*missed, none]).capitalize()
    recent = [row.latest for row in rows if row.is_current]
    line += f"; {markdown.summary(recent)}" if recent else ""
    not_run = sum(bool(row.not_run) for row in rows)
    line += f"; {not_run} not run" if not_run else ""
    return line + (f"; {old} with no recent result" if (old := len(rows) - len(recent) - not_run) else "")


def render(
    site: Site,
    hours: Mapping[str, Any],
    rows: Sequence[Row],
    curves: Mapping[int, list[Curve]],
    advice: Sequence[tuple[str, str, str, str]],
    absent: Sequence[tuple[str, str]],
) -> str:
    """Return the page. `curves` go by a row's index. Advice and absent suites each begin with their team."""
    days = {date for row in rows for date in row.verdicts}
    dates = days_between(min(days), max(days)) if days else []
    tests = [_test(site, row, dates, curves.get(n, []), n < TESTS_IN_FULL) for n, row in enumerate(rows)]
    tests.sort(key=lambda test: SECTIONS.index(test["section"]))
    teams = {row.latest.team or NO_TEAM for row in rows} | {*hours["by_team"]} | {team for team, _ in absent}
    summaries = {"": summary(rows, absent)}
    for team in sorted(teams):
        own = [row for row in rows if (row.latest.team or NO_TEAM) == team]
        summaries[one_line(team)] = summary(own, [each for each in absent if each[0] == team])
    data = {"dates": [date.isoformat() for date in dates], "tests": tests, "summaries": summaries}
    script, found = _file("page.js"), incidents.find(row.latest for row in rows if row.is_current)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["line"] = one_line
    return environment.from_string(_file("page.html")).render(
        site=site.name,
        summaries=summaries,
        absent=absent,
        dates=dates,
        written=clock.now(),
        incidents=[(hit[0].team or NO_TEAM, *incidents.describe(hit)) for hit in found],
        advice=advice,
        hours=hours,
        style=_file("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # Without a "<", nothing in it can end the element that holds it.
        data=json.dumps(data, separators=(",", ":"), ensure_ascii=False).replace("<", "\\u003c"),
    )


def _file(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def _test(site: Site, row: Row, dates: list[dt.date], curves: list[Curve], in_full: bool) -> dict[str, Any]:
    latest = row.latest
    marks = {date: _MARKS.get(verdict, verdict[0]) for date, verdict in row.verdicts.items()}
    drawn = [_shifted(trend, (min(row.verdicts) - dates[0]).days, len(dates)) for trend in row.trends]
    moved = any(at >= len(dates) - RECENT_NIGHTS for trend in drawn for at, _, _ in trend.changes)
    return _result(site, latest, in_full) | {
        "id": one_line(latest.id),
        "suite": one_line(latest.suite),
        "team": one_line(latest.team or NO_TEAM),
        "section": "Passing, but a metric moved" if moved and row.section == "Passing" else row.section,
        "flaky": latest.flaky,
        "flakyLately": row.is_flaky,
        "since": row.since and row.since.isoformat(),
        "lastPass": row.last_pass and row.last_pass.isoformat(),
        "notRun": row.not_run and one_line(row.not_run, 500 if in_full else 160),
        "lastFailure": row.last_failure and _result(site, row.last_failure, in_full),
        "nights": "".join(marks.get(date, "-") for date in dates),
        "curves": [asdict(curve) for curve in curves],
        "trends": [vars(trend) for trend in drawn],
    }


def _result(site: Site, result: Result, in_full: bool) -> dict[str, Any]:
    link = result.subflow_link or result.link or ""
    width, lines = (500, 6) if in_full else (160, 2)
    notes = [c.message for c in result.checks if not c.passed and c.message not in result.headline]
    notes += [*text.doubts(result), *result.warnings]
    facts = [
        result.accelerator and result.accelerator + (f" x {result.replicas}" if result.replicas > 1 else ""),
        text.duration(result.duration),
        result.attempts > 1 and f"{result.attempts} attempts",
        result.owner and f"owner: {result.owner}",
        result.quarantine is not None and f"in quarantine: {result.quarantine}",
    ]
    stacks = result.stacks[: None if in_full else 1]
    return {
        "date": result.date.isoformat(),
        "verdict": result.verdict,
        "blame": result.blame,
        "cause": result.cause,
        "headline": one_line(result.headline, width),
        "changes": [one_line(line, width) for line in result.changes[:lines]],
        "notes": [one_line(line, width) for line in notes[:lines]],
        "facts": [one_line(fact, 1000) for fact in facts if fact],  # in full, as the search reads them
        "excerpt": _cut(printable(result.excerpt), 4000 if in_full else 300),
        "stacks": [one_line(line, 1000 if in_full else 200) for line in stacks],
        "newLines": [one_line(line, 200) for line in result.new_lines[: None if in_full else 2]],
        "prefect": link if re.fullmatch(r"https?://[!-~]+", link) else None,
        "log": browser_link(result.log) if result.log else None,
        "commands": [(purpose, printable(command)) for purpose, command in _commands(site, result)],
    }


def _shifted(trend: Trend, start: int, count: int) -> Trend:
    """Place a trend among the page's `count` dates, from the index `start`."""
    values = [*[None] * start, *trend.values, *[None] * (count - start - len(trend.values))]
    return replace(trend, values=values, changes=[(at + start, old, new) for at, old, new in trend.changes])


def _cut(excerpt: str, limit: int) -> str:
    return excerpt if len(excerpt) <= limit else f"{excerpt[: limit // 2]}\n…\n{excerpt[-limit // 2 :]}"


def _commands(site: Site, result: Result) -> Iterator[tuple[str, str]]:
    """Yield what to type, each after what it is for."""
    if result.log:
        run = result.run_id[:8] if result.trial or result.label else None  # another may stand for the night
        yield "Whole log", site.command("logs", result.id, suite=result.suite, date=result.date, run=run)
    if result.link and result.embedded:
        yield "For the link to Prefect, first start", "seatrial ui"
    if not result.trial and any(check.regressed and not check.passed for check in result.checks):
        yield "If this level is meant", site.command("accept", result.id, suite=result.suite)
