import pytest

from seatrial.plan.bisect import Bisection

POINTS = [str(number) for number in range(31)]


def searched(planted, skipped=(), wrong_run=None, noisy=()):
    search, runs = Bisection(POINTS), 0
    search.noisy = set(noisy)
    while point := search.next_point():
        runs += 1
        is_bad = (int(point) >= planted) != (runs == wrong_run)
        search.votes.setdefault(point, []).append(
            "skipped" if point in skipped else "bad" if is_bad else "good"
        )
    return search, runs


def test_every_point_of_thirty_is_found_in_nine_runs_with_the_last_pair_checked():
    for planted in range(1, 31):
        search, runs = searched(planted)
        assert (search.suspects, search.wrong_end, list(search.votes)[:2]) == (
            [str(planted)],
            None,
            ["30", "0"],
        )
        assert runs <= 9 and len(search.votes[str(planted)]) == len(search.votes[str(planted - 1)]) == 2


def test_no_one_wrong_run_misleads_it():
    for planted in range(1, 31):
        for wrong_run in range(1, 10):
            search, _ = searched(planted, wrong_run=wrong_run)
            assert (search.suspects, search.wrong_end) == ([str(planted)], None)


def test_a_noisy_step_is_run_again():
    assert searched(2, noisy=["15"])[0].votes["15"] == ["bad", "bad"]


def test_skipped_points_widen_the_answer_only_when_they_touch_it():
    skipped = ["14", "15", "16"]
    for planted in range(1, 31):
        expected = [*skipped, "17"] if 14 <= planted <= 17 else [str(planted)]
        assert searched(planted, skipped)[0].suspects == expected


@pytest.mark.parametrize(
    ("planted", "skipped", "end", "runs"), [(31, [], "30", 2), (0, [], "0", 3), (9, ["0"], "0", 2)]
)
def test_an_end_that_does_not_reproduce_stops_it(planted, skipped, end, runs):
    search, count = searched(planted, skipped)
    assert (search.wrong_end, count) == (end, runs)
