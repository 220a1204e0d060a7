"""Takes snapshots of a Python frame's variables, to see which of them a loop's body changes."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum
from itertools import islice
from types import FrameType, ModuleType
from typing import Any, cast

import numpy as np

from qcc.frontend.builders.sizes import Symbolic
from qcc.frontend.graph import Node
from qcc.frontend.tile.indices import Condition, scopes_of
from qcc.frontend.tile.trace import Scope, Trace
from qcc.frontend.trace.tensor import Tensor
from qcc.symbolic.expr import Expr

Snapshot = dict[str, Any]
"""A snapshot holds comparable values, by paths such as `state.totals[0]`."""

_TRACER = "qcc.frontend.tile.trace", "run"
_DEPTH, _ITEMS, _ELEMENTS = 4, 256, 4096


@dataclass(frozen=True)
class _IndexValue:
    expr: Expr
    scopes: frozenset[Scope] = field(compare=False)


def snapshot(frame: FrameType | None) -> Snapshot:
    """Returns the variables of this frame and its callers, up to the kernel's own."""
    found: Snapshot = {}
    while frame and (frame.f_globals.get("__name__"), frame.f_code.co_name) != _TRACER:
        if not str(frame.f_globals.get("__name__")).startswith("qcc."):
            code, prefix = frame.f_code, f"{frame.f_code.co_name}: " * bool(found)
            used = {
                name: frame.f_globals[name] for name in code.co_names if name in frame.f_globals
            }
            for name, value in (used | dict(frame.f_locals)).items():
                _visit(found, prefix + name, value, _DEPTH)
        frame = frame.f_back
    return found


def changes(before: Snapshot, after: Snapshot, trace: Trace) -> dict[str, tuple[Any, Any]]:
    """Returns the old and new value of each variable that a finished scope has set, except those
    whose use will be refused."""

    def is_usable(value: Any) -> bool:
        if isinstance(value, Node):
            return value in trace.usable or not value.location
        return not isinstance(value, _IndexValue) or value.scopes <= set(trace.scopes)

    pairs = {name: (before[name], new) for name, new in after.items() if name in before}
    return {name: (old, new) for name, (old, new) in pairs.items() if old != new and is_usable(new)}


def _visit(found: Snapshot, path: str, value: Any, depth: int) -> None:
    if isinstance(value, Tensor):
        found[path] = None if value.storage.undefined_by else value.node
    elif isinstance(value, Condition):
        _visit(found, path, value.margin, depth)
    elif isinstance(value, Symbolic):
        found[path] = _IndexValue(value.expr, scopes_of(value))
    elif isinstance(value, int | float | str | bytes | Enum | np.generic | np.dtype | None):
        found[path] = repr(value)
    elif isinstance(value, np.ndarray):
        found[path] = value.flat[:_ELEMENTS].tobytes()
    elif depth:
        parts = list(islice(_parts(value), _ITEMS))
        if isinstance(value, list | dict | set):
            found[f"len({path})"] = len(cast(list[Any], value))
        for step, part in parts:
            _visit(found, path + step, part, depth - 1)


def _parts(value: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(value, list | tuple):
        return ((f"[{number}]", item) for number, item in enumerate(cast(list[Any], value)))
    if isinstance(value, dict):
        return ((f"[{key!r}]", item) for key, item in cast(dict[Any, Any], value).items())
    if (
        callable(value)
        or isinstance(value, ModuleType)
        or type(value).__module__.startswith("qcc.")
    ):
        return ()
    slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
    return ((f".{name}", item) for name, item in (slots | getattr(value, "__dict__", {})).items())
