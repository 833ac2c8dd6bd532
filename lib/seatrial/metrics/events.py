"""Read TensorBoard's event files. Records that differ only in their numbers are decoded in batches."""

import math
import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import google_crc32c
import numpy as np
from google.protobuf.message import DecodeError
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from tensorboardX.proto.event_pb2 import Event

from seatrial.metrics.files import CHUNK_BYTES, Malformed, Parser, PointTable, quote

MAX_RECORD_BYTES = 256 << 20
FRAME = 16  # a length and its checksum before the data, and the data's checksum after it
MIN_BATCH = 8  # protobuf is faster on fewer
_MAX_LAYOUTS = 8  # tried for each length, so that time stays linear
_HEADER = struct.Struct("<QI")
_DELTA = 0xA282EAD8
_DAMAGED = "its checksum is wrong, so the file is damaged or is not an event file"
# Protobuf's keys: a field's number, times 8, plus its wire type.
_TIME, _STEP, _SUMMARY, _SIMPLE, _TENSOR, _CONTENT = 0x09, 0x10, 0x2A, 0x15, 0x42, 0x22
_FLOATS = {1: (0x2A, 4), 2: (0x32, 8)}  # a dtype's key and size
_HALF, _BFLOAT16, _STRING = 19, 14, 7
# A tensor's dtype: its layout in `tensor_content`, and the field that is used otherwise.
_DTYPES = {
    1: ("<f4", "float_val"),
    2: ("<f8", "double_val"),
    3: ("<i4", "int_val"),
    4: ("u1", "int_val"),
    5: ("<i2", "int_val"),
    6: ("i1", "int_val"),
    9: ("<i8", "int64_val"),
    10: ("?", "bool_val"),
    17: ("<u2", "int_val"),
    _HALF: ("<u2", "half_val"),
    _BFLOAT16: ("<u2", "half_val"),
}

Indices = NDArray[np.intp]
Records = NDArray[np.uint8]


class EventFile(Parser):
    chunk_bytes = CHUNK_BYTES

    def __init__(self) -> None:
        super().__init__()
        self.texts: dict[str, str] = {}
        self.began, self.ended = math.inf, -math.inf
        self._count = 0
        self._plugins: dict[str, str] = {}  # a tag's may come with its first value only
        self._held: list[bytes] = []  # the start of a record
        self._lacking = 0  # bytes, before that is worth another look

    @property
    def cut_off(self) -> bool:
        return any(self._held)

    def feed(self, url: str, chunk: bytes, final: bool = False) -> None:
        self._held.append(chunk)
        self._lacking -= len(chunk)
        if self._lacking > 0:
            return
        data, self._held = b"".join(self._held), []
        edges = np.array(bounds(data))
        firsts = {int(batch.indices[0]): batch for batch in batches(data, edges)}
        parsed = np.ones(len(edges) - 1, bool)
        for batch in firsts.values():
            parsed[batch.indices[1:]] = False
        # Each tag's record indices, steps and values: as columns from batches, and one by one.
        columns: dict[str, list[tuple[Any, ...]]] = defaultdict(list)
        singles: dict[str, list[tuple[int, int, float]]] = defaultdict(list)
        try:
            for index, start in zip(
                np.flatnonzero(parsed).tolist(), edges[:-1][parsed].tolist(), strict=True
            ):
                event = Event.FromString(payload(data, start))
                if not self._count + index:
                    self.began = event.wall_time
                for place, tag, number in self._scalars(event):
                    self.table[tag, ()]  # refuses too many, and keeps tags in the order of the file
                    if alike := firsts.get(index):
                        columns[tag].append((alike.indices, alike.steps, alike.columns[place]))
                    else:
                        singles[tag].append((index, event.step, number))
            index, rest = len(parsed), data[edges[-1] :]
            self._held, self._lacking = [rest], size_of(rest) - len(rest)
        except (Malformed, DecodeError) as error:
            raise Malformed(f"{url}, record {self._count + index + 1}: {error}") from None
        if len(parsed):
            self._count += len(parsed)
            self.ended = Event.FromString(data[edges[-2] + 12 : edges[-1] - 4]).wall_time
        for tag, points in singles.items():
            columns[tag].append(tuple(zip(*points, strict=True)))
        for tag, parts in columns.items():
            indices, steps, values = map(np.concatenate, zip(*parts, strict=True))
            order = np.argsort(indices, kind="stable")
            self.table[tag, ()].steps.frombytes(steps[order].tobytes())
            self.table[tag, ()].values.frombytes(values[order].tobytes())

    def _scalars(self, event: Any) -> Iterator[tuple[int, str, float]]:
        """Yield each scalar's index in the summary, tag and value. Text summaries go to `texts`."""
        for place, value in enumerate(event.summary.value):
            kind = value.WhichOneof("value")
            if kind == "simple_value":
                yield place, value.tag, value.simple_value
            elif kind == "tensor":
                tensor, named = value.tensor, value.metadata.plugin_data.plugin_name
                first = self._plugins.setdefault(value.tag, named)
                plugin = named or first
                if plugin == "text" and tensor.dtype == _STRING:
                    self.texts[value.tag] = b"\n".join(tensor.string_val).decode(errors="replace")
                elif plugin == "scalars" or (
                    not plugin and tensor.dtype in _DTYPES and not tensor.tensor_shape.dim
                ):
                    yield place, value.tag, _scalar(value.tag, tensor)


