"""The server's guards, in front of a small app, over real sockets."""

import socket
import threading

import httpx
import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from camera import wait_for
from edge_fsdil.core.limits import MAX_UPLOAD_BYTES
from edge_fsdil.site.config import Config
from edge_fsdil.web import gatekeeper
from edge_fsdil.web.gatekeeper import Gatekeeper, RefusedError, Uploads


@pytest.fixture
def http():
    uploads = Uploads()

    async def measure(request):
        try:
            return JSONResponse(await uploads.take(request, lambda body: len(body.read())))
        except RefusedError as error:
            return error.response()

    app = Starlette(routes=[Route("/{path:path}", measure, methods=["GET", "POST"])])
    config = uvicorn.Config(Gatekeeper(app, Config(token="sesame")), log_config=None, lifespan="off", ws="none")
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with httpx.Client(base_url=url, headers={"authorization": "Bearer sesame"}, timeout=60) as client:
            yield client
        server.should_exit = True
        thread.join()


def stalled_upload(http, size):
    connection = socket.create_connection(("127.0.0.1", http.base_url.port), timeout=60)
    head = f"POST /api/classify HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer sesame\r\nContent-Length: {size}"
    connection.sendall(head.encode() + b"\r\n\r\n" + bytes(1000))
    return connection


def test_stalled_uploads_share_one_budget(http, monkeypatch):
    monkeypatch.setattr(gatekeeper, "_SILENCE_SECONDS", 600)
    stalled = []
    for _ in range(50):
        stalled.append(stalled_upload(http, 31 << 20))
        assert http.post("/api/classify", content=b"small").json() == 5
    assert [connection.recv(12) for connection in stalled[2:]] == [b"HTTP/1.1 503"] * 48
    unannounced = http.post("/api/classify", content=(bytes(1 << 20) for _ in range(20)))
    assert unannounced.status_code == 503 and "again" in unannounced.json()["next_step"]
    for connection in stalled:
        connection.close()
    wait_for(lambda: http.post("/api/classify", content=bytes(MAX_UPLOAD_BYTES)).json() == MAX_UPLOAD_BYTES)


def test_a_silent_sender_is_dropped(http, monkeypatch):
    monkeypatch.setattr(gatekeeper, "_SILENCE_SECONDS", 0.05)
    with stalled_upload(http, 2000) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_only_pictures_may_be_large(http):
    large = bytes(1 << 20)
    assert http.post("/api/moments", content=large).json() == len(large)
    assert http.post("/api/learn", content=large).status_code == 413
    assert http.post("/api/classify", content=(large for _ in range(33))).status_code == 413
    assert http.post("/api/classify", files={"file": b"x"}).status_code == 415


def test_the_page_loads_without_the_token_and_a_wrong_one_is_explained_to_an_owner(http):
    for headers in ({"authorization": "Bearer sesam"}, {"authorization": ""}):
        assert http.get("/page/views.js", headers=headers).status_code == 200
        assert http.post("/page/views.js", headers=headers).status_code == 401
        refused = http.get("/api/state", headers=headers)
        assert refused.status_code == 401 and "--pair" in refused.text and "Authorization" not in refused.text
