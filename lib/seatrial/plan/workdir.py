"""Pack a local tree for `--workdir`: the files that git tracks or would track, as they are now or in a revision.

Revisions are read without touching the repository's checkout or its index. These calls block.
"""

import gzip
import hashlib
import os
import stat
import subprocess
import tarfile
import tempfile
import warnings
from collections.abc import Callable, Iterator
from io import BytesIO
from pathlib import Path

from seatrial import storage
from seatrial.spec.errors import BadInput
from seatrial.spec.workload import Workdir

MIB = 1 << 20
# On GKE the archive goes through the API server, once for each test.
MAX_PACKED_BYTES, MAX_BYTES, MAX_FILES = 25 * MIB, 250 * MIB, 50_000


def pack(folder: Path, archive: Path, warn: Callable[[str], None] = warnings.warn) -> Workdir:
    """Write the archive of a folder. Raise `BadInput` if it is empty or past a limit."""
    if not folder.is_dir():
        raise BadInput(f"--workdir {folder} is not a folder; give the root of the tree to send")
    root, digest = folder.resolve(), hashlib.sha256()
    try:
        files = {path: path.lstat() for path in sorted(_files(root, warn))}
        if not files:
            raise BadInput(f"--workdir {folder} holds no file that git would track; check its .gitignore")
        if len(files) > MAX_FILES or sum(each.st_size for each in files.values()) > MAX_BYTES:
            raise _too_large(folder, files)
        sent = {*files, *(parent for path in files for parent in path.parents if parent.is_relative_to(root))}
        for link in filter(Path.is_symlink, files):
            if (target := Path(os.path.realpath(link))) not in sent:
                why = (
                    "is missing, or ignored by git" if target.is_relative_to(root) else "is outside the tree"
                )
                warn(f"--workdir sends the link {link.relative_to(root)}, but not {target}, which {why}")
        with (
            gzip.open(archive, "wb", compresslevel=6) as packed,
            tarfile.open(fileobj=packed, mode="w|") as tar,
        ):
            for path, found in files.items():
                member, data = _member(path, root, found)
                digest.update(member.tobuf() + data)
                member.mtime = int(found.st_mtime)
                tar.addfile(member, BytesIO(data))
                if archive.stat().st_size > MAX_PACKED_BYTES:
                    break
    except OSError as error:
        raise BadInput(
            f"--workdir {folder} cannot be packed: {error}; correct that, or have git ignore it"
        ) from None
    if (size := archive.stat().st_size) > MAX_PACKED_BYTES:
        raise _too_large(folder, files)
    return Workdir(archive=str(archive), size=size, digest=digest.hexdigest()[:16])


def _member(path: Path, root: Path, found: os.stat_result) -> tuple[tarfile.TarInfo, bytes]:
    member = tarfile.TarInfo(str(path.relative_to(root)))
    if stat.S_ISLNK(found.st_mode):
        # However it is written, a link into the tree must lead to the host's copy, and not to the original.
        target = Path(os.path.realpath(path))
        inside = os.path.relpath(target, path.parent) if target.is_relative_to(root) else None
        member.type, member.linkname = tarfile.SYMTYPE, inside or str(path.readlink())
        return member, b""
    data = path.read_bytes()
    member.size, member.mode = len(data), 0o755 if found.st_mode & stat.S_IXUSR else 0o644
    return member, data


def _files(root: Path, warn: Callable[[str], None]) -> Iterator[Path]:
    """Yield the files and links under a folder, also those of submodules, but none of Seatrial's own state."""
    home = storage.home().resolve()
    for name in _git_files(root):
        path = root / name
        if path.is_relative_to(home) or path.parent.resolve() != path.parent:  # a link replaced its folder
            continue
        if path.is_symlink() or path.is_file():
            yield path
        elif (path / ".git").exists():
            yield from _files(path, warn)
        elif path.is_dir() and not any(path.iterdir()):  # git lists no other empty folder
            warn(f"--workdir leaves out the submodule {path}; fetch it with `git submodule update --init`")


