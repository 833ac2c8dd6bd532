"""What local scripts inherit, and what they leave running."""

from pathlib import Path

from seatrial import LogContains, Test
from tests.engine.running import run_flow, suite_of


def test_secrets_of_others_are_withheld_and_leftovers_are_named(prefect, tmp_path, monkeypatch):
    for name in ("OWN", "UNSELECTED", "OF_THE_SITE", "OF_A_TARGET", "PLAIN"):
        monkeypatch.setenv(name, f"value of {name}")
    monkeypatch.setenv("UNDECLARED_TOKEN", "made-up-4f9c1b")
    (site := tmp_path / "site.py").write_text(
        "from seatrial import *\n"
        "targets = {'local': Local(), 'unused': Slurm(folder='/shared', login='localhost', ssh_key='OF_A_TARGET')}\n"
        "site = Site(name='withheld', secrets={'OF_THE_SITE': 'never-created'}, targets=targets)"
    )
    show = 'echo "${OWN:-no}, ${UNSELECTED:-no}, ${OF_THE_SITE:-${OF_A_TARGET:-no}}, $PLAIN"'
    suite = suite_of(
        Test(name="declares", run=show, secrets=["OWN"]),
        Test(name="does-not", run=f"{show}; sleep 300 &>/dev/null &"),
        Test(name="dumps", run="env | grep ^UNDECLARED", checks=[LogContains("=made.up.4f9c1b")]),
        Test(name="unselected", run="true", secrets=["UNSELECTED"]),
    )
    results = run_flow(suite, site=str(site), only="d*").results
    assert {id: Path(result.log).read_text() for id, result in results.items()} == {
        "declares": "***, no, no, value of PLAIN\n",
        "does-not": "no, no, no, value of PLAIN\n",
        "dumps": "UNDECLARED_TOKEN=***\n",
    }
    assert [(result.verdict, result.warnings) for _, result in sorted(results.items())] == [
        ("passed", ()),
        ("passed", ("killed what the script left running in the background: sleep",)),
        ("passed", ()),
    ]
