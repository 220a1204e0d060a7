"""Finds the line and the function that a node comes from, on Python's stack."""

import sys
from collections.abc import Container
from functools import cache
from types import FrameType
from typing import NamedTuple

_LIBRARIES = ("qcc", "numpy", "torch", "contextlib", "functools")
_MODELS = ("qcc.llm.layers.", "qcc.llm.families.", "qcc.llm.decoder")
"""qcc's language models are traced as a user's are, so their lines count."""
_BUILDING_BLOCKS = "qcc.llm.layers.basic"
"""Every product and norm of those models goes through this module, so its lines say nothing."""


class Origin(NamedTuple):
    file: str
    line: int
    function: str = ""
    """The traced function that has the line."""
    name: str = ""
    """An imported model's own name for the operation: a module's path, or an ONNX node's name."""


def user_line() -> tuple[str, int] | None:
    """Returns the innermost line being run that is not qcc's, NumPy's or PyTorch's."""
    frame = _innermost_frame(("user",))
    return frame and (frame.f_code.co_filename, frame.f_lineno)


def traced_origin() -> Origin | None:
    """Returns the innermost line of a model, which may be one of qcc's own."""
    frame = _innermost_frame(("user", "model"))
    if frame is None:
        return None
    return Origin(frame.f_code.co_filename, frame.f_lineno, _short(frame.f_code.co_qualname))


def _innermost_frame(kinds: Container[str]) -> FrameType | None:
    frame: FrameType | None = sys._getframe(2)  # pyright: ignore[reportPrivateUsage]
    while frame is not None and _kind(str(frame.f_globals.get("__name__"))) not in kinds:
        frame = frame.f_back
    return frame


@cache
def _kind(module: str) -> str:
    if module.partition(".")[0] not in _LIBRARIES:
        return "user"
    return "model" if module.startswith(_MODELS) and module != _BUILDING_BLOCKS else "library"


@cache
def _short(qualified: str) -> str:
    """Shortens `main.<locals>.Mlp.__call__` to `Mlp`. A method's inner function keeps the method's
    name, and a lambda takes that of what holds it."""
    named = [part for part in qualified.split(".<locals>.") if not part.startswith("<")]
    if not named:
        return qualified.rpartition(".")[2].strip("<>")
    is_in_method = len(named) > 1 and "." in named[-2]
    return ".".join(part.removesuffix(".__call__") for part in named[-1 - is_in_method :])
