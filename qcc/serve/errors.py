"""Errors in OpenAI's form."""

import sys
import traceback
from collections.abc import Generator
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError
from starlette.responses import JSONResponse

from qcc.support.errors import InvalidType, InvalidValue, PastContext

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Refusal(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ):
        super().__init__(message)
        self.status, self._param, self.code = status, param, code

    @property
    def body(self) -> dict[str, Any]:
        usual = "invalid_request_error" if self.status < 500 else "server_error"
        message = str(self).encode(errors="replace").decode()
        type_ = _TYPES.get(self.status, usual)
        return {
            "error": {"message": message, "type": type_, "param": self._param, "code": self.code}
        }

    @property
    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, _HEADERS.get(self.status))

    @staticmethod
    def of(error: Exception) -> "Refusal":
        match error:
            case Refusal():
                return error
            case ValidationError():
                return _of_field(error)
            case PastContext():
                return Refusal(400, str(error), code="context_length_exceeded")
            case InvalidValue() | InvalidType():
                return Refusal(400, str(error))
            case MemoryError():
                return Refusal(503, "the server is out of memory")
        # The log gets no message, which might quote a prompt.
        frames = "".join(traceback.format_tb(error.__traceback__))
        print(f"qcc: a request failed with {type(error).__name__}:\n{frames}", file=sys.stderr)
        return Refusal(500, f"{type(error).__name__}: {error}")


def engine_stopped() -> Refusal:
    return Refusal(503, "the engine has stopped")


@contextmanager
def naming(param: str) -> Generator[None]:
    """For checks that do not know which field their value came from."""
    try:
        yield
    except (InvalidValue, InvalidType, PastContext) as error:
        raise Refusal(400, f"{param}: {error}", param, Refusal.of(error).code) from None


def _of_field(error: ValidationError) -> Refusal:
    first = error.errors(include_input=False)[0]
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])
    param, problem = (
        "".join(steps).removeprefix(".")[:200],
        first["msg"].removeprefix("Value error, "),
    )
    if first["type"] == "extra_forbidden":
        return Refusal(400, f"{param} is not supported", param, "unsupported_parameter")
    return Refusal(400, f"{param or 'the body'}: {problem}", param or None)
