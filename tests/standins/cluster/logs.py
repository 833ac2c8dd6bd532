"""A container's log, kept and served as containerd and a kubelet do."""

import asyncio
import time
from collections import namedtuple
from datetime import datetime

from aiohttp import web

LONGEST_ENTRY = 16384  # a longer line is kept in pieces, and an unfinished one shows only in whole pieces
Entry = namedtuple("Entry", "nanoseconds data")


class Log:
    def __init__(self):
        self.entries, self.rotated, self.ended = [], 0, False
        self.readers = {}  # an event that wakes each open request: the request

    async def collect(self, stream):
        rest = b""
        while data := await stream.read(2**16):
            *lines, rest = (rest + data).split(b"\n")
            whole = len(rest) - len(rest) % LONGEST_ENTRY
            self.add([line.removesuffix(b"\r") + b"\n" for line in lines] + [rest[:whole]])
            rest = rest[whole:]
        self.ended = True
        self.add([rest])

    def add(self, lines):
        at = time.time_ns()
        for line in lines:
            starts = range(0, len(line), LONGEST_ENTRY)
            self.entries += [Entry(at, line[start : start + LONGEST_ENTRY]) for start in starts]
        for wake in self.readers:
            wake.set()

    def drop_streams(self, cleanly):
        for wake, request in self.readers.items():
            if not cleanly and request.transport:
                request.transport.abort()
            wake.set()
        self.readers.clear()

    async def serve(self, request):
        query, since = request.query, 0
        if "sinceTime" in query:
            since = int(datetime.fromisoformat(query["sinceTime"]).timestamp()) * 10**9
        if "sinceSeconds" in query:
            since = time.time_ns() - int(query["sinceSeconds"]) * 10**9
        position = max(self.rotated, len(self.entries) - int(query.get("tailLines", len(self.entries))))
        room, at_line_start = int(query.get("limitBytes", 2**62)), True
        response, wake = web.StreamResponse(headers={"Content-Type": "text/plain"}), asyncio.Event()
        self.readers[wake] = request
        try:
            await response.prepare(request)
            while wake in self.readers:
                wake.clear()
                entries, position, ended = self.entries[position:], len(self.entries), self.ended
                data = bytearray()
                for entry in entries:
                    if entry.nanoseconds >= since:
                        if at_line_start and query.get("timestamps") == "true":
                            data += stamp(entry.nanoseconds)
                        data += entry.data
                        at_line_start = entry.data.endswith(b"\n")
                await response.write(data[:room])
                room -= len(data)
                if ended or room <= 0 or query.get("follow") != "true":
                    break
                await wake.wait()
        except ConnectionError:
            pass
        finally:
            self.readers.pop(wake, None)
        return response


def stamp(nanoseconds):
    seconds, fraction = divmod(nanoseconds, 10**9)
    return time.strftime(f"%Y-%m-%dT%H:%M:%S.{fraction:09}Z ", time.gmtime(seconds)).encode()
