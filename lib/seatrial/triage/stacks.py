"""Group the stacks of a workload that hangs, and name the processes that differ from the rest."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from seatrial.spec.outcome import StackGroup

MAX_GROUPS, MAX_FRAMES, MAX_NAMED = 12, 12, 3
_FRAME = re.compile(r'"([^\t]*)", line (\S+) in ([^\t]+)')
_STANDARD_LIBRARY = re.compile(r"<frozen |.*/lib(64)?/python[\d.t]+/")
# The functions in which a process waits for its peers.
_COLLECTIVE = re.compile(
    r"_?(all_?(reduce|gather)\w*|all_to_all\w*|reduce_scatter\w*|broadcast\w*|(monitored_)?barrier|backward"
    r"|process_allgather|sync_global_devices|block_until_ready|init_process_group)"
)
# Launchers and loaders' workers, which wait whether or not anything is wrong.
_HELPER = re.compile(
    r"torch/distributed/(run|launch)\.py|/(accelerate/commands|deepspeed/launcher|compile_worker)/"
    r'|resource_tracker\.py|forkserver\.py", line \d+ in main$|in _worker_loop'
    r'|multiprocessing/spawn\.py", line \d+ in join|^\t[^\t]*/subprocess\.py"'
)


@dataclass(frozen=True)
class Stack:
    """The main thread of one process."""

    host: int
    rank: int | None
    frames: str  # as faulthandler words them, innermost first, each after a tab; empty if it did not answer


def group(stacks: Iterable[Stack]) -> list[StackGroup]:
    """Return the processes with the same frames as groups, the likeliest culprits first."""
    stacks = sorted(stacks, key=lambda each: (each.host, each.rank or 0))
    helpers = {frames for frames in {each.frames for each in stacks} if _HELPER.search(frames)}
    trainers = {
        (each.host, rank) for each in stacks if each.frames not in helpers for rank in (each.rank, None)
    }
    alike = defaultdict(list)
    for stack in stacks:
        # With no trainer beside it, it is the trainer, which may be waiting for a command.
        alike[stack.frames, stack.frames in helpers and (stack.host, stack.rank) in trainers].append(stack)
    groups = [_group(*key, members) for key, members in alike.items()]
    groups.sort(key=lambda each: (each.is_helper, each.waits, each.count))
    largest = max(groups, key=lambda each: (not each.is_helper, each.count), default=None)
    return [each for index, each in enumerate(groups) if index < MAX_GROUPS or each is largest]


def describe(groups: Sequence[StackGroup]) -> str:
    """Say who is where, as in "rank 1 is in load_batch (data.py:88); 63 ranks wait in all_reduce"."""
    main = [each for each in groups if not each.is_helper]
    named = [*main[: MAX_NAMED - 1], main[-1]] if len(main) > MAX_NAMED else main
    return "; ".join([each.summary for each in named] + ["others are elsewhere"] * (len(main) > MAX_NAMED))


def _group(text: str, is_helper: bool, members: list[Stack]) -> StackGroup:
    frames = _FRAME.findall(text)
    by_rank = all(each.rank is not None for each in members)
    numbers = sorted({each.rank or 0 if by_rank else each.host for each in members})
    kind, is_one = "rank" if by_rank else "host", len(numbers) == 1
    who = f"{kind}{'' if is_one else 's'} {', '.join(map(str, numbers[:8]))}{', …' * (len(numbers) > 8)}"
    subject = who if len(numbers) <= 2 else f"{len(numbers)} {kind}s"
    own = [frame for frame in frames if _is_own(frame[0])]
    inside = frames[: frames.index(own[0]) + 1] if own else frames
    collective = next((name for _, _, name in inside if _COLLECTIVE.fullmatch(name)), None)
    if collective:
        doing = f"{'waits' if is_one else 'wait'} in {collective}"
    elif frames:
        place = own or [frame for frame in frames if not _STANDARD_LIBRARY.match(frame[0])] or frames
        doing = f"{'is' if is_one else 'are'} in {_frame(*place[0])}"
    else:
        doing = "did not answer"
    shown = frames[: MAX_FRAMES - 1]
    return StackGroup(
        who=who,
        count=len(numbers),
        summary=f"{subject} {doing}",
        frames=tuple(_frame(*frame) for frame in shown + [each for each in own[:1] if each not in shown]),
        waits=bool(collective),
        is_helper=is_helper,
    )


@lru_cache(maxsize=4096)
def _is_own(path: str) -> bool:
    return not (path.startswith("site-packages/") or _STANDARD_LIBRARY.match(path))


def _frame(path: str, line: str, function: str) -> str:
    return f"{function} ({path.rpartition('/')[2]}:{line})"
