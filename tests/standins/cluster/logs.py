"""A container's log, kept and served as containerd and a kubelet do."""

import asyncio
import sys
import time
from collections import namedtuple
from datetime import datetime

from aiohttp import web

LONGEST_ENTRY = 16384  # a longer line is kept in pieces, and an unfinished one shows only in whole pieces
Entry = namedtuple("Entry", "nanoseconds data")  # all that was read together


class Log:
    def __init__(self):
        self.files, self.ended = [[]], False  # each file is a list of entries
        self.flowing = asyncio.Event()  # cleared, open requests that follow fall behind
        self.flowing.set()
        self.readers = {}  # an event that wakes each open request: the request

    async def collect(self, stream):
        rest = b""
        while data := await stream.read(2**16):
            lines, newline, rest = (rest + data).rpartition(b"\n")
            whole = len(rest) - len(rest) % LONGEST_ENTRY
            self.add((lines + newline).replace(b"\r\n", b"\n") + rest[:whole])
            rest = rest[whole:]
        self.ended = True
        self.add(rest)

    def add(self, data):
        if data:
            self.files[-1].append(Entry(time.time_ns(), data))
        for wake in self.readers:
            wake.set()

    def rotate(self):
        self.files.append([])
        self.add(b"")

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
        file, position, at_line_start, tail = self.files[-1], 0, True, query.get("tailLines")
        limit = int(query.get("limitBytes", sys.maxsize))
        response, wake = web.StreamResponse(headers={"Content-Type": "text/plain"}), asyncio.Event()
        self.readers[wake] = request
        try:
            await response.prepare(request)
            while wake in self.readers:
                wake.clear()
                entries, position, ended = file[position:], len(file), self.ended
                if tail is not None:
                    lines = [Entry(at, line) for at, data in entries for line in data.splitlines(True)]
                    entries, tail = lines[max(0, len(lines) - int(tail)) :], None
                for at, data in entries:
                    if at >= since:
                        if query.get("timestamps") == "true":
                            inner = data[:-1].replace(b"\n", b"\n" + stamp(at))
                            data = stamp(at) * at_line_start + inner + data[-1:]
                        await response.write(data[:limit])
                        limit = max(0, limit - len(data))
                    # Also after what is too old to send, so a reply may begin within a line, with no time.
                    at_line_start = data.endswith(b"\n")
                if ended or query.get("follow") != "true":
                    break
                if file is not self.files[-1] and position == len(file):
                    file, position = self.files[-1], 0  # past any file in between
                else:
                    await wake.wait()
                    await self.flowing.wait()
        except ConnectionError:
            pass
        finally:
            self.readers.pop(wake, None)
        return response


def stamp(nanoseconds):
    seconds, fraction = divmod(nanoseconds, 10**9)
    return time.strftime(f"%Y-%m-%dT%H:%M:%S.{fraction:09}Z ", time.gmtime(seconds)).encode()
