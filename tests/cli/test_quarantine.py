import datetime as dt
import json

import pytest

SOON = str(dt.datetime.now(dt.UTC).date() + dt.timedelta(7))


def test_add_list_and_remove(seatrial):
    for reason in ("first", "[red]second"):
        status, out, err = seatrial("quarantine", "nightly", "llama-*", "--reason", reason, "--until", SOON)
        assert (status, reason in out, "matches no test" in err) == (0, True, True)
    assert json.loads(seatrial("quarantine", "--json")[1]) == [
        {"suite": "nightly", "glob": "llama-*", "reason": "[red]second", "until": SOON, "expired": False}
    ]
    assert seatrial("quarantine", "nightly", "llama-*", "--remove")[0] == 0
    assert seatrial("quarantine")[1] == "Nothing is in quarantine.\n"


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        (["a", "--until", SOON], "add --reason"),
        (["a", "--reason", "x", "--until", "1/2/2030"], "write YYYY-MM-DD"),
        (["a", "--reason", "x", "--until", "2020-01-01"], "is past"),
        (["--reason", "x", "--until", SOON], "name the tests"),
        (["a", "--remove"], "has no quarantine"),
    ],
)
def test_bad_input(seatrial, arguments, fix):
    status, _, err = seatrial("quarantine", "nightly", *arguments)
    assert (status, fix in err) == (2, True)
