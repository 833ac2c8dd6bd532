"""Write event files."""

import struct

import google_crc32c
from tensorboardX.proto.event_pb2 import Event

SCALARS = {"plugin_data": {"plugin_name": "scalars"}}


def checksum(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def record(data):
    length = struct.pack("<Q", len(data))
    return length + checksum(length) + data + checksum(data)


def event(step=0, time=0, **value):
    return record(Event(step=step, wall_time=time, summary={"value": [value]}).SerializeToString())
