"""The web server around a running site: its application, and one form for every refusal."""

import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated

import uvicorn
from fastapi import Body, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from edge_fsdil.classifier.classifier import ConflictError
from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.core.files import hide_secrets
from edge_fsdil.core.release import release
from edge_fsdil.pictures.crops import TooLargeError
from edge_fsdil.site.config import Config, UnknownNameError
from edge_fsdil.site.folder import SiteFolder
from edge_fsdil.teaching.commands import UnavailableError
from edge_fsdil.web import certificate, editing, history, pairing, readings, teaching, watching
from edge_fsdil.web.choices import Running
from edge_fsdil.web.gatekeeper import PAGE, PAIRING_PATH, Gatekeeper, RefusedError, ingress_peer, is_loopback
from edge_fsdil.web.service import Service

_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_STATUSES = {UnknownNameError: 404, ConflictError: 409, TooLargeError: 413, UnavailableError: 503}
_SEE_ROUTES = "/openapi.json describes each route."
_MOST_FAULTS = 5
_RENEWAL_SECONDS = 60.0

log = logging.getLogger(__name__)


@contextmanager
def open_service(site: SiteFolder) -> Iterator[tuple[Service, pairing.Listening]]:
    """The page is up before the service runs, so that it can tell of an engine's build."""
    config, ingress = site.setup().config, ingress_peer()
    _require_safe(config, ingress)
    hide_secrets(site.setup().file)
    with ExitStack() as parts:
        listener = parts.enter_context(_listen(config))
        service = Service(site, parts)
        is_https = not (is_loopback(config.host) or config.plain_http)
        listening = pairing.Listening(config.host, listener.getsockname()[1], is_https)
        settings = uvicorn.Config(
            Gatekeeper(_application(service, config.token), config, ingress),
            log_config=None,
            log_level="critical",
            ws="none",
            lifespan="off",
            timeout_graceful_shutdown=1,
            proxy_headers=False,  # or a header could name another peer
        )
        if is_https:
            _use_certificate(settings, site.path, config, parts)
        listening.note(site.path, can_pair=bool(config.token))
        server = uvicorn.Server(settings)
        web = threading.Thread(target=server.run, args=([listener],), name="web", daemon=True)
        web.start()
        try:
            yield service, listening
        finally:
            server.should_exit = True
            web.join(3)


