"""Programs keep working, and stored data keeps opening."""

import json
from pathlib import Path

import pytest

import seatrial
from seatrial.records.curves import read_curves
from seatrial.records.hardware import Kept
from seatrial.records.history_writer import Unrecorded
from seatrial.records.quarantine import Quarantine
from seatrial.records.run_record import Entry, Header

STORED = Path(__file__).with_name("stored")
MODELS = {
    "header": Header,
    "entry": Entry,
    "kept": Unrecorded,
    "quarantine": Quarantine,
    "site": seatrial.Site,
    "hardware": Kept,
}

# Each is a promise for ever: think before you add one, and remove none.
PUBLIC = """
    suite Test Result BadInput Check Source KubernetesOptions GkeOptions VmOptions
    provision run_workload validate_metrics cleanup provisioned run_test
    wait_for_log interrupt TestFailed Evidence LogContains
    TensorBoard JsonLines LogPattern Threshold Golden SameAs NoRegression find_changes triage Rule
    Csv Json JUnit find_regressions
    Site Local KubernetesCluster GkeCluster NodePool TpuVms GpuVms SqliteHistory BigQueryHistory
    Accelerator PostgresHistory Slurm
    Target Backend Workload Resource Finding InfraError Waiting Started Output HostExit Interrupted Tick
    janitor revive digest bisect results
"""


def test_the_public_names():
    assert sorted(seatrial.__all__) == sorted(PUBLIC.split())
    assert all(callable(getattr(seatrial, name)) for name in seatrial.__all__)


def without_additions(now, then):
    if isinstance(then, dict):
        return {key: without_additions(now[key], value) for key, value in then.items()}
    if isinstance(then, list):
        return [without_additions(*pair) for pair in zip(now, then, strict=True)]
    return now


@pytest.mark.parametrize("kind", MODELS)
def test_what_was_stored_opens_whole(kind):
    texts = [file.read_text() for file in STORED.glob(f"{kind}-*.json")]
    assert texts
    for text in texts:
        now = MODELS[kind].model_validate_json(text).model_dump(mode="json")
        assert without_additions(now, json.loads(text)) == json.loads(text)


def test_a_golden_curve_opens_whole():
    [curve] = read_curves(str(STORED / "curves-1.json"))
    assert (curve.metric, curve.dimensions, curve.steps.tolist()) == ("loss", {"size": "7b"}, [1, 2])
    assert list(map(str, curve.values)) == ["3.5", "nan"]
