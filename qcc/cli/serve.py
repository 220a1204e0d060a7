"""`qcc serve`."""

import os
import socket
import sys
from argparse import Namespace
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

from qcc import llm
from qcc.cli.chat import loaded, sampling_options
from qcc.llm.sampling import checked_count
from qcc.serve import app
from qcc.serve.completions import Service
from qcc.serve.engine import Engine
from qcc.serve.guard import Access, is_loopback
from qcc.serve.metrics import Metrics
from qcc.support.errors import InvalidValue, Unavailable

_CACHE_SHARE = 4
"""By default, keys and values may take one part in this of the machine's memory."""


def serve(options: Namespace) -> None:
    for name, least in ("max_sequences", 1), ("max_queue", 0), ("cache_mb", 0):
        checked_count(getattr(options, name) or 0, f"--{name.replace('_', '-')}", least)
    family, address = _address(options)
    access = _access(options, is_loopback(address[0]))
    with socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
        with _reserved(listener, address):  # loading may take minutes
            service = _service(loaded(options), options)
        host, port = listener.getsockname()[:2]
        url = f"http://{f'[{host}]' if family == socket.AF_INET6 else host}:{port}"
        print(f"qcc: serving {service.name} at {url}/v1", file=sys.stderr, flush=True)
        try:
            app.run(app.application(service, access), listener)
        finally:
            service.engine.stop()


def _address(options: Namespace) -> tuple[socket.AddressFamily, tuple]:
    if not 0 <= options.port < 2**16:
        raise InvalidValue(f"--port is from 0 to 65535, got {options.port}")
    try:
        found = socket.getaddrinfo(options.host.strip("[]"), options.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InvalidValue(f"--host {options.host!r} is no address: {error}") from None
    family, *_, address = min(found)  # IPv4 first
    return family, address


def _access(options: Namespace, is_local: bool) -> Access:
    key = os.environ.get("QCC_API_KEY") if options.api_key is None else options.api_key
    if key is not None and not (key.isascii() and key.isprintable() and key.strip() == key != ""):
        raise InvalidValue(
            "the API key must be printable ASCII, not empty, with no blank at an end"
        )
    if not (is_local or key or options.no_api_key):
        raise InvalidValue(
            f"other machines can reach {options.host}, so give --api-key or set QCC_API_KEY. "
            "With --no-api-key anyone there may ask"
        )
    hosts = frozenset(map(str.lower, options.allow_host))
    origins = frozenset(origin.lower().rstrip("/") for origin in options.allow_origin)
    for origin in (origin for origin in origins if "://" not in origin):
        raise InvalidValue(f"--allow-origin is like http://localhost:3000, got {origin!r}")
    return Access(key, is_local, hosts, origins)


@contextmanager
def _reserved(listener: socket.socket, address: tuple) -> Generator[None]:
    """Holds the port, and listens afterwards. SO_REUSEADDR gets past a former server's closed
    connections, but would let others bind too, so it is off meanwhile."""
    with _reusing(listener, address):
        listener.bind(address)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    yield
    with _reusing(listener, address):
        listener.listen()


@contextmanager
def _reusing(listener: socket.socket, address: tuple) -> Generator[None]:
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        yield
    except OSError as error:
        raise Unavailable(
            f"cannot listen on {address[0]}, port {address[1]}: {error.strerror}"
        ) from None


def _service(model: llm.Model, options: Namespace) -> Service:
    recommended = sampling_options(options, model)
    _warm_up(model)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    cache = memory // _CACHE_SHARE if options.cache_mb is None else options.cache_mb * 2**20
    engine = Engine(model, options.max_sequences, cache, metrics := Metrics())
    source = Path(options.source)
    name = options.name or (source.absolute().name if source.exists() else options.source)
    most = options.max_sequences + options.max_queue
    return Service(model, name, {"temperature": 1, **recommended}, engine, metrics, most)


def _warm_up(model: llm.Model) -> None:
    """The sampler, the tokenizer and the grammars' vocabulary are made on first use, which would
    stall all answers."""
    list(model.generate([0], max_tokens=1, temperature=1, json_schema={"type": "null"}))
    assert model.checked_tokenizer().longest_token
