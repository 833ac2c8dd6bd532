"""One fault of the infrastructure that many tests hit."""

from collections import defaultdict
from collections.abc import Iterable

from seatrial.spec.result import Result

# Fewer tests than this are bad luck, and each is worth another try.
MANY_TESTS = 5
# Machines are taken away one at a time, so the next attempt gets others.
_ROUTINE = ("preempted", "node_lost")


def find(results: Iterable[Result]) -> list[list[Result]]:
    """For each incident, the tests of one run that ended in an error of one cause on one target."""
    alike: dict[object, dict[str, Result]] = defaultdict(dict)
    for result in results:
        if result.verdict == "error" and result.blame == "infra":
            alike[result.run_id, result.target, result.cause][result.id] = result
    groups = [sorted(hit.values(), key=lambda r: (r.ended_at, r.id)) for hit in alike.values()]
    return sorted((group for group in groups if len(group) >= MANY_TESTS), key=len, reverse=True)


def describe(results: Iterable[Result]) -> list[str]:
    """One line for each incident, the largest first."""
    return [
        f"{len(others) + 1} tests on {first.target} hit one fault of the infrastructure"
        f" ({first.cause}); the first was {first.id}: {first.headline}"
        for first, *others in find(results)
    ]


def is_hopeless(result: Result, others: Iterable[Result]) -> bool:
    """Whether so many tests have hit this one's fault that trying it again would only waste hardware."""
    hit = find([*others, result])
    return result.cause not in _ROUTINE and any(one is result for group in hit for one in group)
