"""The base of the places where tests run, which settle their default ids. Seatrial's own are beside their backends."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import Field

from seatrial.spec.base import Spec
from seatrial.spec.registry import Registry
from seatrial.spec.test import Test

if TYPE_CHECKING:
    from seatrial.backends.base import Backend
    from seatrial.site.model import Site


class Target(Spec):
    """A place where tests run. A subclass has a `kind`, under which an entry point names it, and `backend`.

    Its fields are stored in the site's block and in records, so they name secrets and hold none.
    """

    if TYPE_CHECKING:  # not a field here, since stored fingerprints go by the order of a subclass's fields
        kind: str
    # What all of the site's tests may hold here at once, in chips or GPUs, and otherwise in hosts.
    capacity: int | None = Field(default=None, ge=1)

    is_local: ClassVar[bool] = False  # whether only the flow's own machine can see its workloads
    workdir_limit: ClassVar[int | None] = None  # the bytes that it can store for all of a run's workdirs

    def backend(self, site: "Site") -> "Backend":
        """Return a new backend, which connects on first use. It labels what it creates with the site's name."""
        raise NotImplementedError

    def problems(self, test: Test) -> Iterator[str]:
        """Yield each reason why the test cannot run here, with its fix."""
        yield from ()

    def notes(self, test: Test) -> Iterator[str]:
        """Yield what `plan` should say about a test that can run here."""
        yield from ()

    def can_write(self, test: Test, folder: str) -> bool:
        """Say whether the files that a test writes in this folder of the flow's machine get there."""
        return True

    def grants(self) -> Iterator[str]:
        """Yield the shell commands that give the flows' account, $ACCOUNT, what it needs here."""
        yield from ()

    @property
    def pulls_images(self) -> bool:
        """Whether a test runs in its image, whose tag is then waited for and pinned to a digest."""
        return False

    @property
    def secrets(self) -> tuple[str, ...]:
        """Return the names of the secrets that the flow needs to reach this target."""
        return ()

    @property
    def names_blocks(self) -> bool:
        """Whether its backend loads a block of its own, and so needs a Prefect server."""
        return False

    def id_for(self, test: Test) -> str:
        """Return the id that a test has on this target."""
        return test.id


AnyTarget = Annotated[Target, Registry("target")]


def settle_ids(tests: Sequence[Test], targets: Mapping[str, Target]) -> tuple[list[Test], list[str]]:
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
