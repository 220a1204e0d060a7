"""What has run in PyTorch and why, and what qcc has compiled."""

import logging
import weakref
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import fx
from torch._dynamo.utils import counters

from qcc.api.program import Program
from qcc.frontend.aten.importer import operator_name, source_line

_LOGGER = logging.getLogger("qcc.torch")


@dataclass(frozen=True)
class Fallback:
    operator: str
    reason: str
    source: str | None
    """The file and the line of the model that used it."""

    @staticmethod
    def of(node: fx.Node, reason: str) -> "Fallback":
        line = source_line(node)
        return Fallback(operator_name(node), reason, line and f"{line[0]}:{line[1]}")

    def __str__(self) -> str:
        place = f" at {self.source}" if self.source else ""
        return f"{self.operator}{place} runs in PyTorch: {self.reason}"


_FALLBACKS: dict[tuple[str, str], Fallback] = {}
_PIECES: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()


def note(fallback: Fallback) -> None:
    if _FALLBACKS.setdefault((fallback.operator, fallback.reason), fallback) is fallback:
        _LOGGER.warning("qcc: %s", fallback)


@cache
def warn_once(text: str) -> None:
    _LOGGER.warning("qcc: %s", text)


def track(piece: Any) -> None:
    _PIECES[piece] = None


def forget_pieces() -> None:
    _PIECES.clear()


def fallbacks(*, clear: bool = False) -> list[Fallback]:
    """Returns each operator that has been left to PyTorch in this process, once for each reason."""
    found = list(_FALLBACKS.values())
    if clear:
        _FALLBACKS.clear()
    return found


def programs() -> list[Program]:
    """Returns what `torch.compile` has compiled and still holds, oldest first, as programs whose
    kernels and IR can be shown. Their inputs are in the order of their axes in memory."""
    return [piece.program() for piece in list(_PIECES) if piece.is_compiled]


def explain() -> str:
    """Returns a report of what runs in PyTorch, and of the kernels of all the rest."""
    parts = ["\n".join(map(str, fallbacks())) or "No operator of a captured graph runs in PyTorch."]
    if causes := _untraced():
        parts.append("\n  ".join(["In this process, Dynamo has left code to PyTorch:", *causes]))
    kernels = [program.explain() for program in programs()]
    return "\n\n".join([*parts, *(kernels or ["qcc has compiled nothing."])])


def _untraced() -> list[str]:
    """Returns why Dynamo broke graphs or skipped whole functions, whatever their back end."""
    reports = (*counters["graph_break"], *counters["unimplemented"])
    return list(dict.fromkeys(report.strip().partition("\n")[0] for report in reports))
