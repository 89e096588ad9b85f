"""Who may talk to the server, and what they may send. All uploads stay within one budget, and off the disk."""

import asyncio
import base64
import hashlib
import io
import ipaddress
import os
import re
import secrets
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.limits import MAX_UPLOAD_BYTES
from edge_fsdil.site.config import Config

PAGE = Path(__file__).parent / "page"
OPEN_PATHS, OPEN_FOLDER = ("/", "/health"), "/page/"  # they hold nothing about the site
PAIRING_PATH = "/api/pair"
MAX_UPLOADS_IN_MEMORY = 80 << 20  # two of the largest, with room for ordinary pictures beside them
_LEAST_CHARGE = 256 << 10  # what an open connection's buffers may hold, however small its picture
_SILENCE_SECONDS, _WHOLE_SECONDS = 10, 60
_UPLOAD_PATHS = ("/api/classify", "/api/moments")
_MOST_JSON_BYTES = 1 << 18
_POLICY = "default-src 'self'; script-src 'self' 'sha256-{}'; img-src blob: data:; form-action 'none'"
_ANSWER_HEADERS = {
    "cache-control": "no-store",  # or the phone would keep pictures on its disk
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}
_WHERE_THE_TOKEN_IS = "Use the token that `edge-fsdil serve` was started with, or pair with `edge-fsdil serve --pair`."
_HOW_TO_SEND_IT = "A program sends it as a bearer token."

Result = TypeVar("Result")


class RefusedError(EdgeFsdilError):
    """With its HTTP status."""

    def __init__(self, status: int, cause: str, next_step: str) -> None:
        super().__init__(cause, next_step)
        self.status = status

    def response(self) -> JSONResponse:
        challenge = {"www-authenticate": "Bearer"} if self.status == 401 else None
        return JSONResponse({"error": self.cause, "next_step": self.next_step}, self.status, challenge)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def ingress_peer() -> str | None:
    """The Supervisor's address, inside the Home Assistant app. It passes on only those who have logged in there."""
    return os.environ.get("EDGE_FSDIL_INGRESS_PEER") if os.environ.get("SUPERVISOR_TOKEN") else None


class Gatekeeper:
    def __init__(self, app: ASGIApp, config: Config, ingress: str | None = None) -> None:
        self._app, self._token, self._ingress = app, config.token, ingress
        own_names = [] if is_loopback(config.host) else [socket.gethostname(), f"{socket.gethostname()}.local"]
        self._hosts = {name.strip().lower() for name in (config.host, *own_names, *config.allowed_hosts.split(","))}
        (script,) = re.findall(rb"<script>(.*)</script>", (PAGE / "index.html").read_bytes())
        self._policy = _POLICY.format(base64.b64encode(hashlib.sha256(script).digest()).decode())
        self._framers = config.framers()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_ingress = bool(self._ingress) and (scope.get("client") or ("",))[0].removeprefix("::ffff:") == self._ingress
        framers = " ".join(["'self'"] * is_ingress + self._framers) or "'none'"
        policy = {"content-security-policy": f"{self._policy}; frame-ancestors {framers}"}

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_ANSWER_HEADERS | policy)
            await send(message)

        app = self._app
        try:
            if scope["type"] == "http":
                self._check(scope, Headers(scope=scope), is_ingress)
        except RefusedError as refusal:
            app = refusal.response()
        await app(scope, receive, send_with_headers)

    def _check(self, scope: Scope, headers: Headers, is_ingress: bool) -> None:
        host = headers.get("host", "").lower()
        if is_ingress:  # Home Assistant goes by any name, which a proxy may change. Over HTTPS the browser says enough.
            forwarded = headers.get("x-forwarded-host", host).lower()
            _check_origin(scope, headers, None if "sec-fetch-site" in headers else forwarded)
        elif self._is_ours(host, scope):
            _check_origin(scope, headers, host)
            self._check_token(scope, headers)
        else:  # a site that points its own name at this device
            cure = "Use its address, or add the name to allowed_hosts."
            raise RefusedError(403, "This device is not known by that host name.", cure)
        is_upload = scope["path"] in _UPLOAD_PATHS
        _check_size(int(headers.get("content-length", 0)), MAX_UPLOAD_BYTES if is_upload else _MOST_JSON_BYTES)
        if "transfer-encoding" in headers and not is_upload:  # uploads are counted as they arrive
            raise RefusedError(411, "The request does not state its length.", "Send Content-Length.")

    def _check_token(self, scope: Scope, headers: Headers) -> None:
        path, is_reading = scope["path"], scope["method"] in ("GET", "HEAD")
        if self._ingress and not self._token and path != "/health":
            cure = "Open it there, or set its option `token`."
            raise RefusedError(403, "This app answers only through Home Assistant.", cure)
        is_open = path in OPEN_PATHS or (path.startswith(OPEN_FOLDER) if is_reading else path == PAIRING_PATH)
        if self._token and not is_open:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer":
                raise RefusedError(401, "This device asks for its token.", f"{_WHERE_THE_TOKEN_IS} {_HOW_TO_SEND_IT}")
            if not secrets.compare_digest(given.strip().encode("latin-1"), self._token.encode()):
                raise RefusedError(401, "That is not this device's token.", _WHERE_THE_TOKEN_IS)

    def _is_ours(self, host: str, scope: Scope) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            return False
        reached = (scope.get("server") or ("",))[0].removeprefix("::ffff:")
        return bool(name) and "@" not in host and (is_loopback(name) or name == reached or name in self._hosts)


