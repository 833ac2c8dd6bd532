"""The batch decoder, against protobuf's own parse of one record at a time."""

import random
import struct
from collections import defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboardX.proto.event_pb2 import Event

from seatrial.metrics import events
from seatrial.metrics.events import EventFile
from seatrial.metrics.files import Malformed
from tests.metrics.event_files import SCALARS, event, record

TAGS = ["a", "b", "ab", "loss", "é" * 70]
STEPS = [(0, 1), (100, 200), (2**14 - 9, 2**14 + 9), (-9, 0), (2**62, 2**63 - 1)]
KINDS = [
    lambda raw: {"simple_value": struct.unpack("<f", raw[:4])[0]},
    lambda raw: {"tensor": {"dtype": 1, "float_val": struct.unpack("<f", raw[:4])}, "metadata": SCALARS},
    lambda raw: {"tensor": {"dtype": 2, "double_val": struct.unpack("<d", raw)}},
    lambda raw: {"tensor": {"dtype": 1, "tensor_content": raw[:4], "float_val": [7]}},
    lambda raw: {"tensor": {"dtype": 2, "tensor_content": raw}},
    lambda raw: {"tensor": {"dtype": 9, "int64_val": [raw[0]]}},
    lambda raw: {"image": {"encoded_image_string": raw}},
    lambda raw: {
        "tensor": {"dtype": 1, "tensor_content": raw[:4]},
        "metadata": {"plugin_data": {"plugin_name": "hparams"}},
    },
]
# Protobuf merges what follows into the event: an unknown field, another step, another summary.
SUFFIXES = [b"", b"", b"", b"\xf8\x01\x05", b"\x10\x07", b"\x2a\x0a\x0a\x08\x0a\x01z\x15\0\0\x80\x3f"]


def events_from(chance, count):
    def shape():
        values = [(chance.choice(TAGS), chance.choice(KINDS)) for _ in range(chance.choice([1, 1, 1, 3]))]
        return chance.choice(STEPS), values, chance.choice(SUFFIXES)

    def raw():
        return chance.choice([chance.randbytes(8), chance.randbytes(8), bytes(8), b"\xff" * 8])

    for steps, values, suffix in chance.choices([shape() for _ in range(chance.randint(1, 6))], k=count):
        summary = {"value": [{"tag": tag} | kind(raw()) for tag, kind in values]}
        yield (
            Event(wall_time=chance.random(), step=chance.randint(*steps), summary=summary).SerializeToString()
            + suffix
        )


def by_protobuf(payloads):
    found, plugins = defaultdict(list), {}
    for parsed in map(Event.FromString, payloads):
        for value in parsed.summary.value:
            tensor, plugin = value.tensor, value.metadata.plugin_data.plugin_name
            if value.HasField("simple_value"):
                found[value.tag].append((parsed.step, repr(value.simple_value)))
            elif value.HasField("tensor"):
                first = plugins.setdefault(value.tag, plugin)
                if (plugin or first) != "hparams":
                    content = tensor.tensor_content
                    listed = [*tensor.float_val, *tensor.double_val, *tensor.int64_val]
                    [number] = (
                        struct.unpack("<f" if tensor.dtype == 1 else "<d", content) if content else listed
                    )
                    found[value.tag].append((parsed.step, repr(float(number))))
    return list(found.items())


def by_us(data, cuts=()):
    file = EventFile()
    for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True):
        file.feed("file", data[start:end])
    return [(tag, list(zip(p.steps, map(repr, p.values), strict=True))) for (tag, _), p in file.table.items()]


@settings(max_examples=100)
@given(st.integers(), st.integers(0, 4))
def test_it_reads_what_protobuf_reads_however_the_bytes_arrive(seed, pieces):
    chance = random.Random(seed)
    payloads = list(events_from(chance, 200))
    data = b"".join(map(record, payloads))
    assert by_us(data, sorted(chance.choices(range(len(data)), k=pieces))) == by_protobuf(payloads)


def test_many_tags_are_decoded_in_batches(monkeypatch):
    parsed, real = [], events.payload
    monkeypatch.setattr(events, "payload", lambda *arguments: parsed.append(1) or real(*arguments))
    found = by_us(b"".join(event(1 + n // 600, 1, tag=f"t{n % 600}", simple_value=n) for n in range(12_000)))
    assert found == [(f"t{t}", [(1 + s, repr(600.0 * s + t)) for s in range(20)]) for t in range(600)]
    assert len(parsed) < 1200


def test_any_damaged_byte_in_a_batch_is_reported():
    data = b"".join(event(n, n, tag="loss", simple_value=n) for n in range(1, 13))
    for index in range(len(data)):
        with pytest.raises(Malformed, match=f"record {1 + index * 12 // len(data)}: its checksum is wrong"):
            by_us(data[:index] + bytes([data[index] ^ 1 << index % 8]) + data[index + 1 :])


def test_fuzzed_records_read_the_same_in_batches_as_one_by_one(monkeypatch):
    def outcome(data, batch):
        monkeypatch.setattr(events, "MIN_BATCH", batch)
        try:
            return by_us(data)
        except Malformed as error:
            return str(error)

    def mutated(data):
        at = chance.randrange(len(data))
        return data[:at] + chance.randbytes(chance.choice([0, 1, 1, 1, 9])) + data[at + 1 :]

    chance, kinds = random.Random(0), set()
    for turn in range(400):
        payloads = list(events_from(chance, 30))
        at = chance.randrange(30)
        payloads[at : at + 1] = [mutated(payloads[at])] * chance.choice([1, 9])  # with right checksums
        data = b"".join(map(record, payloads))
        data = mutated(data) if turn % 4 == 0 else data
        found = outcome(data, 2)
        assert found == outcome(data, 10**9)
        kinds.add(type(found))
    assert kinds == {list, str}
