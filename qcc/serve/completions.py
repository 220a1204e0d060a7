"""Takes one request for a completion from its body to the end of its reply."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import pydantic_core
from starlette import requests
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from qcc.llm import Model
from qcc.llm.options import Options
from qcc.llm.prompts import Prepared
from qcc.llm.text.tokenizer import checked_tokens
from qcc.serve.engine import Engine, Ticket, Update
from qcc.serve.errors import Refusal, naming
from qcc.serve.metrics import Metrics
from qcc.serve.protocol import Request, TextRequest
from qcc.serve.replies import ChatReply, Json, Reply, TextReply, usage

MOST_BODY_BYTES, BODY_SECONDS = 2**22, 30
_QUIET_SECONDS = 15
"""A stream that waits says something this often, or a proxy would drop it."""
_PREPARING_THREADS = 2
_CLIENT_LEFT = 499
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]  # fmt: skip


@dataclass
class Service:
    model: Model
    name: str
    defaults: Mapping[str, Any]
    """For the options that a request leaves out."""
    engine: Engine
    metrics: Metrics
    most_requests: int
    requests: int = 0
    preparing: ThreadPoolExecutor = field(
        default_factory=lambda: ThreadPoolExecutor(_PREPARING_THREADS)
    )


@dataclass
class Completions:
    """An ASGI application, since a reply must be given up as soon as its client has left."""

    service: Service
    kind: type[Request]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, started = self.service, time.perf_counter()
        service.requests += 1
        try:
            status = await _Exchange(service, scope, receive, send).run(self.kind)
        finally:
            service.requests -= 1
        service.metrics.requests.labels(status).inc()
        service.metrics.duration.observe(time.perf_counter() - started)


class _Exchange:
    def __init__(self, service: Service, scope: Scope, receive: Receive, send: Send):
        self._service, self._asgi = service, (scope, receive, send)
        self._request, self._send, self._is_streaming = (
            requests.Request(scope, receive),
            send,
            False,
        )

    async def run(self, kind: type[Request]) -> int:
        """Returns the status, for the metrics."""
        try:
            if self._service.requests > self._service.most_requests:
                raise Refusal(429, "the queue is full; try again later", code="rate_limit_exceeded")
            await self._while_connected(kind, await self._body())
            return 200
        except requests.ClientDisconnect:
            return _CLIENT_LEFT
        except Exception as error:
            refusal = Refusal.of(error)
        if self._is_streaming:
            await self._write(_event(refusal.body), is_last=True)
        else:
            await refusal.response(*self._asgi)
        return refusal.status

    async def _body(self) -> bytearray:
        too_large = Refusal(413, f"the body has more than {MOST_BODY_BYTES} bytes")
        if int(self._request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
            raise too_large
        body = bytearray()
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for piece in self._request.stream():
                    body += piece
                    if len(body) > MOST_BODY_BYTES:
                        raise too_large
        except TimeoutError:
            raise Refusal(408, f"the body did not arrive in {BODY_SECONDS} s") from None
        return body

    async def _while_connected(self, kind: type[Request], body: bytearray) -> None:
        answering = asyncio.ensure_future(self._answer(kind, body))
        leaving = asyncio.ensure_future(self._request.receive())  # all that is left to come
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not answering.done():
                raise requests.ClientDisconnect
            answering.result()
        finally:
            answering.cancel()
            leaving.cancel()
            await asyncio.wait([answering])  # it has given up its place before it counts as over

    async def _answer(self, kind: type[Request], body: bytearray) -> None:
        service, loop = self._service, asyncio.get_running_loop()
        request, options, prompts, reply = await loop.run_in_executor(
            service.preparing, _prepared, service, kind, body
        )
        choices = [(own, request.seed_of(n)) for own in prompts for n in range(request.n)]
        service.engine.submit(ticket := Ticket(options, choices, request.stream))
        try:
            if request.stream:
                await self._stream(ticket, request, reply)
            else:
                updates = [update async for update in _updates(ticket) if update]
                whole = reply.whole(updates, usage(ticket.statistics, request.n))
                await JSONResponse(whole)(*self._asgi)
        finally:
            ticket.is_cancelled = True

    async def _stream(self, ticket: Ticket, request: Request, reply: Reply) -> None:
        others = {"usage": None} if request.stream_options.include_usage else {}

        def events(choices: list[Json]) -> str:
            return "".join(_event(reply.chunk([choice], **others)) for choice in choices)

        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._is_streaming = True
        await self._write(
            events([own for n in range(len(ticket.choices)) for own in reply.opening(n)])
        )
        async for update in _updates(ticket):
            await self._write(events(list(reply.streamed(update))) if update else ": waiting\n\n")
        last = _event(reply.chunk([], usage=usage(ticket.statistics, request.n))) if others else ""
        await self._write(last + "data: [DONE]\n\n", is_last=True)

    async def _write(self, text: str, is_last: bool = False) -> None:
        body = {"type": "http.response.body", "body": text.encode(), "more_body": not is_last}
        await self._send(body)


def _event(body: Json) -> str:
    return f"data: {json.dumps(body, separators=(',', ':'))}\n\n"


async def _updates(ticket: Ticket) -> AsyncIterator[Update | None]:
    """Yields None when there has been none for a while."""
    unfinished = len(ticket.choices)
    while unfinished:
        try:
            async with asyncio.timeout(_QUIET_SECONDS):
                update = await ticket.updates.get()
        except TimeoutError:
            update = None
        if isinstance(update, Exception):
            raise update
        unfinished -= bool(update and update.end)
        yield update


def _prepared(
    service: Service, kind: type[Request], body: bytearray
) -> tuple[Request, Options, list[Prepared], Reply]:
    """All that may be slow or refused, before the request meets the others."""
    try:
        fields = pydantic_core.from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise Refusal(400, f"the body is not JSON: {error}") from None
    model, request = service.model, kind.model_validate(fields)
    tokenizer = model.checked_tokenizer()
    given = request.prompts(tokenizer.all_templates)
    chosen = request.options(service.defaults, tokenizer.all_templates)
    with naming("logit_bias"):
        checked_tokens(request.logit_bias, model.config.vocabulary)
    options = Options(model.config.vocabulary, **chosen)
    with naming("prompt") if isinstance(request, TextRequest) else nullcontext():
        prompts = [model.prepared(prompt, options, in_parts=True) for prompt in given]
    head = service.name, tokenizer, options.logprobs is not None
    if not isinstance(request, TextRequest):
        return request, options, prompts, ChatReply(*head)
    texts = [own if isinstance(own, str) else tokenizer.decode(own) for own in given]
    each = [text for text in texts for _ in range(request.n)]
    return request, options, prompts, TextReply(*head, each, request.echo)
