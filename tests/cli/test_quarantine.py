import datetime as dt
import json

import pytest

from seatrial import Site
from seatrial.records import quarantine
from tests.cli.helpers import finish, start, write_suite
from tests.judge.nights import night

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


@pytest.mark.slow
def test_a_quarantined_failure_leaves_the_exit_status_alone(seatrial, tmp_path, prefect_url):
    write_suite(tmp_path, 'yield Test(name="a", run="false")')
    seatrial("quarantine", "sample", "a", "--reason", "known", "--until", SOON)
    ended = finish(start(tmp_path, "run", "sample", "--json", PREFECT_API_URL=prefect_url))
    document = json.loads(ended["out"])
    assert (ended["status"], document["passed"], document["tests"][0]["verdict"]) == (0, True, "failed")
    assert f"Prefect's UI: {prefect_url.removesuffix('api')}runs/flow-run/" in ended["err"]


def test_an_exact_id_picks_only_itself_in_every_command(seatrial):
    site, today = Site(name="embedded"), dt.datetime.now(dt.UTC).date()
    for id in ("mm[bf16]", "mmb"):
        site.open_history().record(night(0, [], id=id, date=today))
    assert [each["id"] for each in json.loads(seatrial("history", "-k", "mm[bf16]", "--json")[1])] == [
        "mm[bf16]"
    ]
    seatrial("quarantine", "sample", "mm[bf16]", "--reason", "known", "--until", SOON)
    [entry] = quarantine.read(site)
    assert (entry.matches("mm[bf16]"), entry.matches("mmb")) == (True, False)
