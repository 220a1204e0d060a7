"""The routes, and the server that runs them."""

import signal
import socket
import time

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
from qcc.serve.errors import Refusal
from qcc.serve.guard import Access, Guard
from qcc.serve.protocol import ChatRequest, TextRequest

_IDLE_SECONDS = 75
"""Longer than a load balancer usually keeps a connection, which would else race its closing."""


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
            return Refusal(503, "the engine has stopped").response
        return JSONResponse({"status": "ok"})

    async def metrics(_: Request) -> Response:
        return Response(
            generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4
        )

    async def refuse(_: Request, error: Exception) -> Response:
        return Refusal.of(error).response

    routes = [
        Route("/v1/chat/completions", Completions(service, ChatRequest), methods=["POST"]),
        Route("/v1/completions", Completions(service, TextRequest), methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/health", health),
        Route("/metrics", metrics),
    ]
    app = Guard(Starlette(routes=routes, exception_handlers={HTTPException: refuse}), access)
    if not access.origins:
        return app
    return CORSMiddleware(app, list(access.origins), ["GET", "POST"], allow_headers=["*"])


def server(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        app, log_level="warning", access_log=False, lifespan="off", ws="none", proxy_headers=False,
        server_header=False, timeout_keep_alive=_IDLE_SECONDS,
    )  # fmt: skip
    return uvicorn.Server(config)


def run(app: ASGIApp, listener: socket.socket) -> None:
    """Returns after SIGTERM, once the requests that it has taken are answered."""
    running = server(app)
    signal.signal(signal.SIGTERM, running.handle_exit)  # or uvicorn would end by that signal
    running.run([listener])
