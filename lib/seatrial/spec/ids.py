"""Pick tests by id or glob, and settle the default ids that depend on a test's target."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `pick` serves commands that must start quickly
    from seatrial.spec.target import Target
    from seatrial.spec.test import Test


def pick(pattern: str, ids: Collection[str]) -> list[str]:
    """Return the ids that a pattern picks. An exact id picks only itself, and anything else is a glob."""
    return [pattern] if pattern in ids else [id for id in ids if fnmatchcase(id, pattern)]


def settle_ids(tests: "Sequence[Test]", targets: "Mapping[str, Target]") -> "tuple[list[Test], list[str]]":
    """Return the tests under the ids that their targets give them, with `after` and `needs` following."""
    ids = [targets[test.target].id_for(test) if test.target in targets else test.id for test in tests]
    became: dict[str, set[str]] = defaultdict(set)
    for test, id in zip(tests, ids, strict=True):
        became[test.id].add(id)
    problems = []

    def follow(own: str, earlier: str) -> str:
        meant = sorted(became[earlier] - {own} or became[earlier] or {earlier})
        if len(meant) > 1:
            problems.append(
                f"test {own!r}: it follows {earlier!r}, which may be {meant[0]!r} or {meant[1]!r}; "
                "give one of those two another name, or an id"
            )
        return meant[0]

    settled = []
    for test, id in zip(tests, ids, strict=True):
        update: dict[str, object] = {} if id == test.id else {"explicit_id": id}
        update["needs"] = tuple(follow(id, earlier) for earlier in test.needs)
        update["after"] = tuple(follow(id, other) for other in dict.fromkeys(test.after + test.compared_with))
        update["checks"] = tuple(check.following(partial(follow, id)) for check in test.checks)
        settled.append(test.model_copy(update=update))
    return settled, problems
