"""What 300 tests on a real Slurm cost the flow, the login node and the controller."""

import random
import statistics
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest

from tests.benchmarks.bench_vms import MB, cpu_of, flow_process
from tests.helpers import wait_for
from tests.standins.slurm import KEY, NODES, Cluster

NIGHT, RUNNING, ENDING = 300, 40, 8  # more running tests do not fit beside the flow on two cores
SETTLE_SECONDS, WINDOW_SECONDS = 45, 60
POLL_SECONDS = 60  # xlml's sensors


def cpu_on_the_login_node(slurm):
    """Our shells, with the commands that they have run, and their SSH servers."""
    sessions = [psutil.Process(each.pid) for each in slurm.sessions if each.poll() is None]
    return sum(sum(each.cpu_times()[:4]) for session in sessions for each in session.children(recursive=True))


@pytest.mark.timeout(1200)
@pytest.mark.long
def test_a_night_of_queued_and_running_tests(prefect_url, tmp_path, monkeypatch, capsys):
    with Cluster(tmp_path / "slurm", tmp_path, cpus=RUNNING // len(NODES)) as slurm:
        monkeypatch.setenv(KEY, slurm.key)
        shared = tmp_path / "shared"
        fields = {"name": "bench", "output": str(tmp_path / "output")}
        fields["targets"] = {"slurm": slurm.target(shared).model_dump(mode="json")}
        (site := tmp_path / "site.py").write_text(f"from seatrial import Site\nsite = Site(**{fields!r})\n")
        # It prints a line every 10 s, until it is told to end, and then notes the time.
        script = (
            f"gate={shared}/gate-$NAME; mkfifo $gate; "
            f"until read -rt 10 <>$gate; do echo step $SECONDS; done; echo $EPOCHREALTIME >{shared}/end-$NAME"
        )
        test = f"Test(name=f't{{n}}', target='slurm', run={script!r}, env={{'NAME': f't{{n}}'}})"
        with flow_process(
            f"[{test} for n in range({NIGHT})]", str(site), prefect_url, tmp_path / "flow"
        ) as flow:
            wait_for(lambda: slurm.calls.read_text().count("sbatch") == NIGHT, "all to be queued", 900)
            wait_for(lambda: len(list(shared.glob("gate-*"))) == RUNNING, "the scripts")
            time.sleep(SETTLE_SECONDS)
            slurm.calls.write_text("")
            before = cpu_of(flow), cpu_on_the_login_node(slurm)
            time.sleep(WINDOW_SECONDS)
            after, calls = (
                (cpu_of(flow), cpu_on_the_login_node(slurm)),
                Counter(slurm.calls.read_text().split()),
            )
            ours, login = ((now - then) / WINDOW_SECONDS for now, then in zip(after, before, strict=True))
            memory, delays, chance = flow.memory_info().rss / MB, [], random.Random(0)
            for gate in sorted(shared.glob("gate-*"))[:ENDING]:
                name = gate.name.removeprefix("gate-")
                time.sleep(chance.uniform(0, 5))
                gate.write_text("end\n")
                wait_for(lambda name=name: not list(shared.glob(f"seatrial-bench/{name}-*")), "the delete")
                delays.append(time.time() - float(Path(shared, f"end-{name}").read_text()))
    a_minute = calls.total() * 60 / WINDOW_SECONDS
    with capsys.disabled():
        print(f"\n{NIGHT} tests over SSH, of which {RUNNING} run and print, over {WINDOW_SECONDS} s:")
        print(f"  the flow takes {ours:.3f} of a core and {memory:.0f} MB, and the login node {login:.3f}")
        print(
            f"  {a_minute:.0f} calls to Slurm a minute, {dict(calls)}; a {POLL_SECONDS} s poll of each: {NIGHT}"
        )
        print(f"  end to delete: mean {statistics.mean(delays):.1f} s, worst {max(delays):.1f} s")
    assert (ours + login < 0.1, a_minute <= 10, max(delays) < 15) == (True, True, True)
