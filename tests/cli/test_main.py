import pytest

from tests.cli.helpers import finish, start, strict_json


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
        (["run"], "name one suite"),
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


def test_a_character_that_the_locale_lacks_is_escaped(tmp_path):
    (tmp_path / "m.csv").write_text("\N{GREEK SMALL LETTER ETA}\n1\n", "utf-8")
    ended = finish(start(tmp_path, "metrics", "m.csv", PYTHONIOENCODING="latin-1"))
    assert (ended["status"], ended["out"].split()[-3:]) == (0, ["\\u03b7", "0", "1"]), ended


def test_accelerators_lists_a_family(seatrial):
    names = [each["name"] for each in strict_json(seatrial("accelerators", "a100", "--json")[1])]
    assert names == [f"a100-{size}gb-{count}" for size in (40, 80) for count in (1, 2, 4, 8)]
    assert "v5p-8 v5p-16" in seatrial("accelerators")[1]
    assert seatrial("accelerators", "z9")[0] == 2
