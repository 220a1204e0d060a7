"""Who may ask. A web page can reach a local server in two ways: from its own origin, which `Origin`
shows, and by a name of its own that it has pointed here, which `Host` shows."""

import hmac
import ipaddress
import re
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from qcc.serve.errors import Refusal

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:\[\]]+))(?::[0-9]*)?")


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def is_loopback(name: str) -> bool:
    address = _address(name)
    return address.is_loopback if address else name == "localhost"


@dataclass(frozen=True)
class Access:
    key: str | None = None
    is_local: bool = True
    """Whether it listens only on loopback."""
    hosts: frozenset[str] = frozenset()
    origins: frozenset[str] = frozenset()

    def check_source(self, headers: Headers) -> None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        parts = _HOST.fullmatch(host)
        if not parts or not self._allows(parts[1] or parts[2]):
            raise Refusal(403, f"the Host {host!r:.80} is not allowed; see --allow-host")
        if origin is not None and origin.lower() not in (f"http://{host}", *self.origins):
            raise Refusal(403, f"the Origin {origin!r:.80} is not allowed; see --allow-origin")

    def _allows(self, name: str) -> bool:
        """On a network a key keeps pages out, and an address cannot be pointed anywhere."""
        if is_loopback(name) or name in self.hosts:
            return True
        return not self.is_local and bool(_address(name) or (self.key and not self.hosts))

    def check_key(self, headers: Headers) -> None:
        if self.key is None:
            return
        scheme, _, given = headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(given.strip().encode("latin-1"), self.key.encode())
        if scheme.lower() != "bearer" or not is_right:
            raise Refusal(401, "the API key is missing or wrong", code="invalid_api_key")


class Guard:
    def __init__(self, app: ASGIApp, access: Access):
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._access.check_source(headers := Headers(scope=scope))
            if scope["path"] != "/health":
                self._access.check_key(headers)
        except Refusal as refusal:
            return await refusal.response(scope, receive, send)
        await self._app(scope, receive, send)
