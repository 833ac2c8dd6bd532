"""Read revisions of a git repository, without touching its checkout or its index. These calls block."""

import os
import subprocess
import tempfile
from pathlib import Path

from seatrial.plan.workdir import pack
from seatrial.spec.errors import BadInput
from seatrial.spec.workload import Workdir

# A git hook is given these, which would lead every command to the user's own index.
_OF_A_HOOK = ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")


def commit_of(folder: Path, revision: str) -> str:
    try:
        return _git(folder, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    except BadInput as error:
        raise BadInput(
            f"{folder} has no commit {revision!r} ({error}); check its name, and fetch it"
        ) from None


def commits_between(folder: Path, good: str, bad: str) -> list[str]:
    """Return the good commit, and those that lead from it to the bad one. A merge counts as one."""
    first, last = commit_of(folder, good), commit_of(folder, bad)
    if first == last or _git(folder, "merge-base", first, last) != first:
        raise BadInput(f"the good commit, {good}, must come before the bad one, {bad}")
    return [first, *_git(folder, "rev-list", "--reverse", "--first-parent", f"{first}..{last}").split()]


def subject_of(folder: Path, commit: str) -> str:
    return _git(folder, "show", "--no-patch", "--format=%s", commit)


def pack_commit(folder: Path, commit: str, archive: Path) -> Workdir:
    """Pack the folder as a commit has it."""
    with tempfile.TemporaryDirectory(prefix="seatrial-") as scratch:
        tree, index = Path(scratch, "tree"), str(Path(scratch, "index"))
        root, inside = (
            Path(_git(folder, "rev-parse", "--show-toplevel")),
            _git(folder, "rev-parse", "--show-prefix"),
        )
        _git(root, "read-tree", "--no-sparse-checkout", f"{commit}:{inside}", GIT_INDEX_FILE=index)
        if any(
            line.startswith("160000 ")
            for line in _git(root, "ls-files", "--stage", GIT_INDEX_FILE=index).splitlines()
        ):
            raise BadInput(
                f"{folder} has submodules at {commit[:12]}, which cannot be sent; choose a folder with none"
            )
        _git(root, "checkout-index", "--all", f"--prefix={tree}/", GIT_INDEX_FILE=index)
        # In a repository of its own, so that a tracked file is sent even if git would ignore it.
        _git(tree, "init", "--quiet")
        _git(tree, "add", "--force", ".")
        return pack(tree, archive)


def _git(folder: Path, *arguments: str, **variables: str) -> str:
    inherited = {name: value for name, value in os.environ.items() if name not in _OF_A_HOOK}
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", *arguments],
            cwd=folder,
            env=inherited | variables,
            capture_output=True,
        )
    except OSError as error:
        raise BadInput(f"git cannot read {folder}: {error.strerror}") from None
    if done.returncode:
        raise BadInput(f"git cannot read {folder}: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout.decode(errors="replace").strip()
