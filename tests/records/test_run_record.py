import asyncio
from datetime import date

from seatrial import Test, storage
from seatrial.records.run_record import Entry, RunRecord
from tests.backends.contract import until
from tests.helpers import workload_of


async def test_a_save_that_is_tried_again_does_not_undo_a_later_one(tmp_path, monkeypatch):
    record, write, failures = RunRecord(f"{tmp_path}/", "run"), storage.write, [OSError("no reply")]

    def fail_once(*arguments):
        if failures:
            raise failures.pop()
        write(*arguments)

    await record.begin(date.min)
    monkeypatch.setattr(storage, "write", fail_once)
    entry = Entry(workload=workload_of(Test(name="a", run="true"), tmp_path), round=1)
    earlier = asyncio.create_task(record.save(entry))
    await until(lambda: not failures, "the first write")
    await record.save(entry.model_copy(update={"round": 2}))
    await earlier
    assert (await RunRecord(f"{tmp_path}/", "run").entry("a")).round == 2
