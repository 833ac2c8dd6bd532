"""Write the morning's report from a site's history. This blocks."""

import datetime as dt
import html

from seatrial import storage
from seatrial.report.markdown import summary, worst_first
from seatrial.site.block import Site


def write_report(site: Site, path_or_url: str, days: int = 30) -> str:
    """Gives a summary of one line."""
    results = site.open_history().read(since=dt.datetime.now(dt.UTC).date() - dt.timedelta(days))
    latest = worst_first(list({(r.suite, r.id): r for r in results if not r.trial}.values()))
    lines = "\n".join(f"{r.verdict} {r.suite}/{r.id}: {r.headline}" for r in latest)
    storage.write(path_or_url, f"<!doctype html><meta charset=utf-8><pre>{html.escape(lines)}</pre>".encode())
    return summary(latest)
