"""Results as Markdown, for a pull request and for Prefect's UI."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from seatrial.history.nights import is_red
from seatrial.report import text
from seatrial.site.model import Site
from seatrial.spec.result import Result, Verdict
from seatrial.spec.text import one_line

MAX_ROWS = 500
_MARKUP = re.compile(r"[`*<\[~&\\|@]|\b_|_\b|https?://|www\.|^[-+#>]|^\d+[.)]( |$)", re.IGNORECASE)
_WORST_FIRST: tuple[Verdict, ...] = ("failed", "error", "cancelled", "skipped", "passed")


def worst_first(results: Sequence[Result]) -> list[Result]:
    return sorted(results, key=lambda result: (not is_red(result), _WORST_FIRST.index(result.verdict)))


def summary(results: Sequence[Result]) -> str:
    """Return the counts of verdicts, such as "2 failed, 1 skipped, 27 passed"."""
    counts = Counter(
        "paused" if r.paused else r.verdict if r.passed or is_red(r) else "quarantined" for r in results
    )
    words = (*_WORST_FIRST[:-1], "paused", "quarantined", "passed")
    return ", ".join(f"{counts[word]} {word}" for word in words if counts[word]) or "no tests"


def results_artifact(site: Site, results: Sequence[Result]) -> tuple[str, str]:
    """Return the description and the text of a run's results in Prefect's UI, where a table's cells would not wrap."""
    ordered, lines = worst_first(results), []
    for result in ordered[:MAX_ROWS]:
        lines.append(f"- **{text.verdict(result)}** {literal(result.id)}: {literal(result.headline)}\n")
        if result.kept_until:
            or_until = f", or until {_code(result.release)}" if result.release else ""
            lines.append(f"  - Its hardware is kept until {result.kept_until:%Y-%m-%d %H:%M} UTC{or_until}\n")
    if rest := ordered[MAX_ROWS:]:
        lines.append(f"\nAnd {summary(rest)}: see {_code(site.command('history'))}.\n")
    kept = sum(bool(result.kept_until) for result in results)
    return summary(results) + f"; hardware is kept for {text.count(kept, 'test')}" * bool(kept), "".join(
        lines
    )


def literal(value: str) -> str:
    """Put text that could be markup in a code span, where Markdown makes no link, image or HTML of it."""
    return _code(line) if _MARKUP.search(line := one_line(value)) else line


def _code(line: str) -> str:
    fence = "`" * (max(map(len, re.findall("`+", line)), default=0) + 1)
    return f"{fence} {line} {fence}" if "`" in line else f"`{line}`"


def summary_page(results: Sequence[Result]) -> str:
    """Return what a pull request shows of a run: a table for each suite."""
    parts = []
    for suite in dict.fromkeys(result.suite for result in results):
        own = [result for result in results if result.suite == suite]
        rows = [
            {
                "test": r.id,
                "verdict": text.verdict(r),
                "base": r.against.verdict if r.against else "",
                "headline": r.headline,
            }
            for r in worst_first(own)
        ]
        parts.append(f"### {literal(suite)}: {summary(own)}\n\n{table(rows)}")
    return "\n".join(parts) or "No selected test is red.\n"


def table(rows: Sequence[Mapping[str, str]]) -> str:
    """Return a table of plain texts, without its empty columns. A bar would end a cell even in a code span."""
    names = [name for name in rows[0] if any(row[name] for row in rows)]
    cells = [[literal(row[name].replace("|", "¦")) for name in names] for row in rows[:MAX_ROWS]]
    lines = [f"| {' | '.join(line)} |\n" for line in [names, ["---"] * len(names), *cells]]
    return "".join(lines) + f"\nAnd {len(rows) - MAX_ROWS} more.\n" * (len(rows) > MAX_ROWS)