def writers(run: Mapping[str, PointTable], files: Mapping[str, EventFile]) -> dict[str, PointTable]:
    """Return the tables of one folder's event files, by writer.

    Files that follow one another, as after a restart, are joined under the empty name. Others go by URL.
    """
    urls = sorted(run, key=lambda url: files[url].began)
    tables = {"": PointTable()}
    for key in dict.fromkeys(key for url in urls for key in run[url]):
        holders = [url for url in urls if key in run[url]]
        at_once = any(files[later].began < files[earlier].ended for earlier, later in pairwise(holders))
        for url in holders:
            table, written = tables.setdefault(url if at_once else "", PointTable()), run[url].pop(key)
            if (points := table.setdefault(key, written)) is not written:
                points.steps += written.steps
                points.values += written.values
    return tables


def _scalar(tag: str, tensor: Any) -> float:
    if tensor.dtype not in _DTYPES:
        raise Malformed(f"{quote(tag)} has dtype {tensor.dtype}, which is not read; write it as a float")
    layout, name = _DTYPES[tensor.dtype]
    content = tensor.tensor_content
    if len(content) == np.dtype(layout).itemsize:
        number = np.frombuffer(content, layout)[0].item()
    elif not content and len(getattr(tensor, name)) == 1:
        number = getattr(tensor, name)[0]
    else:
        raise Malformed(f"the scalar {quote(tag)} does not hold exactly one number")
    if tensor.dtype == _HALF:
        (number,) = struct.unpack("<e", struct.pack("<H", number & 0xFFFF))
    elif tensor.dtype == _BFLOAT16:
        (number,) = struct.unpack("<f", struct.pack("<HH", 0, number & 0xFFFF))
    return float(number)


@dataclass
class Batch:
    """Records that are like their first, but for the time, the step and the values."""

    indices: Indices
    steps: NDArray[np.int64]
    columns: list[NDArray[np.float64]]  # one for each value of the summary


def bounds(data: bytes) -> list[int]:
    """Return where each whole record starts, and where the last one ends. Nothing is verified yet."""
    found, at, length_at = [0], 0, struct.Struct("<Q").unpack_from
    try:
        while True:
            at += length_at(data, at)[0] + FRAME
            found.append(at)
    except (struct.error, OverflowError):
        return found[:-1] if at > len(data) else found


def size_of(record: bytes) -> int:
    """Return a record's size with its frame or, given only part of a header, the header's size."""
    if len(record) < _HEADER.size:
        return _HEADER.size
    length, checksum = _HEADER.unpack_from(record)
    if checksum != _checksum(record[:8]):
        raise Malformed(_DAMAGED)
    if length > MAX_RECORD_BYTES:
        raise Malformed(f"it is over {MAX_RECORD_BYTES >> 20} MiB; write such data to another folder")
    return int(length) + FRAME


def payload(data: bytes, start: int) -> bytes:
    end = start + size_of(data[start : start + 12]) - 4
    if int.from_bytes(data[end : end + 4], "little") != _checksum(inside := data[start + 12 : end]):
        raise Malformed(_DAMAGED)
    return inside


def _checksum(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + _DELTA) & 0xFFFFFFFF


def batches(data: bytes, edges: Indices) -> Iterator[Batch]:
    """Yield batches of like records. The caller verifies the first of each, and parses all other records."""
    sizes = np.diff(edges)
    for indices in _equal(sizes):
        size = int(sizes[indices[0]])
        rows = sliding_window_view(np.frombuffer(data, np.uint8), size)[edges[indices]]
        if not _checksums_agree(rows):
            continue
        for _ in range(_MAX_LAYOUTS):
            left = np.ones(len(rows), bool)
            left[0] = False
            if layout := _layout(rows[0].tobytes()):
                for alike in layout.alike(rows):
                    left[alike] = False
                    yield layout.decode(indices[alike], rows.take(alike, axis=0))
            rows, indices = rows[left], indices[left]
            if len(rows) < MIN_BATCH:
                break


