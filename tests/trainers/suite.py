"""Five real trainers on the CPU. After `make trainers`: seatrial run tests/trainers/suite.py -p fault=nan"""

from datetime import timedelta
from pathlib import Path
from shlex import quote

from seatrial import Csv, Json, JsonLines, JUnit, LogPattern, Test, Threshold, suite

PROGRAMS = Path(__file__).with_name("programs")
BIN = Path(__file__).parents[2] / ".tools/trainers/bin"
ENV = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "JAX_PLATFORMS": "cpu",
}


@suite(team="seatrial")
def trainers(fault: str = "none", port: int = 29511):
    """`fault` is `none`, `nan` or `exit`, and `port` is JAX's coordinator's."""

    def test(name, command, **fields):
        run = f"cd {quote(str(PROGRAMS))} && {quote(str(BIN / 'python'))} {command}"
        env = ENV | {"FAULT": fault, "COORDINATOR": f"127.0.0.1:{port}"}
        return Test(name=name, run=run, env=env, timeout=timedelta(minutes=4), **fields)

    learns = Threshold("loss", at_most=0.1, min_step=40)
    yield test("trainer", "with_trainer.py", metrics=[Json("trainer_state.json")], checks=[learns])
    yield test(
        "lightning",
        "with_lightning.py",
        metrics=[Csv("lightning_logs/*/metrics.csv")],
        checks=[Threshold("val_loss", at_most=0.1, min_step=39)],
    )
    yield test(
        "torchrun",
        "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 with_torchrun.py",
        metrics=[JsonLines("rank-*.jsonl")],
        checks=[learns],
    )
    yield test(
        "jax",
        "with_jax.py",
        replicas=2,
        metrics=[LogPattern(r"step (?P<step>\d+) loss (?P<loss>\S+)")],
        checks=[learns],
    )
    yield test(
        "pytest",
        '-m pytest -c /dev/null --noconftest -p no:cacheprovider with_pytest.py --junitxml "$SEATRIAL_OUTPUT/r.xml"',
        metrics=[JUnit("r.xml")],
    )
