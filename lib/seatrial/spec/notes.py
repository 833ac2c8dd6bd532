"""What tests have to tell whoever plans them, in few lines however many tests there are."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from seatrial.spec.test import Test

MAX_ENDINGS = 60


def merged_notes(
    tests: Sequence[Test], of_target: Callable[[Test], Iterable[str]] = lambda _: ()
) -> Iterator[str]:
    """Return one line for all the notes that are the same up to their first colon."""
    ids: dict[str, dict[str, None]] = defaultdict(dict)
    endings: dict[str, set[str]] = defaultdict(set)
    for test in tests:
        for note in (*test.notes, *of_target(test)):
            start, _, ending = note.partition(": ")
            ids[start][test.id] = None
            endings[start].add(ending)
    for start, (first, *others) in ids.items():
        who = f"test {first!r}" + (f" and {len(others)} more" if others else "")
        listed = sorted(endings[start] - {""})
        ending = ", ".join(listed[:MAX_ENDINGS]) + (", …" if len(listed) > MAX_ENDINGS else "")
        yield f"{who}: {start}" + (f": {ending}" if ending else "")
