"""The routes, and the server that runs them."""

import asyncio
import signal
import socket
import sys
import time
from types import FrameType

import uvicorn
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from qcc.serve.completions import Completions, Service
from qcc.serve.errors import Refusal, engine_stopped
from qcc.serve.guard import Access, Guard
from qcc.serve.protocol import ChatRequest, TextRequest

_IDLE_SECONDS = 75
"""Longer than a load balancer usually keeps a connection, which would else race its closing."""
_SIGNAL_SECONDS = 0.1
"""A signal's handler can only set a flag, which is looked at this often."""


def application(service: Service, access: Access) -> ASGIApp:
    card = {
        "id": service.name, "object": "model", "created": int(time.time()), "owned_by": "qcc",
        "max_model_len": service.model.context,
    }  # fmt: skip

    async def models(_: Request) -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    async def model(request: Request) -> Response:
        if request.path_params["name"] != service.name:
            return Refusal(
                404, f"the only model is {service.name}", "model", "model_not_found"
            ).response
        return JSONResponse(card)

    async def health(_: Request) -> Response:
        if not service.engine.is_alive:
            return engine_stopped().response
        return JSONResponse({"status": "ok"})

    async def metrics(_: Request) -> Response:
        return Response(
            generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4
        )

    routes = [
        Route("/v1/chat/completions", Completions(service, ChatRequest), methods=["POST"]),
        Route("/v1/completions", Completions(service, TextRequest), methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/health", health),
        Route("/metrics", metrics),
    ]
    app = Guard(Starlette(routes=routes, exception_handlers={HTTPException: _unrouted}), access)
    if not access.origins:
        return app
    return CORSMiddleware(app, list(access.origins), ["GET", "POST"], allow_headers=["*"])


async def _unrouted(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path, headers = f"{request.url.path:.200}", error.headers or {}
    if "Allow" in headers:
        message = f"{path} takes {headers['Allow']}, not {request.method}"
    else:
        paths = ", ".join(route.path_format for route in request.app.routes)
        message = f"there is no path {path}; there are {paths}"
    response = Refusal(error.status_code, message).response
    response.headers.update(headers)
    return response


class Server(uvicorn.Server):
    """uvicorn's own would stop in silence, cancel its tasks with a traceback at a second Ctrl-C,
    and end by the signal."""

    def __init__(self, app: ASGIApp):
        super().__init__(uvicorn.Config(
            app, log_level="warning", access_log=False, lifespan="off", ws="none",
            proxy_headers=False, server_header=False, timeout_keep_alive=_IDLE_SECONDS,
        ))  # fmt: skip
        self.is_interrupted = self._drops_clients = False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGINT:
            self.is_interrupted, self._drops_clients = True, self.should_exit
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.server_state.tasks:
            print(
                "qcc: finishing the open requests; Ctrl-C drops them", file=sys.stderr, flush=True
            )
        finishing = asyncio.ensure_future(super().shutdown(sockets))
        while not finishing.done():
            for connection in list(self.server_state.connections) if self._drops_clients else ():
                connection.transport.abort()  # its request ends as if the client had left
            await asyncio.wait([finishing], timeout=_SIGNAL_SECONDS)
        finishing.result()


def run(app: ASGIApp, listener: socket.socket) -> None:
    """Returns after SIGTERM, once the requests that it has taken are answered."""
    server = Server(app)
    signal.signal(signal.SIGTERM, server.handle_exit)  # uvicorn sets it only once it runs
    server.run([listener])
    if server.is_interrupted:
        raise KeyboardInterrupt