class Uploads:
    """Used from the server's event loop only, so the count needs no lock."""

    def __init__(self) -> None:
        self._charges: dict[int, int] = {}  # bytes, by request
        self._one_at_a_time = asyncio.Lock()  # a decoded picture takes many times its file's size

    async def take(self, request: Request, work: Callable[[io.BytesIO], Result]) -> Result:
        """Receive the request's body, and hand it to `work` in another thread."""
        if request.headers.get("content-type", "").startswith("multipart/"):
            raise RefusedError(415, "The picture came inside a form.", "Send it as the body: curl --data-binary @FILE.")
        try:
            self._charge(request, int(request.headers.get("content-length", 0)))
            with io.BytesIO() as body:  # closed, since a traceback may keep this frame alive
                await self._receive(request, body)
                body.seek(0)
                async with self._one_at_a_time:
                    return await run_in_threadpool(work, body)
        finally:
            self._charges.pop(id(request), None)

    async def _receive(self, request: Request, body: io.BytesIO) -> None:
        chunks, deadline = request.stream(), time.monotonic() + _WHOLE_SECONDS
        try:
            while chunk := await asyncio.wait_for(
                anext(chunks, b""), min(_SILENCE_SECONDS, deadline - time.monotonic())
            ):
                self._charge(request, body.tell() + len(chunk))
                body.write(chunk)
        except (asyncio.TimeoutError, ClientDisconnect):
            raise RefusedError(
                408,
                f"The picture stalled for {_SILENCE_SECONDS} seconds, or took more than {_WHOLE_SECONDS} in all.",
                "Send it again, or a smaller one.",
            ) from None

    def _charge(self, request: Request, size: int) -> None:
        _check_size(size, MAX_UPLOAD_BYTES)
        charge = max(size, _LEAST_CHARGE, self._charges.pop(id(request), 0))
        if sum(self._charges.values()) + charge > MAX_UPLOADS_IN_MEMORY:
            raise RefusedError(
                503, "Too many pictures are being sent at once.", "Send this one again in a few seconds."
            )
        self._charges[id(request)] = charge


def _check_origin(scope: Scope, headers: Headers, host: str | None) -> None:
    is_foreign = host is not None and headers.get("origin", f"//{host}").lower().partition("//")[2] != host
    is_link = scope["path"] == "/" and scope["method"] == "GET"
    if not is_link and (is_foreign or headers.get("sec-fetch-site", "none") not in ("none", "same-origin")):
        raise RefusedError(403, "Requests from other sites are refused.", "Open this device's own page.")


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise RefusedError(413, f"The request is larger than {limit:,} bytes.", "Send a smaller one.")
