"""A hint's command names the site in use, so that it runs as it is printed."""

import re
from pathlib import Path

import pytest

import seatrial
from seatrial import Site
from tests.cli.helpers import write_suite
from tests.docs.test_commands import parse

GOLDEN = "yield Test(name='a b', run='true', metrics=[Csv('m.csv')], checks=[Golden('loss', '{}')])"


@pytest.mark.parametrize(
    ("body", "arguments", "hint"),
    [
        (GOLDEN.format("none.json"), ["plan"], "golden sample 'a b'"),
        (GOLDEN.format("prod.py"), ["plan"], "golden sample 'a b'"),
        ("yield Test(name='a', run='true', accelerator='z9')", ["plan"], "accelerators"),
        ("pass", ["cancel", "a"], "status"),
        ("pass", ["quarantine", "sample", "a", "--remove"], "quarantine"),
        ("pass", ["compare", "--runs", "2026-01-01", "2026-01-02"], "history"),
    ],
)
def test_a_hint_has_its_arguments_and_its_site(seatrial, tmp_path, body, arguments, hint):
    (tmp_path / "prod.py").write_text("from seatrial import Site\nsite = Site(name='prod')\n")
    write_suite(tmp_path, body)
    [printed] = re.findall(r"`seatrial ([^`]+)`", seatrial(*arguments, "--site", "prod.py")[2])
    assert printed == f"{hint} --site prod.py" and parse(printed)


def test_a_command_gets_the_site_once():
    message = "see `seatrial doctor --grants`, `seatrial deploy --site FILE` and `ls`"
    assert Site(name="prod").in_commands(message) == message.replace("--grants", "--grants --site prod")


def test_no_code_that_has_a_site_writes_a_command_without_it():
    """It calls `Site.command`. Whoever has the site completes `golden`, `accept`, `accelerators` and doctor's fixes."""
    bare = re.compile(
        r"(?:see|run|with) `seatrial (?:status|history|plan|quarantine|logs|cancel|janitor|run)\b"
    )
    files = Path(seatrial.__file__).parent.rglob("*.py")
    assert [f"{file.name}: {found}" for file in files for found in bare.findall(file.read_text())] == []
