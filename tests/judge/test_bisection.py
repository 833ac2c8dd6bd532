import datetime as dt

import pytest

from seatrial.judge.bisection import Search


def day(number):
    return dt.date(2026, 1, 1) + dt.timedelta(number)


def searched(planted, skipped=()):
    search = Search(day(0), day(30))
    while next := search.next_day():
        assert next not in search.marks
        search.marks[next] = "skipped" if next in skipped else "bad" if next >= day(planted) else "good"
    return search


def test_every_day_of_thirty_is_found_in_seven_runs():
    for planted in range(1, 31):
        search = searched(planted)
        assert (search.suspects, search.wrong_end) == ([day(planted)], None)
        assert list(search.marks)[:2] == [day(30), day(0)]
        assert len(search.marks) <= 7


def test_skipped_days_widen_the_answer_only_when_they_touch_it():
    skipped = [day(14), day(15), day(16)]
    for planted in range(1, 31):
        expected = [*skipped, day(17)] if 14 <= planted <= 17 else [day(planted)]
        assert searched(planted, skipped).suspects == expected


@pytest.mark.parametrize(
    ("planted", "skipped", "end", "runs"), [(31, [], 30, 1), (0, [], 0, 2), (9, [0], 0, 2)]
)
def test_an_end_that_does_not_reproduce_stops_it(planted, skipped, end, runs):
    search = searched(planted, [day(number) for number in skipped])
    assert (search.wrong_end, len(search.marks)) == (day(end), runs)
