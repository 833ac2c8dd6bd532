"""Stacks, as the dump script reports them, are grouped and the odd ones named."""

import pytest

from seatrial.triage.stacks import Stack, describe, group

TRAIN = '\t"/app/train.py", line 20 in main'
LOADS = f'\t"/usr/lib/python3.12/queue.py", line 171 in get\t"/app/data.py", line 88 in load_batch{TRAIN}'
REDUCES = f'\t"site-packages/torch/distributed/distributed_c10d.py", line 2 in all_reduce{TRAIN}'
LAUNCHES = '\t"site-packages/torch/distributed/run.py", line 1 in main'
COPIES = f'\t"/usr/lib/python3.12/subprocess.py", line 9 in wait{TRAIN}'
FEEDS = f'\t"site-packages/torch/utils/data/_utils/worker.py", line 3 in _worker_loop{TRAIN}'


def ranks(*frames):
    return [Stack(rank // 8, rank, each) for rank, each in enumerate(frames)]


@pytest.mark.parametrize(
    ("stacks", "words"),
    [
        (
            [*ranks(REDUCES, LOADS, *[REDUCES] * 62), *ranks(FEEDS, FEEDS), Stack(0, None, LAUNCHES)],
            "rank 1 is in load_batch (data.py:88); 63 ranks wait in all_reduce",
        ),
        (ranks(REDUCES, LOADS), "rank 1 is in load_batch (data.py:88); rank 0 waits in all_reduce"),
        (ranks(REDUCES, REDUCES, ""), "rank 2 did not answer; ranks 0, 1 wait in all_reduce"),
        (
            ranks(REDUCES, REDUCES.replace("all_reduce", "barrier"), REDUCES, REDUCES),
            "rank 1 waits in barrier; 3 ranks wait in all_reduce",
        ),
        (ranks(REDUCES, COPIES), "rank 1 is in main (train.py:20); rank 0 waits in all_reduce"),
        ([Stack(3, None, LAUNCHES)], "host 3 is in main (run.py:1)"),
        (
            ranks(*(TRAIN.replace("20", str(n)) for n in range(3)), *[REDUCES] * 3),
            "rank 0 is in main (train.py:0); rank 1 is in main (train.py:1); 3 ranks wait in all_reduce;"
            " others are elsewhere",
        ),
    ],
)
def test_the_odd_ones_are_named(stacks, words):
    assert describe(group(stacks)) == words


def test_the_largest_group_is_kept_among_many():
    groups = group(ranks(*(TRAIN.replace("20", str(n)) for n in range(40)), *[REDUCES] * 9))
    assert "9 ranks wait in all_reduce" in describe(groups)
    assert str(groups[0]) == "rank 0: main (train.py:0)"
