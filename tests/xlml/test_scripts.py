"""Rewritten scripts do what xlml's did, as bash shows."""

import subprocess

import pytest

from seatrial.xlml import convert, repository
from seatrial.xlml.child.marks import mark

VALUE = "a-value"


def bash(script, *options):
    done = subprocess.run(["bash", *options, "-c", script], capture_output=True, text=True, env={"V": VALUE})
    return done.stdout, done.returncode


@pytest.mark.parametrize(
    "script",
    [
        "echo @x \"@\" 'a @ b' \"it's @\" \\'@",
        "# don't\necho @",
        "bash -c 'echo \"@\"'",
        "cat <<END\nit's @\nEND\necho @",
        "cat <<'END'\nit's\nEND\necho '@'",
        'cat <<<"@"',
    ],
)
def test_a_variable_gives_what_the_pasted_value_gave(script):
    rewritten = convert.with_variables(
        script.replace("@", mark("secret", "V")), lambda _, name: f"${{{name}}}"
    )
    assert bash(rewritten) == bash(script.replace("@", VALUE))


def test_a_variable_in_a_quoted_here_document_is_refused():
    with pytest.raises(convert.Unportable):
        convert.with_variables(f"cat <<'END'\n{mark('run')}\nEND", lambda *_: "$V")


@pytest.mark.parametrize(
    "script",
    [
        "set -xue;false | true;echo a",
        "false;echo $UNSET.;false",
        'set -xue;echo "a;b" \\; c;for i in 1 2; do echo $i; done',
        "set -xue;for ((i=0;i<2;i++)); do echo $i; done",
        "set -xue;echo a # note;echo swallowed",
        "set -xue;case a in a) echo a;; esac;echo '$V'",
    ],
)
def test_a_script_means_what_it_meant_after_xpks_command_line(script):
    received, _ = bash(f"V='$V'; printf %s '{script}'")
    assert bash(convert.with_old_options(convert.through_xpk(script), False), "-euo", "pipefail") == bash(
        received
    )


@pytest.mark.parametrize("text", ['a\n"""\\', "a\n'\\'\"", "\n\r\t{x}\\n\x0c", 'a\n""""b""', "one line"])
def test_any_script_survives_as_a_string_literal(text):
    assert eval(repository._long_string(text)) == text
