"""One way to read and to restore each kind of place where Python keeps a value."""

import functools
import pickle
import random
from collections.abc import Callable
from dataclasses import dataclass
from types import CellType
from typing import Any

MISSING = object()
"""The value of a variable that is not bound."""


@dataclass(frozen=True)
class Variable:
    """A global, a closure's cell, an attribute, or other state that one call reads."""

    place: tuple[int, str]
    """The id of what holds it, and its name there."""
    get: Callable[[], Any]
    set: Callable[[Any], Any] | None = None


def _variable(
    holder: Any, name: str, get: Callable[[], Any], put: Callable[..., Any], delete: Any
) -> Variable:
    return Variable((id(holder), name), get, lambda v: delete() if v is MISSING else put(v))


def entry(entries: dict[str, Any], name: str) -> Variable:
    get = functools.partial(entries.get, name, MISSING)
    put = functools.partial(entries.__setitem__, name)
    return _variable(entries, name, get, put, lambda: entries.pop(name))


def attribute(holder: Any, name: str) -> Variable:
    get = functools.partial(getattr, holder, name, MISSING)
    put = functools.partial(object.__setattr__, holder, name)
    return _variable(holder, name, get, put, lambda: object.__delattr__(holder, name))


def class_attribute(kind: type, name: str) -> Variable:
    get = functools.partial(vars(kind).get, name, MISSING)
    put = functools.partial(setattr, kind, name)
    return _variable(kind, name, get, put, lambda: delattr(kind, name))


def cell(holder: CellType) -> Variable:
    def get() -> Any:
        try:
            return holder.cell_contents
        except ValueError:
            return MISSING

    put = functools.partial(setattr, holder, "cell_contents")
    return _variable(holder, "", get, put, lambda: delattr(holder, "cell_contents"))


def generator_state(value: Any) -> Variable | None:
    """Returns the state of one of Python's or NumPy's random generators, and else None."""
    place = id(value), ""
    if type(value) is random.Random:
        return Variable(place, value.getstate, value.setstate)
    if not type(value).__module__.startswith("numpy.random"):
        return None
    bits = getattr(value, "bit_generator", None) or getattr(value, "_bit_generator", None)
    if bits is None:
        return None

    def put(state: bytes) -> None:
        bits.state = pickle.loads(state)

    return Variable(place, lambda: pickle.dumps(bits.state), put)
