"""A proxy in front of the API server, which misbehaves as it is told to and records what it is asked."""

import asyncio
import json
import re
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus

import aiohttp
from aiohttp import web
from yarl import URL

REASONS = {410: "Expired", 422: "Invalid", 500: "InternalError", 504: "Timeout"}


@dataclass(eq=False)
class Request:
    at: float
    method: str
    path: str
    query: dict
    token: str
    body: bytes = field(repr=False)
    status: int | None = None


class Rule:
    def __init__(self, loop, action, reply=None, method=None, path="", times=1):
        self.loop, self.action, self.reply = loop, action, reply
        self.method, self.path, self.times = method, path, times
        self.hits, self.released = 0, asyncio.Event()

    def claims(self, request):
        if self.times == 0 or self.method not in (None, request.method):
            return False
        if not re.search(self.path, request.path_qs):
            return False
        self.times = self.times and self.times - 1
        return True

    def release(self):
        self.times = 0
        self.loop.call_soon_threadsafe(self.released.set)


def status_object(code, message=None):
    phrase = HTTPStatus(code).phrase
    failure = {"kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Failure", "code": code}
    return failure | {"reason": REASONS.get(code, phrase.replace(" ", "")), "message": message or phrase}


async def serve(routes, tls):
    """Starts an HTTPS server on loopback, and gives its runner and port."""
    application = web.Application(client_max_size=2**24)
    application.add_routes(routes)
    runner = web.AppRunner(application, access_log=None, handler_cancellation=True, shutdown_timeout=0.05)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
    return runner, runner.addresses[0][1]


class Proxy:
    def __init__(self, plane, loop):
        self.plane, self.loop = plane, loop
        self.rules, self.requests, self.watches, self.expired = [], [], {}, set()

    async def start(self):
        connector = aiohttp.TCPConnector(ssl=self.plane.client_tls, limit=0)
        self.session = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())
        self.runner, port = await serve([web.route("*", "/{path:.*}", self.handle)], self.plane.server_tls)
        self.url = f"https://127.0.0.1:{port}"

    async def stop(self):
        self.clear()
        await self.session.close()
        await self.runner.cleanup()

    def add(self, action, reply=None, **match):
        self.rules.append(rule := Rule(self.loop, action, reply, **match))
        return rule

    def answer(self, status, message=None, headers=None, **match):
        return self.add(
            "answer", {"data": status_object(status, message), "status": status, "headers": headers}, **match
        )

    def lose_reply(self, **match):
        return self.add("lose", **match)

    def hang(self, **match):
        return self.add("hang", **match)

    def hold_reply(self, **match):
        return self.add("hold", **match)

    def clear(self):
        for rule in self.rules:
            rule.release()

    @property
    def open_watches(self):
        return list(self.watches)

    def cut_watches(self, expired=False):
        for record, upstream in list(self.watches.items()):
            if expired:
                self.expired.add(record)
            self.loop.call_soon_threadsafe(upstream.close)

    async def handle(self, request):
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        record = Request(
            time.time(), request.method, request.path, dict(request.query), token, await request.read()
        )
        self.requests.append(record)
        rule = next((rule for rule in self.rules if rule.claims(request)), None)
        if rule and rule.action in ("answer", "hang"):
            rule.hits += 1
            if rule.action == "answer":
                record.status = rule.reply["status"]
                return web.json_response(**rule.reply)
            await rule.released.wait()
        else:
            with suppress(aiohttp.ClientError, ConnectionError):
                if (response := await self.forward(request, record, rule)) is not None:
                    return response
        if request.transport:
            request.transport.abort()
        return web.Response()

    async def forward(self, request, record, rule):
        """The response, or None to cut the connection."""
        url = URL(self.plane.url + request.raw_path, encoded=True)
        headers = pick(request.headers, "Authorization", "Accept", "Content-Type", "User-Agent")
        if protocols := request.headers.get("Sec-WebSocket-Protocol"):  # an exec, with no input
            async with self.session.ws_connect(
                url, headers=headers, protocols=protocols.split(", ")
            ) as source:
                await (socket := web.WebSocketResponse(protocols=[source.protocol])).prepare(request)
                async for message in source:
                    await socket.send_bytes(message.data)
                await socket.close()
                return socket
        async with self.session.request(
            request.method, url, headers=headers, data=record.body or None
        ) as upstream:
            record.status = upstream.status
            if rule:
                rule.hits += 1
                if rule.action == "lose":
                    return None
                await rule.released.wait()
            headers = pick(upstream.headers, "Content-Type", "Retry-After", "Date")
            response = web.StreamResponse(status=upstream.status, headers=headers)
            is_watch, rest = request.query.get("watch", "").lower() in ("true", "1"), b""
            if is_watch:
                self.watches[record] = upstream
            try:
                await response.prepare(request)
                async for data in upstream.content.iter_any():
                    if is_watch:  # whole events only, so that one of ours can follow
                        events, newline, rest = (rest + data).rpartition(b"\n")
                        data = events + newline
                    await response.write(data)
            except aiohttp.ClientError:
                if record not in self.expired:
                    raise
                event = {"type": "ERROR", "object": status_object(410, "too old resource version")}
                await response.write(json.dumps(event).encode() + b"\n")
            finally:
                self.watches.pop(record, None)
            return response


def pick(headers, *names):
    return {name: headers[name] for name in names if name in headers}
