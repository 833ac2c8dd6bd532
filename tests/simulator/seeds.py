"""Draw the steps of a seed, play them, and shrink those that break a promise."""

import random
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.simulator.world import World, installed

STEPS = 30
FAULTS = ["kill before", "kill after", "lost reply", "lost reply", "cancel", "evict", "delete"]
FLAGS = {"failed": 0.4, "only": 0.25, "reuse": 0.2, "keep": 0.15, "trial": 0.15, "record": 0.6}


def steps_of(seed):
    draw = random.Random(seed)

    def fault():
        return (draw.randint(1, 60), draw.choice(FAULTS)) if draw.random() < 0.45 else None

    def start():
        flags = [flag for flag, share in FLAGS.items() if draw.random() < share]
        return (
            draw.choice(["prod", "prod", "prod", "dev"]),
            draw.random() < 0.5,
            flags,
            draw.randrange(9),
            fault(),
        )

    kinds = {
        "start": (6, start),
        "wait": (10, lambda: [draw.choice([0.06, 1, 2, 10, 10, 10, 10, 70, 200])]),
        "retry": (3, lambda: (draw.randrange(-2, 1), fault())),
        "strike": (1.5, lambda: (draw.randrange(2), draw.choice(["kill", "cancel", "evict", "delete"]))),
        "cancel_test": (0.7, lambda: [draw.randrange(9)]),
        "edit": (2.5, lambda: (draw.randrange(9), draw.choice(["work", "work", "limit", "limit", "rename"]))),
        "replace_a_file": (0.5, lambda: [draw.randrange(9)]),
        "janitor": (2, lambda: [draw.choice(["prod", "prod", "dev"])]),
        "next_day": (1, list),
    }
    names = draw.choices(list(kinds), [weight for weight, _ in kinds.values()], k=STEPS - 2)
    night = [("start", "prod", True, [], 0, fault()), ("wait", draw.choice([1, 10, 70]))]
    return night + [(name, *kinds[name][1]()) for name in names]


@dataclass
class Failure:
    seed: int
    steps: list
    promise: str
    what: str

    def __str__(self):
        return "\n  ".join([f"seed {self.seed} breaks {self.promise}: {self.what}", *map(str, self.steps)])


def failures(seeds, shrink=True):
    """Yield a failure for each seed that has one, with as few of its steps as still break that promise."""
    memory = "/dev/shm" if Path("/dev/shm").is_dir() else None
    with tempfile.TemporaryDirectory(dir=memory) as folder, installed(folder):
        for seed in seeds:
            if not (found := World(seed, folder).play(steps := steps_of(seed))):
                continue
            size = STEPS // 2 if shrink else 0
            while size:
                for at in reversed(range(0, len(steps), size)):
                    fewer = steps[:at] + steps[at + size :]
                    if (again := World(seed, folder).play(fewer)) and again[0][0] == found[0][0]:
                        steps, found = fewer, again
                size //= 2
            yield Failure(seed, steps, *found[0])
