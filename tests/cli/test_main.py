import pytest

from tests.cli.helpers import finish, start


def test_help_imports_neither_prefect_nor_a_cloud_sdk(tmp_path):
    ended = finish(start(tmp_path, "--help", PYTHONPROFILEIMPORTTIME="1"))
    imported = {line.rpartition("|")[2].strip() for line in ended["err"].splitlines()}
    assert ended["status"] == 0
    assert all(f" {name} " in ended["out"] for name in ("demo", "run", "plan", "metrics", "history", "logs"))
    assert "cyclopts" in imported
    heavy = ("prefect", "google.auth", "google.cloud", "google.api_core", "kubernetes", "gcsfs", "asyncssh")
    assert not [name for name in imported if name.startswith(heavy)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["rn"], "rn"),
        (["run"], "SUITE"),
        (["run", "a", "--jsno"], "--jsno"),
        (["run", "a", "-p", "steps"], "write -p NAME=VALUE"),
        (["run", "a", "-p", "n=1", "-p", "n=2"], "given twice"),
        (["run", "a", "-p", "site=prod"], "write --site prod"),
        (["run", "a", "--junit", "."], "cannot write --junit"),
        (["run", "a", "--junit", "/dev/null/junit.xml"], "cannot write --junit"),
        (["plan", "--manifests"], "seatrial plan SUITE"),
        (["history", "--days", "0"], "--days"),
    ],
)
def test_bad_usage_exits_2(seatrial, home, arguments, message):
    status, out, err = seatrial(*arguments)
    assert (status, out) == (2, "")
    assert message in err
    assert not home.exists()


def test_a_home_that_cannot_be_written_is_refused(seatrial, home):
    home.touch()
    status, _, err = seatrial("demo")
    assert status == 2
    assert "set SEATRIAL_HOME" in err
