import os
import random
import subprocess
import tarfile

import pytest

from seatrial.plan import workdir
from seatrial.spec.errors import BadInput


def git(folder, *arguments):
    subprocess.run(["git", *arguments], cwd=folder, check=True, capture_output=True)


def packed(folder, warn=print):
    made = workdir.pack(folder, folder.parent / "tree.tgz", warn)
    with tarfile.open(made.archive) as tar:
        return {
            each.name: each.linkname or tar.extractfile(each).read().decode() for each in tar
        }, made.digest


@pytest.fixture
def tree(tmp_path):
    (tree := tmp_path / "tree").mkdir()
    for name, text in {
        ".gitignore": "*.key\r\n",
        "é \n.py": "old",
        "gone.py": "",
        "token.key": "secret",
    }.items():
        (tree / name).write_text(text)
    return tree


@pytest.mark.parametrize("is_repository", [True, False])
def test_it_holds_what_git_would_track_as_it_is_now(tree, is_repository, monkeypatch):
    if is_repository:
        git(tree, "init")
        git(tree, "add", ".")
    _, before = packed(tree)
    os.utime(tree / "gone.py", (1, 1))
    assert packed(tree)[1] == before
    (tree / "gone.py").unlink()
    (tree / "é \n.py").write_text("new")
    (tree / "link").symlink_to("token.key")
    for folder in ("nested", ".seatrial"):
        (tree / folder).mkdir()
        (tree / folder / "file").write_text(folder)
    git(tree / "nested", "init")
    monkeypatch.setenv("SEATRIAL_HOME", str(tree / ".seatrial"))
    files, after = packed(tree)
    assert files == {
        ".gitignore": "*.key\r\n",
        "é \n.py": "new",
        "link": "token.key",
        "nested/file": "nested",
    }
    assert after != before


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_PACKED_BYTES", "MAX_FILES"])
def test_a_tree_past_a_limit_is_refused_with_its_largest_files(tree, monkeypatch, limit):
    (tree / "weights.bin").write_bytes(random.Random(0).randbytes(100_000))
    monkeypatch.setattr(workdir, limit, 3 if limit == "MAX_FILES" else 50_000)
    with pytest.raises(BadInput, match=r"too large.*largest: weights.bin"):
        packed(tree)


def test_a_missing_or_wholly_ignored_folder_is_refused(tree):
    with pytest.raises(BadInput, match="not a folder"):
        packed(tree / "missing")
    (tree / ".gitignore").write_text("*")
    with pytest.raises(BadInput, match="holds no file"):
        packed(tree)


def test_a_link_into_the_tree_leads_to_the_copy_and_any_other_is_named(tree):
    (tree / "sub").mkdir()
    (tree.parent / "alias").symlink_to(tree)
    links = {
        "sub/absolute": (tree / "gone.py", "../gone.py"),
        "root": (tree, "."),
        "round": ("../tree/sub", "sub"),
        "aliased": (tree.parent / "alias/gone.py", "gone.py"),
        "ignored": (tree / "token.key", "token.key"),
        "out": ("../data", "../data"),
    }
    for name, (written, _) in links.items():
        (tree / name).symlink_to(written)
    files, _ = packed(tree, (warnings := []).append)
    assert {name: files[name] for name in links} == {name: sent for name, (_, sent) in links.items()}
    assert warnings == [
        f"--workdir sends the link ignored, but not {tree}/token.key, which is missing, or ignored by git",
        f"--workdir sends the link out, but not {tree.parent}/data, which is outside the tree",
    ]


def test_a_submodule_that_is_not_fetched_is_named(tree):
    git(tree, "init")
    git(tree, "update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},kernels")
    (tree / "kernels").mkdir()
    packed(tree, (warnings := []).append)
    assert [f"submodule {tree}/kernels; fetch it" in warning for warning in warnings] == [True]


def test_a_commit_is_packed_whole_from_a_git_hook(tree, monkeypatch):
    git(tree, "init")
    git(tree, "add", "--force", ".")
    git(tree, "-c", "user.name=ci", "-c", "user.email=ci@example.com", "commit", "-m", "First")
    whole = workdir.pack_commit(tree, "HEAD", tree.parent / "base.tgz").digest
    git(tree, "rm", "token.key")
    monkeypatch.setenv("GIT_INDEX_FILE", str(tree / ".git/index"))
    assert workdir.pack_commit(tree, "HEAD", tree.parent / "base.tgz").digest == whole
