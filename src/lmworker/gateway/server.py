"""The app, and the process that serves it."""

import asyncio
import logging
import resource
import signal
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from typing import Any

import uvicorn
from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response

from lmworker.errors import ConfigError, Error
from lmworker.gateway import openapi
from lmworker.gateway.context import Gateway
from lmworker.gateway.http import refusal
from lmworker.gateway.keys import may_be_open
from lmworker.gateway.request_log import RequestLog
from lmworker.gateway.route import Handler, Route
from lmworker.gateway.routes import ROUTES
from lmworker.host.ports import cannot_listen, url_of
from lmworker.journal.api_keys import ApiKeys
from lmworker.settings import GatewaySettings
from lmworker.transport.connection import Connection
from lmworker.transport.steps import ping

log = logging.getLogger(__name__)

_MOST_FILES = 65536
_DRAIN_SECONDS = 5
_LAST_SECOND = 8


class _Server(uvicorn.Server):
    """Ends open requests with a proper reply, before uvicorn would cut them off."""

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        app: Any = self.config.app
        asyncio.get_running_loop().call_later(_DRAIN_SECONDS, app.state.closing.set)
        await super().shutdown(sockets)


class _App(FastAPI):
    """FastAPI parses no body here, so it does not know the routes' types."""

    def openapi(self) -> dict[str, Any]:
        self.openapi_schema = self.openapi_schema or openapi.document(ROUTES)
        return self.openapi_schema


def create_app(settings: GatewaySettings) -> FastAPI:
    """Make the ASGI app."""
    gateway = Gateway(settings)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        await gateway.keys.start()
        yield
        await gateway.router.connection.close()

    app = _App(openapi_url=None, lifespan=lifespan)
    app.state.closing = asyncio.Event()
    for route in ROUTES:
        app.add_api_route(route.path, _endpoint(gateway, route), methods=[route.method])
    for kind in (Error, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)
    if origins := settings.cors_origins:
        anything: dict[str, Any] = {"allow_methods": ["*"], "allow_headers": ["*"]}
        app.add_middleware(CORSMiddleware, allow_origins=origins, expose_headers=["*"], **anything)
    app.add_middleware(RequestLog)
    return app


def serve(settings: GatewaySettings) -> None:
    """Serve the gateway until SIGTERM."""
    host = settings.gateway_host
    port = settings.gateway_port
    with closing(Connection(settings.redis_url, settings.key_prefix, patience=0)) as connection:
        connection.run(ping())
        if not (
            may_be_open(settings) or settings.api_keys or connection.run(ApiKeys(settings).exist())
        ):
            raise ConfigError(
                f"anyone who can reach {host} could use the workers",
                field="gateway_host",
                hint="run `lmworker keys create`, set api_keys, or allow_anonymous to mean that",
            )
    with suppress(ValueError, OSError):  # each stream is a file, and the usual limit is 1,024
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(_MOST_FILES, hard)), hard))
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise cannot_listen("gateway", host, port, error) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    # A URL can hold a job's token, so `RequestLog` takes the place of uvicorn's access log.
    quiet: dict[str, Any] = {"log_config": None, "access_log": False}
    config = uvicorn.Config(create_app(settings), timeout_graceful_shutdown=_LAST_SECOND, **quiet)
    log.info("The gateway is at %s/v1", url_of(host, port))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn raises it again at its end
    _Server(config).run([listener])


def _endpoint(gateway: Gateway, route: Route) -> Handler:
    async def endpoint(request: Request) -> Response:
        return await route.handler(gateway, request, **request.path_params)

    return endpoint


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        code = "method_not_allowed" if error.status_code == 405 else "not_found"
        error = Error.from_code(code, f"there is no {request.method} {request.url.path[:200]}")
    if not isinstance(error, Error):
        error = Error("the gateway failed", hint="see its log")
    return refusal(error, request.scope)
