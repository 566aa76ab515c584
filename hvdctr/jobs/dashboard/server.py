"""A read-only web page with the jobs. It listens on loopback, and its address holds a token."""

import contextlib
import json
import secrets
import urllib.parse
from collections import deque
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import resources
from typing import Any

from hvdctr.core.errors import HvdctrError
from hvdctr.jobs import records, schedulers, views
from hvdctr.jobs.inside import Looks, unnamed_records
from hvdctr.jobs.schedulers.base import Status
from hvdctr.remote.monitor import groups, restarts

LOG_LINES = 1000
_LOG_CHUNKS = 32  # of 64 KiB at most, since one line may be endless
_FILES = {"": ("index.html", "text/html"), "app.js": ("app.js", "text/javascript"), "app.css": ("app.css", "text/css")}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Dashboard(ThreadingHTTPServer):
    def __init__(self, port: int) -> None:
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise HvdctrError(f"cannot listen on port {port}: {error.strerror}", "choose another --port") from None
        self.looks = Looks()
        self.token = secrets.token_hex(16)
        self.url = f"http://127.0.0.1:{self.server_port}/{self.token}/"


class _Handler(BaseHTTPRequestHandler):
    server: Dashboard
    timeout = 30

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        token, _, path = path.removeprefix("/").partition("/")
        if not secrets.compare_digest(token.encode(), self.server.token.encode()):
            return self._send(HTTPStatus.FORBIDDEN, "text/plain", b"Use the whole address that hvdctr printed.\n")
        if path in _FILES:
            name, kind = _FILES[path]
            return self._send(HTTPStatus.OK, kind, (resources.files(__package__) / "page" / name).read_bytes())
        try:
            status, document = (
                HTTPStatus.OK,
                _answer(path.split("/"), dict(urllib.parse.parse_qsl(query)), self.server.looks),
            )
        except (HvdctrError, OSError) as error:
            status, document = HTTPStatus.NOT_FOUND, {"error": str(error)}
        return self._send(status, "application/json", json.dumps(document).encode())

    def _send(self, status: HTTPStatus, kind: str, body: bytes) -> None:
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            headers = {**_HEADERS, "Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(body))}
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        """Log nothing, since each line would hold the token."""


def _answer(path: list[str], query: dict[str, str], looks: Looks) -> Any:
    match path:
        case ["api", "jobs"]:
            return {"jobs": [each.as_json() for each in (*map(Status, unnamed_records()), *schedulers.describe_all())]}
        case ["api", "jobs", name, "log"] if any(each.name == name for each in unnamed_records()):
            return {"text": "This job has no log, since it was launched without --name."}
        case ["api", "jobs", name, "log"]:
            record, rank = records.load(name), query.get("rank", "")
            wanted = int(rank) if rank.isascii() and rank.isdigit() and len(rank) < 10 else None
            chunks = filter(None, schedulers.of(record).logs(record, wanted, LOG_LINES, False))
            last = deque(chunks, _LOG_CHUNKS if wanted is None else LOG_LINES)
            return {"text": b"".join(last).decode(errors="replace")}
        case ["api", "jobs", name, "attempts"]:
            named = [records.load(name)] if records.exists(name) else []
            return {"attempts": [row for x in named for row in restarts.described(schedulers.of(x).attempts(x))]}
        case ["api", "jobs", name, "top"]:
            return views.top(looks.look(name, "usage"))
        case ["api", "jobs", name, "stacks"]:
            found = looks.look(name, "stacks")
            return views.stacks(found) | {"text": "\n".join(groups.lines(found, groups.grouped(found)))}
    raise HvdctrError("there is no such page")
