"""The event reader beside TensorBoard's own, each in a process of its own, by CPU time."""

import json
import random
import subprocess
import sys

import pytest

from tests.benchmarks.memory import peak_megabytes
from tests.metrics.event_files import SCALARS, event

COUNT = 1_000_000
TAGS = [f"learning/{name}" for name in ("loss", "lm_loss", "grad_norm", "param_norm", "perplexity", "rate")]
TAGS += [f"perf/{name}" for name in ("step_time_seconds", "per_device_tflops", "per_device_tokens", "mfu")]
MEASURE = """
import json, sys, time
{imports}
began = time.process_time()
{read}
seconds = time.process_time() - began
print(json.dumps([seconds, open("/proc/self/status").read(), count]))
"""
OURS = MEASURE.format(
    imports="import seatrial.metrics.events\nfrom seatrial import Evidence, TensorBoard",
    read="reading = TensorBoard(sys.argv[1]).read(Evidence('/'))\n"
    "count = sum(len(series.values) for series in reading.series)",
)
THEIRS = {
    kind: MEASURE.format(
        imports=f"from tensorboard.backend.event_processing.{module} import EventAccumulator",
        read=f"run = EventAccumulator(sys.argv[1], size_guidance={{'{kind}': 0}}).Reload()\n"
        f"count = sum(len(run.{kind.title()}(tag)) for tag in run.Tags()['{kind}'])",
    )
    for kind, module in {"scalars": "event_accumulator", "tensors": "plugin_event_accumulator"}.items()
}


def write(folder, kind, count, images=0):
    folder.mkdir()
    chance = random.Random(0)
    with (folder / "events.out.tfevents.1").open("wb") as file:
        for n in range(count):
            number = chance.random()
            tensor = {"metadata": SCALARS, "tensor": {"dtype": 1, "tensor_shape": {}, "float_val": [number]}}
            value = tensor if kind == "tensors" else {"simple_value": number}
            file.write(event(n // len(TAGS), 1.7e9 + n / 100, tag=TAGS[n % len(TAGS)], **value))
            if images and n % (count // images) == 0:
                file.write(event(n, tag="image", image={"encoded_image_string": chance.randbytes(1_000_000)}))
    return folder


def measure(program, folder, count):
    ran = subprocess.run([sys.executable, "-c", program, folder], stdout=subprocess.PIPE, check=True)
    seconds, status, found = json.loads(ran.stdout)
    assert found == count
    return seconds, peak_megabytes(status)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("kind", "count"), [("scalars", COUNT), ("tensors", COUNT // 4)])
def test_beside_tensorboard(kind, count, tmp_path, capsys):
    folder = write(tmp_path / "run", kind, count)
    (ours, peak), (theirs, their_peak) = measure(OURS, folder, count), measure(THEIRS[kind], folder, count)
    with capsys.disabled():
        print(f"\n{count:,} {kind}: {ours:.2f} s and {peak:.0f} MB; ", end="")
        print(f"EventAccumulator {theirs:.1f} s and {their_peak:.0f} MB; {theirs / ours:.0f} times as fast")
    assert theirs / ours >= 20
    assert peak < 200


def test_size_and_images(tmp_path, capsys):
    small, large = COUNT // 10, COUNT
    once, peak = measure(OURS, write(tmp_path / "small", "scalars", small), small)
    tenfold, _ = measure(OURS, write(tmp_path / "large", "scalars", large), large)
    _, with_images = measure(OURS, write(tmp_path / "images", "scalars", small, images=500), small)
    with capsys.disabled():
        print(f"\nTen times {small:,} scalars take {tenfold / once:.1f} times as long")
        print(f"With 500 MB of images among them: {with_images:.0f} MB; without: {peak:.0f} MB")
    assert tenfold / once < 15
    assert with_images < peak + 20