def _equal(keys: NDArray[np.integer]) -> list[Indices]:
    """Group the indices of equal keys. Only 16 bits are sorted, which NumPy does in linear time."""
    order = np.argsort(keys.astype(np.uint16), kind="stable")
    edges = np.flatnonzero(np.r_[True, np.diff(keys[order]) != 0, True])
    return [order[edges[at] : edges[at + 1]] for at in np.flatnonzero(np.diff(edges) >= MIN_BATCH)]


def _checksums_agree(rows: Records) -> bool:
    """Return whether every row's checksums are right, if the first's are. This unmasks the footers.

    Data followed by its own CRC moves a running CRC on in a way that depends only on its length. So valid
    rows, end to end, have the CRC of as many copies of one of them, and two calls verify them all.
    """
    footers = rows[:, -4:].view("<u4")
    rotated = footers - np.uint32(_DELTA)
    footers[:] = rotated << 15 | rotated >> 17
    first = rows[0].tobytes()
    return (
        google_crc32c.value(first[12:-4]) == footers[0, 0]
        and bool((rows[:, 8:12].view("<u4") == _checksum(first[:8])).all())
        and google_crc32c.value(rows.tobytes()) == google_crc32c.value(first * len(rows))
    )


@dataclass
class _Layout:
    """Where a record's numbers are."""

    time: slice
    step: slice
    values: list[slice]

    def alike(self, rows: Records) -> Iterator[Indices]:
        size = rows.shape[1]
        mask = np.full(size, 0xFF, np.uint8)
        for hole in (self.time, *self.values, slice(-4, None)):
            mask[hole] = 0
        mask[self.step] = 0x80
        fixed = np.zeros((len(rows), -(-size // 8)), np.uint64)
        np.bitwise_and(rows, mask, out=fixed.view(np.uint8)[:, :size])
        weights = np.random.default_rng(0).integers(2**63, size=fixed.shape[1], dtype=np.uint64) | 1
        hashes = fixed @ weights
        for group in _equal((hashes ^ hashes >> 32) * weights[0] >> 48):
            same = fixed.take(group, axis=0)
            if (differs := same != same[len(same) // 2]).any():  # hashes collide
                group = group[~differs.any(axis=1)]
            if _layout(rows[group[0]].tobytes()) == self:
                yield group

    def decode(self, indices: Indices, rows: Records) -> Batch:
        steps = np.zeros(len(rows), np.uint64)
        for place, byte in enumerate(rows[:, self.step].T):
            steps |= (byte & 0x7F).astype(np.uint64) << 7 * place
        with np.errstate(invalid="ignore"):  # a signalling NaN
            columns = [rows[:, at].view(f"<f{at.stop - at.start}")[:, 0].astype(float) for at in self.values]
        return Batch(indices, steps.view(np.int64), columns)


def _layout(record: bytes) -> _Layout | None:
    """Return a record's layout, or None unless it holds only single floats in protobuf's usual encoding."""
    try:
        event = Event.FromString(record[12:-4])
        if not event.summary.value or event.SerializeToString() != record[12:-4]:
            return None
        top = dict(_fields(record, slice(12, len(record) - 4)))
        values = []
        for value, (_, span) in zip(event.summary.value, _fields(record, top[_SUMMARY]), strict=True):
            fields = dict(_fields(record, span))
            if _SIMPLE in fields:
                values.append(fields[_SIMPLE])
                continue
            key, size = _FLOATS[value.tensor.dtype]
            tensor = dict(_fields(record, fields[_TENSOR]))
            values.append(at := tensor.get(_CONTENT) or tensor[key])
            if at.stop - at.start != size:
                return None
    except (DecodeError, KeyError, ValueError):
        return None
    return _Layout(top.get(_TIME, slice(0)), top.get(_STEP, slice(0)), values)


def _fields(data: bytes, span: slice) -> Iterator[tuple[int, slice]]:
    """Find each key of a valid protobuf message, and where its content is. A group raises KeyError."""
    at = span.start
    while at < span.stop:
        key, start = _varint(data, at)
        if key & 7 == 0:
            at = _varint(data, start)[1]
        elif key & 7 == 2:
            length, start = _varint(data, start)
            at = start + length
        else:
            at = start + {1: 8, 5: 4}[key & 7]
        yield key, slice(start, at)


def _varint(data: bytes, at: int) -> tuple[int, int]:
    number = shift = 0
    while data[at] & 0x80:
        number, shift, at = number | (data[at] & 0x7F) << shift, shift + 7, at + 1
    return number | data[at] << shift, at + 1
