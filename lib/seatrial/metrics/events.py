"""TensorBoard's event files."""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, BinaryIO

import google_crc32c
import numpy as np
from google.protobuf.message import DecodeError
from tensorboardX.proto.event_pb2 import Event

from seatrial import storage
from seatrial.metrics.points import Malformed, Table, quote

MAX_RECORD_BYTES = 256 << 20
_HEADER = struct.Struct("<QI")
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


@dataclass
class EventFile:
    url: str
    table: Table = field(default_factory=Table)
    texts: dict[str, str] = field(default_factory=dict)
    began: float = math.inf
    ended: float = -math.inf
    cut_off: bool = False


def read_events(url: str) -> EventFile:
    found = EventFile(url)
    plugins: dict[str, str] = {}  # a tag's metadata may come with its first value only
    count = 0
    with storage.open_file(url) as file:
        try:
            for record in _records(file):
                event = Event.FromString(record)
                found.began = found.began if count else event.wall_time
                found.ended = event.wall_time
                for value in event.summary.value:
                    _take(value, event.step, plugins, found)
                count += 1
        except EOFError:
            found.cut_off = True
        except (Malformed, DecodeError) as error:
            raise Malformed(f"{url}, record {count + 1}: {error}") from None
    return found


def writers(run: list[EventFile]) -> dict[str, Table]:
    """The files of one folder: joined where one follows another, as after a restart, else each by its URL.

    The joined table has the empty name.
    """
    run = sorted(run, key=lambda file: file.began)
    tables = {"": Table()}
    for key in dict.fromkeys(key for file in run for key in file.table):
        holders = [file for file in run if key in file.table]
        at_once = any(later.began < earlier.ended for earlier, later in pairwise(holders))
        for file in holders:
            points = tables.setdefault(file.url if at_once else "", Table())[key]
            written = file.table.pop(key)
            points.steps += written.steps
            points.values += written.values
    return tables


def _checksum(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _records(file: BinaryIO) -> Iterator[bytes]:
    damaged = "its checksum is wrong, so the file is damaged or is not an event file"
    while header := file.read(_HEADER.size):
        if len(header) < _HEADER.size:
            raise EOFError
        length, checksum = _HEADER.unpack(header)
        if checksum != _checksum(header[:8]):
            raise Malformed(damaged)
        if length > MAX_RECORD_BYTES:
            raise Malformed(f"it is over {MAX_RECORD_BYTES >> 20} MiB; write such data to another folder")
        record, footer = file.read(length), file.read(4)
        if len(footer) < 4:
            raise EOFError
        if int.from_bytes(footer, "little") != _checksum(record):
            raise Malformed(damaged)
        yield record


def _take(value: Any, step: int, plugins: dict[str, str], found: EventFile) -> None:
    kind = value.WhichOneof("value")
    if kind == "simple_value":
        found.table.add(value.tag, step, value.simple_value)
    elif kind == "tensor":
        tensor = value.tensor
        if named := value.metadata.plugin_data.plugin_name:
            plugins[value.tag] = named
        plugin = plugins.get(value.tag)
        if plugin == "text" and tensor.dtype == _STRING:
            found.texts[value.tag] = b"\n".join(tensor.string_val).decode(errors="replace")
        elif plugin == "scalars" or (not plugin and tensor.dtype in _DTYPES and not tensor.tensor_shape.dim):
            found.table.add(value.tag, step, _scalar(value.tag, tensor))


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