def _git_files(root: Path) -> set[str]:
    listing = ("ls-files", "-z", "--cached", "--others", "--exclude-standard")
    try:
        names = git(root, *listing)
    except BadInput as error:
        if "not a git repository" not in str(error):
            raise
        with tempfile.TemporaryDirectory() as empty:  # an empty one still applies the .gitignore files
            git(root, "init", "--bare", empty)
            names = git(root, f"--git-dir={empty}", "--work-tree=.", *listing)
    return set(filter(None, names.split("\0")))


def _too_large(folder: Path, files: dict[Path, os.stat_result]) -> BadInput:
    largest = sorted(files, key=lambda path: -files[path].st_size)[:3]
    named = ", ".join(
        f"{path.relative_to(folder.resolve())} ({files[path].st_size / MIB:.1f} MiB)" for path in largest
    )
    return BadInput(
        f"--workdir {folder} is too large: it has {len(files):,} files of "
        f"{sum(each.st_size for each in files.values()) / MIB:,.0f} MiB, and the limit is {MAX_FILES:,} files, "
        f"{MAX_BYTES // MIB} MiB, and {MAX_PACKED_BYTES // MIB} MiB compressed; "
        f"send a smaller folder, or have git ignore the largest: {named}"
    )


# A git hook is given these, which would lead every command to the user's own index.
_OF_A_HOOK = ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")


def commit_of(folder: Path, revision: str) -> str:
    try:
        return git(folder, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    except BadInput as error:
        raise BadInput(
            f"{folder} has no commit {revision!r} ({error}); check its name, and fetch it"
        ) from None


def commits_between(folder: Path, good: str, bad: str) -> list[str]:
    """Return the good commit, and those that lead from it to the bad one. A merge counts as one."""
    first, last = commit_of(folder, good), commit_of(folder, bad)
    if first == last or git(folder, "merge-base", first, last) != first:
        raise BadInput(f"the good commit, {good}, must come before the bad one, {bad}")
    return [first, *git(folder, "rev-list", "--reverse", "--first-parent", f"{first}..{last}").split()]


def commit_subject(folder: Path, commit: str) -> str:
    return git(folder, "show", "--no-patch", "--format=%s", commit)


def pack_commit(folder: Path, commit: str, archive: Path) -> Workdir:
    """Pack the folder as a commit has it."""
    with tempfile.TemporaryDirectory(prefix="seatrial-") as scratch:
        tree, index = Path(scratch, "tree"), Path(scratch, "index")
        root = Path(git(folder, "rev-parse", "--show-toplevel"))
        inside = git(folder, "rev-parse", "--show-prefix")
        git(root, "read-tree", "--no-sparse-checkout", f"{commit}:{inside}", index=index)
        if any(
            line.startswith("160000 ") for line in git(root, "ls-files", "--stage", index=index).splitlines()
        ):
            raise BadInput(
                f"{folder} has submodules at {commit[:12]}, which cannot be sent; choose a folder with none"
            )
        git(root, "checkout-index", "--all", f"--prefix={tree}/", index=index)
        # In a repository of its own, so that a tracked file is sent even if git would ignore it.
        git(tree, "init", "--quiet")
        git(tree, "add", "--force", ".")
        return pack(tree, archive)


def git(folder: Path, *arguments: str, index: Path | None = None, timeout: float | None = None) -> str:
    """Return what git prints in a folder, or raise `BadInput`."""
    env = {name: value for name, value in os.environ.items() if name not in _OF_A_HOOK} | {"LC_ALL": "C"}
    env |= {"GIT_INDEX_FILE": str(index)} if index else {}
    try:
        command = ["git", "--no-optional-locks", *arguments]
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, timeout=timeout)
    except OSError as error:
        raise BadInput(f"git cannot read {folder}: {error.strerror}") from None
    if done.returncode:
        raise BadInput(f"git cannot read {folder}: {done.stderr.decode(errors='replace').strip()}")
    return os.fsdecode(done.stdout).removesuffix("\n")
