from hypothesis import given, settings
from hypothesis import strategies as st

from seatrial.backends.kubernetes.logs import GAP, LogDecoder


def stamped(milliseconds, text):
    return b"2026-01-01T00:00:%02d.%03d000000Z %s" % (*divmod(milliseconds, 1000), text)


def served(log, since):
    second = int(since[17:19]) if since else 0
    return b"".join(stamped(at, text) for at, text in log if at >= second * 1000)


@st.composite
def logs(draw):
    """Times are often equal, and sometimes a little out of order. The last line may be unfinished."""
    texts = st.sampled_from([b"same", b"", b"\xff\r", b"x" * 80, stamped(5, b"a line that looks stamped")])
    log, clock = [], 2000
    for _ in range(draw(st.integers(1, 12))):
        clock += draw(st.sampled_from([0, 0, 1, 900, 2500]))
        log.append((clock - draw(st.sampled_from([0, 0, 2])), draw(texts) + b"\n"))
    return log + draw(st.sampled_from([[], [(clock, b"unfinished")]]))


@settings(max_examples=200)
@given(
    logs(),
    st.lists(st.integers(0, 500), max_size=6),
    st.integers(1, 90) | st.integers(90, 900),
    st.booleans(),
)
def test_any_cuts_give_each_byte_once(log, cuts, chunk, in_another_process):
    lines, cursor, got = LogDecoder(), None, b""
    for cut in [*cuts, None]:
        lines = LogDecoder(cursor) if in_another_process else lines
        lines.restart()
        reply = served(log, lines.since)[:cut]
        for start in range(0, len(reply), chunk):
            if data := lines.feed(reply[start : start + chunk]):
                got, cursor = got + data, lines.cursor
    assert got == b"".join(text for _, text in log)
    assert not lines.end() and not lines.has_gap


def test_a_gap_is_marked_on_a_line_of_its_own():
    lines = LogDecoder()
    assert lines.feed(stamped(1000, b"half a li")) == b"half a li"
    assert LogDecoder(lines.cursor).feed(stamped(9000, b"later\n")) == b"\n" + GAP + b"later\n"


def test_only_a_rotation_while_away_counts_as_a_gap_and_it_is_remembered():
    lines = LogDecoder()
    lines.feed(stamped(1000, b"one\n"))
    away = LogDecoder(lines.cursor)
    lines.restart()
    assert (lines.end(), away.end(), LogDecoder(away.cursor).end()) == (b"", GAP, b"")
    lines.feed(stamped(9000, b"two\n"))
    assert (LogDecoder(lines.cursor).has_gap, LogDecoder(away.cursor).has_gap) == (False, True)


def test_a_reply_may_begin_within_an_older_long_line():
    lines = LogDecoder()
    lines.feed(ours := stamped(5000, b"one\n"))
    lines.restart()
    assert lines.feed(b"x" * 99) + lines.feed(b"\n" + ours + stamped(5001, b"two\n")) == b"two\n"
    assert not lines.node_error


def test_a_nodes_own_error_is_not_output():
    lines = LogDecoder()
    assert (
        lines.feed(stamped(1000, b"ours\n") + b"unable to retrieve container logs for containerd://1")
        == b"ours\n"
    )
    assert lines.node_error.startswith("unable to retrieve")


def test_times_in_another_zone_and_with_fewer_digits():
    lines = LogDecoder()
    assert lines.feed(b"2026-01-01T02:00:05.5+02:00 one\n") == b"one\n"
    assert (lines.at.isoformat(), lines.since) == ("2026-01-01T00:00:05.500000+00:00", "2026-01-01T00:00:05Z")
