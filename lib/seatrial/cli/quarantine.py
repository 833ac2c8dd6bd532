"""`seatrial quarantine`."""

import datetime as dt

from seatrial import clock
from seatrial.cli import options, output
from seatrial.cli.embedded import site_of
from seatrial.cli.history import parse_date, read_history
from seatrial.site.model import Site
from seatrial.spec.errors import BadInput, InfraError, suggest
from seatrial.spec.names import pick
from seatrial.spec.text import one_line

MAX_DAYS = 366  # past this it is a mistyped year, or a test to delete
KNOWN_DAYS = 30


def quarantine(
    suite: str | None = None,
    glob: str | None = None,
    /,
    *,
    reason: str | None = None,
    until: str | None = None,
    owner: str | None = None,
    ticket: str | None = None,
    remove: bool = False,
    site: options.SiteRef = None,
    json: options.Json = False,
) -> None:
    """List the tests that do not turn their suite red, or add or remove some.

    Parameters
    ----------
    suite
        A suite's name.
    glob
        A test's id, or a glob, to add or remove.
    reason
        Why it is in quarantine.
    until
        The last night of the quarantine, as YYYY-MM-DD in UTC.
    owner
        Who is to end it.
    ticket
        Where its fix is tracked: a link or an id.
    remove
        End the quarantine of this glob.
    """
    today = clock.today()
    if not (suite and glob) and (reason or until or owner or ticket or remove or glob is not None):
        raise BadInput("name the tests, as in: seatrial quarantine SUITE 'GLOB'")
    if remove and (reason or until or owner or ticket):
        raise BadInput("--remove takes only the suite and the glob; leave the other options out")
    opened = site_of(site)
    from seatrial.records import quarantine as store

    if suite and glob and remove:
        entries = {entry.glob: entry for entry in store.read(opened, suite)}
        if glob not in entries:
            fix = suggest(glob, entries) if entries else f"see `{opened.command('quarantine')}`"
            raise BadInput(f"{suite} has no quarantine of {glob!r}; {fix}")
        store.remove(opened, entries[glob])
    elif suite and glob:
        if not (reason and reason.strip() and until):
            raise BadInput("a quarantine has a reason and an end; add --reason TEXT --until YYYY-MM-DD")
        last = _last_night(until, today)
        exact = _is_known_id(opened, suite, glob)
        entry = store.Quarantine(suite=suite, glob=glob, reason=one_line(reason), until=last, exact=exact)
        entry.owner, entry.ticket = one_line(owner or "") or None, one_line(ticket or "") or None
        store.add(opened, entry)
    damaged: list[str] = []
    listed, hidden = store.read(opened, suite, damaged), {"exact", "site"}
    output.warn(*damaged)
    if json:
        output.print_json(
            [
                each.model_dump(mode="json", exclude=hidden, exclude_none=True)
                | {"expired": each.until < today}
                for each in listed
            ]
        )
    elif listed:
        output.print_table(
            [
                each.model_dump(exclude=hidden)
                | {"until": f"{each.until}{' (expired)' * (each.until < today)}"}
                for each in listed
            ]
        )
    else:
        print(one_line(f"Nothing{f' of {suite}' if suite else ''} is in quarantine."))


def _last_night(until: str, today: dt.date) -> dt.date:
    last = parse_date(until)
    if not 0 <= (last - today).days <= MAX_DAYS:
        raise BadInput(f"--until {last} is past or too far; give a date within {MAX_DAYS} days from {today}")
    return last


def _is_known_id(site: Site, suite: str, glob: str) -> bool:
    """Say whether the glob is a test's id. One that picks nothing only gets a warning, as the test may be new."""
    try:
        ids = {result.id for result in read_history(site, None, suite, KNOWN_DAYS)}
    except (BadInput, InfraError) as error:
        output.warn(str(error))
        return False
    if not pick(glob, ids):
        hint = f"; {suggest(glob, ids)}" if ids else ""
        output.warn(f"{glob!r} matches no test that {suite} has run in {KNOWN_DAYS} days{hint}")
    return glob in ids