def _application(service: Service, token: str | None) -> FastAPI:
    # FastAPI's own documentation pages load from the internet.
    app = FastAPI(title="edge-fsdil", version=release(), docs_url=None, redoc_url=None)
    app.state.service = service
    for module in (watching, history, teaching, editing, readings):
        app.include_router(module.routes, prefix="/api", dependencies=[Depends(HTTPBearer(auto_error=False))])
    for kind in (EdgeFsdilError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _explain)

    @app.get("/health")
    async def health(response: Response) -> dict[str, str]:
        """200 while every view is classified or rests, and 503 while a camera is lost or a classifier cannot run."""
        views = service.table.setup.views
        is_ok = all(
            row.reading.prediction or views[name].paused or (views[name].look == "asked" and row.state.available)
            for name, row in service.table.rows.items()
            if name in views
        )
        response.status_code = 200 if is_ok else 503
        return {"status": "ok" if is_ok else "unavailable"}

    @app.post(PAIRING_PATH)
    async def pair(code: Annotated[str, Body(embed=True, pattern=r"^[ -~]*$")]) -> dict[str, str | None]:
        """Exchange a pairing code for the token. In the event loop, so two requests cannot spend one code."""
        pairing.spend_code(service.site.path, code)
        return {"token": token}

    @app.get("/metrics", response_class=Response)
    def prometheus_metrics(service: Running) -> Response:
        return Response(service.outputs.metrics(service.job.is_running()), media_type=CONTENT_TYPE_LATEST)

    files = {file.name: file for file in PAGE.iterdir() if file.suffix in _MEDIA_TYPES}

    @app.get("/page/{name}", include_in_schema=False)
    async def page_file(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        return Response(files[name].read_bytes(), media_type=_MEDIA_TYPES[files[name].suffix])

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return await page_file("index.html")

    return app


async def _explain(request: Request, error: Exception) -> Response:
    answer = _as_refusal(request, error).response()
    answer.headers.update(getattr(error, "headers", None) or {})  # a 405 names the methods that are allowed
    return answer


def _as_refusal(request: Request, error: Exception) -> RefusedError:
    if isinstance(error, EdgeFsdilError):
        status = error.status if isinstance(error, RefusedError) else _STATUSES.get(type(error), 400)
        return RefusedError(status, error.cause, error.next_step)
    if isinstance(error, RequestValidationError):
        faults = [f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()[:_MOST_FAULTS]]
        return RefusedError(422, f"The request is not as expected: {'; '.join(faults)!a}.", _SEE_ROUTES)
    path = request.scope["path"][:100]
    if isinstance(error, HTTPException):
        causes = {404: f"There is no route {path!a}.", 405: f"The route {path!a} does not take {request.method}."}
        cause = causes.get(error.status_code, "The body is not JSON in UTF-8.")
        return RefusedError(error.status_code, cause, _SEE_ROUTES)
    log.warning("%s %a failed: %s: %s.", request.method, path, type(error).__name__, summarize(error))
    return RefusedError(500, f"The device failed at that ({type(error).__name__}).", "Its log says more. Try again.")


def _require_safe(config: Config, ingress: str | None) -> None:
    if not (is_loopback(config.host) or config.token or ingress):
        raise EdgeFsdilError(
            f"Listening on {config.host} would show the camera to anyone on the network.",
            "Set a token: `serve --phone` makes one. EDGE_FSDIL_TOKEN and the setting `token` take your own.",
        )
    if config.token and not (config.token.isascii() and config.token.isprintable()):
        raise EdgeFsdilError("The token has characters that a browser cannot send.", "Use ASCII letters and digits.")


def _use_certificate(settings: uvicorn.Config, folder: Path, config: Config, parts: ExitStack) -> None:
    """It is renewed until `parts` close, since a server may run for years, or start before the clock is set."""
    file, key, stopped = folder / certificate.CERTIFICATE_FILE, folder / certificate.KEY_FILE, threading.Event()
    if not file.exists():
        own = "localhost", "127.0.0.1", socket.gethostname(), f"{socket.gethostname()}.local"
        hosts = *own, *pairing.reachable_hosts(config.host), *config.allowed_hosts.split(",")
        certificate.make_certificate(folder, hosts)
    settings.ssl_certfile, settings.ssl_keyfile = file, key
    try:
        settings.load()  # here, since the server's thread would fail in silence
    except OSError as error:
        raise EdgeFsdilError(
            f"Cannot use {file} with {key.name}: {summarize(error)}.", "Delete it to have both made anew."
        ) from error

    def renew() -> None:
        with suppress(EdgeFsdilError, OSError, ValueError):  # the disk may take it another time
            if settings.ssl and certificate.renew_if_due(folder):
                settings.ssl.load_cert_chain(file, key)
                log.info("The page's certificate is renewed. %s %s", *certificate.fingerprint_lines(folder))

    def keep_renewing() -> None:
        while not stopped.wait(_RENEWAL_SECONDS):
            renew()

    renew()
    threading.Thread(target=keep_renewing, name="certificate", daemon=True).start()
    parts.callback(stopped.set)


def _listen(config: Config) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
        listener = socket.create_server((config.host, config.port), family=family)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # else each body waits 40 ms behind its headers
        return listener
    except OSError as error:
        raise EdgeFsdilError(
            f"Cannot listen on {config.host}, port {config.port}: {summarize(error)}.",
            "Choose another --port or --host.",
        ) from error
