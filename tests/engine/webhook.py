"""A real webhook on loopback, and a site whose team it notifies."""

import json
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread
from uuid import uuid4

from prefect.blocks.notifications import CustomWebhookNotificationBlock

from seatrial import Site

TOKEN = "hook-token"


@dataclass
class Hook:
    site: Site
    file: str  # of the site
    status: int = 200
    messages: list = field(default_factory=list)

    def take(self):
        taken, self.messages = self.messages, []
        return taken


@contextmanager
def webhook(folder, **settings):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if hook.status == 200:
                hook.messages.append(message["text"])
            self.send_response(hook.status)
            self.end_headers()

        def log_message(self, *_):
            pass

    name = f"s{uuid4().hex[:8]}"
    settings |= {"name": name, "notify": {"testing": f"custom-webhook/{name}"}}
    hook = Hook(Site(**settings), str(folder / f"{name}.py"))
    Path(hook.file).write_text(f"from seatrial import Site\nsite = Site(**{settings!r})")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        CustomWebhookNotificationBlock(
            name=name,
            url=f"http://127.0.0.1:{server.server_port}/{{{{token}}}}",
            json_data={"text": "{{subject}}\n{{body}}"},
            secrets={"token": TOKEN},
        ).save(name, _sync=True)
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hook
        finally:
            server.shutdown()
